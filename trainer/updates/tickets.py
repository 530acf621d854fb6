"""Shares out the batches of an asynchronous job, and finds those that were left untrained."""

import collections
import threading
import time

import numpy as np

from trainer.base.graphs import Session
from trainer.pipeline.plan import Plan
from trainer.updates.ledger import RING, Ledger

_SWEEP_SECS = 2.0


class Tickets:
    """Chooses the batches that a worker reads ahead.

    A reservation only keeps workers from doing the same work. The ledger decides what counts, so
    a batch that a slow or dead worker holds can simply be trained by another.
    """

    def __init__(self, session: Session, ledger: Ledger, plan: Plan, workers: int) -> None:
        self._session = session
        self._ledger = ledger
        self._plan = plan
        # A short job is still shared out, and all reservations together fit well in the ring.
        self._most = max(min(len(plan.tickets) // (8 * workers), RING // (16 * workers)), 1)
        self._lock = threading.Lock()
        self._held: set[int] = set()
        self._again: collections.deque[int] = collections.deque()
        self._exhausted = False
        self._swept = time.monotonic()
        self._torn: set[int] = set()
        self._random = np.random.default_rng()

    def settle(self, ticket: int, *, retry: bool) -> None:
        with self._lock:
            if retry and ticket in self._plan.tickets:
                self._again.append(ticket)
            else:
                self._held.discard(ticket)

    def take(self, count: int) -> list[int]:
        # Polling the rings would be wasted on a job that waits for data.
        if self._exhausted and self._ledger.step(self._session) >= self._plan.last_step:
            return []
        count, stop = min(count, self._most), self._plan.tickets.stop
        with self._lock:
            tickets = [self._again.popleft() for _ in range(min(count, len(self._again)))]
        if not tickets and time.monotonic() - self._swept > _SWEEP_SECS:
            tickets = self._abandoned(count)
        if not tickets and not self._exhausted:
            reserved = self._ledger.reserve(self._session, count, stop)
            tickets, self._exhausted = list(reserved), reserved.stop >= stop
        if not tickets and len(self._held) < 2:
            tickets = self._leftover()
        with self._lock:
            self._held.update(tickets)
        return tickets

    def _pending(self) -> tuple[list[int], np.ndarray]:
        """The next tickets due in the ring that this worker lacks, and the first ps's ring."""
        with self._lock:
            held = set(self._held)
        rings = [state.ring for state in self._ledger.states(self._session)]
        due = np.min(rings, axis=0) + RING
        stop = self._plan.tickets.stop
        due = np.sort(due[due < (stop if self._exhausted else min(rings[0].max() + 1, stop))])
        return [ticket for ticket in due.tolist() if ticket not in held], rings[0]

    def _abandoned(self, count: int) -> list[int]:
        """Tickets left far behind, and those that have stayed on only some of the ps tasks."""
        self._swept = time.monotonic()
        pending, first = self._pending()
        torn = {ticket for ticket in pending if first[ticket % RING] >= ticket}
        stuck, self._torn = torn & self._torn, torn
        behind = first.max() - RING // 4
        return [ticket for ticket in pending if ticket < behind or ticket in stuck][:count]

    def _leftover(self) -> list[int]:
        """At the end of the plan, a ticket that its holder is unlikely to reach soon."""
        pending, _ = self._pending()
        return [int(self._random.choice(pending[len(pending) // 2 :]))] if pending else []
