"""Keyed tables in an export: sorted keys beside the vectors, so there is nothing to initialise."""

from collections.abc import Iterator

import tensorflow as tf

from trainer.base import mixing
from trainer.checkpoints import bundle, contents
from trainer.tracing.keyed_tables import KeyedTable


def exported_table(index: tf.Tensor, vectors: tf.Tensor) -> KeyedTable:
    count, width = vectors.shape

    def look_up(keys: tf.Tensor, training: bool) -> tf.Tensor:
        mixed = mixing.mix(tf.reshape(keys, [-1]))
        if count:
            places = tf.minimum(tf.searchsorted(index, mixed, out_type=tf.int64), count - 1)
            is_known = tf.equal(tf.gather(index, places), mixed)
            rows = tf.where(is_known[:, None], tf.gather(vectors, places), 0.0)
        else:
            rows = tf.zeros([tf.size(mixed), width])
        shaped = tf.reshape(rows, tf.concat([tf.shape(keys), [width]], 0))
        return tf.ensure_shape(shaped, keys.shape.concatenate([width]))

    return KeyedTable(look_up, lambda: (mixing.unmix(index), vectors))


def index_entries(reader: bundle.Reader, name: str) -> Iterator[bundle.Entry]:
    """Gives a table's index, and what a warm start needs to know the table again."""
    for rows in reader.tensors[name + contents.KEYS].slices():
        keys = reader.read(rows)
        yield from ((rows, keys), (rows.named(name + contents.INDEX), mixing.mix(keys)))
    yield reader.tensors[contents.ADDED + name].whole(), reader.get(contents.ADDED + name)
