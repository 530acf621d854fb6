"""Raw table values to features, in stateless TensorFlow ops, for serving. See encoding.py."""

import collections
import re
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.features.columns import (
    BUCKET_SUFFIX,
    LENGTH_SUFFIX,
    VALUE_SUFFIX,
    Column,
    Table,
    ids_name,
)
from trainer.features.encoding import (
    MISSING_KEY,
    NUMBER_KEY_OFFSET,
    PADDING,
    POWERS,
    PRIME,
    PRINTED_FLOAT,
    RESPELLINGS,
    Vocabulary,
    missing_numbers,
)


def encode_tensors(table: Table, raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Columns that are alike share their ops, so that thousands of them are quick to build."""
    alike = collections.defaultdict(list)
    for column in table.inputs:
        own = column.name if column.type in ("list", "vector") else None
        alike[column.type, column.is_text, column.is_key, bool(ids_name(column)), own].append(
            column
        )
    features: dict[str, tf.Tensor] = {}
    for columns in alike.values():
        values = tf.stack([raw[column.name] for column in columns])
        if values.dtype == tf.string:
            values = _clean_tensor(values, table.missing)
        for suffix, stacked in _encoded(columns, values, table.missing).items():
            names = (column.name + suffix for column in columns)
            features.update(zip(names, tf.unstack(stacked, len(columns)), strict=True))
    return features


def text_keys(words: tf.Tensor) -> tf.Tensor:
    return _fingerprint_tensor(words) + MISSING_KEY


def _encoded(
    columns: Sequence[Column], values: tf.Tensor, missing: Sequence[str]
) -> dict[str, tf.Tensor]:
    """By their names' suffix. Here and below, a tensor's first axis is the columns."""
    kind = columns[0].type
    if kind == "id":
        limits = np.array([[column.limit] for column in columns])
        known = (values >= 0) & (values < limits) & ~_is_marked(values, missing)
        return {"": tf.cast(tf.where(known, values, tf.cast(limits, values.dtype)), tf.int32)}
    if kind == "category":
        return {"": _word_ids(columns, values)}
    if kind == "list":
        present = tf.not_equal(values[0], "")
        ids = _word_ids(columns, tf.boolean_mask(values[0], present)[None])
        lengths = tf.reduce_sum(tf.cast(present, tf.int32), axis=1)
        filler = tf.constant(MISSING_KEY * columns[0].is_key, ids.dtype)
        padded = tf.RaggedTensor.from_row_lengths(ids[0], lengths).to_tensor(filler)
        return {"": padded[None], LENGTH_SUFFIX: lengths[None]}
    return _number_tensors(columns, values, missing)


def _word_ids(columns: Sequence[Column], words: tf.Tensor) -> tf.Tensor:
    return text_keys(words) if columns[0].is_key else _ids(columns, _fingerprint_tensor(words))


def _number_tensors(
    columns: Sequence[Column], given: tf.Tensor, missing: Sequence[str]
) -> dict[str, tf.Tensor]:
    values, first = given, columns[0]
    if first.is_text:
        given = tf.strings.regex_replace(given, r"^\+", "")
        values = tf.strings.to_number(tf.where(tf.equal(given, ""), "nan", given), tf.float64)
    is_marked = _is_marked(values, () if first.type == "date" else missing)
    values = tf.cast(values, tf.float32)
    present = tf.math.is_finite(values) & ~is_marked
    if first.type == "raw":
        return {"": tf.where(present, values, 0.0)}
    means, factors = np.array([[[c.mean], [1 / c.scale]] for c in columns], "f").swapaxes(0, 1)
    features = {"": tf.where(present, (values - means) * factors, 0.0)}
    if first.type != "vector":
        # The leading -inf counts as the one that separates a present value from a missing one.
        boundaries = np.full((len(columns), 1 + max(len(c.boundaries) for c in columns)), np.inf)
        for row, column in zip(boundaries, columns, strict=True):
            row[: 1 + len(column.boundaries)] = (-np.inf, *column.boundaries)
        buckets = tf.searchsorted(boundaries.astype(np.float32), values, side="right")
        features[BUCKET_SUFFIX] = tf.where(present, buckets, 0)
    if ids_name(first):
        keys = _fingerprint_tensor(given) if first.is_text else _number_keys(values)
        features[VALUE_SUFFIX] = tf.where(present, _ids(columns, keys), 0)
    return features


def _is_marked(values: tf.Tensor, missing: Sequence[str]) -> tf.Tensor:
    marks = tf.cast(np.array(missing_numbers(missing)), values.dtype)
    return tf.reduce_any(tf.equal(values[..., None], marks), -1)


def _number_keys(values: tf.Tensor) -> tf.Tensor:
    bits = tf.bitcast(tf.where(tf.equal(values, 0), 0.0, values), tf.int32)
    return tf.cast(bits, tf.int64) + NUMBER_KEY_OFFSET


def _clean_tensor(values: tf.Tensor, missing: Sequence[str]) -> tf.Tensor:
    padding = "[" + "".join(f"\\x{{{ord(character):x}}}" for character in PADDING) + "]+"
    values = tf.strings.regex_replace(values, f"^{padding}|{padding}$", "")
    marks = "|".join(re.escape(mark) for mark in missing)
    for pattern, replacement in ((f"^({marks})$", ""), *RESPELLINGS):
        values = tf.strings.regex_replace(values, pattern, replacement)
    is_float = tf.strings.regex_full_match(values, PRINTED_FLOAT)
    numbers = tf.strings.to_number(tf.where(is_float, values, "0.5"), tf.float64)
    is_whole = tf.equal(tf.floor(numbers), numbers)
    return tf.where(is_whole, tf.strings.as_string(tf.cast(numbers, tf.int64)), values)


def _fingerprint_tensor(words: tf.Tensor) -> tf.Tensor:
    values = tf.reshape(words, [-1])
    lengths = tf.strings.length(values)
    data = tf.io.decode_raw(tf.strings.reduce_join(values), tf.uint8)
    rows = tf.repeat(tf.range(tf.size(values)), lengths)
    places = tf.range(tf.size(data)) - tf.gather(tf.cumsum(lengths, exclusive=True), rows)
    weights = tf.gather(POWERS.T, places % POWERS.shape[1])
    terms = (tf.cast(data, tf.int64) + 1)[:, None] * weights
    hashes = tf.math.unsorted_segment_sum(terms, rows, tf.size(values)) % PRIME
    keys = tf.reshape(hashes[:, 0] * PRIME + hashes[:, 1], tf.shape(words))
    return tf.ensure_shape(keys, words.shape)


def _ids(columns: Sequence[Column], keys: tf.Tensor) -> tf.Tensor:
    """Finds a key among those of all the columns, and then that place among its own column's."""
    vocabularies = [Vocabulary(column) for column in columns]
    known = np.unique(np.concatenate([each.keys for each in vocabularies]))
    offsets = np.arange(len(columns))[:, None] * len(known)
    own = [np.searchsorted(known, v.keys) + o for v, o in zip(vocabularies, offsets, strict=True)]
    places, is_known = _search(known, keys)
    places, is_own = _search(np.concatenate(own), places + offsets)
    sizes, buckets = np.array([[[v.size], [v.buckets]] for v in vocabularies]).swapaxes(0, 1)
    unknown = tf.cast(sizes * (buckets > 0) + keys % np.maximum(buckets, 1), tf.int32)
    ids = np.concatenate([each.key_ids for each in vocabularies])
    return tf.where(is_known & is_own, tf.gather(ids, places), unknown)


def _search(ordered: np.ndarray, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The place of the last entry up to each key, and whether it is that key."""
    entries = tf.constant(ordered)
    after = tf.searchsorted(entries, tf.reshape(keys, [-1]), "right", tf.int64)
    places = tf.reshape(after - 1, tf.shape(keys))
    return places, tf.equal(tf.gather(entries, places), keys)
