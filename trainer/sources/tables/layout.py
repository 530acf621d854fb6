"""Works out from the start of a text file how its rows are laid out."""

import collections
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Collection, Iterable, Sequence

from trainer.errors import DataError
from trainer.features.encoding import PADDING
from trainer.sources.files import no_rows
from trainer.sources.tables import cells

MAX_ROW_BYTES = 4 << 20
_SEPARATORS = ("\t", ";", "|", ",", "::")
_LIBSVM_ROW = re.compile(
    r"(?m)^[-+]?\d+(\.\d+|(,\d+)*)([ \t]+(qid|\d+|\d+:\d+):[-+\d.eE]+)+[ \t]*(#.*)?\r?$"
)
_SAMPLE_ROWS = 500
_MOST_TITLE_ROWS = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """`lines` come before the first row of data. Each row has `width` cells."""

    separator: str
    lines: int
    titles: Sequence[str]
    header: Sequence[str] | None
    width: int
    sample: Sequence[Sequence[str]]
    # Arrow reads only a separator of one character, and no space as one or before a quote.
    is_loose: bool


@dataclasses.dataclass(frozen=True)
class _Row:
    cells: list[str]
    last_line: int


def rows_of(lines: Iterable[str], separator: str) -> "csv._reader":  # type: ignore[name-defined]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    if len(separator) > 1:
        # Files like that have no quoting.
        lines = (line.replace(separator, "\x1f") for line in lines)
        return csv.reader(lines, delimiter="\x1f", quoting=csv.QUOTE_NONE)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def is_blank(line: str) -> bool:
    return not line.strip(PADDING + '\x1a",;|')


def detect(
    path: str,
    start: str,
    *,
    separator: str | None,
    header: bool | None,
    skip_lines: int,
    names: Collection[str],
) -> Layout:
    """`start` is whole lines from the top of the file. `names` are columns that it may name."""
    if not separator and len(_LIBSVM_ROW.findall(start)) > 0.5 * len(start.splitlines()):
        raise DataError(
            f"{path} is in LIBSVM's format. Save it as CSV or Parquet, with a column for each "
            "feature, or read it through a Source of your own."
        )
    hint = re.match(r'"?sep=(.)"?[,;]*[\r\n]', start)
    skip_lines = max(skip_lines, int(bool(hint)))
    separator = separator or (hint[1] if hint else _separator(start, skip_lines))
    rows = _sample(start, separator, skip_lines)
    if not rows:
        raise no_rows(path)
    width = _usual_width(rows)
    first, has_header = _first_row(rows, width, header, {plain_name(name) for name in names})
    body = [row.cells for row in rows[first + has_header :] if len(row.cells) == width]
    top = rows[first].cells
    if has_header and len(top) == width - 1 and any(row[-1] for row in body):
        top = ["", *top]  # R writes row names, and gives them no column name.
    if not rows[first + has_header :]:
        raise no_rows(path)
    before = rows[: first + has_header]
    return Layout(
        separator=separator,
        lines=before[-1].last_line if before else skip_lines,
        titles=[" ".join(filter(None, row.cells)) for row in rows[:first]],
        header=[*top, ""][:width] if has_header else None,
        width=width,
        sample=body,
        is_loose=separator == " "
        or len(separator) > 1
        or bool(re.search(f'(?m)(^|{re.escape(separator)}) +"\\w', start)),
    )


def plain_name(name: str) -> str:
    """The form in which two spellings of a column's name are equal."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def _sample(start: str, separator: str, skip_lines: int) -> list[_Row]:
    reader = rows_of(itertools.islice(io.StringIO(start, newline=""), skip_lines, None), separator)
    rows = (
        _Row([c.strip(PADDING + "\x1a") for c in r], skip_lines + reader.line_num) for r in reader
    )
    return list(itertools.islice((row for row in rows if any(row.cells)), _SAMPLE_ROWS))


def _usual_width(rows: Sequence[_Row]) -> int:
    counts = collections.Counter(len(row.cells) for row in rows)
    # Titles can outnumber the rows of a short file.
    return max(counts, key=lambda width: (counts[width] * (1 if width > 1 else 0.3), width))


def _separator(start: str, skip_lines: int) -> str:
    def score(separator: str) -> tuple[int, float]:
        rows = _sample(start, separator, skip_lines)
        width = _usual_width(rows) if rows else 1
        fitting = [row.cells for row in rows if len(row.cells) == width > 1]
        found = [cell for row in fitting[:50] for cell in row]
        whole = sum(not re.search(r"[\t;|]|(?<!\d),|,(?!\d)", cell) for cell in found)
        return len(fitting), whole / max(len(found), 1)

    scores = {separator: score(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    return " " if score(" ")[0] > 2 * scores[best][0] else best if scores[best][0] else ","


def _first_row(
    rows: Sequence[_Row], width: int, header: bool | None, names: set[str]
) -> tuple[int, bool]:
    """The place of the first row that is no title, and whether that row is a header."""
    fallback = None
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        filled = [cell for cell in row.cells if cell]
        body = [later.cells for later in rows[index + 1 :] if len(later.cells) == width]
        is_sparse = len(filled) * 2 <= width if width > 2 else len(filled) < width
        if abs(len(row.cells) - width) <= 1 and not is_sparse and header is not False:
            top = ["", *row.cells] if len(row.cells) < width and body and body[0][-1] else row.cells
            fits = len(row.cells) == width or len(filled) > 2
            if fits and (header or _is_header(top, body, names)):
                return index, True
        is_words = len(filled) == 1 < width - 1 and not cells.looks_like_a_value(filled[0])
        if len(row.cells) == width and not (is_words and row.cells[0]):
            fallback = index if fallback is None else fallback
            if not is_sparse:
                break
    return fallback or 0, bool(header)


def _is_header(top: Sequence[str], body: Sequence[Sequence[str]], names: set[str]) -> bool:
    known = sum(plain_name(cell) in names for cell in top if cell)
    if known and known * 2 >= min(len(names), len(top)):
        return True
    numbered = [cell for cell in top if cell]
    if len(numbered) > 2 and numbered == [str(index) for index in range(len(numbered))]:
        return True
    among_values, repeats = [], False
    for index, cell in enumerate(top[: len(body[0])] if body else top):
        column = [row[index] for row in body if not cells.looks_missing(row[index])]
        if cells.looks_missing(cell):
            continue
        if sum(map(cells.looks_like_a_value, column)) >= 0.9 * len(column):
            among_values += [not cells.looks_like_a_value(cell)] * bool(column or not body)
        else:
            repeats |= sum(row[index] == cell and list(row) != list(top) for row in body) > 0
    if not body:
        return all(among_values) and not names
    if among_values:
        return any(among_values) and (not repeats or all(among_values))
    return not repeats
