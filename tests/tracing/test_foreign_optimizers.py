"""Keras's and tf.compat.v1's optimizers compute in the trainer what they compute by themselves."""

import re

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import trainer
from tests.support import jobs
from tests.support.marks import slow
from trainer.sources.bound import describe
from trainer.tracing.foreign_optimizers import as_optimizer
from trainer.tracing.inventory import Inventory
from trainer.tracing.optimizer_assignment import OptimizerAssignment

v1 = tf.compat.v1
three, two, legacy = keras.optimizers, tf_keras.optimizers, tf_keras.optimizers.legacy
BATCH, STEPS = 8, 6
RANDOM = np.random.default_rng(0)
FIRST = {
    name: RANDOM.normal(0, 0.5, shape).astype("f")
    for name, shape in {"table": (12, 3), "kernel": (4, 3), "bias": (3,), "scale": ()}.items()
}


@gin.configurable
class InOrder(jobs.Rows):
    def read_locality(self):
        return trainer.sources.base.Locality(shuffle=False)


def predict(weights, features):
    rows = tf.gather(weights["table"], features["row"] // 3 % 12)
    hidden = tf.tanh(features["x"] @ weights["kernel"] + weights["bias"] + rows)
    return tf.reduce_sum(hidden, 1) * weights["scale"]


@gin.configurable
class Given(trainer.Model):
    def forward(self, features, context):
        weights = {name: v1.get_variable(name, initializer=each) for name, each in FIRST.items()}
        return {"value": predict(weights, features)}

    def loss(self, outputs, labels):
        return tf.square(outputs["value"] - labels)


def falling(module=three):
    return module.schedules.ExponentialDecay(0.1, 2, 0.5)


def sparing_bias(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


# For each: how to make it, and whether its table is "lazy", has "every row" changed, or is "dense".
OPTIMIZERS = {
    "3 sgd": (lambda: three.SGD(three.schedules.PiecewiseConstantDecay([1], [0.1, 0.3])), "lazy"),
    "3 sgd decay": (lambda: three.SGD(0.1, weight_decay=0.5), "every row"),
    "3 nesterov": (lambda: three.SGD(falling(), 0.9, nesterov=True), "every row"),
    "3 adagrad": (lambda: three.Adagrad(0.1, 0.0, 0.01), "lazy"),
    "3 rmsprop": (lambda: three.RMSprop(falling(), 0.8, 0.5, 0.01), "every row"),
    "3 adam": (lambda: three.Adam(three.schedules.CosineDecay(0.1, 9), 0.8), "every row"),
    "3 adamw": (lambda: sparing_bias(three.AdamW(0.1, 0.3)), "every row"),
    "3 ftrl": (lambda: three.Ftrl(0.1, -0.5, 0.2, 0.05, 0.1), "every row"),
    "3 nadam": (lambda: three.Nadam(falling()), "every row"),
    "3 lamb": (lambda: three.Lamb(0.1), "dense"),
    "3 clipnorm": (lambda: three.Adam(0.1, clipnorm=0.1), "dense"),
    "3 accumulating": (lambda: three.SGD(0.1, gradient_accumulation_steps=2), "dense"),
    "2 adam": (lambda: two.Adam(falling(two)), "every row"),
    "2 adagrad": (lambda: two.Adagrad(0.1), "lazy"),
    "2 global_clipnorm": (lambda: two.Adagrad(0.1, global_clipnorm=0.1), "dense"),
    "legacy adam": (lambda: legacy.Adam(0.1), "every row"),
    "legacy nadam": (lambda: legacy.Nadam(0.1), "every row"),
    "legacy ftrl": (lambda: legacy.Ftrl(falling(two)), "lazy"),
    "v1 sgd": (lambda: v1.train.GradientDescentOptimizer(0.1), "lazy"),
    "v1 momentum": (lambda: v1.train.MomentumOptimizer(0.1, 0.9), "lazy"),
    "v1 adam": (lambda: v1.train.AdamOptimizer(0.1), "every row"),
    "v1 rmsprop": (lambda: v1.train.RMSPropOptimizer(0.1, centered=True), "lazy"),
    "v1 adadelta": (lambda: v1.train.AdadeltaOptimizer(1.0), "lazy"),
}
QUICK = ("3 nadam", "2 global_clipnorm", "v1 adam")


@gin.configurable
def foreign(name):
    return OPTIMIZERS[name][0]()


def by_itself(optimizer):
    is_keras_3 = isinstance(optimizer, three.Optimizer)
    kind = keras.Variable if is_keras_3 else tf.Variable
    variables = {name: kind(each, name=name) for name, each in FIRST.items()}
    weights = {name: each.value if is_keras_3 else each for name, each in variables.items()}
    for step in range(STEPS):
        features, labels = jobs.Rows().read(np.arange(BATCH) + step * BATCH)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(predict(weights, features) - labels))
        gradients = tape.gradient(loss, list(weights.values()))
        # Keras 3 would square each of a repeated row's gradients by itself.
        gradients = map(tf.convert_to_tensor, gradients) if is_keras_3 else gradients
        optimizer.apply_gradients(list(zip(gradients, variables.values(), strict=True)))
    return {name: each.numpy() for name, each in weights.items()}


def assert_as(optimizer, folder):
    found = jobs.weights(folder)
    for name, expected in by_itself(optimizer).items():
        np.testing.assert_allclose(found[name], expected, atol=2e-5, err_msg=name)


def train(folder, optimizer, steps=STEPS, **settings):
    job = {"model": Given(), "train_data": InOrder(), "batch_size": BATCH, "max_steps": steps}
    jobs.train(folder, optimizer=optimizer, **job | settings)


@pytest.mark.parametrize("name", [each if each in QUICK else slow(each) for each in OPTIMIZERS])
def test_the_weights_are_the_optimizers_own_through_a_resume(tmp_path, name):
    specs = Inventory(Given(), describe(InOrder()), 0).specs
    assignment = OptimizerAssignment(specs, {re.compile(""): as_optimizer(foreign(name))})
    found = "dense"
    if assignment.specs[0].is_embedding:
        found = "lazy" if assignment.optimizations({})["table"].optimizer.lazy else "every row"
    assert found == OPTIMIZERS[name][1]
    for steps in (3, STEPS):
        train(tmp_path, foreign(name), steps)
    assert_as(foreign(name), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "workers", "ps"),
    [
        ("v1 adam", "sync", 2, 2),
        ("2 global_clipnorm", "sync", 2, 2),
        ("2 global_clipnorm", "allreduce", 2, 0),
        ("v1 adam", "hybrid", 2, 2),
        ("2 global_clipnorm", "hybrid", 2, 1),
        ("legacy nadam", "async", 1, 2),
    ],
)
def test_in_every_mode(shell, name, mode, workers, ps):
    flags = jobs.flags(mode=mode, max_steps=STEPS, batch_size=BATCH, optimizer="@foreign()")
    flags += [f"--gin_bindings=import {__name__}", f"--gin.foreign.name='{name}'"]
    flags += ["--gin.Trainer.model=@Given()", "--gin.Trainer.train_data=@InOrder()"]
    shell.run("launch", f"--workers={workers}", f"--ps={ps}", *flags)
    assert_as(foreign(name), shell.train_dir)


def test_adam_that_is_not_lazy_is_tensorflows(tmp_path):
    train(tmp_path, trainer.Adam(0.1, epsilon=1e-8, lazy=False), delta_secs=0.001)
    assert_as(v1.train.AdamOptimizer(0.1), tmp_path)


@pytest.mark.slow
def test_a_rate_may_follow_the_global_step_and_change_on_a_resume(tmp_path):
    def rate():
        return tf.where(v1.train.get_global_step() < 3, 0.1, 0.03)

    train(tmp_path / "scheduled", v1.train.GradientDescentOptimizer(rate))
    for steps, each in ((3, 0.1), (STEPS, 0.03)):
        train(tmp_path / "resumed", two.SGD(each), steps)
    for folder in ("scheduled", "resumed"):
        assert_as(
            two.SGD(two.schedules.PiecewiseConstantDecay([2], [0.1, 0.03])), tmp_path / folder
        )


def test_what_cannot_be_computed_alike_is_refused(tmp_path):
    stepped = legacy.SGD()
    by_itself(stepped)
    for optimizer, words in [
        (three.Adam(use_ema=True), "use_ema"),
        (three.LossScaleOptimizer(three.SGD()), "inner_optimizer"),
        (stepped, "taken steps"),
    ]:
        with pytest.raises(trainer.ConfigError, match=words):
            train(tmp_path, optimizer)

    class Keyed(Given):
        def forward(self, features, context):
            return {"value": context.embedding("keyed", features["row"], 1)[:, 0]}

    with pytest.raises(trainer.ConfigError, match="keyed table 'keyed' would change"):
        train(tmp_path, trainer.Adam(lazy=False), model=Keyed())
