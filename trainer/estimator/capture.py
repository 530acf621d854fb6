"""Calls a program's `input_fn` and `model_fn`, once, in a graph like the one Estimator would make.

Nothing trains in that graph. It gives the batches and the first values, and the hooks' tensors are
its own. The trainer copies the rest.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.base.graphs import Node
from trainer.estimator import private
from trainer.estimator.private import Behavior, Estimator, EstimatorSpec, Hook

v1 = tf.compat.v1
_RECORDER = "trainer/recorder"
Pairs = Iterable[tuple[tf.Tensor | tf.IndexedSlices | None, tf.Variable]]


class Marked(NamedTuple):
    """A gradient on its way into an optimizer: its values, then any indices and shape."""

    variable: tf.Variable
    tensors: list[tf.Tensor]


class Recorder:
    """Notes what a graph's optimizers are given. `replicas` is from SyncReplicasOptimizer."""

    def __init__(self) -> None:
        self.marked: list[Marked] = []
        # As they first were, since init_from_checkpoint replaces them.
        self.initializers: list[tf.Operation] = []
        self.replicas: int | None = None
        self._is_applying = False

    @staticmethod
    def current() -> "Recorder | None":
        """That of the default graph, unless it is a cond's, a loop's or a function's."""
        graph = v1.get_default_graph()
        found = [] if graph.building_function else graph.get_collection(_RECORDER)
        return next(iter(found), None)

    @contextlib.contextmanager
    def applying(self, pairs: Pairs) -> Iterator[Pairs]:
        """Gives the pairs with each gradient behind an op of its own, at which to cut the graph.

        Where one optimizer wraps another, the cut comes before the outer one.
        """
        if self._is_applying:
            yield pairs
            return
        self._is_applying = True
        try:
            yield [(self._mark(gradient, variable), variable) for gradient, variable in pairs]
        finally:
            self._is_applying = False

    def _mark(
        self, gradient: tf.Tensor | tf.IndexedSlices | None, variable: tf.Variable
    ) -> tf.Tensor | tf.IndexedSlices | None:
        if gradient is None:
            return None
        if not isinstance(gradient, tf.IndexedSlices):
            self.marked.append(Marked(variable, [tf.identity(gradient)]))
            return self.marked[-1].tensors[0]
        shape = tf.constant(variable.shape.as_list(), tf.int64)
        tensors = [gradient.values, tf.cast(gradient.indices, tf.int64), shape]
        self.marked.append(Marked(variable, [tf.identity(each) for each in tensors]))
        return tf.IndexedSlices(*self.marked[-1].tensors)


@dataclasses.dataclass(frozen=True)
class Captured:
    """A program's training graph. `batch` has the tensors of the features and the labels."""

    graph: tf.Graph
    spec: EstimatorSpec
    train_op: Node
    step: tf.Variable
    step_before: tf.Tensor
    batch: Sequence[tf.Tensor]
    input_hooks: Sequence[Hook]
    recorder: Recorder


def capture(estimator: Estimator, input_fn: object, seed: int, input_seed: int) -> Captured:
    """The seeds are for a program that sets none."""
    given, recorder = estimator.config.tf_random_seed, Recorder()
    with tf.Graph().as_default() as graph:
        graph.seed = input_seed if given is None else given
        with as_copyable(recorder):
            step, step_before = private.create_step(estimator)
        features, labels, input_hooks = private.call_input_fn(estimator, input_fn)
        # The model may change the dict that it is given.
        flat = tf.nest.flatten([features, labels], expand_composites=True)
        if given is None and graph.seed == input_seed:
            graph.seed = seed
        graph.add_to_collection(_RECORDER, recorder)
        with as_copyable(recorder), private.keras_seeded(seed if given is None else given):
            spec = private.call_model_fn(estimator, features, labels)
        graph.clear_collection(_RECORDER)
    batch = {each.name: each for each in flat if isinstance(each, tf.Tensor)}
    return Captured(
        graph, spec, spec.train_op, step, step_before, list(batch.values()), input_hooks, recorder
    )


@contextlib.contextmanager
def as_copyable(recorder: Recorder) -> Iterator[None]:
    """Has code make resource variables and functional control flow, which can be copied.

    They compute what their older kinds do, under the same names.
    """

    def create(creator: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        variable = creator(**{**arguments, "use_resource": True})
        recorder.initializers.append(variable.initializer)
        return variable

    behavior = Behavior.current()._replace(control_flow=True)
    with v1.variable_creator_scope(create), behavior.in_force():
        yield


def with_counter(captured: Captured, name: str, workers: int) -> Captured:
    """Adds the count of each worker's trained batches, whose "gradient" is what a step adds.

    It is a variable like the weights, so it is right wherever they are, after any fault.
    """
    with captured.graph.as_default(), as_copyable(captured.recorder):
        zeros = tf.zeros([workers], tf.int64)
        counter = v1.Variable(zeros, name=name, trainable=False)
        with captured.recorder.applying([(tf.zeros([workers]), counter)]) as ((added, _),):
            count = counter.assign_add(tf.cast(tf.round(added), tf.int64), read_value=False)
        train_op = tf.group(captured.train_op, count)
    return dataclasses.replace(captured, train_op=train_op)
