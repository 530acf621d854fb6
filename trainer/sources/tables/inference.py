"""Describes the training table as a Schema: one pass to tell the types, and one to measure."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from trainer.base.hashing import scramble, spread
from trainer.errors import ConfigError, DataError
from trainer.features.columns import Column, Feature, Label, Table
from trainer.schema import Schema
from trainer.sources.files import File
from trainer.sources.tables import cells, guessing, labels
from trainer.sources.tables.choices import Choices, listed, with_missing
from trainer.sources.tables.formats import is_parquet
from trainer.sources.tables.guessing import Sample
from trainer.sources.tables.outline import ROW_INDEX, outline
from trainer.sources.tables.quoting import Quoting
from trainer.sources.tables.report import report
from trainer.sources.tables.scanning import ParquetPiece, Scanner, Split
from trainer.sources.tables.survey import Numbers, Words

_log = logging.getLogger(__name__)

EMPTY = "it is empty"
# With fewer rows than this, a different value in each says little.
_ROWS_TO_TELL_A_KEY = 50
_SAMPLE_ROWS, _SAMPLE_PLACES = 1 << 19, 16
# What pandas, R and Spark call an index that has become a column. A real one may be named so too.
_LIKELY_INDEX = re.compile(r"index|level_0|\.\.\.1|_c0")


def describe(files: Sequence[File], choices: Choices, split: Split) -> Schema:
    table, files, first = outline(files, choices)
    pieces = _parquet_pieces(table, files, choices)
    sample = _sample(pieces)
    survey = _Survey(table, sample, choices) if sample else None
    if survey and survey.covers(pieces):
        survey.measure(split)
    if survey and survey.rows:
        survey.extend_to(pieces)
        first.notes.append(f"columns judged by a sample of {survey.scanned:,} rows")
    else:
        survey = _Survey(table, files, choices)
        survey.measure(split)
    if not survey.rows:
        raise DataError(
            f"No training row of {files[0].path} has a value in the label column, "
            f"{listed(column.name for column in table.labels)}. Set TableSource.label, or LABEL in "
            "tabular.gin."
        )
    schema = survey.schema()
    _log.info("%s", report(schema, first, len(files)))
    return schema


class _Survey:
    """It guesses the types of a table's columns in these files, and can then `measure` them."""

    def __init__(self, table: Table, files: Sequence[File], choices: Choices) -> None:
        self._choices = choices
        self.rows = self.scanned = 0
        samples, dialects = _samples(table, files)
        self._empty = [name for name, sample in samples.items() if not len(sample.words)]
        columns = tuple(self._guessed(c, samples.get(c.name), table) for c in table.columns)
        shown = [dialect["quoting"] for dialect in dialects.values() if "quoting" in dialect]
        # Files that fit the standard way may fit another's as well.
        quoting = [way for way in shown if way != Quoting.DOUBLED] or shown
        dialect = {**table.dialect, "quoting": quoting[0]} if quoting else table.dialect
        table = dataclasses.replace(table, columns=columns, dialect=dialect)
        self._table = table = with_missing(table, choices.missing)
        if len(set(shown)) == 1:
            files = [dataclasses.replace(f, dialect=tuple(dialects[f.path].items())) for f in files]
        self._files = files
        self._labels = {c.name: labels.LabelSurvey(c, table, choices.task) for c in table.labels}
        self._surveys = {column.name: self._begin(column) for column in table.inputs}

    def covers(self, pieces: Sequence[ParquetPiece]) -> bool:
        """Whether the columns that are empty in its files are so in all these too."""
        tables = {id(piece.opened): piece for piece in pieces}.values()
        return not any(t.opened.has_values(t.places[name]) for t in tables for name in self._empty)

    def measure(self, split: Split) -> None:
        table = self._table
        scanner = Scanner(table, [*table.inputs, *table.labels])
        for block, places, position in scanner.blocks(self._files):
            used = split.used(position, len(block))
            self.scanned += len(block)
            labelled = np.ones(len(block), bool)
            for name, label in self._labels.items():
                labelled &= label.add(block, places[name], used)
            used = used & labelled
            self.rows += int(used.sum())
            for name, survey in self._surveys.items():
                survey.add(block, places[name], used)

    def extend_to(self, pieces: Sequence[ParquetPiece]) -> None:
        """Its files were a sample of these. A rare class may be in no sample."""
        self.rows = self.rows * sum(piece.rows for piece in pieces) // self.scanned
        for piece, (name, label) in itertools.product(pieces, self._labels.items()):
            if label.may_have_classes:
                for block in piece.opened.values_of(piece.file.span, [piece.places[name]])[0]:
                    label.add(block, piece.places[name], np.zeros(len(block), bool))

    def schema(self) -> Schema:
        measured = {name: survey.result() for name, survey in self._labels.items()}
        columns = [
            measured[column.name][0] if column.name in measured else self._measured(column)
            for column in self._table.columns
        ]
        table = dataclasses.replace(self._table, columns=tuple(columns), rows=self.rows)
        features = [item for column in table.inputs for item in column.features().items()]
        if not features:
            raise DataError(
                f"The table has no column to train on besides {listed(measured)}. Check "
                "TableSource.separator, and name the columns to use in TableSource.types."
            )
        if len(dict(features)) < len(features):
            raise DataError(
                "A column has the name of another's feature, ending in _length, /bucket, /value or "
                "/weight. Rename it, or set it to 'ignore' in TableSource.types."
            )
        is_dict = isinstance(self._choices.label, list)
        targets = {
            name if is_dict else None: Label(
                feature=Feature(dtype="int64" if classes else "float32"), classes=classes
            )
            for name, (_, classes) in measured.items()
        }
        return Schema.of(dict(features), targets, table)

    def _guessed(self, column: Column, sample: Sample | None, table: Table) -> Column:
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
        if not column.set_as and self._choices.features is None and _is_serial(column, sample):
            return _ignored(column, ROW_INDEX)
        return guessing.guess(column, sample, table.marks(column), self._choices.options)

    def _begin(self, column: Column) -> Numbers | Words:
        words = Words(column, self._table, self._choices)
        if column.type in ("category", "list"):
            return words
        may_name = column.type == "number" and not column.set_as
        return Numbers(column, self._table, words if may_name else None)

    def _measured(self, column: Column) -> Column:
        survey = self._surveys.get(column.name)
        if survey is None:
            return column
        if isinstance(survey, Numbers) and survey.stray:
            raise survey.stray
        if not column.set_as and not survey.count:
            return _ignored(column, EMPTY)
        is_asked_for = column.set_as or self._choices.features is not None
        if not (is_asked_for or self._choices.keys) and _is_key(survey):
            return _ignored(column, "nearly every row has a value of its own")
        return survey.result()


def _samples(
    table: Table, files: Sequence[File]
) -> tuple[dict[str, Sample], dict[str, Mapping[str, str]]]:
    """A sample of each feature and label, and by path what reading each file settled."""
    needed = [*table.inputs, *table.labels]
    samples = {column.name: Sample(table.marks(column)) for column in needed}
    dialects: dict[str, Mapping[str, str]] = {file.path: dict(file.dialect) for file in files}
    for block, places, position in Scanner(table, needed).blocks(files):
        ranks = scramble(np.arange(position, position + len(block), dtype=np.uint64), 2)
        order = np.argsort(ranks)
        for name, sample in samples.items():
            sample.add(block.columns[places[name]], ranks, order)
        dialects[block.file.path] = block.file.dialect
    return samples, dialects


def _parquet_pieces(table: Table, files: Sequence[File], choices: Choices) -> list[ParquetPiece]:
    """For data that a sample can describe: keys need no vocabulary, and Parquet has types."""
    # An id needs its greatest value.
    if not (choices.keys and "id" not in choices.types.values() and all(map(is_parquet, files))):
        return []
    return list(Scanner(table, [*table.inputs, *table.labels]).parquet_pieces(files))


def _sample(pieces: Sequence[ParquetPiece]) -> list[File]:
    """The first rows of pieces from all over. Nothing, if they are small or too few to tell by."""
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


def _is_serial(column: Column, sample: Sample) -> bool:
    words = sample.words
    return bool(
        _LIKELY_INDEX.fullmatch(column.name)
        and len(pc.unique(words)) == len(words)
        and pc.all(pc.ascii_is_decimal(words)).as_py()
    )


def _is_key(survey: Numbers | Words) -> bool:
    if not isinstance(survey, Words) or survey.column.type != "category":
        return False
    return survey.count >= _ROWS_TO_TELL_A_KEY and survey.distinct > 0.9 * survey.count
