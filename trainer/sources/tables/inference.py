"""Infers the Schema of the training table.

The files' headers give the columns. One pass over the rows then guesses each column's type from a
sample, and a second measures it. Large Parquet data with keys is judged by some pieces alone.
"""

import dataclasses
import itertools
import logging
import re
from collections.abc import Container, Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from trainer.base.hashing import scramble, spread
from trainer.errors import ConfigError, DataError
from trainer.schema import REVISION, Column, Feature, Label, Schema, Table
from trainer.sources.files import File, NoRows, no_rows
from trainer.sources.tables import cells, guessing, labels
from trainer.sources.tables.description import describe_columns, describe_table
from trainer.sources.tables.guessing import Sample
from trainer.sources.tables.quoting import Quoting
from trainer.sources.tables.scanning import ParquetPiece, Scanner, Split, is_parquet, open_table
from trainer.sources.tables.settings import (
    AS_SET,
    EMPTY,
    NOT_CHOSEN,
    ROW_INDEX,
    UNIQUE,
    ColumnFinder,
    TableSettings,
    plain_name,
    with_missing,
)
from trainer.sources.tables.statistics import CategoryStats, NumberStats
from trainer.sources.tables.table_file import Hints, TableFile

_log = logging.getLogger(__name__)

# With fewer rows than this, a different value in each says little.
_ROWS_TO_TELL_A_KEY = 50
_SAMPLE_ROWS, _SAMPLE_PLACES = 1 << 19, 16
# What pandas, R and Spark call an index that has become a column. A real one may be named so too.
_LIKELY_INDEX = re.compile(r"index|level_0|\.\.\.1|_c0")


def infer_schema(files: Sequence[File], settings: TableSettings, split: Split) -> Schema:
    survey, first, count = _surveyed(files, settings, split)
    schema = survey.schema()
    _log.info("%s", describe_table(schema, first, count))
    return schema


def infer_columns(files: Sequence[File], settings: TableSettings) -> list[Column]:
    """Infers just the columns that the settings choose as features."""
    survey, _, _ = _surveyed(files, settings, Split(None))
    columns = [column for column in survey.columns() if column.reason != NOT_CHOSEN]
    _log.info("From %s:\n%s", files[0].path, describe_columns(columns, Schema(features={})))
    return columns


def check_features(features: Sequence[tuple[str, Feature]], table: Table) -> None:
    """Refuses a table whose columns give no feature, or two of one name."""
    if not features:
        raise DataError(
            f"The table has no column to train on besides {_label_names(table)}. Check "
            "TableSource.separator, and name the columns to use in TableSource.types."
        )
    if len(dict(features)) < len(features):
        raise DataError(
            "A column has the name of another's feature, ending in _length, /bucket, /value or "
            "/weight. Rename it, or set it to 'ignore' in TableSource.types."
        )


def _surveyed(
    files: Sequence[File], settings: TableSettings, split: Split
) -> tuple["_Survey", TableFile, int]:
    """Returns the finished survey, the first file that has rows, and how many do."""
    first, files, names, optional = _read_headers(files, settings)
    table = _outline(first, files, names, optional, settings)
    pieces: list[ParquetPiece] = []
    # A sample gives neither a vocabulary nor an id's greatest value.
    if settings.keys and "id" not in settings.types.values() and all(map(is_parquet, files)):
        pieces = list(Scanner(table).parquet_pieces(files))
    sample = _sample_of(pieces)
    survey = _Survey(table, sample, settings) if sample else None
    if survey and survey.covers(pieces):
        survey.measure(split)
    if survey and survey.rows:
        survey.extend_to(pieces)
        first.notes.append(f"columns judged by a sample of {survey.scanned:,} rows")
    else:
        survey = _Survey(table, files, settings)
        survey.measure(split)
    if not survey.rows:
        raise DataError(
            f"No training row of {files[0].path} has a value in the label column, "
            f"{_label_names(table)}. Set TableSource.label, or LABEL in tabular.gin."
        )
    return survey, first, len(files)


def _read_headers(
    files: Sequence[File], settings: TableSettings
) -> tuple[TableFile, list[File], list[str], set[str]]:
    """Returns the first file that has rows, all that do, their columns, and those some lack."""
    hints, first, kept = Hints(settings.options, settings.names()), None, []
    names: dict[str, str] = {}  # each one's plain form
    in_all: set[str] = set()
    for file in files:
        try:
            opened = open_table(file, hints)
        except NoRows:
            continue
        kept.append(dataclasses.replace(file, dialect=tuple(opened.dialect.items())))
        plain = {plain_name(name) for name in (*opened.unique_names, *opened.folders())}
        if first is None:
            # Only its names may differ from each other in nothing but their spelling.
            first, in_all = opened, plain
            names = {name: plain_name(name) for name in opened.unique_names}
        elif first.has_header and opened.has_header:
            known = set(names.values())
            for name in opened.unique_names:
                if plain_name(name) not in known and name not in opened.unnamed_index:
                    names[name] = plain_name(name)
            in_all &= plain
        known_names = list(names) if first.has_header else []
        dialect = {"separator": first.separator}
        hints = Hints(settings.options, known_names, first.has_header, len(first.names), dialect)
    if first is None:
        raise no_rows(files[0].path)
    return first, kept, list(names), {name for name in names if names[name] not in in_all}


def _outline(
    first: TableFile,
    files: Sequence[File],
    names: Sequence[str],
    optional: Container[str],
    settings: TableSettings,
) -> Table:
    """Returns the table as its headers and the settings describe it. A feature's type is ""."""
    # A data frame's index is stored last, but has no position: it must not pass for the label.
    counted = [name for n, name in enumerate(first.unique_names) if n not in first.frame_index]
    folders = [name for file in files for name, _ in file.folders if name not in names]
    if first.counts_folders:
        counted = [*dict.fromkeys(folders), *counted]
    ordered = list(dict.fromkeys([*counted, *names, *folders]))
    find = ColumnFinder(ordered, len(ordered) - len(counted))
    label_keys = settings.labels
    if settings.label is None:
        label_keys = [next((n for n in reversed(counted) if n not in first.unnamed_index), -1)]
    targets = {find.one("label", key): "label" for key in label_keys}
    if settings.weight is not None:
        weight = find.one("weight", settings.weight)
        if weight in targets:
            raise ConfigError(
                f"The column {weight!r} is both the weight and the label, which by default is the "
                "last column. Set TableSource.label, or LABEL in tabular.gin."
            )
        targets[weight] = "weight"
    types, chosen = find.by_name("types", settings.types), find.features(settings.features)
    _check_types(types, targets, chosen)

    def outlined(name: str) -> Column:
        if name in targets:
            return Column(name=name, type=targets[name], revision=REVISION)
        set_as, is_optional = types.get(name, ""), name in optional
        column = Column(
            name=name, type="", set_as=set_as, is_optional=is_optional, revision=REVISION
        )
        if name not in chosen:
            return _ignored(column, NOT_CHOSEN)
        if set_as == "ignore":
            return _ignored(column, AS_SET)
        if name in first.unnamed_index and not set_as and settings.features is None:
            return _ignored(column, ROW_INDEX)
        return column

    table = Table(
        columns=tuple(map(outlined, ordered)),
        rows=0,
        has_header=first.has_header,
        missing=(),
        options=settings.options,
        folders=len(ordered) - len(counted),
        revision=2,
        dialect={"separator": first.separator},
        limits=settings.limits,
    )
    return with_missing(table, settings.missing)


def _check_types(types: Mapping[str, str], targets: Mapping[str, str], chosen: set[str]) -> None:
    """Refuses a type for a column that is no feature."""
    for name, kind in types.items():
        if name in targets:
            remedy = "Set TableSource.task instead, or" if targets[name] == "label" else "Then"
            raise ConfigError(
                f"TableSource.types has {name!r}, which is the {targets[name]} and takes no type. "
                f"{remedy} leave it out of TableSource.types."
            )
        if kind != "ignore" and name not in chosen:
            raise ConfigError(
                f"TableSource.types has {name!r}, which TableSource.features leaves out. Add it to "
                "the one, or remove it from the other."
            )


class _Survey:
    """Guesses the types of a table's columns from some files, and can then `measure` them."""

    def __init__(self, table: Table, files: Sequence[File], settings: TableSettings) -> None:
        self._settings = settings
        self.rows = self.scanned = 0
        samples, dialects = _samples(table, files)
        self._empty = [name for name, sample in samples.items() if not len(sample.words)]
        columns = tuple(self._guessed(c, samples.get(c.name), table) for c in table.columns)
        shown = [dialect["quoting"] for dialect in dialects.values() if "quoting" in dialect]
        # Files that fit the standard way may fit another's as well.
        quoting = [way for way in shown if way != Quoting.DOUBLED] or shown
        dialect = {**table.dialect, "quoting": quoting[0]} if quoting else table.dialect
        table = dataclasses.replace(table, columns=columns, dialect=dialect)
        self._table = table = with_missing(table, settings.missing)
        if len(set(shown)) == 1:
            files = [dataclasses.replace(f, dialect=tuple(dialects[f.path].items())) for f in files]
        self._files = files
        self._labels = {c.name: labels.LabelStats(c, settings.task) for c in table.labels}
        self._stats = {column.name: self._new_stats(column) for column in table.inputs}

    def covers(self, pieces: Sequence[ParquetPiece]) -> bool:
        """Returns whether the columns that are empty in its files are empty in these too."""
        files = {piece.opened for piece in pieces}
        return not any(file.has_values(name) for file in files for name in self._empty)

    def measure(self, split: Split) -> None:
        """Gathers each column's statistics from the labelled rows of a split."""
        for block in Scanner(self._table).blocks(self._files):
            in_split = used = split.used(block.position, len(block))
            for label in self._labels.values():
                used = used & label.add(block, in_split)
            self.scanned += len(used)
            self.rows += int(used.sum())
            for stats in self._stats.values():
                stats.add(block, used)

    def extend_to(self, pieces: Sequence[ParquetPiece]) -> None:
        """Scales up from a sample to all these pieces, and looks in them for rare classes."""
        self.rows = self.rows * sum(piece.rows for piece in pieces) // self.scanned
        for (file, opened, *_), (name, label) in itertools.product(pieces, self._labels.items()):
            if label.may_have_classes:
                summary = opened.footer_values(file.span, [name])
                for block in [summary] if summary else opened.read_columns(file.span, [name]):
                    label.add(block, np.zeros(len(block), bool))

    def columns(self) -> list[Column]:
        """The columns with their statistics, except that a label is as it was guessed."""
        return [self._measured(column) for column in self._table.columns]

    def schema(self) -> Schema:
        measured = {name: label.result() for name, label in self._labels.items()}
        columns = [measured[c.name][0] if c.name in measured else c for c in self.columns()]
        table = dataclasses.replace(self._table, columns=tuple(columns), rows=self.rows)
        features = [item for column in table.inputs for item in column.features().items()]
        check_features(features, table)
        is_dict = isinstance(self._settings.label, list)
        targets = {}
        for name, (_, classes) in measured.items():
            feature = Feature(dtype="int64" if classes else "float32")
            targets[name if is_dict else None] = Label(feature=feature, classes=classes)
        return Schema.of(dict(features), targets, table)

    def _guessed(self, column: Column, sample: Sample | None, table: Table) -> Column:
        """Returns the column with the type and format that its sample suggests."""
        if sample is None:
            return column
        if column.type == "label":
            values = guessing.marks_that_are_values(sample.words, is_label=True)
            mark = cells.proven_mark(sample.words)
            return dataclasses.replace(column, not_missing=values, format=mark)
        if not len(sample.words) and column.set_as in ("id", "vector"):
            raise ConfigError(
                f"TableSource.types makes {column.name!r} a {column.set_as}, but it has no value "
                "to take its size from. Begin with files that have some, or set it to 'ignore'."
            )
        if not column.set_as and not len(sample.words):
            return _ignored(column, EMPTY)
        if not column.set_as and self._settings.features is None and _is_serial(column, sample):
            return _ignored(column, ROW_INDEX)
        return guessing.guess(column, sample, table.marks(column), self._settings.options)

    def _new_stats(self, column: Column) -> NumberStats | CategoryStats:
        categories = CategoryStats(column, self._settings)
        if column.type in ("category", "list"):
            return categories
        may_be_names = column.type == "number" and not column.set_as
        return NumberStats(column, categories if may_be_names else None)

    def _measured(self, column: Column) -> Column:
        """Returns the column with its statistics, or ignored if it has proved useless."""
        stats = self._stats.get(column.name)
        if stats is None:
            return column
        if isinstance(stats, NumberStats) and stats.stray:
            raise stats.stray
        if not column.set_as and not stats.count:
            return _ignored(column, EMPTY)
        is_asked_for = column.set_as or self._settings.features is not None or self._settings.keys
        if isinstance(stats, CategoryStats) and column.type == "category" and not is_asked_for:
            is_unique = stats.count >= _ROWS_TO_TELL_A_KEY and stats.distinct > 0.9 * stats.count
            if is_unique:
                return _ignored(column, UNIQUE)
        return stats.result()


def _samples(
    table: Table, files: Sequence[File]
) -> tuple[dict[str, Sample], dict[str, Mapping[str, str]]]:
    """Returns a sample of each feature and label, and by path each file's dialect."""
    samples = {c.name: Sample(table.marks(c)) for c in (*table.inputs, *table.labels)}
    dialects: dict[str, Mapping[str, str]] = {file.path: dict(file.dialect) for file in files}
    for block in Scanner(table).blocks(files):
        ranks = scramble(np.arange(len(block), dtype=np.uint64) + block.position, 2)
        order = np.argsort(ranks)
        for name, sample in samples.items():
            sample.add(block.columns[block.file.indices[name]], ranks, order)
        dialects[block.file.path] = block.file.dialect
    return samples, dialects


def _sample_of(pieces: Sequence[ParquetPiece]) -> list[File]:
    """Returns the first rows of pieces from all over, or nothing if the data is small."""
    if len(pieces) < _SAMPLE_PLACES or sum(piece.rows for piece in pieces) <= _SAMPLE_ROWS:
        return []
    chosen = sorted(spread(len(pieces))[:_SAMPLE_PLACES])
    files, rows = [], _SAMPLE_ROWS // len(chosen)
    for piece in (pieces[number] for number in chosen):
        span = piece.file.span._replace(stop=piece.file.span.start + min(piece.rows, rows))
        files.append(dataclasses.replace(piece.file, span=span))
    return files


def _ignored(column: Column, reason: str) -> Column:
    return dataclasses.replace(column, type="ignore", reason=reason)


def _label_names(table: Table) -> str:
    return " and ".join(repr(column.name) for column in table.labels)


def _is_serial(column: Column, sample: Sample) -> bool:
    """Returns whether a column is a data frame's index, by its name and its values."""
    words = sample.words
    return bool(
        _LIKELY_INDEX.fullmatch(column.name)
        and len(pc.unique(words)) == len(words)
        and pc.all(pc.ascii_is_decimal(words)).as_py()
    )
