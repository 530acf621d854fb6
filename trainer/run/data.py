"""Opens a run's rows on any task: a part of the training data, or the evaluation set."""

import dataclasses
from collections.abc import Sequence

from trainer.base.hashing import stable_seed
from trainer.errors import ConfigError, DataError
from trainer.pipeline.feeder import PartRows
from trainer.pipeline.order import RowOrder
from trainer.run.directory import RunRecord
from trainer.run.parts import Part
from trainer.run.settings import Settings
from trainer.sources.base import SourceLike
from trainer.sources.bound import BoundSource
from trainer.sources.files import File
from trainer.sources.from_files import FileSource, check_continues, files_of, is_held_out, over
from trainer.sources.identity import REMEDY, KnownFile, locate


class RunData:
    """It keeps the part that it opened last."""

    def __init__(self, settings: Settings, record: RunRecord) -> None:
        self._settings = settings
        self._record = record
        self._found: list[File] = []
        self._latest: tuple[object, PartRows] | None = None
        self._evaluation: tuple[object, BoundSource] | None = None
        check_continues(settings.train_data, record.schema)

    def new_part(
        self, number: int, name: str, files: list[File] | None, known: Sequence[KnownFile] | None
    ) -> Part:
        part = Part(number=number, name=name, rows=0, locality=None, files=known)
        rows = self._bind(part, files)
        self._latest = part.identity, rows
        return _measured(part, rows.source)

    def open(self, part: Part) -> PartRows:
        identity, rows = self._latest or (None, None)
        if rows is None or identity != part.identity:
            rows = self._bind(part, self.files(part))
            self._latest = part.identity, rows
        if (now := _measured(part, rows.source)) != part:
            change = f"{now.rows:,} rows" if now.rows != part.rows else "another layout"
            raise DataError(
                f"The training data now has {change}, but the run began with {part.rows:,} rows, "
                f"so its place in them is lost. {REMEDY}"
            )
        return rows

    def files(self, part: Part) -> list[File] | None:
        return self._files(self._settings.train_data, part)

    def evaluation(self, part: Part) -> BoundSource:
        """Opened anew for each part, since rows may be held out of it, or have come with it."""
        source, training = self._settings.eval_data, self._settings.train_data
        if source is None:
            raise ConfigError("There is nothing to evaluate on. Set Trainer.eval_data.")
        identity, bound = self._evaluation or (None, None)
        if bound is None or identity != part.identity:
            is_split = is_held_out(source, training, part.files or ())
            files = self._files(source, part) if is_split else None
            bound = BoundSource(over(source, files), self._record.schema)
            self._evaluation = part.identity, bound
        return bound

    def _bind(self, part: Part, files: list[File] | None) -> PartRows:
        source = BoundSource(over(self._settings.train_data, files), self._record.schema)
        seed = self._record.seed
        seed = stable_seed(seed, f"part {part.number}") if part.number else seed
        return PartRows(source, RowOrder(source.rows, seed, source.locality))

    def _files(self, source: SourceLike, part: Part) -> list[File] | None:
        if not (part.files and isinstance(source, FileSource)):
            return None
        if {file.stamp for file in part.files} - {file.stamp for file in self._found}:
            self._found = files_of(source, required=False) or []
        return locate(part.files, self._found)


def _measured(part: Part, source: BoundSource) -> Part:
    locality = dataclasses.asdict(source.locality) if source.locality else None
    return dataclasses.replace(part, rows=source.rows, locality=locality)
