"""Accounts for each record of a table while it is decoded, and notices what looks wrong.

Some rows read well and are probably mistakes: a total at the end, or a value typed another way.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.features.encoding import PADDING
from trainer.schema import Column, Schema
from trainer.sources import findings
from trainer.sources.chunks import Ragged
from trainer.sources.tables import cells, values
from trainer.sources.tables.scanning import Split
from trainer.sources.tables.settings import EMPTY, ROW_INDEX
from trainer.sources.tables.table_file import CellBlock, TableFile

_SECS_A_DAY = 86400
_TOTAL = re.compile(
    r"(grand |sub-?)?(total(s|e|t|es)?|sum(me|ma)?|gesamt\w*|totaal|итого|合計|合计)\W*",
    re.IGNORECASE,
)
_LEAST_TERMS = 3


class ReadValues(NamedTuple):
    """What was read of a column in every row: numbers, or the fingerprints of some `words`."""

    numbers: np.ndarray = np.empty(0)
    keys: np.ndarray | Ragged | None = None
    words: pa.Array | None = None


class Audit:
    """Collects the Findings of some files. It must be given every block, in order."""

    def __init__(self, schema: Schema, split: Split) -> None:
        assert schema.table
        self.findings = findings.Findings()
        self._table, self._split = schema.table, split
        # By column, what messages call the labels that are quantities, and the weight.
        quantities = [c.name for c in self._table.labels if not schema.classes_of(c)]
        self._measured = {name: findings.LABEL + repr(name) for name in quantities}
        weight = self._table.weight
        if weight:
            self._measured[weight.name] = findings.WEIGHT + repr(weight.name)
        self._spellings = SpellingCheck()
        self._last: CellBlock | None = None
        self._dialects: dict[str, Mapping[str, str]] = {}

    def add(self, block: CellBlock, read: Mapping[str, ReadValues], labelled: np.ndarray) -> None:
        indices = block.file.indices
        self.add_targets(block, read, labelled)
        if self._last is None or self._last.file.path != block.file.path:
            self._end_file()
            self._begin_file(block.file)
        self._last = block
        hashes = np.zeros(len(block), np.uint64)
        for column in self._table.columns:
            found = read.get(column.name)
            if found is None and column.name in indices and column.reason != ROW_INDEX:
                found = self._read_ignored(column, block.columns[indices[column.name]])
            if found is None:
                continue
            hashes += findings.row_hashes(column.name, _comparable(column, found))
            if found.words is not None:
                self._spellings.add(column, found.words, block.file.path)
            if _is_measure(column):
                self.findings.measure(repr(column.name), found.numbers, block.place)
        self.findings.add_rows(block.file.source, hashes)

    def add_targets(
        self, block: CellBlock, read: Mapping[str, ReadValues], labelled: np.ndarray
    ) -> int:
        """Counts a block's rows, and measures its labels and weights. Returns the rows used."""
        used = int((self._split.used(block.position, len(block)) & labelled).sum())
        self.findings.count(findings.USED, used)
        self.findings.count(findings.HELD_OUT, labelled.sum() - used)
        self.findings.count(findings.UNLABELLED, (~labelled).sum())
        for name, what in self._measured.items():
            self.findings.measure(what, np.where(labelled, read[name].numbers, 0), block.place)
        return used

    def save_to(self, notes: dict[str, object]) -> None:
        self._end_file()
        self.findings.warnings |= {f"spelling {n}": d for n, d in self._spellings.warnings.items()}
        self.findings.save_to(notes)
        notes["dialects"] = self._dialects

    def _begin_file(self, file: TableFile) -> None:
        taken = set(file.indices.values())
        for name in file.absent:
            warning = f"{file.path} has no column {name!r}, so its rows have no value there."
            self.findings.warnings.setdefault(f"absent {name}", warning)
        others = [name for index, name in enumerate(file.unique_names) if index not in taken]
        self.findings.add_unused(name for name in others if name not in file.unnamed_index)

    def _end_file(self) -> None:
        if self._last is None:
            return
        # Only a file that is cut into pieces is opened again by another reader.
        if self._last.start:
            self._dialects[self._last.file.path] = self._last.file.dialect
        warning = total_row_warning(self._last)
        if warning:
            self.findings.warnings.setdefault("total", warning)

    def _read_ignored(self, column: Column, written: pa.Array) -> ReadValues | None:
        """Reads an ignored column, since rows that differ only there are not the same rows."""
        if pa.types.is_list(written.type):
            if column.reason == EMPTY and len(written.flatten()):
                self.findings.add_unused([column.name])
            return None
        words, codes = cells.distinct_text(written, self._table.marks(column))
        # A column with no stored reason may have been left out on purpose.
        if column.reason == EMPTY and pc.any(pc.not_equal(words, "")).as_py():
            self.findings.add_unused([column.name])
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = pc.if_else(pc.equal(words, ""), None, words).cast(pa.float64())
            return ReadValues(np.asarray(numbers)[codes])
        # Arrow prints a time with all the decimals of its type.
        words = pc.replace_substring_regex(words, r"( 00:00:00)?(\.0+)?$", "")
        return ReadValues(keys=values.fingerprints(words)[codes])


def _is_measure(column: Column) -> bool:
    """Returns whether an extreme value would disturb a column. Whole numbers may be names."""
    return column.type in ("number", "raw", "vector") and not (column.is_whole or column.is_text)


def _comparable(column: Column, found: ReadValues) -> np.ndarray | Ragged:
    """Returns values that are the same in any format, though one may hold only float32."""
    if found.keys is not None:
        return found.keys
    numbers = found.numbers
    if column.type == "date":
        numbers = np.round(numbers * _SECS_A_DAY)
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = np.where(numbers % 1 == 0, numbers, numbers.astype(np.float32))
    return np.where(np.isnan(numbers), np.inf, numbers + 0.0)


class SpellingCheck:
    """Finds, for each column, a value that is not known and nearly matches one that is."""

    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}
        self._known: dict[str, tuple[pa.Array, pa.Array]] = {}

    def add(self, column: Column, words: pa.Array, source: str) -> None:
        known = column.spellings if column.is_key else column.vocabulary
        if column.type == "number" or not known or column.name in self.warnings:
            return
        if column.name not in self._known:
            exact = pa.array(known, pa.string())
            self._known[column.name] = exact, _folded(exact)
        exact, folded = self._known[column.name]
        words = pc.unique(words.filter(pc.not_equal(words, "")))
        unseen = words.filter(pc.invert(pc.is_in(words, exact)))
        places = pc.index_in(_folded(unseen), folded) if len(unseen) else unseen
        if places.null_count < len(places):
            first = pc.index(pc.is_valid(places), True).as_py()
            self.warnings[column.name] = (
                f"{source} has {unseen[first].as_py()!r} in column {column.name!r}, which counts "
                f"as another value than {exact[places[first].as_py()].as_py()!r}. If they are "
                "the same, write them alike."
            )


def similar_values(column: Column) -> tuple[str, str] | None:
    """Returns two of a category's own values that nearly match, if it has any."""
    if column.type != "category":
        return None
    known = column.spellings if column.is_key else column.vocabulary
    firsts: dict[str, str] = {}
    for word, folded in zip(known, _folded(pa.array(known, pa.string())).to_pylist(), strict=True):
        if firsts.setdefault(folded, word) != word:
            return firsts[folded], word
    return None


def total_row_warning(last: CellBlock) -> str | None:
    """Returns a warning if a text's last row is called a total, or has the sums of the rest."""
    if not last.file.is_text:
        return None
    own = last.columns[: len(last.file.names)]
    row = [str(column[-1].as_py() or "").strip(PADDING) for column in own]
    is_named = any(
        _TOTAL.fullmatch(cell) and pc.sum(pc.equal(column, column[-1])).as_py() == 1
        for cell, column in zip(row, own, strict=True)
    )
    if is_named or (last.first_row == 1 and "" in row and any(map(_ends_in_sum, own))):
        return (
            f"{last.place(len(last) - 1)}, looks like a total: {', '.join(row)[:80]!r}. It is "
            "taken as a row like any other, so remove it if it is one."
        )
    return None


@np.errstate(over="ignore", invalid="ignore")
def _ends_in_sum(column: pa.Array) -> bool:
    *terms, total = np.nan_to_num(cells.numbers(column, cells.proven_mark(column) or ".", ())[0])
    is_beyond = abs(total) > 2 * np.abs(terms).max(initial=0)
    return bool(is_beyond and len(terms) >= _LEAST_TERMS and np.isclose(sum(terms), total, 1e-6))


def _folded(words: pa.Array) -> pa.Array:
    """Returns words without case, width, accents, spaces, leading zeros and a closing mark."""
    plain = pc.utf8_lower(pc.utf8_normalize(words, "NFKD"))
    return pc.replace_substring_regex(plain, r"^0+\B|\p{Mn}|\s|\b[.,;:!]+$", "")
