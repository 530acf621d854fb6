"""Turns what a model gave for each batch into scores: of all the rows, and of each slice."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.result import slice_name
from trainer.sources.bound import BoundSource

# A value is common if it has this share of the rows, or this many.
_COMMON_SHARE, _COMMON_ROWS = 0.01, 100
_MOST_SLICES = 50


class Tally:
    """Collects the batches of one source, in the order of its rows.

    `metrics` has each name, with None for a mean of one value a row. The losses have their weights
    already. They are divided by the sum of the weights, unless they are a `mean_over_rows`.
    """

    def __init__(
        self, source: BoundSource, metrics: Mapping[str, Metric | None], *, mean_over_rows: bool
    ) -> None:
        self._source = source
        self._metrics = metrics
        self._mean_over_rows = mean_over_rows
        self._weights: list[np.ndarray] = []
        self._batches: dict[str, list[list[np.ndarray]]] = collections.defaultdict(list)
        self._rows = 0

    def add(self, values: Mapping[str, list[np.ndarray]], weights: np.ndarray) -> None:
        """Takes a batch: for each metric, its one vector or the values of its `tensors`."""
        for name, metric in self._metrics.items():
            arrays = values[name]
            if metric and metric.rows is not None:
                arrays[-1] = arrays[-1] + self._rows
            self._batches[name].append(arrays)
        self._weights.append(weights)
        self._rows += len(weights)

    def scores(self, slices: Sequence[str]) -> dict[str, float]:
        weights = np.concatenate(self._weights).astype(np.float64)
        arrays = {name: self._joined(name) for name in self._metrics}
        scores = self._scores_of(arrays, weights, None)
        for column, value, is_inside in self._slices(slices):
            own = self._scores_of(arrays, weights, is_inside)
            scores |= {slice_name(name, column, value): score for name, score in own.items()}
        return scores

    def _joined(self, name: str) -> list[np.ndarray]:
        return [np.concatenate(each) for each in zip(*self._batches.pop(name), strict=True)]

    def _slices(self, columns: Sequence[str]) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yields each column and common value, commonest first, and which rows have that value."""
        for column in columns:
            codes, values = self._source.column(column)
            counts = np.bincount(codes[codes >= 0], minlength=len(values))
            is_common = counts >= min(_COMMON_SHARE * self._rows, _COMMON_ROWS)
            common = sorted(np.flatnonzero(is_common), key=lambda c: (-counts[c], values[c]))
            for code in common[:_MOST_SLICES]:
                yield column, values[code], codes == code

    def _scores_of(
        self,
        arrays: Mapping[str, list[np.ndarray]],
        weights: np.ndarray,
        is_inside: np.ndarray | None,
    ) -> dict[str, float]:
        scores = {}
        own_weights = weights if is_inside is None else weights[is_inside]
        for name, metric in self._metrics.items():
            if metric and metric.is_by_batch and is_inside is not None:
                continue
            if metric:
                scores[name] = self._computed(name, metric, arrays[name], weights, is_inside)
                continue
            (values,) = arrays[name]
            self._check_length(name, values)
            values = values if is_inside is None else values[is_inside]
            total = values.sum(dtype=np.float64) if name == "loss" else values @ own_weights
            count = len(values) if name == "loss" and self._mean_over_rows else own_weights.sum()
            scores[name] = float(total / count) if count else math.nan
        return {**scores, "examples": len(own_weights)}

    def _computed(
        self,
        name: str,
        metric: Metric,
        fetched: list[np.ndarray],
        weights: np.ndarray,
        is_inside: np.ndarray | None,
    ) -> float:
        rows: np.ndarray | slice = slice(None)
        if metric.rows is not None:
            *fetched, rows = fetched
        elif metric.weighted or metric.columns or is_inside is not None:
            for values in fetched:
                self._check_length(name, values)
        tensors = iter(fetched)
        arrays = [
            self._groups(each)[rows] if isinstance(each, str) else next(tensors)
            for each in metric.arrays
        ]
        kept = slice(None) if is_inside is None else is_inside[rows]
        keywords = {"weights": weights[rows][kept]} if metric.weighted else {}
        return float(metric.function(*(values[kept] for values in arrays), **keywords))

    def _groups(self, column: str) -> np.ndarray:
        """A number for each value. Rows that have none are not alike, so each gets its own."""
        codes = self._source.column(column).codes
        return np.where(codes < 0, -1 - np.arange(len(codes)), codes)

    def _check_length(self, name: str, values: np.ndarray) -> None:
        if len(values) != self._rows:
            raise ConfigError(
                f"The model's {name} has {len(values)} values for {self._rows} examples. "
                "Return one value for each example."
            )
