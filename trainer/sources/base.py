"""The Source interface, and checked access to any source, a user's own included."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from trainer.errors import DataError, TrainerError
from trainer.schema import LENGTH_SUFFIX, Feature, Schema

Rows = tuple[dict[str, np.ndarray], np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class Locality:
    """Asks for an order that reads whole blocks of consecutive rows.

    Each epoch visits the blocks in a new order, `window_blocks` at a time, and shuffles rows
    within that window. With `shuffle` off, rows come in the source's own order.
    """

    block_rows: int = 1
    window_blocks: int = 1
    shuffle: bool = True


class SourceLike(Protocol):
    """A source need not derive from Source."""

    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray, /) -> Rows: ...


class Source:
    """Rows addressed by position. The trainer shuffles, shards, batches and resumes.

    A constructor only records settings: files are opened later, on the tasks that need them.
    `read` is called from a background thread, one call at a time.
    """

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, indices: np.ndarray) -> Rows:
        """The rows at `indices`, in that order: a dict of arrays, and the labels or None."""
        raise NotImplementedError

    def _describe(self) -> Schema:
        """Scans the training data. One task calls this, once a run."""
        return sample_schema(self)

    def _bind(self, schema: Schema) -> None:
        """Adopts the run's schema. Every task that reads calls this before `len` and `read`."""

    def _locality(self) -> Locality | None:
        """None allows any order. The answer depends only on the data and the settings."""
        return None


def describe(source: SourceLike) -> Schema:
    return source._describe() if isinstance(source, Source) else sample_schema(source)


def locality(source: SourceLike) -> Locality | None:
    return source._locality() if isinstance(source, Source) else None


def bind(source: SourceLike, schema: Schema) -> int:
    """Readies a source for reading, checks its first row, and returns its number of rows."""
    if isinstance(source, Source):
        source._bind(schema)
    rows = _count(source)
    read_rows(source, np.arange(1), schema)
    return rows


def sample_schema(source: SourceLike) -> Schema:
    """The schema that a source's first rows suggest."""
    features, labels = _read(source, np.arange(min(_count(source), 8)))
    described = {}
    for name, values in features.items():
        if _is_uneven(values):
            padded, _ = pad(values)
            described[name] = Feature(dtype=_dtype_name(padded), shape=(None, *padded.shape[2:]))
        else:
            array = np.asarray(values)
            shape: tuple[int | None, ...] = array.shape[1:]
            if name + LENGTH_SUFFIX in features and shape:
                shape = (None, *shape[1:])
            described[name] = Feature(dtype=_dtype_name(array), shape=shape)
        if described[name].is_sequence:
            described[name + LENGTH_SUFFIX] = Feature(dtype="int32")
    if labels is None:
        return Schema(features=described)
    if _is_uneven(labels):
        raise DataError("Labels must have one shape. Give several labels a row as a 0/1 vector.")
    labels = np.asarray(labels)
    label = Feature(dtype=_dtype_name(labels), shape=labels.shape[1:])
    return Schema(features=described, label=label)


def read_rows(source: SourceLike, indices: np.ndarray, schema: Schema) -> Rows:
    """Reads rows as arrays of exactly the schema's types and shapes, with sequences padded."""
    found, labels = _read(source, indices)
    for name, feature in schema.features.items():
        if feature.is_sequence and name in found and name + LENGTH_SUFFIX not in found:
            found[name], found[name + LENGTH_SUFFIX] = pad(found[name])
    origin = type(source).__name__
    if missing := sorted(set(schema.features) - set(found)):
        raise DataError(
            f"{origin} lacks the features {missing}; it has {sorted(found)}. Give every source "
            "of a run the features that the run began with."
        )
    features = {
        name: _conform(found[name], feature, len(indices), f"{origin}'s feature {name!r}")
        for name, feature in schema.features.items()
    }
    if schema.label is None:
        return features, None
    if labels is None:
        raise DataError(f"{origin} has no labels, but the training data has. Give it labels.")
    return features, _conform(labels, schema.label, len(indices), f"{origin}'s label")


def pad(sequences: Iterable[npt.ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
    """Sequences of any lengths as one zero-padded array, and their lengths."""
    rows = [np.asarray(sequence) for sequence in sequences]
    lengths = np.array([len(row) for row in rows], np.int32)
    filled = [row for row in rows if len(row)]
    flat = np.concatenate(filled) if filled else rows[0]
    padded = np.zeros((len(rows), lengths.max(), *flat.shape[1:]), flat.dtype)
    if flat.dtype == object:
        padded[...] = b""
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = flat
    return padded, lengths


def _count(source: SourceLike) -> int:
    rows = len(source)
    if rows == 0:
        raise DataError(f"{type(source).__name__} has no rows. Point it at data that has some.")
    return rows


def _read(source: SourceLike, indices: np.ndarray) -> tuple[dict[str, Any], Any]:
    try:
        answer = source.read(indices)
    except TrainerError:
        raise
    except Exception as error:
        row, cause = _failing_row(source, indices, error)
        place = f"row {row}" if row is not None else f"one of {len(indices)} rows read together"
        raise DataError(
            f"{type(source).__name__}.read failed at {place}: {type(cause).__name__}: {cause}. "
            "Repair the row or the reader, then run again to resume."
        ) from cause
    if not (
        isinstance(answer, tuple | list) and len(answer) == 2 and isinstance(answer[0], Mapping)
    ):
        raise DataError(
            f"{type(source).__name__}.read returned a {type(answer).__name__}. Return "
            "(features, labels): a dict of arrays, and an array or None."
        )
    return dict(answer[0]), answer[1]


def _failing_row(
    source: SourceLike, indices: np.ndarray, error: Exception
) -> tuple[int | None, Exception]:
    """Narrows a failed read down to one row, by halves."""
    while len(indices) > 1:
        for half in np.array_split(indices, 2):
            try:
                source.read(half)
            except Exception as narrower:
                indices, error = half, narrower
                break
        else:
            return None, error
    return int(indices[0]), error


def _is_uneven(values: npt.ArrayLike) -> bool:
    """Whether `values` holds a sequence a row, as opposed to being one array."""
    if isinstance(values, np.ndarray):
        return values.dtype == object and values.ndim == 1 and np.ndim(values[0]) > 0
    return isinstance(values, list | tuple) and np.ndim(values[0]) > 0


def _dtype_name(array: np.ndarray) -> str:
    if array.dtype.kind in "OSUT":
        return "string"
    # NumPy's default float would otherwise meet float32 variables.
    return "float32" if array.dtype == np.float64 else array.dtype.name


def _conform(values: npt.ArrayLike, feature: Feature, rows: int, what: str) -> np.ndarray:
    expected = (rows, *feature.shape)
    try:
        array = np.asarray(values)
        if feature.dtype == "string":
            if array.size and array.dtype.kind not in "OSUT":
                raise TypeError(f"found {array.dtype} values")
            array = array.astype(object, copy=False)
        elif array.size and np.dtype(feature.dtype).kind != "f" and array.dtype.kind == "f":
            raise TypeError(f"found {array.dtype} values")
        else:
            array = array.astype(feature.dtype, copy=False)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{what} is not an array of {feature.dtype}: {error}. Give every row the same type "
            "and shape, or return a list of arrays for sequences of different lengths."
        ) from None
    if array.ndim != len(expected) or any(
        size not in (None, found) for size, found in zip(expected, array.shape, strict=True)
    ):
        raise DataError(
            f"{what} has shape {array.shape} for {rows} rows, where {expected} was expected. "
            "Return one entry for each index, shaped as when the run began."
        )
    return array
