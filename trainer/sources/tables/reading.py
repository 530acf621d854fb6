"""A table's file as batches of columns, whatever its format."""

import contextlib
import csv
import dataclasses
import lzma
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from trainer.errors import DataError
from trainer.sources.files import File
from trainer.sources.tables.layout import MAX_ROW_BYTES

BATCH_CELLS = 1 << 19


@dataclasses.dataclass(frozen=True)
class Batch:
    """Some rows of a file. `first_row` counts the file's rows of data from 1."""

    file: "TableFile"
    columns: Sequence[pa.Array]
    first_row: int

    def __len__(self) -> int:
        return len(self.columns[0])

    def place(self, row: int) -> str:
        return f"{self.file.path}, row {self.first_row + row:,} of the data"


class TableFile:
    """`names` has "" for a column with none. `notes` says what was unusual about the file."""

    names: list[str]
    has_header = True

    def __init__(self, file: File, options: Mapping[str, Any]) -> None:
        self.path = file.path
        self.size = file.size
        self.bytes_read = 0
        self.notes: list[str] = []
        self.date_formats: dict[int, str] = {}  # by column, once one is known to hold dates
        self._file = file
        self._options = options

    def batches(self) -> Iterator[Batch]:
        row = 1
        with self._errors():
            for columns in self._columns():
                if len(columns[0]):
                    yield Batch(self, columns, row)
                    row += len(columns[0])

    def sample(self, column: int) -> list[str]:
        """Some cells from the top of a column of text."""
        return []

    def decimal(self, column: int) -> str:
        return str(self._options.get("decimal", "."))

    def _columns(self) -> Iterator[list[pa.Array]]:
        raise NotImplementedError

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise DataError(
                f"{self.path} cannot be decoded: {error}. Set TableSource.encoding."
            ) from None
        except (pa.ArrowException, csv.Error, EOFError, zlib.error, lzma.LZMAError) as error:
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


def decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def simplest(column: pa.Array) -> pa.Array:
    """The column in the plainest type that holds it: text as strings, and lists as lists."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return simplest(column.dictionary_decode())
    if pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return column.cast(pa.list_(kind.value_type))
    if kind in (pa.binary(), pa.large_binary(), pa.large_string(), pa.string_view(), pa.null()):
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:
            encoded = pc.dictionary_encode(column)
            return pa.array(map(decoded, encoded.dictionary.to_pylist())).take(encoded.indices)
    return column
