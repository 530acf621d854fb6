"""Shares out the batches of an asynchronous job, and finds those that were left untrained."""

import collections
import math
import threading
import time

import numpy as np

from trainer.pipeline.order import Order
from trainer.pipeline.plan import Plan
from trainer.updates.ledger import RING, Ledger

_SWEEP_SECS = 2.0
# A worker that has finished its own groups gives the others this long to finish theirs.
_PATIENCE_SECS = 3.0


class Tickets:
    """Chooses the batches that a worker reads ahead.

    A reservation only keeps workers from doing the same work. The ledger decides what counts, so
    a batch that a slow or dead worker holds can simply be trained by another. Where the order
    has groups, a worker keeps to its own for as long as it can, since others' must be decoded.
    """

    def __init__(self, ledger: Ledger, plan: Plan, order: Order, rank: int, workers: int) -> None:
        self._order = order
        self._own = list(range(rank % order.groups, order.groups, workers))
        self._helped = rank % order.groups
        self._next = np.full(order.groups, plan.tickets.start)
        self._ledger = ledger
        self._plan = plan
        # A short job is still shared out, and all reservations together fit well in the ring.
        self._most = max(min(len(plan.tickets) // (8 * workers), RING // (16 * workers)), 1)
        self._lock = threading.Lock()
        self._held: set[int] = set()
        self._again: collections.deque[int] = collections.deque()
        self._idle_since = math.inf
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
        if self._exhausted and self._ledger.step() >= self._plan.last_step:
            return []
        count = min(count, self._most)
        with self._lock:
            tickets = [self._again.popleft() for _ in range(min(count, len(self._again)))]
        if not tickets and time.monotonic() - self._swept > _SWEEP_SECS:
            tickets = self._abandoned(count)
        group = None if tickets else self._choose_group()
        if group is not None:
            reserved, following = self._ledger.reserve(
                group, count * len(self._next), self._plan.tickets
            )
            self._next = following[: len(self._next)]
            tickets = [ticket for ticket in reserved if self._group_of(ticket) == group]
            with self._lock:
                self._again += tickets[count:]
                self._held.update(tickets)
            tickets = tickets[:count]
        if not tickets and self._exhausted and len(self._held) < 2:
            tickets = self._leftover()
        with self._lock:
            self._held.update(tickets)
        return tickets

    @property
    def _exhausted(self) -> bool:
        return bool(self._next[self._own].min() >= self._plan.tickets.stop)

    @property
    def _is_patient(self) -> bool:
        return time.monotonic() - self._idle_since < _PATIENCE_SECS

    def _group_of(self, ticket: int) -> int:
        return self._order.group_of(self._plan.span(ticket)[0])

    def _is_own(self, ticket: int) -> bool:
        return self._group_of(ticket) in self._own

    def _choose_group(self) -> int | None:
        """Chooses this worker's own group, unless another is far behind or left over."""
        own = min(self._own, key=self._next.__getitem__)
        due = self._next[own] - RING // 4
        if self._exhausted:
            self._idle_since = min(self._idle_since, time.monotonic())
            due = due if self._is_patient else self._plan.tickets.stop
        if self._next[self._helped] >= due:
            self._helped = int(self._next.argmin())
        if self._next[self._helped] < due:
            return self._helped
        return None if self._exhausted else own

    def _pending(self) -> tuple[list[int], np.ndarray]:
        """The next tickets due in the ring that this worker lacks, and the first ps's ring."""
        with self._lock:
            held = set(self._held)
        rings = [state.ring for state in self._ledger.states()]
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
        lags = ((ticket, first.max() - ticket) for ticket in pending)
        behind = (t for t, lag in lags if lag > RING // 4 and (lag > RING // 2 or self._is_own(t)))
        return sorted({*stuck, *behind})[:count]

    def _leftover(self) -> list[int]:
        """At the end of the plan, a ticket that its holder is unlikely to reach soon."""
        pending = [t for t in self._pending()[0] if self._is_own(t) or not self._is_patient]
        return [int(self._random.choice(pending[len(pending) // 2 :]))] if pending else []
