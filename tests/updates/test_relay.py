"""A collective that fails ends its step, and all that follows on the session, as cancelled."""

import pytest
import tensorflow as tf

from trainer.base.calls import open_session
from trainer.pipeline.feeder import Replica
from trainer.updates.relay import RelayedAllReduce


def failing(operand, divisor):
    return tf.debugging.check_numerics(operand / divisor, "A worker is lost")


def test_a_feeder_that_comes_after_a_failed_collective_is_cancelled_like_the_step():
    with tf.Graph().as_default():
        session = open_session("", tf.compat.v1.ConfigProto())
        all_reduce = RelayedAllReduce(Replica())
        step, feeding = all_reduce._run(failing, tf.constant(1.0), tf.constant(0.0)), tf.no_op()
    with pytest.raises(tf.errors.CancelledError), all_reduce.relaying(session):
        session.run(step)
    # A task recovers from this error. Any other would fail the job.
    with pytest.raises(tf.errors.CancelledError):
        session.run(feeding)
