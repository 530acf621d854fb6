"""Raw table values to features, in stateless TensorFlow ops, for serving. See encoding.py."""

import collections
import re
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.features.encoding import (
    MISSING_KEY,
    NUMBER_KEY_OFFSET,
    PADDING,
    PRIME,
    PRINTED_FLOAT,
    RESPELLINGS,
    WEIGHTED,
    Vocabulary,
    missing_numbers,
    powers_at,
    printed_list,
)
from trainer.schema import BUCKET_SUFFIX, LENGTH_SUFFIX, VALUE_SUFFIX, WEIGHT_SUFFIX, Column, Schema


def encode_tensors(schema: Schema, raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Turns tensors of raw features into the features that training saw."""
    table = schema.table
    if table is None:
        return dict(raw)
    # Columns that are alike share their ops, so that thousands of them are quick to build.
    alike = collections.defaultdict(list)
    for column in table.inputs:
        own = column.name if column.type in ("list", "vector") else None
        kind = (column.type, column.is_text, column.is_key, bool(column.value_name))
        alike[*kind, column.revision, table.marks(column), own].append(column)
    features: dict[str, tf.Tensor] = {}
    for columns in alike.values():
        values = tf.stack([raw[column.name] for column in columns])
        for suffix, stacked in _encoded(columns, values, table.marks(columns[0])).items():
            names = (column.name + suffix for column in columns)
            features.update(zip(names, tf.unstack(stacked, len(columns)), strict=True))
    return {name: features[name] for name in schema.features if name in features}


def text_keys(words: tf.Tensor, revision: int) -> tf.Tensor:
    """Returns the key of each text, for a keyed table."""
    return _fingerprint_tensor(words, revision) + MISSING_KEY


def _encoded(
    columns: Sequence[Column], values: tf.Tensor, missing: Sequence[str]
) -> dict[str, tf.Tensor]:
    """Returns features by their names' suffix. Here and below, the first axis is the columns."""
    kind = columns[0].type
    if kind == "list":
        found = _list_tensors(columns[0], values[0], missing)
        return {suffix: tensor[None] for suffix, tensor in found.items()}
    if values.dtype == tf.string:
        values = _clean_tensor(values, missing)
    if kind == "id":
        limits = np.array([[column.limit] for column in columns])
        known = (values >= 0) & (values < limits) & ~_is_marked(values, missing)
        return {"": tf.cast(tf.where(known, values, tf.cast(limits, values.dtype)), tf.int32)}
    if kind == "category":
        return {"": _ids(columns, _fingerprint_tensor(values, columns[0].revision))}
    return _number_tensors(columns, values, missing)


def _list_tensors(column: Column, given: tf.Tensor, missing: Sequence[str]) -> dict[str, tf.Tensor]:
    entries = _entries(column, _clean_tensor(given, missing))
    words, weights = _clean_tensor(entries.values, missing), None
    if column.has_weights:
        is_weighted = tf.strings.regex_full_match(words, WEIGHTED)
        written = tf.where(is_weighted, tf.strings.regex_replace(words, WEIGHTED, r"\2"), "1")
        written = tf.strings.regex_replace(written, r"^\+", "")
        weights = tf.cast(tf.strings.to_number(written, tf.float64), tf.float32)
        weights = tf.where(tf.math.is_finite(weights), weights * (1 / column.scale), 0.0)
        words = _clean_tensor(tf.strings.regex_replace(words, WEIGHTED, r"\1"), missing)
    present = tf.not_equal(words, "")
    rows = tf.boolean_mask(entries.value_rowids(), present)
    kept = tf.RaggedTensor.from_value_rowids(
        tf.boolean_mask(words, present), rows, entries.nrows(), validate=False
    )
    ids = _ids([column], _fingerprint_tensor(kept.values[None], column.revision))[0]
    filler = tf.constant(MISSING_KEY if column.is_key else 0, ids.dtype)
    lengths = tf.cast(kept.row_lengths(), tf.int32)
    found = {"": kept.with_values(ids).to_tensor(filler), LENGTH_SUFFIX: lengths}
    if weights is not None:
        found[WEIGHT_SUFFIX] = kept.with_values(tf.boolean_mask(weights, present)).to_tensor()
        found[WEIGHT_SUFFIX + LENGTH_SUFFIX] = lengths
    return found


def _entries(column: Column, given: tf.Tensor) -> tf.RaggedTensor:
    """Returns each row's entries, split as a cell's text is. A printed list is refused."""
    if column.revision == 1:
        # Its values came whole out of real lists if they hold the separator, which keys hide.
        is_hidden = column.is_key and column.format == "|"
        if is_hidden or any(column.format in word for word in column.vocabulary):
            return tf.RaggedTensor.from_tensor(given)
    else:
        is_alone = tf.math.count_nonzero(tf.not_equal(given, ""), 1, keepdims=True) < 2
        pattern = printed_list(is_bracketed=column.is_bracketed)
        is_printed = tf.reduce_any(tf.strings.regex_full_match(given, pattern) & is_alone)
        message = f"A value of {column.name!r} is a whole list as text. Give its values one by one."
        with tf.control_dependencies([tf.raw_ops.Assert(condition=~is_printed, data=[message])]):
            given = tf.identity(given)
    joined = tf.strings.reduce_join(given, 1, separator=column.format)
    return tf.strings.split(joined, column.format)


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
    if first.value_name:
        keys = _fingerprint_tensor(given, first.revision) if first.is_text else _number_keys(values)
        features[VALUE_SUFFIX] = _ids(columns, tf.where(present, keys, tf.zeros_like(keys)))
    return features


def _is_marked(values: tf.Tensor, missing: Sequence[str]) -> tf.Tensor:
    marks = tf.cast(np.array(missing_numbers(missing)), values.dtype)
    return tf.reduce_any(tf.equal(values[..., None], marks), -1)


def _number_keys(values: tf.Tensor) -> tf.Tensor:
    bits = tf.bitcast(tf.where(tf.equal(values, 0), 0.0, values), tf.int32)
    return tf.cast(bits, tf.int64) + NUMBER_KEY_OFFSET


def _clean_tensor(values: tf.Tensor, missing: Sequence[str]) -> tf.Tensor:
    """Trims and respells text as `cells.text` does, with "" for a missing value."""
    padding = "[" + "".join(f"\\x{{{ord(character):x}}}" for character in PADDING) + "]+"
    values = tf.strings.regex_replace(values, f"^{padding}|{padding}$", "")
    marks = "|".join(re.escape(mark) for mark in missing)
    for pattern, replacement in ((f"^({marks})$", ""), *RESPELLINGS):
        values = tf.strings.regex_replace(values, pattern, replacement)
    is_float = tf.strings.regex_full_match(values, PRINTED_FLOAT)
    numbers = tf.strings.to_number(tf.where(is_float, values, "0.5"), tf.float64)
    is_whole = tf.equal(tf.floor(numbers), numbers)
    return tf.where(is_whole, tf.strings.as_string(tf.cast(numbers, tf.int64)), values)


def _fingerprint_tensor(words: tf.Tensor, revision: int) -> tf.Tensor:
    values = tf.reshape(words, [-1])
    lengths = tf.strings.length(values)
    data = tf.io.decode_raw(tf.strings.reduce_join(values), tf.uint8)
    rows = tf.repeat(tf.range(tf.size(values)), lengths)
    places = tf.range(tf.size(data)) - tf.gather(tf.cumsum(lengths, exclusive=True), rows)
    digits = tf.range(tf.maximum(tf.reduce_max(lengths), 0))
    by_place = tf.constant(1, tf.int64)
    for powers in powers_at(revision):
        period = powers.shape[1]
        by_place, digits = by_place * tf.gather(powers.T, digits % period) % PRIME, digits // period
    terms = (tf.cast(data, tf.int64) + 1)[:, None] * tf.gather(by_place, places)
    hashes = tf.math.unsorted_segment_sum(terms, rows, tf.size(values)) % PRIME
    keys = tf.reshape(hashes[:, 0] * PRIME + hashes[:, 1], tf.shape(words))
    return tf.ensure_shape(keys, words.shape)


def _ids(columns: Sequence[Column], keys: tf.Tensor) -> tf.Tensor:
    """Returns what the model gets for these fingerprints: keys, or their vocabulary's ids."""
    if columns[0].is_key:
        return keys + MISSING_KEY
    # A key is found among those of all the columns, and then that place among its own column's.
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
    """Returns the index of the last entry up to each key, and whether it is that key."""
    entries = tf.constant(ordered)
    after = tf.searchsorted(entries, tf.reshape(keys, [-1]), "right", tf.int64)
    places = tf.reshape(after - 1, tf.shape(keys))
    return places, tf.equal(tf.gather(entries, places), keys)
