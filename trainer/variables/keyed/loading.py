"""Fills keyed tables from a checkpoint. This task deals out the keys; each ps reads its rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Session
from trainer.checkpoints import keyed
from trainer.checkpoints.bundle import Slice
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.checkpoints.deltas import OLDEST, Chain
from trainer.errors import ConfigError
from trainer.variables.group import Group
from trainer.variables.keyed import mixing
from trainer.variables.keyed.register import TABLES
from trainer.variables.keyed.shard import KeyedShard
from trainer.variables.row_files import Held, RowLoader, SliceReader, changes_in
from trainer.variables.rows import MOST_ROWS
from trainer.variables.saving import Saved

v1 = tf.compat.v1
# Beyond an even share of the rows, since keys fall to the shards by chance.
_MARGIN, _MARGIN_ROWS = 1.25, 1 << 16


class Loader:
    def __init__(self, group: Group, shards: Sequence[KeyedShard], saved: Saved) -> None:
        self._group, self._reservable = group, saved.reservable
        self._numbers = {member.name: number for number, member in enumerate(group.members, 1)}
        self._capacity, self._expected = v1.placeholder(tf.int32, []), v1.placeholder(tf.int32, [2])
        self._step, self._added = saved.step, v1.placeholder(tf.int64, [None])
        self._entries = v1.placeholder(tf.int64, [None, None])
        self._reader = SliceReader(tf.int64)
        self._reset, self._begin, self._put, self._rows = [], [], [], []
        for index, shard in enumerate(shards):
            with group.home.on(index), tf.control_dependencies([saved.permit(index)]):
                added = self._added * int(index == 0)
                self._reset.append(shard.reset(self._capacity, self._expected, self._step, added))
                self._begin.append(shard.begin())
                self._put.append([shard.put(each, self._entries) for each in shard.registers])
                self._rows.append(RowLoader(group, shard.state))

    def load(self, session: Session, chain: Chain) -> None:
        self._make_room(session, chain)
        for saved in (chain.base, *chain.deltas):
            for weights, tables in self._admitted(session, saved):
                for shard, places, entries in self._deal(tables, chain.tip):
                    rows = session.run(self._put[shard][0], {self._entries: entries})
                    own = Slice(weights.tensor, weights.rows[places[0] : places[-1] + 1])
                    self._rows[shard].load(session, saved, own, places - places[0], rows)
            for name in self._numbers if self._put[0][1:] else ():
                candidates = saved.tensors[name + keyed.CANDIDATES]
                for part in candidates.slices(range(candidates.shape[0])):
                    found = self._reader.read(session, saved, part)
                    for shard, _, entries in self._deal({name: _placed(found)}, chain.tip):
                        session.run(self._put[shard][1], {self._entries: entries})

    def _admitted(self, session: Session, saved: Checkpoint) -> Iterator[tuple[Slice, Held]]:
        for name in self._numbers:
            vectors = saved.tensors[name]
            for part in vectors.slices(range(vectors.shape[0])):
                columns = (saved.tensors[name + each] for each in (keyed.KEYS, keyed.LAST_STEPS))
                ids = [self._reader.read(session, saved, Slice(c, part.rows)) for c in columns]
                yield part, {name: _placed(np.stack(ids, 1))}
        yield from changes_in(session, self._reader, saved, self._numbers)

    def _make_room(self, session: Session, chain: Chain) -> None:
        members, shards = self._group.members, len(self._put)
        expected = [
            sum(chain.base.tensors[member.name + suffix].shape[0] for member in members) // shards
            for suffix in (keyed.KEYS, keyed.CANDIDATES)
        ]
        row_bytes = len(self._group.parts) * members[0].shape[1] * self._group.dtype.size + 32
        needed = int(max(expected) * _MARGIN) + _MARGIN_ROWS
        feed = {
            self._capacity: min(max(needed, self._reservable // row_bytes), MOST_ROWS),
            self._expected: expected,
            self._step: chain.position.step,
            self._added: [0, *(chain.tip.numbers[keyed.ADDED + name] for name in self._numbers)],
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

    def _deal(self, tables: Held, tip: Checkpoint) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each shard, and the places and entries of its rows that were not forgotten later."""
        columns = []
        for name, (places, saved) in tables.items():
            is_alive = saved[:, 1] >= tip.numbers.get(OLDEST + name, 0)
            entries = saved[is_alive]
            entries[:, 0] = mixing.mix(entries[:, 0]) ^ mixing.salt(name)
            entries[:, 1] = entries[:, 1] * TABLES + self._numbers[name]
            columns.append((places[is_alive], entries))
        places, entries = map(np.concatenate, zip(*columns, strict=True))
        owners = mixing.owners(entries[:, 0], len(self._put))
        for shard in range(len(self._put)):
            if (own := owners == shard).any():
                yield shard, places[own], entries[own]


def _placed(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(len(ids), dtype=np.int32), ids
