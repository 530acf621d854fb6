"""A table's file as blocks of columns, whatever its format."""

import collections
import contextlib
import csv
import dataclasses
import threading
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from trainer.errors import DataError
from trainer.features.columns import Column, Table, positioned
from trainer.sources.files import BAD_PACKING, WHOLE, File, Span, named_folders
from trainer.sources.tables import cells
from trainer.sources.tables.choices import Options

BLOCK_CELLS = 1 << 19
# Each column of a block costs the same few calls, however short it is.
LEAST_BLOCK_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Hints:
    """What is known of a table before a file of it is opened.

    `names` are columns that the file may have, `width` how many the first file had, and `dialect`
    and `decimal` how the run's files are written.
    """

    options: Options
    names: Sequence[str] = ()
    has_header: bool = True
    width: int = 0
    dialect: Mapping[str, str] = dataclasses.field(default_factory=dict)
    decimal: str = ""

    @classmethod
    def of(cls, table: Table) -> "Hints":
        marks = {column.format for column in table.columns if column.type != "list"} & {".", ","}
        return cls(
            Options(**table.options),  # type: ignore[typeddict-item]
            [column.name for column in table.columns if table.has_header],
            table.has_header,
            len(positioned(table)),
            table.dialect,
            marks.pop() if len(marks) == 1 else "",
        )


@dataclasses.dataclass
class Tally:
    """What a reading of a file met besides its rows."""

    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    spanning: int = 0  # records that take several lines
    empty_rows: int = 0  # that were kept
    bytes_read: int = 0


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
    """An open table. `names` has "" for a column with none, and `notes` says what was unusual.

    In a block, the `constants` follow the file's own columns. `dialect` has what has been settled
    of how the file is written. Each entry holds for all of its rows, so a reader of one span can be
    given the entries, and need not look through the whole file for them.
    """

    names: list[str]
    has_header = True
    # Whether positions count the columns that come from folders, ahead of its own.
    counts_folders = False
    # Whether a column that it lacks only means that no row of it has a value there.
    omits_empty_columns = False
    # The places of columns that its writer says are an index.
    index: Sequence[int] = ()
    separator = ","
    # Whether it is delimited text, which a person may have edited.
    is_text = False

    def __init__(self, file: File, hints: Hints) -> None:
        self.path = file.path
        self.size = file.size
        self.notes: list[str] = []
        self.absent: list[str] = []  # columns that are wanted of it, and that it may lack
        self.dialect: dict[str, str] = dict(file.dialect)
        self.constants: dict[str, str] = {}
        self.source = file
        self._hints = hints
        self._lock = threading.RLock()

    def blocks(
        self, span: Span = WHOLE, tally: Tally | None = None, *, keep_empty: bool = False
    ) -> Iterator[CellBlock]:
        """Its rows. With `keep_empty`, they include any rows of empty cells before the last row."""
        row = self._rows_before(span) + 1
        with self._errors():
            for start, columns in self._columns(span, tally or Tally(), keep_empty):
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

    def decimal(self, place: int, written: pa.Array, column: Column) -> str:
        """The decimal mark with which to read these cells of a column.

        The first of these that tells decides: any cell of the column; the setting; the file's other
        columns; the run's earlier files; and the separator.
        """
        given, known = self._hints.options.get("decimal"), column.format or self._hints.decimal
        if given == ".":
            return given
        key = f"decimal {place}"
        with self._lock:
            if key in self.dialect:
                return self.dialect[key]
            # Between commas, a point is a decimal one unless this very kind of file has shown not.
            is_plain = not given and (known != "," or self._hints.dialect.get("separator") != ",")
            if self.separator == "," and is_plain and not cells.has(written, ","):
                return "."
            mark = cells.proven_mark(written)
            example = mark or cells.ambiguous_number(written)
            if not example:
                return "."
            # Where the run's columns differ in their marks, other columns tell nothing.
            own = "" if self._hints.decimal else column.format
            mark = mark or self._proven_mark(place) or given or own or self._usual_mark() or known
            # Semicolons suggest a country that writes decimal commas, and commas rule it out.
            if not mark and (self.separator == "," or ("." in example and self.separator != ";")):
                # That is no lesson for other files, and cells with a comma are still judged.
                return "."
            if not mark:
                raise DataError(
                    f"{self.path} has {example!r} in column {column.name!r}, whose mark may set "
                    "off decimals or thousands. Set TableSource.decimal to '.' or ','."
                )
            self.dialect[key] = mark
            return mark

    def date_format(self, place: int, written: pa.Array, column: Column, table: Table) -> str:
        """How a column's dates are written: as set, as its cells show, or else as in the run."""
        if given := self._hints.options.get("date_format"):
            return given
        key, missing = f"date {place}", table.marks(column)
        with self._lock:
            if key in self.dialect:
                return self.dialect[key]
            fitting = cells.date_formats(written, cells.DATE_FORMATS, missing)
            if not fitting:
                return column.format or cells.DATE_FORMATS[0]
            for block in self.blocks() if fitting[1:] else ():
                fitting = cells.date_formats(block.columns[place], fitting, missing) or fitting
                if not fitting[1:]:
                    break
            if fitting[1:] and column.format not in fitting:
                example = next(filter(None, cells.text(written, missing).to_pylist()))
                raise DataError(
                    f"{self.path} has dates such as {example!r} in column {column.name!r}, which "
                    f"may be {' or '.join(fitting)}. Set TableSource.date_format to the right one."
                )
            self.dialect[key] = column.format if fitting[1:] else fitting[0]
            return self.dialect[key]

    def shown_format(self, place: int) -> str:
        """The decimal mark or the date format that has been settled for a column, if any."""
        return self.dialect.get(f"decimal {place}") or self.dialect.get(f"date {place}", "")

    def _proven_mark(self, place: int) -> str:
        """That of any cell in a column. Looking for it may settle every column's."""
        if "marks" not in self.dialect:
            marks = [" "] * len(self.names)
            for block in self.blocks():
                for number in (n for n, mark in enumerate(marks) if mark == " "):
                    marks[number] = cells.proven_mark(block.columns[number]) or " "
                if place < len(marks) and marks[place] != " ":
                    return marks[place]
            self.dialect["marks"] = "".join(marks)
        return self.dialect["marks"][place : place + 1].strip()

    def _usual_mark(self) -> str:
        """The one that the file's numbers agree on."""
        marks = set(self.dialect["marks"]) - {" "}
        return marks.pop() if len(marks) == 1 else ""

    def _columns(
        self, span: Span, tally: Tally, keep_empty: bool
    ) -> Iterator[tuple[int, list[pa.Array]]]:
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
            raise DataError(
                f"{self.path} is damaged or cut short: {error}. Copy or write it again."
            ) from None
