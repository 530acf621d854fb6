"""Reads Python values, from JSON, a record or an array, as the cells of a table's column."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.schema import Column, Table
from trainer.sources.chunks import Ragged
from trainer.sources.tables import cells, lists, values
from trainer.sources.tables.json_lines import as_cells
from trainer.sources.tables.table_file import Hints

# In days since 1970. A greater number counts seconds, or smaller units.
LATEST_DAY = 3_000_000


def raw(found: Sequence[object], column: Column, table: Table) -> np.ndarray | Ragged:
    """The column as an export takes it. A value that does not fit raises ValueError."""
    missing = table.marks(column)
    if column.type == "list":
        return _lists(found, column, missing)
    if column.type == "vector":
        matrix, strays, misfits = lists.as_matrix(as_cells(found), column.size, missing)
        if strays.any() or misfits.any():
            raise ValueError(f"{column.name!r} does not fit. Give {column.size} numbers or null")
        return values.narrowed(matrix, column)
    for value in (value for value in found if isinstance(value, list | dict)):
        raise ValueError(f"{value!r} is not a single value. Give text, a number or null")
    written = as_cells(found)
    if column.type == "category":
        return np.array(cells.text(written, missing))
    numbers = _numbers(written, column, table)
    if column.is_text:
        return np.array(cells.number_names(cells.text(written, missing), numbers))
    return values.narrowed(numbers, column)


def _lists(found: Sequence[object], column: Column, missing: Sequence[str]) -> Ragged:
    if column.revision == 1:
        split = (
            v if isinstance(v, list) else str(as_cells([v])[0]).split(column.format) for v in found
        )
        written = pa.array([as_cells(each).to_pylist() for each in split], pa.list_(pa.string()))
    else:
        written = as_cells(found)
    entries = lists.entries(written, column, missing)
    lengths = entries.lengths(len(found))
    if lengths.max() > values.MAX_LIST_VALUES:
        raise ValueError(
            f"{column.name!r} has {lengths.max():,} values. Give at most {values.MAX_LIST_VALUES:,}"
        )
    return Ragged(np.array(entries.values), lengths)


def _numbers(written: pa.Array, column: Column, table: Table) -> np.ndarray:
    missing = table.marks(column)
    numbers, strays = cells.numbers(written, ".", missing)
    if column.type == "date":
        strays |= np.abs(numbers) > LATEST_DAY
        for pattern in (cells.DATE_FORMATS[0], table.options.get("date_format", column.format)):
            days, undated = cells.dates(written, pattern, missing)
            numbers, strays = np.where(np.isnan(days), numbers, days), strays & undated
    elif (table.options.get("decimal") or column.format or Hints.of(table).decimal) == ",":
        # JSON's own numbers have points, so only text can have a decimal comma.
        has_comma = pc.match_substring(written, ",").to_numpy(zero_copy_only=False)
        others, not_commas = cells.numbers(written, ",", missing)
        numbers, strays = (
            np.where(has_comma, others, numbers),
            np.where(has_comma, not_commas, strays),
        )
    if strays.any():
        stray = written[int(strays.argmax())].as_py()
        raise ValueError(f"{column.name!r} is {stray!r}. Give a {column.type} or null")
    return numbers
