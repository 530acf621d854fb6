"""Rows held in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from trainer.errors import DataError
from trainer.sources.base import Rows, Source, as_rows


class ArraySource(Source):
    """Rows from a dict of arrays. `labels` is an array, a dict of them or None.

    A feature that is a list of uneven lists is a variable-length sequence.
    """

    def __init__(
        self,
        features: Mapping[str, npt.ArrayLike],
        labels: npt.ArrayLike | Mapping[str, npt.ArrayLike] | None = None,
        weights: npt.ArrayLike | None = None,
    ) -> None:
        if not isinstance(features, Mapping) or not features:
            raise DataError(
                f"ArraySource's features are a {type(features).__name__} with no named arrays. "
                "Give a dict, such as {'pixels': x}."
            )
        self._features = {name: _as_array(name, values) for name, values in features.items()}
        self._labels: dict[str | None, np.ndarray] = {}
        if isinstance(labels, Mapping):
            self._labels = {name: _as_array(name, values) for name, values in labels.items()}
        elif labels is not None:
            self._labels = {None: _as_array("labels", labels)}
        self._weights = None if weights is None else _as_array("weights", weights)
        counts = {f"feature {name!r}": len(values) for name, values in self._features.items()}
        counts |= {f"label {n!r}" if n else "labels": len(v) for n, v in self._labels.items()}
        if self._weights is not None:
            counts["weights"] = len(self._weights)
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise DataError(f"ArraySource's arrays differ in rows: {listed}. Make them equal.")

    def __len__(self) -> int:
        return len(next(iter(self._features.values())))

    def read(self, indices: np.ndarray) -> Rows:
        features = {name: values.take(indices, axis=0) for name, values in self._features.items()}
        labels = {name: values.take(indices, axis=0) for name, values in self._labels.items()}
        return as_rows(features, labels, None if self._weights is None else self._weights[indices])


def _as_array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.fromiter((np.asarray(row) for row in values), object, len(values))
    if array.ndim == 0:
        raise DataError(f"ArraySource's {name!r} is one value. Give an array with one entry a row.")
    # `take` would copy a strided array whole on every read.
    return np.ascontiguousarray(array)
