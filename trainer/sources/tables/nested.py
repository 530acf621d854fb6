"""Turns Arrow's many types into the few that cells have: text, numbers, times and lists."""

import uuid
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_TEXTS = (
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
    *(pa.large_string(), pa.string_view(), pa.null()),
)
_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPARK_VECTOR = {"type", "size", "indices", "values"}


def flattened(name: str, column: pa.Array) -> list[tuple[str, pa.Array]]:
    """The named columns that a stored one gives. A struct gives NAME.FIELD for each field."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return flattened(name, column.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType):
        return flattened(name, column.storage)
    if pa.types.is_struct(kind):
        fields = dict(zip((field.name for field in kind), column.flatten(), strict=True))
        if fields.keys() == _SPARK_VECTOR:
            return [(name, _spark_vectors(fields))]
        return [each for key, field in fields.items() for each in flattened(f"{name}.{key}", field)]
    if pa.types.is_map(kind):
        column = column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    if not hasattr(column.type, "value_type"):
        return [(name, _simplest(column))]
    lengths = pc.fill_null(pc.list_value_length(column), 0).to_numpy()
    offsets = pa.array(np.append(0, lengths.cumsum()), pa.int32())
    inner = flattened(name, column.flatten())
    if len(inner) == 2 and (pa.types.is_map(kind) or _is_weighted(*(each for _, each in inner))):
        keys, values = (_as_text(each) for _, each in inner)
        inner = [(name, pc.binary_join_element_wise(keys, values, ":", null_handling="skip"))]
    return [(own, _list_of(offsets, values)) for own, values in inner]


def _is_weighted(keys: pa.Array, weights: pa.Array) -> bool:
    is_key = pa.types.is_string(keys.type) or pa.types.is_integer(keys.type)
    return bool(is_key and pa.types.is_floating(weights.type))


def _list_of(offsets: pa.Array, values: pa.Array) -> pa.Array:
    """A list of lists becomes one list."""
    if pa.types.is_list(values.type):
        return pa.ListArray.from_arrays(values.offsets.take(offsets), values.values)
    return pa.ListArray.from_arrays(offsets, values)


def _as_text(column: pa.Array) -> pa.Array:
    """A float always has its point, which is how a weight is told from a part of a name."""
    if pa.types.is_list(column.type):
        return pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    text = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        return pc.replace_substring_regex(text, "^(-?[0-9]+)$", r"\1.0")
    return text


def _spark_vectors(fields: dict[str, pa.Array]) -> pa.Array:
    """Lists of numbers or, if any is sparse, text as Spark prints them."""
    ((_, values),) = flattened("", fields["values"])
    is_sparse = pc.fill_null(pc.equal(fields["type"], 0), False)
    if not pc.any(is_sparse).as_py():
        return values
    ((_, indices),) = flattened("", fields["indices"])
    size, places, numbers = (_as_text(each) for each in (fields["size"], indices, values))
    sparse = pc.binary_join_element_wise("(", size, ",[", places, "],[", numbers, "])", "")
    return pc.if_else(is_sparse, sparse, numbers)


def _simplest(column: pa.Array) -> pa.Array:
    kind = column.type
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        ticks = column.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
        return pc.divide(ticks.cast(pa.float64(), safe=False), _TICKS_A_SECOND[kind.unit])
    if kind == pa.float16():
        return column.cast(pa.float32())
    if kind == pa.binary(16):
        return _respelled(column, lambda value: str(uuid.UUID(bytes=value)))
    if kind in _TEXTS or pa.types.is_fixed_size_binary(kind):
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:
            return _respelled(column.cast(pa.binary()), _spelled)
    return column


def _respelled(column: pa.Array, spell: Callable[[bytes], str]) -> pa.Array:
    encoded = pc.dictionary_encode(column)
    return pa.array(map(spell, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _spelled(value: bytes) -> str:
    """Binary values need not be text. Stored vocabularies have them in this spelling."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("cp1252", errors="replace")
