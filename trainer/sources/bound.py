"""Checked access to any source, a user's own included."""

import functools
import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from trainer.errors import ConfigError, DataError, TrainerError, suggestion
from trainer.schema import LENGTH_SUFFIX, Feature, Label, Schema, with_lengths
from trainer.sources.base import ColumnCodes, Source, SourceLike
from trainer.sources.cache.shards import ShardedRows
from trainer.sources.chunks import Ragged, converted
from trainer.sources.files import NoRows
from trainer.sources.from_files import FileSource, findings_of
from trainer.sources.table import TableSource

_TYPICAL_LENGTH = 200
_READ_BYTES = 8 << 20


class Examples(NamedTuple):
    """Rows as arrays. `labels` is keyed as `Schema.all_labels` is."""

    features: dict[str, np.ndarray]
    labels: dict[str | None, np.ndarray]
    weights: np.ndarray | None

    def slice(self, start: int, stop: int) -> "Examples":
        return Examples(
            {name: values[start:stop] for name, values in self.features.items()},
            {name: values[start:stop] for name, values in self.labels.items()},
            None if self.weights is None else self.weights[start:stop],
        )


def describe(source: SourceLike) -> Schema:
    """The source's own schema, or else the one that its first rows suggest."""
    if isinstance(source, Source) and (schema := source.infer_schema()):
        return schema
    features, labels, _ = _read(source, np.arange(min(_count(source), 8)))
    described: dict[str, Feature] = {}
    for name, values in features.items():
        array = pad(values)[0] if _is_uneven(values) else np.asarray(values)
        shape: tuple[int | None, ...] = array.shape[1:]
        is_sequence = _is_uneven(values) or (shape and name + LENGTH_SUFFIX in features)
        shape = (None, *shape[1:]) if is_sequence else shape
        described |= with_lengths({name: Feature(dtype=_dtype_name(array), shape=shape)})
    if any(map(_is_uneven, labels.values())):
        raise DataError("Labels must have one shape. Give several classes a row as a 0/1 vector.")
    arrays = {name: np.asarray(values) for name, values in labels.items()}
    found = {n: Feature(dtype=_dtype_name(a), shape=a.shape[1:]) for n, a in arrays.items()}
    return Schema.of(described, {name: Label(feature=each) for name, each in found.items()})


class BoundSource:
    """A source that has adopted a run's schema, and whose first row has been found to fit it.

    One that has `shards` is not tried, since this host may never need that row.
    """

    def __init__(self, source: SourceLike, schema: Schema) -> None:
        self.name = type(source).__name__
        self.schema = schema
        self.unchecked = source
        self._lock = threading.Lock()
        self._columns: dict[str, ColumnCodes] = {}
        if isinstance(source, Source):
            source.use_schema(schema)
        self.rows = _count(source)
        self.locality = source.read_locality() if isinstance(source, Source) else None
        opened = source.decoded() if isinstance(source, FileSource) else None
        self.findings = findings_of(source, schema)
        self.shards = opened if isinstance(opened, ShardedRows) else None
        self._longest = opened.longest if opened else {}
        if isinstance(source, FileSource) and self.shards:
            self.is_weighted = source.is_weighted
        else:
            first = _read(source, np.arange(1))
            self.is_weighted = first.weights is not None
            self._conformed(first, np.arange(1))

    def read(self, indices: np.ndarray) -> Examples:
        """Arrays of exactly the schema's types and shapes, with sequences padded."""
        # A part may be scored while it is read for training.
        with self._lock:
            return self._conformed(_read(self.unchecked, indices), indices)

    def column(self, name: str) -> ColumnCodes:
        """Every row's value in any column of a table or, in other data, of a feature."""
        if name not in self._columns:
            source = self.unchecked
            if isinstance(source, TableSource):
                self._columns[name] = source.column(name)
            else:
                self._columns[name] = self._feature_codes(name)
        return self._columns[name]

    def check_columns(self, names: Iterable[str]) -> None:
        """Refuses to slice or group by a name that is no column's."""
        known = [column.name for column in self.schema.table.columns] if self.schema.table else []
        for name in names:
            if (self.column(name).codes < 0).all() and name not in known:
                raise ConfigError(
                    f"Rows cannot be sliced or grouped by {name!r}, since none has a value there. "
                    "Give the name of a column." + suggestion(name, known)
                )

    @functools.cached_property
    def files_digest(self) -> str | None:
        """A digest of the contents of its files, if it reads any."""
        return self.unchecked.digest() if isinstance(self.unchecked, FileSource) else None

    @property
    def row_bytes(self) -> int:
        """A rough size of a row that is padded to the longest, for sizing reads and queues."""
        labels = [("", label.feature) for label in self.schema.all_labels.values()]
        return sum(
            math.prod(n or max(self._longest.get(name, 0), _TYPICAL_LENGTH) for n in feature.shape)
            * (64 if feature.dtype == "string" else np.dtype(feature.dtype).itemsize)
            for name, feature in (*self.schema.features.items(), *labels)
        )

    def _feature_codes(self, name: str) -> ColumnCodes:
        usable = [known for known, feature in self.schema.features.items() if not feature.shape]
        if name not in usable:
            raise ConfigError(
                f"Rows cannot be sliced or grouped by {name!r}. Give a feature that has one value "
                f"a row: {', '.join(usable)}." + suggestion(name, usable)
            )
        reads = np.array_split(np.arange(self.rows), -(-self.rows * self.row_bytes // _READ_BYTES))
        found = np.concatenate([self.read(rows).features[name] for rows in reads if len(rows)])
        values, codes = np.unique(found, return_inverse=True)
        texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values]
        is_missing = np.isnan(values) if values.dtype.kind == "f" else np.array(texts) == ""
        return ColumnCodes(np.where(is_missing[codes], -1, codes), texts)

    def _conformed(self, rows: Examples, indices: np.ndarray) -> Examples:
        schema, found, count = self.schema, rows.features, len(indices)
        for name, feature in schema.features.items():
            if feature.is_sequence and name in found and name + LENGTH_SUFFIX not in found:
                found[name], found[name + LENGTH_SUFFIX] = pad(found[name])
        if missing := sorted(set(schema.features) - set(found)):
            raise DataError(
                f"{self.name} lacks the features {missing}; it has {sorted(found)}. Give every "
                "source of a run the features that the run began with."
            )
        wanted = schema.all_labels
        if wanted.keys() - rows.labels.keys():
            raise DataError(
                f"{self.name} has {_labels_in(rows.labels)}, but the run began with "
                f"{_labels_in(wanted)}. Give it the same labels."
            )
        features = {
            name: _conform(found[name], feature, count, f"{self.name}'s feature {name!r}")
            for name, feature in schema.features.items()
        }
        labels = {
            name: _conform(
                rows.labels[name], label.feature, count, f"{self.name}'s label {name or ''}".strip()
            )
            for name, label in wanted.items()
        }
        return Examples(features, labels, self._weights(rows.weights, indices))

    def _weights(self, found: np.ndarray | None, indices: np.ndarray) -> np.ndarray | None:
        if (found is not None) != self.is_weighted:
            raise DataError(f"{self.name} gives weights with some rows only. Give all or none.")
        if found is None:
            return None
        found = np.asarray(found)
        found = found[:, 0] if found.shape[1:] == (1,) else found
        weights = _conform(found, Feature(dtype="float32"), len(indices), f"{self.name}'s weight")
        if not (usable := np.isfinite(weights) & (weights >= 0)).all():
            raise DataError(
                f"{self.name} gives row {indices[usable.argmin()]} the weight "
                f"{weights[usable.argmin()]}. A weight is a finite number, 0 or more."
            )
        return weights


def _labels_in(labels: Mapping[str | None, object]) -> str:
    if not labels:
        return "no labels"
    return "one unnamed label" if None in labels else f"the labels {list(labels)}"


def pad(sequences: Iterable[npt.ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
    """Sequences of any lengths as one zero-padded array, and their lengths."""
    rows = [np.asarray(sequence) for sequence in sequences]
    lengths = np.array([len(row) for row in rows], np.int32)
    filled = [row for row in rows if len(row)]
    flat = np.concatenate(filled) if filled else rows[0]
    filler = b"" if flat.dtype == object else np.zeros((), flat.dtype)
    return Ragged(flat, lengths).padded(filler), lengths


def _count(source: SourceLike) -> int:
    rows = len(source)
    if rows == 0:
        raise NoRows(f"{type(source).__name__} has no rows. Point it at data that has some.")
    return rows


def _read(source: SourceLike, indices: np.ndarray) -> Examples:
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
    parts: list[Any] = list(answer) if isinstance(answer, tuple | list) else []
    if len(parts) not in (2, 3) or not isinstance(parts[0], Mapping):
        raise DataError(
            f"{type(source).__name__}.read returned a {type(answer).__name__}. Return "
            "(features, labels) or (features, labels, weights): a dict of arrays; an array, a dict "
            "of arrays or None; and an array."
        )
    features, labels, weights = parts[0], parts[1], parts[2] if parts[2:] else None
    if not isinstance(labels, Mapping):
        labels = {} if labels is None else {None: labels}
    return Examples(dict(features), dict(labels), weights)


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
            array = converted(array, feature, what)
    except (TypeError, ValueError, OverflowError) as error:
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
