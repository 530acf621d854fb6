"""Metrics that are not means, computed exactly over a whole evaluation set."""

import copy
import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from trainer.base import checks

# Keeps a probability of exactly 0 or 1 from making the log loss infinite.
_LEAST_PROBABILITY = 1e-7


class Metric:
    """A metric that `function` computes from `arrays`, gathered over the whole evaluation set.

    Each array is a tensor with one entry for each example. Or it is the name of a column, which
    gives a number for each of that column's values. With `weighted`, the function also gets the
    rows' weights as `weights`. They are all 1 if the data has none.
    """

    def __init__(
        self, function: Callable[..., float], *arrays: tf.Tensor | str, weighted: bool = False
    ) -> None:
        self.function = function
        self.arrays = arrays
        self.weighted = checks.boolean("Metric's weighted", weighted)
        # Each entry's row in its batch, where entries are not rows.
        self.rows: tf.Tensor | None = None
        self.is_by_batch = False

    @classmethod
    def of_batches(cls, function: Callable[..., float], *tensors: tf.Tensor) -> "Metric":
        """One whose arrays have an entry for each batch, so that no slice has it."""
        metric = cls(function, *(tensor[None] for tensor in tensors))
        metric.is_by_batch = True
        return metric

    @classmethod
    def auc(cls, labels: tf.Tensor, scores: tf.Tensor) -> "Metric":
        """The area under the ROC curve, for labels of 0 and 1."""
        return cls(roc_auc, labels, scores, weighted=True)

    @classmethod
    def gauc(cls, labels: tf.Tensor, scores: tf.Tensor, groups: tf.Tensor | str) -> "Metric":
        """The AUC within each group, weighted by its rows. Groups of one class are left out."""
        return cls(grouped_auc, labels, scores, groups, weighted=True)

    @classmethod
    def ndcg(
        cls, labels: tf.Tensor, scores: tf.Tensor, groups: tf.Tensor | str, k: int
    ) -> "Metric":
        """The mean nDCG of the `k` best rows, over the groups that have a label above 0."""
        function = functools.partial(mean_ndcg, k=checks.whole("Metric.ndcg's k", k))
        return cls(function, labels, scores, groups, weighted=True)

    @classmethod
    def calibration(cls, labels: tf.Tensor, probabilities: tf.Tensor) -> "Metric":
        """The mean prediction over the mean label."""
        return cls(calibration, labels, probabilities, weighted=True)

    @classmethod
    def normalized_entropy(cls, labels: tf.Tensor, probabilities: tf.Tensor) -> "Metric":
        """The log loss, over that of always predicting the mean label."""
        return cls(normalized_entropy, labels, probabilities, weighted=True)

    @property
    def tensors(self) -> list[tf.Tensor]:
        """What it needs of each batch: its arrays that are tensors, and then any `rows`."""
        given = [array for array in self.arrays if not isinstance(array, str)]
        return given if self.rows is None else [*given, self.rows]

    @property
    def columns(self) -> list[str]:
        return [array for array in self.arrays if isinstance(array, str)]

    def mapped(self, change: Callable[[tf.Tensor], tf.Tensor]) -> "Metric":
        """The same metric, of what `change` makes of each of its arrays' tensors."""
        other = copy.copy(self)
        other.arrays = tuple(a if isinstance(a, str) else change(a) for a in self.arrays)
        return other

    def masked(self, mask: tf.Tensor | None) -> "Metric":
        """The same metric, with an entry for each place where `mask` is true."""
        if mask is None:
            return self
        places = tf.where(mask)
        other = self.mapped(lambda tensor: tf.gather_nd(tensor, places))
        other.rows = places[:, 0]
        return other


def roc_auc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The chance that a positive outscores a negative, a tie counting as half."""
    positive = labels.ravel() > 0
    counts = 1 if weights is None else _for_each_entry(weights, labels)
    _, level = np.unique(scores.ravel(), return_inverse=True)
    positives = np.bincount(level, weights=positive * counts)
    negatives = np.bincount(level, weights=~positive * counts)
    pairs = positives.sum() * negatives.sum()
    if pairs == 0:
        return math.nan
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / pairs)


def grouped_auc(
    labels: np.ndarray, scores: np.ndarray, groups: np.ndarray, weights: np.ndarray
) -> float:
    """The mean of each group's `roc_auc`, in which a group counts as much as its rows weigh."""
    ranking = _Ranking(labels, scores, groups, weights)
    is_positive = ranking.labels > 0
    positives = np.bincount(ranking.ties, ranking.weights * is_positive)
    negatives = np.bincount(ranking.ties, ranking.weights * ~is_positive)
    group_of_tie = ranking.groups[np.flatnonzero(np.diff(ranking.ties, prepend=-1))]
    all_positives = np.bincount(group_of_tie, positives)
    all_negatives = np.bincount(group_of_tie, negatives)
    in_earlier_groups = np.cumsum(all_positives) - all_positives
    above = np.cumsum(positives) - positives / 2 - in_earlier_groups[group_of_tie]
    ordered_pairs = np.bincount(group_of_tie, negatives * above)
    pairs = all_positives * all_negatives
    return _mean_ratio(ordered_pairs, pairs, all_positives + all_negatives)


def mean_ndcg(
    labels: np.ndarray, scores: np.ndarray, groups: np.ndarray, weights: np.ndarray, k: int
) -> float:
    """The mean of each group's nDCG, in which a group counts as much as its average row weighs.

    A row's gain is its label. Rows with equal scores share the places that they take.
    """
    gains = np.maximum(labels.astype(np.float64), 0)
    found, ideal = (_Ranking(gains, order, groups, weights) for order in (scores, gains))
    mean_weights = np.bincount(found.groups, found.weights) / np.bincount(found.groups)
    return _mean_ratio(found.discounted_gains(k), ideal.discounted_gains(k), mean_weights)


def calibration(labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> float:
    weights = _for_each_entry(weights, labels)
    expected, actual = weights @ probabilities.ravel(), weights @ labels.ravel()
    return float(expected / actual) if actual else math.nan


def normalized_entropy(labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> float:
    weights, truth = _for_each_entry(weights, labels), labels.ravel().astype(np.float64)
    positives, negatives = weights @ truth, weights @ (1 - truth)
    if not (positives > 0 and negatives > 0):
        return math.nan
    chances = np.clip(
        probabilities.ravel().astype(np.float64), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY
    )
    likelihood = weights @ (truth * np.log(chances) + (1 - truth) * np.log1p(-chances))
    rate = positives / (positives + negatives)
    return float(likelihood / (positives * np.log(rate) + negatives * np.log1p(-rate)))


class _Ranking:
    """The rows that have weight, group by group, with each group's highest score first.

    `groups` numbers the groups from 0. `ties` numbers the runs of equal scores within them.
    """

    def __init__(
        self, labels: np.ndarray, scores: np.ndarray, groups: np.ndarray, weights: np.ndarray
    ) -> None:
        weights = _for_each_entry(weights, labels)
        kept = np.flatnonzero(weights)
        _, numbers = np.unique(_for_each_entry(groups, labels)[kept], return_inverse=True)
        scores = scores.ravel()[kept].astype(np.float64)
        order = np.lexsort((-scores, numbers))
        self.groups, scores = numbers[order], scores[order]
        self.labels, self.weights = labels.ravel()[kept[order]], weights[kept[order]]
        starts_tie = np.ones(len(order), bool)
        starts_tie[1:] = (self.groups[1:] != self.groups[:-1]) | (scores[1:] != scores[:-1])
        self.ties = np.cumsum(starts_tie) - 1

    def discounted_gains(self, k: int) -> np.ndarray:
        """Each group's DCG of its first `k` places."""
        places = np.arange(len(self.groups)) - np.searchsorted(self.groups, self.groups)
        discounts = np.where(places < k, 1 / np.log2(places + 2), 0)
        shared = np.bincount(self.ties, discounts) / np.bincount(self.ties)
        return np.bincount(self.groups, self.labels * shared[self.ties])


def _for_each_entry(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Repeats each row's value for each of its labels, where a row has several."""
    return np.repeat(values.ravel(), labels.size // max(values.size, 1))


def _mean_ratio(numerators: np.ndarray, denominators: np.ndarray, weights: np.ndarray) -> float:
    """The weighted mean of the ratios that are defined."""
    defined = denominators > 0
    if not defined.any():
        return math.nan
    return float(np.average(numerators[defined] / denominators[defined], weights=weights[defined]))
