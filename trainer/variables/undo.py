"""A snapshot of some rows that costs only the rows that change while it is written out."""

from collections.abc import Sequence

import tensorflow as tf

from trainer.base.graphs import scatter, scratch_variable
from trainer.variables.rows import MOST_ROWS, chosen, destroy, reserve

# For rows that are kept twice, when a step is abandoned half-way and repeated.
_SPARE_ROWS = 1 << 17
_DROPPED = -1


class UndoLog:
    """Keeps the old value of each row that changes between `begin` and `end`.

    `begin`, `keep` and `end` must not overlap. Reading and dropping may overlap with `keep`.
    """

    def __init__(
        self, name: str, state: Sequence[tf.Variable], row_dtype: tf.DType = tf.int32
    ) -> None:
        self._state = state
        with tf.name_scope(f"{name}/undo/"):
            self._start = scratch_variable([], row_dtype, "start")
            self._stop = scratch_variable([], row_dtype, "stop")  # 0 while there is no snapshot
            self._length = scratch_variable([], tf.int32, "length")
            self._places = scratch_variable([None], tf.int32, "places")  # 0 for an unchanged row
            self._kept = [
                scratch_variable([None, *v.shape[1:]], v.dtype, f"kept_{index}")
                for index, v in enumerate(state)
            ]

    def begin(self, start: int, stop: tf.Tensor | int) -> tf.Operation:
        """Takes the snapshot of these rows."""
        stop = tf.convert_to_tensor(stop, self._stop.dtype)
        with tf.control_dependencies([self.end()]):
            room = tf.cast(tf.minimum(stop, MOST_ROWS), tf.int32) + _SPARE_ROWS
            ready = [reserve(kept, room) for kept in self._kept]
            ready += [
                self._places.assign(tf.zeros([stop], tf.int32), read_value=False),
                self._length.assign(1, read_value=False),
                self._start.assign(start, read_value=False),
            ]
        with tf.control_dependencies(ready):
            return self._stop.assign(stop, read_value=False)

    def end(self) -> tf.Operation:
        with tf.control_dependencies([self._stop.assign(0, read_value=False)]):
            return tf.group([destroy(each) for each in (self._places, *self._kept)])

    def drop(self, rows: tf.Tensor) -> tf.Operation:
        """Stops keeping these rows, since they will not be read again."""
        return scatter(self._places, rows, tf.fill(tf.shape(rows), _DROPPED))

    def drop_through(self, rows: tf.Tensor) -> tf.Operation:
        """Stops keeping these rows and all before them, which is quicker."""
        return self._start.assign(tf.reduce_max(rows) + 1, read_value=False)

    def keep(self, rows: tf.Tensor) -> tf.Tensor:
        """Logs these rows, before they are written. None of the snapshot's may come twice."""
        with tf.control_dependencies([rows]):
            stop = self._stop.read_value()

        def keep() -> tf.Tensor:
            inside = tf.gather(rows, chosen((rows >= self._start) & (rows < stop)))
            first = tf.gather(inside, chosen(tf.equal(self._places.sparse_read(inside), 0)))
            length = self._length.read_value()
            places, following = length + tf.range(tf.size(first)), length + tf.size(first)
            pairs = zip(self._kept, self._state, strict=True)
            copied = [scatter(kept, places, live.sparse_read(first)) for kept, live in pairs]
            with tf.control_dependencies(copied):
                done = self._length.assign(following, read_value=False)
            with tf.control_dependencies([done]):
                done = scatter(self._places, first, places)
            with tf.control_dependencies([done]):
                return tf.identity(stop)

        return tf.cond(stop > 0, keep, lambda: stop)

    def stop(self) -> tf.Tensor:
        """One past the snapshot's last row."""
        return self._stop.read_value()

    def read(self, rows: tf.Tensor, part: slice = slice(None)) -> list[tf.Tensor]:
        """Reads rows as they were, from that part of the state.

        A row is logged before it changes, so the log is read last.
        """
        values = [variable.sparse_read(rows) for variable in self._state[part]]
        with tf.control_dependencies(values):
            places = self._places.sparse_read(rows)
        changed = chosen(places > 0)
        places = tf.gather(places, changed)
        return [
            tf.tensor_scatter_nd_update(now, changed[:, None], kept.sparse_read(places))
            for now, kept in zip(values, self._kept[part], strict=True)
        ]

    def read_weights(self, rows: tf.Tensor) -> list[tf.Tensor]:
        return self.read(rows, slice(1))
