"""Collectives that run in a call of their own, beside a step that also has ops on the ps tasks.

TensorFlow gives calls with collectives one step id on all the workers. A ps would mix up their
tensors, and the first call to end would abort the others.
"""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graphs import Session, on_host
from trainer.base.threads import CancellableThread
from trainer.pipeline.feeder import Replica
from trainer.updates.allreduce import AllReduce


class RelayedAllReduce(AllReduce):
    """A step hands each collective its operands through one queue, and waits at another."""

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        self._answers: list[tf.Operation] = []
        self._relay: Callable[[], object] | None = None

    @contextlib.contextmanager
    def relaying(self, session: Session) -> Iterator[None]:
        """Runs the collectives for the one step that the block takes."""

        def relay(_: object) -> None:
            try:
                self._relay = self._relay or tf_private.make_callable(session, self._answers, [])
                self._relay()
            except tf.errors.OpError:
                # Otherwise the step would wait for ever.
                session.close()
                raise

        thread = CancellableThread("all-reduce", relay) if self._answers else None
        yield
        if thread:
            thread.done.wait()
            thread.result()

    def _run(self, collective: Callable[..., tf.Tensor], *operands: tf.Tensor) -> tf.Tensor:
        with on_host(), tf.control_dependencies(None):
            questions = tf.queue.FIFOQueue(1, [operand.dtype for operand in operands])
            answers = tf.queue.FIFOQueue(1, [operands[0].dtype])
            with tf.control_dependencies(self._answers[-1:]):
                self._answers.append(answers.enqueue(collective(*questions.dequeue())))
        with tf.control_dependencies([questions.enqueue(operands)]):
            return answers.dequeue()
