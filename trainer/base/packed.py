"""Packs several tensors as one, because each tensor that crosses the network costs a call."""

import math
from collections.abc import Sequence

import tensorflow as tf


class PackedTensors:
    """Tensors of any types as one vector of bytes. Only their first sizes may be unknown."""

    def __init__(self, tensors: Sequence[tf.Tensor]) -> None:
        self._specs = [tf.TensorSpec.from_tensor(tensor) for tensor in tensors]
        parts = [tf.reshape(tf.bitcast(tensor, tf.uint8), [-1]) for tensor in tensors]
        self._varying = [i for i, s in enumerate(self._specs) if not s.shape.is_fully_defined()]
        if self._varying:
            sizes = tf.stack([tf.size(parts[index], tf.int64) for index in self._varying])
            parts.append(tf.reshape(tf.bitcast(sizes, tf.uint8), [-1]))
        self.data = tf.concat(parts, 0)

    def unpack(self, data: tf.Tensor) -> list[tf.Tensor]:
        """The tensors in `data`, which was packed from tensors like these."""
        count = len(self._varying)
        sizes = (
            tf.unstack(tf.bitcast(tf.reshape(data[-8 * count :], [count, 8]), tf.int64))
            if count
            else []
        )
        varying = dict(zip(self._varying, sizes, strict=True))
        tensors, start = [], tf.constant(0, tf.int64)
        for index, spec in enumerate(self._specs):
            size = varying[index] if index in varying else math.prod(spec.shape) * spec.dtype.size
            part = tf.slice(data, [start], tf.convert_to_tensor([size], tf.int64))
            shape = [-1 if length is None else length for length in spec.shape]
            tensors.append(tf.bitcast(tf.reshape(part, [*shape, spec.dtype.size]), spec.dtype))
            start += size
        return tensors
