"""The evaluator of `train_and_evaluate`. Unlike Estimator's, it ends when training does."""

import time
from collections.abc import Callable

import tensorflow as tf

from trainer.estimator.following import Following
from trainer.estimator.private import Estimator


def evaluate_until_over(
    estimator: Estimator,
    eval_spec: "tf.estimator.EvalSpec",
    evaluate_and_export: Callable[[], object],
    following: Following,
) -> None:
    """Evaluates the newest checkpoint as often as the spec allows, and the last one at once."""
    due = time.monotonic() + eval_spec.start_delay_secs
    evaluated = None
    while True:
        is_over, newest = following.is_over(), estimator.latest_checkpoint()
        if newest != evaluated and (is_over or time.monotonic() >= due):
            due = time.monotonic() + eval_spec.throttle_secs
            try:
                evaluate_and_export()
                evaluated = newest
            except (ValueError, tf.errors.NotFoundError):
                # The master does not wait with pruning.
                if estimator.latest_checkpoint() == newest:
                    raise
                continue
        if is_over:
            return
        following.pause()
