"""Every use of Keras's private parts. Check these when its version bound is raised."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import NamedTuple, TypeVar
from unittest import mock

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from keras.src.trainers.compile_utils import CompileLoss
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable

T = TypeVar("T")
_NO_SETTINGS = ("built", "_built", "_hypers_created", "_slot_names", "jit_compile")
# In Keras 3, and in Keras 2.
_NAMES_WITHOUT_DECAY = ("_exclude_from_weight_decay_pattern", "_exclude_from_weight_decay_names")


def keras_of(item: object) -> ModuleType:
    """The version of Keras that a layer belongs to."""
    is_old = any(kind.__module__.startswith("tf_keras.") for kind in type(item).__mro__)
    return sys.modules["tf_keras"] if is_old else keras


def is_layer(item: object) -> bool:
    return isinstance(item, keras_of(item).layers.Layer)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    return [layer for layer in model._flatten_layers() if not _is_metric(layer)]


def child_layers(layer: keras.Layer) -> list[keras.Layer]:
    children = layer._flatten_layers(include_self=False, recursive=False)
    own = layer._layers if keras_of(layer) is keras else children
    return [child for child in own if not _is_metric(child)]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    if keras_of(layer) is keras:
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    # A lookup layer lists its table among them.
    own = [*layer._trainable_weights, *layer._non_trainable_weights]
    return [each for each in own if isinstance(each, tf.Variable)]


def _is_metric(layer: keras.Layer) -> bool:
    return isinstance(layer, keras_of(layer).metrics.Metric)


def declared_inputs(model: keras.Layer) -> "keras.KerasTensor | None":
    """The inputs of a Functional or Sequential model. Others have none."""
    inner = getattr(model, "_functional", None) or model
    is_declared = isinstance(inner, keras.Function) or getattr(inner, "_is_graph_network", False)
    return inner.input if is_declared else None


def pending_initializer(variable: keras.Variable) -> object:
    """What will give a variable its value, if it has none yet."""
    return getattr(variable, "_initializer", None)


def give_handle(variable: keras.Variable) -> None:
    """Lets a Keras 3 variable that has no value yet be used in a trace."""
    if variable._value is None:
        variable._value = _unallocated(variable.name, variable.shape, variable.dtype)


def defer_in_keras_2(create: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
    """A variable creator that leaves trainable weights without values, as a StatelessScope does."""
    first, name = arguments["initial_value"], arguments.get("name")
    if not (isinstance(first, functools.partial) and arguments.get("trainable") and name):
        return create(**arguments)
    variable = _unallocated(str(name), first.args[0], arguments["dtype"])
    variable._constraint, variable._initializer = arguments.get("constraint"), first.func
    return variable


def _unallocated(name: str, shape: object, dtype: object) -> tf.Variable:
    shape, dtype = tf.TensorShape(shape), tf.as_dtype(dtype)
    return UninitializedVariable(trainable=True, shape=shape, dtype=dtype, name=name)


def with_autograph(function: Callable[..., T]) -> Callable[..., T]:
    """As under `fit`, the function may then branch and loop on tensors."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled)  # type: ignore[no-any-return]


def flat(logs: Mapping[str, object]) -> dict[str, tf.Tensor]:
    """A step's results, with the entries of any inner dicts moved up, as Keras shows them."""
    found: dict[str, tf.Tensor] = {}
    for name, value in logs.items():
        found |= flat(value) if isinstance(value, Mapping) else {name: tf.convert_to_tensor(value)}
    return found


def clear_losses(model: keras.Layer) -> None:
    model._clear_losses()


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    return get_keras_mask(tensor)


class CompileArguments(NamedTuple):
    """The arguments of `compile`, each in any of the structures that it takes."""

    loss: object = None
    loss_weights: object = None
    metrics: object = None
    weighted_metrics: object = None


def compiled(model: keras.Layer) -> CompileArguments:
    """The arguments that a model was compiled with, if any."""
    found = CompileArguments()
    loss, metrics = (vars(model).get(name) for name in _containers(model))
    if loss:
        given = loss._user_loss if keras_of(model) is keras else loss._user_losses
        found = found._replace(loss=given, loss_weights=loss._user_loss_weights)
    if metrics:
        weighted = metrics._user_weighted_metrics
        found = found._replace(metrics=metrics._user_metrics, weighted_metrics=weighted)
    return found


@contextlib.contextmanager
def compiled_with(model: keras.Model, optimizer: object, given: CompileArguments) -> Iterator[None]:
    """Lends a model another optimizer. From now on it is compiled, with any `given` loss."""
    before, found = vars(model).get("optimizer"), compiled(model)
    loss, weights = (a if b is None else b for a, b in zip(found[:2], given[:2], strict=True))
    is_compiled = getattr(model, "_is_compiled", False) or getattr(model, "compiled", False)
    if not is_compiled or loss is not found.loss or weights is not found.loss_weights:
        with tf.init_scope():
            model.compile(
                loss=loss,
                loss_weights=weights,
                metrics=found.metrics,
                weighted_metrics=found.weighted_metrics,
            )
    vars(model)["optimizer"] = optimizer
    try:
        yield
    finally:
        vars(model)["optimizer"] = before


def _containers(model: keras.Layer) -> tuple[str, str]:
    is_new = keras_of(model) is keras
    return (
        ("_compile_loss", "_compile_metrics") if is_new else ("compiled_loss", "compiled_metrics")
    )


def compute_loss(
    model: keras.Model, given: CompileArguments, arguments: tuple[object, ...], training: bool
) -> tuple[tf.Tensor, bool]:
    """The model's `compute_loss` when compiled with the `given` loss, and whether it used that."""
    names = getattr(model, "output_names", None)
    loss = None if given.loss is None else CompileLoss(*given[:2], output_names=names)
    with mock.patch.dict(vars(model), _compile_loss=loss):
        return model._compute_loss(*arguments, training=training), bool(loss and loss.built)


def learning_rate(optimizer: keras.Optimizer) -> keras.Variable | Callable[..., tf.Tensor] | None:
    """The rate or schedule as it was given. The public attribute has only its present value."""
    own = {**getattr(optimizer, "_hyper", {}), **vars(optimizer)}
    return next((own[n] for n in ("learning_rate", "_learning_rate", "_lr") if n in own), None)


def excludes_variables_from_decay(optimizer: keras.Optimizer) -> bool:
    return bool(getattr(optimizer, "_exclude_from_weight_decay", None))


def excludes_names_from_decay(optimizer: keras.Optimizer) -> bool:
    return any(getattr(optimizer, name, None) for name in _NAMES_WITHOUT_DECAY)


def unbuilt_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    """A new optimizer with the same settings. A schedule need not have a config of its own."""
    rate = learning_rate(optimizer)
    if callable(rate):
        holder = getattr(optimizer, "_hyper", None) or vars(optimizer)
        name = "learning_rate" if "learning_rate" in holder else "_learning_rate"
        with mock.patch.dict(holder, {name: tf.Variable(0.0)}):
            config = {**optimizer.get_config(), "learning_rate": rate}
    else:
        config = optimizer.get_config()
    if "jit_compile" in config:
        config["jit_compile"] = False
    made = type(optimizer).from_config(config)
    # A config leaves out gradient_transformers, and whatever a subclass has not added to it.
    for name, value in vars(optimizer).items():
        is_setting = name not in _NO_SETTINGS and not name.startswith("_self") and _is_plain(value)
        if is_setting or name in _NAMES_WITHOUT_DECAY:
            vars(made)[name] = copy.copy(value)
    for name, value in getattr(optimizer, "_hyper", {}).items():
        made._hyper[name] = value if callable(value) else float(value)
    return made


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, int | float | str | FunctionType | functools.partial)


def optimizers_outside_scopes() -> contextlib.AbstractContextManager[object]:
    """Lets an optimizer be made in a StatelessScope, which refuses its counter and its rate."""
    construct = BaseOptimizer.__init__

    def outside(*arguments: object, **keywords: object) -> None:
        with _replaced("stateless_scope", None):
            construct(*arguments, **keywords)

    return mock.patch.object(BaseOptimizer, "__init__", outside)


def global_seeds(seeds: keras.random.SeedGenerator) -> contextlib.AbstractContextManager[object]:
    """Replaces the generator that random ops use when they are given no seed."""
    return _replaced(GLOBAL_SEED_GENERATOR, seeds)


def _replaced(name: str, value: object) -> contextlib.AbstractContextManager[object]:
    return mock.patch.object(global_state.GLOBAL_STATE_TRACKER, name, value, create=True)
