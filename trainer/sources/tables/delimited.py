"""CSV, TSV and their kin, in any common encoding and compression."""

import contextlib
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.base.text import open_text
from trainer.errors import DataError
from trainer.features.encoding import PADDING
from trainer.sources.files import File, unpacked
from trainer.sources.tables import cells, layout
from trainer.sources.tables.layout import MAX_ROW_BYTES
from trainer.sources.tables.reading import BLOCK_CELLS, TableFile

_SAMPLE_CHARACTERS = 256 << 10


class DelimitedTable(TableFile):
    def __init__(self, file: File, options: Mapping[str, Any], names: Collection[str]) -> None:
        super().__init__(file, options)
        with self._errors():
            self._layout = found = layout.detect(
                file.path,
                self._start(),
                separator=options.get("separator"),
                header=options.get("header"),
                skip_lines=options.get("skip_lines", 0),
                names=names,
            )
        self.has_header = found.header is not None
        self.names = [_tidy(name) for name in found.header or [""] * found.width]
        # A separator at the end of each line makes a column that nobody meant.
        while (
            len(self.names) > 1 and not self.names[-1] and not any(self.sample(len(self.names) - 1))
        ):
            self.names.pop()
        self.notes += [f"skipped the line {title[:60]!r}" for title in found.titles]
        self.notes += ["no header"] * (not self.has_header)
        self.notes += [f"separator {found.separator!r}"] * (found.separator != ",")
        self._marks = [cells.decimal_marks(set(self.sample(i))) for i in range(len(self.names))]

    def sample(self, column: int) -> list[str]:
        return [row[column] for row in self._layout.sample]

    def decimal(self, column: int) -> str:
        if "decimal" in self._options:
            return super().decimal(column)
        if marks := self._marks[column] or set().union(*self._marks):
            return "." if "." in marks else ","
        # Semicolons suggest a country that writes decimal commas, and commas rule it out.
        doubtful = {",": "", ";": ".,"}.get(self._layout.separator, ",")
        for cell in self.sample(column):
            if cells.is_ambiguous(cell) and set(cell) & set(doubtful):
                raise DataError(
                    f"{self.path} has {cell!r} in column {self.names[column] or column!r}, whose "
                    "mark may set off decimals or thousands. Set TableSource.decimal to '.' or ','."
                )
        return "."

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[io.TextIOWrapper, Callable[[], int]]]:
        """The file's text, and a function that says how far the file has been read."""
        with self._file.open() as stream:
            yield open_text(unpacked(stream), self._options.get("encoding")), stream.tell

    def _start(self) -> str:
        with self._open() as (text, _):
            start = text.read(_SAMPLE_CHARACTERS)
            if max(start.count("\n"), start.count("\r")) < 20:
                start += text.read(2 * MAX_ROW_BYTES)
            is_whole = not text.read(1)
        if re.search("[\x01-\x08]", start[:4096]) and "separator" not in self._options:
            raise DataError(
                f"{self.path} is not text. Give CSV, TSV or Parquet, or set the separator."
            )
        if not is_whole:
            start = start[: max(start.rfind("\n"), start.rfind("\r")) + 1]
            if not start:
                raise self._too_long()
        return start

    def _columns(self) -> Iterator[list[pa.Array]]:
        with self._open() as (text, tell):
            for _ in range(self._layout.lines):
                text.readline()
            for columns in (self._loose if self._layout.is_loose else self._strict)(text):
                self.bytes_read = tell()
                yield self._without_filler(columns[: len(self.names)])

    def _strict(self, text: io.TextIOWrapper) -> Iterator[list[pa.Array]]:
        names = [str(index) for index in range(self._layout.width)]
        misfits = []

        def judge(row: pyarrow.csv.InvalidRow) -> str:
            if not layout.is_remark(row.text):
                misfits.append(row)
            return "skip"

        settings = {
            "read_options": pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=4 * MAX_ROW_BYTES
            ),
            "parse_options": pyarrow.csv.ParseOptions(
                delimiter=self._layout.separator, newlines_in_values=True, invalid_row_handler=judge
            ),
            "convert_options": pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string())
            ),
        }
        line = self._layout.lines
        for block in self._whole_rows(text):
            table = pyarrow.csv.read_csv(pa.py_buffer(block), **settings)
            for row in misfits:
                offset = max(block.find(row.text.encode()), 0)
                raise self._misfit(
                    line + block.count(b"\n", 0, offset) + 1, row.actual_columns, row.text
                )
            line += block.count(b"\n")
            yield [column.combine_chunks() for column in table.columns]

    def _whole_rows(self, text: io.TextIOWrapper) -> Iterator[bytes]:
        """A few megabytes at a time. Arrow's own streaming reads far ahead."""
        separator = re.escape(self._layout.separator.encode())
        # A quote opens a cell only at the cell's start. Group 1 is empty if it is never closed.
        quoted = re.compile(rb'(?<![^%s\r\n])"(?:[^"]++|"")*+("?)' % separator)
        while block := (text.read(MAX_ROW_BYTES // 2) + self._line(text)).encode():
            start = 0
            while b'"' in block and (start := _open_quote(quoted, block, start)) >= 0:
                if len(block) - start > MAX_ROW_BYTES:
                    raise self._too_long()
                if not (more := text.read(1 << 16) + self._line(text)):
                    shown = block[start : start + 60].decode(errors="ignore")
                    raise DataError(
                        f"{self.path} has a quote that is never closed, at {shown!r}. Close it, "
                        "or remove it."
                    )
                block += more.encode()
            yield block

    def _line(self, text: io.TextIOWrapper) -> str:
        line = text.readline(MAX_ROW_BYTES)
        if len(line) == MAX_ROW_BYTES:
            raise self._too_long()
        return line

    def _loose(self, text: io.TextIOWrapper) -> Iterator[list[pa.Array]]:
        width, separator = self._layout.width, self._layout.separator
        reader = layout.rows_of(iter(lambda: self._line(text), ""), separator)

        def rows() -> Iterator[list[str]]:
            for row in reader:
                if len(row) == width:
                    yield row
                elif not layout.is_remark(line := separator.join(row)):
                    raise self._misfit(self._layout.lines + reader.line_num, len(row), line)

        remaining = rows()
        while block := list(itertools.islice(remaining, BLOCK_CELLS // (4 * width) + 1)):
            yield [pa.array(column) for column in zip(*block, strict=True)]

    def _misfit(self, line: int, count: int, text: str) -> DataError:
        return DataError(
            f"{self.path}, line {line:,}, has {count} cells where the others have "
            f"{self._layout.width}: {text[:100]!r}. Quote cells that hold the separator, and "
            "complete or remove the line."
        )

    def _without_filler(self, columns: list[pa.Array]) -> list[pa.Array]:
        """Drops rows of empty cells, and the header where files were joined end to end."""
        for filler in filter(None, ([""] * len(columns), self._layout.header)):
            matches = True
            for column, cell in zip(columns, filler, strict=False):
                matches = pc.and_(matches, pc.equal(pc.utf8_trim(column, PADDING), cell))
                if not pc.any(matches).as_py():
                    break
            else:
                columns = [column.filter(pc.invert(matches)) for column in columns]
        return columns


def _open_quote(quoted: re.Pattern[bytes], block: bytes, start: int) -> int:
    return next((match.start() for match in quoted.finditer(block, start) if not match[1]), -1)


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))
