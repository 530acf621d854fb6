"""Optimizers. Each applies one fused kernel to many variables packed together."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from trainer.base import checks

Rate: TypeAlias = float | Callable[[tf.Tensor], tf.Tensor]
Rows: TypeAlias = tf.Tensor | None


class Optimizer:
    """`clip_value` bounds each entry of the whole batch's gradient, then `clip_norm` its global
    norm. `weight_decay` shrinks weights by `learning_rate * weight_decay` before each update.

    In an embedding table only the rows in the batch change, optimizer state and decay included.
    """

    def __init__(
        self,
        learning_rate: Rate,
        clip_norm: float | None,
        clip_value: float | None,
        weight_decay: float,
    ) -> None:
        name = type(self).__name__
        if isinstance(learning_rate, type) or not callable(learning_rate):
            learning_rate = checks.number(f"{name}.learning_rate", learning_rate)
        self.learning_rate = learning_rate
        self.clip_norm = checks.optional_positive(f"{name}.clip_norm", clip_norm)
        self.clip_value = checks.optional_positive(f"{name}.clip_value", clip_value)
        self.weight_decay = checks.number(f"{name}.weight_decay", weight_decay)

    def rate_at(self, step: tf.Tensor) -> tf.Tensor:
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        return tf.cast(rate, tf.float32)

    def slots(self) -> dict[str, float]:
        """Each state tensor's checkpoint suffix, as TensorFlow 1 named it, and first value."""
        return {}

    def apply(
        self, state: Sequence[tf.Variable], gradient: tf.Tensor, rows: Rows, step: tf.Tensor
    ) -> tf.Operation:
        """Updates `state`, the weights and then their slots: whole, or only the unique `rows`."""
        weights = state[0]
        rate = tf.cast(self.rate_at(step), weights.dtype)
        decay = []
        if self.weight_decay:
            kept = 1 - rate * self.weight_decay
            decay.append(
                weights.assign_sub(weights * (1 - kept), read_value=False)
                if rows is None
                else tf.raw_ops.ResourceScatterMul(
                    resource=weights.handle, indices=rows, updates=kept
                )
            )
        with tf.control_dependencies(decay):
            return self._update(state, gradient, rows, rate, step)

    def _update(
        self,
        state: Sequence[tf.Variable],
        gradient: tf.Tensor,
        rows: Rows,
        rate: tf.Tensor,
        step: tf.Tensor,
    ) -> tf.Operation:
        raise NotImplementedError


def _kernel(name: str, rows: Rows, **inputs: object) -> tf.Operation:
    if rows is None:
        return getattr(tf.raw_ops, f"ResourceApply{name}")(use_locking=True, **inputs)
    return getattr(tf.raw_ops, f"ResourceSparseApply{name}")(
        indices=rows, use_locking=True, **inputs
    )


def _write_rows(state: Sequence[tf.Variable], rows: Rows, *values: tf.Tensor) -> tf.Operation:
    """Gathering, computing and writing back beats the sparse kernels, which go row by row."""
    # Every value is ready before any is written, so each was computed from the old rows.
    with tf.control_dependencies(values):
        return tf.group(
            [
                tf.raw_ops.ResourceScatterUpdate(
                    resource=variable.handle, indices=rows, updates=value
                )
                for variable, value in zip(state, values, strict=True)
            ]
        )


class SGD(Optimizer):
    """Plain gradient descent."""

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, clip_norm, clip_value, weight_decay)

    def _update(
        self,
        state: Sequence[tf.Variable],
        gradient: tf.Tensor,
        rows: Rows,
        rate: tf.Tensor,
        step: tf.Tensor,
    ) -> tf.Operation:
        weights = state[0].handle
        if rows is None:
            return _kernel("GradientDescent", None, var=weights, alpha=rate, delta=gradient)
        return _write_rows(state, rows, state[0].sparse_read(rows) - rate * gradient)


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
        super().__init__(learning_rate, clip_norm, clip_value, weight_decay)
        self.momentum = checks.number("Momentum.momentum", momentum, below=1)
        self.nesterov = checks.boolean("Momentum.nesterov", nesterov)

    def slots(self) -> dict[str, float]:
        return {"Momentum": 0.0}

    def _update(
        self,
        state: Sequence[tf.Variable],
        gradient: tf.Tensor,
        rows: Rows,
        rate: tf.Tensor,
        step: tf.Tensor,
    ) -> tf.Operation:
        return _kernel(
            "Momentum",
            rows,
            var=state[0].handle,
            accum=state[1].handle,
            lr=rate,
            grad=gradient,
            momentum=self.momentum,
            use_nesterov=self.nesterov,
        )


class Adagrad(Optimizer):
    """Divides each gradient by the root of its running sum of squares."""

    def __init__(
        self,
        learning_rate: Rate = 0.05,
        *,
        initial_accumulator: float = 0.1,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, clip_norm, clip_value, weight_decay)
        self.initial_accumulator = checks.positive(
            "Adagrad.initial_accumulator", initial_accumulator
        )

    def slots(self) -> dict[str, float]:
        return {"Adagrad": self.initial_accumulator}

    def _update(
        self,
        state: Sequence[tf.Variable],
        gradient: tf.Tensor,
        rows: Rows,
        rate: tf.Tensor,
        step: tf.Tensor,
    ) -> tf.Operation:
        if rows is None:
            weights, squares = (variable.handle for variable in state)
            return _kernel("Adagrad", None, var=weights, accum=squares, lr=rate, grad=gradient)
        squares = state[1].sparse_read(rows) + tf.square(gradient)
        weights = state[0].sparse_read(rows) - rate * gradient * tf.math.rsqrt(squares)
        return _write_rows(state, rows, weights, squares)


class Adam(Optimizer):
    """Adam, with the bias correction folded into the rate, as in TensorFlow and Keras."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, clip_norm, clip_value, weight_decay)
        self.beta1 = checks.number("Adam.beta1", beta1, below=1)
        self.beta2 = checks.number("Adam.beta2", beta2, below=1)
        self.epsilon = checks.positive("Adam.epsilon", epsilon)

    def slots(self) -> dict[str, float]:
        return {"Adam": 0.0, "Adam_1": 0.0}

    def _update(
        self,
        state: Sequence[tf.Variable],
        gradient: tf.Tensor,
        rows: Rows,
        rate: tf.Tensor,
        step: tf.Tensor,
    ) -> tf.Operation:
        weights, mean, square = state
        count = tf.cast(step + 1, weights.dtype)
        power1, power2 = self.beta1**count, self.beta2**count
        if rows is None:
            return _kernel(
                "Adam",
                None,
                var=weights.handle,
                m=mean.handle,
                v=square.handle,
                beta1_power=power1,
                beta2_power=power2,
                lr=rate,
                beta1=self.beta1,
                beta2=self.beta2,
                epsilon=self.epsilon,
                grad=gradient,
            )
        # TensorFlow's sparse Adam decays every row, so its step time grows with the table.
        m = self.beta1 * mean.sparse_read(rows) + (1 - self.beta1) * gradient
        v = self.beta2 * square.sparse_read(rows) + (1 - self.beta2) * tf.square(gradient)
        change = rate * tf.sqrt(1 - power2) / (1 - power1) * m / (tf.sqrt(v) + self.epsilon)
        return _write_rows(state, rows, weights.sparse_read(rows) - change, m, v)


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
        super().__init__(learning_rate, clip_norm, clip_value, 0.0)
        self.l1 = checks.number("Ftrl.l1", l1)
        self.l2 = checks.number("Ftrl.l2", l2)
        self.initial_accumulator = checks.positive("Ftrl.initial_accumulator", initial_accumulator)

    def slots(self) -> dict[str, float]:
        return {"Ftrl": self.initial_accumulator, "Ftrl_1": 0.0}

    def _update(
        self,
        state: Sequence[tf.Variable],
        gradient: tf.Tensor,
        rows: Rows,
        rate: tf.Tensor,
        step: tf.Tensor,
    ) -> tf.Operation:
        return _kernel(
            "Ftrl",
            rows,
            var=state[0].handle,
            accum=state[1].handle,
            linear=state[2].handle,
            grad=gradient,
            # The kernel refuses a rate of 0, which is where a schedule may end.
            lr=tf.maximum(rate, 1e-12),
            l1=self.l1,
            l2=self.l2,
            lr_power=-0.5,
        )
