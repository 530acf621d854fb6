"""Every use of private parts of Estimator, and of TensorFlow's for its sake, that patches none."""

import contextlib
import importlib
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias
from unittest import mock

import tensorflow as tf
from tensorflow.python.framework import tensor_shape
from tensorflow.python.ops import control_flow_util
from tensorflow.python.training import training_util
from tensorflow.python.training.saving import saveable_object_util

v1 = tf.compat.v1
# `tf.estimator` does not exist until it has been installed.
Estimator: TypeAlias = "tf.estimator.Estimator"
EstimatorSpec: TypeAlias = "tf.estimator.EstimatorSpec"
Hook: TypeAlias = tf.compat.v1.train.SessionRunHook
Listener: TypeAlias = tf.compat.v1.train.CheckpointSaverListener
SUMMARY_WRITERS = "_SUMMARY_WRITER_V2"


class Behavior(NamedTuple):
    """The two switches of `disable_v2_behavior` that the trainer's own code depends on."""

    shapes: bool | None = True
    control_flow: bool = True

    @classmethod
    def current(cls) -> "Behavior":
        return cls(tensor_shape._TENSORSHAPE_V2_OVERRIDE, control_flow_util.ENABLE_CONTROL_FLOW_V2)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        before = self.current()
        self._set()
        try:
            yield
        finally:
            before._set()

    def _set(self) -> None:
        tensor_shape._TENSORSHAPE_V2_OVERRIDE, control_flow_util.ENABLE_CONTROL_FLOW_V2 = self


@contextlib.contextmanager
def keras_seeded(seed: int) -> Iterator[None]:
    """Keras's initializers ignore the graph's seed. This gives them one, if the program has not."""
    seeds = vars(importlib.import_module("tf_keras.src.backend")._SEED_GENERATOR)
    with mock.patch.dict(seeds, generator=seeds.get("generator") or random.Random(seed)):
        yield


def create_step(estimator: Estimator) -> tuple[tf.Variable, tf.Tensor]:
    """The global step, and its value from before a step, as Estimator makes them."""
    step = estimator._create_and_assert_global_step(v1.get_default_graph())
    return step, training_util._get_or_create_global_step_read()


def call_input_fn(estimator: Estimator, input_fn: object) -> tuple[object, object, list[Hook]]:
    """Gives the features, the labels, and any hook that starts their iterator."""
    return estimator._get_features_and_labels_from_input_fn(input_fn, "train")  # type: ignore[no-any-return]


def call_model_fn(estimator: Estimator, features: object, labels: object) -> EstimatorSpec:
    return estimator._call_model_fn(features, labels, "train", estimator.config)


def warm_start(estimator: Estimator) -> None:
    """Gives the default graph's variables the initializers of any warm start."""
    estimator._maybe_warm_start(None)


def count_from(hook: tf.compat.v1.train.StopAtStepHook, step: int) -> None:
    """Has one with `num_steps` count them from this step, and not from that of a restart."""
    if hook._num_steps is not None:
        hook._last_step = step + hook._num_steps


def quiet_steps(hook: Hook, step: int) -> float | None:
    """How many steps from this one a hook would do nothing in. None if that is unknown."""
    kind, train = type(hook), v1.train
    if (kind.before_run, kind.after_run) == (Hook.before_run, Hook.after_run):
        return math.inf
    if kind is train.StopAtStepHook:
        return int(hook._last_step - step - 1)
    if kind is train.LoggingTensorHook:
        return steps_before(hook._timer, hook._iter_count)
    if kind in (train.SummarySaverHook, train.StepCounterHook):
        return steps_before(hook._timer, step + 1)
    return None


def steps_before(timer: tf.compat.v1.train.SecondOrStepTimer, count: int) -> float:
    """How far it is from a count to that at which a timer triggers."""
    if timer.should_trigger_for_step(count):
        return 0
    every = getattr(timer, "_every_steps", None)
    return int(timer.last_triggered_step() + every - count) if every else math.inf


def pass_steps(hook: Hook, count: int) -> None:
    """Tells a hook of quiet steps for which it was not called."""
    if type(hook) is v1.train.LoggingTensorHook:
        hook._iter_count += count


def saving_of(
    hook: tf.compat.v1.train.CheckpointSaverHook,
) -> tuple[str, tf.compat.v1.train.SecondOrStepTimer, list[Listener]]:
    return hook._checkpoint_dir, hook._timer, hook._listeners


def kept_by(saver: tf.compat.v1.train.Saver) -> tuple[int | None, float]:
    """How many checkpoints it keeps, and the hours between those that it keeps for good."""
    return saver._max_to_keep, saver._keep_checkpoint_every_n_hours


def names_in(saver: tf.compat.v1.train.Saver) -> Sequence[str]:
    """The names under which it saves, if it was told which variables to."""
    given = saver._var_list or {}
    return list(given if isinstance(given, dict) else saveable_object_util.op_list_to_dict(given))


def partition_of(variable: tf.Variable) -> tuple[str, list[int], list[int]]:
    """The name and shape of the variable that it is a part of, or its own, and its offsets."""
    part = variable._get_save_slice_info()
    if part:
        return part.full_name, part.full_shape, part.var_offset
    return variable.op.name, variable.shape.as_list(), [0] * variable.shape.rank
