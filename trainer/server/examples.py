"""Makes the serialized Examples of a `classify` or `regress` request that came as JSON."""

import binascii
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import tensorflow as tf

from trainer.errors import DataError
from trainer.schema import Feature, Schema
from trainer.server import limits
from trainer.server.inputs import as_bytes
from trainer.sources.records.examples import stored_type

T = TypeVar("T")


def from_json(body: Mapping[str, object], schema: Schema) -> list[bytes]:
    """Each value gets its feature's type. The features of any `context` are in every Example."""
    rows, context = body.get("examples"), body.get("context", {})
    is_sound = isinstance(rows, list) and all(isinstance(row, dict) for row in (*rows, context))
    if not (is_sound and isinstance(rows, list) and isinstance(context, dict)):
        raise DataError('Give "examples", a list with an object of features for each row.')
    features = schema.raw_features()
    return with_context(
        [_serialized(row, features) for row in checked(rows)], _serialized(context, features)
    )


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


def _serialized(row: Mapping[str, object], features: Mapping[str, Feature]) -> bytes:
    example = tf.train.Example()
    for name in (name for name in features if row.get(name) is not None):
        stored, dtype = example.features.feature[name], stored_type(features[name])
        try:
            values = np.array(row[name], object).ravel().tolist()
            if dtype == tf.string:
                stored.bytes_list.value.extend(map(as_bytes, values))
            else:
                (stored.float_list if dtype.is_floating else stored.int64_list).value.extend(values)
        except (TypeError, ValueError, OverflowError, binascii.Error):
            raise DataError(f"The feature {name!r} takes only values of {dtype.name}.") from None
    return bytes(example.SerializeToString())
