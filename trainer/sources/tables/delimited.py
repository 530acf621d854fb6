"""CSV, TSV and their kin, in any common encoding and compression."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.encoding import PADDING
from trainer.errors import DataError
from trainer.sources.files import File
from trainer.sources.tables import cells, layout
from trainer.sources.tables.layout import MAX_ROW_BYTES
from trainer.sources.tables.reading import BATCH_CELLS, TableFile, decoded, simplest

_SAMPLE_BYTES = 256 << 10
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
    def _open(self) -> Iterator[tuple[Any, Callable[[], int]]]:
        """The file's bytes, unpacked, and a function that says how far the file has been read."""
        with self._file.open() as stream:
            magic = stream.read(8)
            stream.seek(0)
            unpack = next((u for start, u in _UNPACKERS.items() if magic.startswith(start)), None)
            yield unpack(stream) if unpack else stream, stream.tell

    def _start(self) -> str:
        with self._open() as (stream, _):
            data = stream.read(_SAMPLE_BYTES)
            if max(data.count(b"\n"), data.count(b"\r")) < 20:
                data += stream.read(2 * MAX_ROW_BYTES)
            is_whole = not stream.read(1)
        self._encoding = self._options.get("encoding") or _wide_encoding(data)
        if self._encoding:
            start = codecs.getincrementaldecoder(self._encoding)().decode(data)
        else:
            start = "".join(map(decoded, data.splitlines(keepends=True)))
        if re.search("[\x01-\x08]", start[:4096]) and "separator" not in self._options:
            raise DataError(
                f"{self.path} is not text. Give CSV, TSV or Parquet, or set the separator."
            )
        if not is_whole:
            start = start[: max(start.rfind("\n"), start.rfind("\r")) + 1]
            if not start:
                raise self._too_long()
        return start.removeprefix("\ufeff")

    def _columns(self) -> Iterator[list[pa.Array]]:
        with self._open() as (stream, tell):
            # Latin-1 keeps every byte as it is, for `simplest` to decode a cell at a time.
            text = io.TextIOWrapper(stream, self._encoding or "latin-1", newline="")
            for _ in range(self._layout.lines):
                text.readline()
            for columns in (self._loose if self._layout.is_loose else self._strict)(text):
                self.bytes_read = tell()
                yield self._without_filler([simplest(c) for c in columns[: len(self.names)]])

    def _bytes(self, text: str) -> bytes:
        return text.encode("utf-8" if self._encoding else "latin-1").removeprefix(codecs.BOM_UTF8)

    def _strict(self, text: io.TextIOWrapper) -> Iterator[list[pa.Array]]:
        names = [str(index) for index in range(self._layout.width)]
        misfits = []

        def judge(row: Any) -> str:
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
                column_types=dict.fromkeys(names, pa.binary())
            ),
        }
        line = self._layout.lines
        for block in self._blocks(text):
            table = pyarrow.csv.read_csv(pa.py_buffer(block), **settings)
            for row in misfits:
                offset = max(block.find(row.text.encode()), 0)
                raise self._misfit(
                    line + block.count(b"\n", 0, offset) + 1, row.actual_columns, row.text
                )
            line += block.count(b"\n")
            yield [column.combine_chunks() for column in table.columns]

    def _blocks(self, text: io.TextIOWrapper) -> Iterator[bytes]:
        """Whole rows, a few megabytes at a time. Arrow's own streaming reads far ahead."""
        separator = re.escape(self._layout.separator.encode())
        # A quote opens a cell only at the cell's start. Group 1 is empty if it is never closed.
        quoted = re.compile(rb'(?<![^%s\r\n])"(?:[^"]++|"")*+("?)' % separator)
        while block := self._bytes(text.read(MAX_ROW_BYTES // 2) + self._line(text)):
            start = 0
            while b'"' in block and (start := _open_quote(quoted, block, start)) >= 0:
                if len(block) - start > MAX_ROW_BYTES:
                    raise self._too_long()
                if not (more := text.read(1 << 16) + self._line(text)):
                    raise DataError(
                        f"{self.path} has a quote that is never closed, at "
                        f"{decoded(block[start : start + 60])!r}. Close it, or remove it."
                    )
                block += self._bytes(more)
            yield block

    def _line(self, text: io.TextIOWrapper) -> str:
        line = text.readline(MAX_ROW_BYTES)
        if len(line) == MAX_ROW_BYTES:
            raise self._too_long()
        return line

    def _loose(self, text: io.TextIOWrapper) -> Iterator[list[pa.Array]]:
        width, separator = self._layout.width, self._layout.separator
        lines = (decoded(self._bytes(line)) for line in iter(lambda: self._line(text), ""))
        reader = layout.rows_of(lines, separator)

        def rows() -> Iterator[list[str]]:
            for row in reader:
                if len(row) == width:
                    yield row
                elif not layout.is_remark(line := separator.join(row)):
                    raise self._misfit(self._layout.lines + reader.line_num, len(row), line)

        remaining = rows()
        while batch := list(itertools.islice(remaining, BATCH_CELLS // (4 * width) + 1)):
            yield [pa.array(column) for column in zip(*batch, strict=True)]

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


def _wide_encoding(data: bytes) -> str | None:
    if found := next((name for bom, name in _BOMS.items() if data.startswith(bom)), None):
        return found
    if data[:200].count(0) * 4 > len(data[:200]):
        return "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    return None


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))
