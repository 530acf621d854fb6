"""Turns a column of cells, as they were written, into text, numbers or dates."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.features.encoding import PADDING, PRINTED_FLOAT, RESPELLINGS, missing_numbers
from trainer.sources.tables.settings import USUAL_MARKS

# Among words these may be values. Among numbers they can only mean that there is none.
_NO_NUMBER = ("", "-", "--", "\u2013", "\u2014", ".", "None", "none", "na", "NaT", "#DIV/0!")
_DECORATION = "[$\u20ac\u00a3\u00a5%]"
_GROUPING = "[ '\u2019\u00a0\u202f]"
_NUMBER = r"^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|(?i:inf|infinity))$"
_CLOCK = (
    r"^(?P<day>.*?)(?:[ T](?P<h>[0-9]{1,2}):(?P<m>[0-9]{2})(?::(?P<s>[0-9]{2})(?:[.,][0-9]+)?)?"
    r" ?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|(?P<zh>[-+][0-9]{2}):?(?P<zm>[0-9]{2})?)?)?$"
)
_RESPELLED = "|".join([PRINTED_FLOAT, *(pattern for pattern, _ in RESPELLINGS)])
_SIGN = rf"(?:[-+(\x{{2212}} ]|{_DECORATION})*"
_UNIT = rf"(?:[) ]|{_DECORATION})*"
_AMBIGUOUS = rf"^{_SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}{_UNIT}$"
_FEW_CELLS = 64
_ORDERS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%Y", "%d-%b-%y")
DATE_FORMATS = (
    *(order.replace("-", mark) for order in _ORDERS for mark in "-/"),
    *("%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%b %d, %Y"),
)


def text(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Returns trimmed text with one spelling for each value, and "" where it is missing."""
    values = pc.utf8_trim(pc.fill_null(_printed(cells), ""), PADDING)
    values = pc.if_else(pc.is_in(values, pa.array(missing, pa.string())), "", values)
    if not pc.any(pc.match_substring_regex(values, _RESPELLED)).as_py():
        return values
    for pattern, replacement in RESPELLINGS:
        values = pc.replace_substring_regex(values, pattern, replacement)
    is_float = pc.match_substring_regex(values, PRINTED_FLOAT)
    if pc.any(is_float).as_py():
        printed = _printed(pc.cast(pc.if_else(is_float, values, None), pa.float64()))
        is_whole = pc.fill_null(pc.invert(pc.match_substring(printed, ".")), False)
        values = pc.if_else(is_whole, printed, values)
    return values


def distinct_text(cells: pa.Array, missing: Sequence[str]) -> tuple[pa.Array, np.ndarray]:
    """Returns the `text` of each distinct cell, and each cell's index among those."""
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    return text(encoded.dictionary, missing), encoded.indices.to_numpy()


def number_names(words: pa.Array, values: np.ndarray) -> pa.Array:
    """Returns one spelling of the `words` that hold these numbers. Leading zeros stay."""
    # Past 2**53 a float does not hold every digit.
    is_long = np.abs(values) >= 2**53
    if is_long.any():
        pattern = f"^-?[1-9][0-9]{{0,2}}(([.,]|{_GROUPING})[0-9]{{3}})+$"
        grouped = pc.and_(pc.match_substring_regex(words, pattern), is_long)
        words = pc.if_else(grouped, pc.replace_substring_regex(words, "[^-0-9]", ""), words)
    plain = pc.match_substring_regex(words, "^-?[0-9]+$")
    return pc.if_else(np.isfinite(values), pc.if_else(plain, words, _printed(pa.array(values))), "")


def numbers(cells: pa.Array, decimal: str, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each cell's value, or NaN, and the strays: which cells are not numbers at all."""
    no_strays = np.zeros(len(cells), bool)
    if not pa.types.is_string(cells.type):
        return _without_marks(_floats(cells), missing), no_strays
    if decimal == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            # A failed cast is slow, so a few cells go first.
            _floats(cells[:_FEW_CELLS])
            return _without_marks(_floats(cells), missing), no_strays
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    written = pc.utf8_trim(pc.fill_null(encoded.dictionary, ""), PADDING)
    absent = _is_absent(written, missing)
    plain = _plain(written, decimal)
    valid = pc.and_not(pc.match_substring_regex(plain, _NUMBER), absent)
    values = _floats(pc.if_else(valid, plain, None))
    values = np.where(np.asarray(pc.ends_with(written, "%")), values / 100, values)
    codes = encoded.indices.to_numpy()
    return _without_marks(values, missing)[codes], ~np.asarray(pc.or_(valid, absent))[codes]


def dates(cells: pa.Array, pattern: str, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns days since 1970, or NaN, and the strays: which cells are not such dates."""
    if pa.types.is_temporal(cells.type):
        cells, pattern = pc.cast(cells, pa.string()), DATE_FORMATS[0]
    written = text(cells, missing)
    parts = pc.extract_regex(written, _CLOCK)

    def field(name: str) -> np.ndarray:
        found = pc.struct_field(parts, name)
        return _floats(pc.if_else(pc.equal(found, ""), "0", found))

    day = pc.struct_field(parts, "day")
    if "%Y" in pattern:
        # strptime would read a year of two digits as one of the first century.
        day = pc.if_else(pc.match_substring_regex(day, "[0-9]{4}"), day, None)
    secs = _floats(pc.strptime(day, pattern, "s", error_is_null=True).cast(pa.int64()))
    half = pc.utf8_lower(pc.fill_null(pc.struct_field(parts, "half"), ""))
    hours = np.where(np.asarray(pc.equal(half, "")), field("h"), field("h") % 12)
    hours = hours + 12 * np.asarray(pc.equal(half, "pm")) - field("zh")
    secs = (
        secs + hours * 3600 + (field("m") - np.copysign(field("zm"), field("zh"))) * 60 + field("s")
    )
    return secs / 86400, np.isnan(secs) & ~np.asarray(_is_absent(written, missing))


def has(cells: pa.Array, mark: str) -> bool:
    """Returns whether any cell is text that holds `mark`."""
    return bool(pa.types.is_string(cells.type) and pc.any(pc.match_substring(cells, mark)).as_py())


def proven_mark(cells: pa.Array) -> str:
    """Returns the decimal mark that a column of numbers shows, or "". "1.234" shows none."""
    for some in (cells[:_FEW_CELLS], cells):
        marked = _with_marks(some)
        if not len(marked):
            continue
        proofs = marked.filter(pc.invert(pc.match_substring_regex(marked, _AMBIGUOUS)))[:1000]
        counts = {mark: int((~numbers(proofs, mark, ())[1]).sum()) for mark in ".,"}
        # Cells such as 1,2 are no proof among lists, nor 1.2 among versions.
        if sum(counts.values()) > 0.9 * len(proofs) and counts["."] != counts[","]:
            return max(counts, key=counts.__getitem__)
    return ""


def ambiguous_number(cells: pa.Array) -> str:
    """Returns a cell whose value depends on the decimal mark, preferably one with a comma."""
    marked = _with_marks(cells)
    found = marked.filter(pc.match_substring_regex(marked, _AMBIGUOUS))
    found = found.filter(pc.match_substring(found, ",")) if has(found, ",") else found
    return str(found[0]) if len(found) else ""


def _with_marks(cells: pa.Array) -> pa.Array:
    """Returns the cells that have a point or a comma, and could be numbers."""
    if not (has(cells, ".") or has(cells, ",")):
        return pa.array([], pa.string())
    marked = pc.utf8_trim(cells, PADDING)
    return marked.filter(pc.match_substring_regex(marked, r"^[^\pL]*[.,][0-9][^A-DF-Za-df-z]*$"))


def date_formats(cells: pa.Array, among: Sequence[str], missing: Sequence[str]) -> list[str]:
    """Returns the formats that fit the most of these cells, if they fit any."""
    if not pa.types.is_string(cells.type):
        return []
    days = pc.unique(pc.struct_field(pc.extract_regex(text(cells, missing), _CLOCK), "day"))
    fits = {each: np.isfinite(dates(days, each, missing)[0]).sum() for each in among}
    return [each for each, count in fits.items() if count == max(fits.values()) > 0]


def looks_like_a_value(cell: str) -> bool:
    """Returns whether a cell is a number or a date, and so no column's name."""
    return bool(re.fullmatch(r"[^\w]*\d[\d\W]*([eE][-+]?\d+|T[\d\W]+Z?|[AP]M)?", cell))


def looks_missing(cell: str) -> bool:
    return cell in USUAL_MARKS or cell in _NO_NUMBER


def _printed(cells: pa.Array) -> pa.Array:
    """Prints cells. A whole float has no point: data frames turn integers into floats."""
    printed = pc.cast(cells, pa.string())
    if not pa.types.is_floating(cells.type):
        return printed
    is_whole = pc.and_(pc.equal(pc.trunc(cells), cells), pc.less(pc.abs(cells), 2.0**63))
    return pc.if_else(is_whole, pc.cast(cells, pa.int64(), safe=False).cast(pa.string()), printed)


def _plain(written: pa.Array, decimal: str) -> pa.Array:
    """Returns numbers with no currency, grouping or brackets, and with a decimal point."""
    thousands = f"(?:{_GROUPING}|{re.escape(',' if decimal == '.' else '.')})"
    values = pc.replace_substring_regex(written, f" ?{_DECORATION} ?", "")
    values = pc.replace_substring_regex(values, r"^\((.*)\)$", r"-\1")
    values = pc.replace_substring(values, "\u2212", "-")
    pattern = rf"^[-+]?[1-9][0-9]{{0,2}}({thousands}[0-9]{{3}})+({re.escape(decimal)}[0-9]*)?$"
    grouped = pc.match_substring_regex(values, pattern)
    values = pc.if_else(grouped, pc.replace_substring_regex(values, thousands, ""), values)
    if decimal == ",":
        # A point that is left would be another decimal mark, so it must not pass for this one.
        values = pc.replace_substring(pc.replace_substring(values, ".", "?"), ",", ".")
    return values


def _is_absent(written: pa.Array, missing: Sequence[str]) -> pa.Array:
    return pc.is_in(written, pa.array([*missing, *_NO_NUMBER]))


def _without_marks(values: np.ndarray, missing: Sequence[str]) -> np.ndarray:
    """Returns values with NaN for each number that means a missing one, such as -999."""
    marks = missing_numbers(missing)
    return np.where(np.isin(values, marks), np.nan, values) if marks else values


def _floats(cells: pa.Array) -> np.ndarray:
    return np.asarray(pc.cast(cells, pa.float64(), safe=False))
