"""Traces a Keras model's own `train_step`, `test_step` and `call`, on the model's own variables.

This is how the trainer runs a Keras 2 model, and a Keras 3 one that has steps of its own.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias
from unittest import mock

import keras
import tensorflow as tf

from trainer.base import threads
from trainer.errors import ConfigError
from trainer.models.keras import private
from trainer.models.keras.private import CompileArguments
from trainer.schema import Feature, Schema

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
Pairs: TypeAlias = Iterable[tuple[Gradient | None, tf.Variable]]
# A trace changes the model while it lasts, and so does the computing of a metric.
LOCK = threading.RLock()


class Data(NamedTuple):
    """A batch as `fit` gives it to a step."""

    inputs: object
    labels: object = None
    weights: tf.Tensor | None = None

    def packed(self) -> object:
        given = [each for each in self if each is not None]
        if self.labels is None:
            return self.inputs if self.weights is None else tuple(self)
        return tuple(given)


@dataclasses.dataclass(frozen=True)
class Trace:
    """One traced method. `gradients` and `l2` are by the id of each variable's handle.

    `results` are those of the model's metrics after this batch alone.
    """

    graph: tf.Graph
    data: Data
    returned: Mapping[str, tf.Tensor]  # or, from `call`, its outputs in any structure
    results: Mapping[str, tf.Tensor]
    gradients: Mapping[int, Gradient]
    l2: Mapping[int, float]
    applied_at: int  # the graph's version when the optimizer was called

    def captured(self) -> dict[int, str]:
        """The name here of each eager tensor or handle that it reads, by that one's id."""
        return {id(outside): inside.name for outside, inside in self.graph.captures}


def overrides(model: keras.Layer, method: str) -> bool:
    base = private.keras_of(model).Model
    if not isinstance(model, base):
        return False
    return getattr(getattr(model, method), "__func__", None) is not getattr(base, method)


def needs_tracing(model: keras.Layer) -> bool:
    has_steps = overrides(model, "train_step") or overrides(model, "test_step")
    return has_steps or private.keras_of(model) is not keras


class Steps:
    """A model's traces. Making one traces `train_step`, which builds any weights that it lacks.

    `inputs` has a feature's name at each place. The `given` loss replaces the compiled one.
    """

    def __init__(
        self, model: keras.Model, inputs: object, schema: Schema, given: CompileArguments
    ) -> None:
        self._model, self._given = model, given
        features = keras.tree.map_structure(lambda name: _spec(schema.features[name]), inputs)
        labels = {name: _spec(label.feature) for name, label in schema.all_labels.items()}
        self._specs = Data(features, labels.get(None, labels or None))
        self._traces: dict[tuple[str, bool], Trace] = {}
        self._traces["train_step", False] = self._trace("train_step", self._specs)

    def of(self, method: str, *, is_weighted: bool = False) -> Trace:
        with LOCK:
            if (method, is_weighted) not in self._traces:
                specs = self._specs._replace(weights=tf.TensorSpec([None]) if is_weighted else None)
                traced = threads.eagerly(lambda: self._trace(method, specs))
                self._traces[method, is_weighted] = traced
            return self._traces[method, is_weighted]

    def _trace(self, method: str, specs: Data) -> Trace:
        model, found = self._model, []

        def run(tensors: Sequence[tf.Tensor]) -> None:
            given = iter(tensors)
            data = tf.nest.map_structure(lambda spec: spec and next(given), specs)
            optimizer = _Recorder(getattr(model, "optimizer", None))
            with private.compiled_with(model, optimizer, self._given), self._no_l2(method) as l2:
                returned = self._run(method, data)
                results = {} if method == "call" else private.flat(model.get_metrics_result())
            graph = tf.compat.v1.get_default_graph()
            found.append(
                Trace(graph, data, returned, results, optimizer.gradients, l2, optimizer.applied_at)
            )

        tf.function(run, autograph=False).get_concrete_function(
            [spec for spec in tf.nest.flatten(specs) if spec]
        )
        if method == "train_step" and not found[-1].gradients:
            raise ConfigError(
                f"The train_step of the {type(model).__name__} gives self.optimizer no gradients. "
                "Have it call self.optimizer.apply_gradients, once."
            )
        return found[-1]

    def _run(self, method: str, data: Data) -> Mapping[str, tf.Tensor]:
        model = self._model
        if method == "call":
            has_call = overrides(model, "call")
            return (
                private.with_autograph(model)(data.inputs, training=False)
                if has_call
                else self._towers(data)
            )
        # With no loss for Keras's own test_step to find, only train_step can give one.
        has_loss = private.compiled(model).loss is not None or overrides(model, "compute_loss")
        if overrides(model, "train_step") and not (has_loss or overrides(model, "test_step")):
            method = "train_step"
        logs = private.with_autograph(getattr(model, method))(data.packed())
        if not isinstance(logs, Mapping) or "loss" not in private.flat(logs):
            raise ConfigError(f"The Keras model's {method} must return a dict that has 'loss'.")
        return private.flat(logs)

    def _towers(self, data: Data) -> dict[str, tf.Tensor]:
        """For a model with no `call`: what each of its layers gives for the rows, by attribute."""
        graph, results = tf.compat.v1.get_default_graph(), dict[str, tf.Tensor]()

        def noting(name: str, call: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
            def noted(*arguments: object, **keywords: object) -> tf.Tensor:
                result = call(*arguments, **keywords)
                if tf.is_symbolic_tensor(result) and result.graph is graph and result.shape.rank:
                    results.setdefault(name, result)
                return result

            return noted

        with contextlib.ExitStack() as stack:
            for name, layer in vars(self._model).items():
                if any(layer is each for each in private.child_layers(self._model)):
                    stack.enter_context(mock.patch.dict(vars(layer), call=noting(name, layer.call)))
            self._run("test_step", data)
        return {name.lstrip("_"): result for name, result in results.items()}

    @contextlib.contextmanager
    def _no_l2(self, method: str) -> Iterator[Mapping[int, float]]:
        """Keeps L2 penalties on tables out of the gradients, which they would make dense.

        The trainer adds them where the tables are. It cannot know what other code would do with
        one, so in that case only those of 0 are left out.
        """
        model, factors = self._model, dict[int, float]()
        version = private.keras_of(model)
        original = version.regularizers.L2.__call__
        is_plain = not (overrides(model, "train_step") or overrides(model, "compute_loss"))

        def penalty(regularizer: keras.regularizers.L2, weights: tf.Tensor) -> tf.Tensor:
            layers = private.all_layers(model)
            tables = [x.embeddings for x in layers if isinstance(x, version.layers.Embedding)]
            if is_plain and method == "train_step" and any(weights is each for each in tables):
                factors[id(weights.handle)] = float(regularizer.l2)
            elif regularizer.l2:
                return original(regularizer, weights)
            return tf.zeros([], weights.dtype)

        with mock.patch.object(version.regularizers.L2, "__call__", penalty):
            yield factors


class _Recorder:
    """Stands in for the model's optimizer, and keeps the gradients that it is given."""

    def __init__(self, optimizer: keras.Optimizer | None) -> None:
        self._optimizer = optimizer
        self.gradients: dict[int, Gradient] = {}
        self._graph, self.applied_at = tf.compat.v1.get_default_graph(), 0

    def __getattr__(self, name: str) -> object:
        return getattr(self._optimizer, name)

    def apply_gradients(self, grads_and_vars: Pairs, **options: object) -> None:
        if self.gradients or tf.compat.v1.get_default_graph() is not self._graph:
            raise ConfigError(
                "The Keras model's train_step applies gradients twice, or inside a cond, a loop or "
                "a tf.function. Apply them all at once, in every step."
            )
        self.gradients = {id(v.handle): g for g, v in grads_and_vars if g is not None}
        self.applied_at = self._graph.version

    def apply(self, grads: Sequence[Gradient], trainable_variables: Sequence[tf.Variable]) -> None:
        self.apply_gradients(zip(grads, trainable_variables, strict=True))

    def minimize(
        self, loss: tf.Tensor, var_list: Sequence[tf.Variable], tape: tf.GradientTape
    ) -> None:
        self.apply(tape.gradient(loss, var_list), var_list)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return loss


def _spec(feature: Feature) -> tf.TensorSpec:
    return tf.TensorSpec((None, *feature.shape), feature.dtype)
