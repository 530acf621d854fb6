"""Each worker trains whole batches at its own pace."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from trainer.base.graphs import Node, Session
from trainer.base.threads import Interrupted
from trainer.checkpoints.saving import Snapshot
from trainer.coordination.generation import Generation
from trainer.pipeline.batches import Stamp
from trainer.pipeline.feeder import Replica
from trainer.pipeline.order import Order
from trainer.pipeline.plan import Position
from trainer.run.job import Job
from trainer.updates.base import Advance, Watch
from trainer.updates.gradients import Contribution, clip
from trainer.updates.ledger import outstanding
from trainer.updates.packing import PackedChanges
from trainer.updates.placement import Placement
from trainer.updates.served import Pushed, Served
from trainer.updates.tickets import Tickets
from trainer.variables import store

_GATE_POLL_SECS = 0.005


class Asynchronous(Served):
    """Steps that wait for no other worker. The ledger has each ticket applied once."""

    def __init__(
        self, job: Job, generation: Generation, placement: Placement, replica: Replica
    ) -> None:
        super().__init__(job, generation, placement, replica)
        self._is_held = self._refused = False
        # Any thread may cut, and must read the ledger by the plan that it is in.
        self._turning = threading.Lock()

    def open(self, generation: Generation) -> None:
        self.ledger.open(generation.plan.origin.step, secs=0)

    def allow(self, secs: float) -> int:
        return self.ledger.allow(secs)

    def join(self, generation: Generation) -> None:
        if any(state.generation != generation.id for state in self.ledger.states()):
            raise Interrupted("A ps holds other weights than this task expected.")
        super().join(generation)

    def take_up(self, generation: Generation) -> None:
        self.job.data.open(generation.part)
        with self._turning:
            super().take_up(generation)

    def advance(self, session: Session, steps: int, watch: Watch | None = None) -> Advance:
        if self._refused:
            self._refused = not self.ledger.is_open()
        if self._refused:
            time.sleep(_GATE_POLL_SECS)
        if not self._can_take(steps):
            self.step = self.ledger.step()
            return Advance(self.step)
        taken, advance = self._take(session, steps, watch)
        for result in taken:
            self._refused = result.pushed.admitted < 0
            self._tickets.settle(int(result.ticket), retry=self._refused)
            self.step = max(self.step, int(min(result.pushed.reached)))
        return dataclasses.replace(advance, step=self.step)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._is_held = True
        yield
        self._is_held = False
        self.ledger.resume()

    def cut(self, snapshot: Snapshot, *, last: bool) -> Position:
        with self._turning:
            self.ledger.pause()
            reached, skipped = outstanding([state.ring for state in self.ledger.states()])
            position = self.plan.position(reached, skipped.tolist())
        snapshot.take()
        if not (last or self._is_held):
            self.ledger.resume()
        self.step = max(self.step, position.step)
        return position

    def _can_take(self, steps: int) -> bool:
        return bool(steps) and not self._refused

    def _ticket_supply(self, order: Order) -> Callable[[int], Sequence[int]]:
        # A worker's list may have only itself and the master.
        topology = self.job.topology
        rank = 0 if topology.is_master else topology.task.index + (topology.master.type != "worker")
        workers = max(len(topology.workers), rank + 1)
        self._tickets = Tickets(self.ledger, self.plan, order, rank, workers)
        return self._tickets.take

    def _push(self, own: Contribution, stamp: Stamp, after: Sequence[Node]) -> Pushed:
        with tf.device(self.job.towers[0]):
            (changes,) = clip([own.changes])
        received, is_of_lookups = [], bool(own.built and own.built.gradients is None)
        for shard, own_changes in enumerate(store.split(changes, len(self.servers.devices))):
            notes = [] if shard else [stamp.ticket]
            packed = PackedChanges(own_changes, notes, values_only=is_of_lookups)
            with self.servers.on(shard):
                received.append(packed.unpack(packed.data))
        _, (ticket,) = received[0]
        return self._commit(own.loss, ticket, [changes for changes, _ in received])
