"""Habits of TensorFlow 1 code, each of which works as it did there or is refused."""

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs

v1 = tf.compat.v1


class Given(trainer.Model):
    """Its loss is whatever the function makes of the features and of a variable that is 1."""

    def __init__(self, function, **arguments):
        self._function, self._arguments = function, arguments

    def forward(self, features, context):
        w = v1.get_variable("bias", [], initializer=v1.ones_initializer(), **self._arguments)
        return {"y": 0 * w + 0 * features["x"][:, 0] + self._function(features["x"], w)}

    def loss(self, outputs, labels):
        return outputs["y"]


def after_a_step(folder, model, **settings):
    jobs.train(folder, model=model, optimizer=trainer.SGD(0.1), max_steps=1, **settings)
    return jobs.weights(folder)["bias"]


@pytest.mark.parametrize(
    "added", [lambda x, w: 0, lambda x, w: v1.losses.get_regularization_loss()]
)
def test_a_regularizer_counts_once(tmp_path, added):
    assert after_a_step(tmp_path, Given(added, regularizer=tf.nn.l2_loss)) == pytest.approx(0.9)


def test_a_variable_has_its_name_and_is_listed_once_in_the_export_too(tmp_path):
    def total(x, w):
        return sum(v * 2 for v in v1.trainable_variables() if v.op.name == "bias")

    assert after_a_step(tmp_path, Given(total), export=True) == pytest.approx(0.8)
    served = tf.saved_model.load(str(next(tmp_path.glob("export/*")))).signatures["serving_default"]
    np.testing.assert_allclose(served(x=tf.zeros([1, 4]), row=tf.zeros([1], tf.int64))["y"], 1.6)


def test_a_tf_function_takes_a_variable(tmp_path):
    tripled = tf.function(lambda x, w: 3 * w)
    assert after_a_step(tmp_path, Given(tripled)) == pytest.approx(0.7)


def test_a_hook_names_a_statistic(tmp_path, caplog):
    def normalized(x, w):
        return 0 * v1.layers.batch_normalization(x, training=True)[:, 0]

    hook = v1.train.LoggingTensorHook(["batch_normalization/moving_mean"], every_n_iter=1)
    after_a_step(tmp_path, Given(normalized), hooks=[hook])
    assert "moving_mean = [" in caplog.text


def averaged(x, w):
    averages, mean = tf.train.ExponentialMovingAverage(0.5), tf.reduce_mean(x)
    v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, averages.apply([mean]))
    return averages.average(mean)


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (averaged, "ExponentialMovingAverage names"),
        (lambda x, w: v1.train.init_from_checkpoint("old", {"/": "/"}), "Trainer.warm_start"),
        (lambda x, w: v1.metrics.mean(x)[1], "trainer.Metric"),
    ],
)
def test_what_would_go_wrong_is_refused_before_training(tmp_path, function, remedy):
    with pytest.raises(trainer.ConfigError, match=remedy):
        after_a_step(tmp_path, Given(function))
