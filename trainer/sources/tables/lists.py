"""Reads cells that hold several values, however they are joined or wrapped: lists and vectors."""

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.features.encoding import WEIGHTED, printed_list
from trainer.schema import Column
from trainer.sources.tables import cells

# Hive joins a list's values by the first, and a map's keys to their values by the second.
HIVE_ITEMS, HIVE_KEYS = "\x02", "\x03"
SPARK_VECTOR_FIELDS = {"type", "size", "indices", "values"}
# A sparse vector as Spark prints it: (size,[indices],[values]).
SPARSE = r"^\(\s*([0-9]+)\s*,\s*\[([0-9,\s]*)\]\s*,\s*\[([^\]]*)\]\s*\)$"

_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_QUOTED = r"""[ub]?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?![^\s,:\])}])"""
_BARE = r"[^\s,\[\]{}][^,\[\]{}]*"
_ITEM = re.compile(rf"({_QUOTED})(?:\s*:\s*({_QUOTED}|{_BARE}))?|({_BARE})", re.DOTALL)
_PAIR = re.compile(rf"(?:\(({_QUOTED}|[^(),]+)|\[({_QUOTED})),\s*({_NUMBER})[)\]]")
_ARROW = re.compile(rf"\s*(?:=|->)\s*(?={_NUMBER}\s*(?:,|$))")
_NUMBERS = re.compile(r"(?:[-+.,;\s0-9eE\[\]]|nan|inf)*")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_WRAPPED = re.compile(r"^\w+\(([\[{].*[\]}])(?:,\s*dtype=.*)?\)$", re.DOTALL)
# A struct of a value and its weight.
_RECORD = re.compile(rf"\{{{_QUOTED}:\s*({_QUOTED}|[0-9]+),\s*{_QUOTED}:\s*({_NUMBER})\}}")


class Entries(NamedTuple):
    """The entries of some cells, end to end, and the row that each is in."""

    values: pa.Array
    rows: np.ndarray

    def lengths(self, count: int) -> np.ndarray:
        return np.bincount(self.rows, minlength=count).astype(np.int32)


class Vectors(NamedTuple):
    """The vectors of some cells: each row's size, or 0, and each entry's row, place and value."""

    sizes: np.ndarray
    rows: np.ndarray
    places: np.ndarray
    values: pa.Array


def entries(written: pa.Array, column: Column, missing: Sequence[str]) -> Entries:
    """Returns the `cells.text` of each entry that is present. One with a weight is like "a:0.3"."""
    if column.is_sparse:
        found = vectors(written, missing)
        numbers, _ = cells.numbers(found.values, ".", missing)
        pairs = (pa.array(each).cast(pa.string()) for each in (found.places, numbers))
        kept = np.nan_to_num(numbers) != 0
        return Entries(pc.binary_join_element_wise(*pairs, ":").filter(kept), found.rows[kept])
    is_list = pa.types.is_list(written.type)
    values, rows = _flattened(written) if is_list else (written, np.arange(len(written)))
    values = cells.text(values, missing)
    if column.revision > 1 and not is_list:
        values = _unwrapped_cells(values, column)
    if column.revision > 1 or not is_list:
        split = _flattened(pc.split_pattern(values, column.format))
        values, rows = cells.text(split.values, missing), rows[split.rows]
    present = np.asarray(pc.not_equal(values, ""))
    return Entries(values.filter(present), rows[present])


def split_weights(found: Entries, missing: Sequence[str]) -> tuple[Entries, np.ndarray]:
    """Returns entries without their weights, and those weights. One that has none weighs 1."""
    has_weight = pc.match_substring_regex(found.values, WEIGHTED)
    written = pc.if_else(has_weight, pc.replace_substring_regex(found.values, WEIGHTED, r"\2"), "1")
    words = cells.text(pc.replace_substring_regex(found.values, WEIGHTED, r"\1"), missing)
    present = np.asarray(pc.not_equal(words, ""))
    weights, _ = cells.numbers(written, ".", ())
    return Entries(words.filter(present), found.rows[present]), weights[present]


def vectors(written: pa.Array, missing: Sequence[str]) -> Vectors:
    """Reads lists, or text like "[1, 2]", "1 2", or "(8,[1],[0.5])" for a sparse vector."""
    if pa.types.is_list(written.type):
        return _dense(written)
    text = cells.text(written, missing)
    is_sparse = pc.match_substring_regex(text, SPARSE)
    dense = _dense(_split_numbers(pc.if_else(is_sparse, "", text)))
    if not pc.any(is_sparse).as_py():
        return dense
    sparse = pc.if_else(is_sparse, text, "(0,[],[])")
    sizes, indices, values = (
        pc.replace_substring_regex(sparse, SPARSE, rf"\{n}") for n in (1, 2, 3)
    )
    places, found = _flattened(_split_numbers(indices)), _flattened(_split_numbers(values))
    if not np.array_equal(places.rows, found.rows):
        raise pa.ArrowInvalid("a sparse vector has not one value for each index")
    order = np.argsort(np.append(dense.rows, found.rows), kind="stable")
    return Vectors(
        dense.sizes + sizes.cast(pa.int64()).to_numpy(),
        np.append(dense.rows, found.rows)[order],
        np.append(dense.places, places.values.cast(pa.int64()).to_numpy())[order],
        pa.concat_arrays([dense.values, found.values]).take(order),
    )


def as_matrix(
    written: pa.Array, size: int, missing: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns vectors, with NaN for a missing one; the rows that are not numbers; and misfits."""
    found = vectors(written, missing)
    numbers, others = cells.numbers(found.values, ".", missing)
    matrix = np.repeat(np.where(found.sizes > 0, 0.0, np.nan)[:, None], size, 1)
    strays, misfits = np.zeros(len(written), bool), (found.sizes != size) & (found.sizes > 0)
    strays[found.rows[others]] = True
    misfits[found.rows[found.places >= size]] = True
    if not misfits.any():
        matrix[found.rows, found.places] = numbers
    return matrix, strays, misfits


def _printed_entries(cell: str) -> list[str]:
    """Returns the entries of a list, a set or a dict, as a program printed it."""
    cell = _NUMPY_SCALAR.sub(r"\1", _WRAPPED.sub(r"\1", cell))
    body = cell.lstrip("ABLMSVWacdefilopqrstuy")[1:-1]
    if _NUMBERS.fullmatch(body):
        return re.findall(r"[^\s,;\[\]]+", body)
    body = _ARROW.sub(":", _PAIR.sub(r"\1\2:\3", _RECORD.sub(r"\1:\2", body)))
    return [
        bare or ":".join(_unquoted(part) for part in (key, value) if part)
        for key, value, bare in _ITEM.findall(body)
    ]


def _unquoted(item: str) -> str:
    quoted = item[1:] if item[:2] in ("u'", 'u"', "b'", 'b"') else item
    if quoted[0] not in "'\"":
        return item.strip()
    if "\\" in quoted:
        for read in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                return str(read(quoted)).encode(errors="replace").decode()
    return quoted[1:-1]


def _unwrapped_cells(text: pa.Array, column: Column) -> pa.Array:
    """Returns each cell with its entries joined by the column's separator."""
    for mark, replacement in ((HIVE_KEYS, ":"), (HIVE_ITEMS, column.format)):
        text = pc.replace_substring(text, mark, replacement) if cells.has(text, mark) else text
    is_printed = pc.match_substring_regex(text, printed_list(is_bracketed=column.is_bracketed))
    if not pc.any(is_printed).as_py():
        return text
    printed = pc.dictionary_encode(text.filter(is_printed))
    joined = [column.format.join(_printed_entries(cell)) for cell in printed.dictionary.to_pylist()]
    return pc.replace_with_mask(
        text, is_printed, pa.array(joined, pa.string()).take(printed.indices)
    )


def _split_numbers(text: pa.Array) -> pa.Array:
    bare = pc.replace_substring_regex(text, r",\s*dtype=[^)]*|[A-Za-z_][\w.]*\(|[\[\](){}\"']", " ")
    inner = pc.utf8_trim(bare, " ,\r\n")
    return pc.split_pattern_regex(pc.if_else(pc.equal(inner, ""), None, inner), r"[\s,;|\x02]+")


def _flattened(listed: pa.Array) -> Entries:
    lengths = pc.fill_null(pc.list_value_length(listed), 0).to_numpy()
    return Entries(pc.list_flatten(listed), np.repeat(np.arange(len(listed)), lengths))


def _dense(listed: pa.Array) -> Vectors:
    found = _flattened(listed)
    sizes = found.lengths(len(listed)).astype(np.int64)
    places = np.arange(len(found.rows)) - (np.cumsum(sizes) - sizes)[found.rows]
    return Vectors(sizes, found.rows, places, found.values)
