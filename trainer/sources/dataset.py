"""Rows from a function that returns a tf.data.Dataset."""

import concurrent.futures
import copy
import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError, DataError
from trainer.schema import LENGTH_SUFFIX, Feature, Label, Schema, with_lengths
from trainer.sources.base import Locality, Rows, Source, as_rows
from trainer.sources.chunks import concatenate_padded
from trainer.sources.dataset_graph import DatasetGraph

T = TypeVar("T")
_log = logging.getLogger(__name__)

_CHUNK_ROWS = 256
_LABEL, _WEIGHT, _NAMED = "label", "weight", "label/"
# An element's features, and its labels and weight under the names above.
_Pair: TypeAlias = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]
_Tensors: TypeAlias = dict[str, tf.Tensor]
_RECENT_BYTES = 64 << 20
# A stream is known by its first rows: this many chunks, or fewer if they fill _RECENT_BYTES.
_DIGEST_CHUNKS = 32


@dataclasses.dataclass(frozen=True)
class _RunKey:
    """What fixes the order of a run's rows.

    A run that stored no digest `counts_iterators`: its epochs are those of one dataset's iterators
    in turn, with the seeds that the dataset was given.
    """

    seed: int = 0
    digest: str | None = None
    counts_iterators: bool = False


class DatasetSource(Source):
    """Reads `function()` from start to end once an epoch; the dataset does its own shuffling.

    Elements are features, (features, labels) or (features, labels, weight). `batched` says whether
    they are batches, where their shapes do not. `rows` is an epoch's length, which is otherwise
    counted. With `verify` off, a stream that does not repeat itself may be resumed or shared.
    """

    def __init__(
        self,
        function: Callable[[], tf.data.Dataset],
        *,
        rows: int | None = None,
        batched: bool | None = None,
        verify: bool = True,
    ) -> None:
        if not callable(function):
            raise ConfigError(
                f"DatasetSource.function is {function!r}. Give a function that returns a "
                "tf.data.Dataset: in gin, @input_fn with no parentheses."
            )
        rows = checks.optional_whole("DatasetSource.rows", rows)
        if batched is not None:
            checks.boolean("DatasetSource.batched", batched)
        self._verifies = checks.boolean("DatasetSource.verify", verify)
        self._stream = functools.cache(lambda: _Stream(function, rows, batched))
        self._reader = _Reader(_RunKey(), self._verifies)
        # Callers may be inside a graph. A thread of its own keeps the dataset in eager mode.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "dataset")

    def __len__(self) -> int:
        return self._eagerly(_Stream.count)

    def read(self, indices: np.ndarray) -> Rows:
        """Returns the rows at these positions. Those past the first epoch's are in later epochs."""
        return self._eagerly(lambda stream: self._reader.read(stream, np.asarray(indices)))

    def digest(self, seed: int) -> str:
        """Returns a hash of the first rows, which a new run records to know its stream again."""
        return self._eagerly(lambda stream: stream.digest(_RunKey(seed)))

    def in_run(self, seed: int, digest: str | None) -> "DatasetSource":
        """Returns the same source, as the run that has this seed and this digest reads it."""
        other = copy.copy(self)
        run = _RunKey(seed, digest, counts_iterators=digest is None)
        vars(other)["_reader"] = _Reader(run, self._verifies)
        return other

    def infer_schema(self) -> Schema:
        return self._eagerly(lambda stream: stream.schema)

    def read_locality(self) -> Locality:
        return Locality(shuffle=False)

    def _eagerly(self, action: Callable[["_Stream"], T]) -> T:
        """Runs an action on the dataset's own thread. The first one opens the stream."""

        def run() -> T:
            with tf.device("/CPU:0"):
                return action(self._stream())

        try:
            return self._thread.submit(run).result()
        except tf.errors.OpError as error:
            place = f" after row {self._reader.position}" if self._reader.position else ""
            raise DataError(
                f"DatasetSource's dataset failed{place}: {error.message} Repair the data or the "
                "function, then run again to resume."
            ) from error


class _Stream:
    """A dataset as epochs of rows, each of which comes in chunks."""

    def __init__(
        self, function: Callable[[], tf.data.Dataset], rows: int | None, batched: bool | None
    ) -> None:
        self._function, self._rows, self._batched = function, rows, batched
        dataset = function()
        if not isinstance(dataset, tf.data.Dataset):
            raise ConfigError(
                f"DatasetSource's function returned a {type(dataset).__name__}. Return a "
                "tf.data.Dataset from it."
            )
        self._graph = DatasetGraph(dataset)
        if self._rows is None and self._graph.is_endless:
            raise ConfigError(
                "DatasetSource's dataset never ends. Remove .repeat(), since the trainer counts "
                "epochs, or give an epoch's length in DatasetSource.rows."
            )
        if self._batched is None:
            self._batched = _is_batched(dataset.map(_as_pair).element_spec, self._graph)
        elements = self._unbatched(dataset)
        self.schema = _schema(*elements.element_spec)
        # Whether a pass that is longer than an epoch is meant to be.
        self.may_go_on = self._rows is not None and self._graph.may_be_endless
        if self._rows is None and elements.cardinality() >= 0:
            self._rows = int(elements.cardinality())
        self._needs_counting = self._rows is None

    def count(self) -> int:
        if self._rows is None:
            _log.info("Counting the dataset's rows. Setting DatasetSource.rows saves this pass.")
            self._rows = sum(map(_length, self.chunks(_RunKey(), 0)))
        return self._rows

    def chunks(self, run: _RunKey, epoch: int) -> Iterator[_Pair]:
        """Begins a new pass over one epoch."""
        if self._graph.is_known:
            rows = self._unbatched(self._graph.of_epoch(run.seed, epoch, run.counts_iterators))
            counts_iterators = run.counts_iterators and self._graph.is_random
        else:
            rows, counts_iterators = self._unbatched(self._function()), True
        # A seeded shuffle moves on with each iterator, and one may have counted the rows.
        if counts_iterators:
            for _ in range(epoch + 1 if self._needs_counting else epoch):
                iter(rows)
        options = tf.data.Options()
        options.deterministic = True
        chunks = rows.map(self._with_lengths).padded_batch(_CHUNK_ROWS).prefetch(2)
        return chunks.with_options(options).as_numpy_iterator()

    def digest(self, run: _RunKey) -> str:
        """Returns a hash of the first rows of the first epoch."""
        digest, size = hashlib.blake2b(digest_size=16), 0
        for chunk in itertools.islice(self.chunks(run, 0), _DIGEST_CHUNKS):
            for array in tf.nest.flatten(chunk):
                data = b"\0".join(array.flat) if array.dtype == object else array.tobytes()
                digest.update(data)
                size += len(data)
            if size >= _RECENT_BYTES:
                break
        return digest.hexdigest()

    def _unbatched(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        pairs = dataset.map(_as_pair)
        return pairs.unbatch() if self._batched else pairs

    def _with_lengths(self, features: _Tensors, label: _Tensors) -> tuple[_Tensors, _Tensors]:
        lengths = {
            name + LENGTH_SUFFIX: tf.shape(value)[0]
            for name, value in features.items()
            if self.schema.features[name].is_sequence
        }
        return {**lengths, **features}, label


class _Reader:
    """Serves positions from a pass over one epoch, and begins another when it must go back."""

    def __init__(self, run: _RunKey, verifies: bool) -> None:
        self._run = run
        self._is_trusted = not verifies
        self._epoch: int | None = None
        self._chunks: Iterator[_Pair] = iter(())
        self._recent: dict[int, _Pair] = {}
        # How many rows of the pass have been taken from the dataset, and handed out.
        self.position = self._served = 0

    def read(self, stream: _Stream, positions: np.ndarray) -> Rows:
        epochs, places = np.divmod(positions, stream.count())
        turns = (np.diff(epochs) != 0) | (np.diff(places // _CHUNK_ROWS) != 0)
        starts = [0, *(np.flatnonzero(turns) + 1)]
        runs = zip(epochs[starts], np.split(places, starts[1:]), strict=True)
        pieces = [self._read_in_chunk(stream, int(epoch), run) for epoch, run in runs]
        features, targets = map(concatenate_padded, zip(*pieces, strict=True))
        return as_rows(features, _labels(targets), targets.get(_WEIGHT))

    def _read_in_chunk(self, stream: _Stream, epoch: int, places: np.ndarray) -> _Pair:
        chunk = int(places[0]) // _CHUNK_ROWS
        is_forgotten = chunk * _CHUNK_ROWS < self.position and chunk not in self._recent
        if epoch != self._epoch or is_forgotten:
            self._epoch, self._chunks, self._recent = None, iter(()), {}
            self.position = self._served = 0
        # Rows that are passed over were trained from another pass, here or in another process.
        if places[0] > self._served or (np.diff(places) > 1).any():
            self._verify(stream)
        if self._epoch is None:
            self._epoch, self._chunks = epoch, stream.chunks(self._run, epoch)
        while self.position <= places.max():
            self._advance(stream)
        self._served = max(self._served, int(places.max()) + 1)
        features, labels = self._recent[chunk]
        within = places % _CHUNK_ROWS
        taken = {name: values[within] for name, values in features.items()}
        return taken, {key: values[within] for key, values in labels.items()}

    def _verify(self, stream: _Stream) -> None:
        """Refuses a dataset whose passes differ, the first time that it matters."""
        if self._is_trusted:
            return
        # Twice, since a generator may give the same first pass in each process, and no other.
        digests = {stream.digest(self._run), stream.digest(self._run)}
        if len(digests) > 1 or self._run.digest not in (None, *digests):
            raise DataError(
                "DatasetSource's dataset does not repeat itself: its first rows differ from one "
                "pass or process to another, so resuming it or sharing it among workers would skip "
                "some rows and repeat others. Restore the data if it has changed. In a new run, "
                "shuffle and draw with TensorFlow's ops, which the trainer seeds, and not in "
                "Python. If the rows keep their order, set DatasetSource.verify = False."
            )
        self._is_trusted = True

    def _advance(self, stream: _Stream) -> None:
        """Takes the next chunk of the pass, and checks the pass's length."""
        rows, chunk = stream.count(), next(self._chunks, None)
        if chunk is None:
            raise DataError(
                f"DatasetSource's dataset ended after {self.position} rows, where {rows} were "
                "expected. Make every pass the same length, and check DatasetSource.rows."
            )
        self._recent[self.position // _CHUNK_ROWS] = chunk
        self.position += _length(chunk)
        must_end = self.position >= rows and not stream.may_go_on
        if must_end and (self.position > rows or next(self._chunks, None)):
            raise DataError(
                f"DatasetSource's dataset has more than the {rows} rows that were expected, and "
                "the rest would be lost. Make every pass the same length, and check "
                "DatasetSource.rows. To use only these, end the dataset with .take()."
            )
        size = sum(array.nbytes for array in tf.nest.flatten(chunk))
        while len(self._recent) > max(2, _RECENT_BYTES // max(size, 16 << 10)):
            del self._recent[next(iter(self._recent))]


def _length(chunk: _Pair) -> int:
    return len(next(iter(chunk[0].values())))


def _as_pair(*element: tf.Tensor | _Tensors) -> tuple[_Tensors, _Tensors]:
    """Returns an element as named features, and a dict of whichever labels and weight it has."""
    if len(element) > 3:
        raise DataError(
            f"DatasetSource's elements have {len(element)} parts. Give features, (features, "
            "labels) or (features, labels, weight), with anything else among the features."
        )
    inputs, labels, weight = [*element, None, None][:3]
    features = inputs if isinstance(inputs, Mapping) else {"inputs": inputs}
    named = {_LABEL: labels}
    if isinstance(labels, Mapping):
        named = {_NAMED + name: value for name, value in labels.items()}
    label = {key: value for key, value in {**named, _WEIGHT: weight}.items() if value is not None}
    for name, value in [*features.items(), *label.items()]:
        if not isinstance(value, tf.Tensor) or value.shape.rank is None:
            raise DataError(
                f"DatasetSource's {name!r} is {value!r}. Give dense tensors of known rank: see "
                "tf.ensure_shape, tf.sparse.to_dense and RaggedTensor.to_tensor."
            )
    return dict(features), label


def _is_batched(
    specs: tuple[dict[str, tf.TensorSpec], dict[str, tf.TensorSpec]], graph: DatasetGraph
) -> bool:
    """Returns whether elements are batches. If they could be either, it does not guess."""
    shapes = [spec.shape for spec in tf.nest.flatten(specs)]
    if any(shape.rank == 0 for shape in shapes):
        return False
    sizes = {shape[0] for shape in shapes}
    if len(sizes - {None}) > 1:
        return False
    # A label has a fixed shape, so an open first axis there can only be a batch.
    if any(spec.shape[0] is None for spec in specs[1].values()):
        return True
    is_lone_vector = [shape.rank for shape in shapes] == [1]
    if graph.has_batching:
        if sizes == {None} and not is_lone_vector:
            return True
    elif sizes == {None}:
        if is_lone_vector:
            return False
    elif None in sizes or len({shape.rank for shape in shapes}) == 1:
        return False
    raise ConfigError(
        f"DatasetSource's elements have the shapes {[tuple(shape) for shape in shapes]}, which "
        "could be those of a batch or of one row. Set DatasetSource.batched to True or False."
    )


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
    labels = {
        n: Label(feature=describe(n or _LABEL, spec, 0)) for n, spec in _labels(label).items()
    }
    return Schema.of(with_lengths(described), labels)


def _labels(targets: Mapping[str, T]) -> dict[str | None, T]:
    """Returns the labels among a pair's targets, keyed as in `Schema.all_labels`."""
    found = ((key, value) for key, value in targets.items() if key != _WEIGHT)
    return {None if key == _LABEL else key.removeprefix(_NAMED): value for key, value in found}
