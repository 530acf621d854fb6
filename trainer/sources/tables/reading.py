"""A table's file as blocks of columns, whatever its format."""

import contextlib
import csv
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from trainer.errors import DataError
from trainer.sources.files import BAD_PACKING, WHOLE, File, Span, named_folders
from trainer.sources.tables.layout import MAX_ROW_BYTES

BLOCK_CELLS = 1 << 19
# Each column of a block costs the same few calls, however short it is.
LEAST_BLOCK_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class CellBlock:
    """Some rows of a file. `first_row` counts the file's rows of data from 1.

    Reading can begin again at `start`, and come to them.
    """

    file: "TableFile"
    columns: Sequence[pa.Array]
    first_row: int
    start: int = 0

    def __len__(self) -> int:
        return len(self.columns[0])

    def place(self, row: int) -> str:
        return f"{self.file.path}, row {self.first_row + row:,} of the data"


class TableFile:
    """`names` has "" for a column with none. `notes` says what was unusual about the file.

    In a block, the `constants` follow the file's own columns.
    """

    names: list[str]
    has_header = True
    # Whether positions count the columns that come from folders, ahead of its own.
    counts_folders = False

    def __init__(self, file: File, options: Mapping[str, Any]) -> None:
        self.path = file.path
        self.size = file.size
        self.bytes_read = 0
        self.notes: list[str] = []
        self.date_formats: dict[int, str] = {}  # by column, once one is known to hold dates
        self.constants: dict[str, str] = {}
        self._file = file
        self._options = options

    def blocks(self, span: Span = WHOLE) -> Iterator[CellBlock]:
        row = self._rows_before(span) + 1
        with self._errors():
            for start, columns in self._columns(span):
                if len(columns[0]):
                    yield self._block(columns, row, start)
                    row += len(columns[0])

    def folders(self) -> dict[str, str]:
        """What the names of all the folders above it say, and the file does not."""
        return {name: value for name, value in named_folders(self.path) if name not in self.names}

    def add_constant(self, name: str, value: str) -> int:
        """Gives every row this cell, and returns its place."""
        self.constants[name] = value
        return len(self.names) + list(self.constants).index(name)

    def sample(self, column: int) -> list[str]:
        """Some cells from the top of a column of text."""
        return []

    def decimal(self, column: int) -> str:
        return str(self._options.get("decimal", "."))

    def _columns(self, span: Span) -> Iterator[tuple[int, list[pa.Array]]]:
        """Each block's `start` and columns."""
        raise NotImplementedError

    def _rows_before(self, span: Span) -> int:
        """For messages. Text is cut only once all of it has been found sound."""
        return 0

    def _block(self, columns: Sequence[pa.Array], row: int, start: int) -> CellBlock:
        constants = [pa.repeat(value, len(columns[0])) for value in self.constants.values()]
        return CellBlock(self, [*columns, *constants], row, start)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 30, 0) : error.end + 10]
            raise DataError(
                f"{self.path} is not {error.encoding} at {bytes(near)!r}. Correct that, or set "
                "TableSource.encoding."
            ) from None
        except (pa.ArrowException, csv.Error, UnicodeError, *BAD_PACKING) as error:
            if re.search("straddl|field limit", str(error)):
                raise self._too_long() from None
            raise DataError(
                f"{self.path} is damaged or cut short: {error}. Copy or write it again."
            ) from None

    def _too_long(self) -> DataError:
        return DataError(
            f"{self.path} has a row of more than {MAX_ROW_BYTES >> 20} MiB, which is the limit. "
            "Look for a quote that is never closed, or shorten the row."
        )


def omissions(notes: Sequence[str]) -> str:
    return "; ".join(note for note in notes if note.startswith("skipped"))
