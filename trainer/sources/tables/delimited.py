"""CSV, TSV and other tables of delimited text."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.errors import DataError
from trainer.features.encoding import PADDING
from trainer.sources.files import WHOLE, File, Span
from trainer.sources.findings import ANSWERED_EMPTY, EMPTY, REPEATED_HEADER, TITLE, Findings
from trainer.sources.tables import layout, quoting
from trainer.sources.tables.quoting import MAX_ROW_BYTES, STAND_IN, Grammar, Misfit, Quoting
from trainer.sources.tables.table_file import LEAST_BLOCK_ROWS, ColumnBlocks, Hints, TableFile
from trainer.sources.tables.text_file import Lines, open_lines, too_long

_SAMPLE_CHARACTERS = 256 << 10
_TYPICAL_CELL_BYTES = 8
_LEAST_SAMPLE_LINES = 20


class DelimitedTable(TableFile):
    """A file of delimited text. Its layout is guessed on opening, and its quoting when needed."""

    is_text = True

    def __init__(self, file: File, hints: Hints) -> None:
        super().__init__(file, hints)
        self._encoding = hints.options.get("encoding")
        with self._errors():
            self._layout = found = layout.detect(file.path, self._first_lines(), hints)
        self.has_header, self.separator = found.header is not None, found.separator
        self.names = [_tidy(name) for name in found.header or [""] * found.width]
        del self.names[self._used_width() :]
        self.notes += [f"skipped the line {title[:60]!r}" for title in found.titles]
        if not self.has_header:
            self.notes.append("no header")
        if found.separator != ",":
            self.notes.append(f"separator {found.separator!r}")

    def _first_lines(self) -> str:
        """Returns whole lines from the top of the file."""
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
        """Counts the columns, without empty ones that a separator at each line's end makes."""
        width, sample = len(self.names), self._layout.sample
        while width > 1 and not (self.names[width - 1] or any(row[width - 1] for row in sample)):
            width -= 1
        if width < len(self.names) and "width" not in self.dialect:
            for block in self.blocks():
                for index in range(width, len(self.names)):
                    if not _equal_rows([block.columns[index]], [""]).all():
                        width = index + 1
            self.dialect["width"] = str(width)
        return int(self.dialect.get("width", width))

    def _columns(self, span: Span, findings: Findings, keep_empty: bool) -> ColumnBlocks:
        line, held_back = self._layout.lines, 0  # empty rows that have not been yielded
        with open_lines(self.source, self._encoding, span) as lines:
            if not span.start:
                lines.skip(self._layout.lines)
                findings.count(TITLE, len(self._layout.titles))
            for start, text in lines.blocks(self._block_size(span)):
                columns, text = self._parse(text, lines, line, findings)
                line += quoting.count_lines(text)
                columns = columns[: len(self.names)]
                if self._layout.header:
                    # Copies of the header come where files were joined end to end.
                    is_header = _equal_rows(columns, self._layout.header)
                    if is_header.any():
                        findings.count(REPEATED_HEADER, is_header.sum())
                        columns = [column.filter(~is_header) for column in columns]
                is_empty = _equal_rows(columns, [""] * len(columns))
                if keep_empty and not is_empty.all():
                    # Whether empty rows are the file's last is known only once others follow them.
                    stop = int(np.flatnonzero(~is_empty)[-1]) + 1
                    findings.count(ANSWERED_EMPTY, held_back + is_empty[:stop].sum())
                    before = pa.array([""] * held_back, pa.string())
                    columns = [pa.concat_arrays([before, column[:stop]]) for column in columns]
                    held_back = len(is_empty) - stop
                elif is_empty.any():
                    held_back += int(is_empty.sum())
                    columns = [column.filter(~is_empty) for column in columns]
                yield start, lines.progress, columns
        findings.count(EMPTY, held_back)

    def _block_size(self, span: Span) -> int:
        """Returns the characters to parse at once. Arrow's own streaming reads too far ahead."""
        size = max(MAX_ROW_BYTES // 2, LEAST_BLOCK_ROWS * _TYPICAL_CELL_BYTES * len(self.names))
        return min(size, span.piece_bytes or size)

    def _parse(
        self, text: str, lines: Lines, line: int, findings: Findings
    ) -> tuple[list[pa.Array], str]:
        """Parses lines that follow line `line`. Returns their columns, and the text it took.

        That is longer than `text` if its last record goes on in the `lines` after it.
        """
        if not self._has_quoting(text):
            standard = quoting.separated(text, self._layout.separator)
            return self._read_csv(standard, Quoting.NONE, line, findings), text
        way = self._quoting()
        grammar = self._grammar(way)
        try:
            text, kept = grammar.records(text, line, lines.read, findings)
        except Misfit as misfit:
            raise self._explain(misfit) from None
        return self._read_csv(grammar.standard(kept), way, line, findings), text

    def _read_csv(
        self, standard: str, way: Quoting, line: int, findings: Findings
    ) -> list[pa.Array]:
        """Has Arrow parse standard CSV into columns of text."""
        separator, misfits = self._layout.separator, []

        def judge(row: pyarrow.csv.InvalidRow) -> str:
            if not quoting.skip_if_no_row(row.text, findings):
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
        if misfits:
            row = misfits[0]
            place = re.search(rf"(?<![^\r\n]){re.escape(row.text)}(?![^\r\n])", standard)
            before = quoting.count_lines(standard[: place.start()]) if place else 0
            raise self._misfit(line + before + 1, row.text.replace(STAND_IN, separator))
        table = table if len(names) > 1 else table[1:]
        return [column.combine_chunks() for column in table.columns]

    def _has_quoting(self, text: str) -> bool:
        """Returns whether the way of quoting matters. Some separators stand in for quotes."""
        if len(self._layout.separator) > 1 or self._layout.separator == "\x01":
            return False
        return '"' in text or ("\\" in text and bool(re.search(r"\\(?!N)", text)))

    def _grammar(self, way: Quoting) -> Grammar:
        return Grammar(way, self._layout.separator, self._layout.width, self._layout.sample)

    def _quoting(self) -> Quoting:
        """Returns the way of quoting: as set, or else the first that fits every record."""
        if "quoting" in self._hints.options:
            return Quoting(self._hints.options["quoting"])
        with self._lock:
            if "quoting" not in self.dialect:
                self.dialect["quoting"] = self._choose_quoting()
            return Quoting(self.dialect["quoting"])

    def _choose_quoting(self) -> Quoting:
        ways, in_run = list(Quoting), self._hints.dialect
        if in_run.get("separator") == self.separator and "quoting" in in_run:
            ways.sort(key=lambda way: way != in_run["quoting"])
        if self._layout.is_quoted:
            ways.remove(Quoting.NONE)
        failures = []
        for way in ways:
            grammar, line = self._grammar(way), self._layout.lines
            with open_lines(self.source, self._encoding) as lines:
                lines.skip(line)
                try:
                    for _, text in lines.blocks(self._block_size(WHOLE)):
                        if self._has_quoting(text):
                            text, _ = grammar.records(text, line, lines.read)
                        line += quoting.count_lines(text)
                    return way
                except Misfit as misfit:
                    is_last = misfit.is_last and not lines.read(0)
                    if is_last and way is Quoting.DOUBLED and grammar.is_unclosed(misfit.line):
                        raise DataError(
                            f"{self.path} ends in a quote that is never closed, on line "
                            f"{misfit.number:,}, as if it had been cut short. Copy it again, or "
                            "set TableSource.quoting = 'none' if that quote is part of a value."
                        ) from None
                    failures.append(misfit)
        # The way that came furthest is the likeliest to be the file's own.
        raise self._explain(max(reversed(failures), key=lambda misfit: misfit.number))

    def _explain(self, misfit: Misfit) -> DataError:
        line = misfit.number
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


def _equal_rows(columns: list[pa.Array], row: Sequence[str]) -> np.ndarray:
    """Returns which rows have just these cells, once trimmed."""
    matches = np.ones(len(columns[0]), bool)
    for column, cell in zip(columns, row, strict=False):
        if matches.any():
            matches &= np.asarray(pc.equal(pc.utf8_trim(column, PADDING), cell))
    return matches


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))
