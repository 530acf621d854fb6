"""A model written as for TensorFlow 1, with most of what such code uses."""

import gin
import numpy as np
import tensorflow as tf

import trainer

v1 = tf.compat.v1
WORDS = ["red", "green", "blue"]
ROWS = 64


@gin.configurable
def colours():
    random = np.random.default_rng(0)
    words = random.choice([*WORDS, "mauve"], ROWS)
    tags = [random.integers(40, size=random.integers(4)) for _ in words]
    features = {"x": random.normal(5, 2, (ROWS, 3)), "word": words, "tags": tags}
    return trainer.ArraySource(features, (words == "red").astype("f"))


@gin.configurable
class Classic(trainer.Model):
    def __init__(self, vocabulary, dropout=0.0):
        self._vocabulary, self._dropout = str(vocabulary), dropout

    def forward(self, features, context):
        fc, x = v1.feature_column, features["x"]
        word = fc.categorical_column_with_vocabulary_file("word", self._vocabulary, 3, 1)
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(WORDS, [1, 2, 3]), 0)
        tags = tf.RaggedTensor.from_tensor(features["tags"], features["tags_length"]).to_sparse()
        parts = [
            fc.input_layer(features, [fc.embedding_column(word, 4)]),
            tf.nn.safe_embedding_lookup_sparse(v1.get_variable("tags", [40, 4]), tags),
            tf.one_hot(table.lookup(features["word"]), 4),
        ]
        hidden = v1.layers.dense(tf.concat(parts, 1), 8, tf.tanh)
        hidden = v1.layers.dropout(hidden, self._dropout, training=context.training)
        logits = (v1.layers.dense(hidden, 1) + fc.linear_model(features, [word]))[:, 0]
        # The loss does not see it, so that the weights are the same however a batch is shared out.
        normal = v1.layers.batch_normalization(x, momentum=0.5, training=context.training)
        self._count(x)
        step = tf.cast(v1.train.get_or_create_global_step(), tf.float32)
        v1.summary.scalar("old/step", step)
        tf.summary.scalar("new/step", step)
        tf.summary.histogram("all_tags", v1.get_variable("tags", [40, 4]))
        tf.identity(step * 2, name="twice")
        return {"logits": logits, "normal": normal, "step": step + 0 * logits}

    def loss(self, outputs, labels):
        losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, outputs["logits"])
        v1.summary.scalar("loss", tf.reduce_mean(losses))
        return losses

    def _count(self, x):
        for name, amount in (("rows", tf.shape(x, tf.int64)[0]), ("ticks", 1)):
            counter = v1.get_variable(name, [], tf.int64, trainable=False)
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, counter.assign_add(amount))


def vocabulary(folder):
    (path := folder / "words.txt").write_text("\n".join(WORDS))
    return path
