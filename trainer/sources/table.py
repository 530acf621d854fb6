"""Rows from CSV, TSV, JSON lines and Parquet files, and from Delta Lake tables."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np

from trainer.base import checks
from trainer.errors import ConfigError
from trainer.features.encoding import MISSING_KEY
from trainer.schema import Key, Schema
from trainer.sources import delta
from trainer.sources import files as data_files
from trainer.sources.base import ColumnCodes, Rows, as_rows
from trainer.sources.cache.shards import ShardedRows
from trainer.sources.files import File, Paths
from trainer.sources.findings import Findings
from trainer.sources.from_files import FileSource
from trainer.sources.growing import GrowingSource
from trainer.sources.tables import changes, settings
from trainer.sources.tables.settings import (
    Missing,
    TableSettings,
    checked_columns,
    checked_marks,
    checked_options,
    is_column,
)

_TYPES = ("number", "raw", "category", "list", "vector", "date", "id", "ignore")
MAX_VOCABULARY = 50_000


class TableSource(FileSource):
    """A table in one file or many. What is not set is inferred; docs/data.md has the rules.

    `split` chooses the "train" or the "eval" rows. The evaluation rows are those of `eval_files`
    or, with none, a fixed fifth of the run's first part.
    """

    suffixes = (".csv", ".tsv", ".tab", ".data", ".jsonl", ".ndjson", ".parquet", ".pq")

    def __init__(
        self,
        files: Paths,
        *,
        label: str | int | Sequence[str | int] | None = None,
        weight: str | int | None = None,
        split: str | None = None,
        eval_files: Paths | None = None,
        task: str | None = None,
        types: Mapping[str | int, str] | None = None,
        features: Sequence[str | int] | None = None,
        keys: bool = False,
        missing: Missing = (),
        max_vocabulary: int = MAX_VOCABULARY,
        hash_buckets: int | None = None,
        separator: str | None = None,
        quoting: str | None = None,
        header: bool | None = None,
        skip_lines: int | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        parts: str | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        super().__init__(files, parts, exclude)
        self.split = split and checks.choice("TableSource.split", split, ("train", "eval"))
        if eval_files is not None:
            self.eval_patterns = data_files.patterns("TableSource.eval_files", eval_files)
            if split == "eval":
                # `exclude` is about the training files.
                self.patterns, self.exclude = self.eval_patterns, []
            self.split = None
        label = list(label) if isinstance(label, list | tuple) else label
        label_keys = label if isinstance(label, list) else [label]
        if label is not None and not all(map(is_column, label_keys)):
            raise ConfigError(
                f"TableSource.label is {label!r}. Give a name, a position, or a list of them."
            )
        if weight is not None and not is_column(weight):
            raise ConfigError(f"TableSource.weight is {weight!r}. Give a name or a position.")
        if not isinstance(types, Mapping | None):
            raise ConfigError(
                f"TableSource.types is {types!r}. Give a dict like {{'zip': 'category'}}."
            )
        if keys is True and (hash_buckets is not None or max_vocabulary != MAX_VOCABULARY):
            raise ConfigError(
                "TableSource.keys is True, so there is no vocabulary for max_vocabulary and "
                "hash_buckets to size. Remove them. The model's min_count keeps rare keys out."
            )
        if task is not None and label == []:
            raise ConfigError("TableSource.task is set, but TableSource.label is []. Remove it.")
        if features is not None:
            features = checked_columns("TableSource.features", features)
        self._settings = TableSettings(
            label=cast(Key | list[Key] | None, label),
            weight=weight,
            task=task and checks.choice("TableSource.task", task, ("classification", "regression")),
            types={
                key: checks.choice(f"TableSource.types[{key!r}]", kind, _TYPES)
                for key, kind in (types or {}).items()
            },
            features=features,
            keys=checks.boolean("TableSource.keys", keys),
            missing=checked_marks(missing),
            max_vocabulary=checks.whole("TableSource.max_vocabulary", max_vocabulary, 0),
            hash_buckets=checks.optional_whole("TableSource.hash_buckets", hash_buckets),
            options=checked_options(
                separator, quoting, header, skip_lines, encoding, decimal, date_format
            ),
        )

    def read(self, indices: np.ndarray) -> Rows:
        columns = self.decoded().read(indices)
        # The cache pads lists with 0. It holds fingerprints, so padding becomes the missing key.
        columns |= {name: columns[name] + MISSING_KEY for name in self._keyed}
        labels = {name: columns.pop(key) for name, key in self._decoder.label_columns.items()}
        return as_rows(columns, labels, columns.pop(self._decoder.weight_column, None))

    def column(self, name: str) -> ColumnCodes:
        """Every row's value in a column, as text. It reads the files again."""
        rows, files = self.decoded(), self.files
        if isinstance(rows, ShardedRows):
            files = [file for shard in range(len(rows.index.shards)) for file in rows.spans(shard)]
        return self._decoder.column(files, name)

    @property
    def names_its_features(self) -> bool:
        return self._settings.features is not None

    def find_files(self, *, required: bool = True) -> list[File]:
        return delta.find_table_files(
            self.patterns, self.suffixes, required=required, exclude=self.exclude
        )

    def own_parts(self, accepted: Sequence[str], follows: bool) -> GrowingSource | None:
        folder = delta.table_at(self.patterns)
        return delta.DeltaParts(self, folder, accepted, follows) if folder else None

    def infer_schema(self) -> Schema:
        # Imported on use, because only tasks that read a table should pay for Arrow's memory.
        from trainer.sources.tables import inference, scanning

        return inference.infer_schema(self.files, self._settings, scanning.Split(self.split))

    def _missing(self, schema: Schema) -> Missing:
        """TableSource.missing, without the marks of columns that the run is yet to be given."""
        missing = self._settings.missing
        if not (isinstance(missing, Mapping) and schema.table):
            return missing
        coming = set(self.changed_columns(schema, is_training=True))
        coming -= {column.name for column in schema.table.columns}
        return {key: marks for key, marks in missing.items() if key not in coming}

    def _can_cut(self, file: File) -> bool:
        return not data_files.is_packed(file)

    def conflicts_with(self, schema: Schema, *, is_training: bool) -> Iterable[str]:
        if schema.table is None:
            return ()
        return settings.conflicts(self._settings, schema, is_training=is_training)

    def changed_columns(self, schema: Schema, *, is_training: bool) -> dict[str, str]:
        if schema.table is None:
            return {}
        return dict(changes.differences(self._settings, schema.table, is_training=is_training))

    def with_changed(self, schema: Schema, names: Sequence[str]) -> Schema:
        return self.applied_to(changes.changed(schema, self._settings, names, self.files))

    def applied_to(self, schema: Schema) -> Schema:
        if schema.table is None:
            return schema
        table = settings.with_missing(schema.table, self._missing(schema))
        table = dataclasses.replace(table, options=self._settings.options)
        return dataclasses.replace(schema, table=table)

    def use_schema(self, schema: Schema) -> None:
        import pyarrow

        from trainer.sources.tables import decoding, scanning

        if schema.table is None:
            raise ConfigError(
                "The run does not train on a table, so TableSource cannot match its features. Use "
                "one kind of source for training and evaluation."
            )
        table, chosen = schema.table, self._settings
        if chosen.missing:
            table = settings.with_missing(table, self._missing(schema))
        table = dataclasses.replace(table, options=chosen.options)
        if chosen.weight is not None:
            table = settings.weighted_by(chosen.weight, table)
        schema, files = dataclasses.replace(schema, table=table), self.files
        self._keyed = [name for name, feature in schema.features.items() if feature.is_key]
        identities = [(file.identity, data_files.named_folders(file.path)) for file in files]
        decoder = decoding.Decoder(schema, chosen.weight is not None, scanning.Split(self.split))
        self._decoder = decoder
        may_count = self._index is True and chosen.keys and all(map(scanning.is_parquet, files))
        self.is_weighted = bool(table.weight)
        self._cache = cached = self._open_rows(
            files,
            ["TableSource", 3, identities, self.split, chosen.weight, schema.to_json()],
            decoder.columns,
            decoder.decode,
            decoder.count if may_count else None,
        )
        pyarrow.default_memory_pool().release_unused()
        # The training source has accounted for held-out rows.
        if self.split != "eval":
            Findings.of(cached.notes).log(files)
        if not len(cached):
            purpose = " to hold out" if self.split else ""
            raise data_files.NoRows(
                f"{files[0].path} has too few labelled rows{purpose}. Give more rows, or separate "
                "evaluation data."
            )
