"""What the TensorFlow peers share: batches, threads, and dense layers with fused updates."""

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from benchmarks import data
from benchmarks.order import Order


def batches(arrays: data.Arrays, size: int, seed: int) -> tf.data.Dataset:
    """Endless batches, reshuffled each epoch. Gathers whole batches: rows one by one are slow."""
    rows = len(arrays[0])
    tensors = [tf.constant(array) for array in arrays]

    def epoch(number: tf.Tensor) -> tf.data.Dataset:
        keys = tf.random.stateless_uniform([rows], tf.stack([tf.cast(seed, tf.int64), number]))
        indices = tf.argsort(keys)[: rows // size * size]
        return tf.data.Dataset.from_tensor_slices(tf.reshape(indices, [-1, size]))

    return (
        tf.data.Dataset.range(1 << 30)
        .flat_map(epoch)
        .map(lambda indices: tuple(tf.gather(tensor, indices) for tensor in tensors))
        .prefetch(8)
    )


def set_threads(order: Order) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(order.settings.get("intra", 0))
    tf.config.threading.set_inter_op_parallelism_threads(order.settings.get("inter", 0))


def session_config(order: Order) -> tf.compat.v1.ConfigProto:
    return tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=order.settings.get("intra", 0),
        inter_op_parallelism_threads=order.settings.get("inter", 0),
    )


def dense_weights(widths: Sequence[int], seed: int) -> list[tf.Variable]:
    """Glorot kernels and zero biases, alternating."""
    random = np.random.default_rng(seed)
    weights = []
    for shape in itertools.pairwise(widths):
        kernel = random.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape))
        weights += [tf.Variable(kernel.astype(np.float32)), tf.Variable(tf.zeros(shape[1]))]
    return weights


def dense_logits(weights: Sequence[tf.Tensor], values: tf.Tensor) -> tf.Tensor:
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        values = tf.nn.relu(tf.nn.bias_add(values @ kernel, bias))
    return tf.nn.bias_add(values @ weights[-2], weights[-1])


def mlp_gradients(
    weights: list[tf.Tensor], images: tf.Tensor, labels: tf.Tensor
) -> list[tf.Tensor]:
    """Takes values and not variables, because XLA cannot capture a ps task's variables."""
    pixels = tf.cast(tf.reshape(images, [-1, data.MLP_WIDTHS[0]]), tf.float32) * (1 / 255)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, dense_logits(weights, pixels))
    return tf.gradients(tf.reduce_mean(losses), weights)


class FusedAdam:
    """Adam as one kernel a variable, run where the variable is. Keras 3's takes a dozen."""

    def __init__(self, weights: list[tf.Variable]) -> None:
        self.step = tf.Variable(0, dtype=tf.int64)
        self._slots = [
            (weight, tf.Variable(tf.zeros(weight.shape)), tf.Variable(tf.zeros(weight.shape)))
            for weight in weights
        ]

    def apply(self, gradients: list[tf.Tensor]) -> None:
        with tf.device(self.step.handle.device):
            one = tf.constant(1, tf.int64)
            tf.raw_ops.AssignAddVariableOp(resource=self.step.handle, value=one)
            step = tf.cast(self.step, tf.float32)
            for (weight, mean, square), gradient in zip(self._slots, gradients, strict=True):
                tf.raw_ops.ResourceApplyAdam(
                    var=weight.handle,
                    m=mean.handle,
                    v=square.handle,
                    beta1_power=0.9**step,
                    beta2_power=0.999**step,
                    lr=data.ADAM_RATE,
                    beta1=0.9,
                    beta2=0.999,
                    epsilon=1e-8,
                    grad=gradient,
                )
