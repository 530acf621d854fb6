"""Ends a job that has no target, once its score has stopped improving."""

import math
from collections.abc import Mapping

from trainer.base.criterion import Criterion

MOST_EPOCHS = 1000
# With no evaluation data to go by.
FIXED_EPOCHS = 10
# In a smaller table, several epochs count as one.
_LEAST_STEPS = 10
# Of the first score. A loss that falls towards 0 would otherwise improve for ever.
_LEAST_GAIN = 0.001


class Plateau:
    """Judges whether scores have stopped improving. `patience` counts epochs."""

    def __init__(self, patience: int, criterion: Criterion) -> None:
        self.patience = patience
        self.criterion = criterion

    @staticmethod
    def period(epoch_steps: int) -> int:
        return epoch_steps * -(-_LEAST_STEPS // epoch_steps)

    def is_reached(self, history: Mapping[int, Mapping[str, float]], epoch_steps: int) -> bool:
        """Whether the job should end, given the metrics of each step that was evaluated."""
        scores = {step: self.criterion.score(history[step]) for step in sorted(history)}
        gain = _LEAST_GAIN * next((abs(s) for s in scores.values() if math.isfinite(s)), 0)
        best, since = -math.inf, min(scores)
        for step, score in scores.items():
            if score > best + gain:
                best, since = score, step
        # In `async`, an evaluation comes a few steps after its epoch's end.
        return round((max(scores) - since) / self.period(epoch_steps)) >= self.patience
