"""Guesses how a text file is laid out from its first lines: separator, titles and header."""

import collections
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainer.errors import DataError
from trainer.features.encoding import PADDING
from trainer.sources.files import no_rows
from trainer.sources.tables import cells
from trainer.sources.tables.quoting import MAX_ROW_BYTES, STAND_IN, count_lines
from trainer.sources.tables.settings import plain_name
from trainer.sources.tables.table_file import Hints

# Hive's comes first, since its lists and text may hold any of the others.
_SEPARATORS = ("\x01", "\t", ";", "|", ",", "::")
_LIBSVM_ROW = re.compile(
    r"(?m)^[-+]?\d+(\.\d+|(,\d+)*)([ \t]+(qid|\d+|\d+:\d+):[-+\d.eE]+)+[ \t]*(#.*)?\r?$"
)
_SAMPLE_ROWS = 500
_MOST_TITLE_ROWS = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """How a text table is laid out. `lines` come before its first row, which has `width` cells."""

    separator: str
    lines: int
    titles: Sequence[str]
    header: Sequence[str] | None
    width: int
    sample: Sequence[Sequence[str]]
    # Its header, or most of its lines, have a quoted cell.
    is_quoted: bool


class _Row(NamedTuple):
    cells: list[str]
    last_line: int


class _Escaped(csv.excel):
    escapechar = "\\"


class _Unquoted(csv.excel):
    quoting = csv.QUOTE_NONE


def detect(path: str, start: str, hints: Hints) -> Layout:
    """Returns the layout of a file whose first whole lines are `start`."""
    separator, header = hints.options.get("separator"), hints.options.get("header")
    skip_lines, names = hints.options.get("skip_lines", 0), set(map(plain_name, hints.names))
    if not separator and len(_LIBSVM_ROW.findall(start)) > 0.5 * len(start.splitlines()):
        raise DataError(
            f"{path} is in LIBSVM's format. Save it as CSV or Parquet, with a column for each "
            "feature, or read it through a Source of your own."
        )
    declared = re.match(r'"?sep=(.)"?[,;]*[\r\n]', start)  # Excel's first line
    if declared:
        separator, skip_lines = separator or declared[1], max(skip_lines, 1)
    separator = separator or _separator(start, skip_lines, hints)
    rows = _sample(start, separator, skip_lines)
    if not rows:
        raise no_rows(path)
    width = _usual_width(rows)
    first, has_header = _first_row(rows, width, header, names, hints.has_header)
    data_start = first + 1 if has_header else first
    before, after = rows[:data_start], rows[data_start:]
    if not after:
        raise no_rows(path)
    body = [row.cells for row in after if len(row.cells) == width]
    top = rows[first].cells
    if has_header and len(top) == width - 1 and any(row[-1] for row in body):
        top = ["", *top]  # R writes row names, and gives them no column name.
    edge = rf"[^{re.escape(separator)}\r\n]"
    quoted = re.compile(rf'(?<!{edge}) *"[^"\r\n]*" *(?!{edge})')
    header_line = start.splitlines()[before[-1].last_line - 1] if has_header else ""
    is_mostly_quoted = len(quoted.findall(start)) * 2 > count_lines(start) > 4
    return Layout(
        separator=separator,
        lines=before[-1].last_line if before else skip_lines,
        titles=[" ".join(filter(None, row.cells)) for row in rows[:first]],
        header=[*top, ""][:width] if has_header else None,
        width=width,
        sample=body,
        is_quoted=is_mostly_quoted or bool(quoted.search(header_line)),
    )


def _sample(start: str, separator: str, skip_lines: int) -> list[_Row]:
    """Returns the first rows, under the quoting with which the fewest differ in width."""

    def evenness(rows: Sequence[_Row]) -> tuple[int, int]:
        widths = collections.Counter(len(row.cells) for row in rows)
        return max(widths.values(), default=0) - len(rows), len(rows)

    dialects: list[type[csv.Dialect]] = [_Unquoted]
    if len(separator) == 1 and ('"' in start or "\\" in start):
        dialects = [csv.excel, _Escaped, _Unquoted]
    samples = (
        list(itertools.islice(_rows(start, separator, skip_lines, dialect), _SAMPLE_ROWS))
        for dialect in dialects
    )
    return max(samples, key=evenness)


def _rows(
    start: str, separator: str, skip_lines: int, dialect: type[csv.Dialect]
) -> Iterator[_Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_ROW_BYTES))
    lines: Iterator[str] = itertools.islice(io.StringIO(start, newline=""), skip_lines, None)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    elif len(separator) > 1:
        written, separator = separator, STAND_IN
        lines = (line.replace(written, STAND_IN) for line in lines)
    reader = csv.reader(lines, dialect, delimiter=separator, skipinitialspace=True)
    for row in reader:
        found = [cell.strip(PADDING + "\x1a") for cell in row]
        if dialect is _Unquoted:
            found = [c[1:-1] if c[:1] == c[-1:] == '"' and len(c) > 1 else c for c in found]
        if any(found):
            yield _Row(found, skip_lines + reader.line_num)


def _usual_width(rows: Sequence[_Row]) -> int:
    counts = collections.Counter(len(row.cells) for row in rows)
    # Titles can outnumber the rows of a short file.
    return max(counts, key=lambda width: (counts[width] * (1 if width > 1 else 0.3), width))


def _separator(start: str, skip_lines: int, hints: Hints) -> str:
    """Returns the run's separator if it gives the run's columns, or else the best fit."""
    known, names = hints.dialect.get("separator"), set(map(plain_name, hints.names))
    rows = _sample(start, known, skip_lines) if known else []
    if known and rows:
        is_named = all(plain_name(cell) in names for cell in rows[0].cells)
        if {len(row.cells) for row in rows} == {len(rows[0].cells) if is_named else hints.width}:
            return known

    def score(separator: str) -> tuple[int, float]:
        """Returns how many rows fit, and the share of cells that hold no other separator."""
        rows = _sample(start, separator, skip_lines)
        width = _usual_width(rows) if rows else 1
        fitting = [row.cells for row in rows if len(row.cells) == width > 1]
        found = [cell for row in fitting[:50] for cell in row]
        whole = sum(not re.search(r"[\t;|]|(?<!\d),|,(?!\d)", cell) for cell in found)
        return len(fitting), whole / max(len(found), 1)

    scores = {mark: score(mark) if mark in start else (0, 0.0) for mark in _SEPARATORS}
    if scores[_SEPARATORS[0]][0]:
        return _SEPARATORS[0]
    best = max(scores, key=scores.__getitem__)
    fitting_rows = scores[best][0]
    if score(" ")[0] > 2 * fitting_rows:
        return " "
    return best if fitting_rows else ","


def _first_row(
    rows: Sequence[_Row], width: int, header: bool | None, names: set[str], is_likely: bool
) -> tuple[int, bool]:
    """Returns the index of the first row that is no title, and whether it is a header.

    Unless a header `is_likely`, only words above a column of numbers make one.
    """
    fallback = None
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        filled = [cell for cell in row.cells if cell]
        body = [later.cells for later in rows[index + 1 :] if len(later.cells) == width]
        is_sparse = len(filled) * 2 <= width if width > 2 else len(filled) < width
        # A data frame leaves the names of its index empty.
        is_sparse &= not (len(filled) > 1 and row.cells[-len(filled) :] == filled)
        if abs(len(row.cells) - width) <= 1 and not is_sparse and header is not False:
            top = ["", *row.cells] if len(row.cells) < width and body and body[0][-1] else row.cells
            fits = len(row.cells) == width or len(filled) > 2
            if fits and (header or _is_header(top, body, names, is_likely)):
                return index, True
        is_words = len(filled) == 1 < width - 1 and not cells.looks_like_a_value(filled[0])
        if len(row.cells) == width and not (is_words and row.cells[0]):
            fallback = index if fallback is None else fallback
            if not is_sparse:
                break
    return fallback or 0, bool(header)


def _is_header(
    top: Sequence[str], body: Sequence[Sequence[str]], names: set[str], is_likely: bool
) -> bool:
    """Returns whether `top` names the columns of `body`. `names` are those that are expected."""
    filled = [cell for cell in top if cell]
    known = sum(plain_name(cell) in names for cell in filled)
    if known and known * 2 >= min(len(names), len(top)):
        return True
    if is_likely and len(filled) > 2 and filled == [str(index) for index in range(len(filled))]:
        return True
    if not body:
        has_values = any(cells.looks_like_a_value(cell) for cell in top)
        return is_likely and not has_values and not names
    # For each column of numbers or dates, whether its top cell is a word. And whether the top
    # cell of any other column comes again below.
    are_words, repeats = [], False
    for index, cell in enumerate(top[: len(body[0])]):
        column = [row[index] for row in body if not cells.looks_missing(row[index])]
        if cells.looks_missing(cell) or not column:
            continue
        if sum(map(cells.looks_like_a_value, column)) >= 0.9 * len(column):
            are_words.append(not cells.looks_like_a_value(cell))
        elif any(row[index] == cell and list(row) != list(top) for row in body):
            repeats = True
    if are_words:
        return all(are_words) if repeats else any(are_words)
    return is_likely and not repeats
