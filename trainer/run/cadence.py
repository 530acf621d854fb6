"""How often a job saves, from `checkpoint_secs` and `delta_secs`."""

import math
from typing import NamedTuple

from trainer.base import checks

_CHECKPOINT_SECS, _DELTA_SECS, _CHECKPOINT_SECS_WITH_DELTAS = 60.0, 10.0, 600.0


class Periods(NamedTuple):
    """In seconds. Training waits rather than leave more than the `bound` unsaved."""

    checkpoint: float
    delta: float
    bound: float


class Cadence:
    def __init__(self, checkpoint_secs: float | str | None, delta_secs: float | str | None) -> None:
        self._checkpoint = _secs("Trainer.checkpoint_secs", checkpoint_secs)
        self._delta = _secs("Trainer.delta_secs", delta_secs)
        self.asks_for_deltas = self._delta not in (None, math.inf)

    def periods(self, *, has_large_tables: bool) -> Periods:
        wants_deltas = has_large_tables and self._checkpoint != math.inf
        delta = self._delta or (_DELTA_SECS if wants_deltas else math.inf)
        if self._checkpoint:
            return Periods(self._checkpoint, delta, self._checkpoint)
        if delta == math.inf:
            return Periods(_CHECKPOINT_SECS, delta, _CHECKPOINT_SECS)
        return Periods(
            max(_CHECKPOINT_SECS_WITH_DELTAS, delta), delta, max(_CHECKPOINT_SECS, delta)
        )


def _secs(name: str, value: float | str | None) -> float | None:
    """None if it is left to the trainer."""
    return None if value == "auto" else checks.optional_positive(name, value) or math.inf
