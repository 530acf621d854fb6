"""CSV, TSV and their kin, in any common encoding and compression."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.errors import DataError
from trainer.features.encoding import PADDING
from trainer.sources.files import WHOLE, File, Span
from trainer.sources.findings import EMPTY, REMARK, REPEATED_HEADER, TITLE
from trainer.sources.tables import layout, quoting
from trainer.sources.tables.quoting import MAX_ROW_BYTES, STAND_IN, Grammar, Misfit, Quoting
from trainer.sources.tables.reading import LEAST_BLOCK_ROWS, Hints, TableFile, Tally
from trainer.sources.tables.text_file import Lines, open_lines, too_long

_SAMPLE_CHARACTERS = 256 << 10
_TYPICAL_CELL_BYTES = 8
_LEAST_SAMPLE_LINES = 20


class DelimitedTable(TableFile):
    is_text = True

    def __init__(self, file: File, hints: Hints) -> None:
        super().__init__(file, hints)
        self._encoding = hints.options.get("encoding")
        with self._errors():
            self._layout = found = layout.detect(file.path, self._start(), hints)
        self.has_header, self.separator = found.header is not None, found.separator
        self.names = [_tidy(name) for name in found.header or [""] * found.width]
        del self.names[self._used_width() :]
        self.notes += [f"skipped the line {title[:60]!r}" for title in found.titles]
        if not self.has_header:
            self.notes.append("no header")
        if found.separator != ",":
            self.notes.append(f"separator {found.separator!r}")

    def _start(self) -> str:
        """Whole lines from the top."""
        with open_lines(self.source, self._encoding) as lines:
            start = lines.read(_SAMPLE_CHARACTERS)
            if quoting.count_lines(start) < _LEAST_SAMPLE_LINES:
                start += lines.read(2 * MAX_ROW_BYTES)
        # Hive separates its cells and their entries by the first three control characters.
        if re.search("[\x04-\x08]", start[:4096]) and "separator" not in self._hints.options:
            raise DataError(
                f"{self.path} is not text. Give CSV, TSV, JSON lines or Parquet, or set "
                "TableSource.separator."
            )
        return start

    def _used_width(self) -> int:
        """Without the columns that nobody meant, which a separator at each line's end makes."""
        width = len(self.names)
        while width > 1 and not any([self.names[width - 1], *self._sampled(width - 1)]):
            width -= 1
        if width < len(self.names) and "width" not in self.dialect:
            for block in self.blocks():
                filled = [n for n in range(width, len(self.names)) if _any(block.columns[n])]
                width = max(filled, default=width - 1) + 1
            self.dialect["width"] = str(width)
        return int(self.dialect.get("width", width))

    def _sampled(self, place: int) -> list[str]:
        return [row[place] for row in self._layout.sample]

    def _columns(
        self, span: Span, tally: Tally, keep_empty: bool
    ) -> Iterator[tuple[int, list[pa.Array]]]:
        line, waiting = self._layout.lines, 0
        with open_lines(self.source, self._encoding, span) as lines:
            if not span.start:
                lines.skip(self._layout.lines)
                tally.skipped[TITLE] += len(self._layout.titles)
            while True:
                start = lines.mark()
                if not (text := lines.read(self._block_size(span))):
                    break
                columns, text = self._parse(text, lines, line, tally)
                line += quoting.count_lines(text)
                tally.bytes_read = lines.bytes_read()
                columns = self._without_headers(columns[: len(self.names)], tally)
                is_empty = _equal_rows(columns, [""] * len(columns))
                # Whether empty rows are the file's last is known only once others follow them.
                last = len(is_empty) - int(np.append(is_empty[::-1], False).argmin())
                if keep_empty and last:
                    tally.empty_rows += waiting + int(is_empty[:last].sum())
                    before = pa.array([""] * waiting, pa.string())
                    yield start, [pa.concat_arrays([before, c[:last]]) for c in columns]
                    waiting = len(is_empty) - last
                else:
                    waiting += int(is_empty.sum())
                    yield (
                        start,
                        [c.filter(~is_empty) for c in columns] if is_empty.any() else columns,
                    )
        tally.skipped[EMPTY] += waiting

    def _block_size(self, span: Span) -> int:
        """A few megabytes. Arrow's own streaming reads far ahead."""
        size = max(MAX_ROW_BYTES // 2, LEAST_BLOCK_ROWS * _TYPICAL_CELL_BYTES * len(self.names))
        return min(size, span.piece_bytes or size)

    def _parse(
        self, text: str, lines: Lines, line: int, tally: Tally
    ) -> tuple[list[pa.Array], str]:
        """The columns of some lines that follow `line`, and those lines with any more it took."""
        separator, way = self._layout.separator, Quoting.NONE
        if self._has_quoting(text):
            way = self._quoting()
            grammar = self._grammar(way)
            try:
                records = grammar.records(text, lines.read, trusted=True)
            except Misfit as misfit:
                raise self._explain(misfit, line) from None
            text, standard = records.source, grammar.standard(records.kept)
            tally.spanning += records.spanning
            for dropped in records.dropped:
                _count_no_row(dropped, tally)
        else:
            standard = quoting.separated(text, separator)
        misfits = []

        def judge(row: pyarrow.csv.InvalidRow) -> str:
            if quoting.is_no_row(row.text):
                _count_no_row(row.text, tally)
            else:
                misfits.append(row)
            return "skip"

        names = [str(index) for index in range(self._layout.width)]
        # A first line that starts with a byte order mark, or is the only one, is then no exception.
        data = ("\n" + standard).encode()
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator if len(separator) == 1 and separator != " " else STAND_IN,
                quote_char=False if way is Quoting.NONE else '"',
                newlines_in_values=True,
                # With one column, a blank line is a row whose cell is empty.
                ignore_empty_lines=len(names) > 1,
                invalid_row_handler=judge,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        for row in misfits:
            place = re.search(rf"(?<![^\r\n]){re.escape(row.text)}(?![^\r\n])", standard)
            before = quoting.count_lines(standard[: place.start()]) if place else 0
            raise self._misfit(line + before + 1, row.text.replace(STAND_IN, separator))
        table = table if len(names) > 1 else table[1:]
        return [column.combine_chunks() for column in table.columns], text

    def _has_quoting(self, text: str) -> bool:
        """Whether the way of quoting may matter. A longer separator is used instead of quotes."""
        if len(self._layout.separator) > 1 or self._layout.separator == "\x01":
            return False
        return '"' in text or ("\\" in text and bool(re.search(r"\\(?!N)", text)))

    def _grammar(self, way: Quoting) -> Grammar:
        return Grammar(way, self._layout.separator, self._layout.width, self._layout.sample)

    def _quoting(self) -> Quoting:
        """The first way that fits every record of the file. The run's own is tried first."""
        if given := self._hints.options.get("quoting"):
            return Quoting(given)
        with self._lock:
            if "quoting" not in self.dialect:
                self.dialect["quoting"] = self._choose_quoting()
            return Quoting(self.dialect["quoting"])

    def _choose_quoting(self) -> Quoting:
        known = self._hints.dialect
        is_alike = known.get("separator") == self.separator and "quoting" in known
        ways = dict.fromkeys([Quoting(known["quoting"]), *Quoting] if is_alike else Quoting)
        failures = []
        for way in ways:
            if way is Quoting.NONE and self._layout.is_quoted:
                continue
            if not (failure := self._first_misfit(way)):
                return way
            misfit, line, is_last = failure
            if is_last and way is Quoting.DOUBLED and self._grammar(way).is_unclosed(misfit.line):
                raise DataError(
                    f"{self.path} ends in a quote that is never closed, on line "
                    f"{line + misfit.lines_before + 1:,}, as if it had been cut short. Copy it "
                    "again, or set TableSource.quoting = 'none' if that quote is part of a value."
                )
            failures.append((misfit, line))
        raise self._explain(*max(reversed(failures), key=lambda f: f[1] + f[0].lines_before))

    def _first_misfit(self, way: Quoting) -> tuple[Misfit, int, bool] | None:
        """With the line that its block follows, and whether it is the file's last line."""
        grammar, line = self._grammar(way), self._layout.lines
        with open_lines(self.source, self._encoding) as lines:
            lines.skip(line)
            while text := lines.read(self._block_size(WHOLE)):
                try:
                    if self._has_quoting(text):
                        text = grammar.records(text, lines.read, trusted=False).source
                except Misfit as misfit:
                    return misfit, line, misfit.is_last and not lines.read(0)
                line += quoting.count_lines(text)
        return None

    def _explain(self, misfit: Misfit, line: int) -> DataError:
        line += misfit.lines_before + 1
        if misfit.swallowed:
            return DataError(
                f"{self.path}, line {line:,}, opens a quote that swallows {misfit.swallowed:,} "
                f"lines, which look like rows: {misfit.line[:100]!r}. Remove or double that quote, "
                "or set TableSource.quoting = 'doubled' if the lines are one value."
            )
        return too_long(self.path) if misfit.is_too_long else self._misfit(line, misfit.line)

    def _misfit(self, line: int, text: str) -> DataError:
        text, separator = text.rstrip("\r\n"), self._layout.separator
        count = len(text.split(None if separator == " " else separator))
        fault = f"has {count} cells where the others have {self._layout.width}"
        if '"' in text:
            fault = f"does not have {self._layout.width} cells, however its quotes are read"
        return DataError(
            f"{self.path}, line {line:,}, {fault}: {text[:100]!r}. Quote cells that hold the "
            "separator, and complete or remove the line."
        )

    def _without_headers(self, columns: list[pa.Array], tally: Tally) -> list[pa.Array]:
        """The header comes again where files were joined end to end."""
        if (
            not self._layout.header
            or not (found := _equal_rows(columns, self._layout.header)).any()
        ):
            return columns
        tally.skipped[REPEATED_HEADER] += int(found.sum())
        return [column.filter(~found) for column in columns]


def _count_no_row(line: str, tally: Tally) -> None:
    if line.strip():
        tally.skipped[REMARK if line.startswith("#") else EMPTY] += 1


def _equal_rows(columns: list[pa.Array], row: Sequence[str]) -> np.ndarray:
    matches = np.ones(len(columns[0]), bool)
    for column, cell in zip(columns, row, strict=False):
        if matches.any():
            matches &= pc.equal(pc.utf8_trim(column, PADDING), cell).to_numpy(zero_copy_only=False)
    return matches


def _any(column: pa.Array) -> bool:
    return not _equal_rows([column], [""]).all()


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))
