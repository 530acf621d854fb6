"""What one replica's step contributes to a group of variables."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

import tensorflow as tf

from trainer.base.graphs import on_host
from trainer.tracing.determinism import ordered_sum

_QUICK_RUNS = range(4, 32)


@dataclasses.dataclass(frozen=True)
class Change:
    """A value for every entry of the group.

    Replicas' changes become one by adding their `summands`, joining their `columns` end to end,
    and handing both to `combined`.
    """

    # How many of its tensors, from the first, no lookup has sent to a ps already. None is all.
    unsent: ClassVar[int | None] = None

    values: tf.Tensor

    def summands(self) -> list[tf.Tensor]:
        return [self.values]

    def columns(self) -> list[tf.Tensor]:
        return []

    def combined(self, summands: Sequence[tf.Tensor], columns: Sequence[tf.Tensor]) -> Self:
        return self.with_tensors(summands)

    def tensors(self) -> list[tf.Tensor]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]

    def with_tensors(self, tensors: Sequence[tf.Tensor]) -> Self:
        return type(self)(*tensors)

    def with_values(self, values: tf.Tensor) -> Self:
        return dataclasses.replace(self, values=values)


@dataclasses.dataclass(frozen=True)
class RowChange(Change):
    """Values for some rows of the group, each key once."""

    unsent: ClassVar[int | None] = 1

    keys: tf.Tensor

    def summands(self) -> list[tf.Tensor]:
        return []

    def columns(self) -> list[tf.Tensor]:
        return self.tensors()

    def combined(self, summands: Sequence[tf.Tensor], columns: Sequence[tf.Tensor]) -> Self:
        values, keys = columns
        with on_host():
            unique, places = tf.unique(keys)
        return type(self)(sum_rows(values, places, tf.size(unique)), unique)


def combine(changes: Sequence[Change]) -> Change:
    if len(changes) == 1:
        return changes[0]
    summands = zip(*(change.summands() for change in changes), strict=True)
    columns = zip(*(change.columns() for change in changes), strict=True)
    return changes[0].combined(
        [ordered_sum(terms) for terms in summands], [tf.concat(parts, 0) for parts in columns]
    )


def as_dense(gradient: tf.Tensor | tf.IndexedSlices | None, source: tf.Tensor) -> tf.Tensor:
    """A gradient in the shape of its `source`."""
    if gradient is None:
        return tf.zeros_like(source)
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, tf.shape(source)[0])


def for_each_row(gradient: tf.Tensor | tf.IndexedSlices, rows: tf.Tensor) -> tf.Tensor:
    """The gradient of the `rows` that a step has fetched, from that of its gathers."""
    shape = [None, *rows.shape[1:]]
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.ensure_shape(gradient.values, shape)
        gradient = sum_rows(values, gradient.indices, tf.shape(rows)[0])
    return tf.ensure_shape(gradient, shape)


def sum_rows(values: tf.Tensor, places: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Adds each row of `values`, in order, to its place among `count` rows of zeros.

    On a CPU, a product with a sparse matrix of ones gives the bits of `unsorted_segment_sum` in a
    third of its time, but only for short rows. So longer ones are cut into equal runs.
    """
    size = values.shape[1:].num_elements() or 1
    run = max((length for length in _QUICK_RUNS if size % length == 0), default=0)
    if not run or values.dtype != tf.float32 or "GPU" in tf.identity(values).device:
        return tf.math.unsorted_segment_sum(values, places, count)
    runs, places = size // run, tf.cast(places, tf.int32)
    if runs > 1:
        places = tf.reshape(places[:, None] * runs + tf.range(runs), [-1])
    sums = tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=tf.stack([places, tf.range(tf.size(places))], 1),
        a_values=tf.ones_like(places, tf.float32),
        a_shape=tf.cast([count * runs, tf.size(places)], tf.int64),
        b=tf.reshape(values, [-1, run]),
    )
    return tf.reshape(sums, [-1, *values.shape[1:]])
