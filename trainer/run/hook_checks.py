"""Sorts Trainer.hooks into the trainer's own kind and TensorFlow's, and refuses the unusable."""

from collections.abc import Iterable

import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError
from trainer.hooks import Hook

train = tf.compat.v1.train
# TensorFlow's hooks that would fight the trainer, and what to do instead.
REFUSED = {
    train.CheckpointSaverHook: "set Trainer.checkpoint_steps or checkpoint_secs",
    train.SummarySaverHook: "make the summaries in the model, and set Trainer.summary_steps",
    train.StepCounterHook: "set Trainer.summary_steps, at which examples_per_second is written",
    train.GlobalStepWaiterHook: "set Trainer.mode = 'sync', or start that worker later",
}


def sort_hooks(
    hooks: Iterable[Hook | tf.compat.v1.train.SessionRunHook],
) -> tuple[list[Hook], list[tf.compat.v1.train.SessionRunHook]]:
    own, tensorflows = [], []
    for hook in checks.listed("Trainer.hooks", hooks):
        name = type(hook).__name__
        for kind, remedy in REFUSED.items():
            if isinstance(hook, kind):
                raise ConfigError(
                    f"{name} does what is the trainer's to do. Remove it, and {remedy}."
                )
        if isinstance(hook, train.SessionRunHook):
            tensorflows.append(hook)
            continue
        method = "after_step" if hasattr(hook, "after_step") else "after_evaluation"
        checks.instance("A hook in Trainer.hooks", hook, [method], "EarlyStopping")
        checks.whole(f"{name}.every_steps", getattr(hook, "every_steps", 1))
        own.append(hook)
    return own, tensorflows
