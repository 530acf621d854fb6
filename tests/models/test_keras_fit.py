"""A Keras model trains as its own `fit` would, from the same first weights, or is refused."""

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import trainer
from tests.support import jobs
from trainer.sources.bound import describe
from trainer.tracing.inventory import Inventory

ROWS = jobs.Rows(32)
FEATURES, LABELS = ROWS.read(np.arange(32))
WEIGHTS = np.random.default_rng(0).uniform(0, 3, 32).astype("f")
STEPS = 4


def drawn(seed):
    return keras.initializers.RandomNormal(0, 0.5, seed)


def network(kind=keras.Model, constrained=False):
    inputs = {"x": keras.Input((4,), name="x"), "row": keras.Input((), dtype="int64", name="row")}
    constraints = keras.constraints
    first, second, third = (
        (constraints.NonNeg(), constraints.MinMaxNorm(0, 0.3, rate=0.5), constraints.UnitNorm(1))
        if constrained
        else (None, None, None)
    )
    table = layers.Embedding(40, 3, drawn(1), embeddings_constraint=third, name="table")
    hidden = layers.Dense(3, "tanh", kernel_initializer=drawn(2), kernel_constraint=first, name="a")
    last = layers.Dense(
        1, kernel_initializer=drawn(3), kernel_regularizer="l2", kernel_constraint=second, name="b"
    )
    return kind(inputs, last(hidden(inputs["x"]) + table(inputs["row"])))


@gin.configurable
def constrained_network():
    model = network(constrained=True)
    model.compile(optimizers.Adam(0.1), "mse")
    return model


def inventory(model, **settings):
    adapter = trainer.KerasModel(model, **settings)
    return adapter, Inventory(adapter, describe(ROWS), 0)


def assert_same_weights(folder, model):
    found = jobs.weights(folder)
    for weight in model.weights:
        name = "/".join(weight.path.split("/")[-2:])
        (value,) = [value for key, value in found.items() if f"/{key}".endswith(f"/{name}")]
        np.testing.assert_allclose(value, weight.numpy(), atol=3e-5, err_msg=name)


def compare(folder, model, labels=LABELS, weights=None, fitted=None, **settings):
    """Some steps and an evaluation, here and in Keras. `fitted` is the twin of a function."""
    source = trainer.ArraySource(FEATURES, labels, weights)
    job = {"train_data": source, "eval_data": source, "batch_size": 32, "epochs": STEPS}
    result = jobs.train(folder, model=trainer.KerasModel(model, **settings), optimizer=None, **job)
    fitted = fitted or model
    given = {"x": FEATURES, "y": labels, "sample_weight": weights, "batch_size": 32, "verbose": 0}
    fitted.fit(**given, epochs=STEPS)
    assert_same_weights(folder, fitted)
    expected = fitted.evaluate(**given, return_dict=True)
    assert result.metrics == pytest.approx({**expected, "examples": 32}, rel=1e-4)


def falling():
    return optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)


@pytest.mark.slow
def test_what_compile_is_given_is_used(tmp_path):
    def build():
        model = network()
        optimizer = optimizers.Adagrad(falling(), global_clipnorm=0.5)
        model.compile(optimizer, "mae", 2.0, metrics=["mse"], weighted_metrics=["mse"])
        return model

    compare(tmp_path, build, weights=WEIGHTS, fitted=build())
    # Compiling does not make the function allocate its weights.
    initializers = inventory(build)[1].initializers
    assert isinstance(initializers["table/embeddings"], keras.Initializer)


@pytest.mark.slow
def test_adam_moves_the_rows_that_a_batch_lacks(tmp_path):
    model = network()
    model.compile(optimizers.Adam(0.1, clipvalue=0.3), "mse")
    stream = tf.data.Dataset.from_tensor_slices((FEATURES, LABELS))
    job = {"train_data": trainer.DatasetSource(lambda: stream), "batch_size": 8, "optimizer": None}
    jobs.train(tmp_path, model=trainer.KerasModel(model), **job)
    model.fit(stream.batch(8), verbose=0, shuffle=False)
    assert_same_weights(tmp_path, model)


@pytest.mark.slow
def test_lists_in_compile_go_with_the_outputs(tmp_path):
    base = network()
    model = keras.Model(base.input, [base.output, layers.Dense(1, name="other")(base.output)])
    model.compile("sgd", ["mse", "mae"], [0.5, 3.0], metrics=[["mae"], ["mse"]])
    compare(tmp_path, model, {"b": LABELS[:, None], "other": -LABELS[:, None]})


@pytest.mark.slow
def test_constraints_follow_each_update(tmp_path):
    compare(tmp_path, constrained_network())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "workers", "ps"), [("sync", 2, 2), ("allreduce", 2, 0), ("async", 1, 2)]
)
def test_constraints_and_the_compiled_optimizer_in_every_mode(shell, mode, workers, ps):
    flags = jobs.flags(mode=mode, epochs=STEPS, batch_size=32, optimizer=None, Rows__count=32)
    flags += ["--gin_bindings=import tests.models.test_keras_fit"]
    flags += ["--gin.Trainer.model=@KerasModel()", "--gin.KerasModel.model=@constrained_network"]
    shell.run("launch", f"--workers={workers}", f"--ps={ps}", *flags)
    model = constrained_network()
    model.fit(FEATURES, LABELS, batch_size=32, epochs=STEPS, verbose=0)
    assert_same_weights(shell.train_dir, model)


@pytest.mark.slow
def test_weights_that_were_stored_outside_their_constraint_are_read_within_it(tmp_path):
    def job(constraint):
        dense = layers.Dense(1, kernel_initializer=drawn(1), kernel_constraint=constraint)
        model = trainer.KerasModel(keras.Sequential([dense]), loss="mse", features=["x"])
        return {"model": model, "train_data": ROWS, "eval_data": ROWS}

    jobs.train(tmp_path, **job(None), epochs=9)
    weights = jobs.weights(tmp_path)
    task = trainer.Trainer(None, trainer.TaskSpec("worker"), tmp_path, **job("non_neg"))
    errors = ROWS.x @ weights["dense/kernel"].clip(0)[:, 0] + weights["dense/bias"] - LABELS
    assert weights["dense/kernel"].min() < 0
    assert task.evaluate()["loss"] == pytest.approx(np.mean(errors**2), rel=1e-5)


class OwnLoss(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        errors = keras.ops.abs(y_pred[:, 0] - y) * x["x"][:, 0] ** 2
        return keras.ops.mean(errors * (1 if sample_weight is None else sample_weight))


class AddedLoss(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        extra = keras.ops.sum(self.get_layer("a").kernel ** 2)
        return 2 * super().compute_loss(x, y, y_pred, sample_weight) + extra


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "loss"), [(OwnLoss, None), (AddedLoss, "mse")])
def test_compute_loss_is_used(tmp_path, kind, loss):
    model = network(kind)
    model.compile(optimizers.SGD(0.05), loss)
    compare(tmp_path, model, weights=WEIGHTS)


class Late(keras.Layer):
    """Keras does not call it to build a model, so its sublayers wait for their first real call."""

    def build(self, shape):
        self.norm = layers.BatchNormalization(name="norm")
        self.inner = layers.Dense(shape[-1], kernel_initializer=drawn(4), name="inner")

    def call(self, x, training=False):
        return self.inner(self.norm(x, training=training))

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.slow
@pytest.mark.parametrize("is_function", [False, True])
def test_sublayers_that_build_on_their_first_call_are_trained_and_saved(tmp_path, is_function):
    def build():
        base = network()
        model = keras.Model(base.input, Late()(base.output))
        model.compile(optimizers.SGD(0.05), "mse")
        return model

    fitted = build()
    compare(tmp_path, build if is_function else fitted, fitted=fitted)
    assert len(fitted.weights) == 11


def overriding(method):
    return network(type("Custom", (keras.Model,), {method: lambda self, *arguments: {}}))


def compiled(optimizer="sgd", loss="mse"):
    model = network()
    model.compile(optimizer, loss)
    return model


def with_layer(call):
    class Odd(keras.Layer):
        def __init__(self):
            super().__init__()
            self.mean, self.raw = keras.metrics.Mean(), tf.Variable(1.0)
            self.own, self.count = self.add_weight(()), self.add_weight((), trainable=False)
            unlisted = keras.Variable("ones", (), name="unlisted")
            self.unlisted = lambda: unlisted

        def call(self, x):
            return x * call(self, x)

        def compute_output_shape(self, shape):
            return shape

    base = network()
    return keras.Model(base.input, Odd()(base.output))


def counts_in_a_cond(layer, x):
    return tf.cond(x[0, 0] > 0, lambda: layer.count.assign_add(1.0), lambda: 1.0)


MSE = {"loss": "mse"}


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (lambda: overriding("train_step"), MSE, "train_step must return a dict that has 'loss'"),
        (lambda: overriding("make_train_function"), MSE, "its own make_train_function"),
        (lambda: overriding("compute_metrics"), MSE, "its own compute_metrics"),
        (lambda: network(OwnLoss), MSE, "does not use KerasModel.loss"),
        (network, {}, "has no loss"),
        (lambda: compiled(loss=keras.losses.Huber(reduction=None)), {}, "reduction=None"),
        (lambda: with_layer(lambda layer, _: layer.unlisted()), MSE, "unlisted.* does not hold"),
        (lambda: with_layer(lambda layer, x: layer.mean(x)), MSE, "does not hold"),
        (lambda: with_layer(lambda layer, _: layer.raw), MSE, "a tf.Variable"),
        (lambda: with_layer(lambda layer, _: layer.own.assign(2.0)), MSE, "optimizer trains"),
        (lambda: with_layer(counts_in_a_cond), MSE, "inside a cond"),
    ],
)
def test_what_cannot_be_honoured_is_refused(build, settings, message):
    with pytest.raises(trainer.ConfigError, match=message):
        inventory(build, **settings)[0].compiled_optimizer()


@pytest.mark.slow
def test_what_the_trainer_is_given_wins_and_a_layers_metric_does_no_harm(tmp_path):
    def build(optimizer, loss):
        model = with_layer(lambda layer, x: layer.mean.update_state(x) or 1.0)
        model.compile(optimizer, loss)
        return model

    model = trainer.KerasModel(build("lion", "mae"), loss="mse")
    job = {"train_data": ROWS, "batch_size": 32, "optimizer": trainer.SGD(0.1), "export": True}
    jobs.train(tmp_path, model=model, **job)
    fitted = build(optimizers.SGD(0.1), "mse")
    fitted.fit(FEATURES, LABELS, verbose=0)
    assert_same_weights(tmp_path, keras.Model(fitted.input, fitted.get_layer("b").output))
    served = tf.saved_model.load(str(next(tmp_path.glob("export/*")))).signatures["serving_default"]
    found = served(**{name: tf.constant(values) for name, values in FEATURES.items()})
    np.testing.assert_allclose(found["predictions"], fitted(FEATURES), atol=1e-4)


def test_compute_loss_may_add_to_the_compiled_losses_of_several_outputs():
    base = network()
    outputs = {"y": base.output, "is_odd": layers.Dense(1)(base.output)}
    model = AddedLoss(base.input, outputs)
    model.compile("sgd", {"y": "mse", "is_odd": "mae"})
    found = Inventory(trainer.KerasModel(model), describe(jobs.WeightedRows()), 0)
    assert len(found.specs) == len(model.weights)
