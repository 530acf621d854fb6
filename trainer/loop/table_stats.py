"""Tells TensorBoard and `status` how many rows each keyed table has, has gained and has lost."""

import time
from collections.abc import Callable

from trainer.loop.steps import Every, Observer, Tick
from trainer.run.events import Events
from trainer.run.progress import Progress

# Counting reads every key, so large tables are counted less often than summaries are written.
_TIME_SHARE = 0.01
# A count that takes no longer than this holds up no update.
_QUICK_SECS = 0.05


class TableStatsReporter(Observer):
    def __init__(
        self,
        count: Callable[[], dict[str, dict[str, int]]],
        every: Every,
        events: Events,
        progress: Progress,
    ) -> None:
        self._count = count
        self._every = every
        self._events = events
        self._progress = progress
        self._not_before = self._secs = 0.0
        self._step: int | None = None

    def after(self, tick: Tick) -> None:
        if self._every.is_due(tick.step) and time.monotonic() >= self._not_before:
            self._every.restart(tick.step)
            self.report(tick.step)

    def report(self, step: int, *, is_hurried: bool = False) -> None:
        """Counts the rows. A job that `is_hurried` leaves out a slow count until it is due."""
        started = time.monotonic()
        is_too_soon = is_hurried and self._secs > _QUICK_SECS and started < self._not_before
        if step == self._step or is_too_soon:
            return
        self._step, self._progress.tables = step, self._count()
        self._secs = time.monotonic() - started
        self._not_before = started + self._secs / _TIME_SHARE
        for table, counts in self._progress.tables.items():
            self._events.scalars(step, {f"tables/{table}/{what}": n for what, n in counts.items()})
