"""Raw table values to features, in NumPy for training and in TensorFlow for serving.

The two must agree exactly, and for as long as stored runs exist. Decoding does not use TensorFlow,
because running an op would create devices before the task has configured them.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainer.schema import BUCKET_SUFFIX, LENGTH_SUFFIX, Column, Table

# Trimmed from both ends of a cell.
PADDING = " \t\r\n\0\u00a0\u200b\u3000\ufeff"
# Spreadsheets and data frames respell booleans and whole numbers. These patterns are for RE2.
RESPELLINGS = (
    (r"^(True|TRUE)$", "true"),
    (r"^(False|FALSE)$", "false"),
    (r"^(-?[0-9]+)\.0+$", r"\1"),
)

_PRIME = 2**31 - 1
_WEIGHTS = np.array(
    [[pow(base, i + 1, _PRIME) for i in range(1024)] for base in (742938285, 1343714438)]
)


def fingerprints(data: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Two polynomial hashes, as one 62-bit key, of each string whose bytes are in `data`."""
    ends = np.cumsum(lengths, dtype=np.int64)
    starts = ends - lengths
    places = (np.arange(len(data)) - np.repeat(starts, lengths)) & (_WEIGHTS.shape[1] - 1)
    codes = data.astype(np.int64) + 1
    keys = np.zeros(len(lengths), np.int64)
    sums = np.zeros(len(data) + 1, np.int64)
    for weights in _WEIGHTS:
        np.cumsum(codes * weights.take(places), out=sums[1:])
        keys = keys * _PRIME + (sums[ends] - sums[starts]) % _PRIME
    return keys


class Vocabulary:
    """Maps fingerprints to ids. Searching sorted keys spares an export any table to initialise."""

    def __init__(self, column: Column) -> None:
        known = [b"", *(value.encode() for value in column.vocabulary)]
        keys = fingerprints(np.frombuffer(b"".join(known), np.uint8), np.array([*map(len, known)]))
        self._ids = np.argsort(keys).astype(np.int32)
        self._keys = keys[self._ids]
        self._buckets = column.hash_buckets

    def ids(self, keys: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self._keys, keys, side="right") - 1
        unknown = len(self._keys) + keys % self._buckets if self._buckets else 0
        return np.where(self._keys[places] == keys, self._ids[places], unknown).astype(np.int32)

    def id_tensor(self, keys: Any) -> Any:
        import tensorflow as tf

        known = tf.constant(self._keys)
        places = tf.searchsorted(known, keys, side="right") - 1
        unknown = tf.cast(len(self._keys) + keys % self._buckets, tf.int32) if self._buckets else 0
        found = tf.equal(tf.gather(known, places), keys)
        return tf.where(found, tf.gather(self._ids, places), unknown)


def encode_numbers(column: Column, values: np.ndarray) -> dict[str, np.ndarray]:
    present = np.isfinite(values)
    with np.errstate(over="ignore"):
        scaled = (values - np.float32(column.mean)) * np.float32(1 / column.scale)
    buckets = np.searchsorted(np.array(column.boundaries, np.float32), values, side="right") + 1
    return {
        column.name: np.where(present, scaled, np.float32(0)),
        column.name + BUCKET_SUFFIX: np.where(present, buckets, 0).astype(np.int32),
    }


def encode_ids(column: Column, values: np.ndarray) -> np.ndarray:
    return np.where((values >= 0) & (values < column.limit), values, column.limit).astype(np.int32)


def encode_tensors(table: Table, raw: Mapping[str, Any]) -> dict[str, Any]:
    import tensorflow as tf

    features = {}
    for column in table.inputs:
        name, values = column.name, tf.convert_to_tensor(raw[column.name])
        if column.type in ("number", "date"):
            features.update(_number_tensors(column, values))
        elif column.type == "id":
            known = (values >= 0) & (values < column.limit)
            limit = tf.constant(column.limit, values.dtype)
            features[name] = tf.cast(tf.where(known, values, limit), tf.int32)
        elif column.type == "category":
            keys = _fingerprint_tensor(_clean_tensor(values, table.missing))
            features[name] = Vocabulary(column).id_tensor(keys)
        else:
            values = _clean_tensor(values, table.missing)
            present = tf.not_equal(values, "")
            keys = _fingerprint_tensor(tf.boolean_mask(values, present))
            lengths = tf.reduce_sum(tf.cast(present, tf.int32), axis=1)
            ids = Vocabulary(column).id_tensor(keys)
            features[name] = tf.RaggedTensor.from_row_lengths(ids, lengths).to_tensor()
            features[name + LENGTH_SUFFIX] = lengths
    return features


def _number_tensors(column: Column, values: Any) -> dict[str, Any]:
    import tensorflow as tf

    present = tf.math.is_finite(values)
    scaled = (values - np.float32(column.mean)) * np.float32(1 / column.scale)
    # The leading -inf counts as the one that separates a present value from a missing one.
    boundaries = tf.constant([-np.inf, *column.boundaries], tf.float32)
    buckets = tf.searchsorted(boundaries, values, side="right")
    return {
        column.name: tf.where(present, scaled, 0.0),
        column.name + BUCKET_SUFFIX: tf.where(present, buckets, 0),
    }


def _clean_tensor(values: Any, missing: Sequence[str]) -> Any:
    import tensorflow as tf

    padding = "[" + "".join(f"\\x{{{ord(character):x}}}" for character in PADDING) + "]+"
    values = tf.strings.regex_replace(values, f"^{padding}|{padding}$", "")
    marks = "|".join(re.escape(mark) for mark in missing)
    for pattern, replacement in ((f"^({marks})$", ""), *RESPELLINGS):
        values = tf.strings.regex_replace(values, pattern, replacement)
    return values


def _fingerprint_tensor(values: Any) -> Any:
    import tensorflow as tf

    lengths = tf.strings.length(values)
    data = tf.io.decode_raw(tf.strings.reduce_join(values), tf.uint8)
    rows = tf.repeat(tf.range(tf.size(values)), lengths)
    places = tf.range(tf.size(data)) - tf.gather(tf.cumsum(lengths, exclusive=True), rows)
    weights = tf.gather(_WEIGHTS.T, places % _WEIGHTS.shape[1])
    terms = (tf.cast(data, tf.int64) + 1)[:, None] * weights
    hashes = tf.math.unsorted_segment_sum(terms, rows, tf.size(values)) % _PRIME
    return hashes[:, 0] * _PRIME + hashes[:, 1]
