"""Training where every variable is on each worker, with many steps in one call."""

from typing import NamedTuple

import tensorflow as tf

from trainer.base.graphs import Session
from trainer.coordination.generation import Generation
from trainer.pipeline.feeder import Replica
from trainer.run.job import Job
from trainer.updates.allreduce import AllReduce
from trainer.updates.base import STEP_GATE, Advance, Updates, Watch
from trainer.updates.gradients import Contribution, clip
from trainer.updates.placement import Placement
from trainer.variables import store


class _Totals(NamedTuple):
    """Sums over the steps of one call. Only `pushed` waits for the last of them to be applied."""

    steps: tf.Tensor
    loss: tf.Tensor
    waited_secs: tf.Tensor
    pushed: tf.Tensor


class Local(Updates):
    """Takes many steps in a loop. A loop allows no fetches, so a watched step is built apart.

    What needs only its batch, such as finding its distinct ids, overlaps the step before.
    """

    def __init__(
        self, job: Job, generation: Generation, placement: Placement, replica: Replica
    ) -> None:
        super().__init__(job, generation, placement, replica)
        self._all_reduce = AllReduce(replica) if replica.workers > 1 else None
        self._wanted = tf.compat.v1.placeholder(tf.int32, [], f"{STEP_GATE}_count")
        steps = self._all_reduce.agree(self._wanted) if self._all_reduce else self._wanted
        zero = _Totals(0, 0.0, tf.constant(0, tf.float64), 0)
        loops = not job.steps_alone
        self._single = self._loop = None
        has_summaries = job.inventory.has_summaries and job.topology.is_master
        if not loops or has_summaries or job.inventory.is_declared:
            with self._gated(steps):
                first = zero._replace(steps=tf.constant(0), pushed=tf.constant(0))
            self._single = self._step(first, watched=True)
        if loops:
            (self._loop,) = tf.while_loop(
                lambda totals: (totals.steps < steps) & tf.math.is_finite(totals.loss),
                lambda totals: [self._step(totals, watched=False)],
                [zero],
                parallel_iterations=2,
                # Collectives meet only in loops of one name, and the master has other loops too.
                name="trainer/steps",
            )

    def prepare(self, session: Session) -> None:
        if self._loop:
            self._prepared(session, self._loop, [self._wanted])

    def advance(self, session: Session, steps: int, watch: Watch | None = None) -> Advance:
        if not steps:
            return Advance(self.step)
        fetches = (self._single or self._loop) if watch else (self._loop or self._single)
        assert fetches
        feed = {self._wanted: steps if fetches is self._loop else 1}
        totals, fetched = self._call(session, fetches, watch, feed)
        done = int(totals.steps)
        self.step += done
        return Advance(
            self.step, done, float(totals.loss / done), float(totals.waited_secs), fetched
        )

    def _step(self, totals: _Totals, *, watched: bool) -> _Totals:
        with tf.control_dependencies([totals.steps]):
            stamp, batches = self.feeder.input.take()
        # Outside a loop, a hook may read the weights between steps.
        with tf.device(self.job.towers[0]):
            pull = self.store.pull({} if watched else {self.job.towers[0]: totals.pushed})
        own = self._compute(pull, stamp, batches, watched=watched)
        update, secs = self._all_reduce.sum(own) if self._all_reduce else (own, 0.0)
        with tf.control_dependencies(self._push(update, stamp.step)):
            pushed = totals.pushed + 1
        loss = tf.ensure_shape(totals.loss + update.loss, [])
        with tf.control_dependencies([loss]):
            return _Totals(totals.steps + 1, loss, totals.waited_secs + secs, pushed)

    def _push(self, update: Contribution, step: tf.Tensor) -> list[tf.Operation]:
        with tf.device(self.job.towers[0]):
            (changes,) = clip([update.changes])
        # While anything still reads the weights, updating them would copy them first.
        with tf.control_dependencies(update.tensors()):
            return store.apply(0, changes, step)
