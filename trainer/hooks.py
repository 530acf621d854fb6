"""Users' code that runs between steps."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from trainer.base import checks
from trainer.base.criterion import Criterion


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
    on_stop: Callable[[], None] = dataclasses.field(repr=False)

    def request_stop(self) -> None:
        """Finishes the job, on every task."""
        self.on_stop()


class Hook:
    """The base class of hooks. Define `after_step`, `after_evaluation` or both.

    `after_step` runs on every training task, each time `every_steps` more steps have passed.
    Raising that lets the trainer run several steps in one call. `after_evaluation` runs on the
    master.
    """

    every_steps = 1

    def after_step(self, report: Report) -> None:
        pass

    def after_evaluation(self, report: Report) -> None:
        pass


class EarlyStopping(Hook):
    """Stops once `patience` evaluations in a row have not beaten the best by `min_delta`."""

    def __init__(self, metric: str = "loss", patience: int = 3, min_delta: float = 0.0) -> None:
        self.metric = metric
        self.criterion = Criterion("EarlyStopping.metric", metric)
        self.patience = checks.whole("EarlyStopping.patience", patience)
        self.min_delta = checks.number("EarlyStopping.min_delta", min_delta)

    def after_evaluation(self, report: Report) -> None:
        # Counting from the run's history, not from a field, is what survives a restart.
        best, waited = -math.inf, 0
        for metrics in report.history:
            score = self.criterion.score(metrics)
            if score > best + self.min_delta:
                best, waited = score, 0
            else:
                waited += 1
        if waited >= self.patience:
            report.request_stop()
