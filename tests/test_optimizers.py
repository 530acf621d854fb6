"""The update rules, dense and sparse, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs

RANDOM = np.random.default_rng(1)
X, Y = RANDOM.normal(size=(12, 3)).astype("f"), RANDOM.normal(size=12).astype("f")
IDS = np.array([0, 1, 1, 3, 3, 3, 0, 4, 4, 1, 0, 3])
FIRST = {"w": RANDOM.normal(size=3).astype("f"), "table": RANDOM.normal(size=6).astype("f")}
USED = {"w": np.arange(3), "table": np.unique(IDS)}


class Linear(trainer.Model):
    def forward(self, features, context):
        w, table = (tf.compat.v1.get_variable(n, initializer=v) for n, v in FIRST.items())
        return {"y": tf.linalg.matvec(features["x"], w) + tf.gather(table, features["id"])}

    def loss(self, outputs, labels):
        return tf.square(outputs["y"] - labels)


def sgd(w, g, state, rate, step):
    return w - rate * g


def momentum(w, g, state, rate, step):
    state["v"] = 0.9 * state.get("v", 0) + g
    return w - rate * state["v"]


def nesterov(w, g, state, rate, step):
    momentum(w, g, state, rate, step)
    return w - rate * (g + 0.9 * state["v"])


def adagrad(w, g, state, rate, step):
    state["s"] = state.get("s", 0.1) + g * g
    return w - rate * g / np.sqrt(state["s"])


def adam(w, g, state, rate, step):
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    return w - rate * np.sqrt(1 - 0.999 ** (step + 1)) / (1 - 0.9 ** (step + 1)) * m / (
        v**0.5 + 1e-7
    )


def ftrl(w, g, state, rate, step):
    before = state.get("n", 0.1)
    n = state["n"] = before + g * g
    z = state["z"] = state.get("z", 0) + g - (n**0.5 - before**0.5) / rate * w
    return np.where(abs(z) > 0.05, (np.sign(z) * 0.05 - z) / (n**0.5 / rate + 2 * 0.1), 0)


def expected(rule, rates, decay=0, clip=lambda gradients: gradients):
    weights = {name: value.astype(float) for name, value in FIRST.items()}
    states = {name: {} for name in weights}
    for step, rate in enumerate(rates):
        errors = 2 * (X @ weights["w"] + weights["table"][IDS] - Y) / len(Y)
        gradients = clip({"w": X.T @ errors, "table": np.bincount(IDS, errors, 6)})
        for name, rows in USED.items():
            decayed = weights[name][rows] * (1 - rate * decay)
            weights[name][rows] = rule(decayed, gradients[name][rows], states[name], rate, step)
    return weights


def check(folder, optimizer, weights):
    source = trainer.ArraySource({"x": X, "id": IDS}, Y)
    jobs.train(folder, model=Linear(), train_data=source, optimizer=optimizer, max_steps=6)
    found = jobs.weights(folder)
    jobs.assert_same_weights({name: found[name] for name in weights}, weights, 2e-5)


@pytest.mark.parametrize(
    ("optimizer", "rule"),
    [
        (trainer.SGD(0.1), sgd),
        (trainer.Momentum(0.1), momentum),
        (trainer.Momentum(0.1, nesterov=True), nesterov),
        (trainer.Adagrad(0.1), adagrad),
        (trainer.Adam(0.1), adam),
        (trainer.Ftrl(0.1, l1=0.05, l2=0.1), ftrl),
    ],
)
def test_update_rule(tmp_path, optimizer, rule):
    check(tmp_path, optimizer, expected(rule, [0.1] * 6))


def test_clipping_and_weight_decay(tmp_path):
    def clip(gradients):
        gradients = {name: np.clip(value, -0.6, 0.6) for name, value in gradients.items()}
        norm = np.linalg.norm(np.hstack(list(gradients.values())))
        return {name: value * min(1, 0.5 / norm) for name, value in gradients.items()}

    optimizer = trainer.SGD(0.1, clip_value=0.6, clip_norm=0.5, weight_decay=0.3)
    check(tmp_path, optimizer, expected(sgd, [0.1] * 6, 0.3, clip))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (trainer.PiecewiseConstant([2, 5], [0.1, 0.2, 0.05]), [0.1, 0.1, 0.2, 0.2, 0.2, 0.05]),
        (trainer.ExponentialDecay(0.2, 2, 0.5), 0.2 * 0.5 ** (np.arange(6) / 2)),
        (trainer.CosineDecay(0.2, 5, warmup_steps=2), [0.1, 0.2, 0.2, 0.15, 0.05, 0]),
    ],
)
def test_schedule(tmp_path, schedule, rates):
    check(tmp_path, trainer.SGD(schedule), expected(sgd, rates))
