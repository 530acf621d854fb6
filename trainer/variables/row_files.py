"""Moves a table's rows between one shard and checkpoint files, on the task that holds them.

The rows and the names are fed, so one small graph serves any table and any delta.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Session
from trainer.checkpoints import bundle, deltas
from trainer.checkpoints.bundle import Entry, Slice, TensorInfo
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.storage import links
from trainer.variables.group import Group
from trainer.variables.rows import scatter
from trainer.variables.saving import Writing, in_checkpoint, not_finite
from trainer.variables.undo import UndoLog

v1 = tf.compat.v1
# A piece is in memory while it is written. A huge shard has larger ones, since each is a file, and
# TensorFlow compares every two slices of a tensor.
_PIECE_BYTES, _MOST_PIECES = 16 << 20, 64
# For each table: the places of its rows in a slice, and their ids.
Held: TypeAlias = Mapping[str, tuple[np.ndarray, np.ndarray]]


class Changed(NamedTuple):
    """Some of a table's rows: where a shard has them, and their ids in a delta."""

    table: str
    rows: np.ndarray
    ids: np.ndarray


class RowSaver:
    """Writes rows as a snapshot has them. If they come `in_order`, it drops those that are done."""

    def __init__(self, group: Group, undo: UndoLog, *, in_order: bool) -> None:
        self._group = group
        self._rows = v1.placeholder(tf.int32, [None])
        self._prefix = v1.placeholder(tf.string, [])
        self._addresses = v1.placeholder(tf.string, [2, len(group.parts)])
        values = undo.read(self._rows)
        self._row_bytes = sum(v.shape[1:].num_elements() * v.dtype.size for v in values)
        names, specs = tf.unstack(self._addresses)
        done = tf.raw_ops.SaveV2(
            prefix=self._prefix, tensor_names=names, shape_and_slices=specs, tensors=values
        )
        with tf.control_dependencies([done]):
            self._done = undo.drop(tf.reduce_max(self._rows) + 1) if in_order else done
        self._is_finite = tf.reduce_all(tf.math.is_finite(values[0]) if group.may_diverge else True)

    def save(self, writing: Writing, part: Slice, rows: np.ndarray) -> None:
        """Writes these rows of the shard as that part of a table."""
        size = self._piece_rows(len(rows))
        for start in range(0, len(rows), size):
            some = Slice(part.tensor, part.rows[start : start + size])
            self._save(writing, some, rows[start : start + size], [part.tensor.name])

    def save_changes(self, writing: Writing, changes: Sequence[Changed]) -> Iterator[Entry]:
        """Writes them as a delta's pieces, and yields their ids. No table may come twice."""
        edges = np.cumsum([0, *(len(changed.rows) for changed in changes)]).tolist()
        size = self._piece_rows(edges[-1])
        for start in range(0, edges[-1], size):
            spans = (slice(max(start - at, 0), max(start + size - at, 0)) for at in edges)
            cut = (Changed(c.table, c.rows[s], c.ids[s]) for c, s in zip(changes, spans))  # noqa: B905
            held = sorted((each for each in cut if len(each.rows)), key=lambda each: each.table)
            rows, piece = np.concatenate([each.rows for each in held]), len(writing.draft)
            values = self._group.members[0].with_rows(len(rows)).whole()
            tables = [each.table for each in held]
            self._save(writing, values.named(deltas.values_name(piece)), rows, tables)
            for table, _, ids in held:
                name = deltas.ids_name(piece, table)
                yield TensorInfo(name, ids.shape, tf.int64).whole(), ids

    def _piece_rows(self, rows: int) -> int:
        return max(_PIECE_BYTES // self._row_bytes, rows // _MOST_PIECES, 1)

    def _save(
        self, writing: Writing, weights: Slice, rows: np.ndarray, tables: Sequence[str]
    ) -> None:
        began, draft = time.monotonic(), writing.draft
        parts = [in_checkpoint(weights, part) for part in self._group.parts]
        addresses = list(bundle.addresses(parts).values())
        feed = {self._rows: rows, self._prefix: draft.new_part(parts), self._addresses: addresses}
        _, is_finite = bundle.on_files(
            draft.parent,
            lambda: writing.session.run([self._done, self._is_finite], feed),
        )
        if not is_finite:
            raise not_finite(" or ".join(tables), writing.step)
        writing.rest(time.monotonic() - began)


def without_rows(group: Group, table: TensorInfo) -> Iterator[Entry]:
    """A table's weights and slots where it has no rows, or a delta has them elsewhere."""
    for part in group.parts:
        empty = in_checkpoint(table.with_rows(0).whole(), part)
        yield empty, np.empty(empty.shape, table.dtype.as_numpy_dtype)


class SliceReader:
    """Reads any slice of one type, where it is built."""

    def __init__(self, dtype: tf.DType) -> None:
        self._prefix = v1.placeholder(tf.string, [])
        self._address = v1.placeholder(tf.string, [2, 1])
        names, specs = tf.unstack(self._address)
        (self.values,) = tf.raw_ops.RestoreV2(
            prefix=self._prefix, tensor_names=names, shape_and_slices=specs, dtypes=[dtype]
        )

    def feed(self, saved: Checkpoint, part: Slice) -> dict[tf.Tensor, object]:
        address = list(bundle.addresses([part]).values())
        return {self._prefix: links.plain_prefix(saved.prefix), self._address: address}

    def read(self, session: Session, saved: Checkpoint, part: Slice) -> np.ndarray:
        return np.asarray(session.run(self.values, self.feed(saved, part)))


class RowLoader:
    """`state` is one shard's weights and slots."""

    def __init__(self, group: Group, state: Sequence[tf.Variable]) -> None:
        self._parts = group.parts
        self._reader = SliceReader(group.dtype)
        self._rows, self._places = (v1.placeholder(tf.int32, [None]) for _ in range(2))
        values = tf.gather(self._reader.values, self._places)
        first = (np.array(part.first, group.dtype.as_numpy_dtype) for part in group.parts)
        self._fills = [
            (scatter(variable, self._rows, afresh), scatter(variable, self._rows, values))
            for variable, afresh in zip(state, first, strict=True)
        ]

    def load(
        self,
        session: Session,
        saved: Checkpoint,
        weights: Slice,
        places: np.ndarray,
        rows: np.ndarray,
    ) -> None:
        """Gives the shard's `rows` what is at those `places` of a slice, and of its slots'."""
        for slot, (afresh, restored) in zip(self._parts, self._fills, strict=True):
            part = in_checkpoint(weights, slot)
            feed = {self._rows: rows, self._places: places, **self._reader.feed(saved, part)}
            session.run(restored if part.tensor.name in saved.tensors else afresh, feed)


def changes_in(
    session: Session, reader: SliceReader, delta: Checkpoint, tables: Iterable[str]
) -> Iterator[tuple[Slice, Held]]:
    """Each piece that has any of these tables."""
    wanted = set(tables)
    for values, held in deltas.pieces(delta):
        found = {
            table: (
                np.arange(start, start + ids.shape[0], dtype=np.int32),
                reader.read(session, delta, ids.whole()),
            )
            for table, (ids, start) in held.items()
            if table in wanted
        }
        if found:
            yield values.whole(), found
