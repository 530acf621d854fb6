"""Models that are written in ways that differ by process, and what workers would compute."""

import json

import keras
import tensorflow as tf

import trainer
from tests.support import jobs
from trainer.cluster.topology import Topology
from trainer.run import computation
from trainer.run.layout import Layout
from trainer.sources.bound import describe

v1 = tf.compat.v1
CLUSTER = {"worker": ["localhost:1", "localhost:2"], "ps": ["localhost:3"]}


class Untidy(jobs.Witness):
    """It has sets, callbacks, assertions that quote names, inner graphs and unseeded noise."""

    def __init__(self, inner=2.0, turns=3, words=("a", "b", "c", "d")):
        super().__init__()
        self._inner, self._turns, self._words = inner, turns, words

    def forward(self, features, context):
        outputs = super().forward(features, context)
        value = outputs["value"]
        with tf.name_scope(f"at_{id(self)}"):
            value += sum(value * float(ord(word)) for word in set("abcdefgh"))
            with tf.control_dependencies([v1.assert_less(value, 1e30)]):
                value = tf.nn.dropout(tf.debugging.check_numerics(value, value.name), 0.1)
            value += tf.ensure_shape(tf.numpy_function(lambda x: x, [value], tf.float32), [None])
            scaled = tf.function(lambda x: tf.cond(x[0] > 0, lambda: x * self._inner, lambda: x))
            _, value = tf.while_loop(
                lambda turn, _: turn < self._turns, lambda n, x: (n + 1, scaled(x)), (0, value)
            )
        keys = list(set(self._words))
        contents = tf.lookup.KeyValueTensorInitializer(keys, [*map(self._words.index, keys)])
        found = tf.lookup.StaticHashTable(contents, -1).lookup(tf.constant("a"))
        return {**outputs, "value": value + tf.cast(found, tf.float32)}


def keras_model(dropout=0.1, l2=0.01, momentum=0.9, max_norm=2):
    def build(schema):
        x = keras.Input((4,), name="x")
        layers = keras.layers
        hidden = layers.Dense(4, kernel_regularizer=keras.regularizers.L2(l2))(x)
        hidden = layers.Dense(4, kernel_constraint=keras.constraints.MaxNorm(max_norm))(hidden)
        hidden = layers.Dropout(dropout)(layers.BatchNormalization(momentum=momentum)(hidden))
        hidden = layers.GRU(2, dropout=0.1)(layers.Reshape((2, 2))(hidden))
        return keras.Model({"x": x}, layers.Dense(1)(layers.Lambda(lambda x: x * 2)(hidden)))

    return trainer.KerasModel(build, loss="mse")


def computed(task=0, **settings):
    """What this worker would compute in the witness job, with these settings."""
    settings = {"model": jobs.Witness(), "train_data": jobs.Rows(), **settings}
    task = trainer.TaskSpec("worker", task)
    found = trainer.Trainer(CLUSTER, task, "unused", **settings)._settings
    layout = Layout(Topology(CLUSTER, task), found, describe(found.train_data))
    return computation.describe(found, layout)


def awkward():
    schedule = trainer.Adam(lambda step: 0.1 / tf.cast(step + 1, tf.float32))
    return [computed(model=Untidy(), optimizer=schedule), computed(model=keras_model())]


if __name__ == "__main__":
    print(json.dumps(awkward()))
