"""One shard of some keyed tables: reading keys, and admitting and training them.

A lookup only reads, and computes an absent key's first value. Everything is written with the
update, so a batch that is repeated or dropped leaves the tables as it leaves any other variable.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from trainer.base import mixing
from trainer.base.graphs import Node, exclusively, scatter, scratch_variable
from trainer.tracing.specs import Keying
from trainer.variables.keyed.register import ABSENT, FIRST, SPARE, TABLES, Found, Register, chunk
from trainer.variables.rows import chosen

# Updates some rows of the state, given their values if those are known already.
Optimize: TypeAlias = Callable[[tf.Tensor, Sequence[tf.Tensor]], Node]


class KeyedShard:
    """One shard's keys and rows. `state` has the weights, then slots of `slot_values`.

    Keys come as a matrix: each one's code, its table and, with a `min_count`, its rows in the
    batch. Tables count from 1, and have these `deviations`. Table 0 is the missing key's.
    If it `is_shared`, other updates may come between a step's lookup and its own.
    """

    def __init__(
        self,
        name: str,
        state: Sequence[tf.Variable],
        slot_values: Sequence[float],
        keying: Keying,
        deviations: Sequence[float],
        *,
        is_shared: bool,
    ) -> None:
        self.state = state
        self._is_shared = is_shared
        self._slot_values = slot_values
        self._keying = keying
        self._deviations = [0.0, *deviations]
        self.admitted = Register(
            f"{name}/admitted", 2, mortal=bool(keying.max_idle_steps), beside=state
        )
        self.candidates = None
        if keying.min_count > 1:
            self.candidates = Register(f"{name}/candidates", 3, mortal=True)
        self._looked_up: dict[object, Found] = {}
        self._known: dict[object, list[tf.Tensor]] = {}
        self.registers = [self.admitted, *filter(None, [self.candidates])]
        self._mutex = tf.raw_ops.MutexV2(shared_name=f"{name}/lock")
        with tf.name_scope(f"{name}/"):
            self._clock = scratch_variable([], tf.int64, "clock")  # the steps applied
            self.added = scratch_variable([len(self._deviations)], tf.int64, "added")

    def oldest(self, clock: tf.Tensor | None = None) -> tf.Tensor:
        """The least stamp that is alive."""
        if self._keying.max_idle_steps is None:
            return tf.constant(0, tf.int64)
        clock = self._clock.read_value() if clock is None else clock
        return tf.maximum(clock - (self._keying.max_idle_steps - 1), 0) * TABLES

    def look_up(self, keys: tf.Tensor, *, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """The keys' vectors, and which of them an update would train."""
        codes, tables = keys[:, 0], keys[:, 1]
        with tf.control_dependencies([codes]):
            oldest = self.oldest()
        found = self._looked_up[keys.ref()] = self.admitted.find(codes, oldest)
        is_known = found.is_alive
        rows = tf.where(is_known, found.rows, ABSENT)
        vectors = self.state[0].sparse_read(rows)
        if not training:
            return vectors, is_known
        is_due = ~is_known & (tables > 0)
        if self.candidates:
            is_due &= self._count(self.candidates.find(codes, oldest)) + 1 >= self._keying.min_count
        due = chosen(is_due)
        first = self._first_values(tf.gather(keys, due))
        vectors = tf.tensor_scatter_nd_update(vectors, due[:, None], first)
        if not (self._is_shared or self.candidates):
            self._known[keys.ref()] = [vectors, *(v.sparse_read(rows) for v in self.state[1:])]
        return vectors, is_known | is_due

    def apply(self, keys: tf.Tensor, step: tf.Tensor, optimize: Optimize) -> tf.Operation:
        """Counts and admits a step's keys, and has `optimize` update a row for each."""
        with tf.control_dependencies([keys, step]):
            return self.exclusively(lambda: self._apply(keys, step, optimize))

    def exclusively(self, action: Callable[[], Sequence[Node]]) -> tf.Operation:
        return exclusively(self._mutex, action)

    def count_rows(self) -> tf.Tensor:
        """How many keys each table has alive."""
        used, oldest = self.admitted.used(), self.oldest()

        def add_chunk(start: tf.Tensor, counts: tf.Tensor) -> list[tf.Tensor]:
            rows = chunk(start, used)
            more = self.tally(self.admitted.entries(rows), oldest)
            return [start + tf.size(rows), counts + tf.ensure_shape(more, counts.shape)]

        first = [tf.constant(FIRST), tf.zeros([len(self._deviations) - 1], tf.int32)]
        _, counts = tf.while_loop(
            lambda start, _: start < used, add_chunk, first, parallel_iterations=1
        )
        return counts

    def tally(self, entries: tf.Tensor, oldest: tf.Tensor) -> tf.Tensor:
        """How many of these entries each table has alive."""
        stamps = entries[:, 1]
        tables = tf.cast(tf.where(stamps >= oldest, stamps % TABLES, 0), tf.int32)
        return tf.math.bincount(tables, minlength=len(self._deviations))[1:]

    def reset(
        self, capacity: tf.Tensor, expected: tf.Tensor, step: tf.Tensor, added: tf.Tensor
    ) -> list[tf.Operation]:
        """Empties it, with room for `capacity` rows. `begin` must follow, in a later call."""
        emptied = [
            op
            for index, each in enumerate(self.registers)
            for op in each.reset(capacity, expected[index])
        ]
        with tf.control_dependencies(emptied):
            return [
                self._clock.assign(step, read_value=False),
                self.added.assign(added, read_value=False),
            ]

    def put(self, register: Register, entries: tf.Tensor) -> tf.Tensor:
        """Enters saved entries over any that have their codes, and gives their rows."""
        is_admitted, codes = register is self.admitted, entries[:, 0]
        places = register.places(register.find(codes, self.oldest()).rows)
        done = [register.make_room(places)]
        if is_admitted and self.candidates:
            done.append(self.candidates.retire(self.candidates.find(codes, self.oldest()).rows))
        with tf.control_dependencies(done):
            entered = register.enter(places, entries)
        with tf.control_dependencies([entered]):
            return tf.identity(places.rows)

    def begin(self) -> list[tf.Operation]:
        """Gives an absent key zeros for its vector, and the slots' first values."""
        pairs = zip(self.state, [0.0, *self._slot_values], strict=True)
        filled = [scatter(variable, tf.range(FIRST), value) for variable, value in pairs]
        return [*filled, *(register.begin() for register in self.registers)]

    def free(self) -> list[tf.Operation]:
        return [op for each in self.registers for op in each.free()]

    def _apply(self, keys: tf.Tensor, step: tf.Tensor, optimize: Optimize) -> list[Node]:
        codes, tables, oldest = keys[:, 0], keys[:, 1], self.oldest(step)
        with tf.control_dependencies(
            [each.sweep(tf.size(codes), oldest) for each in self.registers]
        ):
            found = self.admitted.find(codes, oldest, self._looked_up.get(keys.ref()))
            counted = self.candidates.find(codes, oldest) if self.candidates else None
        entries = tf.stack([codes, (step + 1) * TABLES + tables], 1)
        is_new = is_absent = ~found.is_alive & (tables > 0)
        if counted:
            before = self._count(counted)
            is_new = is_absent & (before + keys[:, 2] >= self._keying.min_count)
        new = chosen(is_new)
        places, new_keys = self.admitted.places(tf.gather(found.rows, new)), tf.gather(keys, new)
        known = tf.where(found.is_alive, found.rows, SPARE)
        rows = tf.tensor_scatter_nd_update(known, new[:, None], places.rows)
        with tf.control_dependencies([self.admitted.make_room(places)]):
            kept = self.admitted.undo.keep(rows)
        read = self._known.get(keys.ref(), [])
        with tf.control_dependencies([kept, *read]):
            first = tf.gather(read[0], new) if read else self._first_values(new_keys)
            values = [first, *self._slot_values]
            filled = [scatter(v, places.rows, x) for v, x in zip(self.state, values, strict=True)]
            entered = self.admitted.enter(places, tf.gather(entries, new), filled)
        done: list[Node] = [self._clock.assign(step + 1, read_value=False)]
        with tf.control_dependencies([entered]):
            done.append(
                tf.raw_ops.ResourceScatterAdd(
                    resource=self.added.handle,
                    indices=new_keys[:, 1],
                    updates=tf.constant(1, tf.int64),
                )
            )
            done.append(self.admitted.rewrite(known, entries))
            if counted and self.candidates:
                waiting = chosen(is_absent & ~is_new & (keys[:, 2] > 0))
                totals = tf.concat([entries, (before + keys[:, 2])[:, None]], 1)
                own = self.candidates.places(tf.gather(counted.rows, waiting))
                promoted = tf.gather(counted.rows, new)
                with tf.control_dependencies([self.candidates.make_room(own)]):
                    kept = self.candidates.undo.keep(tf.concat([own.rows, promoted], 0))
                with tf.control_dependencies([kept]):
                    done.append(self.candidates.enter(own, tf.gather(totals, waiting)))
                    done.append(self.candidates.retire(promoted))
                # One that this batch took past its count was read as zeros.
                rows = tf.where(
                    found.is_alive | (before + 1 >= self._keying.min_count), rows, SPARE
                )
        with tf.control_dependencies(filled):
            return [*done, optimize(tf.identity(rows), read)]

    def _count(self, candidates: Found) -> tf.Tensor:
        return tf.where(candidates.is_alive, candidates.entries[:, 2], 0)

    def _first_values(self, keys: tf.Tensor) -> tf.Tensor:
        deviations = tf.gather(tf.constant(self._deviations), keys[:, 1])
        return mixing.first_values(
            keys[:, 0], deviations, self.state[0].shape[1], self._keying.seed
        )
