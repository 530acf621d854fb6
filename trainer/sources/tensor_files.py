"""The base of the TFRecord, .npz and IDX sources, whose files hold features as typed arrays."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import numpy as np

from trainer.errors import ConfigError, DataError
from trainer.schema import Feature, Label, Schema, with_lengths, without_lengths
from trainer.sources import files as data_files
from trainer.sources.base import Rows, as_rows
from trainer.sources.cache.rows import RowCache
from trainer.sources.cache.shards import ShardedRows
from trainer.sources.chunks import Chunk, LocatedChunk, Notes, Ragged
from trainer.sources.files import File, Paths
from trainer.sources.findings import LABEL, USED, WEIGHT, Findings, row_hashes
from trainer.sources.from_files import FileSource

_log = logging.getLogger(__name__)

MAX_CLASSES = 100_000
_TEXT = Feature(dtype="string")


class LabelValues(TypedDict):
    """What a label holds: its names, or its least and greatest whole number."""

    names: list[str]
    range: list[int]


class TensorFileSource(FileSource):
    """Decodes its files once into the cache. A subclass implements `_infer` and `_decode`."""

    # The features that the user has named, if any, with each type that was given.
    _chosen_features: Mapping[str, Feature | None] | None = None
    # Whatever else decides the decoded rows, as JSON.
    _cache_settings: object = None

    def __init__(
        self,
        files: Paths,
        parts: str | None,
        exclude: Sequence[str],
        label: str | Sequence[str] | None,
        weight: str | None,
    ) -> None:
        super().__init__(files, parts, exclude)
        self._name = type(self).__name__
        label = [] if label is None else label
        listed = label if isinstance(label, list | tuple) else [label]
        if not all(isinstance(name, str) for name in listed):
            raise ConfigError(
                f"{self._name}.label is {label!r}. Give a name, a list of them, or []."
            )
        if not isinstance(weight, str | None) or weight in listed:
            raise ConfigError(f"{self._name}.weight is {weight!r}. Give a name that is no label's.")
        # Each label's key in the schema, and its column.
        self._labels = {None if isinstance(label, str) else str(n): str(n) for n in listed}
        self._weight = weight
        self._class_ids: dict[str, dict[bytes, int]] = {}

    @property
    def _targets(self) -> list[str]:
        """The columns of the labels and the weight."""
        return [*self._labels.values(), *filter(None, [self._weight])]

    def _infer(self, files: list[File], *, targets_only: bool = False) -> dict[str, Feature]:
        """Returns the files' columns, with the labels and the weight under their own names."""
        raise NotImplementedError

    def _decode(
        self, files: Sequence[File], columns: Mapping[str, Feature], findings: Findings
    ) -> Iterator[LocatedChunk]:
        """Yields the rows, and adds to `findings` the records and columns that it leaves out."""
        raise NotImplementedError

    @property
    def names_its_features(self) -> bool:
        return self._chosen_features is not None

    def conflicts_with(self, schema: Schema, *, is_training: bool) -> Iterator[str]:
        began = [name for name in schema.all_labels if name is not None]
        if is_training and self._labels.keys() != schema.all_labels.keys():
            labels = f"the labels {began}" if began else f"{len(schema.all_labels)} unnamed label"
            yield f"{self._name}.label is {list(self._labels.values())}, but the run has {labels}"

    def changed_columns(self, schema: Schema, *, is_training: bool) -> dict[str, str]:
        chosen, setting, found = self._chosen_features, f"{self._name}.features", {}
        if chosen is None:
            return {}
        known = without_lengths(schema.features)
        lengths = schema.features.keys() - known.keys()
        for name in sorted((chosen.keys() | known.keys()) - lengths - {*self._targets}):
            own, run = chosen.get(name), known.get(name)
            if run is None:
                found[name] = f"{setting} includes {name!r}, but the run does not use it"
            elif name not in chosen:
                found[name] = f"{setting} leaves out {name!r}, but the run has it"
            elif own and dataclasses.replace(own, is_optional=run.is_optional) != run:
                found[name] = f"{setting} has {name!r} as {own}, but the run has {run}"
        return found

    def with_changed(self, schema: Schema, names: Sequence[str]) -> Schema:
        kept = {n: f for n, f in without_lengths(schema.features).items() if n not in names}
        added = {}
        if not set(names).isdisjoint(self._chosen_features or ()):
            added = {n: f for n, f in self.infer_schema().features.items() if n in names}
        return dataclasses.replace(schema, features=with_lengths(kept | added))

    def read(self, indices: np.ndarray) -> Rows:
        columns = self.decoded().read(indices)
        for name, ids in self._class_ids.items():
            columns[name] = np.fromiter(map(ids.__getitem__, columns[name]), np.int64, len(indices))
        labels = {key: columns.pop(name) for key, name in self._labels.items() if name in columns}
        return as_rows(columns, labels, columns.pop(self._weight) if self._weight else None)

    def infer_schema(self) -> Schema:
        files = self.files
        columns = self._infer(files)
        features = {name: column for name, column in columns.items() if name not in self._targets}
        if not features:
            raise DataError(f"{files[0].path} has no features. Give data with more than a label.")
        features, notes = with_lengths(features), self._open(files, columns).notes
        seen = notes["labels"]
        for name in features.keys() & Findings.of(notes).absent.keys():
            features[name] = dataclasses.replace(features[name], is_optional=True)
        labels = {
            k: self._label(name, columns[name], seen[name]) for k, name in self._labels.items()
        }
        described = ", ".join(f"{name} {c.dtype}{list(c.shape)}" for name, c in columns.items())
        named = " and ".join(self._labels.values()) or "absent"
        _log.info("%s: %s; the label is %s.", self._name, described, named)
        return Schema.of(features, labels)

    def _label(self, name: str, stored: Feature, seen: LabelValues) -> Label:
        """Describes a label from its stored type and its values."""
        if stored.is_sequence or (stored.dtype == "string" and stored.shape):
            raise DataError(
                f"The label {name!r} holds several values of {stored.dtype}. Give one class a "
                "row, or several classes as a 0/1 vector of one length."
            )
        if stored.dtype == "string":
            return Label(feature=Feature(dtype="int64"), classes=tuple(seen["names"]))
        low, high = seen["range"] or (-1, -1)
        if stored.shape or low < 0 or high >= MAX_CLASSES:
            return Label(feature=stored)
        count = stored.cardinality or max(high + 1, 2)
        return Label(feature=stored, classes=tuple(map(str, range(count))))

    def use_schema(self, schema: Schema) -> None:
        if schema.table is not None:
            raise ConfigError(
                f"The run trains on a table, which {self._name} cannot match. Use TableSource "
                "for the evaluation data too."
            )
        inputs = [name for name in self._targets if name in schema.features]
        if inputs:
            raise ConfigError(
                f"The run takes {inputs[0]!r} as a feature, so {self._name} cannot have it as a "
                "label or a weight. Set that for the training data of a new run."
            )
        files, wanted = self.files, schema.all_labels
        labels = {name: wanted[key] for key, name in self._labels.items() if key in wanted}
        found = self._infer(files, targets_only=True) if labels or self._weight else {}
        columns = {name: self._stored_label(found[name], label) for name, label in labels.items()}
        if self._weight:
            columns[self._weight] = found[self._weight]
        self._cache, self._class_ids = self._open(files, {**schema.features, **columns}), {}
        self.is_weighted = bool(self._weight)
        for name, label in labels.items():
            self._check_label(name, label, self._cache.notes["labels"][name])
        findings = Findings.of(self._cache.notes)
        findings.log(files[:: self._files_a_unit])
        for name, count in findings.absent.items():
            outcome = "are skipped" if name in labels else "get 0 or empty text for it"
            _log.warning("%s records lack %r, and %s.", f"{count:,}", name, outcome)

    def _stored_label(self, found: Feature, label: Label) -> Feature:
        """Returns the type in which to cache a label that these files have as `found`."""
        is_text = label.has_named_classes or (label.classes and found == _TEXT)
        return _TEXT if is_text else label.feature

    def _check_label(self, name: str, label: Label, seen: LabelValues) -> None:
        """Refuses classes that the run lacks, and prepares to number the others."""
        ids = {word: index for index, word in enumerate(label.classes or ())}
        unknown = [word for word in seen["names"] if word not in ids]
        if unknown:
            raise DataError(
                f"{', '.join(self.patterns)} has the labels {unknown[:10]}, which match none of "
                f"the training classes {list(ids)[:20]}. Correct them, or train on them too."
            )
        if seen["names"]:
            self._class_ids[name] = {word.encode(): index for word, index in ids.items()}

    def _open(self, files: list[File], columns: Mapping[str, Feature]) -> RowCache | ShardedRows:
        # In one order, so that describing and binding find the same cache entry.
        stored = {
            name: dataclasses.replace(columns[name], cardinality=None)
            for name in sorted(without_lengths(columns))
        }
        labels = [name for name in self._labels.values() if name in stored]

        def decode(files: Sequence[File], notes: Notes) -> Iterator[LocatedChunk]:
            seen = notes["labels"] = {name: LabelValues(names=[], range=[]) for name in labels}
            findings, rows = Findings(), dict.fromkeys((file.path for file in files), 0)
            by_path = {file.path: file for file in files}
            for located in self._decode(files, stored, findings):
                for name in labels:
                    _note_label_values(name, located.chunk[name], seen[name])
                # A piece was audited with its whole file, before that was cut.
                if files[0].span.position is None:
                    file = by_path[located.path]
                    rows[file.path] += self._audit(located.chunk, file, rows[file.path], findings)
                yield located
            findings.save_to(notes)

        identity = [self._name, 3, [f.identity for f in files], labels, self._cache_settings]
        cached = self._open_rows(files, identity, stored, decode)
        if not len(cached):
            raise data_files.no_rows(files[0].path)
        return cached

    def _audit(self, chunk: Chunk, file: File, before: int, findings: Findings) -> int:
        """Adds a chunk that follows `before` rows to the findings, and returns its rows."""

        def place(row: int) -> str:
            return f"{file.path}, row {before + row + 1:,}"

        hashes = functools.reduce(np.add, itertools.starmap(row_hashes, chunk.items()))
        findings.add_rows(file, hashes)
        findings.count(USED, len(hashes))
        for name, values in chunk.items():
            if isinstance(values, Ragged) or values.dtype == object:
                continue
            if name == self._weight and not (values >= 0).all():
                row = int((values >= 0).reshape(len(values), -1).all(1).argmin())
                raise DataError(
                    f"{place(row)}, has the weight {values[row]}. Give one of 0 or more."
                )
            if name in self._targets:
                kind = WEIGHT if name == self._weight else LABEL
                findings.measure(kind + repr(name), values, place)
            elif values.dtype.kind == "f":
                findings.measure(repr(name), values, place)
        return len(hashes)


def _note_label_values(name: str, labels: np.ndarray | Ragged, seen: LabelValues) -> None:
    values = (labels.values if isinstance(labels, Ragged) else labels).ravel()
    if values.dtype.kind == "f":
        # Floats are classes only if all are 0 or 1.
        values = np.where(np.isin(values, (0, 1)), values, -1).astype(np.int8)
    if values.dtype.kind in "iub" and len(values):
        extremes = [*seen["range"], int(values.min()), int(values.max())]
        seen["range"] = [min(extremes), max(extremes)]
    elif values.dtype == object:
        try:
            words = {value.decode() if isinstance(value, bytes) else value for value in set(values)}
        except UnicodeDecodeError:
            raise DataError(
                f"The label {name!r} holds bytes that are not UTF-8 text. Store a class's number "
                "or name, or read these files through DatasetSource."
            ) from None
        seen["names"] = sorted([*seen["names"], *words.difference(seen["names"])])
        if len(seen["names"]) > MAX_CLASSES:
            raise DataError(
                f"The label {name!r} has more than {MAX_CLASSES:,} different names. Check that it "
                "is the label, or store classes as numbers."
            )
