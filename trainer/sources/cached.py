"""What TFRecord, .npz and IDX sources share: files decoded once into a RowCache."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trainer.errors import ConfigError, DataError
from trainer.schema import LENGTH_SUFFIX, Feature, Schema
from trainer.sources import files as data_files
from trainer.sources.base import Locality, Rows, Source
from trainer.sources.cache.rows import Chunk, Ragged, RowCache, open_row_cache
from trainer.sources.files import File, Paths

_log = logging.getLogger(__name__)

MAX_CLASSES = 100_000
_TEXT = Feature(dtype="string")


class CachedSource(Source):
    """A subclass says which columns its files have, and decodes them."""

    _suffixes: tuple[str, ...] = ()

    def __init__(self, files: Paths, label: str | None) -> None:
        self._name = type(self).__name__
        self._patterns = data_files.patterns(f"{self._name}.files", files)
        if label is not None and not isinstance(label, str):
            raise ConfigError(f"{self._name}.label is {label!r}. Give a name, or None.")
        self._label = label
        self._cache: RowCache | None = None
        self._class_ids: dict[bytes, int] | None = None

    def _files(self) -> list[File]:
        return data_files.find(self._patterns, self._suffixes)

    def _infer(self, files: list[File], *, label_only: bool = False) -> dict[str, Feature]:
        """The stored columns, with the label under its own name."""
        raise NotImplementedError

    def _decode(
        self, files: list[File], columns: Mapping[str, Feature], notes: dict[str, Any]
    ) -> Iterator[Chunk]:
        raise NotImplementedError

    def _settings(self) -> object:
        """Whatever else decides the decoded rows, as JSON."""
        return None

    def __len__(self) -> int:
        return len(self._opened())

    def read(self, indices: np.ndarray) -> Rows:
        features = self._opened().read(indices)
        labels = features.pop(self._label, None) if self._label else None
        if labels is not None and self._class_ids is not None:
            labels = np.fromiter(map(self._class_ids.__getitem__, labels), np.int64, len(labels))
        return features, labels

    def _locality(self) -> Locality | None:
        return self._opened().locality()

    def _describe(self) -> Schema:
        files = self._files()
        columns = self._infer(files)
        features = {name: column for name, column in columns.items() if name != self._label}
        if not features:
            raise DataError(f"{files[0].path} has no features. Give data with more than a label.")
        for name in [name for name, column in features.items() if column.is_sequence]:
            features[name + LENGTH_SUFFIX] = Feature(dtype="int32")
        label = columns[self._label] if self._label else None
        schema = self._schema(features, label, self._open(files, columns).notes)
        described = ", ".join(f"{name} {c.dtype}{list(c.shape)}" for name, c in columns.items())
        _log.info("%s: %s; the label is %s.", self._name, described, self._label or "absent")
        return schema

    def _schema(
        self, features: dict[str, Feature], label: Feature | None, notes: dict[str, Any]
    ) -> Schema:
        if label is None:
            return Schema(features=features)
        if label.is_sequence or (label.dtype == "string" and label.shape):
            raise DataError(
                f"The label {self._label!r} holds several values of {label.dtype}. Give one class "
                "a row, or several labels as a 0/1 vector of one length."
            )
        if label.dtype == "string":
            names = tuple(notes["class_names"])
            return Schema(features=features, label=Feature(dtype="int64"), classes=names)
        low, high = notes.get("label_range", (-1, -1))
        if label.shape or low < 0 or high >= MAX_CLASSES:
            return Schema(features=features, label=label)
        count = label.cardinality or max(high + 1, 2)
        return Schema(features=features, label=label, classes=tuple(map(str, range(count))))

    def _bind(self, schema: Schema) -> None:
        if schema.table is not None:
            raise ConfigError(
                f"The run trains on a table, which {self._name} cannot match. Use TableSource "
                "for the evaluation data too."
            )
        files = self._files()
        columns = dict(schema.features)
        if self._label and schema.label:
            columns[self._label] = self._stored_label(files, schema)
        self._cache = self._open(files, columns)
        self._check_labels(schema, self._cache.notes)
        if skipped := self._cache.notes.get("skipped"):
            _log.warning("Skipped %d corrupt records: %s.", len(skipped), "; ".join(skipped[:10]))

    def _stored_label(self, files: list[File], schema: Schema) -> Feature:
        assert schema.label is not None
        stored = self._infer(files, label_only=True)[str(self._label)]
        named = schema.classes and schema.classes != tuple(map(str, range(len(schema.classes))))
        return _TEXT if named or (schema.classes and stored == _TEXT) else schema.label

    def _check_labels(self, schema: Schema, notes: dict[str, Any]) -> None:
        if "class_names" not in notes:
            return
        ids = {name: index for index, name in enumerate(schema.classes or ())}
        if unknown := [name for name in notes["class_names"] if name not in ids]:
            raise DataError(
                f"{', '.join(self._patterns)} has the labels {unknown[:10]}, which match none of "
                f"the training classes {list(ids)[:20]}. Correct them, or train on them too."
            )
        self._class_ids = {name.encode(): index for name, index in ids.items()}

    def _opened(self) -> RowCache:
        if self._cache is None:
            self._bind(self._describe())
        assert self._cache is not None
        return self._cache

    def _open(self, files: list[File], columns: Mapping[str, Feature]) -> RowCache:
        lengths = {name + LENGTH_SUFFIX for name, column in columns.items() if column.is_sequence}
        # In one order, so that describing and binding find the same cache entry.
        stored = {
            name: dataclasses.replace(columns[name], cardinality=None)
            for name in sorted(columns.keys() - lengths)
        }

        def decode(notes: dict[str, Any]) -> Iterator[Chunk]:
            names: set[str] = set()
            for chunk in self._decode(files, stored, notes):
                if self._label in chunk:
                    self._survey(chunk[str(self._label)], names, notes)
                yield chunk
            if names:
                notes["class_names"] = sorted(names)

        identity = [self._name, 1, [f.identity for f in files], self._label, self._settings()]
        cached = open_row_cache(identity, stored, decode)
        if not len(cached):
            raise data_files.no_rows(files[0].path)
        return cached

    def _survey(self, labels: np.ndarray | Ragged, names: set[str], notes: dict[str, Any]) -> None:
        values = (labels.values if isinstance(labels, Ragged) else labels).ravel()
        if values.dtype.kind in "iub" and len(values):
            extremes = [*notes.get("label_range", ()), int(values.min()), int(values.max())]
            notes["label_range"] = [min(extremes), max(extremes)]
        elif values.dtype == object:
            try:
                names.update(v.decode() if isinstance(v, bytes) else v for v in set(values))
            except UnicodeDecodeError:
                raise DataError(
                    f"The label {self._label!r} holds bytes that are not UTF-8 text. Store a "
                    "class's number or name, or read these files through DatasetSource."
                ) from None
            if len(names) > MAX_CLASSES:
                raise DataError(
                    f"The label {self._label!r} has more than {MAX_CLASSES:,} different names. "
                    "Check that it is the label, or store classes as numbers."
                )


def converted(values: Any, feature: Feature, what: str) -> Any:
    """An array or a Ragged in the feature's type. An integer that does not fit is an error."""
    if isinstance(values, Ragged):
        return Ragged(converted(values.values, feature, what), values.lengths)
    result = values.astype(object if feature.dtype == "string" else feature.dtype, copy=False)
    if result is not values and result.dtype.kind in "iub" and (changed := result != values).any():
        raise DataError(
            f"{what} holds {values[changed][0]}, which is no {feature.dtype}. Give it one type, "
            "wide enough for its values, in all files."
        )
    return result
