"""Learning-rate schedules: callables from the step, an int64 tensor, to a float32 rate."""

import itertools
import math
from collections.abc import Sequence

import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError


class ExponentialDecay:
    """Multiplies the rate by `decay_rate` every `decay_steps`, smoothly unless `staircase`."""

    def __init__(
        self, initial_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
    ) -> None:
        self.initial_rate = checks.number("ExponentialDecay.initial_rate", initial_rate)
        self.decay_steps = checks.whole("ExponentialDecay.decay_steps", decay_steps)
        self.decay_rate = checks.positive("ExponentialDecay.decay_rate", decay_rate)
        self.staircase = checks.boolean("ExponentialDecay.staircase", staircase)

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_rate * self.decay_rate ** tf.cast(periods, tf.float32)


class CosineDecay:
    """Rises linearly for `warmup_steps`, then falls to `final_rate` at step `decay_steps`."""

    def __init__(
        self, initial_rate: float, decay_steps: int, final_rate: float = 0.0, warmup_steps: int = 0
    ) -> None:
        self.initial_rate = checks.number("CosineDecay.initial_rate", initial_rate)
        self.final_rate = checks.number("CosineDecay.final_rate", final_rate)
        self.warmup_steps = checks.whole("CosineDecay.warmup_steps", warmup_steps, 0)
        self.decay_steps = checks.whole(
            "CosineDecay.decay_steps", decay_steps, self.warmup_steps + 1
        )

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        done = (step - self.warmup_steps) / (self.decay_steps - self.warmup_steps)
        height = (1 + tf.cos(math.pi * tf.clip_by_value(done, 0.0, 1.0))) / 2
        rate = self.final_rate + (self.initial_rate - self.final_rate) * height
        return rate * tf.minimum((step + 1) / max(self.warmup_steps, 1), 1.0)


class PiecewiseConstant:
    """`rates[0]` before step `boundaries[0]`, `rates[1]` from there to the next, and so on."""

    def __init__(self, boundaries: Sequence[int], rates: Sequence[float]) -> None:
        self.boundaries = [
            checks.whole("PiecewiseConstant.boundaries", step)
            for step in checks.listed("PiecewiseConstant.boundaries", boundaries)
        ]
        self.rates = [
            checks.number("PiecewiseConstant.rates", rate)
            for rate in checks.listed("PiecewiseConstant.rates", rates)
        ]
        rising = all(a < b for a, b in itertools.pairwise(self.boundaries))
        if not rising or len(self.rates) != len(self.boundaries) + 1:
            raise ConfigError(
                f"PiecewiseConstant has boundaries {self.boundaries} and rates {self.rates}. Give "
                "rising boundaries, and one more rate than boundaries."
            )

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        passed = tf.reduce_sum(tf.cast(tf.constant(self.boundaries, tf.int64) <= step, tf.int32))
        return tf.gather(tf.constant(self.rates, tf.float32), passed)
