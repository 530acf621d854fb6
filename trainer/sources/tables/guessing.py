"""Guesses a column's type, and how it is written, from a sample of all its rows."""

import collections
import dataclasses
import json
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.errors import ConfigError
from trainer.features.encoding import ANY_BRACKETS, WEIGHTED, printed_list
from trainer.schema import KEY_NAME, Column
from trainer.sources.tables import cells, lists
from trainer.sources.tables.settings import USUAL_MARKS, Options

_SAMPLE_CELLS = 2000
_NEARLY_ALL = 0.9
_USUAL_SEPARATORS, _OTHER_SEPARATORS = "|;,", " \n\t^/+&#~"
# A tenth of the groups in real quantities start with 0, so this many cells would show one.
_CELLS_TO_TELL_A_LIST = 50
# A longer sparse vector is cheaper as a list of its indices.
_LONGEST_SPARSE_VECTOR = 4096
_LEAST_WEIGHTED_NAMES, _GREATEST_WHOLE_WEIGHT = 10, 1000
_UNEVEN = "lists of numbers whose lengths differ"


class Sample:
    """A uniform sample of a column's cells that have a value, as text."""

    def __init__(self, missing: Sequence[str]) -> None:
        self.words = pa.array([], pa.string())
        self.types: set[pa.DataType] = set()
        self.has_bar = False  # whether any cell, sampled or not, has a |
        self._missing = missing
        self._ranks = np.empty(0, np.uint64)

    def add(self, written: pa.Array, ranks: np.ndarray, order: np.ndarray) -> None:
        """Keeps the cells whose rows have the lowest `ranks`. `order` sorts the rows by rank."""
        is_list = pa.types.is_list(written.type)
        self.has_bar = self.has_bar or cells.has(written.flatten() if is_list else written, "|")
        for rows in np.split(order, [2 * _SAMPLE_CELLS]):
            if len(self._ranks) == _SAMPLE_CELLS:
                rows = rows[ranks[rows] < self._ranks[-1]]
            if not len(rows):
                break
            words = cells.text(_printed(written.take(rows)), self._missing)
            present = np.asarray(pc.not_equal(words, ""))
            if present.any():
                self.types.add(written.type)
            merged = np.append(self._ranks, ranks[rows][present])
            kept = np.argsort(merged)[:_SAMPLE_CELLS]
            self._ranks = merged[kept]
            self.words = pa.concat_arrays([self.words, words.filter(present)]).take(kept)


def guess(column: Column, sample: Sample, missing: Sequence[str], options: Options) -> Column:
    """Returns the column with its type and format. A type that it was `set_as` is kept."""
    words, given = sample.words, column.set_as
    if any(map(pa.types.is_list, sample.types)) and given not in ("", "list", "vector"):
        if given in ("date", "id"):
            raise ConfigError(
                f"TableSource.types makes {column.name!r} a {given}, but it holds lists. Store it "
                "as plain values, or set it to 'list', 'vector' or 'ignore'."
            )
        given = "list" if given == "category" else "vector"
    if not given and _is_number_list(words):
        return dataclasses.replace(column, type="list", format=",")
    kind = given or _single_type(column, sample, options)
    if kind in ("number", "raw", "id", "date"):
        return dataclasses.replace(column, type=kind, format=_format(words, kind, options))
    vector = _as_vector(column, sample, missing) if kind in ("", "vector") else None
    if vector:
        return vector
    listed = _as_list(column, sample, is_list=bool(kind)) if kind in ("", "list") else None
    if listed:
        found = lists.entries(words, listed, missing)
        found = lists.split_weights(found, missing)[0] if listed.has_weights else found
        return dataclasses.replace(listed, not_missing=marks_that_are_values(found.values))
    return dataclasses.replace(column, type="category", not_missing=marks_that_are_values(words))


def marks_that_are_values(words: pa.Array, *, is_label: bool = False) -> tuple[str, ...]:
    """Returns the usual marks for a missing value that look like these values, as NA among codes.

    A label must show it more clearly, since a mistake would give it another class.
    """
    distinct, found = set(words.to_pylist()), []
    for mark in USUAL_MARKS:
        pattern, least = ("[A-Z]+", 2) if mark.isupper() else ("[a-z]+", 10)
        if len(mark) == 1:
            pattern = r"[^\w\s]"
        alike = [word for word in distinct if re.fullmatch(pattern, word)]
        equally_long = sum(len(word) == len(mark) for word in alike)
        share, least = (0.8, least + 1) if is_label or mark.islower() else (0.2, least)
        is_alike = len(alike) >= max(0.8 * len(distinct), least)
        if re.fullmatch(pattern, mark) and is_alike and equally_long >= share * len(distinct):
            found.append(mark)
    return tuple(found)


def _printed(written: pa.Array) -> pa.Array:
    if not pa.types.is_list(written.type):
        return written
    printed = [json.dumps(row, default=str) if row else "" for row in written.to_pylist()]
    return pa.array(printed, pa.string())


def _format(words: pa.Array, kind: str, options: Options) -> str:
    """Returns the decimal mark or date format that these cells show, if they leave only one."""
    if kind != "date":
        return cells.proven_mark(words)
    fitting = cells.date_formats(words, cells.DATE_FORMATS, ())
    return options.get("date_format") or (fitting[0] if len(fitting) == 1 else "")


def _single_type(column: Column, sample: Sample, options: Options) -> str:
    """Returns the type of a column of numbers or dates, or else "".

    Each file may write them in its own way, so a cell may fit any mark or format.
    """
    words = sample.words
    if any(map(pa.types.is_temporal, sample.types)):
        return "date"
    found, strays = cells.numbers(words, ".", ())
    if strays.any() and options.get("decimal") != ".":
        others, not_commas = cells.numbers(words, ",", ())
        found, strays = np.where(strays, others, found), strays & not_commas
    if strays.mean() <= 1 - _NEARLY_ALL:
        is_key = KEY_NAME.search(column.name) and not (found[np.isfinite(found)] % 1).any()
        return "category" if is_key else "number"
    if _share(pc.match_substring_regex(words, "[0-9]")) < _NEARLY_ALL / 2:
        return ""
    some = words[: _SAMPLE_CELLS // 10]
    formats = [options["date_format"]] if "date_format" in options else cells.DATE_FORMATS
    undated = [cells.dates(some, each, ())[1] for each in formats]
    return "date" if np.all(undated, 0).mean() <= 1 - _NEARLY_ALL else ""


def _share(flags: pa.Array) -> float:
    return float(pc.mean(flags).as_py() or 0)


def _as_vector(column: Column, sample: Sample, missing: Sequence[str]) -> Column | None:
    """Returns the column as a vector, if its rows are equally many measures, and not ids."""
    found = lists.vectors(sample.words, missing)
    # NumPy prints "..." for the middle of a long array. Reading such a row names it.
    numbers, strays = cells.numbers(found.values, ".", [*missing, "..."])
    sizes = found.sizes[found.sizes > 0]
    size = int(collections.Counter(sizes).most_common(1)[0][0]) if len(sizes) else 0
    vector = dataclasses.replace(column, type="vector", size=size)
    is_sparse = _share(pc.match_substring_regex(sample.words, lists.SPARSE)) > 0
    if column.set_as:
        return vector
    are_texts = pa.list_(pa.string()) in sample.types
    if not size or strays.any() or are_texts:
        return None
    if is_sparse and size > _LONGEST_SPARSE_VECTOR:
        return dataclasses.replace(
            column, type="list", format="|", has_weights=True, is_sparse=True
        )
    if np.mean(sizes == size) < _NEARLY_ALL:
        are_measures = np.nansum(numbers % 1) and len(np.unique(numbers)) * 2 > len(numbers)
        return dataclasses.replace(column, type="ignore", reason=_UNEVEN) if are_measures else None
    # Quantised measures. Only hashed ids are negative, and -1 may pad a list of others.
    if -(2**15) <= np.nanmin(numbers, initial=0) < -1:
        return vector
    are_floats = sample.types & {pa.list_(pa.float32()), pa.list_(pa.float64())}
    if is_sparse or are_floats or cells.has(found.values, "."):
        return vector
    # Counts, flags and pixels are small, and repeat within a row.
    if (sizes == size).all() and np.nanmax(np.abs(numbers), initial=0) < max(size, 10):
        repeats = len(numbers) - len(np.unique(found.rows * (2 * max(size, 10)) + numbers))
        return vector if repeats > 0.3 * len(sizes) else None
    return None


def _as_list(column: Column, sample: Sample, *, is_list: bool) -> Column | None:
    """Returns the column as a list, if it looks like one or the user says that it `is_list`."""
    words = sample.words
    is_printed = pc.match_substring_regex(words, printed_list(is_bracketed=False))
    in_brackets = pc.match_substring_regex(words, f"(?s)^{ANY_BRACKETS}$")
    listed = dataclasses.replace(column, type="list")
    if _share(is_printed) > 0 and _share(pc.or_(is_printed, in_brackets)) > 0.5:
        # Its values are joined by nothing that they may hold themselves.
        separator = lists.HIVE_ITEMS if sample.has_bar else "|"
        is_bracketed = _share(pc.and_not(in_brackets, is_printed)) > 0
        listed = dataclasses.replace(listed, format=separator, is_bracketed=is_bracketed)
        is_map = _share(pc.starts_with(words, "{")) > 0.5
        return dataclasses.replace(listed, has_weights=_has_weights(words, listed, is_map))
    if cells.has(words, lists.HIVE_ITEMS) or cells.has(words, lists.HIVE_KEYS):
        listed = dataclasses.replace(listed, format=lists.HIVE_ITEMS)
        is_map = cells.has(words, lists.HIVE_KEYS)
        return dataclasses.replace(listed, has_weights=_has_weights(words, listed, is_map))
    marks = [mark for mark in _USUAL_SEPARATORS + _OTHER_SEPARATORS if cells.has(words, mark)]
    for joined in (dataclasses.replace(listed, format=mark) for mark in marks):
        if _has_weights(words, joined, False):
            return dataclasses.replace(joined, has_weights=True)
    separator = _separator(words.to_pylist(), marks)
    if is_list:
        separator = separator or next((m for m in marks if m in _USUAL_SEPARATORS + " "), "|")
    return dataclasses.replace(listed, format=separator) if separator else None


def _has_weights(words: pa.Array, column: Column, is_map: bool) -> bool:
    """Returns whether entries like a:3 have weights. They may be times, or ids with a prefix."""
    found = lists.entries(words, column, ())
    if _share(pc.match_substring_regex(found.values, WEIGHTED)) < _NEARLY_ALL:
        return False
    names, weights = lists.split_weights(found, ())
    # A name that has a weight inside it has been split at the wrong mark.
    if _share(pc.match_substring_regex(names.values, r"[:=]\s*[-+.0-9]+(\W|$)")) > 1 - _NEARLY_ALL:
        return False
    if is_map or _share(pc.match_substring_regex(found.values, r"[:=][^:=]*\.[^:=]*$")) > 0:
        return True
    is_padded = _share(pc.match_substring_regex(found.values, r"[:=]0[0-9]+$")) > 0
    are_many = len(pc.unique(names.values)) >= _LEAST_WEIGHTED_NAMES
    return are_many and not is_padded and np.abs(weights).max() <= _GREATEST_WHOLE_WEIGHT


def _is_number_list(words: pa.Array) -> bool:
    """Returns whether cells like 101,117,104 are lists, and not grouped digits."""
    if not cells.has(words, ","):
        return False
    rows = [word.split(",") for word in set(words.to_pylist())]
    if not all(re.fullmatch(r"0|[1-9]\d*", item) for row in rows for item in row):
        return False
    firsts, later = {row[0] for row in rows}, [item for row in rows for item in row[1:]]
    # Two items may be a decimal comma's.
    is_long = max(map(len, rows)) > 2 or {len(item) for item in (*firsts, *later)} == {3}
    is_alike = sum(item in firsts for item in later) * 2 > len(later)
    return is_long and is_alike and len(later) >= _CELLS_TO_TELL_A_LIST


def _separator(words: list[str], marks: Sequence[str]) -> str:
    """Returns the mark that splits cells into values that repeat more than the cells do."""
    distinct = set(words)
    are_unique = len(distinct) * 2 > len(words) > _CELLS_TO_TELL_A_LIST
    varying = []
    for mark in marks:
        counts = [word.count(mark) for word in words]
        items = {item.strip() for word in distinct for item in word.split(mark)}
        if mark in _USUAL_SEPARATORS and len(items) < 0.8 * len(distinct):
            return mark
        # Names such as "United States" are one value. Sentences are many.
        if mark == " " and are_unique and np.mean(counts) >= 3 and "|" not in varying:
            return mark
        if len(set(counts)) >= 3 and np.mean(counts) >= 0.5:
            if len(items) < 0.5 * len(distinct) and len(distinct) > _CELLS_TO_TELL_A_LIST:
                return mark
            if mark in _USUAL_SEPARATORS and are_unique:
                # Its values are too many to repeat in a sample.
                varying.append(mark)
    return varying[0] if varying else ""
