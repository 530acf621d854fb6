"""Notices rows that read well and are probably wrong: a total, or a value typed another way."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.features.columns import Column
from trainer.features.encoding import PADDING
from trainer.sources.tables import cells
from trainer.sources.tables.reading import CellBlock

_TOTAL = re.compile(
    r"(grand |sub-?)?(total(s|e|t|es)?|sum(me|ma)?|gesamt\w*|totaal|итого|合計|合计)\W*",
    re.IGNORECASE,
)
_LEAST_TERMS = 3


class Spellings:
    """Finds, for each column, a value that is not known and nearly matches one that is."""

    def __init__(self) -> None:
        self.doubts: dict[str, str] = {}
        self._known: dict[str, tuple[pa.Array, pa.Array]] = {}

    def add(self, column: Column, words: pa.Array, source: str) -> None:
        known = column.spellings if column.is_key else column.vocabulary
        if column.type == "number" or not known or column.name in self.doubts:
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
            self.doubts[column.name] = (
                f"{source} has {unseen[first].as_py()!r} in column {column.name!r}, which counts "
                f"as another value than {exact[places[first].as_py()].as_py()!r}. If they are "
                "the same, write them alike."
            )


def twins(column: Column) -> tuple[str, str] | None:
    """Two of a column's own values that nearly match."""
    known = column.spellings if column.is_key else column.vocabulary
    firsts: dict[str, str] = {}
    for word, folded in zip(known, _folded(pa.array(known, pa.string())).to_pylist(), strict=True):
        if column.type == "category" and firsts.setdefault(folded, word) != word:
            return firsts[folded], word
    return None


def total_row(last: CellBlock) -> str | None:
    """A warning if a file's last row says that it is a total, or has the sums of those above."""
    own = [column for column in last.columns[: len(last.file.names)] if _is_plain(column)]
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


def _is_plain(column: pa.Array) -> bool:
    return not pa.types.is_nested(column.type) and not pa.types.is_temporal(column.type)


@np.errstate(over="ignore", invalid="ignore")
def _ends_in_sum(column: pa.Array) -> bool:
    *terms, total = np.nan_to_num(cells.numbers(column, cells.proven_mark(column) or ".", ())[0])
    is_beyond = abs(total) > 2 * np.abs(terms).max(initial=0)
    return bool(is_beyond and len(terms) >= _LEAST_TERMS and np.isclose(sum(terms), total, 1e-6))


def _folded(words: pa.Array) -> pa.Array:
    """Without case, width, accents, spaces, leading zeros and a closing mark."""
    plain = pc.utf8_lower(pc.utf8_normalize(words, "NFKD"))
    return pc.replace_substring_regex(plain, r"^0+\B|\p{Mn}|\s|\b[.,;:!]+$", "")
