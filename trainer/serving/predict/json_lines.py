"""Reads JSON objects, one a line, as an export's inputs."""

import codecs
import json
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from trainer.errors import DataError, suggestion
from trainer.schema import LENGTH_SUFFIX, Column, Feature, Schema, Table
from trainer.serving.predict.inputs import Request
from trainer.sources.bound import pad
from trainer.sources.cache.rows import Ragged
from trainer.sources.records import examples
from trainer.sources.tables import cells

SUFFIXES = (".jsonl", ".ndjson", ".json")
_READ_BYTES = 1 << 20
_MAX_LINE_BYTES = 64 << 20


def line_groups(read: Callable[[int], bytes]) -> Iterator[list[tuple[int, bytes]]]:
    """The numbered lines that each `read` completes, so that none waits for a later one."""
    rest, count = b"", 0
    while True:
        data = read(_READ_BYTES)
        *lines, rest = (rest + (data or b"\n")).split(b"\n")
        if len(rest) > _MAX_LINE_BYTES:
            raise DataError(f"A line is over {_MAX_LINE_BYTES >> 20} MiB. Give one object a line.")
        numbered = enumerate((line.removeprefix(codecs.BOM_UTF8) for line in lines), count + 1)
        if group := [(number, line) for number, line in numbered if line.strip()]:
            yield group
        count += len(lines)
        if not data:
            return


def read_standard_input(size: int) -> bytes:
    return os.read(0, size)


def request(lines: Sequence[tuple[int, bytes]], schema: Schema, key: str | None) -> Request:
    """A bad line raises an error that names it."""
    try:
        rows = [_row(line) for _, line in lines]
        inputs: dict[str, np.ndarray] = {}
        if schema.table:
            for column in schema.table.inputs:
                inputs[column.name] = _column(rows, column, schema.table)
        else:
            for name, feature in examples.without_lengths(schema.features).items():
                inputs.update(_feature(rows, name, feature))
        return Request(inputs, None if key is None else [_value(row, key) for row in rows])
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        for line in lines if len(lines) > 1 else ():
            request([line], schema, key)
        raise DataError(f"Line {lines[0][0]:,} cannot be used: {error}.") from None


def _row(line: bytes) -> dict[str, object]:
    try:
        row = json.loads(line)
    except ValueError:
        row = None
    except RecursionError:
        raise ValueError("it is nested too deeply. Give flat values, or lists of them") from None
    if not isinstance(row, dict):
        raise ValueError('it is not a JSON object. Write each row on one line, like {"age": 39}')
    return row


def _value(row: dict[str, object], name: str) -> object:
    if name not in row:
        hint = suggestion(name, row).rstrip("?")
        raise ValueError(
            f"it has no {name!r}. Give every feature, with null for a missing cell.{hint}".rstrip(
                "."
            )
        )
    return row[name]


def _text(value: object) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"{value!r} is not a single value. Give text, a number or null")
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _column(rows: Sequence[dict[str, object]], column: Column, table: Table) -> np.ndarray:
    found = [_value(row, column.name) for row in rows]
    if column.type == "list":
        split = [v if isinstance(v, list) else _text(v).split(column.format) for v in found]
        flat = np.array([_text(item) for items in split for item in items], object)
        return Ragged(flat, np.array([len(items) for items in split])).padded("")
    written = pa.array(map(_text, found), pa.string())
    if column.type == "category":
        return np.array(written)
    numbers, strays = cells.numbers(written, ".", table.missing)
    for pattern in (column.format, cells.DATE_FORMATS[0]) if column.type == "date" else ():
        days, undated = cells.dates(written, pattern, table.missing)
        numbers, strays = np.where(strays, days, numbers), strays & undated
    if strays.any():
        raise ValueError(
            f"{column.name!r} is {found[strays.argmax()]!r}. Give a {column.type} or null"
        )
    return np.nan_to_num(numbers, nan=-1).astype(np.int64) if column.type == "id" else numbers


def _feature(
    rows: Sequence[dict[str, object]], name: str, feature: Feature
) -> dict[str, np.ndarray]:
    dtype = object if feature.dtype == "string" else feature.dtype
    shape = [-1 if size is None else size for size in feature.shape]
    arrays = []
    for value in (_value(row, name) for row in rows):
        try:
            if value is None:
                raise ValueError
            arrays.append(np.array(value, dtype).reshape(shape))
            if arrays[-1].dtype.kind in "iub" and (np.array(value, float) % 1).any():
                raise ValueError
        except (ValueError, TypeError, OverflowError):
            raise ValueError(
                f"{name!r} must be {feature.dtype} of shape {list(feature.shape)}"
            ) from None
    if feature.is_sequence:
        return dict(zip((name, name + LENGTH_SUFFIX), pad(arrays), strict=True))
    return {name: np.stack(arrays)}
