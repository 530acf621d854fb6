"""Metrics that are not means, computed exactly over a whole evaluation set."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf


class Metric:
    """A metric that `function` computes from `tensors`, gathered over the whole evaluation set.

    Each tensor has one entry for each example.
    """

    def __init__(self, function: Callable[..., float], *tensors: tf.Tensor) -> None:
        self.function = function
        self.tensors = tensors

    @classmethod
    def auc(cls, labels: tf.Tensor, scores: tf.Tensor) -> "Metric":
        """The area under the ROC curve, for labels of 0 and 1. It counts the rows' weights."""
        return WeightedMetric(roc_auc, labels, scores)

    def weighted(self, weights: tf.Tensor | None) -> "Metric":
        """What is computed on a batch whose rows have these weights."""
        return self


class WeightedMetric(Metric):
    """A Metric whose function also gets each entry's weight as `weights`, unless all are 1.

    An entry is a row or, with a `mask`, each place of that mask which is true.
    """

    def __init__(
        self, function: Callable[..., float], *tensors: tf.Tensor, mask: tf.Tensor | None = None
    ) -> None:
        super().__init__(function, *tensors)
        self._mask = mask

    def weighted(self, weights: tf.Tensor | None) -> Metric:
        tensors = list(self.tensors)
        if self._mask is not None:
            places = tf.where(self._mask)
            tensors = [tf.gather_nd(tensor, places) for tensor in tensors]
            weights = None if weights is None else tf.gather(weights, places[:, 0])
        if weights is None:
            return Metric(self.function, *tensors)
        return Metric(
            lambda *arrays: self.function(*arrays[1:], weights=arrays[0]), weights, *tensors
        )


def roc_auc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The chance that a positive outscores a negative, a tie counting as half."""
    positive = labels.ravel() > 0
    counts = 1 if weights is None else np.repeat(weights, positive.size // max(len(weights), 1))
    _, level = np.unique(scores.ravel(), return_inverse=True)
    positives = np.bincount(level, weights=positive * counts)
    negatives = np.bincount(level, weights=~positive * counts)
    pairs = positives.sum() * negatives.sum()
    if pairs == 0:
        return math.nan
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / pairs)
