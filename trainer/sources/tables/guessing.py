"""Guesses a column's type from its name and its first cells."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.errors import ConfigError
from trainer.features.columns import KEY_NAME
from trainer.schema import Column, Table
from trainer.sources.tables import cells, values
from trainer.sources.tables.reading import CellBlock

_SAMPLE_ROWS = 2000
_LIST_SEPARATORS = "|;,"
UNUSABLE = "a nested type, or lists of numbers whose lengths differ"
# A tenth of the groups in real quantities start with 0, so this many cells would show one.
_CELLS_TO_TELL_A_LIST = 50


def guess(
    block: CellBlock, place: int, name: str, given: str | None, table: Table
) -> Column | None:
    """None while there has been no value to judge by. `given` is the user's choice of type."""
    written = block.columns[place]
    kind = written.type
    if pa.types.is_nested(kind) or given == "vector":
        return _guess_several(written, name, given, table)
    if given not in (None, "list", "date"):
        return Column(name=name, type=str(given))
    words = pc.take(*cells.distinct_text(written, table.missing))
    words = words.filter(pc.not_equal(words, ""))[:_SAMPLE_ROWS]
    if not len(words):
        return None
    if given == "list":
        return Column(
            name=name, type="list", format=_list_separator(words.to_pylist(), True) or "|"
        )
    if not given and _is_number_list(words):
        return Column(name=name, type="list", format=",")
    if pa.types.is_temporal(kind):
        return Column(name=name, type="date", format=cells.DATE_FORMATS[0])
    found, strays = cells.numbers(words, block.file.decimal(place), table.missing)
    if not given and strays.mean() <= 0.1:
        is_key = KEY_NAME.search(name) and not (found[np.isfinite(found)] % 1).any()
        return Column(name=name, type="category" if is_key else "number")
    sample = words[:200].to_pylist()
    dated = Column(name=name, type="date")
    has_digits = all(re.search(r"\d", word) for word in sample[:3])
    if pattern := table.options.get("date_format"):
        is_dated = cells.dates(words, pattern, table.missing)[1].mean() <= 0.1
    else:
        is_dated = has_digits and bool(values.date_formats(sample, table.missing))
    if given or is_dated:
        return Column(
            name=name, type="date", format=values.date_format(block.file, place, dated, table)
        )
    separator = _list_separator(words.to_pylist(), False)
    return Column(name=name, type="list" if separator else "category", format=separator)


def _guess_several(written: pa.Array, name: str, given: str | None, table: Table) -> Column | None:
    kind = getattr(written.type, "value_type", None)
    is_flat = not pa.types.is_nested(kind or written.type)
    if given and not (is_flat and given not in ("date", "id")):
        raise ConfigError(
            f"TableSource.types makes {name!r} a {given}, but it holds {written.type}. Store it as "
            "plain values or one list of them, or set it to 'ignore'."
        )
    if not is_flat:
        return Column(name=name, type="ignore")
    if given in ("list", "category") or not (given or pa.types.is_floating(kind)):
        return Column(name=name, type="list", format="|")
    entries, lengths = cells.vectors(written, table.missing)
    if not (sizes := np.unique(lengths[lengths > 0])).size:
        return None
    if given or len(sizes) == 1:
        return Column(name=name, type="vector", size=int(lengths[lengths > 0][0]))
    is_whole = pc.all(pc.equal(pc.trunc(entries), entries)).as_py()
    return Column(name=name, type="list" if is_whole else "ignore", format="|")


def _is_number_list(words: pa.Array) -> bool:
    """Whether cells like 101,117,104 are lists: one kind of number comes first and later."""
    if not pc.any(pc.match_substring(words, ",")).as_py():
        return False
    rows = [word.split(",") for word in set(words.to_pylist())]
    if not all(re.fullmatch(r"0|[1-9]\d*", part) for row in rows for part in row):
        return False
    firsts, later = {row[0] for row in rows}, [part for row in rows for part in row[1:]]
    # Two parts may be a decimal comma's.
    is_long = max(map(len, rows)) > 2 or {len(part) for part in (*firsts, *later)} == {3}
    is_alike = sum(part in firsts for part in later) * 2 > len(later)
    return is_long and is_alike and len(later) >= _CELLS_TO_TELL_A_LIST


def _list_separator(words: list[str], is_list: bool) -> str:
    """The mark that splits cells into values that repeat more than the cells do."""
    distinct, whole = set(words), "".join(words)
    for mark in (*_LIST_SEPARATORS, " "):
        if not (marks := whole.count(mark)):
            continue
        if is_list:
            return mark
        if mark == " ":
            # Names such as "United States" are one value. Sentences are many.
            fits = marks >= 3 * len(words) and len(distinct) * 2 > len(words) > 50
        else:
            parts = {part.strip() for word in distinct for part in word.split(mark)}
            fits = len(parts) < 0.8 * len(distinct)
        if fits:
            return mark
    return ""
