"""Reads Python values, from JSON, a record or an array, as the cells of a table's column."""

import json
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from trainer.schema import Column, Table
from trainer.sources.cache.rows import Ragged
from trainer.sources.tables import cells, values


def raw(found: Sequence[object], column: Column, table: Table) -> np.ndarray | Ragged:
    """The column as an export takes it. A value that does not fit raises ValueError."""
    if column.type == "list":
        return _lists(found, column, table)
    if column.type == "vector":
        return _vectors(found, column, table)
    written = _texts(found)
    if column.type == "category":
        return np.array(cells.text(written, table.missing))
    numbers = _numbers(written, column, table)
    if column.is_text:
        return np.array(cells.number_names(cells.text(written, table.missing), numbers))
    return values.narrowed(numbers, column)


def _lists(found: Sequence[object], column: Column, table: Table) -> Ragged:
    split = [v if isinstance(v, list) else _text(v).split(column.format) for v in found]
    if (longest := max(map(len, split))) > values.MAX_LIST_VALUES:
        raise ValueError(
            f"{column.name!r} has {longest:,} values. Give at most {values.MAX_LIST_VALUES:,}"
        )
    listed = pa.array([list(map(_text, items)) for items in split], pa.list_(pa.string()))
    words, lengths = cells.lists(listed, column.format, table.missing)
    return Ragged(np.array(words), lengths)


def _vectors(found: Sequence[object], column: Column, table: Table) -> np.ndarray:
    joined = (" ".join(_text(n) or "nan" for n in v) if isinstance(v, list) else v for v in found)
    entries, lengths = cells.vectors(_texts(list(joined)), table.missing)
    if set(lengths) - {0, column.size}:
        raise ValueError(f"{column.name!r} has another length. Give {column.size} numbers or null")
    numbers = np.full((len(found), column.size), np.nan)
    numbers[lengths > 0] = _numbers(entries, column, table).reshape(-1, column.size)
    return values.narrowed(numbers, column)


def _numbers(written: pa.Array, column: Column, table: Table) -> np.ndarray:
    numbers, strays = cells.numbers(written, ".", table.missing)
    for pattern in (cells.DATE_FORMATS[0], column.format) if column.type == "date" else ():
        days, undated = cells.dates(written, pattern, table.missing)
        numbers, strays = np.where(np.isnan(days), numbers, days), strays & undated
    if strays.any():
        stray = written[int(strays.argmax())].as_py()
        raise ValueError(f"{column.name!r} is {stray!r}. Give a {column.type} or null")
    return numbers


def _texts(found: Sequence[object]) -> pa.Array:
    return pa.array(map(_text, found), pa.string())


def _text(value: object) -> str:
    match value:
        case list() | dict():
            raise ValueError(f"{value!r} is not a single value. Give text, a number or null")
        case None | str():
            return value or ""
        case bytes():
            return value.decode()
        case float() | np.floating() if math.isfinite(value):
            return str(int(value) if value.is_integer() and abs(float(value)) < 2**63 else value)
    return json.dumps(value, default=float)
