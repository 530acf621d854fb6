"""Opens a run's rows on any task: a part of the training data, or the evaluation set."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import cast

import numpy as np

from trainer.base.hashing import stable_seed
from trainer.errors import ConfigError
from trainer.pipeline.feeder import PartRows
from trainer.pipeline.lanes import LaneOrder, Lanes
from trainer.pipeline.order import Order, RowOrder
from trainer.run.directory import RunRecord
from trainer.run.parts import PartRecord, PlaceLost
from trainer.run.settings import Settings
from trainer.sources.base import Locality, SourceLike
from trainer.sources.bound import BoundSource
from trainer.sources.cache import directory
from trainer.sources.cache.index import Index
from trainer.sources.dataset import DatasetSource
from trainer.sources.file_parts import FileParts
from trainer.sources.files import File, NoRows
from trainer.sources.from_files import FileSource, arranged, files_of, is_held_out
from trainer.sources.growing import Decoded, GrowingSource, Part, calling, digest_of
from trainer.sources.identity import REMEDY, FileLocator
from trainer.sources.taken import PartFiles

_log = logging.getLogger(__name__)


class NothingHeldOut(NoRows):
    """The evaluation set is a share of the training rows, and the run trains on them all."""


class _OwnOrder(Order):
    """The order of a source that shuffles each epoch itself, and so is asked for positions."""

    def rows_of(self, positions: np.ndarray) -> np.ndarray:
        return positions


class RunData:
    """Opens parts through their `source`, and keeps the last. `neighbours` share this host."""

    def __init__(
        self, settings: Settings, record: RunRecord, source: GrowingSource, neighbours: int = 1
    ) -> None:
        self.source = source
        self._neighbours = neighbours
        self._settings = settings
        self._record = record
        self._locator = FileLocator()
        self._latest: tuple[object, PartRows] | None = None
        # What `decode` was last asked and answered, while that part is the latest.
        self._decoded: tuple[PartRecord, tuple[PartRecord, Decoded]] | None = None
        self._evaluation: tuple[list[File] | None, BoundSource] | None = None
        self._evaluated_part: object = None  # the identity of the part that it was opened for

    def decode(self, number: int, part: Part) -> tuple[PartRecord, Decoded]:
        """Opens a new part for the first time, and fixes the order of its rows."""
        settings = self._settings
        record = PartRecord(
            number=number,
            name=part.name,
            contents=part.contents,
            digest=digest_of(part.contents),
            holds_out=holds_out(self.source, number),
        )
        if self._decoded and self._decoded[0] == record:
            return self._decoded[1]
        asked, rows = record, self.rows_of(part)
        if isinstance(rows, DatasetSource):
            record = dataclasses.replace(record, stream_digest=rows.digest(self._record.seed))
        bound = self._bind(record, rows, index=True)
        if bound.shards:
            index = bound.shards.index
            lanes = Lanes.choose(index, settings.readers, self._neighbours, settings.batch_size)
            index = dataclasses.replace(index, is_spread=not lanes.are_long_in(index))
            record = dataclasses.replace(record, index=index.to_json(), lanes=list(lanes))
            if lanes.is_cramped:
                _log.warning(
                    "%s leaves room to mix only %d shards of %s at a time. Raise it, if the rows "
                    "are sorted.",
                    *(directory.LIMIT_VARIABLE, lanes.width, part.name),
                )
        record = _measured(record, bound)
        self._latest = record.identity, self._ordered(record, bound)
        answer = record, Decoded(bound.findings, self._evaluated_rows)
        self._decoded = asked, answer
        return answer

    def open(self, part: PartRecord) -> PartRows:
        """Opens a part that the run has taken, and checks that its rows are still as many."""
        identity, rows = self._latest or (None, None)
        if rows is None or identity != part.identity:
            index = Index(**part.index) if part.index else False
            rows = self._ordered(part, self._bind(part, self.rows_of(part.part), index))
            self._latest, self._decoded = (part.identity, rows), None
        now = _measured(part, rows.source)
        if isinstance(rows.source.unchecked, FileSource):
            # Decoded rows can be read in any order, and other columns would suggest another.
            now = dataclasses.replace(now, locality=part.locality)
        if now != part:
            change = f"{now.rows:,} rows" if now.rows != part.rows else "another layout"
            raise PlaceLost(
                f"The training data now has {change}, but the run began with {part.rows:,} rows, "
                f"so its place in them is lost. {REMEDY}"
            )
        return rows

    def count_rows(self, part: PartRecord) -> int:
        return self._bind(part, self.rows_of(part.part), index=False).rows

    def rows_of(self, part: Part) -> SourceLike:
        """Has the source find a part's rows, which are not yet decoded."""
        with calling(self.source, "open_part"):
            return self.source.open_part(copy.deepcopy(part))

    def evaluation(self, parts: Sequence[PartRecord]) -> BoundSource:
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
        known = PartFiles.of(part.part).files
        if is_split and known and isinstance(source, FileSource):
            files: list[File] | None = self._locator.find(known, source.find_files)
        elif is_split and self.source.may_hold_out:
            files = cast(FileSource, self.rows_of(part.part)).files
        else:
            files = files_of(source)
        bound, self._evaluated_part = self._evaluation_over(source, files), part.identity
        return bound

    def is_split(self, parts: Sequence[PartRecord]) -> bool:
        """Whether the evaluation set is the rows that are held out of the training files."""
        source, training = self._settings.eval_data, self._settings.train_data
        known = PartFiles.of(parts[0].part).files
        return source is not None and is_held_out(source, training, known)

    @functools.cached_property
    def _evaluated_rows(self) -> set[int]:
        """The row digests of the files that are only for evaluation, as they first were."""
        source = self._settings.eval_data
        has_own_files = isinstance(self.source, FileParts) and self.source.evaluation is not None
        if not (has_own_files and isinstance(source, FileSource)):
            return set()
        return set(self._evaluation_over(source, files_of(source)).findings.row_digests.values())

    def _evaluation_over(self, source: SourceLike, files: list[File] | None) -> BoundSource:
        """Opens the evaluation set anew, unless these are the files that it has open."""
        opened, bound = self._evaluation or (None, None)
        if bound is None or files is None or opened != files:
            if files and isinstance(source, FileSource):
                source = source.only(files)
            bound = BoundSource(arranged(source), self._record.schema)
            self._evaluation, self._evaluated_part = (files, bound), None
        return bound

    def _bind(self, part: PartRecord, source: SourceLike, index: Index | bool) -> BoundSource:
        if isinstance(source, DatasetSource):
            source = source.in_run(self._record.seed, part.stream_digest)
        return BoundSource(arranged(source, index, holds_out=part.holds_out), self._record.schema)

    def _ordered(self, part: PartRecord, source: BoundSource) -> PartRows:
        if isinstance(source.unchecked, DatasetSource):
            return PartRows(source, _OwnOrder())
        seed = self._record.seed
        seed = stable_seed(seed, f"part {part.number}") if part.number else seed
        if not (source.shards and part.index and part.lanes):
            locality = Locality(**part.locality) if part.locality else None
            return PartRows(source, RowOrder(source.rows, seed, locality))
        lanes = Lanes(*part.lanes)
        source.shards.arrange(Index(**part.index), lanes.width, lanes.groups)
        return PartRows(source, LaneOrder(source.shards.index, lanes, seed))


def holds_out(source: GrowingSource, number: int) -> bool:
    """Whether a split source keeps rows of a new part for evaluation, never to be trained."""
    return source.may_hold_out is None or (source.may_hold_out and not number)


def _measured(part: PartRecord, source: BoundSource) -> PartRecord:
    locality = dataclasses.asdict(source.locality) if source.locality else None
    return dataclasses.replace(part, rows=source.rows, locality=locality)
