"""Every use of TensorFlow's private parts. Check these when its version bound is raised."""

import importlib.util
import sys
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow.python.client import timeline
from tensorflow.python.training import checkpoint_utils
from tensorflow.python.util.lazy_loader import LazyLoader

# What `tf.is_tensor` looks for.
TensorLike: type = tf.__internal__.types.Tensor


def enable_v1_layers() -> None:
    """Gives `v1.layers` tf_keras, if it is there. TF_USE_LEGACY_KERAS changes tf.keras too."""
    if importlib.util.find_spec("tf_keras"):
        package = "tf_keras.api._v1.keras.__internal__.legacy"
        # `import tensorflow.compat.v1` makes a second module, and a program may hold either.
        for root in ("tensorflow._api.v2.compat.v1", "tensorflow.compat.v1"):
            for parent, name in ((root, "layers"), (f"{root}.nn", "rnn_cell")):
                if parent in sys.modules:
                    setattr(sys.modules[parent], name, LazyLoader(name, {}, f"{package}.{name}"))


def on_init_from_checkpoint(action: Callable[[], None]) -> None:
    """Has `v1.train.init_from_checkpoint` call this first. It finds only TensorFlow's variables."""
    original = checkpoint_utils._init_from_checkpoint

    def intercepted(*arguments: object) -> None:
        action()
        original(*arguments)

    checkpoint_utils._init_from_checkpoint = intercepted


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def remove_control_inputs(op: tf.Operation) -> None:
    op._remove_all_control_inputs()


def redirect(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that reads `old` read `new`."""
    for op in old.consumers():
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                set_input(op, index, new)


def has_own_gradient(op: tf.Operation) -> bool:
    """Whether it was made under `gradient_override_map`."""
    return "_gradient_op_type" in op.node_def.attr


def creation_order(op: tf.Operation) -> int:
    return int(op._id)


def default_value(table: tf.lookup.StaticHashTable) -> np.ndarray:
    return np.asarray(table._default_value)


def chrome_trace(run_metadata: tf.compat.v1.RunMetadata) -> str:
    return str(timeline.Timeline(run_metadata.step_stats).generate_chrome_trace_format())
