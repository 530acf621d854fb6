"""Writes keyed tables to a checkpoint. This task sorts the keys, and each ps writes its rows."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Session, scratch_variable
from trainer.checkpoints import bundle, keyed
from trainer.checkpoints.bundle import Entry, Slice, TensorInfo
from trainer.checkpoints.deltas import OLDEST
from trainer.variables.group import Group
from trainer.variables.keyed import mixing
from trainer.variables.keyed.register import FIRST, TABLES, Register
from trainer.variables.keyed.shard import KeyedShard
from trainer.variables.row_files import Changed, RowSaver, without_rows
from trainer.variables.rows import chosen, destroy
from trainer.variables.saving import Copy, Writing
from trainer.variables.specs import Keying, VariableSpec

v1 = tf.compat.v1
_FETCHED_ENTRIES = 1 << 20


class _KeptEntries:
    """A copy of a register's entries. Those that are wanted have a stamp of `least` or more."""

    def __init__(self, name: str, shard: KeyedShard, register: Register, least: tf.Tensor) -> None:
        self._register, self._shard = register, shard
        with tf.name_scope(f"{name}/"):
            self.entries = scratch_variable([None, register.columns], tf.int64, "entries")
            self._oldest = scratch_variable([], tf.int64, "oldest")
        entries, least = self.entries.read_value(), tf.maximum(self._oldest.read_value(), least)
        self._start = v1.placeholder(tf.int32, [])
        some = entries[self._start : self._start + _FETCHED_ENTRIES]
        wanted = chosen(some[:, 1] >= least)
        self._some = [tf.shape(entries)[0], wanted + self._start + FIRST, tf.gather(some, wanted)]
        self.tally = shard.tally(entries, least)

    def take(self) -> list[tf.Operation]:
        return [
            self.entries.assign(self._register.entries(), read_value=False),
            self._oldest.assign(self._shard.oldest(), read_value=False),
        ]

    def by_table(
        self, session: Session, feed: Mapping[tf.Tensor, int], members: Sequence[VariableSpec]
    ) -> Iterator[Changed]:
        """Each member's wanted rows in a checkpoint's order, with key, last step and any count."""
        fetched: list[list[np.ndarray]] = []
        count = 1
        while (start := len(fetched) * _FETCHED_ENTRIES) < count:
            count, *some = session.run(self._some, {**feed, self._start: start})
            fetched.append(some)
        rows, entries = map(np.concatenate, zip(*fetched, strict=True))
        del fetched
        tables = entries[:, 1].astype(np.uint16)
        for number, member in enumerate(members, 1):
            places, salt = np.flatnonzero(tables == number), mixing.salt(member.name)
            places = places[np.argsort(entries[places, 0] ^ salt)]
            own = entries[places]
            own[:, 0] = mixing.unmix(own[:, 0] ^ salt)
            own[:, 1] //= TABLES
            yield Changed(member.name, rows[places], own)


class Writer:
    def __init__(
        self, group: Group, shards: Sequence[KeyedShard], keying: Keying, copy: Copy
    ) -> None:
        self._group, self._members, self._idle = group, group.members, keying.max_idle_steps
        self._least = v1.placeholder(tf.int64, [])
        self._kept: list[list[_KeptEntries]] = []
        self._added: list[tf.Variable] = []
        self._savers: list[RowSaver] = []
        for index, shard in enumerate(shards):
            with group.home.on(index):
                self._add_shard(f"{group.home.name}/snapshot/{index}", shard)
            with group.home.on(index, copy.after):
                copy.take.append(shard.exclusively(lambda s=shard: self._take(s)))  # type: ignore[misc]
                copy.release.append(shard.exclusively(lambda s=shard: [s.undo.end()]))  # type: ignore[misc]
                copy.release += [destroy(kept.entries) for kept in self._kept[-1]]

    def write(self, writing: Writing) -> Iterator[Entry]:
        """Has the shards write their rows, and yields what this task must write."""
        session, is_delta = writing.session, writing.since is not None
        feed = {self._least: 0 if writing.since is None else (writing.since + 1) * TABLES}
        added, tallies = session.run(
            [self._added, [[k.tally for k in each] for each in self._kept]], feed
        )
        # By shard, register and member.
        counts = np.zeros((len(tallies), 2, len(self._members)), np.int64)
        counts[:, : len(tallies[0])] = tallies
        counts[:, 0] *= not is_delta
        totals, starts = counts.sum(0).tolist(), (counts.cumsum(0) - counts).tolist()
        for index, member in enumerate(self._members):
            yield bundle.number(keyed.ADDED + member.name, np.sum(added, 0)[index + 1])
            yield from self._empty(member, totals[0][index], totals[1][index])
            if is_delta and self._idle:
                yield bundle.number(OLDEST + member.name, writing.step - self._idle + 1)
        for shard, (admitted, *candidates) in enumerate(self._kept):
            tables, saver = admitted.by_table(session, feed, self._members), self._savers[shard]
            if is_delta:
                yield from saver.save_changes(writing, list(tables))
            else:
                for index, each in enumerate(tables):
                    vectors = self._members[index].with_rows(totals[0][index])
                    yield from self._save(writing, saver, vectors, starts[shard][0][index], each)
            for kept in candidates:
                for index, each in enumerate(kept.by_table(session, feed, self._members)):
                    whole = keyed.column(each.table, keyed.CANDIDATES, totals[1][index])
                    yield from _cut(whole, starts[shard][1][index], each.ids)

    def _add_shard(self, name: str, shard: KeyedShard) -> None:
        self._kept.append(
            [
                _KeptEntries(f"{name}/{number}", shard, register, self._least)
                for number, register in enumerate(shard.registers)
            ]
        )
        with tf.name_scope(f"{name}/"):
            self._added.append(scratch_variable(shard.added.shape, tf.int64, "added"))
        self._savers.append(RowSaver(self._group, shard.undo, in_order=False))

    def _take(self, shard: KeyedShard) -> list[tf.Operation]:
        return [
            *(op for kept in self._kept[-1] for op in kept.take()),
            self._added[-1].assign(shard.added.read_value(), read_value=False),
            shard.undo.begin(FIRST, shard.admitted.used()),
        ]

    def _empty(self, member: VariableSpec, rows: int, candidates: int) -> Iterator[Entry]:
        if not rows:
            yield from without_rows(self._group, member)
        for suffix in keyed.SUFFIXES:
            if not (candidates if suffix == keyed.CANDIDATES else rows):
                column = keyed.column(member.name, suffix, 0)
                yield column.whole(), np.empty(column.shape, np.int64)

    def _save(
        self, writing: Writing, saver: RowSaver, vectors: TensorInfo, start: int, own: Changed
    ) -> Iterator[Entry]:
        (name, rows, ids), total = own, vectors.shape[0]
        saver.save(writing, Slice(vectors, range(start, start + len(rows))), rows)
        # Keys begin to age only once they can be forgotten.
        steps = ids[:, 1] if self._idle else np.broadcast_to(writing.step, len(ids))
        yield from _cut(keyed.column(name, keyed.KEYS, total), start, ids[:, 0])
        yield from _cut(keyed.column(name, keyed.LAST_STEPS, total), start, steps)


def _cut(tensor: TensorInfo, start: int, values: np.ndarray) -> Iterator[Entry]:
    for part in tensor.slices(range(start, start + len(values))):
        yield part, np.ascontiguousarray(values[part.rows.start - start : part.rows.stop - start])
