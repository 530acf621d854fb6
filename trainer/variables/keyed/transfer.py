"""Hands keyed tables over to a checkpoint, and takes them back.

The keys pass through the master, which sorts them or deals them out. The vectors stay on the ps.
"""

import functools
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.base import mixing
from trainer.base.calls import Call
from trainer.base.graphs import scratch_variable
from trainer.checkpoints import bundle, contents
from trainer.checkpoints.bundle import Entry
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.checkpoints.groups import GroupLoader, GroupSnapshot, RowReader, Rows, RowWriter
from trainer.checkpoints.reading import ChainReader, Piece, SavedRows
from trainer.checkpoints.saving import sliced
from trainer.errors import ConfigError
from trainer.tracing.specs import Keying, VariableSpec
from trainer.variables.group import Group
from trainer.variables.keyed.register import CHUNK_ROWS, FIRST, TABLES, Register, chunk
from trainer.variables.keyed.shard import KeyedShard
from trainer.variables.rows import MOST_ROWS

v1 = tf.compat.v1
# Beyond an even share of the rows, since keys fall to the shards by chance.
_MARGIN, _MARGIN_ROWS = 1.25, 1 << 16
# What a row takes in the index and the register.
_INDEX_BYTES = 32


class _SavedEntries:
    """The entries that one of a shard's registers had at the snapshot, down to the `oldest`."""

    def __init__(self, shard: KeyedShard, register: Register, oldest: tf.Variable) -> None:
        after_step, start = v1.placeholder(tf.int64, []), v1.placeholder(tf.int32, [])
        least_stamp = tf.maximum(oldest.read_value(), (after_step + 1) * TABLES)
        stop = register.undo.stop()
        rows, entries = register.saved(chunk(start, stop), least_stamp)
        self._fetch = Call([stop, rows, entries], [after_step, start])
        self._tally = Call([stop, shard.tally(entries, least_stamp)], [after_step, start])

    def count(self, since: int | None) -> np.ndarray:
        """How many live entries each table has, of those last used after a step."""
        return np.sum([counts for (counts,) in _in_chunks(self._tally, since)], 0)

    def by_table(self, members: Sequence[VariableSpec], since: int | None) -> Iterator[Rows]:
        """Those entries, in a checkpoint's order: each a key, its last step and any count."""
        rows, entries = map(np.concatenate, zip(*_in_chunks(self._fetch, since), strict=True))
        tables = entries[:, 1].astype(np.uint16)
        for number, member in enumerate(members, 1):
            places, salt = np.flatnonzero(tables == number), mixing.salt(member.name)
            places = places[np.argsort(entries[places, 0] ^ salt)]
            own = entries[places]
            own[:, 0] = mixing.unmix(own[:, 0] ^ salt)
            own[:, 1] //= TABLES
            yield Rows(member.name, rows[places], own)


def _in_chunks(call: Call, since: int | None) -> Iterator[list[np.ndarray]]:
    """Runs a call on each chunk of a register's rows. Its first result says where they end."""
    for start in itertools.count(FIRST, CHUNK_ROWS):
        stop, *results = call(-1 if since is None else since, start)
        yield results
        if start + CHUNK_ROWS >= stop:
            return


class KeyedSnapshot(GroupSnapshot):
    """Has each shard log the entries and vectors that change afterwards."""

    members: Sequence[VariableSpec]

    def __init__(self, group: Group, shards: Sequence[KeyedShard], keying: Keying) -> None:
        super().__init__(group.members, group.slots, may_diverge=group.may_diverge)
        self._home, self._shards = group.home, shards
        self._idle_steps = keying.max_idle_steps
        self._admitted: list[_SavedEntries] = []
        self._candidates: list[_SavedEntries] = []
        added = [self._add_shard(group, index, shard) for index, shard in enumerate(shards)]
        self._read_added = Call(added)

    def weight_writers(self) -> list[RowWriter]:
        writers = []
        for index, shard in enumerate(self._shards):
            with self._home.on(index):
                writers.append(
                    RowWriter(self.slots[:1], tf.int32, shard.admitted.undo.read_weights)
                )
        return writers

    def weight_entries(self, step: int) -> Iterator[Entry]:
        for member in self.members if self._idle_steps else ():
            oldest = step - (self._idle_steps or 0) + 1
            yield bundle.integers(contents.OLDEST + member.name, oldest)

    def entries(self, step: int, since: int | None) -> Iterator[Entry]:
        if since is not None:
            yield from self.weight_entries(step)
        added = np.sum(self._read_added(), 0)[1:]
        totals = np.zeros(len(self.members), np.int64)
        for saved in self._candidates:
            totals += saved.count(since)
        columns = {}
        for member, ever, total in zip(self.members, added, totals.tolist(), strict=True):
            name = member.name
            yield bundle.integers(contents.ADDED + name, ever)
            columns[name] = contents.keyed_column(name, contents.CANDIDATES, total)
            if not total:
                yield columns[name].whole(), np.empty(columns[name].shape, np.int64)
        written = dict.fromkeys(columns, 0)
        for saved in self._candidates:
            for name, _, found in saved.by_table(self.members, since):
                assert found is not None
                yield from sliced(columns[name], written[name], found)
                written[name] += len(found)

    def count_rows(self) -> Mapping[str, int]:
        totals = np.sum([saved.count(None) for saved in self._admitted], 0).tolist()
        return {member.name: total for member, total in zip(self.members, totals, strict=True)}

    def rows(self, shard: int, step: int, since: int | None) -> Iterator[Rows]:
        for table in self._admitted[shard].by_table(self.members, since):
            if since is None and not self._idle_steps and table.ids is not None:
                # Keys begin to age only once they can be forgotten.
                table.ids[:, 1] = step
            yield table

    def _add_shard(self, group: Group, index: int, shard: KeyedShard) -> tf.Tensor:
        """Builds one shard's ops. Returns how many rows it had ever given each table."""
        name = f"{group.home.name}/snapshot/{index}"
        undo, registers = shard.admitted.undo, shard.registers
        with group.home.on(index):
            with tf.name_scope(f"{name}/"):
                added = scratch_variable(shard.added.shape, tf.int64, "added")
                oldest = scratch_variable([], tf.int64, "oldest")
            admitted, *candidates = (_SavedEntries(shard, each, oldest) for each in registers)
        read = functools.partial(undo.read, part=slice(-1))
        self.writers.append(group.row_writer(index, tf.int32, read, undo.drop))
        self._admitted.append(admitted)
        self._candidates += candidates

        def take() -> list[tf.Operation]:
            return [
                added.assign(shard.added.read_value(), read_value=False),
                oldest.assign(shard.oldest(), read_value=False),
                *(each.undo.begin(FIRST, each.used()) for each in registers),
            ]

        with group.home.permitted(index):
            self.take.append(shard.exclusively(take))
            self.release.append(shard.exclusively(lambda: [each.undo.end() for each in registers]))
        with group.home.on(index):
            return added.read_value()


class KeyedLoader(GroupLoader):
    """Empties each shard, and then enters the saved keys that belong to it."""

    def __init__(self, group: Group, shards: Sequence[KeyedShard]) -> None:
        self.tables, self.shards = [member.name for member in group.members], len(shards)
        self._readers = []
        self._reservable = group.home.reservable
        self._row_bytes = len(group.slots) * group.members[0].with_rows(1).bytes + _INDEX_BYTES
        self._numbers = {table: number for number, table in enumerate(self.tables, 1)}
        capacity, expected = v1.placeholder(tf.int32, []), v1.placeholder(tf.int32, [2])
        step, added = v1.placeholder(tf.int64, []), v1.placeholder(tf.int64, [None])
        entries = v1.placeholder(tf.int64, [None, None])
        resets, begins = [], []
        # By shard: a call for the admitted keys, and one for any candidates.
        self._put: list[list[Call]] = []
        for index, shard in enumerate(shards):
            with group.home.permitted(index):
                # The first shard takes over the count of rows that were ever added.
                resets += shard.reset(capacity, expected, step, added * int(index == 0))
                begins += shard.begin()
                self._put.append(
                    [Call([shard.put(r, entries)], [entries]) for r in shard.registers]
                )
                self._readers.append(
                    RowReader(group.slots, tf.int32, shard.state, is_prefilled=False)
                )
        self._reset = Call(resets, [capacity, expected, step, added])
        self._begin = Call(begins)
        self._locks = [threading.Lock() for _ in shards]

    def begin(self, reader: ChainReader) -> None:
        chain, names = reader.chain, self.tables
        expected = [
            sum(chain.base.tensors[name + suffix].shape[0] for name in names) // self.shards
            for suffix in (contents.KEYS, contents.CANDIDATES)
        ]
        needed = int(max(expected) * _MARGIN) + _MARGIN_ROWS
        capacity = min(max(needed, self._reservable // self._row_bytes), MOST_ROWS)
        added = [0, *(chain.tip.numbers[contents.ADDED + name] for name in names)]
        try:
            self._reset(capacity, expected, chain.step, added)
        except tf.errors.ResourceExhaustedError:
            raise ConfigError(
                f"There is no room for the keyed table {names[0]!r}. Add ps tasks, or give them "
                "more memory."
            ) from None
        self._begin()

    def load(self, piece: Piece) -> None:
        for shard, places, entries in self._deal(piece.tables):
            # The lock lasts while the rows are read too, since a shard that grows is copied.
            with self._locks[shard]:
                (rows,) = self._put[shard][0](entries)
                self._readers[shard].read(piece, places, rows)

    def finish(self, reader: ChainReader, checkpoint: Checkpoint) -> None:
        """Enters the keys that were on their way to being admitted."""
        if len(self._put[0]) == 1:
            return
        for name in self.tables:
            candidates = checkpoint.tensors[name + contents.CANDIDATES]
            for rows in candidates.slices(range(candidates.shape[0])):
                saved = reader.remembered(name, reader.of(checkpoint).read(rows))
                for shard, _, entries in self._deal({name: saved}):
                    self._put[shard][1](entries)

    def _deal(
        self, tables: Mapping[str, SavedRows]
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each shard, with the places of its rows and their entries in a register."""
        places = np.concatenate([saved.places for saved in tables.values()])
        entries = np.concatenate([self._entries(name, saved.ids) for name, saved in tables.items()])
        owners = mixing.owners(entries[:, 0], self.shards)
        for shard in np.flatnonzero(np.bincount(owners)).tolist():
            yield shard, places[owners == shard], entries[owners == shard]

    def _entries(self, table: str, ids: np.ndarray) -> np.ndarray:
        codes = mixing.mix(ids[:, 0]) ^ mixing.salt(table)
        stamps = ids[:, 1] * TABLES + self._numbers[table]
        return np.column_stack([codes, stamps, ids[:, 2:]])
