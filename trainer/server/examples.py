"""Makes the serialized Examples of a `classify` or `regress` request."""

import binascii
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import tensorflow as tf

from trainer.errors import DataError
from trainer.schema import Feature
from trainer.server import limits
from trainer.server.endpoint import Endpoint
from trainer.server.inputs import Input, as_bytes
from trainer.sources.records.examples import stored_type

T = TypeVar("T")


def from_json(body: Mapping[str, object], raw: Endpoint) -> list[bytes]:
    """Reads each value as the `raw` signature would. Any `context` is in every Example."""
    rows, context = body.get("examples"), body.get("context", {})
    if not (isinstance(rows, list) and isinstance(context, dict)) or any(
        not isinstance(row, dict) for row in rows
    ):
        raise DataError('Give "examples", a list with an object of features for each row.')
    schema = raw.model.schema
    features, cells = schema.raw_features(), {i.feature: i for i in raw.inputs if schema.table}
    if any(row and features.keys().isdisjoint([*row, *context]) for row in checked(rows)):
        raise DataError(f"An example has none of the model's features, {[*features][:50]}.")
    shared, *own = (_serialized(row, features, cells) for row in (context, *rows))
    return with_context(own, shared)


def checked(rows: list[T]) -> list[T]:
    if not rows:
        raise DataError("The request has no examples. Give at least one.")
    limits.check_count("rows", len(rows), limits.MOST_ROWS)
    return rows


def with_context(examples: list[bytes], context: bytes) -> list[bytes]:
    """Two serialized messages end to end are their merger."""
    size = len(context) * len(examples)
    limits.check_count("bytes once each example has the context", size, limits.MOST_BYTES)
    return [context + example for example in examples]


def _serialized(
    row: Mapping[str, object], features: Mapping[str, Feature], cells: Mapping[str, Input]
) -> bytes:
    example = tf.train.Example()
    for name in (name for name in features if row.get(name) is not None):
        stored, dtype, value = (
            example.features.feature[name],
            stored_type(features[name]),
            row[name],
        )
        if name in cells:
            # In an Example, a single value is a list of one.
            is_wrapped = isinstance(value, list) and len(value) == 1 and not features[name].shape
            value = cells[name].from_json(
                value if is_wrapped and isinstance(value, list) else [value]
            )
        try:
            values = np.array(value, object).ravel().tolist()
            if dtype == tf.string:
                stored.bytes_list.value.extend(map(as_bytes, values))
            else:
                (stored.float_list if dtype.is_floating else stored.int64_list).value.extend(values)
        except (TypeError, ValueError, OverflowError, binascii.Error):
            raise DataError(f"The feature {name!r} takes only values of {dtype.name}.") from None
    return bytes(example.SerializeToString())
