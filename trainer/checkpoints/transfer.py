"""Moves values between the store's packed shards and a checkpoint's named variables.

Each ps reads and writes its own rows of the tables. Dense variables pass through this task.
"""

import os
from collections.abc import Container, Iterator
from typing import Any

import tensorflow as tf

from trainer.checkpoints import bundle
from trainer.checkpoints.catalog import BOOKKEEPING, bookkeeping
from trainer.errors import TrainerError
from trainer.pipeline.plan import Position
from trainer.variables.inventory import Rule
from trainer.variables.layout import DenseGroup, Group, TableGroup
from trainer.variables.store import Store

v1 = tf.compat.v1
_HISTOGRAM_ROWS = 1024


def _parts(store: Store) -> Iterator[tuple[Group, int, str, float]]:
    """For each packed tensor: its group, its place in a shard's state, its suffix, its filler."""
    for group in store.groups:
        yield group, 0, "", 0
        for index, (slot, first) in enumerate(store.slots_of(group).items(), start=1):
            yield group, index, f"/{slot}", first


class Restorer:
    """Fills a store from checkpoints. Optimizer slots that are not among `saved` start afresh."""

    def __init__(self, store: Store, saved: Container[str] = ()) -> None:
        self._prefix = v1.placeholder(tf.string, [])
        self._saved = saved
        assigned = []
        for group, index, suffix, filler in _parts(store):
            shards: list[Any] = [None] * group.shards
            if isinstance(group, DenseGroup):
                wanted = [(m.name, suffix, "", m.shape) for m in group.members]
                shards = group.split(group.pack(self._read(group, wanted, filler), filler))
            for shard, value in enumerate(shards):
                with store.on(shard):
                    if isinstance(group, TableGroup):
                        value = self._table_shard(group, shard, suffix, filler)
                    assigned.append(
                        store.state[group][shard][index].assign(value, read_value=False)
                    )
        self._restore = assigned

    def restore(self, session: Any, prefix: str) -> None:
        session.run(self._restore, {self._prefix: prefix})

    def _table_shard(self, group: TableGroup, shard: int, suffix: str, filler: float) -> tf.Tensor:
        pieces = list(group.pieces(shard))
        wanted = [
            (
                piece.table.name,
                suffix,
                bundle.slice_spec(piece.table.shape, piece.start, piece.stop),
                (piece.stop - piece.start, *group.row_shape),
            )
            for piece in pieces
        ]
        parts, filled = [], 0
        for piece, value in zip(pieces, self._read(group, wanted, filler), strict=True):
            parts += [_fill(group, (piece.offset - filled, *group.row_shape), filler), value]
            filled = piece.offset + piece.stop - piece.start
        parts.append(_fill(group, (group.shard_rows - filled, *group.row_shape), filler))
        return tf.concat(parts, 0)

    def _read(self, group: Group, wanted: list[Any], filler: float) -> list[tf.Tensor]:
        present = [not suffix or name + suffix in self._saved for name, suffix, _, _ in wanted]
        entries = [
            (name + suffix, spec, group.dtype)
            for (name, suffix, spec, _), found in zip(wanted, present, strict=True)
            if found
        ]
        values = iter(bundle.restore(self._prefix, entries))
        return [
            next(values) if found else _fill(group, shape, filler)
            for (*_, shape), found in zip(wanted, present, strict=True)
        ]


def _fill(group: Group, shape: tuple[int, ...], filler: float) -> tf.Tensor:
    return tf.fill(tf.constant(shape, tf.int64), tf.constant(filler, group.dtype))


class Snapshot:
    """A second copy of the store, taken in memory and written out while training goes on.

    A dense copy shares its buffer until the next update, so `take` costs only a copy of the tables.
    """

    def __init__(self, store: Store) -> None:
        copies = store.allocate("snapshot")
        self._folder = v1.placeholder(tf.string, [])
        self._bookkeeping = [v1.placeholder(tf.int64) for _ in BOOKKEEPING]
        self.take, self.release, self._finite = [], [], []
        self.samples: dict[str, tf.Tensor] = {}
        own: list[bundle.Entry] = []
        sharded: list[list[bundle.Entry]] = [[] for _ in store.devices]
        self._count = 0
        for group, index, suffix, _ in _parts(store):
            self._count += len(group.members)
            values = []
            for shard in range(group.shards):
                live, copy = store.state[group][shard][index], copies[group][shard][index]
                with store.on(shard):
                    self.take.append(copy.assign(live, read_value=False))
                    self.release.append(tf.raw_ops.DestroyResourceOp(resource=copy.handle))
                    values.append(copy.read_value())
                    if group.rule is Rule.GRADIENT and not suffix:
                        self._finite.append(tf.reduce_all(tf.math.is_finite(values[-1])))
                    if isinstance(group, TableGroup):
                        sharded[shard] += self._slices(group, shard, values[-1], suffix)
            if isinstance(group, DenseGroup):
                unpacked = zip(group.members, group.unpack(tf.concat(values, 0)), strict=True)
                entries = [(member.name + suffix, "", value) for member, value in unpacked]
                own += entries
                self.samples.update({name: value for name, _, value in entries if not suffix})
        own += [(name, "", fed) for name, fed in zip(BOOKKEEPING, self._bookkeeping, strict=True)]
        self._save = [bundle.save(self._folder + "dense", own)]
        for shard, entries in enumerate(sharded):
            if entries:
                with store.on(shard):
                    self._save.append(bundle.save(self._folder + f"tables-{shard}", entries))

    def write(self, session: Any, folder: str, position: Position) -> None:
        if not all(session.run(self._finite)):
            raise TrainerError(
                f"The weights are not finite at step {position.step}, so they were not saved. "
                "Lower the learning rate or set the optimizer's clip_norm, then run again to "
                "resume from the last checkpoint."
            )
        values = [value for _, _, value in bookkeeping(position, self._count)]
        feed = dict(zip(self._bookkeeping, values, strict=True))
        session.run(self._save, {**feed, self._folder: os.path.join(folder, "")})

    def _slices(
        self, group: TableGroup, shard: int, value: tf.Tensor, suffix: str
    ) -> list[bundle.Entry]:
        entries = []
        for piece in group.pieces(shard):
            rows = value[piece.offset : piece.offset + piece.stop - piece.start]
            spec = bundle.slice_spec(piece.table.shape, piece.start, piece.stop)
            entries.append((piece.table.name + suffix, spec, rows))
            if piece.start == 0 and not suffix:
                self.samples[piece.table.name] = rows[:_HISTOGRAM_ROWS]
        return entries
