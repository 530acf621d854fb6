"""Reads JSON objects, one a line, as an export's inputs."""

import codecs
import logging
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np

from trainer.errors import DataError, suggestion
from trainer.schema import LENGTH_SUFFIX, Feature, Schema, without_lengths
from trainer.serving.predict import objects
from trainer.serving.predict.signature import Request
from trainer.sources.bound import pad
from trainer.sources.chunks import Ragged
from trainer.sources.files import WHOLE
from trainer.sources.findings import ANSWERED, Findings
from trainer.sources.records import examples
from trainer.sources.tables.json_lines import JsonTable, at, parse

_log = logging.getLogger(__name__)
SUFFIXES = (".jsonl", ".ndjson", ".json")
_READ_BYTES = 1 << 20
_MAX_LINE_BYTES = 64 << 20
_BAD_VALUES = (ValueError, TypeError, OverflowError, RecursionError)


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


def request(lines: Sequence[tuple[int, bytes]], schema: Schema, keys: Sequence[str]) -> Request:
    """A bad line raises an error that names it."""
    try:
        return request_of([parse(line) for _, line in lines], schema, keys)
    except _BAD_VALUES as error:
        for line in lines if len(lines) > 1 else ():
            request([line], schema, keys)
        raise DataError(f"Line {lines[0][0]:,} cannot be used: {error}.") from None


def file_requests(opened: JsonTable, schema: Schema, keys: Sequence[str]) -> Iterator[Request]:
    """In a file, a row may leave out a key that other rows have, as Spark does for a null."""
    findings, folders = Findings(), opened.folders()
    for _, progress, rows in opened.objects(WHOLE, findings):
        findings.count(ANSWERED, len(rows))
        try:
            found = request_of([{**folders, **row} for row in rows], schema, keys, opened.names)
        except _BAD_VALUES as error:
            raise DataError(f"{opened.path} cannot be used: {error}.") from None
        yield found._replace(progress=progress)
    if findings.outcomes.keys() - {ANSWERED}:
        _log.warning("%s", findings.summary([opened.source]))


def request_of(
    rows: Sequence[dict[str, object]],
    schema: Schema,
    keys: Sequence[str],
    optional: Container[str] = (),
) -> Request:
    def column(name: str, is_optional: bool = False) -> list[object]:
        return [_value(row, name, is_optional or name in optional) for row in rows]

    inputs: dict[str, np.ndarray | Ragged] = {}
    if table := schema.table:
        for each in table.inputs:
            inputs[each.name] = objects.raw(column(each.name, each.is_optional), each, table)
    else:
        for name, feature in without_lengths(schema.features).items():
            inputs.update(_feature_values(rows, name, feature))
    return Request(inputs, {key: column(key) for key in keys})


def _value(row: dict[str, object], name: str, is_optional: bool = False) -> object:
    """A name like a.b may also be the field b of an object."""
    if name in row:
        return row[name]
    *parents, last = name.split(".")
    holder = at(row, parents)
    is_null = bool(parents) and parents[0] in row and holder is None
    if isinstance(holder, dict) and last in holder:
        return holder[last]
    if is_optional or is_null:
        return None
    hint = suggestion(name, row).rstrip("?")
    raise ValueError(
        f"it has no {name!r}. Give every feature, with null for a missing cell.{hint}".rstrip(".")
    )


def _feature_values(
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
