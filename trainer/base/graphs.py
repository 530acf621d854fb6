"""Small pieces of TensorFlow's graph mode that several packages use."""

import contextlib
import copy
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy.typing as npt
import tensorflow as tf

v1 = tf.compat.v1
_HOST = "/device:CPU:0"
Session: TypeAlias = tf.compat.v1.Session
ConfigProto: TypeAlias = tf.compat.v1.ConfigProto
RunMetadata: TypeAlias = tf.compat.v1.RunMetadata
# Whatever can be waited for, or fetched.
Node: TypeAlias = tf.Tensor | tf.Operation


def host_of(device: str) -> str:
    """The CPU of the task that has this device."""
    return device.partition("/device:")[0] + _HOST


def on_host() -> contextlib.AbstractContextManager[None]:
    """Places ops on the CPU of whichever task they would otherwise be on."""
    return tf.device(_HOST)


def scratch_variable(
    shape: Sequence[int | None], dtype: tf.DType, name: str, *, trainable: bool = False
) -> tf.Variable:
    """A variable in no collection, whose initializer nobody runs: it is assigned before use."""
    with tf.init_scope():
        return v1.Variable(
            lambda: tf.zeros([size or 0 for size in shape], dtype),
            shape=shape,
            name=name,
            dtype=dtype,
            trainable=trainable,
            collections=[],
            use_resource=True,
        )


def scatter(variable: tf.Variable, rows: tf.Tensor, values: npt.ArrayLike) -> tf.Operation:
    """Overwrites some of a variable's rows."""
    updates = tf.convert_to_tensor(values, variable.dtype)
    return tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=updates)


def new_mutex() -> tf.Tensor:
    """A mutex that no other graph shares."""
    return tf.raw_ops.MutexV2(shared_name=uuid.uuid4().hex)


def locked(mutex: tf.Tensor, action: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
    """Runs `action`'s ops under a mutex, which a failed or cancelled run also releases."""
    lock = tf.raw_ops.MutexLock(mutex=mutex)
    with tf.control_dependencies([lock]):
        results = action()
    with tf.control_dependencies(results):
        unlock = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
    with tf.control_dependencies([unlock]):
        return [tf.identity(result) for result in results]


def exclusively(mutex: tf.Tensor, action: Callable[[], Sequence[Node]]) -> tf.Operation:
    """Runs ops that have no result under a mutex, as `locked` does."""

    def act() -> list[tf.Tensor]:
        with tf.control_dependencies(action()):
            return [tf.constant(True)]

    return tf.group(locked(mutex, act))


def clock_after(nodes: Iterable[Node]) -> tf.Tensor:
    """The time, in seconds, once these have run."""
    with on_host(), tf.control_dependencies(list(nodes)):
        return tf.timestamp()


def without_cluster(config: ConfigProto) -> ConfigProto:
    """The config for a session that has no target."""
    config = copy.deepcopy(config)
    del config.device_filters[:]
    config.ClearField("cluster_def")
    config.experimental.ClearField("collective_group_leader")
    return config


def without_grappler(config: ConfigProto) -> ConfigProto:
    """The config for a side session whose ops run as they were built."""
    config = copy.deepcopy(config)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def without_gpus(config: ConfigProto) -> ConfigProto:
    """The config for a side session that only moves tensors between files and memory."""
    config = without_cluster(config)
    config.device_count["GPU"] = 0
    config.log_device_placement = False
    return without_grappler(config)
