"""A source's rows as elements of a BatchQueue: one whole batch an element."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Session
from trainer.pipeline.batch_queue import BatchQueue, Element
from trainer.pipeline.plan import share
from trainer.schema import LENGTH_SUFFIX, Schema
from trainer.sources.base import Rows

_LABEL, _STAMP = "label", "stamp"
_FEATURE = "feature/"
_TYPICAL_LENGTH = 200


@dataclasses.dataclass(frozen=True)
class Stamp:
    """What a step must know of its batch: ints going into the queue, tensors coming out."""

    ticket: int | tf.Tensor
    step: int | tf.Tensor
    position: int | tf.Tensor  # of this worker's first row in the stream of epochs
    own_rows: int | tf.Tensor  # 0 when this worker has no share, and holds a stand-in row
    all_rows: int | tf.Tensor  # on all workers together


@dataclasses.dataclass(frozen=True)
class Batch:
    features: dict[str, tf.Tensor]
    labels: tf.Tensor | None
    stamp: Stamp

    @classmethod
    def of(cls, element: Element) -> "Batch":
        features = {
            name.removeprefix(_FEATURE): value
            for name, value in element.items()
            if name.startswith(_FEATURE)
        }
        return cls(features, element.get(_LABEL), Stamp(*tf.unstack(element[_STAMP])))

    @classmethod
    def placeholder(cls, schema: Schema) -> "Batch":
        specs = _specs(schema).items()
        return cls.of({name: tf.compat.v1.placeholder(s.dtype, s.shape) for name, s in specs})

    def part(self, index: int, parts: int) -> "Batch":
        stamp = self.stamp
        first, last = share(stamp.own_rows, index, parts)
        # Models may fail on no rows, so an empty part holds the first row, with no weight.
        start = tf.where(last > first, first, tf.zeros_like(first))
        stop = tf.maximum(start + 1, tf.where(last > first, last, start))
        return Batch(
            {name: value[start:stop] for name, value in self.features.items()},
            None if self.labels is None else self.labels[start:stop],
            dataclasses.replace(stamp, position=stamp.position + start, own_rows=last - first),
        )


def _specs(schema: Schema) -> dict[str, tf.TensorSpec]:
    columns = {_FEATURE + name: feature for name, feature in schema.features.items()}
    if schema.label:
        columns[_LABEL] = schema.label
    specs = {name: tf.TensorSpec([None, *c.shape], c.dtype) for name, c in columns.items()}
    return {**specs, _STAMP: tf.TensorSpec([len(dataclasses.fields(Stamp))], tf.int64)}


def row_bytes(schema: Schema) -> int:
    """A rough size of one row, for sizing queues."""
    features = [*schema.features.values(), *filter(None, [schema.label])]
    return sum(
        math.prod(size or _TYPICAL_LENGTH for size in feature.shape)
        * (64 if feature.dtype == "string" else np.dtype(feature.dtype).itemsize)
        for feature in features
    )


class BatchInput:
    """A queue of batches, and the op that cuts one large read into many of them."""

    def __init__(self, schema: Schema, capacity: int) -> None:
        self._schema = schema
        specs = _specs(schema)
        self.queue = BatchQueue(specs, capacity, single_consumer=True)
        (width,) = specs.pop(_STAMP).shape
        self._columns = {
            name: tf.compat.v1.placeholder(spec.dtype, spec.shape) for name, spec in specs.items()
        }
        self._stamps = tf.compat.v1.placeholder(tf.int64, [None, width])
        self._edges = tf.compat.v1.placeholder(tf.int32, [None])
        count = tf.shape(self._stamps)[0]
        self._enqueue = tf.while_loop(
            lambda index: index < count, self._enqueue_one, [0], parallel_iterations=1
        )

    def put(self, session: Session, rows: Rows, stamps: Sequence[Stamp]) -> None:
        """Enqueues a batch for each stamp, cut from `rows` in order, in one run."""
        features, labels = rows
        feed = {self._columns[_FEATURE + name]: values for name, values in features.items()}
        if labels is not None:
            feed[self._columns[_LABEL]] = labels
        feed[self._stamps] = np.array([list(vars(stamp).values()) for stamp in stamps])
        feed[self._edges] = np.cumsum([0] + [max(stamp.own_rows, 1) for stamp in stamps])
        session.run(self._enqueue, feed)

    def _enqueue_one(self, index: tf.Tensor) -> list[tf.Tensor]:
        start, stop = self._edges[index : index + 1], self._edges[index + 1 : index + 2]
        element = {n: tf.strided_slice(column, start, stop) for n, column in self._columns.items()}
        for name, feature in self._schema.features.items():
            if feature.is_sequence:
                # Padding must depend on the batch alone, not on which rows were read with it.
                longest = tf.reduce_max(element[_FEATURE + name + LENGTH_SUFFIX])
                element[_FEATURE + name] = element[_FEATURE + name][:, :longest]
        element[_STAMP] = self._stamps[index]
        with tf.control_dependencies([self.queue.enqueue(element)]):
            return [index + 1]
