"""A FIFOQueue whose dequeues are ordered, and whose next element can be looked at or kept."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from trainer.base import checks
from trainer.base.graphs import Session, locked
from trainer.errors import ConfigError
from trainer.schema import LENGTH_SUFFIX

Element = dict[str, tf.Tensor]


class BatchQueue:
    """A first-in, first-out queue of dicts of tensors, for use in a `tf.Graph`.

    `specs` gives each component's `tf.TensorSpec`; any size may be None. Any number of threads
    may produce and consume, and so may several sessions of one server that give the same
    `shared_name`. With `single_consumer`, the caller promises that no two reads ever overlap,
    and they skip the lock.
    """

    def __init__(
        self,
        specs: Mapping[str, tf.TensorSpec],
        capacity: int = 32,
        *,
        shared_name: str | None = None,
        single_consumer: bool = False,
    ) -> None:
        if not specs:
            raise ConfigError("BatchQueue has no components. Give a dict of tf.TensorSpec.")
        self.specs = dict(specs)
        self.capacity = checks.whole("BatchQueue.capacity", capacity)
        dtypes = [spec.dtype for spec in self.specs.values()]

        def shared(role: str) -> str:
            return f"{shared_name}_{role}" if shared_name else ""

        with tf.name_scope("batch_queue") as scope:
            self._body = tf.queue.FIFOQueue(self.capacity, dtypes, shared_name=shared("body"))
            # A peeked element waits here, ahead of the body. Producers never touch it, so no
            # enqueue can make it stale.
            self._head = tf.queue.FIFOQueue(1, dtypes, shared_name=shared("head"))
            self._mutex = (
                None if single_consumer else tf.raw_ops.MutexV2(shared_name=shared("lock") or scope)
            )

    def enqueue(self, element: Mapping[str, tf.Tensor | npt.ArrayLike]) -> tf.Operation:
        if set(element) != set(self.specs):
            raise ConfigError(
                f"The element has {sorted(element)}, but the queue holds {sorted(self.specs)}. "
                "Give exactly the queue's components."
            )
        return self._body.enqueue(
            [
                tf.ensure_shape(tf.convert_to_tensor(element[name], spec.dtype), spec.shape)
                for name, spec in self.specs.items()
            ]
        )

    def dequeue(self, after: Element | None = None) -> Element:
        """Takes the next element. In one run, give an earlier dequeue as `after` to follow it."""
        with tf.control_dependencies(list(after.values())) if after else contextlib.nullcontext():
            return as_element(self._exclusively(self._take), self.specs)

    def dequeue_many(self, count: int) -> Element:
        """Takes `count` consecutive elements, stacked in queue order.

        A component whose first size is None is padded with zeros to the longest, and its lengths
        come as `<name>_length`.
        """

        def take_all() -> list[tf.Tensor]:
            taken: list[tf.Tensor] = []
            for _ in range(checks.whole("count", count)):
                # Unchained dequeues in one run finish in any order.
                with tf.control_dependencies(taken[-len(self.specs) :]):
                    taken += self._take()
            return taken

        flat = self._exclusively(take_all)
        stacked = {}
        for index, (name, spec) in enumerate(self.specs.items()):
            values = [tf.ensure_shape(v, spec.shape) for v in flat[index :: len(self.specs)]]
            if spec.shape.rank and not spec.shape.is_fully_defined():
                shapes = tf.stack([tf.shape(value) for value in values])
                missing = tf.reduce_max(shapes, axis=0) - shapes
                paddings = tf.stack([tf.zeros_like(missing), missing], axis=-1)
                zero = tf.zeros([], spec.dtype)
                values = [
                    tf.pad(v, paddings[i], constant_values=zero) for i, v in enumerate(values)
                ]
                if spec.shape[0] is None:
                    stacked[name + LENGTH_SUFFIX] = shapes[:, 0]
            shape = tf.TensorShape([count]).concatenate(spec.shape)
            stacked[name] = tf.ensure_shape(tf.stack(values), shape)
        return stacked

    def peek(self) -> Element:
        """Returns the element that the next dequeue will. It waits while the queue is empty."""

        def take_and_return() -> list[tf.Tensor]:
            values = self._take()
            with tf.control_dependencies([self._head.enqueue(values)]):
                return [tf.identity(value) for value in values]

        return as_element(self._exclusively(take_and_return), self.specs)

    def size(self) -> tf.Tensor:
        return self._body.size() + self._head.size()

    def close(self, cancel_pending_enqueues: bool = False) -> tf.Operation:
        """Ends the input. Once it is drained, reads raise `tf.errors.OutOfRangeError`."""
        return self._body.close(cancel_pending_enqueues)

    def resident(self) -> "Resident":
        """Builds the ops that keep elements in a session between runs."""
        return Resident(self)

    def _take(self) -> list[tf.Tensor]:
        values = tf.cond(self._head.size() > 0, self._head.dequeue, self._body.dequeue)
        return list(values) if isinstance(values, list | tuple) else [values]

    def _exclusively(self, read: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
        return read() if self._mutex is None else locked(self._mutex, read)


def as_element(values: Sequence[tf.Tensor], specs: Mapping[str, tf.TensorSpec]) -> Element:
    """Gives the tensors that come out of a queue their names and shapes again."""
    for value, spec in zip(values, specs.values(), strict=True):
        value.set_shape(spec.shape)
    return dict(zip(specs, values, strict=True))


class Resident:
    """Elements kept inside a session as persistent tensor handles.

    `element` is the held element that `feed(handle)` selects. Every op is built here, so all of
    this works under a finalized graph. TensorFlow has handles only in sessions without a target.
    """

    def __init__(self, queue: BatchQueue) -> None:
        taken = queue.dequeue()
        self._hold = [tf.raw_ops.GetSessionHandle(value=value) for value in taken.values()]
        self._handle = tf.compat.v1.placeholder(tf.string, [len(taken)])
        self.element = {
            name: tf.ensure_shape(
                tf.raw_ops.GetSessionTensor(handle=self._handle[index], dtype=spec.dtype),
                spec.shape,
            )
            for index, (name, spec) in enumerate(queue.specs.items())
        }
        self._doomed = tf.compat.v1.placeholder(tf.string, [None])

        def delete(index: tf.Tensor) -> list[tf.Tensor]:
            deleted = tf.raw_ops.DeleteSessionTensor(handle=self._doomed[index])
            with tf.control_dependencies([deleted]):
                return [index + 1]

        self._release = tf.while_loop(lambda index: index < tf.size(self._doomed), delete, [0])

    def hold(self, session: Session) -> tuple[str, ...]:
        """Dequeues an element, keeps it in the session, and returns its handle."""
        # A TensorHandle builds its deleter on first use, which fails under a finalized graph.
        # Taking the raw name turns that off, and leaves the deleting to `release`.
        return tuple(handle.get_raw_handle() for handle in session.run(self._hold))

    def feed(self, handle: tuple[str, ...]) -> dict[tf.Tensor, np.ndarray]:
        return {self._handle: np.array(handle, object)}

    def release(self, session: Session, handles: Iterable[tuple[str, ...]]) -> None:
        """Frees any number of held elements in one run."""
        names = [name for handle in handles for name in handle]
        session.run(self._release, {self._doomed: np.array(names, object)})
