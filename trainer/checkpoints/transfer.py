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
        self._zero = v1.placeholder(tf.int64, [])
        self._saved = saved
        self._restore: list[Any] = []
        last: list[list[Any]] = [[] for _ in store.devices]
        for group, index, suffix, filler in _parts(store):
            variables = [state[index] for state in store.state[group]]
            if isinstance(group, DenseGroup):
                values = group.split(group.pack(self._read(group, suffix, filler), filler))
            for shard, variable in enumerate(variables):
                with store.on(shard), tf.control_dependencies(last[shard]):
                    if isinstance(group, TableGroup):
                        last[shard] = [self._fill_shard(variable, group, shard, suffix, filler)]
                        self._restore += last[shard]
                    else:
                        self._restore.append(variable.assign(values[shard], read_value=False))

    def restore(self, session: Any, prefix: str) -> None:
        session.run(self._restore, {self._prefix: prefix, self._zero: 0})

    def _fill_shard(
        self, variable: tf.Variable, group: TableGroup, shard: int, suffix: str, filler: float
    ) -> tf.Operation:
        """One piece after another, so that memory holds the shard and a single piece."""
        with tf.control_dependencies(
            [tf.raw_ops.DestroyResourceOp(resource=variable.handle, ignore_lookup_error=True)]
        ):
            # Graph optimisers would compute a constant one too, only to find it too large to keep.
            shape = tf.constant(group.shard_shape, tf.int64) + self._zero
            done = variable.assign(
                tf.fill(shape, tf.constant(filler, group.dtype)), read_value=False
            )
        for piece in group.pieces(shard):
            name = piece.table.name + suffix
            if suffix and name not in self._saved:
                continue
            spec = bundle.slice_spec(piece.table.shape, piece.start, piece.stop)
            with tf.control_dependencies([done]):
                (rows,) = bundle.restore(self._prefix, [(name, spec, group.dtype)])
            done = tf.raw_ops.ResourceScatterUpdate(
                resource=variable.handle,
                indices=tf.range(tf.shape(rows, group.key_dtype)[0]) + piece.offset,
                updates=rows,
            )
        return done

    def _read(self, group: DenseGroup, suffix: str, filler: float) -> list[tf.Tensor]:
        present = [m for m in group.members if not suffix or m.name + suffix in self._saved]
        values = bundle.restore(self._prefix, [(m.name + suffix, "", m.dtype) for m in present])
        found = dict(zip(present, values, strict=True))
        return [found[m] if m in found else _fill(group, m.shape, filler) for m in group.members]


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
