"""Takes the master's checkpoints: a snapshot at once, and the files while training goes on."""

import logging
from collections.abc import Callable, Collection

from trainer.base.graphs import Session
from trainer.checkpoints import bundle
from trainer.checkpoints.catalog import Catalog
from trainer.coordination.cancellable import CancellableThread
from trainer.loop.steps import Every, Observer, Tick
from trainer.pipeline.plan import Position
from trainer.run.events import Events
from trainer.updates.base import Updates

_log = logging.getLogger(__name__)


class Saver(Observer):
    """`check` raises once the generation is given up. `in_use` gives the steps of checkpoints
    that another task is reading.
    """

    def __init__(
        self,
        updates: Updates,
        session: Session,
        catalog: Catalog,
        events: Events,
        check: Callable[[], None],
        in_use: Callable[[], Collection[int]],
    ) -> None:
        settings = updates.job.settings
        self._updates = updates
        self._session = session
        self._catalog = catalog
        self._events = events
        self._check = check
        self._in_use = in_use
        self._every = Every(updates.step, settings.checkpoint_steps, settings.checkpoint_secs)
        self._saved = catalog.steps()[-1]
        self._writer: CancellableThread[None] | None = None

    def limit(self, step: int) -> int | None:
        return self._every.next_step

    def after(self, tick: Tick) -> None:
        if self._writer and self._writer.done.is_set():
            self.wait()
        by_steps = self._every.next_step is not None and tick.step >= self._every.next_step
        # A checkpoint that is due by the clock gives way to one that is still being written.
        if by_steps or (self._every.is_due(tick.step) and not self._writer):
            self.save(last=False)

    def save(self, *, last: bool) -> Position:
        """Starts a checkpoint. After the `last`, this generation takes no more steps."""
        self.wait()
        position = self._updates.cut(self._session, last=last)
        self._every.restart(position.step)
        self._writer = CancellableThread("checkpoint", lambda _: self._write(position))
        return position

    def wait(self) -> None:
        writer, self._writer = self._writer, None
        while writer and not writer.done.wait(0.1):
            self._check()
        if writer:
            writer.result()

    def _write(self, position: Position) -> None:
        snapshot = self._updates.snapshot
        assert snapshot
        if position.step != self._saved:
            with bundle.draft(self._catalog.folder) as draft:
                snapshot.write(self._session, draft, position)
                self._check()
                keep = self._updates.job.settings.keep_checkpoints
                self._catalog.publish(draft, position.step, keep, self._in_use())
            self._saved = position.step
            self._events.histograms(position.step, self._session.run(snapshot.samples))
        self._session.run(snapshot.release)
