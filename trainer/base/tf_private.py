"""Every use of TensorFlow's private parts. Check these when its version bound is raised."""

import numpy as np
import tensorflow as tf
from tensorflow.python.client import timeline


def redirect(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that reads `old` read `new`."""
    for op in old.consumers():
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                op._update_input(index, new)


def creation_order(op: tf.Operation) -> int:
    return int(op._id)


def default_value(table: tf.lookup.StaticHashTable) -> np.ndarray:
    return np.asarray(table._default_value)


def chrome_trace(run_metadata: tf.compat.v1.RunMetadata) -> str:
    return str(timeline.Timeline(run_metadata.step_stats).generate_chrome_trace_format())
