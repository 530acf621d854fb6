"""Says which of two evaluations is the better."""

import math
import re
from collections.abc import Mapping, Sequence

from trainer.base import checks
from trainer.errors import ConfigError, suggestion

# How a slice's metric ends: in /COLUMN=VALUE.
SLICE = re.compile(r"/([^/=]+)=.*", re.DOTALL)
_LOWER_IS_BETTER = ("loss", "error", "mae", "mse", "rmse", "perplexity", "entropy")


class Criterion:
    """A metric and its better direction. "max:NAME" or "min:NAME" states the direction.

    Otherwise the name tells, and a calibration is the better the nearer it is to 1.
    """

    def __init__(self, setting: str, text: object) -> None:
        if not isinstance(text, str) or not text:
            raise ConfigError(f"{setting} is {text!r}. Give a metric's name, such as 'accuracy'.")
        self._setting = setting
        direction, _, _ = SLICE.sub("", text).rpartition(":")
        self.name = text.removeprefix(f"{direction}:")
        self._metric = SLICE.sub("", self.name)
        self._aims_at_one = not direction and self._metric.endswith("calibration")
        if not direction:
            direction = "min" if self._metric.endswith(_LOWER_IS_BETTER) else "max"
        self._sign = 1 if checks.choice(setting, direction, ("max", "min")) == "max" else -1

    def check(self, names: Sequence[str], slices: Sequence[str]) -> None:
        """Refuses a metric that is none of these, or is of a column that is not sliced."""
        if self.name in names:
            return
        if self._metric not in names:
            raise ConfigError(
                f"{self._setting} names the metric {self._metric!r}, but the model has "
                f"{', '.join(names)}." + suggestion(self._metric, names)
            )
        (column,) = SLICE.findall(self.name)
        if column not in slices:
            raise ConfigError(
                f"{self._setting} names a slice of {column!r}. Add that column to Trainer.slices."
            )

    def score(self, metrics: Mapping[str, float]) -> float:
        """The metric, signed so that higher is better. NaN is worse than anything."""
        value = metrics.get(self.name, math.nan)
        if math.isnan(value):
            return -math.inf
        return -abs(value - 1) if self._aims_at_one else self._sign * value
