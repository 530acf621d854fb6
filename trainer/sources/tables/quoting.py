"""The ways in which programs quote the cells of a text table, and how to tell them apart.

Arrow parses only standard CSV, and takes any quote at a cell's start for the writer's own. So text
that has quotes or backslashes is first checked, record by record, against one way of quoting, and
is then rewritten as standard CSV where that way differs.
"""

import enum
import functools
import re
from collections.abc import Callable, Sequence

from trainer.base.patterns import possessive
from trainer.features.encoding import PADDING
from trainer.sources.findings import EMPTY, REMARK, Findings
from trainer.sources.tables import cells

MAX_ROW_BYTES = 4 << 20
# What Arrow gets in place of a separator that it cannot take.
STAND_IN = "\x1f"
_LINE = re.compile(r"[^\r\n]*+(?:\r\n|\r|\n|\Z)")
_INDENTS = re.compile(r"(?<![^\r\n])[ \t]++|(?<![ \t])[ \t]++(?![^\r\n])")
_MOST_WORDS = 20
_SHARE_OF_ROWS = 0.8
# Where the cells of a row are free text, fewer lines than this prove nothing by their width.
_LINES_TO_TELL_BY_WIDTH = 5


class Quoting(enum.StrEnum):
    """The ways of quoting, in the order in which they are tried."""

    DOUBLED = enum.auto()  # "a ""b""", as the standard has it
    BACKSLASH = enum.auto()  # "a \"b\"", as Spark writes it
    ESCAPED = enum.auto()  # a\,b outside quotes too, as MySQL and Python's escapechar write it
    NONE = enum.auto()  # every quote is part of its value
    MIXED = enum.auto()  # doubled, among quotes that their writer left as they were


class Misfit(Exception):
    """A record is not quoted in this way. It is at `start` in `text`, which follows `line`."""

    def __init__(self, text: str, start: int, line: int, swallowed: int = 0) -> None:
        self.number = line + count_lines(text[:start]) + 1
        self.line = _line_at(text, start)
        self.swallowed = swallowed  # lines that look like rows
        self.is_last = not text[start + len(self.line) :].strip()
        self.is_too_long = _size(text[start:]) > MAX_ROW_BYTES and self.line.count('"') % 2 == 1


class Grammar:
    """Recognises the records of a table under one way of quoting.

    Each row has `width` cells. `sample` has some rows, by which to tell what a row looks like.
    """

    def __init__(
        self, quoting: Quoting, separator: str, width: int, sample: Sequence[Sequence[str]]
    ) -> None:
        self._quoting, self._separator, self._width = quoting, separator, width
        self._sample = sample
        is_spaced = separator == " "
        stops = r" \t" if is_spaced else re.escape(separator)
        between, edge = (r"[ \t]++", r"[ \t]*+") if is_spaced else (f"[{stops}]", "")
        pad = "" if is_spaced else " *+"
        doubles = quoting in (Quoting.DOUBLED, Quoting.MIXED)
        if doubles:
            inside, inside_line = possessive(r'[^"]++|""'), possessive(r'[^"\r\n]++|""')
        else:
            inside = possessive(r'[^"\\]++|\\.')
            inside_line = possessive(r'[^"\\\r\n]++|\\[^\r\n]')
        ends = rf"(?=[{stops}\r\n]|\Z)"
        bare = rf"[^{stops}\r\n]*+"
        # `simple` matches a cell that keeps to one line, which is quick, and `cell` any cell.
        quoted, quoted_line = (f'{pad}"{text}"{pad}{ends}' for text in (inside, inside_line))
        if quoting is Quoting.NONE:
            # Only a writer that quotes would double a quote.
            doubled = r'"[^"\r\n]*+' + possessive(r'""[^"\r\n]*+', "+") + f'"{ends}'
            simple = cell = f"(?!{doubled}){bare}"
        elif quoting is Quoting.MIXED:
            quoted = rf'{quoted}|{pad}"[^\r\n]*?"{pad}{ends}'
            simple, cell = f'{quoted_line}|(?!{pad}"){bare}', f"{quoted}|{bare}"
        elif quoting is Quoting.ESCAPED:
            simple = f"{quoted_line}|" + possessive(rf'[^{stops}"\\\r\n]++|\\[^\r\n]')
            cell = f"{quoted}|" + possessive(rf'[^{stops}"\\\r\n]++|\\.')
        else:
            plain = rf'[^{stops}"\r\n]*+'
            simple, cell = f"{quoted_line}|{plain}", f"{quoted}|{plain}"

        def record(one: str) -> str:
            row = f"(?:(?>{one}){between}){{{width - 1}}}(?>{one})"
            return rf"(?!\Z){edge}{row}{edge}(?:\r\n|\r|\n|\Z)"

        unclosed = rf'{pad}"{inside}\Z'
        self._simple_records = re.compile(possessive(record(simple)), re.DOTALL)
        self._record = re.compile(record(cell), re.DOTALL)
        self._unclosed = re.compile(
            edge + possessive(f"(?!{unclosed})(?>{cell}){between}") + unclosed, re.DOTALL
        )
        if quoting is Quoting.ESCAPED:
            unescaped = rf'[^{stops}"\\\r\n]*+'
            quoted += f"|{unescaped}" + possessive(rf"\\.{unescaped}", "+")
        elif quoting is Quoting.MIXED:
            # A quote that opens no quoted cell is part of its value.
            quoted += f'|(?P<stray>{pad}"{bare})'
        rewritten = rf"(?<![^{stops}\r\n])(?:{quoted})"
        self._rewritten = re.compile(
            f"{rewritten}|(?P<indent>{_INDENTS.pattern})|{between}" if is_spaced else rewritten,
            re.DOTALL,
        )
        self._padded_quote = re.compile(rf'(?<![^{stops}\r\n]) ++"')
        escaped = rf'["\\{stops}\r\n]' if quoting is Quoting.ESCAPED else r'["\\]'
        self._escape = re.compile('"(")' if doubles else rf"\\({escaped})")

    def records(
        self, text: str, after: int, read: Callable[[int], str], findings: Findings | None = None
    ) -> tuple[str, str]:
        """Checks the lines `after` that many others, and will `read` more to finish a record.

        Returns the text that it took, and that without the lines that it counts as skipped. With no
        `findings` the quoting is only being tried, and a cell whose lines look like rows misfits.
        """
        kept, start, counts = [], 0, findings or Findings()
        while start < len(text):
            stop = self._simple_records.match(text, start).end()  # type: ignore[union-attr]
            if stop == start:
                text = self._with_whole_record(text, start, read)
                record, line = self._record.match(text, start), _line_at(text, start)
                if record and _size(record[0]) > MAX_ROW_BYTES:
                    raise Misfit(text, start, after)
                if record:
                    stop = record.end()
                    lines = re.split(r"\r\n|\r|\n", record[0].rstrip("\r\n"))
                    if len(lines) > 1 and not findings and self._are_rows(lines):
                        raise Misfit(text, start, after, len(lines))
                    counts.spanning += len(lines) > 1
                elif skip_if_no_row(line, counts):
                    start += len(line)
                    continue
                else:
                    raise Misfit(text, start, after)
            kept.append(text[start:stop])
            start = stop
        return text, "".join(kept)

    def is_unclosed(self, text: str, start: int = 0) -> bool:
        """Returns whether the record at `start` opens a quote that is still open at the end."""
        return self._quoting is not Quoting.NONE and bool(self._unclosed.match(text, start))

    def standard(self, text: str) -> str:
        """Rewrites checked records as standard CSV. Under NONE, the quotes stay as they are."""
        if self._quoting is Quoting.NONE:
            return separated(text, self._separator)
        is_standard = self._separator != " " and self._quoting is not Quoting.MIXED
        has_escapes = self._quoting is not Quoting.DOUBLED and "\\" in text
        if not is_standard or has_escapes or (' "' in text and self._padded_quote.search(text)):
            return self._rewritten.sub(self._standard_cell, text)
        return text

    def _standard_cell(self, match: re.Match[str]) -> str:
        if match[0].isspace():
            return "" if match.lastgroup == "indent" else STAND_IN
        value = match[0].strip(" ")
        if not match.lastgroup:
            value = self._escape.sub(r"\1", value[1:-1] if value[0] == '"' else match[0])
        return '"' + value.replace('"', '""') + '"'

    def _with_whole_record(self, text: str, start: int, read: Callable[[int], str]) -> str:
        """Extends the text until it closes the quote of the record at `start`, if it can."""
        size = 0
        while self.is_unclosed(text, start):
            more = read(size) if len(text) - start <= MAX_ROW_BYTES else ""
            if not more:
                break
            text, size = text + more, 2 * size + len(more)
        return text

    def _are_rows(self, lines: Sequence[str]) -> bool:
        """Returns whether the lines of one record have the width and the values of rows."""
        separator = None if self._separator == " " else self._separator
        rows = [line.split(separator) for line in lines if line.strip()]
        whole = [row for row in rows if len(row) == self._width]
        if len(whole) < _SHARE_OF_ROWS * len(rows) or self._width == 1:
            return False
        alike = 0
        for row in whole:
            judged = [(test, row[n]) for n, test in self._tests.items() if '"' not in row[n]]
            if judged or len(rows) >= _LINES_TO_TELL_BY_WIDTH:
                alike += all(test(cell.strip(PADDING)) for test, cell in judged)
        return alike >= _SHARE_OF_ROWS * len(rows)

    @functools.cached_property
    def _tests(self) -> dict[int, Callable[[str], bool]]:
        """A test of whether a cell fits, for each column of numbers or of a few words."""
        tests: dict[int, Callable[[str], bool]] = {}
        for number, column in enumerate(zip(*self._sample, strict=True)):
            words = {cell for cell in column if '"' not in cell and "\n" not in cell}
            if any(words) and all(map(_is_value, words)):
                tests[number] = _is_value
            elif 0 < len(words) <= min(_MOST_WORDS, len(column) / 5):
                tests[number] = words.__contains__
        return tests


def _is_value(cell: str) -> bool:
    return cells.looks_like_a_value(cell) or cells.looks_missing(cell)


def separated(text: str, separator: str) -> str:
    """Returns text in which nothing is quoted, with a separator that Arrow can take."""
    if separator == " ":
        return re.sub(r"[ \t]+", STAND_IN, _INDENTS.sub("", text))
    return text if len(separator) == 1 else text.replace(separator, STAND_IN)


def skip_if_no_row(line: str, findings: Findings) -> bool:
    """Counts a line with the wrong number of cells as skipped, if it is a remark or is empty."""
    is_remark = line.startswith("#")
    is_no_row = is_remark or not line.strip(PADDING + '\x1a",;|' + STAND_IN)
    if is_no_row and line.strip():
        findings.count(REMARK if is_remark else EMPTY)
    return is_no_row


def _size(text: str) -> int:
    return len(text.encode())


def _line_at(text: str, start: int) -> str:
    return _LINE.match(text, start)[0]  # type: ignore[index]


def count_lines(text: str) -> int:
    return text.count("\n") or text.count("\r")
