"""CSV, TSV and their kin, in any common encoding and compression."""

import contextlib
import functools
import io
import itertools
import logging
import os
import re
import unicodedata
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.base.text import is_verbatim, open_text
from trainer.errors import DataError
from trainer.features.encoding import PADDING
from trainer.sources.files import WHOLE, File, NoRows, Span, is_packed, unpacked
from trainer.sources.tables import cells, layout
from trainer.sources.tables.layout import MAX_ROW_BYTES
from trainer.sources.tables.reading import BLOCK_CELLS, LEAST_BLOCK_ROWS, TableFile

_log = logging.getLogger(__name__)
_SAMPLE_CHARACTERS = 256 << 10
_TYPICAL_CELL_BYTES = 8
# The folders that have had a warning about their encoding.
_doubted: set[str] = set()


class DelimitedTable(TableFile):
    def __init__(self, file: File, options: Mapping[str, Any], names: Collection[str]) -> None:
        super().__init__(file, options)
        with self._errors():
            start, is_whole = self._start()
            try:
                self._layout = found = layout.detect(
                    file.path,
                    start,
                    separator=options.get("separator"),
                    header=options.get("header"),
                    skip_lines=options.get("skip_lines", 0),
                    names=names,
                )
            except NoRows as error:
                raise (error if is_whole else self._too_long()) from None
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
        self._remarks = 0

    def sample(self, column: int) -> list[str]:
        return [row[column] for row in self._layout.sample] if column < len(self.names) else []

    @functools.cached_property
    def _marks(self) -> list[set[str]]:
        return [cells.decimal_marks(self.sample(column)) for column in range(len(self.names))]

    def decimal(self, column: int) -> str:
        if "decimal" in self._options or column >= len(self.names):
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
    def _open(self, span: Span = WHOLE) -> Iterator[tuple[io.TextIOWrapper, Callable[[], int]]]:
        """The file's text, and a function that says how far the file has been read."""
        with self._file.open() as stream:
            encoding = self._options.get("encoding")
            # What begins in the middle is not compressed, whatever it looks like.
            plain = span.of(stream) if span.start else unpacked(span.of(stream))
            yield open_text(plain, encoding, self._doubt), stream.tell

    def _doubt(self, word: str) -> None:
        if (folder := os.path.dirname(self.path)) not in _doubted:
            _doubted.add(folder)
            _log.warning(
                "%s is not Unicode. Read as Windows-1252, it has %r. If that is garbled, set "
                "TableSource.encoding, as in 'cp1251' or 'shift_jis'.",
                self.path,
                word,
            )

    def _start(self) -> tuple[str, bool]:
        """Whole lines from the top, and whether those are all."""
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
        return start, is_whole

    def _columns(self, span: Span) -> Iterator[tuple[int, list[pa.Array]]]:
        """A `start` is a byte of the file, so it stays put unless the text is just those bytes."""
        can_cut, start = bool(span.piece_bytes and not is_packed(self._file)), 0
        offset = len(BOM_UTF8) if can_cut and self._file.head().startswith(BOM_UTF8) else 0
        with self._open(span) as (text, tell):
            for _ in range(0 if span.start else self._layout.lines):
                offset += len(text.readline().encode())
            blocks = self._loose(text) if self._layout.is_loose else self._strict(text, span)
            for size, columns in blocks:
                self.bytes_read = tell()
                if can_cut and offset - start >= (span.piece_bytes or 0):
                    start = offset if is_verbatim(text) else start
                offset += size
                yield start, self._without_filler(columns[: len(self.names)])
        if self._remarks:
            self.notes.append(f"skipped {self._remarks:,} lines that start with # and fit no row")

    def _is_no_row(self, line: str) -> bool:
        """For a line with the wrong number of cells."""
        self._remarks += line.startswith("#")
        return line.startswith("#") or layout.is_blank(line)

    def _strict(self, text: io.TextIOWrapper, span: Span) -> Iterator[tuple[int, list[pa.Array]]]:
        """Each block's bytes and columns."""
        names = [str(index) for index in range(self._layout.width)]
        misfits = []

        def judge(row: pyarrow.csv.InvalidRow) -> str:
            if not self._is_no_row(row.text):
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
        for block in self._whole_rows(text, span.piece_bytes):
            table = pyarrow.csv.read_csv(pa.py_buffer(block), **settings)
            for row in misfits:
                offset = max(block.find(row.text.encode()), 0)
                raise self._misfit(
                    line + block.count(b"\n", 0, offset) + 1, row.actual_columns, row.text
                )
            line += block.count(b"\n")
            yield len(block), [column.combine_chunks() for column in table.columns]

    def _whole_rows(self, text: io.TextIOWrapper, most: int | None) -> Iterator[bytes]:
        """A few megabytes at a time. Arrow's own streaming reads far ahead."""
        separator = re.escape(self._layout.separator.encode())
        # A quote opens a cell only at the cell's start. Group 1 is empty if it is never closed.
        quoted = re.compile(rb'(?<![^%s\r\n])"(?:[^"]++|"")*+("?)' % separator)
        size = max(MAX_ROW_BYTES // 2, LEAST_BLOCK_ROWS * _TYPICAL_CELL_BYTES * len(self.names))
        size = min(size, most or size)
        while block := (text.read(size) + self._line(text)).encode():
            start = 0
            while b'"' in block and (start := _open_quote(quoted, block, start)) >= 0:
                if len(block) - start > MAX_ROW_BYTES:
                    raise self._too_long()
                if not (more := text.read(min(size, 1 << 16)) + self._line(text)):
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

    def _loose(self, text: io.TextIOWrapper) -> Iterator[tuple[int, list[pa.Array]]]:
        width, separator = self._layout.width, self._layout.separator
        sizes: list[int] = []

        def lines() -> Iterator[str]:
            while line := self._line(text):
                sizes.append(len(line.encode()))
                yield line

        reader = layout.rows_of(lines(), separator)

        def rows() -> Iterator[list[str]]:
            for row in reader:
                if len(row) == width:
                    yield row
                elif not self._is_no_row(line := separator.join(row)):
                    raise self._misfit(self._layout.lines + reader.line_num, len(row), line)

        remaining, count = rows(), max(BLOCK_CELLS // (4 * width), LEAST_BLOCK_ROWS // 4)
        while block := list(itertools.islice(remaining, count)):
            yield sum(sizes), [pa.array(column) for column in zip(*block, strict=True)]
            sizes.clear()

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
