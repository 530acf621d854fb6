"""Gates: conditions that a new part, or a new export, must meet."""

import math
from collections.abc import Mapping

from trainer.base import checks
from trainer.base.criterion import Criterion
from trainer.errors import ConfigError


class Gate:
    """Bounds on one metric. Give it as Trainer.part_gate or Trainer.export_gate.

    `max_worsening` is in the metric's own units, and counts from a score that the trainer chooses:
    that of the recent parts, or that of the last export.
    """

    def __init__(
        self,
        metric: str = "loss",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        max_worsening: float | None = None,
    ) -> None:
        self.criterion = Criterion("Gate.metric", metric)
        self.at_least = _bound("Gate.at_least", at_least, -math.inf)
        self.at_most = _bound("Gate.at_most", at_most, math.inf)
        self.max_worsening = max_worsening
        if max_worsening is not None:
            self.max_worsening = checks.number("Gate.max_worsening", max_worsening)
        if at_least is None and at_most is None and max_worsening is None:
            raise ConfigError(
                "A Gate would let everything pass. Set its at_least, at_most or max_worsening."
            )
        if self.at_least > self.at_most:
            raise ConfigError(
                f"Gate.at_least is {at_least} and Gate.at_most is {at_most}, so nothing could "
                "pass. If they are for two gates, give each a scope, as in part/Gate.at_least."
            )

    def can_judge(self, metrics: Mapping[str, float]) -> bool:
        """Whether its metric is among these, and is defined."""
        return not math.isnan(metrics.get(self.criterion.name, math.nan))

    def objection(self, metrics: Mapping[str, float], usual: float | None, whose: str) -> str:
        """Says how some metrics that it `can_judge` fail. It is empty if they pass.

        `usual` is the criterion's score to compare with, if there is one. `whose` describes it.
        """
        value = metrics[self.criterion.name]
        found = f"its {self.criterion.name} is {value:.4f}"
        if value < self.at_least:
            return f"{found}, and Gate.at_least is {self.at_least:g}"
        if value > self.at_most:
            return f"{found}, and Gate.at_most is {self.at_most:g}"
        if usual is None or self.max_worsening is None:
            return ""
        worsening = usual - self.criterion.score(metrics)
        if worsening <= self.max_worsening:
            return ""
        return (
            f"{found}, which is {worsening:.4f} worse than {whose}, and Gate.max_worsening is "
            f"{self.max_worsening:g}"
        )


def _bound(name: str, value: float | None, default: float) -> float:
    return default if value is None else checks.finite(name, value)
