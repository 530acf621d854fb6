"""Rows held in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.errors import DataError
from trainer.sources.base import Rows, Source


class ArraySource(Source):
    """Wraps a dict of arrays, and labels or None. Uneven lists are variable-length sequences."""

    def __init__(self, features: Mapping[str, Any], labels: Any = None) -> None:
        if not isinstance(features, Mapping) or not features:
            raise DataError(
                f"ArraySource's features are a {type(features).__name__} with no named arrays. "
                "Give a dict, such as {'pixels': x}."
            )
        self._features = {name: _as_array(name, values) for name, values in features.items()}
        self._labels = None if labels is None else _as_array("labels", labels)
        counts = {f"feature {name!r}": len(values) for name, values in self._features.items()}
        if self._labels is not None:
            counts["labels"] = len(self._labels)
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise DataError(f"ArraySource's arrays differ in rows: {listed}. Make them equal.")

    def __len__(self) -> int:
        return len(next(iter(self._features.values())))

    def read(self, indices: np.ndarray) -> Rows:
        features = {name: values.take(indices, axis=0) for name, values in self._features.items()}
        return features, None if self._labels is None else self._labels.take(indices, axis=0)


def _as_array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.fromiter((np.asarray(row) for row in values), object, len(values))
    if array.ndim == 0:
        raise DataError(f"ArraySource's {name!r} is one value. Give an array with one entry a row.")
    # `take` would copy a strided array whole on every read.
    return np.ascontiguousarray(array)
