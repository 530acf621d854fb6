"""Reads a file's cells as the values of a run's columns, wherever the file has them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from trainer.errors import DataError, suggestion
from trainer.features import encoding
from trainer.schema import Column, Table
from trainer.sources.cache.rows import Ragged
from trainer.sources.tables import cells
from trainer.sources.tables.layout import plain_name
from trainer.sources.tables.reading import CellBlock, TableFile


def names_of(file: TableFile) -> list[str]:
    """A different name for each column. The second "a" is "a_2"."""
    names: list[str] = []
    for index, written in enumerate(file.names):
        name = stem = written or f"column_{index}"
        count = 1
        while name in names or (name != written and name in file.names):
            count += 1
            name = f"{stem}_{count}"
        names.append(name)
    return names


def locate(file: TableFile, table: Table, needed: Sequence[Column]) -> dict[str, int]:
    """Each of the table's columns that the file has, and its place there."""
    names, wanted = names_of(file), [column.name for column in table.columns]
    loose = {plain_name(name): index for index, name in enumerate(names)}
    found = {name: loose[plain_name(name)] for name in wanted if plain_name(name) in loose}
    found.update({name: names.index(name) for name in wanted if name in names})
    lacking = [column.name for column in needed if column.name not in found]
    if file.has_header and (table.has_header or not lacking):
        if lacking:
            raise DataError(
                f"{file.path} has no column {', '.join(map(repr, lacking))}. It has "
                f"{', '.join(names[:50])}. Give it the columns that the run trains on."
                + suggestion(lacking[0], set(names) - set(wanted))
            )
        return found
    # Columns that are not needed may be left out: the weight, or that and the labels.
    spare = [column for column in table.columns if column not in needed]
    for kinds in ((), ("weight",), ("weight", "label")):
        order = [c.name for c in table.columns if not (c.type in kinds and c in spare)]
        if len(order) == len(names):
            return {name: index for index, name in enumerate(order)}
    raise DataError(
        f"{file.path} has {len(names)} columns and the training data has {len(wanted)}. With no "
        "header on both, columns are matched by position, so give it the same ones."
    )


def numbers(block: CellBlock, place: int, column: Column, table: Table) -> np.ndarray:
    """The values of a number, a date, an id or a numeric label."""
    values, strays = try_numbers(block, place, column, table)
    if strays.any():
        raise stray_error(block, place, int(strays.argmax()), column)
    return values


def try_numbers(
    block: CellBlock, place: int, column: Column, table: Table
) -> tuple[np.ndarray, np.ndarray]:
    """The values, and which cells hold something else."""
    written = block.columns[place]
    try:
        if column.type == "date":
            pattern = date_format(block.file, place, column, table)
            return cells.dates(written, pattern, table.missing)
        return cells.numbers(written, block.file.decimal(place), table.missing)
    except pa.ArrowNotImplementedError:
        return np.full(len(written), np.nan), np.ones(len(written), bool)


def stray_error(block: CellBlock, place: int, row: int, column: Column) -> DataError:
    kind = "date" if column.type == "date" else "number"
    return DataError(
        f"{block.place(row)}, has {str(block.columns[place][row].as_py())[:80]!r} in column "
        f"{column.name!r}, which is not a {kind}. Correct it, add it to TableSource.missing, or "
        f"train with TableSource.types = {{{column.name!r}: 'category'}}."
    )


def date_formats(sample: Sequence[str], missing: Sequence[str]) -> list[str]:
    """The formats that fit the most of these cells, if that is nearly all of them."""
    written = pa.array(sample, pa.string())
    strays = {f: int(cells.dates(written, f, missing)[1].sum()) for f in cells.DATE_FORMATS}
    fewest = min(strays.values())
    present = sum(not cells.looks_missing(cell) for cell in sample)
    return [f for f, count in strays.items() if count == fewest <= present / 10]


def date_format(file: TableFile, place: int, column: Column, table: Table) -> str:
    """How this file writes a column's dates. The training data's way wins where it fits."""
    if place not in file.date_formats:
        given = table.options.get("date_format")
        fitting = [given] if given else date_formats(file.sample(place), table.missing)
        if column.format in fitting or not fitting:
            fitting = [column.format or cells.DATE_FORMATS[0]]
        if len(fitting) > 1 and (example := next(filter(None, file.sample(place)), "")):
            raise DataError(
                f"{file.path} has dates such as {example!r} in column {column.name!r}, which may "
                f"be {' or '.join(fitting)}. Set TableSource.date_format to the right one."
            )
        file.date_formats[place] = fitting[0]
    return file.date_formats[place]


def raw(block: CellBlock, place: int, column: Column, table: Table) -> np.ndarray:
    """A column as an export takes it."""
    written = block.columns[place]
    if column.type == "category":
        return cells.text(written, table.missing).to_numpy(zero_copy_only=False)
    if column.type == "list":
        values, lengths = cells.lists(written, column.format, table.missing)
        return Ragged(values.to_numpy(zero_copy_only=False), lengths).padded("")
    found = numbers(block, place, column, table)
    if column.type == "id":
        return np.where(np.abs(found) < 2**62, found, -1).astype(np.int64)
    with np.errstate(over="ignore"):
        return found.astype(np.float32)


def fingerprints(text: pa.Array) -> np.ndarray:
    _, offsets, data = text.buffers()
    edges = np.frombuffer(offsets, np.int32)[text.offset : text.offset + len(text) + 1]
    joined = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    return encoding.fingerprints(joined, np.diff(edges))
