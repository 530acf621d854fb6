"""Reads JSON objects, one a line, as an export's inputs."""

import codecs
import json
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from trainer.errors import DataError, suggestion
from trainer.schema import LENGTH_SUFFIX, Feature, Schema
from trainer.serving.predict import objects
from trainer.serving.predict.inputs import Request
from trainer.sources.bound import pad
from trainer.sources.cache.rows import Ragged
from trainer.sources.records import examples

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
        inputs: dict[str, np.ndarray | Ragged] = {}
        if schema.table:
            for column in schema.table.inputs:
                found = [_value(row, column.name) for row in rows]
                inputs[column.name] = objects.raw(found, column, schema.table)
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


def _feature(
    rows: Sequence[dict[str, object]], name: str, feature: Feature
) -> dict[str, np.ndarray]:
    dtype = object if feature.dtype == "string" else feature.dtype
    shape = [-1 if size is None else size for size in feature.shape]
    arrays = []
    for row in rows:
        if feature.is_optional and row.get(name) is None:
            arrays.append(examples.absent(feature))
            continue
        value = _value(row, name)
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
