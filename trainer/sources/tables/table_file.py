"""TableFile: an open file of a table, read as blocks of columns whatever its format."""

import contextlib
import csv
import dataclasses
import functools
import re
import threading
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from trainer.errors import DataError
from trainer.schema import Column, Table
from trainer.sources.files import BAD_PACKING, WHOLE, File, Span, named_folders
from trainer.sources.findings import Findings
from trainer.sources.tables import cells
from trainer.sources.tables.settings import USUAL_MARKS, Options

BLOCK_CELLS = 1 << 19
# Each column of a block costs the same few calls, however short it is.
LEAST_BLOCK_ROWS = 2048
# Each block's `start`, `progress` and columns.
ColumnBlocks = Iterator[tuple[int, float, list[pa.Array]]]
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__|__null_dask_index__")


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
        """Returns what a run's table says about its files."""
        marks = {column.format for column in table.columns if column.type != "list"} & {".", ","}
        return cls(
            Options(**table.options),  # type: ignore[typeddict-item]
            [column.name for column in table.columns if table.has_header],
            table.has_header,
            len(table.positioned),
            table.dialect,
            marks.pop() if len(marks) == 1 else "",
        )


@dataclasses.dataclass(frozen=True)
class CellBlock:
    """Some rows of a file, as an array of cells for each column.

    `first_row` counts the file's rows of data from 1, and `position` the earlier rows of all files.
    `start` is where the block's piece begins in the file: a reader that begins there comes to these
    rows. `progress` is the share of the file that has been read.
    """

    file: "TableFile"
    columns: Sequence[pa.Array]
    first_row: int
    position: int
    start: int
    progress: float = 0.0

    def __len__(self) -> int:
        return len(self.columns[0])

    def place(self, row: int) -> str:
        """Names one of its rows, for a message."""
        return f"{self.file.path}, row {self.first_row + row:,} of the data"


class TableFile:
    """An open file of a table. Each format is a subclass.

    `names` has "" for a column with no name, and `notes` says what was unusual about the file. In a
    block, the `constants` follow the file's own columns.

    `dialect` has what has been settled about how the file is written. Each entry holds for all of
    its rows, so a reader of one piece can be given the entries, and need not look through the whole
    file for them.
    """

    names: list[str]
    has_header = True
    # Whether positions count the columns that come from folders, ahead of its own.
    counts_folders = False
    # Whether a column that it lacks only means that no row of it has a value there.
    omits_empty_columns = False
    # The columns that its writer says are a data frame's index.
    frame_index: Sequence[int] = ()
    separator = ","
    # Whether it is delimited text, which a person may have edited.
    is_text = False
    # Whether its spans count rows, and not bytes.
    spans_rows = False
    # The table that it is read as. `indices` has the place of each of its columns in a block.
    table = Table(columns=(), rows=0, has_header=True, missing=USUAL_MARKS)

    def __init__(self, file: File, hints: Hints) -> None:
        self.path = file.path
        self.size = file.size
        self.notes: list[str] = []
        self.absent: list[str] = []  # columns that are wanted of it, and that it may lack
        self.dialect: dict[str, str] = dict(file.dialect)
        self.constants: dict[str, str] = {}
        self.indices: dict[str, int] = {}
        self.source = file
        self._hints = hints
        self._lock = threading.RLock()

    @functools.cached_property
    def unique_names(self) -> list[str]:
        """A different name for each column. The second "a" is "a_2"."""
        names: dict[str, None] = {}
        written_names, counts = set(self.names), dict[str, int]()
        for index, written in enumerate(self.names):
            name = stem = written or f"column_{index}"
            while name in names or (name != written and name in written_names):
                counts[stem] = counts.get(stem, 1) + 1
                name = f"{stem}_{counts[stem]}"
            names[name] = None
        return list(names)

    @functools.cached_property
    def unnamed_index(self) -> set[str]:
        """The columns of a data frame's row numbers, which have no name or a made-up one."""
        first_named = next((index for index, name in enumerate(self.names) if name), 0)
        found = set()
        for index, written in enumerate(self.names):
            is_unnamed = not written and (index < first_named or index in self.frame_index)
            if is_unnamed or _INDEX_NAME.fullmatch(written):
                found.add(self.unique_names[index])
        return found

    def blocks(
        self, span: Span = WHOLE, findings: Findings | None = None, *, keep_empty: bool = False
    ) -> Iterator[CellBlock]:
        """Yields the rows, and counts in `findings` the records that it skips.

        `keep_empty` keeps rows of empty cells, unless they end the file.
        """
        # Rows are numbered for messages, and text is cut only once it is found sound.
        row, position = span.start + 1 if self.spans_rows else 1, span.position or 0
        with self._errors():
            for start, progress, columns in self._columns(span, findings or Findings(), keep_empty):
                if len(columns[0]):
                    yield CellBlock(self, self._completed(columns), row, position, start, progress)
                    row, position = row + len(columns[0]), position + len(columns[0])

    def folders(self) -> dict[str, str]:
        """Returns the NAME=VALUE folders above the file, except columns that it has itself."""
        return {name: value for name, value in named_folders(self.path) if name not in self.names}

    def decimal_mark(self, index: int, written: pa.Array, column: Column) -> str:
        """Returns the decimal mark with which to read these cells of a column.

        The first of these that tells decides: any cell of the column; the setting; the file's other
        columns; the run's earlier files; and the separator.
        """
        given, known = self._hints.options.get("decimal"), column.format or self._hints.decimal
        if given == ".":
            return given
        key = f"decimal {index}"
        with self._lock:
            if key in self.dialect:
                return self.dialect[key]
            # Between commas, a point is a decimal one unless this very kind of file has shown not.
            may_be_comma = given or (known == "," and self._hints.dialect.get("separator") == ",")
            if self.separator == "," and not may_be_comma and not cells.has(written, ","):
                return "."
            mark = cells.proven_mark(written)
            example = mark or cells.ambiguous_number(written)
            if not example:
                return "."
            # Where the run's columns differ in their marks, other columns tell nothing.
            own = "" if self._hints.decimal else column.format
            mark = mark or self._look_for_mark(index) or given or own
            if not mark:
                others = set(self.dialect["marks"]) - {" "}
                mark = others.pop() if len(others) == 1 else known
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

    def date_format(
        self, index: int, written: pa.Array, column: Column, missing: Sequence[str]
    ) -> str:
        """Returns how a column's dates are written: as set, as its cells show, or as in the run."""
        if "date_format" in self._hints.options:
            return self._hints.options["date_format"]
        key = f"date {index}"
        with self._lock:
            if key in self.dialect:
                return self.dialect[key]
            fitting = cells.date_formats(written, cells.DATE_FORMATS, missing)
            if not fitting:
                return column.format or cells.DATE_FORMATS[0]
            if len(fitting) > 1:
                for block in self.blocks():
                    fitting = cells.date_formats(block.columns[index], fitting, missing) or fitting
                    if len(fitting) == 1:
                        break
            if len(fitting) > 1 and column.format not in fitting:
                example = next(filter(None, cells.text(written, missing).to_pylist()))
                raise DataError(
                    f"{self.path} has dates such as {example!r} in column {column.name!r}, which "
                    f"may be {' or '.join(fitting)}. Set TableSource.date_format to the right one."
                )
            self.dialect[key] = column.format if len(fitting) > 1 else fitting[0]
            return self.dialect[key]

    def shown_format(self, index: int) -> str:
        """Returns the decimal mark or date format that has been settled for a column, or ""."""
        return self.dialect.get(f"decimal {index}") or self.dialect.get(f"date {index}", "")

    def _look_for_mark(self, index: int) -> str:
        """Returns the decimal mark that any cell of a column proves. It may read the whole file."""
        if "marks" not in self.dialect:
            marks = [" "] * len(self.names)  # a space for each column that has shown none
            for block in self.blocks():
                for number, mark in enumerate(marks):
                    if mark == " ":
                        marks[number] = cells.proven_mark(block.columns[number]) or " "
                if index < len(marks) and marks[index] != " ":
                    return marks[index]
            self.dialect["marks"] = "".join(marks)
        return self.dialect["marks"][index : index + 1].strip()

    def _columns(self, span: Span, findings: Findings, keep_empty: bool) -> ColumnBlocks:
        raise NotImplementedError

    def _completed(self, columns: list[pa.Array]) -> list[pa.Array]:
        return columns + [pa.repeat(value, len(columns[0])) for value in self.constants.values()]

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        """Turns the errors of decoders and parsers into a DataError that names the file."""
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
