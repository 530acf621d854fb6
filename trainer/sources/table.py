"""Rows from CSV, TSV and Parquet files."""

import codecs
import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainer.base import checks
from trainer.errors import ConfigError
from trainer.features.encoding import MISSING_KEY
from trainer.schema import Schema
from trainer.sources import files as data_files
from trainer.sources.base import Rows, as_rows
from trainer.sources.files import Paths
from trainer.sources.from_files import FileSource

_log = logging.getLogger(__name__)
_TYPES = ("number", "raw", "category", "list", "vector", "date", "id", "ignore")
_WORDS = ("category", "list")


class TableSource(FileSource):
    """A table in one file or many. What is not set is inferred; docs/data.md has the rules.

    With `split="train"` or `"eval"`, it is that part of a data set whose evaluation rows are
    `eval_files` or, with none, a fixed fifth of `files`.
    """

    _suffixes = (".csv", ".tsv", ".tab", ".data", ".parquet", ".pq")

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
        missing: Sequence[str] = (),
        max_vocabulary: int = 50_000,
        hash_buckets: int | None = None,
        separator: str | None = None,
        header: bool | None = None,
        skip_lines: int | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        parts: str | None = None,
    ) -> None:
        super().__init__(files, parts)
        self._split = split and checks.choice("TableSource.split", split, ("train", "eval"))
        if eval_files is not None:
            held_out = data_files.patterns("TableSource.eval_files", eval_files)
            self._patterns, self._split = held_out if split == "eval" else self._patterns, None
        self._is_split = bool(self._split)
        self._names_label = label is not None
        label = list(label) if isinstance(label, list | tuple) else -1 if label is None else label
        if not all(map(_is_column, label if isinstance(label, list) else [label])):
            raise ConfigError(
                f"TableSource.label is {label!r}. Give a name, a position, or a list of them."
            )
        if weight is not None and not _is_column(weight):
            raise ConfigError(f"TableSource.weight is {weight!r}. Give a name or a position.")
        if not isinstance(types, Mapping | None):
            raise ConfigError(
                f"TableSource.types is {types!r}. Give a dict like {{'zip': 'category'}}."
            )
        self._choices: dict[str, Any] = {
            "label": label,
            "weight": weight,
            "task": task
            and checks.choice("TableSource.task", task, ("classification", "regression")),
            "types": {
                key: checks.choice(f"TableSource.types[{key!r}]", kind, _TYPES)
                for key, kind in (types or {}).items()
            },
            "features": None if features is None else _columns("TableSource.features", features),
            "keys": checks.boolean("TableSource.keys", keys),
            "missing": [
                str(mark).strip() for mark in checks.listed("TableSource.missing", missing)
            ],
            "max_vocabulary": checks.whole("TableSource.max_vocabulary", max_vocabulary, 0),
            "hash_buckets": checks.optional_whole("TableSource.hash_buckets", hash_buckets),
            "options": _options(separator, header, skip_lines, encoding, decimal, date_format),
        }

    def read(self, indices: np.ndarray) -> Rows:
        columns = self._opened().read(indices)
        # The cache has fingerprints, so that it pads with the missing key.
        columns |= {name: columns[name] + MISSING_KEY for name in self._keyed}
        labels = {name: columns.pop(key) for name, key in self._label_keys.items()}
        return as_rows(columns, labels, columns.pop(self._weight_key, None))

    def _describe(self) -> Schema:
        # Imported on use, because only tasks that read a table should pay for Arrow's memory.
        from trainer.sources.tables import choices, inference, scanning

        chosen = choices.Choices(**self._choices)
        return inference.describe(self._files(), chosen, scanning.Split(self._split))

    def _can_cut(self, file: data_files.File) -> bool:
        return not data_files.is_packed(file)

    def _check_continues(self, schema: Schema) -> None:
        from trainer.sources.tables import choices

        if self._names_label and schema.table:
            choices.check_labels(self._choices["label"], schema.table)
        words = [c for c in schema.table.inputs if c.type in _WORDS] if schema.table else []
        if self._choices["keys"] and not all(column.is_key for column in words):
            raise ConfigError(
                "TableSource.keys is True, but the run began with vocabularies. Give it another "
                "--train_dir, with Trainer.warm_start set to this run to keep its vectors."
            )

    def _bind(self, schema: Schema) -> None:
        import pyarrow

        from trainer.sources.tables import choices, decoding, formats, scanning

        if schema.table is None:
            raise ConfigError(
                "The run does not train on a table, so TableSource cannot match its features. Use "
                "one kind of source for training and evaluation."
            )
        table = dataclasses.replace(schema.table, options=self._choices["options"])
        weight = self._choices["weight"]
        table = table if weight is None else choices.weighted_by(weight, table)
        schema, files = dataclasses.replace(schema, table=table), self._files()
        self._label_keys, self._weight_key = decoding.label_keys(schema), decoding.WEIGHT
        self._keyed = [column.name for column in table.inputs if column.is_key]
        identities = [(file.identity, data_files.named_folders(file.path)) for file in files]
        decoder = decoding.Decoder(schema, weight is not None, scanning.Split(self._split))
        may_count = (
            self._index is True and self._choices["keys"] and all(map(formats.is_parquet, files))
        )
        self._is_weighted = bool(table.weight)
        self._cache = cached = self._open_rows(
            files,
            ["TableSource", 2, identities, self._split, weight, schema.to_json()],
            decoding.stored_columns(schema),
            decoder.decode,
            decoder.count if may_count else None,
        )
        pyarrow.default_memory_pool().release_unused()
        if not len(cached):
            raise data_files.NoRows(
                f"{files[0].path} has too few labelled rows{' to hold out' * bool(self._split)}. "
                "Give more rows, or separate evaluation data."
            )
        for path, omissions in cached.notes["files"].items():
            _log.info("%s: %s.", path, omissions)
        if count := cached.notes["unlabelled"]:
            _log.warning("Skipped %s rows of %s that have no label.", f"{count:,}", files[0].path)


def _is_column(key: object) -> bool:
    return isinstance(key, str | int) and not isinstance(key, bool)


def _columns(setting: str, keys: Sequence[str | int]) -> list[str | int]:
    if not all(map(_is_column, listed := checks.listed(setting, keys))):
        raise ConfigError(f"{setting} is {keys!r}. Give a list of names or positions.")
    return listed


def _options(
    separator: str | None,
    header: bool | None,
    skip_lines: int | None,
    encoding: str | None,
    decimal: str | None,
    date_format: str | None,
) -> dict[str, object]:
    separator = {"\\t": "\t", "tab": "\t"}.get(str(separator), separator)
    if separator is not None and not (
        isinstance(separator, str) and separator.isascii() and re.fullmatch('[^"\r\n]+', separator)
    ):
        raise ConfigError(f"TableSource.separator is {separator!r}. Give one like ';' or '::'.")
    try:
        codecs.lookup(encoding or "utf-8")
    except (LookupError, TypeError):
        raise ConfigError(
            f"TableSource.encoding is {encoding!r}. Give one that Python knows, like 'shift_jis'."
        ) from None
    if date_format is not None and "%" not in str(date_format):
        raise ConfigError(f"TableSource.date_format is {date_format!r}. Give one like '%d/%m/%Y'.")
    options = {
        "separator": separator,
        "header": None if header is None else checks.boolean("TableSource.header", header),
        "skip_lines": checks.optional_whole("TableSource.skip_lines", skip_lines, 0),
        "encoding": encoding,
        "decimal": decimal and checks.choice("TableSource.decimal", decimal, (".", ",")),
        "date_format": date_format,
    }
    return {name: value for name, value in options.items() if value is not None}
