"""Accounts for the records of a table's files while they are decoded, and notes what is odd."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.features.columns import Column
from trainer.schema import Schema
from trainer.sources import findings
from trainer.sources.cache.rows import Ragged
from trainer.sources.tables import cells, values
from trainer.sources.tables.inference import EMPTY
from trainer.sources.tables.outline import ROW_INDEX, unnamed_index
from trainer.sources.tables.reading import CellBlock, Tally
from trainer.sources.tables.scanning import Scanned, Split
from trainer.sources.tables.suspicions import Spellings, total_row

_SECS_A_DAY = 86400


class Values(NamedTuple):
    """What was read of a column in every row: numbers, or the fingerprints of some `words`."""

    numbers: np.ndarray = np.empty(0)
    keys: np.ndarray | Ragged | None = None
    words: pa.Array | None = None


class Audit:
    """It is given every block of some files, in their order."""

    def __init__(self, schema: Schema, split: Split) -> None:
        assert schema.table
        self.findings, self.tally = findings.Findings(), Tally()
        self._table, self._split = schema.table, split
        self._quantities = {
            column.name
            for column in schema.table.labels
            if not schema.all_labels[column.name if schema.labels else None].classes
        }
        self._spellings = Spellings()
        self._last: CellBlock | None = None
        self._dialects: dict[str, Mapping[str, str]] = {}

    def add(self, scanned: Scanned, read: Mapping[str, Values], labelled: np.ndarray) -> None:
        block, places, _ = scanned
        self.add_targets(scanned, read, labelled)
        if self._last is None or self._last.file.path != block.file.path:
            self._end_file()
            self._begin_file(scanned)
        self._last = block
        hashes = np.zeros(len(block), np.uint64)
        for column in self._table.columns:
            found = read.get(column.name)
            if found is None and column.name in places and column.reason != ROW_INDEX:
                found = self._read_ignored(column, block.columns[places[column.name]])
            if found is not None:
                hashes += findings.row_hashes(column.name, _comparable(column, found))
            if found is not None and found.words is not None:
                self._spellings.add(column, found.words, block.file.path)
            if found is not None and _is_measure(column):
                self.findings.measure(repr(column.name), found.numbers, block.place)
        self.findings.add_rows(block.file.source, hashes)

    def add_targets(
        self, scanned: Scanned, read: Mapping[str, Values], labelled: np.ndarray
    ) -> int:
        """Returns how many of the block's rows are used."""
        block, _, position = scanned
        used = int((self._split.used(position, len(block)) & labelled).sum())
        outcomes = {findings.USED: used, findings.HELD_OUT: int(labelled.sum()) - used}
        self.findings.count(outcomes | {findings.UNLABELLED: int((~labelled).sum())})
        measured = {name: findings.label_name(name) for name in self._quantities}
        if weight := self._table.weight:
            measured[weight.name] = findings.weight_name(weight.name)
        for name, what in measured.items():
            self.findings.measure(what, np.where(labelled, read[name].numbers, 0), block.place)
        return used

    def keep(self, notes: dict[str, object]) -> None:
        self._end_file()
        self.findings.count(self.tally.skipped)
        self.findings.spanning = self.tally.spanning
        self.findings.doubts |= {f"spelling {n}": d for n, d in self._spellings.doubts.items()}
        self.findings.keep(notes)
        notes["dialects"] = self._dialects

    def _begin_file(self, scanned: Scanned) -> None:
        file, taken = scanned.block.file, set(scanned.places.values())
        for name in file.absent:
            doubt = f"{file.path} has no column {name!r}, so its rows have no value there."
            self.findings.doubts.setdefault(f"absent {name}", doubt)
        index = unnamed_index(file)
        names = enumerate(values.names_of(file))
        self.findings.add_unused(n for place, n in names if place not in taken and n not in index)

    def _end_file(self) -> None:
        if self._last is None:
            return
        # Only a file that is cut into pieces is opened again by another reader.
        if self._last.start:
            self._dialects[self._last.file.path] = self._last.file.dialect
        if self._last.file.is_text and (doubt := total_row(self._last)):
            self.findings.doubts.setdefault("total", doubt)

    def _read_ignored(self, column: Column, written: pa.Array) -> Values | None:
        """Rows that differ only in an ignored column, such as their time, are not the same rows."""
        if pa.types.is_list(written.type):
            if column.reason == EMPTY and len(written.flatten()):
                self.findings.add_unused([column.name])
            return None
        words, places = cells.distinct_text(written, self._table.marks(column))
        # A run from before reasons were kept may have left it out on purpose.
        if column.reason == EMPTY and pc.any(pc.not_equal(words, "")).as_py():
            self.findings.add_unused([column.name])
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = pc.if_else(pc.equal(words, ""), None, words).cast(pa.float64())
            return Values(numbers=numbers.to_numpy(zero_copy_only=False)[places])
        # Arrow prints a time with all the decimals of its type.
        words = pc.replace_substring_regex(words, r"( 00:00:00)?(\.0+)?$", "")
        return Values(keys=values.fingerprints(words)[places])


def _is_measure(column: Column) -> bool:
    """Whole numbers may be names, and have buckets that an extreme one does not disturb."""
    return column.type in ("number", "raw", "vector") and not (column.is_whole or column.is_text)


def _comparable(column: Column, found: Values) -> np.ndarray | Ragged:
    """Values that are the same in any format, though one may hold a fraction as a float32."""
    if found.keys is not None:
        return found.keys
    numbers = found.numbers
    if column.type == "date":
        numbers = np.round(numbers * _SECS_A_DAY)
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = np.where(numbers % 1 == 0, numbers, numbers.astype(np.float32))
    return np.where(np.isnan(numbers), np.inf, numbers + 0.0)
