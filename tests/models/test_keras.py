"""Keras 3 models, through the adapter."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs, keras_job
from trainer.sources import base
from trainer.variables.inventory import Inventory


def variable(weights, name):
    (found,) = [value for key, value in weights.items() if key.endswith(name)]
    return found


@pytest.mark.parametrize("mode", ["async", "sync", "allreduce"])
def test_statistics_update_in_every_mode(shell, mode):
    flags = jobs.flags(mode=mode, epochs=8, eval_data="@Rows()", model="@KerasModel()", export=True)
    flags += ["--gin_bindings=import tests.support.keras_job", "--gin.KerasModel.model=@build"]
    shell.run("launch", "--workers=2", *flags, "--gin.KerasModel.loss=mse")
    mean = variable(jobs.weights(shell.train_dir), "norm/moving_mean")
    np.testing.assert_allclose(mean, 5, atol=0.7)
    loss, rows = shell.result()["metrics"]["loss"], jobs.Rows()
    served = tf.saved_model.load(str(next(shell.train_dir.glob("export/*"))))
    outputs = served.signatures["serving_default"](
        x=tf.constant(rows.x), row=tf.range(256, dtype=tf.int64)
    )
    (values,) = outputs.values()
    assert np.mean((values[:, 0] - rows.y) ** 2) == pytest.approx(loss, rel=1e-4) and loss < 2


def test_dropout_masks_change_and_a_resume_repeats_them(tmp_path):
    def build():
        layers = [
            keras.layers.Dropout(0.5),
            keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros"),
        ]
        return keras.Sequential([keras.Input((64,)), *layers])

    def train(folder, steps):
        # The gradient is the mask itself, so the kernel counts how often each input was kept.
        model = trainer.KerasModel(build, loss=lambda labels, outputs: -outputs[:, 0])
        ones = trainer.ArraySource({"x": np.ones((1, 64), "f")}, np.zeros(1, "f"))
        jobs.train(
            folder, model=model, train_data=ones, optimizer=trainer.SGD(0.5), max_steps=steps
        )
        return variable(jobs.weights(folder), "kernel")

    kept = train(tmp_path / "whole", 30)
    assert 4 < kept.min() < kept.max() < 26
    train(tmp_path / "parts", 11)
    assert (train(tmp_path / "parts", 30) == kept).all()


def test_steps_match_keras_own_and_embeddings_are_tables(tmp_path):
    rows = jobs.Rows()
    specs = Inventory(trainer.KerasModel(keras_job.build, loss="mse"), base.describe(rows), 0).specs
    assert [spec.name for spec in specs if spec.is_embedding] == ["rows/embeddings"]

    network = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(5, "tanh", name="a", kernel_regularizer="l2"),
            keras.layers.Dense(1),
        ]
    )
    model = trainer.KerasModel(network, loss="mse", features=["x"], metrics=["mae"])
    job = {"optimizer": trainer.SGD(0.05), "batch_size": 256, "max_steps": 5, "eval_data": rows}
    result = jobs.train(tmp_path, model=model, **job)
    network.compile(keras.optimizers.SGD(0.05), "mse")
    network.fit(rows.x, rows.y, batch_size=256, epochs=5, verbose=0)
    found = variable(jobs.weights(tmp_path), "a/kernel")
    np.testing.assert_allclose(found, network.layers[0].kernel.numpy(), atol=1e-5)
    mae = np.abs(network.predict(rows.x, verbose=0)[:, 0] - rows.y).mean()
    assert result.metrics["mae"] == pytest.approx(mae, rel=1e-4)
