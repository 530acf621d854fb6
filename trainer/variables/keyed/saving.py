"""Writes keyed tables to a checkpoint. This task sorts the keys, and each ps writes its rows."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Node, Session, scratch_variable
from trainer.checkpoints import bundle, keyed
from trainer.checkpoints.bundle import Entry, Slice, TensorInfo
from trainer.optimizers import Slot
from trainer.variables.group import Copy, Group, in_checkpoint, not_finite
from trainer.variables.keyed import mixing
from trainer.variables.keyed.register import FIRST, TABLES, Register
from trainer.variables.keyed.shard import KeyedShard
from trainer.variables.rows import destroy
from trainer.variables.specs import VariableSpec

v1 = tf.compat.v1
_FETCHED_ENTRIES = 1 << 20


class _KeptEntries:
    """A copy of a register's entries."""

    def __init__(self, name: str, shard: KeyedShard, register: Register) -> None:
        self._register, self._shard = register, shard
        with tf.name_scope(f"{name}/"):
            self.entries = scratch_variable([None, register.columns], tf.int64, "entries")
            self._oldest = scratch_variable([], tf.int64, "oldest")
        self._start = v1.placeholder(tf.int32, [])
        self._some = self.entries.read_value()[self._start : self._start + _FETCHED_ENTRIES]
        self._facts = [tf.shape(self.entries.read_value())[0], self._oldest.read_value()]
        self.tally = shard.tally(self.entries.read_value(), self._oldest.read_value())

    def take(self) -> list[tf.Operation]:
        return [
            self.entries.assign(self._register.entries(), read_value=False),
            self._oldest.assign(self._shard.oldest(), read_value=False),
        ]

    def by_table(
        self, session: Session, members: Sequence[VariableSpec]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each member's live rows in a checkpoint's order, and their key, last step and count."""
        count, oldest = session.run(self._facts)
        entries = np.empty((count, self._register.columns), np.int64)
        for start in range(0, count, _FETCHED_ENTRIES):
            entries[start : start + _FETCHED_ENTRIES] = session.run(
                self._some, {self._start: start}
            )
        tables = entries[:, 1].astype(np.uint16) * (entries[:, 1] >= oldest)
        for number, member in enumerate(members, 1):
            rows = np.flatnonzero(tables == number).astype(np.int32)
            salt = mixing.salt(member.name)
            rows = rows[np.argsort(entries[rows, 0] ^ salt)]
            own = entries[rows]
            own[:, 0] = mixing.unmix(own[:, 0] ^ salt)
            own[:, 1] //= TABLES
            yield rows + FIRST, own


class Writer:
    def __init__(
        self, group: Group, shards: Sequence[KeyedShard], parts: Sequence[Slot], copy: Copy
    ) -> None:
        self._members, self._parts = group.members, parts
        self._tracks_steps = bool(
            group.optimizer and self._members[0].keying and self._members[0].keying.max_idle_steps
        )
        self._rows = v1.placeholder(tf.int32, [None])
        self._prefix = v1.placeholder(tf.string, [])
        self._addresses = v1.placeholder(tf.string, [2, len(parts)])
        self._kept: list[list[_KeptEntries]] = []
        self._added: list[tf.Variable] = []
        self._saves: list[list[Node]] = []
        for index, shard in enumerate(shards):
            with group.home.on(index):
                self._add_shard(f"{group.home.name}/snapshot/{index}", shard)
            with group.home.on(index, copy.after):
                copy.take.append(shard.exclusively(lambda s=shard: self._take(s)))  # type: ignore[misc]
                copy.release.append(shard.exclusively(lambda s=shard: [s.undo.end()]))  # type: ignore[misc]
                copy.release += [destroy(kept.entries) for kept in self._kept[-1]]
        for member in group.members:
            copy.names += [in_checkpoint(member.whole(), part).tensor.name for part in parts]
            copy.names += [keyed.ADDED + member.name, *(member.name + s for s in keyed.SUFFIXES)]

    def write(self, session: Session, draft: bundle.Draft, step: int) -> Iterator[Entry]:
        """Has the shards write their rows, and yields what this task must write."""
        added, tallies = session.run(
            [self._added, [[k.tally for k in each] for each in self._kept]]
        )
        # By shard, register and member.
        counts = np.zeros((len(tallies), 2, len(self._members)), np.int64)
        counts[:, : len(tallies[0])] = tallies
        totals, starts = counts.sum(0).tolist(), (counts.cumsum(0) - counts).tolist()
        for index, member in enumerate(self._members):
            yield bundle.number(keyed.ADDED + member.name, np.sum(added, 0)[index + 1])
            for each in self._tensors(member, totals[0][index], totals[1][index]):
                if not each.shape[0]:
                    yield each.whole(), np.empty(each.shape, each.dtype.as_numpy_dtype)
        for shard, (admitted, *candidates) in enumerate(self._kept):
            for index, (rows, own) in enumerate(admitted.by_table(session, self._members)):
                name, total, start = (
                    self._members[index].name,
                    totals[0][index],
                    starts[shard][0][index],
                )
                vectors = TensorInfo(name, (total, *self._members[index].shape[1:]), tf.float32)
                for part in vectors.slices(range(start, start + len(rows))):
                    some = rows[part.rows.start - start : part.rows.stop - start]
                    self._save(session, draft, shard, part, some, step)
                last_steps = own[:, 1] if self._tracks_steps else np.broadcast_to(step, len(own))
                yield from _cut(keyed.column(name, keyed.KEYS, total), start, own[:, 0])
                yield from _cut(keyed.column(name, keyed.LAST_STEPS, total), start, last_steps)
            for kept in candidates:
                for index, (_, own) in enumerate(kept.by_table(session, self._members)):
                    whole = keyed.column(
                        self._members[index].name, keyed.CANDIDATES, totals[1][index]
                    )
                    yield from _cut(whole, starts[shard][1][index], own)

    def _add_shard(self, name: str, shard: KeyedShard) -> None:
        registers = enumerate(shard.registers)
        self._kept.append([_KeptEntries(f"{name}/{n}", shard, each) for n, each in registers])
        with tf.name_scope(f"{name}/"):
            self._added.append(scratch_variable(shard.added.shape, tf.int64, "added"))
        values = shard.undo.read(self._rows)
        names, specs = tf.unstack(self._addresses)
        saved = tf.raw_ops.SaveV2(
            prefix=self._prefix, tensor_names=names, shape_and_slices=specs, tensors=values
        )
        self._saves.append([saved, tf.reduce_all(tf.math.is_finite(values[0]))])

    def _take(self, shard: KeyedShard) -> list[tf.Operation]:
        return [
            *(op for kept in self._kept[-1] for op in kept.take()),
            self._added[-1].assign(shard.added.read_value(), read_value=False),
            shard.undo.begin(FIRST, shard.admitted.used()),
        ]

    def _tensors(self, member: VariableSpec, rows: int, candidates: int) -> list[TensorInfo]:
        vectors = TensorInfo(member.name, (rows, *member.shape[1:]), member.dtype).whole()
        return [
            *(in_checkpoint(vectors, part).tensor for part in self._parts),
            *(keyed.column(member.name, s, rows) for s in (keyed.KEYS, keyed.LAST_STEPS)),
            keyed.column(member.name, keyed.CANDIDATES, candidates),
        ]

    def _save(
        self,
        session: Session,
        draft: bundle.Draft,
        shard: int,
        vectors: Slice,
        rows: np.ndarray,
        step: int,
    ) -> None:
        parts = [in_checkpoint(vectors, part) for part in self._parts]
        addresses = [[part.tensor.name for part in parts], [part.spec for part in parts]]
        feed = {self._rows: rows, self._prefix: draft.new_part(), self._addresses: addresses}
        folder = os.path.dirname(draft.folder)
        _, is_finite = bundle.on_files(folder, lambda: session.run(self._saves[shard], feed))
        if not is_finite:
            raise not_finite(vectors.tensor.name, step)


def _cut(tensor: TensorInfo, start: int, values: np.ndarray) -> Iterator[Entry]:
    for part in tensor.slices(range(start, start + len(values))):
        yield part, np.ascontiguousarray(values[part.rows.start - start : part.rows.stop - start])
