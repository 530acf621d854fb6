"""The trainer's optimizer that computes what a model's compiled Keras optimizer would."""

from typing import NoReturn

import keras
import tensorflow as tf
from tensorflow import Tensor

from trainer import optimizers
from trainer.errors import ConfigError
from trainer.models.keras import private
from trainer.models.keras.build import eagerly
from trainer.optimizers import Optimizer, Rate, Slots, Updated

# Not their subclasses, which may compute anything.
_KINDS = [
    getattr(keras.optimizers, name)
    for name in ("SGD", "Adagrad", "RMSprop", "Adam", "AdamW", "Ftrl")
]
# Settings that the trainer has nothing for, unless they are None, 0 or False.
_UNMATCHED = (
    *("clipnorm", "use_ema", "loss_scale_factor", "gradient_accumulation_steps"),
    *("amsgrad", "centered", "beta", "l2_shrinkage_regularization_strength"),
)


class _Momentum(optimizers.Momentum):
    """Keras's momentum, whose velocity includes each step's rate. That shows if the rate varies."""

    def slots(self) -> dict[str, float]:
        return {"velocity": 0.0}

    def update(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor
    ) -> Updated:
        velocity = self.momentum * slots["velocity"] - rate * gradient
        change = self.momentum * velocity - rate * gradient if self.nesterov else velocity
        return weights + change, {"velocity": velocity}


def compiled_optimizer(model: keras.Layer) -> Optimizer | None:
    """The equal of the model's own optimizer, or None if it was not compiled with one."""
    given = getattr(model, "optimizer", None)
    if not isinstance(given, keras.Optimizer):
        return None
    if type(given) not in _KINDS:
        _refuse(given, "which the trainer does not have")
    for name in _UNMATCHED:
        value = getattr(given, name, None)
        if value:
            _refuse(given, f"and the trainer has nothing for its {name}={value!r}")
    if given.weight_decay and private.excludes_from_decay(given):
        _refuse(given, "and the trainer has nothing for its exclude_from_weight_decay")
    if eagerly(lambda: int(given.iterations.numpy())):
        _refuse(given, "which has taken steps already, and whose state would be lost")
    if isinstance(given, keras.optimizers.Ftrl) and any(w.constraint for w in model.weights):
        _refuse(given, "which forgets what a constraint has done, where the trainer's keeps it")
    optimizer = _convert(given, _rate(given))
    optimizer.clip_norm, optimizer.clip_value = given.global_clipnorm, given.clipvalue
    optimizer.weight_decay = given.weight_decay or 0.0
    # Keras updates every row of an embedding. Only these leave an unused row as it is.
    spares_unused_rows = isinstance(optimizer, optimizers.SGD | optimizers.Adagrad)
    optimizer.lazy = spares_unused_rows and not optimizer.weight_decay
    return optimizer


def _rate(given: keras.Optimizer) -> Rate:
    rate = private.learning_rate(given)
    if isinstance(rate, keras.Variable):
        return eagerly(lambda: float(rate.numpy()))
    if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        _refuse(given, "whose learning rate is a function that is not given the step")
    return lambda step: rate(tf.cast(step, given.iterations.dtype))


def _convert(given: keras.Optimizer, rate: Rate) -> Optimizer:
    """The optimizer of the same kind, with the settings that only that kind has."""
    match given:
        case keras.optimizers.SGD() if given.momentum:
            return _Momentum(rate, given.momentum, nesterov=given.nesterov)
        case keras.optimizers.SGD():
            return optimizers.SGD(rate)
        case keras.optimizers.Adagrad():
            # Keras adds epsilon to the sum before it takes the root.
            first = given.initial_accumulator_value + given.epsilon
            return optimizers.Adagrad(rate, initial_accumulator=first)
        case keras.optimizers.RMSprop(rho=rho, momentum=momentum, epsilon=epsilon):
            return optimizers.RMSProp(rate, rho=rho, momentum=momentum, epsilon=epsilon)
        case keras.optimizers.Adam(beta_1=beta1, beta_2=beta2, epsilon=epsilon):
            return optimizers.Adam(rate, beta1=beta1, beta2=beta2, epsilon=epsilon)
    if callable(rate) or given.weight_decay or given.learning_rate_power != -0.5:
        _refuse(given, "with a schedule, weight_decay or learning_rate_power")
    return optimizers.Ftrl(
        rate,
        l1=given.l1_regularization_strength,
        l2=given.l2_regularization_strength,
        initial_accumulator=given.initial_accumulator_value,
    )


def _refuse(given: keras.Optimizer, reason: str) -> NoReturn:
    raise ConfigError(
        f"The Keras model is compiled with the optimizer {type(given).__name__}, {reason}. Compile "
        "it with another, or set Trainer.optimizer, which takes its place."
    )
