"""Raw table values to features, in stateless TensorFlow ops, for serving. See encoding.py."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.features.columns import BUCKET_SUFFIX, LENGTH_SUFFIX, Column, Table
from trainer.features.encoding import PADDING, POWERS, PRIME, RESPELLINGS, Vocabulary


def encode_tensors(table: Table, raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    features = {}
    for column in table.inputs:
        name, values = column.name, tf.convert_to_tensor(raw[column.name])
        if column.type in ("number", "date"):
            features.update(_number_tensors(column, values))
        elif column.type == "raw":
            features[name] = tf.where(tf.math.is_finite(values), values, 0.0)
        elif column.type == "id":
            known = (values >= 0) & (values < column.limit)
            limit = tf.constant(column.limit, values.dtype)
            features[name] = tf.cast(tf.where(known, values, limit), tf.int32)
        elif column.type == "category":
            keys = _fingerprint_tensor(_clean_tensor(values, table.missing))
            features[name] = _ids(Vocabulary(column), keys)
        else:
            values = _clean_tensor(values, table.missing)
            present = tf.not_equal(values, "")
            keys = _fingerprint_tensor(tf.boolean_mask(values, present))
            lengths = tf.reduce_sum(tf.cast(present, tf.int32), axis=1)
            ids = _ids(Vocabulary(column), keys)
            features[name] = tf.RaggedTensor.from_row_lengths(ids, lengths).to_tensor()
            features[name + LENGTH_SUFFIX] = lengths
    return features


def _number_tensors(column: Column, values: tf.Tensor) -> dict[str, tf.Tensor]:
    present = tf.math.is_finite(values)
    scaled = (values - np.float32(column.mean)) * np.float32(1 / column.scale)
    # The leading -inf counts as the one that separates a present value from a missing one.
    boundaries = tf.constant([-np.inf, *column.boundaries], tf.float32)
    buckets = tf.searchsorted(boundaries, values, side="right")
    return {
        column.name: tf.where(present, scaled, 0.0),
        column.name + BUCKET_SUFFIX: tf.where(present, buckets, 0),
    }


def _clean_tensor(values: tf.Tensor, missing: Sequence[str]) -> tf.Tensor:
    padding = "[" + "".join(f"\\x{{{ord(character):x}}}" for character in PADDING) + "]+"
    values = tf.strings.regex_replace(values, f"^{padding}|{padding}$", "")
    marks = "|".join(re.escape(mark) for mark in missing)
    for pattern, replacement in ((f"^({marks})$", ""), *RESPELLINGS):
        values = tf.strings.regex_replace(values, pattern, replacement)
    return values


def _fingerprint_tensor(values: tf.Tensor) -> tf.Tensor:
    lengths = tf.strings.length(values)
    data = tf.io.decode_raw(tf.strings.reduce_join(values), tf.uint8)
    rows = tf.repeat(tf.range(tf.size(values)), lengths)
    places = tf.range(tf.size(data)) - tf.gather(tf.cumsum(lengths, exclusive=True), rows)
    weights = tf.gather(POWERS.T, places % POWERS.shape[1])
    terms = (tf.cast(data, tf.int64) + 1)[:, None] * weights
    hashes = tf.math.unsorted_segment_sum(terms, rows, tf.size(values)) % PRIME
    return hashes[:, 0] * PRIME + hashes[:, 1]


def _ids(vocabulary: Vocabulary, keys: tf.Tensor) -> tf.Tensor:
    known, buckets = tf.constant(vocabulary.keys), vocabulary.buckets
    places = tf.searchsorted(known, keys, side="right") - 1
    unknown = tf.cast(len(vocabulary.keys) + keys % buckets, tf.int32) if buckets else 0
    found = tf.equal(tf.gather(known, places), keys)
    return tf.where(found, tf.gather(vocabulary.key_ids, places), unknown)
