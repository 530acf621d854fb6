"""Fills keyed tables from a checkpoint. This task deals out the keys; each ps reads its rows."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Session
from trainer.checkpoints import keyed
from trainer.checkpoints.bundle import Slice
from trainer.checkpoints.catalog import Checkpoint
from trainer.errors import ConfigError
from trainer.optimizers import Slot
from trainer.variables.group import Group, Saved, in_checkpoint
from trainer.variables.keyed import mixing
from trainer.variables.keyed.register import FIRST, TABLES
from trainer.variables.keyed.shard import KeyedShard
from trainer.variables.rows import scatter

v1 = tf.compat.v1
_MOST_ROWS = 2**31 - 2**21
# Beyond an even share of the rows, since keys fall to the shards by chance.
_MARGIN, _MARGIN_ROWS = 1.25, 1 << 16


class Loader:
    def __init__(
        self, group: Group, shards: Sequence[KeyedShard], parts: Sequence[Slot], saved: Saved
    ) -> None:
        self._group, self._parts, self._saved = group, parts, saved
        self._capacity, self._expected = v1.placeholder(tf.int32, []), v1.placeholder(tf.int32, [2])
        self._step, self._added = v1.placeholder(tf.int64, []), v1.placeholder(tf.int64, [None])
        self._address = v1.placeholder(tf.string, [2, 1])
        self._rows = v1.placeholder(tf.int32, [2])
        self._entries = v1.placeholder(tf.int64, [None, None])
        self._column = self._read(tf.int64)
        self._reset, self._begin, self._enter, self._fill = [], [], [], []
        for index, shard in enumerate(shards):
            with group.home.on(index), tf.control_dependencies([saved.permit(index)]):
                added = self._added * int(index == 0)
                self._reset.append(shard.reset(self._capacity, self._expected, self._step, added))
                self._begin.append(shard.begin())
                absent = tf.zeros(tf.shape(self._entries)[:1], tf.int32)
                self._enter.append(
                    [r.enter(r.places(absent), self._entries) for r in shard.registers]
                )
                rows, values = tf.range(*tf.unstack(self._rows)), self._read(group.dtype)
                self._fill.append(
                    [
                        (scatter(variable, rows, part.first), scatter(variable, rows, values))
                        for variable, part in zip(shard.state, parts, strict=True)
                    ]
                )

    def load(self, session: Session, checkpoint: Checkpoint, prefix: str) -> None:
        def run(fetches: object, part: Slice, feed: Mapping[tf.Tensor, object]) -> np.ndarray:
            address = {self._saved.prefix: prefix, self._address: [[part.tensor.name], [part.spec]]}
            return np.asarray(session.run(fetches, {**feed, **address}))

        def read(name: str, rows: range) -> np.ndarray:
            return run(self._column, Slice(tensors[name], rows), {})

        tensors, names = checkpoint.tensors, [member.name for member in self._group.members]
        added = [0, *(read(keyed.ADDED + name, range(0)) for name in names)]
        self._make_room(session, checkpoint, added)
        used = [FIRST for _ in self._enter]
        for number, name in enumerate(names, 1):
            vectors, candidates = tensors[name], tensors[name + keyed.CANDIDATES]
            for _, rows in vectors.slices(range(vectors.shape[0])):
                columns = [read(name + suffix, rows) for suffix in (keyed.KEYS, keyed.LAST_STEPS)]
                for shard, at, entries in self._deal(np.stack(columns, 1), name, number):
                    own = Slice(vectors, rows[at : at + len(entries)])
                    feed = {self._rows: [used[shard], used[shard] + len(entries)]}
                    for slot, (afresh, restored) in zip(
                        self._parts, self._fill[shard], strict=True
                    ):
                        part = in_checkpoint(own, slot)
                        run(restored if part.tensor.name in tensors else afresh, part, feed)
                    session.run(self._enter[shard][0], {self._entries: entries})
                    used[shard] += len(entries)
            for _, rows in (
                candidates.slices(range(candidates.shape[0])) if self._enter[0][1:] else ()
            ):
                for shard, _, entries in self._deal(read(candidates.name, rows), name, number):
                    session.run(self._enter[shard][1], {self._entries: entries})

    def _make_room(self, session: Session, checkpoint: Checkpoint, added: Sequence[object]) -> None:
        members, shards = self._group.members, len(self._enter)
        expected = [
            sum(checkpoint.tensors[member.name + suffix].shape[0] for member in members) // shards
            for suffix in (keyed.KEYS, keyed.CANDIDATES)
        ]
        row_bytes = len(self._parts) * members[0].shape[1] * self._group.dtype.size + 32
        needed = int(max(expected) * _MARGIN) + _MARGIN_ROWS
        feed = {
            self._capacity: min(max(needed, self._saved.reservable // row_bytes), _MOST_ROWS),
            self._expected: expected,
            self._step: checkpoint.position.step,
            self._added: added,
        }
        try:
            session.run(self._reset, feed)
        except tf.errors.ResourceExhaustedError:
            raise ConfigError(
                f"There is no room for the keyed table {members[0].name!r}. If its rows do not "
                "fit in memory, add ps tasks. Otherwise it cannot reserve address space: lift any "
                "`ulimit -v`, or set TF_ONEDNN_USE_SYSTEM_ALLOCATOR=0."
            ) from None
        session.run(self._begin)

    def _deal(
        self, saved: np.ndarray, name: str, number: int
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each shard, where its rows begin among these, and their entries."""
        entries = saved.copy()
        entries[:, 0] = mixing.mix(saved[:, 0]) ^ mixing.salt(name)
        entries[:, 1] = saved[:, 1] * TABLES + number
        shards = len(self._enter)
        edges = np.searchsorted(mixing.owners(entries[:, 0], shards), np.arange(shards + 1))
        for shard, (start, stop) in enumerate(itertools.pairwise(edges.tolist())):
            if start < stop:
                yield shard, start, entries[start:stop]

    def _read(self, dtype: tf.DType) -> tf.Tensor:
        names, specs = tf.unstack(self._address)
        return tf.raw_ops.RestoreV2(
            prefix=self._saved.prefix, tensor_names=names, shape_and_slices=specs, dtypes=[dtype]
        )[0]
