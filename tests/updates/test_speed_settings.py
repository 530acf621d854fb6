"""`compute_dtype` and `steps_in_flight`."""

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs

v1 = tf.compat.v1


class Product(trainer.Model):
    """Its gradient for each weight is the mean input, as the product has seen it."""

    def __init__(self, kind):
        self._kind = kind

    def forward(self, features, context):
        w, x = v1.get_variable("w", [4, 1], initializer=v1.zeros_initializer()), features["x"]
        if self._kind == "conv":
            y = tf.nn.conv2d(tf.reshape(x, [-1, 1, 1, 4]), tf.reshape(w, [1, 1, 4, 1]), 1, "VALID")
        else:
            y = x @ w if self._kind == "matmul" else tf.einsum("bi,io->bo", x, w)
        return {"y": tf.reshape(y, [-1])}

    def loss(self, outputs, labels):
        return -outputs["y"]


@pytest.mark.parametrize("kind", ["matmul", "einsum", "conv"])
def test_products_are_rounded_to_bfloat16_and_weights_are_not(tmp_path, kind):
    x = np.float32([[1 + 2**-10, 3.14159, -0.3, 1e-3]])
    job = {"model": Product(kind), "train_data": trainer.ArraySource({"x": x}), "epochs": 3}
    jobs.train(tmp_path, **job, optimizer=trainer.SGD(1 / 3), compute_dtype="bfloat16")
    rounded = tf.cast(tf.cast(x[0], tf.bfloat16), tf.float32).numpy()
    assert (rounded != x[0]).all()
    np.testing.assert_allclose(jobs.weights(tmp_path)["w"][:, 0], rounded, 1e-6)


@pytest.mark.slow
def test_a_model_with_tables_learns_as_well_in_bfloat16(tmp_path):
    scores = [
        jobs.train(tmp_path / str(d), eval_data=jobs.Rows(), epochs=5, compute_dtype=d).metrics[
            "mae"
        ]
        for d in (None, "bfloat16")
    ]
    assert 0 < abs(scores[0] - scores[1]) < 0.02


@pytest.mark.slow
def test_steps_in_flight_train_each_row_once_through_checkpoints_and_summaries(shell):
    settings = {"steps_in_flight": 3, "epochs": 12, "checkpoint_steps": 20, "trace_steps": [30, 90]}
    flags = jobs.flags(**settings, model="@Laden()", eval_data="@Rows()", eval_steps=64)
    shell.run("launch", "--workers=2", "--ps=2", *flags)
    assert set(jobs.times_seen(shell.train_dir)) == {12}
    assert np.abs(jobs.weights(shell.train_dir)["mean"]).max() < 1


@pytest.mark.slow
def test_a_step_reads_its_weights_before_the_one_before_it_is_applied(shell):
    """Each batch adds the weight that it read, plus one. So steps in turn would double it."""
    (shell.folder / "stale.py").write_text(STALE)
    (shell.folder / "stale.gin").write_text("import stale\nTrainer.model = @Doubling()\n")
    flags = [*jobs.flags(max_steps=20, steps_in_flight=2), "--gin_file=stale.gin"]
    shell.run("launch", "--workers=1", "--ps=1", *flags)
    assert 20 < jobs.weights(shell.train_dir)["w"] < 2**20 - 1
    assert shell.result()["step"] == 20


STALE = """
import time, gin, numpy, tensorflow as tf, trainer

@gin.configurable
class Doubling(trainer.Model):
    def forward(self, features, context):
        w = tf.compat.v1.get_variable("w", initializer=0.0)
        slow = tf.numpy_function(lambda w: time.sleep(0.05) or w, [tf.stop_gradient(w)], tf.float32)
        return {"y": w * (tf.ensure_shape(slow, []) + 1) * 64 * tf.ones_like(features["x"][:, 0])}

    def loss(self, outputs, labels):
        return -outputs["y"]
"""


def test_steps_in_flight_are_refused_where_each_step_needs_the_one_before(tmp_path):
    cluster, job = {"worker": ["a:1", "b:1"]}, {"model": jobs.Witness(), "train_data": jobs.Rows()}
    with pytest.raises(trainer.ConfigError, match="use 'async'"):
        trainer.Trainer(cluster, trainer.TaskSpec("worker", 0), tmp_path, **job, steps_in_flight=2)
