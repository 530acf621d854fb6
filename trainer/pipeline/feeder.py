"""The thread that keeps the training queue full."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Session
from trainer.errors import DataError
from trainer.pipeline.batches import BatchInput, Stamp
from trainer.pipeline.order import Order
from trainer.pipeline.plan import Plan
from trainer.sources.bound import BoundSource, Examples

_QUEUE_BYTES = 32 << 20
_QUICK_READ_SECS = 0.1
_POLL_SECS = 0.05
# Long, because a DatasetSource resumes by reading up to its position again.
_LONGEST_READ_SECS = 3600.0
# A feeder that was given up on may still be inside `read` when its successor starts.
_READING = threading.Lock()


class Replica(NamedTuple):
    """A worker's place among those that share each batch."""

    rank: int = 0
    workers: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0


class PartRows(NamedTuple):
    """A part's rows, and the order in which they are trained."""

    source: BoundSource
    order: Order


class _Task(NamedTuple):
    plan: Plan
    rows: PartRows
    take: Callable[[int], Sequence[int]]


class Feeder:
    """Reads many batches at a time and enqueues them in ticket order.

    It acts as a QueueRunner, so MonitoredSession and Supervisor start it, stop it and carry its
    errors. It holds no position: a new one is built with each session, from committed updates.
    `source` is like every one that it will be assigned.
    """

    def __init__(
        self,
        *,
        source: BoundSource,
        towers: Sequence[str],
        batch_size: int,
        replica: Replica,
        most_batches: int,
        synthetic: bool = False,
        overlaps: bool = False,
    ) -> None:
        self._name = source.name
        self._replica = replica
        self._synthetic = synthetic
        self._read_deadline = math.inf
        self._sample: Examples | None = None
        batch_bytes = source.row_bytes * -(-batch_size // replica.workers)
        self.capacity = max(4, min(most_batches, _QUEUE_BYTES // batch_bytes))
        # A run takes at most half, and a read adds at most half, so neither waits for the other.
        self.burst = self.capacity // 2
        self.input = BatchInput(source, self.capacity, towers, overlaps=overlaps)
        self.ready = 0
        self._close = self.input.queue.close(cancel_pending_enqueues=True)
        self._changed = threading.Condition()
        self.error: Exception | None = None
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS, self)

    def assign(self, plan: Plan, rows: PartRows, take: Callable[[int], Sequence[int]]) -> None:
        """Sets the plan to feed. `take(n)` gives up to n of its tickets, or none for now."""
        with self._changed:
            self._task = _Task(plan, rows, take)
            self._changed.notify_all()

    def create_threads(
        self, sess: Session, coord: tf.train.Coordinator, daemon: bool = True, start: bool = True
    ) -> list[threading.Thread]:
        thread = threading.Thread(target=self._run, args=(sess, coord), name="feeder", daemon=True)
        coord.register_thread(thread)
        thread.start()
        return [thread]

    def wait(self) -> int:
        """Returns the number of batches in the queue, after a short wait when there are none."""
        if not self.ready:
            if time.monotonic() > self._read_deadline:
                raise DataError(
                    f"{self._name}.read has not returned for "
                    f"{_LONGEST_READ_SECS:g} s. Check what it waits for, then run again to resume."
                )
            with self._changed:
                self._changed.wait_for(lambda: self.ready > 0, _POLL_SECS)
        return max(self.ready, 0)

    def consumed(self, batches: int) -> None:
        with self._changed:
            self.ready -= batches
            if self.ready <= self.burst:
                self._changed.notify_all()

    def _run(self, session: Session, coord: tf.train.Coordinator) -> None:
        try:
            self._fill(session, coord)
        except Exception as error:
            if not coord.should_stop():
                self.error = error
                coord.request_stop()
                # Wakes a step that is waiting inside TensorFlow.
                with coord.stop_on_exception():
                    session.run(self._close)

    def _fill(self, session: Session, coord: tf.train.Coordinator) -> None:
        count = 1
        while not coord.should_stop():
            with self._changed:
                if not self._changed.wait_for(lambda: self.ready <= self.burst, _POLL_SECS):
                    continue
            task = self._task
            tickets = task.take(count)
            if not tickets:
                with self._changed:
                    if task is self._task:
                        self._changed.wait(_POLL_SECS)
                continue
            stamps, positions = zip(*(self._share(task, ticket) for ticket in tickets), strict=True)
            started = time.monotonic()
            rows = self._read(task, np.concatenate(positions))
            # A slow source gets small reads, so that training starts and stops promptly.
            quick = time.monotonic() - started < _QUICK_READ_SECS
            count = min(count * 4, self.burst) if quick else max(count // 2, 1)
            self.input.put(session, rows, stamps)
            with self._changed:
                self.ready += len(stamps)
                self._changed.notify_all()

    def _read(self, task: _Task, positions: np.ndarray) -> Examples:
        if self._sample:
            return self._sample
        if self._synthetic:
            # One read stands in for all later ones: real values, at no cost in reading.
            positions = np.arange(self.burst * task.plan.batch_size)
        source, order = task.rows
        self._read_deadline = time.monotonic() + _LONGEST_READ_SECS
        with _READING:
            rows = source.read(order.rows_of(positions))
        self._read_deadline = math.inf
        if source.shards:
            stop = task.plan.span(task.plan.tickets[-1])[1]
            source.shards.prepare(order.shards_after(positions, stop))
        self._sample = rows if self._synthetic else None
        return rows

    def _share(self, task: _Task, ticket: int) -> tuple[Stamp, np.ndarray]:
        plan = task.plan
        start, stop = plan.span(ticket)
        before, own = task.rows.order.share((start, stop), *self._replica)
        # A worker with no share borrows the batch's first row, and gives it no weight.
        position = plan.origin.earlier + start + (before if len(own) else 0)
        epoch = start // plan.rows
        stamp = Stamp(ticket, plan.step_of(ticket), position, len(own), stop - start, epoch)
        return stamp, own if len(own) else np.array([start])
