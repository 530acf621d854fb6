"""Builds a Keras model outside the training graph, and gives its weights names that never vary."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from trainer.base import tf_private, threads
from trainer.base.hashing import stable_seed
from trainer.errors import ConfigError, TrainerError, suggestion
from trainer.models.keras import private
from trainer.models.keras.private import CompileArguments
from trainer.models.keras.steps import Steps, needs_tracing
from trainer.schema import Schema, without_lengths

T = TypeVar("T")
# A layer or regularizer, an attribute that only eager mode can read, and what makes it in a graph.
Captured: TypeAlias = tuple[object, str, Callable[[], object]]


@dataclasses.dataclass(frozen=True)
class Weight:
    """One of a model's weights, under the name that checkpoints give it.

    `initial` is an array, or a Keras initializer that has not been run.
    It `is_projected` if it has a constraint that changes nothing when it is applied again.
    """

    name: str
    variable: keras.Variable
    initial: np.ndarray | keras.Initializer
    is_projected: bool


@dataclasses.dataclass(frozen=True)
class BuiltKerasModel:
    """A Keras model that has all its weights, with what is needed to call it in a graph.

    `inputs` is the model's structure of inputs, with a feature's name at each place. It has
    `steps` if the trainer must trace the model, and cannot simply call it.
    """

    model: keras.Layer
    inputs: object
    weights: list[Weight]
    captured: list[Captured]
    global_seeds: keras.random.SeedGenerator
    steps: Steps | None

    def output_names(self, count: int) -> dict[str, str]:
        """For a list of outputs: a name for each that never varies, under Keras's own."""
        names = getattr(self.model, "output_names", None) or []
        if len(names) != count:
            return {f"output_{index}": f"output_{index}" for index in range(count)}
        layers = self.model.layers
        stable = dict(zip((layer.name for layer in layers), _stable_names(layers), strict=True))
        numbered = distinct_names([stable.get(name, "output") for name in names])
        return dict(zip(distinct_names(names), numbered, strict=True))


def eagerly(function: Callable[[], T]) -> T:
    """Runs `function` in eager mode, under this thread's dtype policy."""
    policy = keras.config.dtype_policy()

    def run() -> T:
        keras.config.set_dtype_policy(policy)
        return function()

    return threads.eagerly(run)


def build(
    model: keras.Layer,
    features: Sequence[str] | None,
    schema: Schema,
    seed: int,
    given: CompileArguments,
) -> BuiltKerasModel:
    """Builds a model, or the one that a function returns. Where it can, it allocates no weights."""
    if keras.backend.backend() != "tensorflow":
        raise ConfigError(
            f"Keras is using its {keras.backend.backend()} backend. Set KERAS_BACKEND=tensorflow."
        )

    def attempt(deferred: bool) -> BuiltKerasModel:
        with _seeded(stable_seed(seed, "keras")):
            return eagerly(lambda: _build(model, features, schema, given, deferred))

    if not private.is_layer(model):
        try:
            return attempt(deferred=True)
        except TrainerError:
            raise
        except Exception:
            # Some functions need real variables. One that is simply wrong now fails again.
            pass
    return attempt(deferred=False)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's generators, from which Keras's initializers draw their seeds."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _build(
    model: keras.Layer,
    features: Sequence[str] | None,
    schema: Schema,
    given: CompileArguments,
    deferred: bool,
) -> BuiltKerasModel:
    # Inside these scopes Keras allocates no weights, so a worker never holds a sharded embedding.
    scope, steps = _DeferredWeights(initialize_variables=False), None
    with contextlib.ExitStack() as stack:
        if deferred:
            stack.enter_context(tf.variable_creator_scope(private.defer_in_keras_2))
        with scope if deferred else contextlib.nullcontext(), private.optimizers_outside_scopes():
            model = _made(model, schema)
            inputs = _choose_inputs(model, features, schema)
            if not needs_tracing(model):
                _build_layers(model, inputs, schema)
        if needs_tracing(model):
            if private.keras_of(model) is keras:
                for variable in (*model.variables, *model.metrics_variables):
                    private.give_handle(variable)
            steps = Steps(model, inputs, schema, given)
    weights = [
        Weight(name, each, _initial(each, scope.get_current_value(each)), _is_projected(each))
        for name, each in _named_weights(model, "", set())
    ]
    with keras.StatelessScope(initialize_variables=False):
        global_seeds = keras.random.SeedGenerator(0)
    return BuiltKerasModel(model, inputs, weights, list(_captured(model)), global_seeds, steps)


def _made(model: keras.Layer, schema: Schema) -> keras.Layer:
    if not private.is_layer(model):
        wants_schema = "schema" in inspect.signature(model).parameters
        model = model(schema=schema) if wants_schema else model()
    if not private.is_layer(model):
        raise ConfigError(
            f"KerasModel's function returned {model!r}. Return a Keras model from it."
        )
    version = private.keras_of(model)
    return (
        model
        if version is keras or isinstance(model, version.Model)
        else version.Sequential([model])
    )


class _DeferredWeights(keras.StatelessScope):
    """Keeps the first values that a model assigns, and not what tracing its `call` would."""

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if tf.is_symbolic_tensor(value):
            return
        if private.pending_initializer(variable) is None:
            # One that exists, such as an optimizer's rate, is simply assigned.
            variable.value.assign(value)
        else:
            super().add_update(update)


def _build_layers(model: keras.Layer, inputs: object, schema: Schema) -> None:
    if not all(layer.built for layer in private.all_layers(model)):
        model(keras.tree.map_structure(lambda name: _symbol(name, schema), inputs))
    # Some sublayers need a real call, which Keras skips if it knows the shapes.
    waiting = [layer for layer in private.all_layers(model) if not layer.built]
    if not waiting:
        return

    def placeholder(name: str) -> tf.Tensor:
        feature = schema.features[name]
        return tf.compat.v1.placeholder(feature.dtype, (None, *feature.shape))

    builds = [layer.build for layer in waiting]
    try:
        # Their weights belong outside the graph that this call is traced in.
        for layer in waiting:
            vars(layer)["build"] = tf.init_scope()(layer.build)
        with tf.__internal__.FuncGraph("keras_build").as_default():
            for training in (True, False):
                model(keras.tree.map_structure(placeholder, inputs), training=training)
    finally:
        for layer, build in zip(waiting, builds, strict=True):
            vars(layer)["build"] = build
        private.clear_losses(model)


def _is_projected(variable: keras.Variable) -> bool:
    if variable.constraint is None or not variable.trainable:
        return False
    values = np.random.default_rng(0).normal(0, 10, tuple(variable.shape))
    once = variable.constraint(tf.constant(values, variable.dtype))
    return bool(np.allclose(variable.constraint(once), once, atol=0))


def _choose_inputs(model: keras.Layer, chosen: Sequence[str] | None, schema: Schema) -> object:
    """The model's structure of inputs, with the name of the feature to feed at each place."""
    available = list(without_lengths(schema.features))
    declared = private.declared_inputs(model)
    if declared is None:
        names = list(chosen or (available if len(available) == 1 else schema.features))
        inputs = names[0] if len(names) == 1 else {name: name for name in names}
    else:
        keyed = isinstance(declared, dict) and not any(map(keras.tree.is_nested, declared.values()))
        names = list(declared) if keyed else [x.name for x in keras.tree.flatten(declared)]
        if chosen and len(chosen) != len(names):
            raise ConfigError(
                f"KerasModel.features names {len(chosen)} features, and the model has "
                f"{len(names)} inputs. Name one feature for each input."
            )
        names = list(chosen or (available if len(names) == len(available) == 1 else names))
        if keyed:
            inputs = dict(zip(declared, names, strict=True))
        else:
            inputs = keras.tree.pack_sequence_as(declared, names)
    for name in names:
        if name not in schema.features:
            raise ConfigError(
                f"The Keras model's input {name!r} is none of the data's features: "
                f"{list(schema.features)}. Name each keras.Input after its feature, or set "
                f"KerasModel.features.{suggestion(name, schema.features)}"
            )
    return inputs


def _symbol(name: str, schema: Schema) -> keras.KerasTensor:
    feature = schema.features[name]
    return keras.KerasTensor((None, *feature.shape), feature.dtype)


def _initial(
    variable: keras.Variable, assigned: tf.Tensor | None
) -> np.ndarray | keras.Initializer:
    if assigned is not None:
        return assigned.numpy()
    initializer = private.pending_initializer(variable)
    if isinstance(variable, tf.Variable):
        return variable.numpy() if variable.is_initialized() else initializer
    return initializer if isinstance(initializer, keras.Initializer) else variable.numpy()


def _named_weights(
    layer: keras.Layer, prefix: str, seen: set[int]
) -> Iterator[tuple[str, keras.Variable]]:
    own = _unseen(private.own_weights(layer), seen)
    children = _unseen(private.child_layers(layer), seen)
    names = _stable_names([*own, *children])
    for name, variable in zip(names, own, strict=False):
        yield prefix + name, variable
    for name, child in zip(names[len(own) :], children, strict=True):
        yield from _named_weights(child, f"{prefix}{name}/", seen)


def _unseen(items: Sequence[T], seen: set[int]) -> list[T]:
    fresh = {id(item): item for item in items if id(item) not in seen}
    seen.update(fresh)
    return list(fresh.values())


def _stable_names(items: Sequence[keras.Layer | keras.Variable]) -> list[str]:
    """Names that are the same in every process, where Keras's automatic ones count up in each."""
    names = []
    for item in items:
        # Keras 2 names a variable as "layer/kernel:0".
        name = (
            item.name.rpartition("/")[2].removesuffix(":0")
            if isinstance(item, tf.Variable)
            else item.name
        )
        stem = re.sub(r"_\d+$", "", name)
        automatic = stem.replace("_", "") == type(item).__name__.replace("_", "").lower()
        names.append(re.sub(r"[^A-Za-z0-9_.-]", "_", stem if automatic else name).lstrip("_-"))
    return distinct_names(names)


def distinct_names(names: Sequence[str]) -> list[str]:
    """The names, made distinct by a number after each repeat."""
    counts: collections.Counter[str] = collections.Counter()
    unique: dict[str, None] = {}
    for name in names:
        candidate = name
        while not candidate or candidate in unique:
            counts[name] += 1
            candidate = f"{name or 'layer'}_{counts[name]}"
        unique[candidate] = None
    return list(unique)


def _captured(model: keras.Layer) -> Iterator[Captured]:
    """The eager tensors and lookup tables that layers and regularizers hold as attributes."""
    layers = private.all_layers(model)
    regularizers = [layer.activity_regularizer for layer in layers]
    regularizers += [getattr(w, "regularizer", None) for w in model.weights]
    for holder in layers + [each for each in regularizers if isinstance(each, keras.Regularizer)]:
        for attribute, value in vars(holder).items():
            if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
                array = np.asarray(value.numpy(), value.dtype.as_numpy_dtype)
                yield holder, attribute, functools.partial(tf.constant, array)
            elif isinstance(value, tf.lookup.StaticHashTable):
                keys, values = (tensor.numpy() for tensor in value.export())
                order = np.argsort(keys)
                contents = (keys[order], values[order], tf_private.default_value(value))
                yield holder, attribute, functools.partial(_table, *contents)


def _table(keys: np.ndarray, values: np.ndarray, default: np.ndarray) -> tf.lookup.StaticHashTable:
    with tf.init_scope():
        contents = tf.lookup.KeyValueTensorInitializer(keys, values)
        table = tf.lookup.StaticHashTable(contents, default)
    # Lookup layers compare the size in Python.
    table.size = lambda: len(keys)
    return table
