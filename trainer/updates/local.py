"""Every variable on this task, and many steps in one call."""

from typing import NamedTuple

import tensorflow as tf

from trainer.base.graphs import RunMetadata, Session
from trainer.pipeline.feeder import Replica
from trainer.run.job import Job
from trainer.updates.base import Advance, Updates
from trainer.updates.gradients import Contribution, clip, compute


class _Totals(NamedTuple):
    """Sums over the steps of one call."""

    steps: tf.Tensor
    loss: tf.Tensor
    waited_secs: tf.Tensor


class Local(Updates):
    def __init__(self, job: Job, generation_id: int, replica: Replica) -> None:
        super().__init__(job, generation_id, [job.towers[0]], replica)
        self._wanted = tf.compat.v1.placeholder(tf.int32, [])
        steps = self._agree(self._wanted)
        (self._totals,) = tf.while_loop(
            lambda totals: (totals.steps < steps) & tf.math.is_finite(totals.loss),
            lambda totals: [self._step(totals)],
            [_Totals(0, 0.0, tf.constant(0, tf.float64))],
            parallel_iterations=1,
        )

    def advance(self, session: Session, steps: int, trace: RunMetadata | None = None) -> Advance:
        if not steps:
            return Advance(self.step)
        totals: _Totals = self._call(session, self._totals, trace, {self._wanted: steps})
        done = int(totals.steps)
        self.step += done
        return Advance(self.step, done, float(totals.loss / done), float(totals.waited_secs))

    def _agree(self, steps: tf.Tensor) -> tf.Tensor:
        return steps

    def _combine(self, own: Contribution) -> tuple[Contribution, tf.Tensor | float]:
        """The whole update, and the seconds spent getting it from other workers."""
        return own, 0.0

    def _step(self, totals: _Totals) -> _Totals:
        with tf.control_dependencies([totals.steps]):
            batch, pull = self.next_batch(), self.store.pull()
        update, secs = self._combine(compute(self.job, pull, batch, leads=self.replica.leads))
        with tf.control_dependencies(self._push(update, batch.stamp.step)):
            loss = tf.ensure_shape(totals.loss + update.loss, [])
            return _Totals(totals.steps + 1, loss, totals.waited_secs + secs)

    def _push(self, update: Contribution, step: tf.Tensor) -> list[tf.Operation]:
        (changes,) = clip([update.changes])
        # While anything still reads the weights, updating them would copy them first.
        with tf.control_dependencies(update.tensors()):
            return self.store.apply(0, changes, step)
