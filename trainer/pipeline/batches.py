"""A source's rows as elements of a BatchQueue: one whole batch an element."""

import collections
import dataclasses
import functools
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Session, host_of, new_mutex, on_host
from trainer.pipeline.batch_queue import BatchQueue, Element, as_element
from trainer.pipeline.plan import share
from trainer.schema import LENGTH_SUFFIX, Feature, Schema
from trainer.sources.bound import BoundSource, Examples

T = TypeVar("T")
_LABEL, _WEIGHT, _STAMP = "label", "weight", "stamp"
_FEATURE, _PACKED, _NAMED_LABEL = "feature/", "packed/", "label/"
# Each column costs several ops a batch, so more single values than this travel as one matrix.
_MOST_LOOSE_VALUES = 100
# A staging area belongs to the device, and outlives the session that filled it.
_filled: set[tuple[str, str]] = set()


@dataclasses.dataclass(frozen=True)
class Stamp:
    """What a step must know of its batch: ints going into the queue, tensors coming out."""

    ticket: int | tf.Tensor
    step: int | tf.Tensor
    position: int | tf.Tensor  # of this worker's first row in the stream of epochs
    own_rows: int | tf.Tensor  # 0 when this worker has no share, and holds a stand-in row
    all_rows: int | tf.Tensor  # on all workers together
    epoch: int | tf.Tensor = 0  # the passes over its part that came before it


@dataclasses.dataclass(frozen=True)
class Batch:
    """Rows as tensors. `columns` has the features, labels and weights, under the queue's names."""

    columns: Element
    stamp: Stamp
    schema: Schema

    @classmethod
    def of(cls, element: Element, schema: Schema) -> "Batch":
        columns = {name: value for name, value in element.items() if name != _STAMP}
        return cls(columns, Stamp(*tf.unstack(element[_STAMP])), schema)

    @classmethod
    def placeholder(cls, schema: Schema) -> "Batch":
        specs = _specs(schema, weighted=False)
        element = {name: tf.compat.v1.placeholder(s.dtype, s.shape) for name, s in specs.items()}
        return cls.of(element, schema)

    @functools.cached_property
    def features(self) -> Element:
        found = self._under(_FEATURE)
        for key, names in _packs(self.schema).items():
            with tf.device(self.columns[key].device):
                found.update(zip(names, tf.unstack(tf.transpose(self.columns[key])), strict=True))
        return {name: found[name] for name in self.schema.features}

    @property
    def labels(self) -> tf.Tensor | Element | None:
        return self._under(_NAMED_LABEL) or self.columns.get(_LABEL)

    @property
    def weights(self) -> tf.Tensor | None:
        return self.columns.get(_WEIGHT)

    def micro_batch(self, index: int, count: int) -> "Batch":
        """Returns one of `count` near-equal slices, for a tower or a turn of accumulation."""
        if count == 1:
            return self
        with on_host():
            first, last = share(self.stamp.own_rows, index, count)
            # Models may fail on no rows, so an empty slice holds the first row, with no weight.
            start = tf.where(last > first, first, tf.zeros_like(first))
            stop = tf.maximum(start + 1, tf.where(last > first, last, start))
            position, own_rows = self.stamp.position + start, last - first
        columns = {}
        for name, value in self.columns.items():
            with tf.device(value.device):
                columns[name] = value[start:stop]
        stamp = dataclasses.replace(self.stamp, position=position, own_rows=own_rows)
        return Batch(columns, stamp, self.schema)

    def _under(self, prefix: str) -> Element:
        return {n.removeprefix(prefix): v for n, v in self.columns.items() if n.startswith(prefix)}


class BatchInput:
    """A queue of batches, and the op that cuts one large read into many of them.

    With `towers` other than the host, each tower's micro-batch is sent to it as the batch is
    enqueued. The input `overlaps` if several calls may take from it at once.
    """

    def __init__(
        self,
        source: BoundSource,
        capacity: int,
        towers: Sequence[str] = (),
        *,
        overlaps: bool = False,
    ) -> None:
        self._overlaps = overlaps
        self._schema = source.schema
        self._packs = _packs(source.schema)
        specs = _specs(source.schema, source.is_weighted)
        self.queue = BatchQueue(specs, capacity, single_consumer=not overlaps)
        (width,) = specs.pop(_STAMP).shape
        self._staging = _Staging(towers, specs)
        self._towers = len(towers)
        self._columns = {
            name: tf.compat.v1.placeholder(spec.dtype, spec.shape) for name, spec in specs.items()
        }
        self._stamps = tf.compat.v1.placeholder(tf.int64, [None, width])
        self._edges = tf.compat.v1.placeholder(tf.int32, [None])
        count = tf.shape(self._stamps)[0]
        self._enqueue = tf.while_loop(
            lambda index: index < count, self._enqueue_one, [0], parallel_iterations=1
        )

    def put(self, session: Session, rows: Examples, stamps: Sequence[Stamp]) -> None:
        """Enqueues a batch for each stamp, cut from `rows` in order, in one run."""
        self._staging.clear_earlier(session)
        columns = _flat(*rows)
        for key, names in self._packs.items():
            columns[key] = np.stack([columns.pop(_FEATURE + name) for name in names], 1)
        feed = {self._columns[name]: values for name, values in columns.items()}
        feed[self._stamps] = np.array([list(vars(stamp).values()) for stamp in stamps])
        feed[self._edges] = np.cumsum([0] + [max(stamp.own_rows, 1) for stamp in stamps])
        session.run(self._enqueue, feed)

    def take(self) -> tuple[Stamp, list[Batch]]:
        """Dequeues a batch. Returns its stamp, and a micro-batch for each tower."""
        lock = [tf.raw_ops.MutexLock(mutex=new_mutex())] if self._overlaps else []
        with tf.control_dependencies(lock):
            whole = Batch.of(self.queue.dequeue(), self._schema)
        slices = [whole.micro_batch(tower, self._towers) for tower in range(self._towers)]
        # What the queue holds has been staged, so taking it never waits.
        with tf.control_dependencies([whole.stamp.ticket]):
            staged = [self._staging.take(tower) for tower in range(self._towers)]
        stamp = whole.stamp
        if lock:
            with tf.control_dependencies([stamp.ticket, *(v for s in staged for v in s.values())]):
                unlocked = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock[0])
            with tf.control_dependencies([unlocked]):
                stamp = dataclasses.replace(stamp, ticket=tf.identity(stamp.ticket))
        return stamp, [
            Batch(each.columns | columns, each.stamp, self._schema)
            for each, columns in zip(slices, staged, strict=True)
        ]

    def _enqueue_one(self, index: tf.Tensor) -> list[tf.Tensor]:
        start, stop = self._edges[index : index + 1], self._edges[index + 1 : index + 2]
        element = {n: tf.strided_slice(column, start, stop) for n, column in self._columns.items()}
        for name, feature in self._schema.features.items():
            if feature.is_sequence:
                # Padding must depend on the batch alone, not on which rows were read with it.
                longest = tf.reduce_max(element[_FEATURE + name + LENGTH_SUFFIX])
                element[_FEATURE + name] = element[_FEATURE + name][:, :longest]
        element[_STAMP] = self._stamps[index]
        slices = (
            Batch.of(element, self._schema).micro_batch(tower, self._towers)
            for tower in range(self._towers)
        )
        with tf.control_dependencies(self._staging.put(each.columns for each in slices)):
            enqueued = self.queue.enqueue(element)
        with tf.control_dependencies([enqueued]):
            return [index + 1]


def _specs(schema: Schema, weighted: bool) -> dict[str, tf.TensorSpec]:
    labels = {name: label.feature for name, label in schema.all_labels.items()}
    columns = _flat(schema.features, labels, Feature(dtype="float32") if weighted else None)
    for key, names in _packs(schema).items():
        (dtype,) = {columns.pop(_FEATURE + name).dtype for name in names}
        columns[key] = Feature(dtype=dtype, shape=(len(names),))
    specs = {name: tf.TensorSpec([None, *c.shape], c.dtype) for name, c in columns.items()}
    return {**specs, _STAMP: tf.TensorSpec([len(dataclasses.fields(Stamp))], tf.int64)}


def _packs(schema: Schema) -> dict[str, list[str]]:
    """Returns the features that travel together in each matrix."""
    alike = collections.defaultdict(list)
    for name, feature in schema.features.items():
        if not feature.shape and not name.endswith(LENGTH_SUFFIX):
            alike[_PACKED + feature.dtype].append(name)
    return {key: names for key, names in alike.items() if len(names) > _MOST_LOOSE_VALUES}


def _flat(
    features: Mapping[str, T], labels: Mapping[str | None, T], weights: T | None
) -> dict[str, T]:
    columns = {_FEATURE + name: value for name, value in features.items()}
    columns |= {_LABEL if n is None else _NAMED_LABEL + n: value for n, value in labels.items()}
    return columns if weights is None else {**columns, _WEIGHT: weights}


class _Staging:
    """Keeps queued batches on the devices that will compute on them, which a FIFOQueue cannot.

    It holds floats and pixels. Ids and text are looked up on the host, so they stay there.
    """

    def __init__(self, towers: Sequence[str], specs: Mapping[str, tf.TensorSpec]) -> None:
        is_needed = any(tower != host_of(tower) for tower in towers)
        self._specs = {
            name: spec
            for name, spec in specs.items()
            if is_needed and (spec.dtype.is_floating or spec.dtype == tf.uint8)
        }
        self._towers = towers if self._specs else ()
        # New for each graph, so that a feeder that was given up on cannot add to it.
        self._name = f"staging_{uuid.uuid4().hex}"
        self._earlier = {area for area in _filled if area[0] in self._towers}
        self._clear = []
        for tower, name in self._earlier:
            with tf.device(tower):
                self._clear.append(tf.raw_ops.StageClear(dtypes=[], shared_name=name))

    def clear_earlier(self, session: Session) -> None:
        """Empties the areas that earlier sessions filled on these devices."""
        _filled.update((tower, self._name) for tower in self._towers)
        if self._clear:
            session.run(self._clear)
            _filled.difference_update(self._earlier)
            self._clear = []

    def put(self, slices: Iterable[Element]) -> list[tf.Operation]:
        ops = []
        for tower, each in zip(self._towers, slices, strict=False):
            with tf.device(tower):
                values = [each[name] for name in self._specs]
                ops.append(tf.raw_ops.Stage(values=values, shared_name=self._name))
        return ops

    def take(self, tower: int) -> Element:
        if not self._specs:
            return {}
        with tf.device(self._towers[tower]):
            dtypes = [spec.dtype for spec in self._specs.values()]
            values = tf.raw_ops.Unstage(dtypes=dtypes, shared_name=self._name)
        return as_element(values, self._specs)
