"""Decides when a checkpoint or a delta is due. It does nothing itself."""

import dataclasses
import enum
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from trainer.base import checks

_CHECKPOINT_SECS = 60.0
_DELTA_SECS = 10.0
_CHECKPOINT_SECS_WITH_DELTAS = 600.0
_SHORTEST_INTERVAL_SECS = 1.0


class Save(enum.Enum):
    ORDINARY = enum.auto()
    DELTA = enum.auto()  # or an ordinary checkpoint, where no delta is possible


class Periods(NamedTuple):
    """The seconds between saves. Training waits rather than leave more than the `bound` unsaved."""

    checkpoint: float
    delta: float
    bound: float


class Cadence:
    """The settings `checkpoint_secs` and `delta_secs`. What is left "auto" follows the tables.

    A job that `has_updates` saves a delta with each, and an ordinary checkpoint with each export.
    """

    def __init__(
        self,
        checkpoint_secs: float | str | None,
        delta_secs: float | str | None,
        *,
        has_updates: bool = False,
    ) -> None:
        self._checkpoint = _secs("Trainer.checkpoint_secs", checkpoint_secs)
        self._delta = _secs("Trainer.delta_secs", delta_secs)
        self._has_updates = has_updates
        self.tracks_changes = has_updates or self._delta not in (None, math.inf)

    def periods(self, *, has_large_tables: bool) -> Periods:
        wants_deltas = self._has_updates or (has_large_tables and self._checkpoint != math.inf)
        delta = self._delta or (_DELTA_SECS if wants_deltas else math.inf)
        if self._checkpoint:
            return Periods(self._checkpoint, delta, self._checkpoint)
        if delta == math.inf:
            return Periods(_CHECKPOINT_SECS, delta, _CHECKPOINT_SECS)
        checkpoint = math.inf if self._has_updates else max(_CHECKPOINT_SECS_WITH_DELTAS, delta)
        return Periods(checkpoint, delta, max(_CHECKPOINT_SECS, delta))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backlog:
    """How things stand when a generation begins."""

    step: int
    deltas: int = 0  # since the last ordinary checkpoint
    unsaved_secs: float = 0.0  # of training that the ps tasks hold, and no checkpoint does
    lost_secs: float = 0.0  # of training that the last fault cost


class SaveSchedule:
    """One generation's timetable of saves.

    After a fault that cost work, saves begin at a short interval, which then doubles. Otherwise
    faults that came oftener than saves would never let the job get further.
    """

    def __init__(
        self,
        periods: Periods,
        every_steps: int | None,
        backlog: Backlog,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.periods = periods
        self._every_steps = every_steps
        self._clock = clock
        self._interval = math.inf
        if backlog.lost_secs and min(periods) < math.inf:
            self._interval = max(backlog.lost_secs / 2, _SHORTEST_INTERVAL_SECS)
        # When the latest snapshot was taken, the latest that is now saved, and the latest ordinary.
        self._cut = self._saved_cut = clock() - backlog.unsaved_secs
        self._ordinary_cut = self._cut
        if backlog.deltas:
            self._ordinary_cut -= min(backlog.deltas * periods.delta, periods.checkpoint)
        self._count_from(backlog.step)

    @property
    def secs_since_cut(self) -> float:
        return self._clock() - self._cut

    @property
    def secs_since_saved(self) -> float:
        return self._clock() - self._saved_cut

    @property
    def secs_left(self) -> float:
        """How much longer training may go on before more than the bound is unsaved."""
        return max(self.periods.bound - self.secs_since_saved, 0)

    def take_due(self, step: int, *, is_writing: bool) -> Save | None:
        """Returns the save to begin now, if any. Only a step or the bound is worth waiting for."""
        is_at_step = self.next_step is not None and step >= self.next_step
        is_ordinary = is_at_step or self._clock() - self._ordinary_cut >= self.periods.checkpoint
        is_wanted = is_ordinary or self.secs_since_cut >= min(self._interval, self.periods.delta)
        is_urgent = is_at_step or self.secs_since_cut >= self.periods.bound
        if not (is_urgent or (is_wanted and not is_writing)):
            return None
        self._interval *= 2
        return Save.ORDINARY if is_ordinary else Save.DELTA

    def note_cut(self, step: int, save: Save) -> None:
        """Records that a snapshot has been taken."""
        self._cut = self._clock()
        if save is Save.ORDINARY:
            self._ordinary_cut = self._cut
            self._count_from(step)

    def note_saved(self) -> None:
        """Records that the latest snapshot has been published."""
        self._saved_cut = self._cut

    def note_idle(self) -> None:
        """Records that all is saved, so that time without training makes no delta due."""
        self._cut = self._saved_cut = self._clock()

    def _count_from(self, step: int) -> None:
        every = self._every_steps
        self.next_step = (step // every + 1) * every if every else None


def _secs(name: str, value: float | str | None) -> float | None:
    """Checks a period. Never is infinity, and None is left to the trainer."""
    return None if value == "auto" else checks.optional_positive(name, value) or math.inf
