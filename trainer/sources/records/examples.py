"""How features are stored in Example and SequenceExample records, for training and for serving.

Floats are a float_list, integers an int64_list and strings a bytes_list, except that an array of
uint8 is one bytes value. A sequence is a feature list, or a plain list when its steps are scalars.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.schema import LENGTH_SUFFIX, Feature, Schema, without_lengths

_MISSING_CELL = {"float32": math.nan, "string": "", "int64": -1}


def is_packed(feature: Feature) -> bool:
    """Returns whether a feature is an array of uint8, which is stored as one bytes value."""
    return feature.dtype == "uint8" and bool(feature.step_shape)


def stored_type(feature: Feature) -> tf.DType:
    if feature.dtype == "string" or is_packed(feature):
        return tf.string
    return tf.float32 if tf.as_dtype(feature.dtype).is_floating else tf.int64


def absent(feature: Feature) -> np.ndarray:
    """Returns what the model gets from a record that lacks a feature."""
    is_text = feature.dtype == "string"
    return np.full(feature.step_shape, b"" if is_text else 0, object if is_text else feature.dtype)


def parse(
    serialized: tf.Tensor, features: Mapping[str, Feature], *, fill_missing: bool = False
) -> dict[str, tf.Tensor | tf.RaggedTensor]:
    """Returns each feature in its stored type, and ragged if it is a sequence."""
    plain, listed = {}, {}
    for name, feature in features.items():
        shape, dtype = () if is_packed(feature) else feature.step_shape, stored_type(feature)
        if not feature.is_sequence:
            default = _default(feature, fill_missing)
            plain[name] = tf.io.FixedLenFeature(shape, dtype, default)
            continue
        listed[name] = tf.io.FixedLenSequenceFeature(shape, dtype, allow_missing=True)
        if not feature.step_shape:
            plain[name] = tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    if listed:
        # On the wire an Example is a SequenceExample with no feature lists, so this reads both.
        parsed, padded, lengths = tf.io.parse_sequence_example(serialized, plain, listed)
    else:
        parsed = tf.io.parse_example(serialized, plain)
    for name in listed:
        steps = tf.RaggedTensor.from_tensor(padded[name], lengths[name])
        parsed[name] = tf.concat([parsed[name], steps], 1) if name in plain else steps
    for name, feature in features.items():
        if is_packed(feature):
            parsed[name] = tf.ragged.map_flat_values(_unpack, parsed[name], feature.step_shape)
    return parsed


def _default(feature: Feature, is_cell: bool) -> tf.Tensor | None:
    if not (is_cell or feature.is_optional):
        return None
    filler = _MISSING_CELL[feature.dtype] if is_cell else absent(feature).item(0)
    return tf.fill(feature.step_shape, tf.convert_to_tensor(filler, stored_type(feature)))


def parse_padded(serialized: tf.Tensor, schema: Schema) -> dict[str, tf.Tensor]:
    """Returns the schema's raw features. A table's cells and optional features may be absent."""
    raw = schema.raw_features()
    stored = raw if schema.table else without_lengths(raw)
    features = {}
    for name, value in parse(serialized, stored, fill_missing=bool(schema.table)).items():
        if raw[name].is_sequence:
            if not schema.table:
                features[name + LENGTH_SUFFIX] = tf.cast(value.row_lengths(), tf.int32)
            value = value.to_tensor()
        features[name] = tf.ensure_shape(
            _narrowed(name, value, tf.as_dtype(raw[name].dtype)), (None, *raw[name].shape)
        )
    return {name: features[name] for name in raw}


def _narrowed(name: str, values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Casts stored values to a feature's type, asserting that each integer fits."""
    if values.dtype != tf.int64 or dtype == tf.int64:
        return tf.cast(values, dtype)
    narrow = tf.cast(values, dtype)
    fits = tf.reduce_all(tf.equal(tf.cast(narrow, tf.int64), values))
    check = tf.raw_ops.Assert(condition=fits, data=[f"A value of {name!r} is no {dtype.name}."])
    with tf.control_dependencies([check]):
        return tf.identity(narrow)


def _unpack(values: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tf.reshape(tf.io.decode_raw(values, tf.uint8), [tf.size(values), *shape])
