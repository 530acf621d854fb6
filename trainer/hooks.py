"""Users' code that runs between steps."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainer import checks
from trainer.errors import ConfigError, suggestion

_LOWER_IS_BETTER = ("loss", "error", "mae", "mse", "rmse", "perplexity")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Where training stands. `examples` counts the whole cluster's rows.

    After a step, `loss` is that of this task's latest batch. After an evaluation, `metrics` holds
    its scores, and `history` those of every evaluation of the run so far, oldest first.
    """

    step: int
    examples: int
    loss: float
    is_master: bool
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    history: Sequence[Mapping[str, float]] = ()
    _stop: Callable[[], None] = dataclasses.field(repr=False)

    def request_stop(self) -> None:
        """Finishes the job, on every task."""
        self._stop()


class Hook:
    """Define either method, or both.

    `after_step` runs on every training task, each time `every_steps` more steps have passed.
    Raising that lets the trainer run several steps in one call. `after_evaluation` runs on the
    master.
    """

    every_steps = 1

    def after_step(self, report: Report) -> None:
        pass

    def after_evaluation(self, report: Report) -> None:
        pass


def defines(hook: Any, method: str) -> bool:
    """Whether a hook, of any class, does anything in `method`."""
    bound = getattr(hook, method, None)
    return callable(bound) and getattr(bound, "__func__", None) is not getattr(Hook, method)


def checked(hooks: Any) -> list[Any]:
    hooks = checks.listed("Trainer.hooks", hooks)
    for hook in hooks:
        method = "after_step" if hasattr(hook, "after_step") else "after_evaluation"
        checks.instance("A hook in Trainer.hooks", hook, [method], "EarlyStopping")
        checks.whole(f"{type(hook).__name__}.every_steps", getattr(hook, "every_steps", 1))
    return hooks


class Criterion:
    """A metric and its better direction. "max:NAME" or "min:NAME" states the direction."""

    def __init__(self, setting: str, text: Any) -> None:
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
        """Higher is better, and NaN is worse than anything."""
        value = metrics.get(self.name, math.nan)
        return -math.inf if math.isnan(value) else self._sign * value


class EarlyStopping(Hook):
    """Stops once `patience` evaluations in a row have not beaten the best by `min_delta`."""

    def __init__(self, metric: str = "loss", patience: int = 3, min_delta: float = 0.0) -> None:
        self._criterion = Criterion("EarlyStopping.metric", metric)
        self.patience = checks.whole("EarlyStopping.patience", patience)
        self.min_delta = checks.number("EarlyStopping.min_delta", min_delta)

    def after_evaluation(self, report: Report) -> None:
        # Counting from the run's history, not from a field, is what survives a restart.
        best, waited = -math.inf, 0
        for metrics in report.history:
            score = self._criterion.score(metrics)
            best, waited = (score, 0) if score > best + self.min_delta else (best, waited + 1)
        if waited >= self.patience:
            report.request_stop()
