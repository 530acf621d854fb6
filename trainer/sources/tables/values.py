"""Reads a file's cells as the values of a run's columns, wherever the file has them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from trainer.errors import DataError, suggestion
from trainer.features import encoding
from trainer.features.columns import positioned
from trainer.schema import Column, Table
from trainer.sources.cache.rows import Ragged
from trainer.sources.tables import cells
from trainer.sources.tables.layout import plain_name
from trainer.sources.tables.reading import CellBlock, TableFile

MAX_LIST_VALUES = 200_000


class Uneven(DataError):
    """A vector has another length than the others."""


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
    """Each of the table's columns that the file or its folders have, and its place in a block."""
    folders, from_folders = file.folders(), table.columns[len(positioned(table)) :]
    if file.has_header:
        from_folders += tuple(column for column in positioned(table) if column.name in folders)
    stored = {plain_name(name) for name in file.names}
    constants = [c.name for c in from_folders if plain_name(c.name) not in stored]
    places = {name: file.add_constant(name, folders.get(name, "")) for name in constants}
    for column in needed:
        if column.name in constants and column.name not in folders:
            file.notes.append(
                f"skipped {column.name!r}, since it is in no folder {column.name}=..."
            )
    rest = tuple(column for column in table.columns if column.name not in places)
    needed = [column for column in needed if column.name not in places]
    return {**_own_places(file, dataclasses.replace(table, columns=rest), needed), **places}


def _own_places(file: TableFile, table: Table, needed: Sequence[Column]) -> dict[str, int]:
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
    spare = {column.name for column in table.columns} - {column.name for column in needed}
    for kinds in ((), ("weight",), ("weight", "label")):
        order = [c.name for c in table.columns if not (c.type in kinds and c.name in spare)]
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
        if column.type == "vector":
            return _vectors(block, place, column, table)
        if column.type == "date":
            pattern = date_format(block.file, place, column, table)
            return cells.dates(written, pattern, table.missing)
        return cells.numbers(written, block.file.decimal(place), table.missing)
    except pa.ArrowNotImplementedError:
        return np.full(len(written), np.nan), np.ones(len(written), bool)


def _vectors(
    block: CellBlock, place: int, column: Column, table: Table
) -> tuple[np.ndarray, np.ndarray]:
    entries, lengths = cells.vectors(block.columns[place], table.missing)
    if (misfits := (lengths != column.size) & (lengths > 0)).any():
        row = int(misfits.argmax())
        raise Uneven(
            f"{block.place(row)}, has {lengths[row]} numbers in {column.name!r}, where others have "
            f"{column.size}. Give them one length, or set it to 'ignore' in TableSource.types."
        )
    found, strays = np.full((len(block), column.size), np.nan), np.zeros(len(block), bool)
    numbers, others = (
        a.reshape(-1, column.size) for a in cells.numbers(entries, ".", table.missing)
    )
    found[lengths > 0], strays[lengths > 0] = numbers, others.any(1)
    return found, strays


def number_names(
    block: CellBlock, place: int, found: np.ndarray, table: Table
) -> tuple[pa.Array, np.ndarray]:
    """The names of a column's distinct numbers, which were `found`, and each row's among them."""
    words, places = cells.distinct_text(block.columns[place], table.missing)
    distinct = np.empty(len(words))
    distinct[places] = found
    return cells.number_names(words, distinct), places


def listed(
    block: CellBlock, place: int, column: Column, table: Table, used: np.ndarray | None = None
) -> tuple[pa.Array, np.ndarray]:
    """The values in the `used` rows of a list, end to end, and how many each of those rows has."""
    rows = np.arange(len(block)) if used is None else np.flatnonzero(used)
    words, lengths = cells.lists(block.columns[place].take(rows), column.format, table.missing)
    if lengths.max(initial=0) > MAX_LIST_VALUES:
        raise DataError(
            f"{block.place(rows[lengths.argmax()])}, has {lengths.max():,} values in "
            f"{column.name!r}, and the limit is {MAX_LIST_VALUES:,}. Shorten that list."
        )
    return words, lengths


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


def raw(block: CellBlock, place: int, column: Column, table: Table) -> np.ndarray | Ragged:
    """A column as an export takes it, once a list is padded."""
    written = block.columns[place]
    if column.type == "category":
        return cells.text(written, table.missing).to_numpy(zero_copy_only=False)
    if column.type == "list":
        words, lengths = listed(block, place, column, table)
        return Ragged(words.to_numpy(zero_copy_only=False), lengths)
    found = numbers(block, place, column, table)
    if column.is_text:
        words, places = number_names(block, place, found, table)
        return words.to_numpy(zero_copy_only=False)[places]
    return narrowed(found, column)


def narrowed(found: np.ndarray, column: Column) -> np.ndarray:
    if column.type == "id":
        return np.where(np.abs(found) < 2**62, found, -1).astype(np.int64)
    with np.errstate(over="ignore"):
        return found.astype(np.float32)


def fingerprints(text: pa.Array) -> np.ndarray:
    _, offsets, data = text.buffers()
    edges = np.frombuffer(offsets, np.int32)[text.offset : text.offset + len(text) + 1]
    joined = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    return encoding.fingerprints(joined, np.diff(edges))
