"""Reads the training table once, and describes it as a Schema."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trainer.base.hashing import spread
from trainer.errors import ConfigError, DataError
from trainer.schema import Column, Feature, Label, Schema, Table
from trainer.sources.files import File
from trainer.sources.tables import cells, guessing, labels, values
from trainer.sources.tables.choices import Choices, find_column, listed
from trainer.sources.tables.formats import is_parquet, open_tables
from trainer.sources.tables.reading import CellBlock
from trainer.sources.tables.report import report
from trainer.sources.tables.scanning import ParquetPiece, Scanned, Scanner, Split
from trainer.sources.tables.survey import Numbers, Words

_log = logging.getLogger(__name__)
# With fewer rows than this, a different value in each says little.
_ROWS_TO_TELL_A_KEY = 50
_SAMPLE_ROWS, _SAMPLE_PLACES = 1 << 19, 16


def describe(files: Sequence[File], choices: Choices, split: Split) -> Schema:
    keys = choices.label if isinstance(choices.label, list) else [choices.label]
    wanted = (*keys, choices.weight, *choices.types, *(choices.features or ()))
    named = [name for name in wanted if isinstance(name, str)]
    first = next(open_tables(files, choices.options, named))
    own = values.names_of(first)
    folders = list({name: 0 for file in files for name, _ in file.folders if name not in own})
    names = [*folders, *own] if first.counts_folders else [*own, *folders]
    uncounted = 0 if first.counts_folders else len(folders)
    find = functools.partial(find_column, names=names, uncounted=uncounted)
    targets = {find("TableSource.label", key): "label" for key in keys}
    if choices.weight is not None:
        weight = find("TableSource.weight", choices.weight)
        if targets.setdefault(weight, "weight") != "weight":
            raise ConfigError(
                f"The column {weight!r} is both the weight and the label, which by default is the "
                "last column. Set TableSource.label, or LABEL in tabular.gin."
            )
    given = {find("TableSource.types", key): kind for key, kind in choices.types.items()}
    reasons = {name: "as set" for name, kind in given.items() if kind == "ignore"}
    if choices.features is not None:
        chosen = {find("TableSource.features", key) for key in choices.features}
        reasons |= {n: "not in TableSource.features" for n in names if n not in {*chosen, *targets}}
    if first.has_header and not first.names[0] and own[0] not in (*targets, *given):
        reasons[own[0]] = "it has no name, like a row index"
    kinds = {**dict.fromkeys(reasons, "ignore"), **targets}
    outline = Table(
        columns=tuple(Column(name=name, type=kinds.get(name, "")) for name in names),
        rows=0,
        has_header=first.has_header,
        missing=(*cells.MISSING, cells.HIVE_NULL, *choices.missing),
        options=choices.options,
        folders=uncounted,
        revision=2,
    )
    words: set[str] = set()
    while True:
        scan = _Scan(outline, choices, {**dict.fromkeys(words, "category"), **given})
        scan.run(files, split)
        # Numbers at the top of a column, and mostly words further down.
        if not (misjudged := scan.misjudged() - given.keys()):
            break
        words |= misjudged
    schema = scan.schema(reasons, given)
    first.notes += scan.notes
    _log.info("%s", report(schema, first, len(files), reasons, scan.unlabelled))
    return schema


class _Scan:
    def __init__(self, outline: Table, choices: Choices, types: Mapping[str, str]) -> None:
        self._outline, self._choices, self._types = outline, choices, types
        self._forget()

    def _forget(self) -> None:
        outline, choices = self._outline, self._choices
        self._labels = {
            c.name: labels.LabelSurvey(c, outline, choices.task) for c in outline.labels
        }
        self._surveys: dict[str, Numbers | Words] = {}
        self._unusable: set[str] = set()
        self.notes: list[str] = []
        self._rows = self.unlabelled = self._scanned = 0

    def run(self, files: Sequence[File], split: Split) -> None:
        outline = self._outline
        scanner = Scanner(outline, [*outline.inputs, *outline.labels])
        pieces = list(scanner.parquet_pieces(files)) if self._may_sample(files) else []
        if sample := _sample(pieces):
            self._survey(scanner.blocks(sample), split)
            empty = [c.name for c in outline.inputs if not self._has_seen(c.name)]
            tables = {id(piece.opened): piece for piece in pieces}.values()
            if self._rows and not any(
                t.opened.has_values(t.places[n]) for t in tables for n in empty
            ):
                self._rows = self._rows * sum(piece.rows for piece in pieces) // self._scanned
                self.notes.append(f"columns judged by a sample of {self._scanned:,} rows")
                self._find_classes(pieces)
                return
            self._forget()
        self._survey(scanner.blocks(files), split)
        if not self._rows:
            raise DataError(
                f"No training row of {files[0].path} has a value in the label column, "
                f"{listed(self._labels)}. Set TableSource.label, or LABEL in tabular.gin."
            )

    def _may_sample(self, files: Sequence[File]) -> bool:
        """Keys need no vocabulary, and Parquet has types. An id needs its greatest value."""
        is_keyed = self._choices.keys and "id" not in self._types.values()
        return is_keyed and all(map(is_parquet, files))

    def _has_seen(self, name: str) -> bool:
        return name in self._unusable or bool(name in self._surveys and self._surveys[name].count)

    def _survey(self, blocks: Iterable[Scanned], split: Split) -> None:
        outline = self._outline
        for block, places, position in blocks:
            used = split.used(position, len(block))
            self._scanned += len(block)
            labelled = np.ones(len(block), bool)
            for name, label in self._labels.items():
                if not labels.is_usable(block.columns[places[name]]):
                    raise DataError(f"The label {name!r} holds lists. Give another.")
                labelled &= label.add(block, places[name], used)
            self.unlabelled += int((~labelled).sum())
            used = used & labelled
            self._rows += int(used.sum())
            for name in (column.name for column in outline.inputs):
                if survey := self._surveys.get(name) or self._begin(block, places[name], name):
                    self._add(survey, block, places[name], used)

    def _find_classes(self, pieces: Sequence[ParquetPiece]) -> None:
        """A rare one may be in no sample."""
        for piece, (name, label) in itertools.product(pieces, self._labels.items()):
            if label.may_have_classes:
                for block in piece.opened.values_of(piece.file.span, [piece.places[name]])[0]:
                    label.add(block, piece.places[name], np.zeros(len(block), bool))

    def _add(self, survey: Numbers | Words, block: CellBlock, place: int, used: np.ndarray) -> None:
        try:
            survey.add(block, place, used)
        except values.Uneven:
            if survey.column.name in self._types:
                raise
            self._unusable.add(survey.column.name)

    def misjudged(self) -> set[str]:
        numeric = {name: s for name, s in self._surveys.items() if isinstance(s, Numbers)}
        return {name for name, survey in numeric.items() if survey.strays * 9 > survey.count}

    def schema(self, reasons: dict[str, str], given: Mapping[str, str]) -> Schema:
        """Adds to `reasons` why each further column is ignored."""
        measured = {name: survey.result() for name, survey in self._labels.items()}
        columns = [
            measured[column.name][0]
            if column.name in measured
            else self._column(column, reasons, given)
            for column in self._outline.columns
        ]
        table = dataclasses.replace(self._outline, columns=tuple(columns), rows=self._rows)
        features = [item for column in table.inputs for item in column.features().items()]
        if not features:
            raise DataError(
                f"The table has no column to train on besides {listed(measured)}. Check "
                "TableSource.separator, and name the columns to use in TableSource.types."
            )
        if len(dict(features)) < len(features):
            raise DataError(
                "A column has the name of another's feature, ending in _length, /bucket or "
                "/value. Rename it, or set it to 'ignore' in TableSource.types."
            )
        is_dict = isinstance(self._choices.label, list)
        targets = {
            name if is_dict else None: Label(
                feature=Feature(dtype="int64" if classes else "float32"), classes=classes
            )
            for name, (_, classes) in measured.items()
        }
        return Schema.of(dict(features), targets, table)

    def _column(
        self, outlined: Column, reasons: dict[str, str], given: Mapping[str, str]
    ) -> Column:
        name, survey = outlined.name, self._surveys.get(outlined.name)
        if outlined.type:
            return outlined
        if isinstance(survey, Numbers) and survey.stray:
            raise survey.stray
        if not (survey and survey.count) or name in self._unusable:
            reasons[name] = guessing.UNUSABLE if name in self._unusable else "it is empty"
        elif self._choices.keys and isinstance(survey, Words):
            return dataclasses.replace(survey.column, is_key=True, size=survey.distinct)
        elif name not in given and _is_key(survey):
            reasons[name] = "nearly every row has a value of its own"
        else:
            return survey.result()
        return Column(name=name, type="ignore")

    def _begin(self, block: CellBlock, place: int, name: str) -> Numbers | Words | None:
        column = guessing.guess(block, place, name, self._types.get(name), self._outline)
        if column is None:
            return None
        limits = (self._choices.max_vocabulary, self._choices.hash_buckets)
        words = Words(column, self._outline, *limits)
        if column.type == "ignore":
            self._unusable.add(name)
        elif column.type in ("category", "list"):
            self._surveys[name] = words
        else:
            may_name = column.type == "number" and name not in self._types
            self._surveys[name] = Numbers(column, self._outline, words if may_name else None)
        return self._surveys.get(name)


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


def _is_key(survey: Numbers | Words) -> bool:
    if not isinstance(survey, Words) or survey.column.type != "category":
        return False
    return survey.count >= _ROWS_TO_TELL_A_KEY and survey.distinct > 0.9 * survey.count
