"""Optimizers. Each updates many variables that are packed together, or some of their rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf
from tensorflow import Tensor

from trainer.base import checks
from trainer.base.graphs import on_host, scatter
from trainer.errors import ConfigError

Rate: TypeAlias = float | Callable[[Tensor], Tensor]
Constraint: TypeAlias = Callable[[Tensor], Tensor]
Slots: TypeAlias = Mapping[str, Tensor]
Updated: TypeAlias = tuple[Tensor, Slots]
# Ftrl divides by the rate, and a schedule may end at 0.
_LEAST_RATE = 1e-12


class Slot(NamedTuple):
    """State beside the weights: a value for each of them or, with `per_row`, for each row."""

    name: str
    first: float
    per_row: bool = False
    prefix: str = ""

    def name_for(self, variable: str) -> str:
        """What a checkpoint calls it. The slot with no name is the weights."""
        return f"{self.prefix}{variable}/{self.name}" if self.name else variable


class Optimizer:
    """The base class of optimizers. Define `update` and any `slots`.

    `clip_value` bounds each entry of the whole batch's gradient, then `clip_norm` the norm over
    this optimizer's variables. `weight_decay` shrinks weights by `learning_rate * weight_decay`
    before each update. In an embedding only the batch's rows change, slots and decay included.
    """

    # False for one that also changes the rows that a batch does not use.
    lazy = True

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        name = type(self).__name__
        if isinstance(learning_rate, type) or not callable(learning_rate):
            learning_rate = checks.number(f"{name}.learning_rate", learning_rate)
        self.learning_rate = learning_rate
        self.clip_norm = checks.optional_positive(f"{name}.clip_norm", clip_norm)
        self.clip_value = checks.optional_positive(f"{name}.clip_value", clip_value)
        self.weight_decay = checks.number(f"{name}.weight_decay", weight_decay)

    def slots(self) -> Mapping[str, float]:
        """Each slot's name, which follows its variable's in a checkpoint, and its first value."""
        return {}

    def update(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor
    ) -> Updated:
        """The new weights and slots, entry by entry: the tensors may hold any variables' values.

        `step` is an int64 count of the updates since the slots began, and 0 in the first.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(weights, gradient, slots, rate, step)."
        )

    def slots_for(self, *, is_embedding: bool) -> list[Slot]:
        """The slots of one variable, which may depend on whether it is an embedding."""
        return [Slot(name, float(first)) for name, first in self.slots().items()]

    def rate_at(self, step: Tensor) -> Tensor:
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        return tf.cast(rate, tf.float32)

    def apply(
        self,
        state: Sequence[tf.Variable],
        gradient: Tensor,
        rows: Tensor | None,
        step: Tensor,
        first_step: int | None,
        known: Sequence[Tensor] = (),
        constraint: Constraint | None = None,
    ) -> tf.Operation:
        """Updates `state`, the weights and then their slots: whole, or only the unique `rows`.

        `first_step` is None unless the slots began on weights that had been trained already.
        The state's values in those rows may be `known`. Any `constraint` gets the new weights.
        """
        if rows is not None and not self.lazy:
            gradient, rows, known = self.for_every_row(state[0], gradient, rows), None, ()
        with on_host():
            rate, age = tf.cast(self.rate_at(step), state[0].dtype), step - (first_step or 0)
        # A subclass that has an `update` of its own must not get its parent's kernel.
        owner = next(kind for kind in type(self).__mro__ if "update" in vars(kind))
        if rows is None and constraint is None and "_fused_update" in vars(owner):
            decay = [self._decayed(state[0], rate)] if self.weight_decay else []
            with tf.control_dependencies([state[0].assign(w, read_value=False) for w in decay]):
                return self._fused_update(
                    [variable.handle for variable in state], gradient, rate, age
                )
        # Gathering, computing and writing back beats the sparse kernels, which go row by row.
        with tf.control_dependencies([gradient, rate, age]):
            weights, *slots = known or [_read(variable, rows) for variable in state]
        names = [slot.name for slot in self.slots_for(is_embedding=rows is not None)]
        before = dict(zip(names, slots, strict=True))
        if first_step is not None:
            before = self._adopt(weights, before, rate)
        answer = self.update(self._decayed(weights, rate), gradient, dict(before), rate, age)
        values = self._checked(answer, weights, before)
        if constraint:
            values[0] = constraint(values[0])
        # Every value is ready before any is written, so each was computed from the old ones.
        with tf.control_dependencies(values):
            return tf.group([_write(*pair, rows) for pair in zip(state, values, strict=True)])

    @staticmethod
    def for_every_row(table: tf.Variable, gradient: Tensor, rows: Tensor) -> Tensor:
        """Some rows' gradient, with zeros for all the others."""
        return tf.scatter_nd(tf.cast(rows, tf.int64)[:, None], gradient, table.shape.as_list())

    def _fused_update(
        self, handles: Sequence[Tensor], gradient: Tensor, rate: Tensor, step: Tensor
    ) -> tf.Operation:
        """`update` as one fused op on whole variables, in a class that has such an op."""
        raise NotImplementedError

    def _adopt(self, weights: Tensor, slots: dict[str, Tensor], rate: Tensor) -> dict[str, Tensor]:
        """Slots that are new to trained weights, adjusted so that those keep their values."""
        return slots

    def _decayed(self, weights: Tensor, rate: Tensor) -> Tensor:
        return weights * (1 - rate * self.weight_decay) if self.weight_decay else weights

    def _checked(self, answer: object, weights: Tensor, slots: Slots) -> list[Tensor]:
        """What `update` returned as a list, the weights first, if it has the right form."""
        match answer:
            case (updated, Mapping() as named) if named.keys() == slots.keys():
                pairs = [(updated, weights), *((named[name], slots[name]) for name in slots)]
                if all(
                    tf.TensorSpec.from_tensor(old).is_compatible_with(new) for new, old in pairs
                ):
                    return [new for new, _ in pairs]
        raise ConfigError(
            f"{type(self).__name__}.update returned {answer!r}. Return the weights and a dict of "
            f"the slots {list(slots)}, each with the type and shape that it came in."
        )


def _read(variable: tf.Variable, rows: Tensor | None) -> Tensor:
    return variable.read_value() if rows is None else variable.sparse_read(rows)


def _write(variable: tf.Variable, value: Tensor, rows: Tensor | None) -> tf.Operation:
    if rows is None:
        return variable.assign(value, read_value=False)
    return scatter(variable, rows, value)


class SGD(Optimizer):
    """Plain gradient descent."""

    def update(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor
    ) -> Updated:
        return weights - rate * gradient, slots

    def _fused_update(
        self, handles: Sequence[Tensor], gradient: Tensor, rate: Tensor, step: Tensor
    ) -> tf.Operation:
        return tf.raw_ops.ResourceApplyGradientDescent(
            var=handles[0], alpha=rate, delta=gradient, use_locking=True
        )


class Momentum(Optimizer):
    """Descent along `velocity = momentum * velocity + gradient`."""

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        momentum: float = 0.9,
        *,
        nesterov: bool = False,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            learning_rate, clip_norm=clip_norm, clip_value=clip_value, weight_decay=weight_decay
        )
        self.momentum = checks.number("Momentum.momentum", momentum, below=1)
        self.nesterov = checks.boolean("Momentum.nesterov", nesterov)
        if self.nesterov and not self.momentum:
            raise ConfigError("Momentum.nesterov needs a Momentum.momentum above 0. Set one.")

    def slots(self) -> dict[str, float]:
        return {"Momentum": 0.0}

    def update(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor
    ) -> Updated:
        velocity = self.momentum * slots["Momentum"] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return weights - rate * direction, {"Momentum": velocity}

    def _fused_update(
        self, handles: Sequence[Tensor], gradient: Tensor, rate: Tensor, step: Tensor
    ) -> tf.Operation:
        return tf.raw_ops.ResourceApplyMomentum(
            var=handles[0],
            accum=handles[1],
            lr=rate,
            grad=gradient,
            momentum=self.momentum,
            use_nesterov=self.nesterov,
            use_locking=True,
        )


class Adagrad(Optimizer):
    """Divides each gradient by the root of its running sum of squares.

    With `row_wise`, each row of an embedding has one sum, of the means of its squares.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.05,
        *,
        initial_accumulator: float = 0.1,
        row_wise: bool = False,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            learning_rate, clip_norm=clip_norm, clip_value=clip_value, weight_decay=weight_decay
        )
        self.initial_accumulator = checks.positive(
            "Adagrad.initial_accumulator", initial_accumulator
        )
        self.row_wise = checks.boolean("Adagrad.row_wise", row_wise)

    def slots(self) -> dict[str, float]:
        return {"Adagrad": self.initial_accumulator}

    def slots_for(self, *, is_embedding: bool) -> list[Slot]:
        if self.row_wise and is_embedding:
            return [Slot("RowAdagrad", self.initial_accumulator, per_row=True)]
        return super().slots_for(is_embedding=is_embedding)

    def update(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor
    ) -> Updated:
        if "RowAdagrad" not in slots:
            squares = slots["Adagrad"] + tf.square(gradient)
            return weights - rate * gradient * tf.math.rsqrt(squares), {"Adagrad": squares}
        within_row = list(range(1, gradient.shape.rank))
        squares = slots["RowAdagrad"] + tf.reduce_mean(tf.square(gradient), within_row)
        scale = tf.reshape(tf.math.rsqrt(squares), [-1] + [1] * len(within_row))
        return weights - rate * gradient * scale, {"RowAdagrad": squares}

    def _fused_update(
        self, handles: Sequence[Tensor], gradient: Tensor, rate: Tensor, step: Tensor
    ) -> tf.Operation:
        return tf.raw_ops.ResourceApplyAdagrad(
            var=handles[0], accum=handles[1], lr=rate, grad=gradient, use_locking=True
        )


class RMSProp(Optimizer):
    """Divides each gradient by the root of its decaying mean square, as Keras does."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        *,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            learning_rate, clip_norm=clip_norm, clip_value=clip_value, weight_decay=weight_decay
        )
        self.rho = checks.number("RMSProp.rho", rho, below=1)
        self.momentum = checks.number("RMSProp.momentum", momentum, below=1)
        self.epsilon = checks.positive("RMSProp.epsilon", epsilon)

    def slots(self) -> dict[str, float]:
        return {"RMSProp": 0.0, "RMSProp_1": 0.0} if self.momentum else {"RMSProp": 0.0}

    def update(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor
    ) -> Updated:
        square = self.rho * slots["RMSProp"] + (1 - self.rho) * tf.square(gradient)
        change = rate * gradient * tf.math.rsqrt(square + self.epsilon)
        if not self.momentum:
            return weights - change, {"RMSProp": square}
        change += self.momentum * slots["RMSProp_1"]
        return weights - change, {"RMSProp": square, "RMSProp_1": change}


class Adam(Optimizer):
    """Adam, with the bias correction folded into the rate, as in TensorFlow and Keras.

    Unless it is `lazy`, it also moves the rows of a table that a batch does not use, as those do.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        lazy: bool = True,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            learning_rate, clip_norm=clip_norm, clip_value=clip_value, weight_decay=weight_decay
        )
        self.beta1 = checks.number("Adam.beta1", beta1, below=1)
        self.beta2 = checks.number("Adam.beta2", beta2, below=1)
        self.epsilon = checks.positive("Adam.epsilon", epsilon)
        self.lazy = checks.boolean("Adam.lazy", lazy)

    def slots(self) -> dict[str, float]:
        return {"Adam": 0.0, "Adam_1": 0.0}

    def update(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor
    ) -> Updated:
        power1, power2 = self._powers(step, weights.dtype)
        m = self.beta1 * slots["Adam"] + (1 - self.beta1) * gradient
        v = self.beta2 * slots["Adam_1"] + (1 - self.beta2) * tf.square(gradient)
        change = rate * tf.sqrt(1 - power2) / (1 - power1) * m / (tf.sqrt(v) + self.epsilon)
        return weights - change, {"Adam": m, "Adam_1": v}

    def _fused_update(
        self, handles: Sequence[Tensor], gradient: Tensor, rate: Tensor, step: Tensor
    ) -> tf.Operation:
        power1, power2 = self._powers(step, gradient.dtype)
        return tf.raw_ops.ResourceApplyAdam(
            var=handles[0],
            m=handles[1],
            v=handles[2],
            beta1_power=power1,
            beta2_power=power2,
            lr=rate,
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.epsilon,
            grad=gradient,
            use_locking=True,
        )

    def _powers(self, step: Tensor, dtype: tf.DType) -> tuple[Tensor, Tensor]:
        count = tf.cast(step + 1, dtype)
        return self.beta1**count, self.beta2**count


class Ftrl(Optimizer):
    """FTRL-Proximal, for sparse linear models. It has `l1` and `l2` in place of weight decay."""

    def __init__(
        self,
        learning_rate: Rate = 0.05,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        initial_accumulator: float = 0.1,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(learning_rate, clip_norm=clip_norm, clip_value=clip_value)
        self.l1 = checks.number("Ftrl.l1", l1)
        self.l2 = checks.number("Ftrl.l2", l2)
        self.initial_accumulator = checks.positive("Ftrl.initial_accumulator", initial_accumulator)

    def slots(self) -> dict[str, float]:
        return {"Ftrl": self.initial_accumulator, "Ftrl_1": 0.0}

    def update(
        self, weights: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, step: Tensor
    ) -> Updated:
        # FTRL computes each weight from its slots and the rate, so a falling rate would shrink it.
        # Where the slots no longer give the weight, the weight says what they should be.
        before, linear = slots["Ftrl"], slots["Ftrl_1"]
        is_stale = tf.not_equal(self._weights(before, linear, rate), weights)
        is_stale &= tf.not_equal(weights, 0) & ~self._is_new(slots)
        linear = tf.where(is_stale, self._linear(before, weights, rate), linear)
        squares = before + tf.square(gradient)
        growth = (tf.sqrt(squares) - tf.sqrt(before)) / tf.maximum(rate, _LEAST_RATE)
        linear = linear + gradient - growth * weights
        return self._weights(squares, linear, rate), {"Ftrl": squares, "Ftrl_1": linear}

    def _adopt(self, weights: Tensor, slots: dict[str, Tensor], rate: Tensor) -> dict[str, Tensor]:
        adopted = self._linear(slots["Ftrl"], weights, rate)
        return {**slots, "Ftrl_1": tf.where(self._is_new(slots), adopted, slots["Ftrl_1"])}

    def _is_new(self, slots: Slots) -> Tensor:
        return tf.equal(slots["Ftrl_1"], 0) & tf.equal(slots["Ftrl"], self.initial_accumulator)

    def _weights(self, squares: Tensor, linear: Tensor, rate: Tensor) -> Tensor:
        return (tf.clip_by_value(linear, -self.l1, self.l1) - linear) / self._scale(squares, rate)

    def _linear(self, squares: Tensor, weights: Tensor, rate: Tensor) -> Tensor:
        """The inverse of `_weights`, for weights that are not 0."""
        return -weights * self._scale(squares, rate) - self.l1 * tf.sign(weights)

    def _scale(self, squares: Tensor, rate: Tensor) -> Tensor:
        return tf.sqrt(squares) / tf.maximum(rate, _LEAST_RATE) + 2 * self.l2
