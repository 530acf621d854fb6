"""Tells TensorBoard and `status` how many rows each keyed table has, has gained and has lost."""

import time
from collections.abc import Mapping

from trainer.base.graphs import Session
from trainer.loop.steps import Every, Observer, Tick
from trainer.run.events import Events
from trainer.run.progress import Progress
from trainer.variables.group import Census

# Counting reads every key, so large tables are counted less often than summaries are written.
_TIME_SHARE = 0.01


class TableCensus(Observer):
    def __init__(
        self,
        counts: Mapping[str, Census],
        session: Session,
        every: Every,
        events: Events,
        progress: Progress,
    ) -> None:
        self._counts = counts
        self._session = session
        self._every = every
        self._events = events
        self._progress = progress
        self._not_before = 0.0
        self._step: int | None = None

    def after(self, tick: Tick) -> None:
        if self._every.is_due(tick.step) and time.monotonic() >= self._not_before:
            self._every.restart(tick.step)
            self.take(tick.step)

    def take(self, step: int) -> None:
        if not self._counts or step == self._step:
            return
        started = time.monotonic()
        tables = self._progress.tables = {
            name: {"rows": int(rows), "added": int(added), "forgotten": int(added - rows)}
            for name, (rows, added) in self._session.run(self._counts).items()
        }
        # The first call also prepares its graph.
        if self._step is not None:
            self._not_before = started + (time.monotonic() - started) / _TIME_SHARE
        self._step = step
        self._events.scalars(
            step, {f"tables/{n}/{k}": v for n, each in tables.items() for k, v in each.items()}
        )
