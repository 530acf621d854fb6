"""Penalties that hold weights to what the rows can show. Each has a value for every row.

They are scaled by how many rows share a weight, so one strength suits tables of any size.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from trainer.models import layers
from trainer.models.column_tables import Ids

_FIRST_SPREAD, _LEAST_SPREAD = 0.2, 0.02


class Priors:
    """`rows` is the size of the training table. `strength` multiplies every penalty."""

    def __init__(self, rows: int, strength: float) -> None:
        self._rows = rows
        self._strength = strength
        self._terms: list[tf.Tensor] = []

    def total(self) -> tf.Tensor:
        return self._strength * sum(self._terms)

    def on_kernel(self, kernel: tf.Tensor, l2: float) -> None:
        self._terms.append(l2 / self._rows * tf.reduce_sum(tf.square(kernel)))

    def on_vectors(self, vectors: tf.Tensor, ids: Sequence[Ids], l2: float) -> None:
        squares = tf.reduce_sum(tf.square(vectors), 2)
        self._terms.append(l2 * tf.reduce_sum(squares * self._shares(ids), 1))

    def on_columns(self, weights: tf.Tensor, ids: Sequence[Ids], noise: float, name: str) -> None:
        """A group lasso, by way of a spread that each column learns.

        It silences a column whose values' mean gradients are what rows of this `noise` would give
        by chance, and barely shrinks one that is well beyond that.
        """
        spreads = _LEAST_SPREAD + _FIRST_SPREAD * tf.exp(layers.bias(name, len(ids)))
        norms = (tf.reduce_sum(tf.square(weights), 2) / spreads + spreads) / 2
        self._terms.append(noise * tf.reduce_sum(norms * np.sqrt(self._shares(ids)), 1))

    def _shares(self, ids: Sequence[Ids]) -> np.ndarray:
        """One over the rows that a value has, on average."""
        return np.array([each.count / self._rows for each in ids], np.float32)
