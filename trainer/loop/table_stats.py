"""Tells TensorBoard and `status` how many rows each keyed table has, has gained and has lost."""

import time
from collections.abc import Callable

from trainer.loop.steps import Every, Observer, Tick
from trainer.run.events import Events
from trainer.run.progress import Progress

# Counting reads every key, so large tables are counted less often than summaries are written.
_TIME_SHARE = 0.01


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
        self._not_before = 0.0
        self._step: int | None = None

    def after(self, tick: Tick) -> None:
        if self._every.is_due(tick.step) and time.monotonic() >= self._not_before:
            self._every.restart(tick.step)
            self.report(tick.step)

    def report(self, step: int) -> None:
        if step == self._step:
            return
        started = time.monotonic()
        self._step, self._progress.tables = step, self._count()
        self._not_before = started + (time.monotonic() - started) / _TIME_SHARE
        for table, counts in self._progress.tables.items():
            self._events.scalars(step, {f"tables/{table}/{what}": n for what, n in counts.items()})
