"""Turns a snapshot of the variables into the files of a checkpoint or a delta."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.base.calls import Call
from trainer.base.threads import side_by_side
from trainer.checkpoints import bundle, contents
from trainer.checkpoints.bundle import Draft, Entry, Slice, TensorInfo
from trainer.checkpoints.groups import SAMPLED, GroupSnapshot, Rows, RowWrite, RowWriter
from trainer.errors import TrainerError

# A piece is in memory while it is written. A huge shard has larger ones, since each is a file, and
# TensorFlow compares every two slices of a tensor.
_PIECE_BYTES = 16 << 20
_MOST_PIECES = 64


class Snapshot:
    """All the variables as they were when `take` was called, until `release` is.

    Each checkpoint of it also gets the `notes`. Only one that `has_updates` can `write_weights`.
    """

    def __init__(
        self, groups: Sequence[GroupSnapshot], notes: Sequence[Entry], *, has_updates: bool
    ) -> None:
        self._weight_writers = {group: group.weight_writers() for group in groups if has_updates}
        self._groups = groups
        self._notes = notes
        self.take = Call([op for group in groups for op in group.take])
        self._release = Call([op for group in groups for op in group.release])
        # Finding the changed rows reads every key, so an update and a delta share one search.
        self._changed_rows = functools.cache(_changed_rows)

    def release(self) -> None:
        self._changed_rows.cache_clear()
        self._release()

    def write(self, draft: Draft, step: int, since: int | None = None) -> dict[str, np.ndarray]:
        """Adds the values to a draft, and returns some of each variable's, for its histogram.

        With `since`, tables get only the rows that changed after that step, and none are returned.
        """
        writing = _Writing(draft, step, since, self._changed_rows)
        for group in self._groups:
            writing.add(group)
        draft.add(self._notes)
        return writing.samples if since is None else {}

    def write_weights(self, draft: Draft, step: int, since: int) -> None:
        """Adds the dense weights, and those of the rows that changed after `since`.

        Call it before `write`, after which a table's rows may be the live ones.
        """
        writing = _Writing(draft, step, since, self._changed_rows)
        for group, writers in self._weight_writers.items():
            writing.add_entries(group, group.weight_entries(step))
            writing.add_changes(group, writers)


class _Piece(NamedTuple):
    """One file of a shard's rows, which is yet to be written."""

    tables: Sequence[str]
    write: RowWrite


class _Writing:
    """One checkpoint on its way into a draft."""

    def __init__(
        self,
        draft: Draft,
        step: int,
        since: int | None,
        changed_rows: Callable[[GroupSnapshot, int, int, int | None], list[Rows]],
    ) -> None:
        self._changed_rows = changed_rows
        self._draft = draft
        self._step = step
        self._since = since
        self._piece_numbers = itertools.count()
        self.samples: dict[str, np.ndarray] = {}

    def add(self, group: GroupSnapshot) -> None:
        self.add_entries(group, group.entries(self._step, self._since))
        if not group.writers:
            return
        if self._since is None:
            counts = group.count_rows()
            tables = [member.with_rows(counts[member.name]) for member in group.members]
            self._add_tables(group, tables)
        else:
            tables = [member.with_rows(0) for member in group.members]
            self.add_changes(group, group.writers)
        for table in tables:
            if not table.shape[0]:
                self._add_empty(group, table)

    def add_entries(self, group: GroupSnapshot, entries: Iterable[Entry]) -> None:
        variables = {member.name for member in group.members}
        for rows, values in entries:
            if rows.tensor.name in variables:
                is_finite = not group.may_diverge or bool(np.isfinite(values).all())
                self._check_finite(group, [rows.tensor.name], is_finite)
                self.samples.setdefault(rows.tensor.name, values.ravel()[:SAMPLED].copy())
            self._draft.add([(rows, values)])

    def add_changes(self, group: GroupSnapshot, writers: Sequence[RowWriter]) -> None:
        changes = side_by_side(
            lambda shard: self._changed_rows(group, shard, self._step, self._since), len(writers)
        )
        pairs = zip(writers, changes, strict=True)
        self._write(group, [list(self._delta_pieces(group, *pair)) for pair in pairs])

    def _add_tables(self, group: GroupSnapshot, tables: Sequence[TensorInfo]) -> None:
        """Writes tables whole. Each shard's rows follow those of the shard before."""
        by_name = {table.name: table for table in tables}
        placed = dict.fromkeys(by_name, 0)

        def pieces(shard: int, writer: RowWriter) -> Iterator[_Piece]:
            for name, rows, ids in group.rows(shard, self._step, None):
                table = by_name[name]
                span = range(placed[name], placed[name] + len(rows))
                placed[name] = span.stop
                for part in _cut(len(rows), writer):
                    weights = Slice(table, span[part])
                    yield _Piece([name], writer.prepare(self._draft, weights, rows[part]))
                if ids is not None:
                    for index, suffix in enumerate((contents.KEYS, contents.LAST_STEPS)):
                        column = contents.keyed_column(name, suffix, table.shape[0])
                        self._draft.add(sliced(column, span.start, ids[:, index]))

        # In turn, so that this task holds the keys of only one shard at a time.
        self._write(group, [list(pieces(*each)) for each in enumerate(group.writers)])

    def _delta_pieces(
        self, group: GroupSnapshot, writer: RowWriter, changes: list[Rows]
    ) -> Iterator[_Piece]:
        """Cuts one shard's changed rows into a delta's pieces, and adds their ids."""
        starts = [0, *itertools.accumulate(len(changed.rows) for changed in changes)]
        for part in _cut(starts[-1], writer):
            number, held = next(self._piece_numbers), {}
            for (table, rows, ids), start in zip(changes, starts, strict=False):
                own = slice(max(part.start - start, 0), max(part.stop - start, 0))
                if ids is not None and len(ids[own]):
                    held[table] = rows[own]
                    self._draft.add([bundle.integers(contents.piece_ids(number, table), ids[own])])
            rows = np.concatenate([held[table] for table in sorted(held)])
            weights = group.members[0].with_rows(len(rows)).whole()
            weights = weights.named(contents.piece_values(number))
            yield _Piece([*held], writer.prepare(self._draft, weights, rows))

    def _add_empty(self, group: GroupSnapshot, table: TensorInfo) -> None:
        """Writes a table that has no rows, or whose rows a delta has in its pieces."""
        slices = [contents.slot_of(table.whole(), slot) for slot in group.slots]
        if contents.is_keyed(table.name, self._draft.tensor_names):
            for suffix in (contents.KEYS, contents.LAST_STEPS):
                slices.append(contents.keyed_column(table.name, suffix, 0).whole())
        self._draft.add((s, np.empty(s.shape, s.tensor.dtype.as_numpy_dtype)) for s in slices)

    def _write(self, group: GroupSnapshot, shards: Sequence[Sequence[_Piece]]) -> None:
        """Has all the shards write at once, each its own pieces in order, until any fails."""
        has_failed = threading.Event()

        def write(shard: int) -> dict[str, np.ndarray]:
            samples: dict[str, np.ndarray] = {}
            for piece in shards[shard]:
                if has_failed.is_set():
                    break
                try:
                    is_finite, sample = piece.write()
                    self._check_finite(group, piece.tables, is_finite)
                except BaseException:
                    has_failed.set()
                    raise
                samples.setdefault(piece.tables[0], sample.copy())
            return samples

        for samples in side_by_side(write, len(shards)):
            self.samples = samples | self.samples

    def _check_finite(self, group: GroupSnapshot, names: Sequence[str], is_finite: bool) -> None:
        """Refuses to save weights that have diverged."""
        if group.may_diverge and not is_finite:
            raise TrainerError(
                f"The variable {' or '.join(names)!r} is not finite at step {self._step}, so "
                "nothing was saved. Lower the learning rate or set the optimizer's clip_norm, then "
                "run again to resume from the last checkpoint. If a file is at fault, "
                "`rollback --without` undoes it."
            )


def _changed_rows(group: GroupSnapshot, shard: int, step: int, since: int | None) -> list[Rows]:
    return list(group.rows(shard, step, since))


def sliced(tensor: TensorInfo, start: int, values: np.ndarray) -> Iterator[Entry]:
    """Entries for the rows of a tensor from `start` on."""
    for each in tensor.slices(range(start, start + len(values))):
        yield each, np.ascontiguousarray(values[each.rows.start - start : each.rows.stop - start])


def _cut(rows: int, writer: RowWriter) -> list[slice]:
    size = max(_PIECE_BYTES // writer.row_bytes, rows // _MOST_PIECES, 1)
    return [slice(start, start + size) for start in range(0, rows, size)]
