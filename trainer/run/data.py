"""Opens a run's rows on any task: a part of the training data, or the evaluation set."""

import dataclasses
import functools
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
from trainer.sources.files import File, NoRows
from trainer.sources.findings import Findings
from trainer.sources.from_files import FileSource, files_of, is_held_out, over
from trainer.sources.identity import REMEDY, KnownFile, locate

_log = logging.getLogger(__name__)


class PlaceLost(DataError):
    """A part's rows are not those that the run counted, so no position in them holds."""


class NothingHeldOut(NoRows):
    """The evaluation set is a share of the training rows, and the run trains on them all."""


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
        self._found: dict[str, File] = {}  # by stamp
        self._latest: tuple[object, PartRows] | None = None
        self._evaluation: tuple[list[File] | None, BoundSource] | None = None
        self._evaluated_part: object = None  # the identity of the part that it was opened for

    def new_part(
        self,
        number: int,
        name: str,
        files: list[File] | None,
        known: Sequence[KnownFile] | None,
        *,
        may_shard: bool = True,
    ) -> Part:
        settings = self._settings
        part = Part(number=number, name=name, rows=0, locality=None, files=known)
        # Format 1 held rows out whatever the settings.
        part = dataclasses.replace(part, holds_out=settings.holds_out(number) or not may_shard)
        if isinstance(settings.train_data, DatasetSource):
            digest = settings.train_data.digest(self._record.seed)
            part = dataclasses.replace(part, stream_digest=digest)
        source = self._bound(part, files, may_shard)
        part = _with_findings(part, source.findings)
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
            raise PlaceLost(
                f"The training data now has {change}, but the run began with {part.rows:,} rows, "
                f"so its place in them is lost. {REMEDY}"
            )
        return rows

    def files(self, part: Part) -> list[File] | None:
        return self._files(self._settings.train_data, part)

    def evaluation(self, parts: Sequence[Part]) -> BoundSource:
        """The evaluation set once these parts have begun. New rows may have come with the last."""
        source, part = self._settings.eval_data, parts[-1]
        if source is None:
            raise ConfigError("There is nothing to evaluate on. Set Trainer.eval_data.")
        is_split = self.is_split(parts)
        if is_split:
            holders = [part for part in parts if part.holds_out]
            if not holders:
                raise NothingHeldOut(
                    "The run trains on every row, and scores each part just before. To evaluate "
                    "on the same rows each time, give evaluation files: EVAL_DATA in tabular.gin."
                )
            part = holders[-1]
        if self._evaluation and self._evaluated_part == part.identity:
            return self._evaluation[1]
        files = self._files(source, part) if is_split else files_of(source)
        bound, self._evaluated_part = self._evaluation_over(source, files), part.identity
        return bound

    @functools.cached_property
    def evaluated_rows(self) -> set[int]:
        """The row digests of the files that are only for evaluation, as they first were."""
        source, selection = self._settings.eval_data, self._settings.selection
        if not (isinstance(source, FileSource) and selection) or selection.evaluation is None:
            return set()
        bound = self._evaluation_over(source, files_of(source))
        return set(bound.findings.row_digests.values())

    def _evaluation_over(self, source: SourceLike, files: list[File] | None) -> BoundSource:
        """Opened anew, unless these are the files that it has open."""
        opened, bound = self._evaluation or (None, None)
        if bound is None or files is None or opened != files:
            bound = BoundSource(over(source, files), self._record.schema)
            self._evaluation, self._evaluated_part = (files, bound), None
        return bound

    def is_split(self, parts: Sequence[Part]) -> bool:
        """Whether the evaluation set is the rows that are held out of the training files."""
        source, training = self._settings.eval_data, self._settings.train_data
        return source is not None and is_held_out(source, training, parts[0].files or ())

    def _bound(self, part: Part, files: list[File] | None, index: Index | bool) -> BoundSource:
        source = self._settings.train_data
        if isinstance(source, DatasetSource):
            source = source.in_run(self._record.seed, part.stream_digest)
        source = over(source, files, index, holds_out=part.holds_out)
        return BoundSource(source, self._record.schema)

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
        if all(file.stamp in self._found for file in part.files):
            return [self._found[file.stamp] for file in part.files]
        found = files_of(source, required=False) or []
        self._found = {file.stamp: file for file in found}
        return locate(part.files, found)


def _with_findings(part: Part, findings: Findings) -> Part:
    digests = findings.row_digests
    files = part.files and [
        dataclasses.replace(file, row_digest=digests.get(file.stamp)) for file in part.files
    ]
    unused = tuple(findings.unused)
    return dataclasses.replace(part, files=files, greatest=findings.greatest(), unused=unused)


def _measured(part: Part, source: BoundSource) -> Part:
    locality = dataclasses.asdict(source.locality) if source.locality else None
    return dataclasses.replace(part, rows=source.rows, locality=locality)
