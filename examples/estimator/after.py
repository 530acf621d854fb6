"""before.py, moved to the trainer. after.gin has what its `train_op` and `RunConfig` said."""

import os

import census
import gin
import tensorflow as tf

import trainer


@gin.configurable
class Census(trainer.Model):
    def forward(self, features, context):
        logits = census.network(features, context.training)
        return {"logits": logits, "probability": tf.sigmoid(logits)}

    def loss(self, outputs, labels):
        return tf.nn.sigmoid_cross_entropy_with_logits(labels, outputs["logits"])

    def metrics(self, outputs, labels):
        correct = tf.equal(outputs["logits"] > 0, labels > 0)
        return {"accuracy": correct, "auc": trainer.Metric.auc(labels, outputs["logits"])}


@gin.configurable
def adult(folder, name):
    return trainer.DatasetSource(lambda: census.input_fn(os.path.join(folder, name)))
