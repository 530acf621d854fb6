"""What the modes that keep variables on parameter servers have in common."""

import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.base.graph_search import upstream
from trainer.base.graphs import Node, Session, clock_after, new_mutex
from trainer.coordination.generation import Generation
from trainer.pipeline.batches import Stamp
from trainer.pipeline.feeder import Replica
from trainer.run.job import Job
from trainer.updates.base import Advance, Updates, Watch
from trainer.updates.gradients import Contribution
from trainer.updates.placement import Placement
from trainer.variables import store
from trainer.variables.store import Changes

# A larger step gains little from sharing a call, and would take long to build again after a fault.
_SMALL_STEP_OPS = 1000


class Pushed(NamedTuple):
    loss: tf.Tensor
    # The batch's ticket, or -1 if the first ps refused it.
    admitted: tf.Tensor
    # The last thing that the step does on each ps. From a worker that commits, that ps's step.
    reached: Sequence[Node]
    # The updates of any groups that this worker holds.
    applied: Sequence[Node] = ()


class StepResult(NamedTuple):
    ticket: tf.Tensor
    pushed: Pushed
    compute_secs: tf.Tensor  # from the last read of a ps to having the contribution


class Served(Updates):
    """A step that reads its weights from the ps tasks, and commits its changes there."""

    queue_batches = 32
    # Starting and ending a call costs two messages to each ps, which steps that share a call share.
    steps_a_call = 4

    def __init__(
        self, job: Job, generation: Generation, placement: Placement, replica: Replica
    ) -> None:
        super().__init__(job, generation, placement, replica)
        assert placement.ledger
        self.ledger, self.servers = placement.ledger, placement.served
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        self._single = [self._step(None)]
        self._several = [*self._single]
        is_small = len(graph.get_operations()) - before <= _SMALL_STEP_OPS
        if is_small and not job.steps_alone and job.settings.steps_in_flight == 1:
            while len(self._several) < self.steps_a_call:
                self._several.append(self._step(self._several[-1]))

    def prepare(self, session: Session) -> None:
        # Hooks watch every step, and a watched step is not a prepared call.
        if self._gate is None:
            self._prepared(session, self._single)
        if len(self._several) > 1:
            self._prepared(session, self._several)

    def open(self, generation: Generation) -> None:
        self.ledger.open(generation.plan.origin.step)

    def _ready(self, after: Sequence[Node]) -> Sequence[Node]:
        """For each ps, what a step must wait for there before it reads the weights."""
        return after

    def _push(self, own: Contribution, stamp: Stamp, after: Sequence[Node]) -> Pushed:
        raise NotImplementedError

    def _step(self, previous: StepResult | None) -> StepResult:
        overlaps = self.job.settings.steps_in_flight > 1
        version = tf.compat.v1.get_default_graph().version
        with self._gated(*([previous.compute_secs] if previous else [])):
            stamp, batches = self.feeder.input.take()
        after = self._ready(previous.pushed.reached if previous else [])
        with tf.device(self.job.towers[0]):
            pull = self.store.pull(dict(zip(self.servers.devices, after, strict=False)), timed=True)
        # Steps that overlap take turns to compute, or they would also wait at the same time.
        turn = pull.lock(new_mutex()) if overlaps else None
        own = self._compute(pull, stamp, batches, watched=not previous)
        ended = clock_after(own.tensors())
        with tf.control_dependencies([ended]):
            unlocked = [] if turn is None else [tf.raw_ops.ConsumeMutexLock(mutex_lock=turn)]
        # Rows that only a summary or a hook reads must not hold up other steps.
        needed = upstream([ended], since=version)
        with tf.control_dependencies(unlocked):
            arrivals = [arrival for arrival in pull.arrivals if arrival.op in needed]
            compute_secs = ended - tf.reduce_max(arrivals or [clock_after([stamp.ticket])])
        return StepResult(stamp.ticket, self._push(own, stamp, after), compute_secs)

    def _commit(
        self,
        loss: tf.Tensor,
        ticket: tf.Tensor,
        shards: Sequence[Changes],
        after: Sequence[Node] = (),
    ) -> Pushed:
        """Applies each ps task's changes, once the first ps has admitted the batch."""
        reached = []
        for shard, changes in enumerate(shards):
            inputs = [tensor for change in changes.values() for tensor in change.tensors()]
            with self.servers.on(shard, after):
                # A control edge from another task says only that the tensor exists there.
                own_ticket, *arrived = [tf.identity(tensor) for tensor in (ticket, *inputs)]
            apply = functools.partial(store.apply, shard, changes)
            admitted, step = self.ledger.commit(shard, own_ticket, arrived, apply)
            ticket = ticket if shard else admitted
            reached.append(step)
        return Pushed(loss, ticket, reached)

    def _take(
        self, session: Session, steps: int, watch: Watch | None
    ) -> tuple[list[StepResult], Advance]:
        """The results of up to `steps` steps, and an Advance that lacks only the step reached."""
        fetches = self._several if steps >= len(self._several) and not watch else self._single
        started = time.perf_counter()
        taken, fetched = self._call(session, fetches, watch)
        return taken, self._advance_by(taken, started, fetched)

    def _advance_by(
        self, taken: Sequence[StepResult], started: float, fetched: Sequence[object]
    ) -> Advance:
        waited = time.perf_counter() - started - sum(step.compute_secs for step in taken)
        loss = sum(float(step.pushed.loss) for step in taken) / len(taken)
        return Advance(self.step, len(taken), loss, max(waited, 0.0), fetched)
