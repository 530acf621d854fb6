"""Each worker trains whole batches at its own pace."""

import collections
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.coordination.generation import Generation
from trainer.coordination.work import Interrupted
from trainer.pipeline.plan import Plan, Position
from trainer.updates.base import Advance
from trainer.updates.gradients import clip
from trainer.updates.ledger import RING, Ledger, outstanding
from trainer.updates.served import Served, Shipment

_SWEEP_SECS = 2.0
_GATE_POLL_SECS = 0.005


class Asynchronous(Served):
    lock_step = False
    queue_batches = 32

    def _step(self, previous: Sequence[Any], after: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        batch = self._batch_after(previous)
        own, computing = self._compute(batch, after)
        (changes,) = clip(self.job.settings.optimizer, [own.changes])
        parts = []
        for shard, part in enumerate(self.store.split(changes)):
            shipment = Shipment(self.store, part, [] if shard else [batch.stamp.ticket], keys=False)
            with self.store.on(shard):
                received, notes = shipment.open(shipment.data)
            parts.append(received)
            if not shard:
                (ticket,) = notes
        admitted, *reached = self._commit(ticket, parts)
        return [own.loss, batch.stamp.ticket, admitted, *reached, computing], reached

    def join(self, session: Any, generation: Generation) -> None:
        super().join(session, generation)
        self._refused = False
        if any(page.generation != generation.id for page in self.ledger.pages(session)):
            raise Interrupted("A ps holds other weights than this task expected.")
        self._tickets = Tickets(session, self.ledger, self.plan, self.workers)
        self.feeder.assign(self.plan, self._tickets.take)

    def advance(self, session: Any, steps: int, trace: Any = None) -> Advance:
        if self._refused:
            self._refused = not self.ledger.is_open(session)
            time.sleep(_GATE_POLL_SECS * self._refused)
        if not steps or self._refused:
            self.step = self.ledger.step(session)
            return Advance(self.step)
        taken, loss, waited = self._take(session, steps, trace)
        for ticket, admitted, *reached in taken:
            self._refused = admitted < 0
            self._tickets.settle(int(ticket), retry=self._refused)
            self.step = int(min(reached))
        return Advance(self.step, len(taken), loss, waited)

    def cut(self, session: Any, *, last: bool) -> Position:
        assert self.snapshot
        self.ledger.pause(session)
        reached, skipped = outstanding([page.ring for page in self.ledger.pages(session)])
        session.run(self.snapshot.take)
        if not last:
            self.ledger.resume(session)
        position = self.plan.position(reached, skipped.tolist())
        self.step = position.step
        return position


class Tickets:
    """Chooses the batches that a worker reads ahead.

    A reservation only keeps workers from doing the same work. The ledger decides what counts, so
    a batch that a slow or dead worker holds can simply be trained by another.
    """

    def __init__(self, session: Any, ledger: Ledger, plan: Plan, workers: int) -> None:
        self._session = session
        self._ledger = ledger
        self._total = plan.tickets
        # A short job is still shared out, and all reservations together fit well in the ring.
        self._most = max(min(plan.tickets // (8 * workers), RING // (16 * workers)), 1)
        self._lock = threading.Lock()
        self._held: set[int] = set()
        self._again: collections.deque[int] = collections.deque()
        self._exhausted = False
        self._swept = time.monotonic()
        self._torn: set[int] = set()
        self._random = np.random.default_rng()

    def settle(self, ticket: int, *, retry: bool) -> None:
        with self._lock:
            if retry:
                self._again.append(ticket)
            else:
                self._held.discard(ticket)

    def take(self, count: int) -> list[int]:
        count = min(count, self._most)
        with self._lock:
            tickets = [self._again.popleft() for _ in range(min(count, len(self._again)))]
        if not tickets and time.monotonic() - self._swept > _SWEEP_SECS:
            tickets = self._abandoned(count)
        if not tickets and not self._exhausted:
            first = self._ledger.reserve(self._session, count)
            tickets = list(range(first, min(first + count, self._total)))
            self._exhausted = first + count >= self._total
        if not tickets and len(self._held) < 2:
            tickets = self._leftover()
        with self._lock:
            self._held.update(tickets)
        return tickets

    def _pending(self) -> tuple[list[int], np.ndarray]:
        """The next tickets due in the ring that this worker lacks, and the first ps's ring."""
        with self._lock:
            held = set(self._held)
        rings = [page.ring for page in self._ledger.pages(self._session)]
        due = np.min(rings, axis=0) + RING
        due = np.sort(due[due < (self._total if self._exhausted else rings[0].max() + 1)])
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
        """At the end of the job, a ticket that its holder is unlikely to reach soon."""
        pending, _ = self._pending()
        return [int(self._random.choice(pending[len(pending) // 2 :]))] if pending else []
