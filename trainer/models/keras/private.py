"""Every use of Keras's private parts. Check these when its version bound is raised."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from keras.src.trainers.compile_utils import CompileLoss

# In Keras 3, and in Keras 2.
_NAMES_WITHOUT_DECAY = ("_exclude_from_weight_decay_pattern", "_exclude_from_weight_decay_names")


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    return list(model._flatten_layers())


def child_layers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._layers)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def functional(model: keras.Layer) -> keras.Layer:
    """The Functional model inside a Sequential one, or else the model itself."""
    return getattr(model, "_functional", None) or model


def pending_initializer(variable: keras.Variable) -> object:
    """What will give a variable its value, if it has none yet."""
    return variable._initializer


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
    loss, metrics = getattr(model, "_compile_loss", None), getattr(model, "_compile_metrics", None)
    if loss:
        found = found._replace(loss=loss._user_loss, loss_weights=loss._user_loss_weights)
    if metrics:
        weighted = metrics._user_weighted_metrics
        found = found._replace(metrics=metrics._user_metrics, weighted_metrics=weighted)
    return found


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
    vars(made).update({n: v for n, v in vars(optimizer).items() if n in _NAMES_WITHOUT_DECAY})
    return made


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
