"""Says which of two evaluations is the better."""

import math
from collections.abc import Mapping, Sequence

from trainer.base import checks
from trainer.errors import ConfigError, suggestion

_LOWER_IS_BETTER = ("loss", "error", "mae", "mse", "rmse", "perplexity")


class Criterion:
    """A metric and its better direction. "max:NAME" or "min:NAME" states the direction."""

    def __init__(self, setting: str, text: object) -> None:
        if not isinstance(text, str) or not text:
            raise ConfigError(f"{setting} is {text!r}. Give a metric's name, such as 'accuracy'.")
        self._setting = setting
        direction, _, self.name = text.rpartition(":")
        if not direction:
            direction = "min" if self.name.endswith(_LOWER_IS_BETTER) else "max"
        self._sign = 1 if checks.choice(setting, direction, ("max", "min")) == "max" else -1

    def check(self, names: Sequence[str]) -> None:
        if self.name not in names:
            raise ConfigError(
                f"{self._setting} names the metric {self.name!r}, but the model has "
                f"{', '.join(names)}." + suggestion(self.name, names)
            )

    def score(self, metrics: Mapping[str, float]) -> float:
        """The metric, signed so that higher is better. NaN is worse than anything."""
        value = metrics.get(self.name, math.nan)
        return -math.inf if math.isnan(value) else self._sign * value
