"""Turns a column of cells, as they were written, into text, numbers, dates or lists."""

import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.features.encoding import PADDING, PRINTED_FLOAT, RESPELLINGS, missing_numbers

MISSING = ("?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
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
_ENOUGH_PROOFS = 20
_ORDERS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%Y", "%d-%b-%y")
DATE_FORMATS = (
    *(order.replace("-", mark) for order in _ORDERS for mark in "-/"),
    *("%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%b %d, %Y"),
)


def is_text(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type))


def text(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Trimmed text with one spelling for each value, and "" where the value is missing."""
    values = pc.utf8_trim(pc.fill_null(_printed(cells), ""), PADDING)
    values = pc.if_else(pc.is_in(values, pa.array(missing, pa.string())), "", values)
    if not pc.any(pc.match_substring_regex(values, _RESPELLED)).as_py():
        return values
    for pattern, replacement in RESPELLINGS:
        values = pc.replace_substring_regex(values, pattern, replacement)
    if pc.any(is_float := pc.match_substring_regex(values, PRINTED_FLOAT)).as_py():
        printed = _printed(pc.cast(pc.if_else(is_float, values, None), pa.float64()))
        is_whole = pc.fill_null(pc.invert(pc.match_substring(printed, ".")), False)
        values = pc.if_else(is_whole, printed, values)
    return values


def distinct_text(cells: pa.Array, missing: Sequence[str]) -> tuple[pa.Array, np.ndarray]:
    """The `text` of each distinct cell, and each cell's place among those."""
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    return text(encoded.dictionary, missing), encoded.indices.to_numpy()


def lists(cells: pa.Array, separator: str, missing: Sequence[str]) -> tuple[pa.Array, np.ndarray]:
    """The `text` of every value present, end to end, and how many each row has."""
    if not pa.types.is_list(cells.type):
        cells = pc.split_pattern(text(cells, missing), separator)
    values = text(pc.list_flatten(cells), missing)
    present = pc.not_equal(values, "")
    rows = pc.list_parent_indices(cells).filter(present).to_numpy()
    return values.filter(present), np.bincount(rows, minlength=len(cells)).astype(np.int32)


def vectors(cells: pa.Array, missing: Sequence[str]) -> tuple[pa.Array, np.ndarray]:
    """Every entry, end to end, and how many each row has. Text is like "[1, 2]" or "1 2"."""
    if not pa.types.is_list(cells.type):
        inner = pc.utf8_trim(text(cells, missing), "[]() ")
        cells = pc.split_pattern_regex(pc.if_else(pc.equal(inner, ""), None, inner), r"[\s,;|]+")
    return pc.list_flatten(cells), pc.fill_null(pc.list_value_length(cells), 0).to_numpy()


def number_names(words: pa.Array, values: np.ndarray) -> pa.Array:
    """`text` that holds these values, in one spelling. Plain digits stay, with leading zeros."""
    # Past 2**53 a float does not hold every digit.
    if (is_long := np.abs(values) >= 2**53).any():
        pattern = f"^-?[1-9][0-9]{{0,2}}(([.,]|{_GROUPING})[0-9]{{3}})+$"
        grouped = pc.and_(pc.match_substring_regex(words, pattern), is_long)
        words = pc.if_else(grouped, pc.replace_substring_regex(words, "[^-0-9]", ""), words)
    plain = pc.match_substring_regex(words, "^-?[0-9]+$")
    return pc.if_else(np.isfinite(values), pc.if_else(plain, words, _printed(pa.array(values))), "")


def numbers(cells: pa.Array, decimal: str, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's value, NaN where there is none, and which cells are not numbers at all."""
    if not is_text(cells):
        values = _floats(cells)
        return _without_marks(values, missing), np.zeros(len(values), bool)
    if decimal == ".":
        try:
            # A failed cast is slow, so a few cells go first.
            _floats(cells[:64])
            values = _floats(cells)
            return _without_marks(values, missing), np.zeros(len(values), bool)
        except pa.ArrowInvalid:
            pass
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    written = pc.utf8_trim(pc.fill_null(encoded.dictionary, ""), PADDING)
    absent = _is_absent(written, missing)
    plain = _plain(written, decimal)
    valid = pc.and_not(pc.match_substring_regex(plain, _NUMBER), absent)
    values = _floats(pc.if_else(valid, plain, None))
    values = np.where(_mask(pc.ends_with(written, "%")), values / 100, values)
    places = encoded.indices.to_numpy()
    return _without_marks(values, missing)[places], ~_mask(pc.or_(valid, absent))[places]


def dates(cells: pa.Array, pattern: str, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Days since 1970, NaN where there is no value, and which cells are not such dates."""
    if pa.types.is_temporal(cells.type):
        cells, pattern = pc.cast(cells, pa.string()), DATE_FORMATS[0]
    written = text(cells, missing)
    parts = pc.extract_regex(written, _CLOCK)

    def part(name: str) -> np.ndarray:
        found = pc.struct_field(parts, name)
        return _floats(pc.if_else(pc.equal(found, ""), "0", found))

    day = pc.struct_field(parts, "day")
    if "%Y" in pattern:
        # strptime would read a year of two digits as one of the first century.
        day = pc.if_else(pc.match_substring_regex(day, "[0-9]{4}"), day, None)
    secs = _floats(pc.strptime(day, pattern, "s", error_is_null=True).cast(pa.int64()))
    half = pc.utf8_lower(pc.fill_null(pc.struct_field(parts, "half"), ""))
    hours = np.where(_mask(pc.equal(half, "")), part("h"), part("h") % 12)
    hours = hours + 12 * _mask(pc.equal(half, "pm")) - part("zh")
    secs = secs + hours * 3600 + (part("m") - np.copysign(part("zm"), part("zh"))) * 60 + part("s")
    return secs / 86400, np.isnan(secs) & ~_mask(_is_absent(written, missing))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that these cells prove. "1.234" and "1,234" prove neither."""
    return set(itertools.islice(filter(None, map(_proven_mark, cells)), _ENOUGH_PROOFS))


def _proven_mark(cell: str) -> str | None:
    if "." not in cell and "," not in cell:
        return None
    digits = re.sub(f"{_DECORATION}|{_GROUPING}|^[-+(\u2212]|\\)$", "", cell)
    for mark, other in (".,", ",."):
        a, b = re.escape(mark), re.escape(other)
        grouped = rf"[1-9]\d{{0,2}}({b}\d{{3}})"
        if re.fullmatch(rf"{grouped}+{a}\d+|{grouped}{{2,}}", digits) or (
            re.fullmatch(rf"\d*{a}\d+([eE][-+]?\d+)?", digits) and not is_ambiguous(digits)
        ):
            return mark
    return None


def is_ambiguous(cell: str) -> bool:
    return bool(re.fullmatch(r"\W*[1-9]\d{0,2}[.,]\d{3}\W*", cell))


def looks_like_a_value(cell: str) -> bool:
    """Whether a cell is a number or a date, and so no column's name."""
    return bool(re.fullmatch(r"[^\w]*\d[\d\W]*([eE][-+]?\d+|T[\d\W]+Z?|[AP]M)?", cell))


def looks_missing(cell: str) -> bool:
    return cell in MISSING or cell in _NO_NUMBER


def _printed(cells: pa.Array) -> pa.Array:
    """A data frame keeps whole numbers as floats once one is missing."""
    printed = pc.cast(cells, pa.string())
    if not pa.types.is_floating(cells.type):
        return printed
    is_whole = pc.and_(pc.equal(pc.trunc(cells), cells), pc.less(pc.abs(cells), 2.0**63))
    return pc.if_else(is_whole, pc.cast(cells, pa.int64(), safe=False).cast(pa.string()), printed)


def _plain(written: pa.Array, decimal: str) -> pa.Array:
    """Numbers with no currency, grouping or brackets, and with a decimal point."""
    thousands = f"(?:{_GROUPING}|{re.escape(',' if decimal == '.' else '.')})"
    values = pc.replace_substring_regex(written, f" ?{_DECORATION} ?", "")
    values = pc.replace_substring_regex(values, r"^\((.*)\)$", r"-\1")
    values = pc.replace_substring(values, "\u2212", "-")
    pattern = rf"^[-+]?[1-9][0-9]{{0,2}}({thousands}[0-9]{{3}})+({re.escape(decimal)}[0-9]*)?$"
    grouped = pc.match_substring_regex(values, pattern)
    values = pc.if_else(grouped, pc.replace_substring_regex(values, thousands, ""), values)
    return pc.replace_substring(values, decimal, ".")


def _is_absent(written: pa.Array, missing: Sequence[str]) -> pa.Array:
    return pc.is_in(written, pa.array([*missing, *_NO_NUMBER]))


def _without_marks(values: np.ndarray, missing: Sequence[str]) -> np.ndarray:
    marks = missing_numbers(missing)
    return np.where(np.isin(values, marks), np.nan, values) if marks else values


def _floats(cells: pa.Array) -> np.ndarray:
    return np.asarray(pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _mask(flags: pa.Array) -> np.ndarray:
    return np.asarray(flags.to_numpy(zero_copy_only=False))
