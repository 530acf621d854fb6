"""Takes the master's checkpoints: a snapshot at once, and the files while training goes on."""

import contextlib
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator

from trainer.base.graphs import Session
from trainer.checkpoints.deltas import Chain
from trainer.coordination.cancellable import CancellableThread
from trainer.coordination.heartbeat import Heartbeat
from trainer.loop.steps import Every, Observer, Tick
from trainer.loop.writer import CheckpointWriter
from trainer.pipeline.plan import Position
from trainer.run.events import Events
from trainer.updates.base import Updates

_log = logging.getLogger(__name__)
_POLL_SECS = 0.2
# How long other workers go on, once a checkpoint is due, after the master was last heard from.
_GRACE_SECS = 1.0


@dataclasses.dataclass(frozen=True)
class Backlog:
    """How a generation begins: `secs` of training after the end of a `chain`.

    After a fault that cost work, checkpoints begin at a short `interval`, which then doubles.
    Otherwise faults that came oftener than checkpoints would never let the job get further.
    """

    chain: Chain
    secs: float
    interval: float


class Saver(Observer):
    """Keeps unsaved training within a bound, and the writing of one checkpoint.

    A delta that falls due during another write comes after it, and training goes on.
    """

    def __init__(
        self,
        updates: Updates,
        session: Session,
        writer: CheckpointWriter,
        events: Events,
        backlog: Backlog,
        heartbeat: Heartbeat,
    ) -> None:
        settings = updates.job.settings
        self._updates = updates
        self._session = session
        self._files = writer
        self._events = events
        self._heartbeat = heartbeat
        self._every = Every(updates.step, settings.checkpoint_steps, None)
        self._adopt(backlog.chain)
        self._interval = backlog.interval if min(self._periods) < math.inf else math.inf
        # When the latest snapshot was taken, the latest that is now saved, and the latest ordinary.
        self._cut = self._safe = time.monotonic() - backlog.secs
        since = sum(self._periods.delta for _ in backlog.chain.deltas)
        self._ordinary = self._cut - min(since, self._periods.checkpoint)
        self._is_awaited = threading.Event()
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._writer: CancellableThread[None] | None = None
        self._escort: CancellableThread[None] | None = None
        self._has_warned = False

    @contextlib.contextmanager
    def escorting(self, count: Callable[[int], None]) -> Iterator[None]:
        """Saves and `count`s what others train while this task is busy with something else."""
        if time.monotonic() - self._safe >= self._periods.bound:
            self.save(last=False, may_be_delta=True)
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

    def save(self, *, last: bool, may_be_delta: bool = False) -> Position:
        """Starts a checkpoint. After the `last`, this generation takes no more steps."""
        with self._lock:
            self.wait()
            if last:
                self._ended.set()
            is_delta = may_be_delta and self._periods.delta < math.inf
            is_delta = is_delta and self._files.may_extend(self._chain, self._updates.job.layout)
            self._cut = cut = time.monotonic()
            position = self._updates.cut(self._session, last=last)
            if not is_delta:
                self._ordinary = cut
                self._every.restart(position.step)
            self._is_awaited.clear()
            self._writer = CancellableThread(
                "checkpoint", lambda _: self._write(position, cut, is_delta)
            )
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
            self._is_awaited.set()
            while not writer.done.wait(0.1):
                self._files.check()
            writer.result()

    def _adopt(self, chain: Chain) -> None:
        """Keyed tables become large as they grow."""
        job = self._updates.job
        is_large = job.layout.kinship is not None and job.layout.has_large_tables(chain.base)
        self._chain, self._periods = chain, job.settings.cadence.periods(has_large_tables=is_large)

    def _poll(self, step: int) -> None:
        with self._lock:
            now, periods = time.monotonic(), self._periods
            age, is_writing = now - self._cut, self._writer and not self._writer.done.is_set()
            if is_writing and age >= periods.bound and not self._has_warned:
                self._has_warned = True
                _log.warning("A checkpoint takes longer than checkpoint_secs, so training waits.")
            at_step, is_ordinary = (
                self._every.is_due(step),
                now - self._ordinary >= periods.checkpoint,
            )
            is_wanted = is_ordinary or age >= min(self._interval, periods.delta)
            is_due = at_step or age >= periods.bound or (is_wanted and not is_writing)
            if is_due and not self._ended.is_set():
                self._interval *= 2
                self.save(last=False, may_be_delta=not (at_step or is_ordinary))

    def _follow(self, count: Callable[[int], None]) -> None:
        while not self._ended.is_set():
            left = max(self._safe + self._periods.bound - time.monotonic(), 0)
            if (step := self._updates.allow(self._session, left + _GRACE_SECS)) is None:
                return
            count(step)
            self._poll(step)
            self._ended.wait(_POLL_SECS)

    def _write(self, position: Position, cut: float, is_delta: bool) -> None:
        session, snapshot, chain = self._session, self._updates.snapshot, self._chain
        assert snapshot
        if position.step == chain.position.step and (is_delta or not chain.deltas):
            session.run(snapshot.release)
        else:
            samples = {} if is_delta else session.run(snapshot.samples)
            parent = chain if is_delta else None
            self._adopt(self._files.write(session, snapshot, position, parent, self._rest))
            self._events.histograms(position.step, samples)
        self._safe = cut
        self._heartbeat.announce(saved=position.step)

    def _rest(self, worked_secs: float) -> None:
        """A write takes half a core at most, unless it is holding anything up."""
        if time.monotonic() - self._cut < self._periods.bound / 2:
            self._is_awaited.wait(worked_secs)
