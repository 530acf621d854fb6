"""Metrics that are not means, computed exactly over a whole evaluation set."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf


class Metric:
    """Gathers `tensors`, one entry an example, over the whole set, and calls `function` on them."""

    def __init__(self, function: Callable[..., float], *tensors: tf.Tensor) -> None:
        self.function = function
        self.tensors = tensors

    @classmethod
    def auc(cls, labels: tf.Tensor, scores: tf.Tensor) -> "Metric":
        """The area under the ROC curve, for labels of 0 and 1."""
        return cls(roc_auc, labels, scores)


def roc_auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive outscores a negative, a tie counting as half."""
    positive = labels.ravel() > 0
    _, level = np.unique(scores.ravel(), return_inverse=True)
    positives = np.bincount(level, weights=positive)
    negatives = np.bincount(level, weights=~positive)
    pairs = positives.sum() * negatives.sum()
    if pairs == 0:
        return math.nan
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / pairs)
