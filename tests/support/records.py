"""Writes TFRecord files with TensorFlow's own writer, and reads sources whole."""

import numpy as np
import tensorflow as tf

from trainer.sources.bound import BoundSource, describe


def stored(value):
    values = list(value) if isinstance(value, list | np.ndarray) else [value]
    if not values:
        return tf.train.Feature()
    if isinstance(values[0], str | bytes):
        encoded = [v.encode() if isinstance(v, str) else v for v in values]
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=encoded))
    if isinstance(values[0], float | np.floating):
        return tf.train.Feature(float_list=tf.train.FloatList(value=values))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def example(context, lists=None):
    features = tf.train.Features(feature={name: stored(v) for name, v in context.items()})
    if lists is None:
        return tf.train.Example(features=features).SerializeToString()
    steps = {name: tf.train.FeatureList(feature=map(stored, v)) for name, v in lists.items()}
    feature_lists = tf.train.FeatureLists(feature_list=steps)
    return tf.train.SequenceExample(
        context=features, feature_lists=feature_lists
    ).SerializeToString()


def write_records(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return str(path)


def read_all(source, schema=None):
    """(schema, features, labels), through the same checks as training."""
    bound = BoundSource(source, schema or describe(source))
    features, labels, _ = bound.read(np.arange(bound.rows))
    return bound.schema, features, labels.get(None, labels)
