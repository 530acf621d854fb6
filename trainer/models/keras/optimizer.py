"""The trainer's optimizer that computes what a model's compiled Keras optimizer would."""

from collections.abc import Callable
from typing import NoReturn

import keras
import tensorflow as tf

from trainer import optimizers
from trainer.errors import ConfigError
from trainer.models.keras import private
from trainer.models.keras.build import eagerly
from trainer.optimizers import Optimizer, Rate, Slots, Updated

# Settings that the trainer has nothing for, unless they are None, 0 or False.
_UNMATCHED = (
    *("clipnorm", "use_ema", "loss_scale_factor", "gradient_accumulation_steps"),
    *("amsgrad", "centered", "beta", "l2_shrinkage_regularization_strength"),
)


class _Momentum(optimizers.Momentum):
    """Keras's, whose velocity has each step's rate in it. That matters when the rate changes."""

    def slots(self) -> dict[str, float]:
        return {"velocity": 0.0}

    def update(
        self,
        weights: tf.Tensor,
        gradient: tf.Tensor,
        slots: Slots,
        rate: tf.Tensor,
        step: tf.Tensor,
    ) -> Updated:
        velocity = self.momentum * slots["velocity"] - rate * gradient
        change = self.momentum * velocity - rate * gradient if self.nesterov else velocity
        return weights + change, {"velocity": velocity}


def compiled_optimizer(model: keras.Layer) -> Optimizer | None:
    """None for a model that was not compiled with one."""
    given = getattr(model, "optimizer", None)
    if not isinstance(given, keras.Optimizer):
        return None
    if type(given) not in _CONVERTERS:
        _refuse(given, "which the trainer does not have")
    for name in _UNMATCHED:
        if value := getattr(given, name, None):
            _refuse(given, f"and the trainer has nothing for its {name}={value!r}")
    if given.weight_decay and private.excludes_from_decay(given):
        _refuse(given, "and the trainer has nothing for its exclude_from_weight_decay")
    if eagerly(lambda: int(given.iterations.numpy())):
        _refuse(given, "which has taken steps already, and whose state would be lost")
    if isinstance(given, keras.optimizers.Ftrl) and any(w.constraint for w in model.weights):
        _refuse(given, "which forgets what a constraint has done, where the trainer's keeps it")
    optimizer = _CONVERTERS[type(given)](given, _rate(given))
    optimizer.clip_norm, optimizer.clip_value = given.global_clipnorm, given.clipvalue
    optimizer.weight_decay = given.weight_decay or 0.0
    # Keras updates every row of an embedding. Only these leave an unused row as it is.
    is_idle = isinstance(optimizer, optimizers.SGD | optimizers.Adagrad)
    optimizer.lazy = is_idle and not optimizer.weight_decay
    return optimizer


def _rate(given: keras.Optimizer) -> Rate:
    rate = private.learning_rate(given)
    if isinstance(rate, keras.Variable):
        return eagerly(lambda: float(rate.numpy()))
    if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        _refuse(given, "whose learning rate is a function that is not given the step")
    return lambda step: rate(tf.cast(step, given.iterations.dtype))


def _sgd(given: keras.Optimizer, rate: Rate) -> Optimizer:
    if not given.momentum:
        return optimizers.SGD(rate)
    return _Momentum(rate, given.momentum, nesterov=given.nesterov)


def _adagrad(given: keras.Optimizer, rate: Rate) -> Optimizer:
    # Keras adds epsilon to the sum before it takes the root.
    first = given.initial_accumulator_value + given.epsilon
    return optimizers.Adagrad(rate, initial_accumulator=first)


def _rmsprop(given: keras.Optimizer, rate: Rate) -> Optimizer:
    return optimizers.RMSProp(rate, rho=given.rho, momentum=given.momentum, epsilon=given.epsilon)


def _adam(given: keras.Optimizer, rate: Rate) -> Optimizer:
    return optimizers.Adam(rate, beta1=given.beta_1, beta2=given.beta_2, epsilon=given.epsilon)


def _ftrl(given: keras.Optimizer, rate: Rate) -> Optimizer:
    if callable(rate) or given.weight_decay or given.learning_rate_power != -0.5:
        _refuse(given, "with a schedule, weight_decay or learning_rate_power")
    return optimizers.Ftrl(
        rate,
        l1=given.l1_regularization_strength,
        l2=given.l2_regularization_strength,
        initial_accumulator=given.initial_accumulator_value,
    )


_CONVERTERS: dict[type, Callable[[keras.Optimizer, Rate], Optimizer]] = {
    keras.optimizers.SGD: _sgd,
    keras.optimizers.Adagrad: _adagrad,
    keras.optimizers.RMSprop: _rmsprop,
    keras.optimizers.Adam: _adam,
    keras.optimizers.AdamW: _adam,
    keras.optimizers.Ftrl: _ftrl,
}


def _refuse(given: keras.Optimizer, reason: str) -> NoReturn:
    raise ConfigError(
        f"The Keras model is compiled with the optimizer {type(given).__name__}, {reason}. Compile "
        "it with another, or set Trainer.optimizer, which takes its place."
    )
