"""Keras 2 models, and those with steps of their own, train as `fit` would, or are refused."""

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import trainer
from tests.support import jobs
from tests.support.marks import slow_but
from trainer.sources.bound import describe
from trainer.tracing.inventory import Inventory

ROWS, BATCH, STEPS = 64, 16, 100
_RANDOM = np.random.default_rng(0)
FEATURES = {
    "x": _RANDOM.normal(size=(ROWS, 3)).astype("f"),
    "id": np.arange(ROWS) % 20,
    "word": _RANDOM.choice(["a", "b", "c"], ROWS).astype(object),
}
LABELS = (FEATURES["x"][:, :1] + FEATURES["id"][:, None] % 2 > 0.5).astype("f")
WEIGHTS = _RANDOM.uniform(0, 2, ROWS).astype("f")
VERSIONS = {"keras 2": tf_keras, "keras 3": keras}


def network(version, kind=None, l2=0.01, normalizes=True):
    layers, seeds = version.layers, iter(range(1, 9))

    def drawn():
        return version.initializers.RandomNormal(0, 0.5, next(seeds))

    shapes = {"x": ((3,), "float32"), "id": ((), "int64"), "word": ((), "string")}
    inputs = {n: version.Input(shape, name=n, dtype=dtype) for n, (shape, dtype) in shapes.items()}
    words = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(inputs["word"])
    penalty = version.regularizers.L2(l2)
    vectors = layers.Embedding(24, 4, drawn(), penalty, name="table")(inputs["id"])
    x = layers.BatchNormalization(name="norm")(inputs["x"]) if normalizes else inputs["x"]
    joined = layers.Concatenate()(
        [x, vectors, layers.Lambda(lambda t: tf.cast(t, "float32"))(words)]
    )
    hidden = layers.Dense(5, "tanh", kernel_initializer=drawn(), name="hidden")(joined)
    last = layers.Dense(1, "sigmoid", kernel_initializer=drawn(), name="last")
    return (kind or version.Model)(inputs, last(hidden))


def with_steps(version):
    class Clipping(version.Model):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.total = version.metrics.Mean(name="loss")
            self.auc = version.metrics.AUC(name="auc")

        @property
        def metrics(self):
            return [self.total, self.auc]

        def scored(self, data, training):
            predicted = self(data[0], training=training)
            loss = tf.reduce_mean(tf.abs(predicted - data[1]) ** 3)
            loss = tf.cond(loss > 0.1, lambda: loss * 2, lambda: loss)
            self.total.update_state(loss)
            self.auc.update_state(data[1], predicted)
            return loss

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.scored(data, True)
            weights = self.trainable_weights[:-1]
            gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, weights), 0.05)
            self.optimizer.apply_gradients(zip(gradients, weights, strict=True))
            return {metric.name: metric.result() for metric in self.metrics}

        def test_step(self, data):
            self.scored(data, False)
            return {metric.name: metric.result() for metric in self.metrics}

    model = network(version, Clipping, l2=0)
    model.compile(version.optimizers.Adam(0.01))
    return model


def stream(*others):
    return tf.data.Dataset.from_tensor_slices((FEATURES, LABELS, *others))


def assert_same_weights(folder, model, tolerance=1e-4):
    found = jobs.weights(folder)
    for layer in (
        layer for layer in model.layers if layer.name in ("table", "norm", "hidden", "last")
    ):
        for weight in layer.weights:
            name = f"{layer.name}/{weight.name.rpartition('/')[2].removesuffix(':0')}"
            np.testing.assert_allclose(found[name], weight.numpy(), atol=tolerance, err_msg=name)


def served_by(folder, given):
    loaded = tf.saved_model.load(str(next(folder.glob("export/*"))))
    return loaded.signatures["serving_default"](**given)


def compare(folder, build, *others):
    """Trains the model of a function here and by `fit`, and compares all that comes of it."""
    source = trainer.DatasetSource(lambda: stream(*others))
    job = {"train_data": source, "eval_data": source, "batch_size": BATCH, "export": True}
    epochs, fitted = STEPS * BATCH // ROWS, build()
    result = jobs.train(
        folder, model=trainer.KerasModel(build), optimizer=None, epochs=epochs, **job
    )
    fitted.fit(stream(*others).batch(BATCH), epochs=epochs, verbose=0, shuffle=False)
    assert result.step == STEPS
    assert_same_weights(folder, fitted)
    expected = fitted.evaluate(stream(*others).batch(BATCH), verbose=0, return_dict=True)
    assert result.metrics == pytest.approx({**expected, "examples": ROWS}, rel=1e-3)
    given = {name: tf.constant(values) for name, values in FEATURES.items()}
    (served,) = served_by(folder, given).values()
    np.testing.assert_allclose(served, fitted(given), atol=1e-4)


def tables_of(build, **settings):
    model = trainer.KerasModel(build, **settings)
    inventory = Inventory(model, describe(trainer.ArraySource(FEATURES, LABELS)), 0)
    return [spec.name for spec in inventory.specs if spec.is_embedding]


OPTIMIZERS = {
    "adam": lambda: tf_keras.optimizers.Adam(0.01),
    "legacy adagrad": lambda: tf_keras.optimizers.legacy.Adagrad(0.1),
    "transformed": lambda: tf_keras.optimizers.legacy.SGD(
        0.1, gradient_transformers=[lambda pairs: [(tf.tanh(g) / 9, v) for g, v in pairs]]
    ),
    "clipped by norm": lambda: tf_keras.optimizers.SGD(0.1, 0.9, clipnorm=0.05),
}


@gin.configurable
def compiled_in_keras_2(optimizer="adam", normalizes=True):
    model = network(tf_keras, normalizes=normalizes)
    metrics = ["accuracy", tf_keras.metrics.AUC(name="auc")]
    model.compile(OPTIMIZERS[optimizer](), "binary_crossentropy", metrics, weighted_metrics=["mse"])
    return model


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_keras_2_model_trains_as_it_was_compiled(tmp_path, optimizer):
    compare(tmp_path, lambda: compiled_in_keras_2(optimizer), WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_a_models_own_steps_are_run(tmp_path, version):
    compare(tmp_path, lambda: with_steps(VERSIONS[version]))


@gin.configurable
def rows():
    return trainer.DatasetSource(stream)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "ps"), [("sync", 2), ("allreduce", 0)])
def test_a_penalized_table_on_a_cluster(shell, mode, ps):
    flags = jobs.flags(mode=mode, epochs=5, batch_size=BATCH, optimizer=None)
    flags += [f"--gin_bindings=import {__name__}", "--gin.Trainer.train_data=@rows()"]
    flags += ["--gin.Trainer.model=@KerasModel()", "--gin.KerasModel.model=@compiled_in_keras_2"]
    flags += ["--gin.compiled_in_keras_2.normalizes=False"]
    shell.run("launch", "--workers=2", f"--ps={ps}", *flags)
    fitted = compiled_in_keras_2(normalizes=False)
    fitted.fit(stream().batch(BATCH), epochs=5, verbose=0)
    assert_same_weights(shell.train_dir, fitted, 1e-5)


def test_a_table_with_an_l2_penalty_is_sharded_and_never_allocated():
    made = []
    assert tables_of(lambda: made.append(compiled_in_keras_2()) or made[0]) == ["table/embeddings"]
    assert not made[0].get_layer("table").embeddings.is_initialized()


class Towers(tf_keras.Model):
    """It has no `call` and takes no labels, as in TensorFlow Recommenders."""

    def __init__(self):
        super().__init__()
        first = tf_keras.initializers.RandomNormal(0, 0.5, 1)
        self.items = tf_keras.layers.Embedding(24, 2, first, name="table")
        self.queries = tf_keras.layers.Dense(2, kernel_initializer=first, name="hidden")

    def test_step(self, data):
        scores = tf.matmul(self.queries(data["x"]), self.items(data["id"]), transpose_b=True)
        losses = -tf.linalg.diag_part(tf.nn.log_softmax(scores))
        return {"loss": tf.reduce_sum(losses), "worst": tf.reduce_max(losses)}

    def train_step(self, data):
        with tf.GradientTape() as tape:
            logs = self.test_step(data)
        self.optimizer.minimize(logs["loss"], self.trainable_variables, tape=tape)
        return logs


@pytest.mark.slow
def test_a_model_with_no_call_exports_its_layers_results(tmp_path):
    data = tf.data.Dataset.from_tensor_slices({name: FEATURES[name] for name in ("x", "id")})
    job = {"train_data": trainer.DatasetSource(lambda: data), "batch_size": BATCH, "export": True}
    optimizer, fitted = tf_keras.optimizers.Adagrad(0.1), Towers()
    jobs.train(tmp_path, model=trainer.KerasModel(Towers), optimizer=optimizer, epochs=5, **job)
    fitted.compile(optimizer)
    fitted.fit(data.batch(BATCH), epochs=5, verbose=0)
    assert_same_weights(tmp_path, fitted)
    given = next(iter(data.batch(BATCH)))
    served = served_by(tmp_path, given)
    np.testing.assert_allclose(served["items"], fitted.items(given["id"]), atol=1e-5)
    np.testing.assert_allclose(served["queries"], fitted.queries(given["x"]), atol=1e-5)


class Highest(tf_keras.metrics.Metric):
    def __init__(self, name="highest", dtype=None):
        super().__init__(name, dtype)
        self._highest = self.add_weight("highest", initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self._highest.assign(tf.maximum(self._highest, tf.reduce_max(y_pred)))

    def result(self):
        return self._highest


def test_a_metric_that_is_no_sum_over_the_batches_is_left_out_by_name(messages):
    base = network(tf_keras)
    model = tf_keras.Model(
        base.input, [base.output, tf_keras.layers.Dense(1, name="b")(base.output)]
    )
    model.compile("sgd", "mse", ["mae", Highest()])
    source = trainer.ArraySource(FEATURES, {"last": LABELS, "b": LABELS})
    names = Inventory(trainer.KerasModel(model), describe(source), 0).metric_names
    assert names == ["loss", "last_loss", "b_loss", "last_mae", "b_mae"]
    assert "'last_highest' is not reported" in messages.text


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_dropout_differs_between_batches_and_repeats_after_a_restart(tmp_path, version):
    version = VERSIONS[version]

    class Dropping(version.Model):
        def __init__(self):
            super().__init__()
            self.drop = version.layers.Dropout(0.5)
            self.kept = self.add_weight(name="kept", shape=[40], initializer="zeros")

        def call(self, inputs, training=False):
            return self.drop(tf.ones([40]), training=training) * self.kept * inputs[:, :1] ** 0

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = -tf.reduce_sum(self(data[0], training=True)[0]) / 2
            self.optimizer.apply_gradients([(tape.gradient(loss, self.kept), self.kept)])
            return {"loss": loss}

    def times_kept(folder, *stops):
        for steps in stops:
            model = trainer.KerasModel(Dropping, features="x")
            job = {"train_data": trainer.ArraySource(FEATURES, LABELS), "max_steps": steps}
            jobs.train(folder, model=model, optimizer=trainer.SGD(1.0), epochs=None, **job)
        return jobs.weights(folder)["kept"]

    found = times_kept(tmp_path / "whole", 8)
    assert len({*found}) > 3 and 2 < found.mean() < 6
    np.testing.assert_array_equal(times_kept(tmp_path / "resumed", 3, 8), found)


def stepping(version, step):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self(data[0]))
        weights = self.trainable_weights
        step(self, list(zip(tape.gradient(loss, weights), weights, strict=True)))
        return {"loss": loss}

    return network(version, type("Stepping", (version.Model,), {"train_step": train_step}))


def twice(model, pairs):
    model.optimizer.apply_gradients(pairs[:1])
    model.optimizer.apply_gradients(pairs[1:])


def by_hand(model, pairs):
    model.optimizer.apply_gradients(pairs)
    pairs[-1][1].assign_sub(pairs[-1][0])


LOOSE = tf.Variable(2.0)


def by_a_loose_variable(model, pairs):
    model.optimizer.apply_gradients([(pairs[-1][0] * LOOSE, pairs[-1][1])])


def with_a_teacher(model, pairs):
    model.optimizer.apply_gradients(pairs)
    model.get_layer("norm").moving_mean.assign(pairs[-2][1][:3, 0])


def with_a_falling_rate(model, pairs):
    model.optimizer.apply_gradients(pairs)
    LOOSE.assign(LOOSE * 0.9)


REFUSED = [
    (version, *case)
    for version in VERSIONS
    for case in [
        (with_a_teacher, "reads 'last/kernel' after it has applied"),
        (with_a_falling_rate, "assigns to a variable that the trainer does not hold"),
        (twice, "applies gradients twice"),
        (by_hand, "assigns to 'last/bias', which the optimizer trains"),
        (lambda model, pairs: None, "gives self.optimizer no gradients"),
        (by_a_loose_variable, "which the trainer does not hold"),
    ]
]


@pytest.mark.parametrize(("version", "step", "message"), slow_but(REFUSED[::5], REFUSED))
def test_a_step_that_cannot_be_honoured_is_refused(version, step, message):
    with pytest.raises(trainer.ConfigError, match=message):
        tables_of(lambda: stepping(VERSIONS[version], step))
