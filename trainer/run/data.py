"""Opens a run's rows on any task: a part of the training data, or the evaluation set."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from trainer.base.hashing import stable_seed
from trainer.errors import ConfigError, DataError
from trainer.pipeline.feeder import PartRows
from trainer.pipeline.lanes import LaneOrder, Lanes
from trainer.pipeline.order import Order, RowOrder
from trainer.run.directory import RunRecord
from trainer.run.parts import Part
from trainer.run.settings import Settings
from trainer.sources.base import SourceLike
from trainer.sources.bound import BoundSource
from trainer.sources.cache import room
from trainer.sources.cache.index import Index
from trainer.sources.dataset import DatasetSource
from trainer.sources.files import File
from trainer.sources.from_files import FileSource, continued, files_of, is_held_out, over
from trainer.sources.identity import REMEDY, KnownFile, locate

_log = logging.getLogger(__name__)


class _OwnOrder(Order):
    """For a source that orders each epoch itself, and so is asked for positions."""

    def rows_of(self, positions: np.ndarray) -> np.ndarray:
        return positions


class RunData:
    """It keeps the part that it opened last. `neighbours` are the tasks on this host."""

    def __init__(self, settings: Settings, record: RunRecord, neighbours: int = 1) -> None:
        self._neighbours = neighbours
        self._settings = settings
        self._record = record
        self._found: list[File] = []
        self._latest: tuple[object, PartRows] | None = None
        self._evaluation: tuple[object, BoundSource] | None = None
        continued(record.schema, settings.train_data, settings.eval_data)

    def new_part(
        self,
        number: int,
        name: str,
        files: list[File] | None,
        known: Sequence[KnownFile] | None,
        *,
        may_shard: bool = True,
    ) -> Part:
        settings, part = (
            self._settings,
            Part(number=number, name=name, rows=0, locality=None, files=known),
        )
        if isinstance(settings.train_data, DatasetSource):
            digest = settings.train_data.digest(self._record.seed)
            part = dataclasses.replace(part, stream_digest=digest)
        source = self._bound(part, files, may_shard)
        if source.shards:
            index = source.shards.index
            lanes = Lanes.choose(index, settings.readers, self._neighbours, settings.batch_size)
            index = dataclasses.replace(index, is_spread=not lanes.are_long_in(index))
            part = dataclasses.replace(part, index=index.to_json(), lanes=list(lanes))
            if lanes.is_cramped:
                _log.warning(
                    "%s leaves room to mix only %d shards of %s at a time. Raise it, if the rows "
                    "are sorted.",
                    *(room.LIMIT_VARIABLE, lanes.width, name),
                )
        self._latest = part.identity, self._ordered(part, source)
        return _measured(part, source)

    def open(self, part: Part) -> PartRows:
        identity, rows = self._latest or (None, None)
        if rows is None or identity != part.identity:
            index = Index(**part.index) if part.index else False
            rows = self._ordered(part, self._bound(part, self.files(part), index))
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

    def _bound(self, part: Part, files: list[File] | None, index: Index | bool) -> BoundSource:
        source = self._settings.train_data
        if isinstance(source, DatasetSource):
            source = source.in_run(self._record.seed, part.stream_digest)
        return BoundSource(over(source, files, index), self._record.schema)

    def _ordered(self, part: Part, source: BoundSource) -> PartRows:
        if isinstance(self._settings.train_data, DatasetSource):
            return PartRows(source, _OwnOrder())
        seed = self._record.seed
        seed = stable_seed(seed, f"part {part.number}") if part.number else seed
        if not (source.shards and part.index and part.lanes):
            return PartRows(source, RowOrder(source.rows, seed, source.locality))
        lanes = Lanes(*part.lanes)
        source.shards.arrange(Index(**part.index), lanes.width, lanes.groups)
        return PartRows(source, LaneOrder(source.shards.index, lanes, seed))

    def _files(self, source: SourceLike, part: Part) -> list[File] | None:
        if not (part.files and isinstance(source, FileSource)):
            return None
        if {file.stamp for file in part.files} - {file.stamp for file in self._found}:
            self._found = files_of(source, required=False) or []
        return locate(part.files, self._found)


def _measured(part: Part, source: BoundSource) -> Part:
    locality = dataclasses.asdict(source.locality) if source.locality else None
    return dataclasses.replace(part, rows=source.rows, locality=locality)
