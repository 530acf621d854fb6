"""Guesses a column's type from its name and its first cells."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.schema import Column, Table
from trainer.sources.tables import cells, values
from trainer.sources.tables.reading import CellBlock

_KEY_NAME = re.compile(r"(?i:(^|[\W_])(id|key|zip|code))$|[a-z]I[dD]$")
_SAMPLE_ROWS = 2000
_LIST_SEPARATORS = "|;,"
UNUSABLE = "a nested type"


def guess(
    block: CellBlock, place: int, name: str, given: str | None, table: Table
) -> Column | None:
    """None while there has been no value to judge by. `given` is the user's choice of type."""
    written = block.columns[place]
    kind = written.type
    if pa.types.is_list(kind):
        is_words = not (
            pa.types.is_floating(kind.value_type) or pa.types.is_nested(kind.value_type)
        )
        return Column(name=name, type="list" if is_words else "ignore", format="|")
    if pa.types.is_nested(kind) or pa.types.is_duration(kind) or pa.types.is_time(kind):
        return Column(name=name, type="ignore")
    if given not in (None, "list", "date"):
        return Column(name=name, type=str(given))
    words = cells.text(written, table.missing)
    words = words.filter(pc.not_equal(words, ""))[:_SAMPLE_ROWS]
    if not len(words):
        return None
    if given == "list":
        return Column(
            name=name, type="list", format=_list_separator(words.to_pylist(), True) or "|"
        )
    if pa.types.is_temporal(kind):
        return Column(name=name, type="date", format=cells.DATE_FORMATS[0])
    found, strays = cells.numbers(words, block.file.decimal(place), table.missing)
    if not given and strays.mean() <= 0.1:
        is_key = _KEY_NAME.search(name) and not (found[np.isfinite(found)] % 1).any()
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


def _list_separator(words: list[str], is_list: bool) -> str:
    """The mark that splits cells into values that repeat more than the cells do."""
    distinct = len(set(words))
    for mark in (*_LIST_SEPARATORS, " "):
        parts = [[part.strip() for part in word.split(mark)] for word in words]
        flat = [part for row in parts for part in row]
        if mark == " " and not is_list:
            # Names such as "United States" are one value. Sentences are many.
            fits = len(flat) >= 4 * len(words) and distinct * 2 > len(words) > 50
        else:
            fits = len(flat) > len(words) and (is_list or len(set(flat)) < 0.8 * distinct)
        if fits:
            return mark
    return ""
