"""Reads one column of a block of cells as the values that the run's schema says it holds."""

import numpy as np
import pyarrow as pa

from trainer.errors import DataError
from trainer.features import encoding
from trainer.schema import REVISION, Column
from trainer.sources.chunks import Ragged
from trainer.sources.tables import cells, lists
from trainer.sources.tables.table_file import CellBlock

MAX_LIST_VALUES = 200_000


class ColumnValues:
    """A column's cells in a block. Errors name the file, row and column."""

    def __init__(self, block: CellBlock, column: Column) -> None:
        self.block, self.index, self.column = block, block.file.indices[column.name], column
        self.written = block.columns[self.index]
        self.missing = block.file.table.marks(column)

    def numbers(self) -> np.ndarray:
        """Returns the values of a number, a vector, a date, an id or a numeric label."""
        numbers, strays = self.try_numbers()
        if strays.any():
            raise self.stray_error(strays)
        return numbers

    def try_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the numbers, and the strays: which cells hold something else."""
        try:
            if self.column.type == "vector":
                return self._vectors()
            if self.column.type == "date":
                file = self.block.file
                pattern = file.date_format(self.index, self.written, self.column, self.missing)
                return cells.dates(self.written, pattern, self.missing)
            return cells.numbers(self.written, self.decimal_mark(), self.missing)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            return np.full(len(self.block), np.nan), np.ones(len(self.block), bool)

    def decimal_mark(self) -> str:
        return self.block.file.decimal_mark(self.index, self.written, self.column)

    def stray_error(self, strays: np.ndarray) -> DataError:
        """Returns the error for the first of the cells that are not numbers."""
        row, column = int(strays.argmax()), self.column
        kind = column.type if column.type in ("date", "vector") else "number"
        setting = "TableSource.task = 'classification'"
        if column.type != "label":
            setting = f"TableSource.types = {{{column.name!r}: 'category'}}"
        return DataError(
            f"{self.block.place(row)}, has {str(self.written[row].as_py())[:80]!r} in column "
            f"{column.name!r}, which is not a {kind}. Correct it, or add it to "
            f"TableSource.missing. A new run can also set {setting}."
        )

    def number_names(self, numbers: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Returns its distinct `numbers` as text, and each row's index among them."""
        words, codes = cells.distinct_text(self.written, self.missing)
        distinct = np.empty(len(words))
        distinct[codes] = numbers
        return cells.number_names(words, distinct), codes

    def scalars(self) -> pa.Array:
        """Returns the cells of a column that must have one value a row."""
        if pa.types.is_list(self.written.type):
            raise DataError(
                f"{self.block.file.path} has lists in column {self.column.name!r}, which is a "
                f"{self.column.type}. Store one value a row there."
            )
        return self.written

    def entries(self) -> lists.Entries:
        """Returns the entries of a list."""
        entries = lists.entries(self.written, self.column, self.missing)
        lengths = entries.lengths(len(self.block))
        if lengths.max(initial=0) > MAX_LIST_VALUES:
            raise DataError(
                f"{self.block.place(int(lengths.argmax()))}, has {lengths.max():,} values in "
                f"{self.column.name!r}, and the limit is {MAX_LIST_VALUES:,}. Shorten that list."
            )
        return entries

    def raw(self) -> np.ndarray | Ragged:
        """Returns the column as an export takes it, except that a list is not padded."""
        if self.column.type == "category":
            return np.asarray(cells.text(self.scalars(), self.missing))
        if self.column.type == "list":
            entries = self.entries()
            return Ragged(np.asarray(entries.values), entries.lengths(len(self.block)))
        numbers = self.numbers()
        if self.column.is_text:
            words, codes = self.number_names(numbers)
            return np.asarray(words)[codes]
        return narrowed(numbers, self.column)

    def _vectors(self) -> tuple[np.ndarray, np.ndarray]:
        size = self.column.size
        matrix, strays, misfits = lists.as_matrix(self.written, size, self.missing)
        if misfits.any():
            raise DataError(
                f"{self.block.place(int(misfits.argmax()))}, does not have the {size:,} numbers "
                f"that other rows have in {self.column.name!r}. Give them one length. A new run "
                "can also set it to 'ignore' or 'list' in TableSource.types."
            )
        return matrix, strays


def narrowed(numbers: np.ndarray, column: Column) -> np.ndarray:
    """Returns float64 values in the type that an export takes: int64 for ids, or float32."""
    if column.type == "id":
        return np.where(np.abs(numbers) < 2**62, numbers, -1).astype(np.int64)
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def fingerprints(text: pa.Array, revision: int = REVISION) -> np.ndarray:
    """Returns the fingerprint of each string, straight from Arrow's buffers."""
    _, offsets, data = text.buffers()
    edges = np.frombuffer(offsets, np.int32)[text.offset : text.offset + len(text) + 1]
    joined = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    return encoding.fingerprints(joined, np.diff(edges), revision)
