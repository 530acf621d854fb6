"""Rows from a function that returns a tf.data.Dataset."""

import concurrent.futures
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError, DataError
from trainer.schema import LENGTH_SUFFIX, Feature, Label, Schema
from trainer.sources.base import Locality, Rows, Source, as_rows

T = TypeVar("T")
_log = logging.getLogger(__name__)

_CHUNK_ROWS = 256
_LABEL, _WEIGHT, _NAMED = "label", "weight", "label/"
# An element's features, and its labels and weight under the names above.
_Pair: TypeAlias = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]
_RECENT_BYTES = 64 << 20


class DatasetSource(Source):
    """Reads `function()` from start to end once an epoch; the dataset does its own shuffling.

    Elements are features, (features, labels) or (features, labels, weight). `batched` says whether
    they are batches, where their shapes do not.
    `rows` is an epoch's length, which is otherwise counted.
    """

    def __init__(
        self, function: Callable[[], Any], *, rows: int | None = None, batched: bool | None = None
    ) -> None:
        if not callable(function):
            raise ConfigError(
                f"DatasetSource.function is {function!r}. Give a function that returns a "
                "tf.data.Dataset: in gin, @input_fn with no parentheses."
            )
        self._function = function
        self._rows = checks.optional_whole("DatasetSource.rows", rows)
        self._batched = (
            batched if batched is None else checks.boolean("DatasetSource.batched", batched)
        )
        self._reader: _Reader | None = None
        # Callers may be inside a graph. A thread of its own keeps the dataset in eager mode.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "dataset")

    def __len__(self) -> int:
        return int(self._with_reader(_Reader.count))

    def read(self, indices: np.ndarray) -> Rows:
        return self._with_reader(lambda reader: reader.read(np.asarray(indices)))

    def _describe(self) -> Schema:
        return self._with_reader(lambda reader: reader.schema)

    def _locality(self) -> Locality:
        return Locality(shuffle=False)

    def _with_reader(self, action: Callable[["_Reader"], Any]) -> Any:
        def run() -> Any:
            with tf.device("/CPU:0"):
                if self._reader is None:
                    self._reader = _Reader(self._open(), self._rows, self._batched)
                return action(self._reader)

        try:
            return self._thread.submit(run).result()
        except tf.errors.OpError as error:
            place = f" after row {self._reader.position}" if self._reader else ""
            raise DataError(
                f"DatasetSource's dataset failed{place}: {error.message} Repair the data or the "
                "function, then run again to resume."
            ) from error

    def _open(self) -> tf.data.Dataset:
        dataset = self._function()
        if not isinstance(dataset, tf.data.Dataset):
            raise ConfigError(
                f"DatasetSource's function returned a {type(dataset).__name__}. Return a "
                "tf.data.Dataset from it."
            )
        return dataset


class _Reader:
    """Serves positions from one pass over a dataset, and begins another when it must go back."""

    def __init__(self, dataset: tf.data.Dataset, rows: int | None, batched: bool | None) -> None:
        if rows is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ConfigError(
                "DatasetSource's dataset never ends. Remove .repeat(), since the trainer counts "
                "epochs, or give an epoch's length in DatasetSource.rows."
            )
        dataset = dataset.map(_as_pair)
        if _looks_batched(dataset.element_spec) if batched is None else batched:
            dataset = dataset.unbatch()
        self.schema = _schema(*dataset.element_spec)
        self._rows = rows
        if rows is None and dataset.cardinality() >= 0:
            self._rows = int(dataset.cardinality())
        self._dataset = dataset.map(self._with_lengths).padded_batch(_CHUNK_ROWS).prefetch(2)
        self._iterator: Any = None
        self._recent: dict[int, _Pair] = {}
        self._last_read = 0
        self.position = 0

    def count(self) -> int:
        if self._rows is None:
            _log.info("Counting the dataset's rows. Setting DatasetSource.rows saves this pass.")
            self._rows = sum(len(next(iter(chunk.values()))) for chunk, _ in self._dataset)
        return self._rows

    def read(self, indices: np.ndarray) -> Rows:
        chunks = indices // _CHUNK_ROWS
        cuts = np.flatnonzero((np.diff(chunks) != 0) | (np.diff(indices) < 0)) + 1
        pieces = [self._read_in_chunk(run) for run in np.split(indices, cuts)]
        features = {name: _join([piece[name] for piece, _ in pieces]) for name in pieces[0][0]}
        targets = {key: _join([piece[key] for _, piece in pieces]) for key in pieces[0][1]}
        return as_rows(features, _labels(targets), targets.get(_WEIGHT))

    def _read_in_chunk(self, indices: np.ndarray) -> _Pair:
        chunk = int(indices[0]) // _CHUNK_ROWS
        # A long step back is a new epoch, which the dataset may want to shuffle anew.
        new_epoch = self._last_read - indices[0] > self.count() // 2
        forgotten = chunk * _CHUNK_ROWS < self.position and chunk not in self._recent
        if self._iterator is None or new_epoch or forgotten:
            self._iterator, self._recent, self.position = iter(self._dataset), {}, 0
        while self.position <= indices[-1]:
            self._advance()
        self._last_read = int(indices[-1])
        features, labels = self._recent[chunk]
        within = indices % _CHUNK_ROWS
        taken = {name: values[within] for name, values in features.items()}
        return taken, {key: values[within] for key, values in labels.items()}

    def _advance(self) -> None:
        element = next(self._iterator, None)
        if element is None:
            raise DataError(
                f"DatasetSource's dataset ended after {self.position} rows, where {self._rows} "
                "were expected. Make every pass the same length, or lower DatasetSource.rows."
            )
        features, labels = tf.nest.map_structure(lambda tensor: tensor.numpy(), element)
        self._recent[self.position // _CHUNK_ROWS] = features, labels
        self.position += len(next(iter(features.values())))
        size = sum(array.nbytes for array in tf.nest.flatten((features, labels)))
        while len(self._recent) > max(2, _RECENT_BYTES // max(size, 16 << 10)):
            del self._recent[next(iter(self._recent))]

    def _with_lengths(self, features: dict[str, tf.Tensor], label: Any) -> Any:
        lengths = {
            name + LENGTH_SUFFIX: tf.shape(value)[0]
            for name, value in features.items()
            if self.schema.features[name].is_sequence
        }
        return {**lengths, **features}, label


def _as_pair(*element: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """An element as named features, and a dict of whichever labels and weight it has."""
    if len(element) > 3:
        raise DataError(
            f"DatasetSource's elements have {len(element)} parts. Give features, (features, "
            "labels) or (features, labels, weight), with anything else among the features."
        )
    inputs, labels, weight = [*element, None, None][:3]
    features = inputs if isinstance(inputs, Mapping) else {"inputs": inputs}
    named = (
        {_NAMED + n: v for n, v in labels.items()}
        if isinstance(labels, Mapping)
        else {_LABEL: labels}
    )
    label = {key: value for key, value in {**named, _WEIGHT: weight}.items() if value is not None}
    for name, value in [*features.items(), *label.items()]:
        if not isinstance(value, tf.Tensor) or value.shape.rank is None:
            raise DataError(
                f"DatasetSource's {name!r} is {value!r}. Give dense tensors of known rank: see "
                "tf.ensure_shape, tf.sparse.to_dense and RaggedTensor.to_tensor."
            )
    return dict(features), label


def _looks_batched(specs: tuple[dict[str, Any], dict[str, Any]]) -> bool:
    """A label has a fixed shape, so an open first axis there can only be a batch."""
    features, label = specs
    if not label and len(features) == 1 and next(iter(features.values())).shape.rank == 1:
        return False
    return all(spec.shape.as_list()[:1] == [None] for spec in (label or features).values())


def _schema(features: dict[str, tf.TensorSpec], label: dict[str, tf.TensorSpec]) -> Schema:
    def describe(name: str, spec: tf.TensorSpec, open_axes: int) -> Feature:
        shape = tuple(spec.shape.as_list())
        if None in shape[open_axes:]:
            raise DataError(
                f"DatasetSource's {name!r} has the shape {shape}. Only a feature's first axis "
                "may vary: fix the others with tf.ensure_shape, or check DatasetSource.batched."
            )
        return Feature(
            dtype="float32" if spec.dtype == tf.float64 else spec.dtype.name, shape=shape
        )

    described = {name: describe(name, spec, 1) for name, spec in features.items()}
    for name in [name for name, feature in described.items() if feature.is_sequence]:
        described[name + LENGTH_SUFFIX] = Feature(dtype="int32")
    labels = {
        n: Label(feature=describe(n or _LABEL, spec, 0)) for n, spec in _labels(label).items()
    }
    return Schema.of(described, labels)


def _labels(targets: Mapping[str, T]) -> dict[str | None, T]:
    found = ((key, value) for key, value in targets.items() if key != _WEIGHT)
    return {None if key == _LABEL else key.removeprefix(_NAMED): value for key, value in found}


def _join(arrays: list[Any]) -> np.ndarray:
    """Concatenates rows whose sequences were padded to different lengths."""
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    first = arrays[0]
    shape = (sum(map(len, arrays)), max(array.shape[1] for array in arrays), *first.shape[2:])
    joined = np.full(shape, b"" if first.dtype == object else 0, first.dtype)
    start = 0
    for array in arrays:
        joined[start : start + len(array), : array.shape[1]] = array
        start += len(array)
    return joined
