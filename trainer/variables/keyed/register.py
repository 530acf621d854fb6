"""Gives each of a shard's codes a row number, and takes back those that have expired.

Whether an entry is alive is a rule about steps, so when its row is taken back changes no result.
TensorFlow may abandon a step between any two ops, so an entry comes alive with its last write, and
what an abandoned step left in the index is swept away before the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.base.graphs import Node, scatter, scratch_variable
from trainer.variables.rows import chosen, destroy, lengthen, reserve
from trainer.variables.undo import UndoLog

# Reads of an absent code go to one row, and writes that must have no effect to another.
ABSENT, SPARE, FIRST = range(3)
# An entry is its code, its stamp and any count. A stamp is the last step, and then the table.
TABLES = 1 << 16
_DEAD = -1
CHUNK_ROWS = 1 << 19
# Two codes that the hash table keeps for itself.
_EMPTY, _DELETED = 0x5BD1E9955BD1E995, 0x27D4EB2F165667C5
_LOAD = 0.7
_SLACK = 4  # rows are swept once they are a quarter more than were alive


class Found(NamedTuple):
    rows: tf.Tensor
    entries: tf.Tensor
    is_alive: tf.Tensor
    sweeps: tf.Tensor  # so far. Until the next, these codes keep these rows


class _Counters(NamedTuple):
    used: tf.Tensor  # rows, ever
    left: tf.Tensor  # of the free rows
    sweep_at: tf.Tensor  # this many used rows
    sweeps: tf.Tensor
    is_torn: tf.Tensor


class Places(NamedTuple):
    """Rows for some codes, before anything has been written."""

    rows: tf.Tensor
    is_fresh: tf.Tensor
    counters: _Counters


class Register:
    """An entry for each key's row. Those that are `mortal` die below the stamp `oldest`.

    The variables `beside` it have the same rows. Its `undo` log has those, and then the entries.
    """

    def __init__(
        self, name: str, columns: int, *, mortal: bool, beside: Sequence[tf.Variable] = ()
    ) -> None:
        self._beside = beside
        self._mortal = mortal
        self._index, self._rebuilt = (hash_table(f"{name}/{each}") for each in ("index", "rebuilt"))
        with tf.name_scope(f"{name}/"):
            self._entries = scratch_variable([None, columns], tf.int64, "entries")
            self._free = scratch_variable([None], tf.int32, "free")
            self._counters = scratch_variable([len(_Counters._fields)], tf.int32, "counters")
        self.undo = UndoLog(name, [*beside, self._entries])

    def used(self) -> tf.Tensor:
        return self._read().used

    def entries(self, rows: tf.Tensor | None = None) -> tf.Tensor:
        """Returns the entries of these rows, or of all from FIRST on."""
        return self._entries.sparse_read(tf.range(FIRST, self.used()) if rows is None else rows)

    def saved(self, rows: tf.Tensor, least_stamp: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Those rows that had at least this stamp at the snapshot, and the entries they had."""
        # A stamp only rises until its entry is retired, so most rows need no look at the log.
        stamps = self.entries(rows)[:, 1]
        rows = tf.gather(rows, chosen((stamps >= least_stamp) | tf.equal(stamps, _DEAD)))
        (entries,) = self.undo.read(rows, slice(-1, None))
        wanted = chosen(entries[:, 1] >= least_stamp)
        return tf.gather(rows, wanted), tf.gather(entries, wanted)

    def find(self, codes: tf.Tensor, oldest: tf.Tensor, earlier: Found | None = None) -> Found:
        """What an `earlier` search for the same codes has found is not sought again."""
        with tf.control_dependencies([codes]):
            sweeps = self._read().sweeps
        with tf.control_dependencies([sweeps]):
            if earlier:
                rows = earlier.rows * tf.cast(tf.equal(earlier.sweeps, sweeps), tf.int32)
                absent = chosen(tf.equal(rows, ABSENT))
                found = self._search(tf.gather(codes, absent))
                rows = tf.tensor_scatter_nd_update(rows, absent[:, None], found)
            else:
                rows = self._search(codes)
        entries = self._entries.sparse_read(rows)
        is_alive = entries[:, 1] >= oldest if self._mortal else rows > ABSENT
        return Found(rows, entries, is_alive, sweeps)

    def places(self, found: tf.Tensor) -> Places:
        """Gives each code that `find` looked for its row: the same, a free one or a new one."""
        with tf.control_dependencies([found]):
            counters = self._read()
        used, left = counters.used, counters.left
        is_fresh = tf.equal(found, ABSENT)
        ones = tf.cast(is_fresh, tf.int32)
        beyond, more = tf.cumsum(ones, exclusive=True) - left, tf.reduce_sum(ones) - left
        fresh = tf.where(
            beyond < 0, self._free.sparse_read(tf.maximum(-1 - beyond, 0)), used + beyond
        )
        counters = counters._replace(used=used + tf.maximum(more, 0), left=tf.maximum(-more, 0))
        return Places(tf.where(is_fresh, fresh, found), is_fresh, counters)

    def make_room(self, places: Places) -> tf.Tensor:
        """Lengthens this and the variables beside it, before `places` are written."""
        rows = places.counters.used
        with tf.control_dependencies([rows]):
            held = tf.raw_ops.VariableShape(input=self._entries.handle)[0]

        def grow() -> tf.Tensor:
            # The entries come last, since their size speaks for all.
            done: list[tf.Operation] = []
            for variable in (*self._beside, self._entries):
                with tf.control_dependencies(done):
                    done = [lengthen(variable, rows + rows // 2)]
            with tf.control_dependencies(done):
                return tf.identity(held)

        return tf.cond(rows > held, grow, lambda: held)

    def enter(self, places: Places, entries: tf.Tensor, after: Sequence[Node] = ()) -> tf.Operation:
        cleared = self.retire(tf.where(places.is_fresh, places.rows, SPARE))
        with tf.control_dependencies([cleared, *after]):
            counted = self._write(places.counters._replace(is_torn=1))
        with tf.control_dependencies([counted]):
            indexed = _insert(self._index, entries[:, 0], places.rows)
        with tf.control_dependencies([indexed]):
            written = self.rewrite(places.rows, entries)
        with tf.control_dependencies([written]):
            return self._write(places.counters)

    def rewrite(self, rows: tf.Tensor, entries: tf.Tensor) -> tf.Operation:
        return scatter(self._entries, rows, entries)

    def retire(self, rows: tf.Tensor) -> tf.Operation:
        return scatter(self._entries, rows, _DEAD)

    def sweep(self, coming: tf.Tensor, oldest: tf.Tensor) -> tf.Tensor:
        """Makes room for this many codes, if it is time to."""
        counters = self._read()

        def sweep() -> tf.Tensor:
            entries = self.entries()
            is_alive = entries[:, 1] >= oldest
            alive, free = chosen(is_alive), chosen(~is_alive) + FIRST
            limit = FIRST + tf.size(alive) + tf.size(alive) // _SLACK + 2 * coming
            # Removed keys would stay as tombstones, until a search for an absent one never ended.
            with tf.control_dependencies([_clear(self._rebuilt, limit)]):
                done = _insert(self._rebuilt, tf.gather(entries[:, 0], alive), alive + FIRST)
            with tf.control_dependencies([done]):
                done = self._write(counters._replace(left=0, is_torn=1))
            with tf.control_dependencies([done]):
                keys, rows = tf.raw_ops.LookupTableExportV2(
                    table_handle=self._rebuilt, Tkeys=tf.int64, Tvalues=tf.int32
                )
            done = tf.raw_ops.LookupTableImportV2(table_handle=self._index, keys=keys, values=rows)
            with tf.control_dependencies([done]):
                freed = self._free.assign(tf.concat([free, [SPARE]], 0), read_value=False)
                emptied = _clear(self._rebuilt, 0)
            with tf.control_dependencies([freed]):
                done = self._write(
                    _Counters(counters.used, tf.size(free), limit, counters.sweeps + 1, 0)
                )
            with tf.control_dependencies([done, emptied]):
                return tf.identity(limit)

        is_due = counters.is_torn > 0
        if self._mortal:
            is_due |= (counters.left < coming) & (counters.used + coming > counters.sweep_at)
        return tf.cond(is_due, sweep, lambda: counters.sweep_at)

    def reset(self, capacity: tf.Tensor, expected: tf.Tensor) -> list[tf.Operation]:
        """Empties it. `begin` must follow, in a later call."""
        with tf.control_dependencies([_clear(self._index, expected), self.undo.end()]):
            return [
                *(reserve(variable, capacity) for variable in (*self._beside, self._entries)),
                self._free.assign([SPARE], read_value=False),
                self._write(_Counters(FIRST, 0, expected, 0, 0)),
            ]

    def begin(self) -> tf.Operation:
        return self.retire(tf.range(FIRST))

    def free(self) -> list[tf.Operation]:
        return [_clear(self._index, 0), *map(destroy, (*self._beside, self._entries, self._free))]

    def _search(self, codes: tf.Tensor) -> tf.Tensor:
        rows = tf.raw_ops.LookupTableFindV2(
            table_handle=self._index, keys=codes, default_value=ABSENT
        )
        rows.set_shape([None])
        return rows

    def _read(self) -> _Counters:
        return _Counters(*tf.unstack(self._counters.read_value()))

    def _write(self, counters: _Counters) -> tf.Operation:
        return self._counters.assign(tf.stack(list(counters)), read_value=False)


def chunk(start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    """The first of these rows. Reading all the entries at once would double their memory."""
    return tf.range(start, start + tf.minimum(stop - start, CHUNK_ROWS))


def hash_table(name: str) -> tf.Tensor:
    return tf.raw_ops.MutableDenseHashTableV2(
        empty_key=tf.constant(_EMPTY, tf.int64),
        deleted_key=tf.constant(_DELETED, tf.int64),
        value_dtype=tf.int32,
        shared_name=name,
        initial_num_buckets=8,
        max_load_factor=_LOAD,
    )


def _insert(table: tf.Tensor, codes: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=codes, values=rows)


def _clear(table: tf.Tensor, room: tf.Tensor | int) -> tf.Operation:
    """The table writes into the tensors that it imports, so `room` is a constant only if 0."""
    powers = tf.constant([2**power for power in range(3, 33)], tf.int64)
    is_small = tf.cast(powers, tf.float32) * _LOAD < tf.cast(room, tf.float32)
    shape = tf.stack([powers[tf.reduce_sum(tf.cast(is_small, tf.int32))], 1])
    filled = (tf.fill(shape, tf.constant(_EMPTY, tf.int64)), tf.fill(shape, ABSENT))
    # The kernel wants matrices, which the op's check of shapes would refuse.
    keys, rows = (tf.compat.v1.placeholder_with_default(each, None) for each in filled)
    return tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=rows)
