"""Every variable on this task, and many steps in one call."""

from typing import Any

import tensorflow as tf

from trainer.job import Job
from trainer.updates.base import Advance, Updates
from trainer.updates.gradients import Contribution, clip, contribute
from trainer.variables.binding import Weights


class Local(Updates):
    def __init__(self, job: Job, generation_id: int) -> None:
        super().__init__(job, generation_id, [job.towers[0]])
        self._wanted = tf.compat.v1.placeholder(tf.int32, [])
        steps = self._agree(self._wanted)
        self._fetches = list(
            tf.while_loop(
                lambda done, loss, _: (done < steps) & tf.math.is_finite(loss),
                self._step,
                [0, 0.0, tf.constant(0, tf.float64)],
                parallel_iterations=1,
            )
        )

    def advance(self, session: Any, steps: int, trace: Any = None) -> Advance:
        if not steps:
            return Advance(self.step)
        done, loss, waited = self._call(session, self._fetches, trace, {self._wanted: steps})
        self.step += int(done)
        return Advance(self.step, int(done), float(loss / done), float(waited))

    def _agree(self, steps: tf.Tensor) -> tf.Tensor:
        return steps

    def _combine(self, own: Contribution) -> tuple[Contribution, Any]:
        """The whole update, and the seconds spent getting it from other workers."""
        return own, 0.0

    def _step(self, done: tf.Tensor, loss: tf.Tensor, waited: tf.Tensor) -> list[tf.Tensor]:
        optimizer = self.job.settings.optimizer
        with tf.control_dependencies([done]):
            batch = self.next_batch()
            weights = Weights(self.store)
        update, secs = self._combine(contribute(self.job, weights, batch, leads=self.rank == 0))
        (changes,) = clip(optimizer, [update.changes])
        # While anything still reads the weights, updating them would copy them first.
        with tf.control_dependencies(update.tensors()):
            applied = self.store.apply(0, changes, optimizer, batch.stamp.step)
        with tf.control_dependencies(applied):
            return [done + 1, tf.ensure_shape(loss + update.loss, []), waited + secs]
