"""Reads a file's cells as the values of a run's columns, wherever the file has them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from trainer.errors import DataError, suggestion
from trainer.features import encoding
from trainer.features.columns import REVISION, Column, Table, positioned
from trainer.sources.cache.rows import Ragged
from trainer.sources.tables import cells, lists
from trainer.sources.tables.choices import plain_name
from trainer.sources.tables.reading import CellBlock, TableFile

MAX_LIST_VALUES = 200_000


def names_of(file: TableFile) -> list[str]:
    """A different name for each column. The second "a" is "a_2"."""
    names: dict[str, None] = {}
    written_names, counts = set(file.names), dict[str, int]()
    for index, written in enumerate(file.names):
        name = stem = written or f"column_{index}"
        while name in names or (name != written and name in written_names):
            counts[stem] = counts.get(stem, 1) + 1
            name = f"{stem}_{counts[stem]}"
        names[name] = None
    return list(names)


def locate(file: TableFile, table: Table, needed: Sequence[Column]) -> dict[str, int]:
    """Each of the table's columns that the file or its folders have, and its place in a block.

    One that a file may lack is empty there, and is noted in its `absent`.
    """
    folders, stored = file.folders(), set(map(plain_name, names_of(file)))
    outside = list(table.columns[len(positioned(table)) :])
    if file.has_header:
        outside += [
            column
            for column in positioned(table)
            if column.name in folders
            or column.is_optional
            or (file.omits_empty_columns and column.type not in ("label", "weight"))
        ]
    constants = [c.name for c in outside if plain_name(c.name) not in stored]
    places = {name: file.add_constant(name, folders.get(name, "")) for name in constants}
    file.absent = [c.name for c in needed if c.name in places and c.name not in folders]
    rest = tuple(column for column in table.columns if column.name not in places)
    needed = [column for column in needed if column.name not in places]
    return {**_own_places(file, dataclasses.replace(table, columns=rest), needed), **places}


def _own_places(file: TableFile, table: Table, needed: Sequence[Column]) -> dict[str, int]:
    names, wanted = names_of(file), [column.name for column in table.columns]
    loose = {plain_name(name): index for index, name in enumerate(names)}
    found = {name: loose[plain_name(name)] for name in wanted if plain_name(name) in loose}
    exact = {name: index for index, name in enumerate(names)}
    found.update({name: exact[name] for name in wanted if name in exact})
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
    written, missing = block.columns[place], table.marks(column)
    try:
        if column.type == "vector":
            return _vectors(block, place, column, table)
        if column.type == "date":
            pattern = block.file.date_format(place, written, column, table)
            return cells.dates(written, pattern, missing)
        return cells.numbers(written, block.file.decimal(place, written, column), missing)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return np.full(len(written), np.nan), np.ones(len(written), bool)


def _vectors(
    block: CellBlock, place: int, column: Column, table: Table
) -> tuple[np.ndarray, np.ndarray]:
    found, strays, misfits = lists.as_matrix(block.columns[place], column.size, table.marks(column))
    if misfits.any():
        raise DataError(
            f"{block.place(int(misfits.argmax()))}, does not have the {column.size:,} numbers that "
            f"other rows have in {column.name!r}. Give them one length. A new run can also set it "
            "to 'ignore' or 'list' in TableSource.types."
        )
    return found, strays


def number_names(
    block: CellBlock, place: int, found: np.ndarray, missing: Sequence[str]
) -> tuple[pa.Array, np.ndarray]:
    """The names of a column's distinct numbers, which were `found`, and each row's among them."""
    words, places = cells.distinct_text(block.columns[place], missing)
    distinct = np.empty(len(words))
    distinct[places] = found
    return cells.number_names(words, distinct), places


def single(block: CellBlock, place: int, column: Column) -> pa.Array:
    """The cells of a column that has one value a row."""
    if pa.types.is_list(block.columns[place].type):
        raise DataError(
            f"{block.file.path} has lists in column {column.name!r}, which is a {column.type}. "
            "Store one value a row there."
        )
    return block.columns[place]


def listed(block: CellBlock, place: int, column: Column, table: Table) -> lists.Entries:
    found = lists.entries(block.columns[place], column, table.marks(column))
    lengths = found.lengths(len(block))
    if lengths.max(initial=0) > MAX_LIST_VALUES:
        raise DataError(
            f"{block.place(int(lengths.argmax()))}, has {lengths.max():,} values in "
            f"{column.name!r}, and the limit is {MAX_LIST_VALUES:,}. Shorten that list."
        )
    return found


def stray_error(block: CellBlock, place: int, row: int, column: Column) -> DataError:
    kind = column.type if column.type in ("date", "vector") else "number"
    setting = "TableSource.task = 'classification'"
    if column.type != "label":
        setting = f"TableSource.types = {{{column.name!r}: 'category'}}"
    return DataError(
        f"{block.place(row)}, has {str(block.columns[place][row].as_py())[:80]!r} in column "
        f"{column.name!r}, which is not a {kind}. Correct it, or add it to TableSource.missing. A "
        f"new run can also set {setting}."
    )


def raw(block: CellBlock, place: int, column: Column, table: Table) -> np.ndarray | Ragged:
    """A column as an export takes it, once a list is padded."""
    missing = table.marks(column)
    if column.type == "category":
        return cells.text(single(block, place, column), missing).to_numpy(zero_copy_only=False)
    if column.type == "list":
        entries = listed(block, place, column, table)
        return Ragged(entries.values.to_numpy(zero_copy_only=False), entries.lengths(len(block)))
    found = numbers(block, place, column, table)
    if column.is_text:
        words, places = number_names(block, place, found, missing)
        return words.to_numpy(zero_copy_only=False)[places]
    return narrowed(found, column)


def narrowed(found: np.ndarray, column: Column) -> np.ndarray:
    if column.type == "id":
        return np.where(np.abs(found) < 2**62, found, -1).astype(np.int64)
    with np.errstate(over="ignore"):
        return found.astype(np.float32)


def fingerprints(text: pa.Array, revision: int = REVISION) -> np.ndarray:
    _, offsets, data = text.buffers()
    edges = np.frombuffer(offsets, np.int32)[text.offset : text.offset + len(text) + 1]
    joined = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    return encoding.fingerprints(joined, np.diff(edges), revision)
