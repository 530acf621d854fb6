"""Takes the master's checkpoints: a snapshot at once, and the files while training goes on."""

import contextlib
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator

from trainer.base.graphs import Session
from trainer.checkpoints import bundle
from trainer.checkpoints.catalog import Catalog
from trainer.coordination.cancellable import CancellableThread
from trainer.loop.steps import Every, Observer, Tick
from trainer.pipeline.plan import Position
from trainer.run.events import Events
from trainer.updates.base import Updates
from trainer.variables.transfer import Snapshot

_log = logging.getLogger(__name__)
_POLL_SECS = 0.2
# How long other workers go on, once a checkpoint is due, after the master was last heard from.
_GRACE_SECS = 1.0


class CheckpointWriter:
    """`check` raises once the work is given up. `in_use` gives the steps that are being read."""

    def __init__(
        self,
        catalog: Catalog,
        keep: int,
        check: Callable[[], None],
        in_use: Callable[[], Collection[int]],
    ) -> None:
        self.check = check
        self._catalog = catalog
        self._keep = keep
        self._in_use = in_use

    def write(self, session: Session, snapshot: Snapshot, position: Position) -> None:
        with bundle.draft(self._catalog.folder) as draft:
            snapshot.write(session, draft, position, self._catalog.config)
            self.check()
            self._catalog.publish(draft, position.step, self._keep, self._in_use())


@dataclasses.dataclass(frozen=True)
class Backlog:
    """How a generation begins: `secs` of training after the checkpoint of `step`.

    After a fault that cost work, checkpoints begin at a short `interval`, which then doubles.
    Otherwise faults that came oftener than checkpoints would never let the job get further.
    """

    step: int
    secs: float
    interval: float


class Saver(Observer):
    """Keeps unsaved training within `checkpoint_secs` and the writing of one checkpoint."""

    def __init__(
        self,
        updates: Updates,
        session: Session,
        writer: CheckpointWriter,
        events: Events,
        backlog: Backlog,
    ) -> None:
        settings = updates.job.settings
        self._updates = updates
        self._session = session
        self._files = writer
        self._events = events
        self._every = Every(updates.step, settings.checkpoint_steps, None)
        self._secs = settings.checkpoint_secs or math.inf
        self._interval = backlog.interval if settings.checkpoint_secs else math.inf
        self._saved = backlog.step
        # When the latest snapshot was taken, and when the latest that is now a checkpoint.
        self._cut = self._safe = time.monotonic() - backlog.secs
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._writer: CancellableThread[None] | None = None
        self._escort: CancellableThread[None] | None = None
        self._has_warned = False

    @contextlib.contextmanager
    def escorting(self, count: Callable[[int], None]) -> Iterator[None]:
        """Saves and `count`s what others train while this task is busy with something else."""
        if time.monotonic() - self._safe >= self._secs:
            self.save(last=False)
            self.wait()
        self._escort = CancellableThread("escort", lambda _: self._follow(count))
        try:
            yield
        finally:
            self._ended.set()

    def limit(self, step: int) -> int | None:
        return self._every.next_step

    def after(self, tick: Tick) -> None:
        self.check()
        self._poll(tick.step)

    def check(self) -> None:
        """Raises what has gone wrong in the background."""
        for thread in (self._writer, self._escort):
            if thread and thread.done.is_set():
                thread.result()

    def save(self, *, last: bool) -> Position:
        """Starts a checkpoint. After the `last`, this generation takes no more steps."""
        with self._lock:
            self.wait()
            if last:
                self._ended.set()
            self._cut = cut = time.monotonic()
            position = self._updates.cut(self._session, last=last)
            self._every.restart(position.step)
            self._writer = CancellableThread("checkpoint", lambda _: self._write(position, cut))
        return position

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Training waits, from a save in this block until its end."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._updates.holding(self._session))
            yield
            # Not in the middle of another thread's snapshot.
            with self._lock:
                stack.close()

    def wait(self) -> None:
        if writer := self._writer:
            while not writer.done.wait(0.1):
                self._files.check()
            writer.result()

    def _poll(self, step: int) -> None:
        with self._lock:
            age = time.monotonic() - self._cut
            is_writing = self._writer and not self._writer.done.is_set()
            if is_writing and age >= self._secs and not self._has_warned:
                self._has_warned = True
                _log.warning("A checkpoint takes longer than checkpoint_secs, so training waits.")
            is_early = age >= self._interval and not is_writing
            if not self._ended.is_set() and (
                self._every.is_due(step) or age >= self._secs or is_early
            ):
                self._interval *= 2
                self.save(last=False)

    def _follow(self, count: Callable[[int], None]) -> None:
        while not self._ended.is_set():
            left = max(self._safe + self._secs - time.monotonic(), 0)
            if (step := self._updates.allow(self._session, left + _GRACE_SECS)) is None:
                return
            count(step)
            self._poll(step)
            self._ended.wait(_POLL_SECS)

    def _write(self, position: Position, cut: float) -> None:
        snapshot = self._updates.snapshot
        assert snapshot
        if position.step != self._saved:
            self._files.write(self._session, snapshot, position)
            self._events.histograms(position.step, self._session.run(snapshot.samples))
        self._saved, self._safe = position.step, cut
        self._session.run(snapshot.release)
