"""Keras 3 models, through the adapter."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs, keras_job
from trainer.sources.bound import describe
from trainer.tracing.inventory import Inventory


def variable(weights, name):
    (found,) = [value for key, value in weights.items() if key.endswith(name)]
    return found


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["async", "allreduce"])
def test_statistics_update_on_ps_tasks_and_on_workers(shell, mode):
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


@pytest.mark.slow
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
    specs = Inventory(trainer.KerasModel(keras_job.build, loss="mse"), describe(rows), 0).specs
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


def tagger():
    tokens = keras.Input((5,), dtype="int64", name="tokens")
    hidden = keras.layers.Embedding(9, 4, mask_zero=True)(tokens)
    dense = keras.layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
    return tokens, dense(hidden)


RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(1, 9, (24, 5)) * (np.arange(5) < RANDOM.integers(1, 6, (24, 1)))
WEIGHTS = RANDOM.uniform(0, 3, 24).astype("f")


def compare(folder, network, labels, weights, **compiled):
    """Three steps and an evaluation, here and in Keras."""
    source = trainer.ArraySource({"tokens": TOKENS}, labels, weights)
    job = {"train_data": source, "eval_data": source, "optimizer": trainer.SGD(0.1), "epochs": 3}
    model = trainer.KerasModel(network, **compiled)
    jobs.train(folder, model=model, batch_size=24, **job)
    found = trainer.Trainer(
        None, trainer.TaskSpec("worker"), folder, model=model, batch_size=8, **job
    ).evaluate()
    network.compile(keras.optimizers.SGD(0.1), weighted_metrics=compiled.pop("metrics"), **compiled)
    if weights is not None and np.ndim(labels) == 2:
        weights = np.repeat(weights[:, None], 5, 1)  # Keras wants one for each token.
    given = {"x": TOKENS, "y": labels, "sample_weight": weights, "verbose": 0}
    network.fit(**given, batch_size=24, epochs=3)
    expected = network.evaluate(**given, batch_size=8, return_dict=True)
    assert found == pytest.approx({**expected, "step": 3, "examples": 24}, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("ignored", [None, 2])
def test_masks_and_regularizers_give_keras_own_numbers(tmp_path, weights, ignored):
    tokens, hidden = tagger()
    network = keras.Model(tokens, keras.layers.Dense(3)(hidden))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=ignored)
    metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2, name="top")]
    compare(tmp_path, network, TOKENS % 3, weights, loss=loss, metrics=metrics)


@pytest.mark.slow
def test_several_outputs_with_weights_give_keras_own_numbers(tmp_path):
    tokens, hidden = tagger()
    pooled = keras.layers.GlobalAveragePooling1D()(hidden)
    heads = {
        "odd": keras.layers.Dense(1, "sigmoid", name="odd"),
        "size": keras.layers.Dense(1, name="size"),
    }
    network = keras.Model(tokens, {name: head(pooled) for name, head in heads.items()})
    compiled = {
        "loss": {"odd": "binary_crossentropy", "size": "mse"},
        "loss_weights": {"odd": 2.0, "size": 0.1},
        "metrics": {"odd": ["accuracy"], "size": ["mae"]},
    }
    labels = {"odd": TOKENS[:, :1] % 2, "size": (TOKENS > 0).sum(1, keepdims=True).astype("f")}
    compare(tmp_path, network, labels, WEIGHTS, **compiled)


def test_a_reduction_that_cannot_be_honoured_is_refused():
    with pytest.raises(trainer.ConfigError, match="reduction='sum'"):
        trainer.KerasModel(keras_job.build, loss=keras.losses.MeanSquaredError(reduction="sum"))


@pytest.mark.slow
def test_a_frozen_batch_normalization_keeps_its_statistics(tmp_path):
    jobs.train(tmp_path, model=trainer.KerasModel(keras_job.build, loss="mse"), freeze="^norm/")
    assert not jobs.weights(tmp_path)["norm/moving_mean"].any()


@pytest.mark.slow
def test_the_seed_reaches_weights_that_the_function_draws_itself(tmp_path):
    def build():
        drawn = keras.initializers.Constant(np.random.normal())
        return keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(1, kernel_initializer=drawn)]
        )

    model, kernels = trainer.KerasModel(build, loss="mse", features=["x"]), []
    for run, seed in enumerate([1, 2, 1]):
        jobs.train(tmp_path / str(run), model=model, seed=seed, max_steps=0)
        kernels.append(variable(jobs.weights(tmp_path / str(run)), "kernel")[0, 0])
    assert kernels[0] == kernels[2] != kernels[1]
