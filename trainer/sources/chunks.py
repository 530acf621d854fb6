"""Chunks of decoded rows: what every reader makes, and what the cache stores."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from trainer.errors import DataError
from trainer.schema import Feature
from trainer.sources.files import File

T = TypeVar("T")
U = TypeVar("U")


class Ragged(NamedTuple):
    """Sequences laid end to end in `values`, and the length of each."""

    values: np.ndarray
    lengths: np.ndarray

    def part(self, start: int, stop: int) -> "Ragged":
        first, last = int(self.lengths[:start].sum()), int(self.lengths[:stop].sum())
        return Ragged(self.values[first:last], self.lengths[start:stop])

    def where(self, kept: np.ndarray) -> "Ragged":
        """Returns the sequences for which `kept` is true."""
        return Ragged(self.values[kept.repeat(self.lengths)], self.lengths[kept])

    def padded(self, filler: object = 0) -> np.ndarray:
        shape = (len(self.lengths), self.lengths.max(initial=0), *self.values.shape[1:])
        padded = np.full(shape, filler, self.values.dtype)
        padded[np.arange(shape[1]) < self.lengths[:, None]] = self.values
        return padded


Values = TypeVar("Values", bound=np.ndarray | Ragged)
# Some rows, as the values of each column.
Chunk: TypeAlias = Mapping[str, np.ndarray | Ragged]
# JSON values that decoding leaves beside the rows, such as its Findings.
Notes: TypeAlias = dict[str, Any]


class LocatedChunk(NamedTuple):
    """A chunk, with its file and the `start` and `position` of its piece. See `index.Piece`.

    Rows that were only `counted`, and not decoded, have an empty chunk.
    """

    chunk: Chunk
    path: str
    start: int = 0
    position: int = 0
    counted: int = 0


# Decodes files in order, and may add to the notes.
Decode: TypeAlias = Callable[[Sequence[File], Notes], Iterable[LocatedChunk]]


def converted(values: Values, feature: Feature, what: str) -> Values:
    """Returns values in a feature's type. An integer that does not fit is an error."""
    if isinstance(values, Ragged):
        return cast(Values, Ragged(converted(values.values, feature, what), values.lengths))
    result = values.astype(object if feature.dtype == "string" else feature.dtype, copy=False)
    if result is not values and result.dtype.kind in "iub":
        changed = result != values
        if changed.any():
            raise DataError(
                f"{what} holds {values[changed][0]}, which is no {feature.dtype}. Give it one "
                "type, wide enough for its values, in all files."
            )
    return cast(Values, result)


def concatenate_padded(chunks: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenates each column, whose sequences may have been padded to different lengths."""
    return {name: _concatenated([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _concatenated(arrays: Sequence[np.ndarray]) -> np.ndarray:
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


def map_in_threads(function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """Like `ThreadPoolExecutor.map`, but takes only a few items ahead of its results."""
    pending: collections.deque[Future[U]] = collections.deque()
    with ThreadPoolExecutor(threads, "decoder") as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
