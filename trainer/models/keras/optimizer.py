"""What the trainer needs to know of the optimizers of Keras 3, Keras 2 and tf.compat.v1."""

import copy
from typing import NoReturn

import keras
import tensorflow as tf
from tensorflow import Tensor

from trainer import optimizers
from trainer.errors import ConfigError
from trainer.models.keras import private
from trainer.models.keras.build import eagerly
from trainer.optimizers import Constraint, Optimizer, Rate, Slots, Updated

# Not their subclasses, which may compute anything.
_KINDS = [
    getattr(keras.optimizers, name) for name in ("SGD", "Adagrad", "RMSprop", "Adam", "AdamW")
]
# Settings that the trainer's own optimizers have nothing for, unless they are None, 0 or False.
_UNMATCHED = ("clipnorm", "gradient_accumulation_steps", "amsgrad", "centered")
# With these, `fit` does more than apply the gradients of the loss.
_REFUSED = ("use_ema", "loss_scale_factor", "inner_optimizer")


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


class StandIn:
    """A new `optimizer` like the given one, with no variables yet.

    It is given sparse gradients if it `takes_rows`. Keras 3 would only make them dense.
    """

    def __init__(self, given: keras.Optimizer) -> None:
        self.takes_rows = not isinstance(given, keras.Optimizer)
        is_keras = hasattr(given, "get_config")
        self.optimizer = private.unbuilt_copy(given) if is_keras else copy.deepcopy(given)

    def variable(self, name: str, values: Tensor, constraint: Constraint | None) -> tf.Variable:
        """Makes one for the optimizer, which may choose by its name whether to decay it."""
        if self.takes_rows:
            return tf.Variable(values, name=name, constraint=constraint)
        variable = keras.Variable(values, name=name.rpartition("/")[2])
        if constraint:
            variable.constraint = _Constraint(constraint)
        return variable


class _Constraint(keras.constraints.Constraint):
    def __init__(self, function: Constraint) -> None:
        self._function = function

    def __call__(self, weights: keras.Variable) -> Tensor:
        return self._function(tf.convert_to_tensor(weights))


def check_usable(given: keras.Optimizer) -> None:
    for name in _REFUSED:
        if getattr(given, name, None):
            _refuse(given, f"has {name}, which the trainer has nothing for")
    if private.excludes_variables_from_decay(given):
        _refuse(given, "excludes variables from weight decay by a list, and not by their names")
    if eagerly(lambda: int(tf.convert_to_tensor(getattr(given, "iterations", 0)))):
        _refuse(given, "has taken steps already, and its state would be lost")


def equal_of(given: keras.Optimizer) -> Optimizer | None:
    """One of the trainer's own that computes the same, if there is one."""
    rate = rate_of(given)
    if rate is None or type(given) not in _KINDS or private.excludes_names_from_decay(given):
        return None
    if any(getattr(given, name, None) for name in _UNMATCHED):
        return None
    optimizer = _convert(given, rate)
    optimizer.clip_norm, optimizer.clip_value = given.global_clipnorm, given.clipvalue
    optimizer.weight_decay = given.weight_decay or 0.0
    # Keras updates every row of an embedding. Only these leave an unused row as it is.
    spares_unused_rows = isinstance(optimizer, optimizers.SGD | optimizers.Adagrad)
    optimizer.lazy = spares_unused_rows and not optimizer.weight_decay
    return optimizer


def rate_of(given: keras.Optimizer) -> Rate | None:
    """Its learning rate, if that is a number or one of Keras's schedules."""
    rate = private.learning_rate(given)
    if isinstance(rate, keras.Variable | tf.Variable | float):
        return eagerly(lambda: float(tf.convert_to_tensor(rate)))
    if rate is not None and hasattr(rate, "get_config"):
        return lambda step: rate(tf.cast(step, given.iterations.dtype))
    return None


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
    return optimizers.Adam(rate, beta1=given.beta_1, beta2=given.beta_2, epsilon=given.epsilon)


def _refuse(given: keras.Optimizer, reason: str) -> NoReturn:
    raise ConfigError(
        f"The optimizer {type(given).__name__} {reason}. Change it, or set Trainer.optimizer to "
        "another, which takes the place of any that a model was compiled with."
    )
