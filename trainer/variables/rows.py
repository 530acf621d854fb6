"""Ops on variables that are read and written only a few rows at a time."""

import tensorflow as tf

# The most that int32 can number, with some to spare.
MOST_ROWS = 2**31 - 2**21


def reserve(variable: tf.Variable, rows: tf.Tensor) -> tf.Operation:
    """Address space for this many rows, of which only those that are written take memory.

    So a table grows with no copy and no pause. Reading such a variable whole would touch it all.
    """
    shape = tf.stack([rows, *variable.shape[1:]])
    with tf.control_dependencies([destroy(variable)]):
        return variable.assign(
            tf.raw_ops.Empty(shape=shape, dtype=variable.dtype), read_value=False
        )


def lengthen(variable: tf.Variable, rows: tf.Tensor) -> tf.Operation:
    """Grows a variable past its reserve, by a copy that no reader sees half-done."""
    values = variable.read_value()
    more = tf.maximum(rows - tf.shape(values)[0], 0)
    paddings = [[0, more]] + [[0, 0]] * (variable.shape.rank - 1)
    return variable.assign(tf.pad(values, paddings), read_value=False)


def destroy(variable: tf.Variable) -> tf.Operation:
    return tf.raw_ops.DestroyResourceOp(resource=variable.handle)


def chosen(mask: tf.Tensor) -> tf.Tensor:
    """The places at which it is true."""
    return tf.cast(tf.reshape(tf.where(mask), [-1]), tf.int32)
