"""Writes Python values, from JSON, a record or an array, as the cells of a text table."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

_DEEPEST = 32


def parse(line: str | bytes) -> dict[str, object]:
    """One row of JSON lines. It raises ValueError."""
    try:
        row = json.loads(line.removeprefix("\ufeff") if isinstance(line, str) else line)
    except ValueError:
        row = None
    except RecursionError:
        raise ValueError("it is nested too deeply. Give flat values, or lists of them") from None
    if not isinstance(row, dict):
        raise ValueError('it is not a JSON object. Write each row on one line, like {"age": 39}')
    return row


def paths(row: Mapping[str, object], parent: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The keys that lead to each value of a row, and to each value of an object in it."""
    for key, value in row.items():
        yield (*parent, key)
        if isinstance(value, dict) and len(parent) < _DEEPEST:
            yield from paths(value, (*parent, key))


def at(row: object, path: Sequence[str]) -> object:
    for key in path:
        row = row.get(key) if isinstance(row, dict) else None
    return row


def is_vector(keys: Collection[str]) -> bool:
    """Whether an object with these keys is one of Spark's vectors."""
    return {"type", "values"} <= set(keys) <= {"type", "size", "indices", "values"}


def as_cells(values: Sequence[object]) -> pa.Array:
    try:
        return pa.array(map(_text, values), pa.string())
    except UnicodeEncodeError:
        # JSON can spell half of a character, as when text was cut short.
        return pa.array((_text(v).encode(errors="replace") for v in values), pa.string())


def _text(value: object) -> str:
    match value:
        case None | str():
            return value or ""
        case bytes():
            return value.decode()
        case float() | np.floating() if math.isfinite(value):
            return str(int(value) if value.is_integer() and abs(float(value)) < 2**63 else value)
        case {"type": 0, "size": size, "indices": list(indices), "values": list(numbers)}:
            return f"({size},{indices},{numbers})"
        case {"type": 1, "values": list(numbers)}:
            value = numbers
        case [*items] if any(isinstance(item, bytes | np.generic) for item in items):
            value = list(map(_text, items))
    return json.dumps(value, default=float, ensure_ascii=False)
