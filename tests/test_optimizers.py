"""The optimizers, dense and sparse, against NumPy."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs

RANDOM = np.random.default_rng(1)
X, Y = RANDOM.normal(size=(12, 3)).astype("f"), RANDOM.normal(size=12).astype("f")
IDS = np.array([0, 1, 1, 3, 3, 3, 0, 4, 4, 1, 0, 3])
FIRST = {"w": RANDOM.normal(size=3).astype("f"), "table": RANDOM.normal(size=(6, 2)).astype("f")}
MIX = np.array([1, -0.5], "f")
USED = {"w": np.arange(3), "table": np.unique(IDS)}


class Linear(trainer.Model):
    def forward(self, features, context):
        w, table = (tf.compat.v1.get_variable(n, initializer=v) for n, v in FIRST.items())
        rows = tf.gather(table, features["id"])
        return {"y": tf.linalg.matvec(features["x"], w) + tf.linalg.matvec(rows, MIX)}

    def loss(self, outputs, labels):
        return tf.square(outputs["y"] - labels)


class Plain(trainer.Adam):
    def update(self, weights, gradient, slots, rate, step):
        return weights - rate * gradient, slots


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


def rmsprop(w, g, state, rate, step, momentum=0.0):
    state["s"] = 0.9 * state.get("s", 0) + 0.1 * g * g
    state["m"] = momentum * state.get("m", 0) + rate * g / np.sqrt(state["s"] + 1e-7)
    return w - state["m"]


def row_wise(w, g, state, rate, step):
    state["s"] = state.get("s", 0.1) + (np.mean(g * g, 1, keepdims=True) if g.ndim > 1 else g * g)
    return w - rate * g / np.sqrt(state["s"])


def signed_mean(w, g, state, rate, step):
    state["total"] = state.get("total", 0.5) + g / abs(g)
    return w - rate * state["total"] / (step + 1)


def expected(rule, rates, decay=0, clip=lambda gradients: gradients, first=FIRST):
    rules = rule if isinstance(rule, dict) else dict.fromkeys(FIRST, rule)
    weights = {name: value.astype(float) for name, value in first.items()}
    states = {name: {} for name in weights}
    for step, rate in enumerate(rates):
        errors = 2 * (X @ weights["w"] + weights["table"][IDS] @ MIX - Y) / len(Y)
        gradients = clip({"w": X.T @ errors, "table": np.outer(np.bincount(IDS, errors, 6), MIX)})
        for name, rows in USED.items():
            decayed = weights[name][rows] * (1 - rate * decay)
            weights[name][rows] = rules[name](
                decayed, gradients[name][rows], states[name], rate, step
            )
    return weights


def check(folder, optimizer, weights, steps=6):
    source = trainer.ArraySource({"x": X, "id": IDS}, Y)
    jobs.train(folder, model=Linear(), train_data=source, optimizer=optimizer, max_steps=steps)
    found = jobs.weights(folder)
    jobs.assert_same_weights({name: found[name] for name in weights}, weights, 2e-5)


def clipped(gradients):
    gradients = {name: np.clip(value, -0.6, 0.6) for name, value in gradients.items()}
    norm = np.linalg.norm(np.hstack([value.ravel() for value in gradients.values()]))
    return {name: value * min(1, 0.5 / norm) for name, value in gradients.items()}


RATES = [0.1] * 6
# Each optimizer, or one for each variable, and the arguments of `expected`.
CASES = {
    "sgd": (trainer.SGD(0.1), sgd, RATES),
    "momentum": (trainer.Momentum(0.1), momentum, RATES),
    "nesterov": (trainer.Momentum(0.1, nesterov=True), nesterov, RATES),
    "adagrad": (trainer.Adagrad(0.1), adagrad, RATES),
    "row_wise": (trainer.Adagrad(0.1, row_wise=True), row_wise, RATES),
    "rmsprop": (trainer.RMSProp(0.1), rmsprop, RATES),
    "rmsprop_momentum": (
        trainer.RMSProp(0.1, momentum=0.5),
        functools.partial(rmsprop, momentum=0.5),
        RATES,
    ),
    "own": (jobs.SignedMean(0.1), signed_mean, RATES),
    "subclass": (Plain(0.1), sgd, RATES),
    "two": (
        {"w$": trainer.Ftrl(0.1, l1=0.05, l2=0.1), "": trainer.Adam(0.1)},
        {"w": ftrl, "table": adam},
        RATES,
    ),
    "adam": (trainer.Adam(0.1), adam, RATES),
    "ftrl": (trainer.Ftrl(0.1, l1=0.05, l2=0.1), ftrl, RATES),
    "clipped": (
        trainer.SGD(0.1, clip_value=0.6, clip_norm=0.5, weight_decay=0.3),
        sgd,
        RATES,
        0.3,
        clipped,
    ),
    "piecewise": (
        trainer.SGD(trainer.PiecewiseConstant([2, 5], [0.1, 0.2, 0.05])),
        sgd,
        [0.1, 0.1, 0.2, 0.2, 0.2, 0.05],
    ),
    "exponential": (
        trainer.SGD(trainer.ExponentialDecay(0.2, 2, 0.5)),
        sgd,
        0.2 * 0.5 ** (np.arange(6) / 2),
    ),
    "cosine": (
        trainer.SGD(trainer.CosineDecay(0.2, 5, warmup_steps=2)),
        sgd,
        [0.1, 0.2, 0.2, 0.15, 0.05, 0],
    ),
}


class SideBySide(trainer.Model):
    """A Linear for each case. They share no variable, so each trains as it would alone."""

    def forward(self, features, context):
        outputs = {}
        for case in CASES:
            with tf.compat.v1.variable_scope(case):
                outputs[case] = Linear().forward(features, context)["y"]
        return outputs

    def loss(self, outputs, labels):
        return sum(tf.square(output - labels) for output in outputs.values())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, optimizers = tmp_path_factory.mktemp("optimizers"), {}
    for case, (given, *_) in CASES.items():
        by_pattern = given if isinstance(given, dict) else {"": given}
        optimizers |= {f"^{case}/{pattern}": each for pattern, each in by_pattern.items()}
    source = trainer.ArraySource({"x": X, "id": IDS}, Y)
    jobs.train(folder, model=SideBySide(), train_data=source, optimizer=optimizers, max_steps=6)
    return jobs.weights(folder)


@pytest.mark.parametrize("case", CASES)
def test_update_rule(trained, case):
    found = {name: trained[f"{case}/{name}"] for name in FIRST}
    jobs.assert_same_weights(found, expected(*CASES[case][1:]), 2e-5)


@pytest.mark.slow
def test_slots_count_steps_from_when_they_began(tmp_path):
    check(tmp_path, trainer.SGD(0.1), before := expected(sgd, [0.1] * 6))
    for steps in (2, 5):
        check(tmp_path, trainer.Adam(0.1), expected(adam, [0.1] * steps, first=before), 6 + steps)


class Forgetful(jobs.SignedMean):
    def update(self, weights, gradient, slots, rate, step):
        return weights - rate * gradient


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"^w$": trainer.SGD()}, r"matches the variables \['table'\]"),
        ({"": trainer.SGD(), "^w$": trainer.Adam()}, r"pattern '\^w\$' trains no variable"),
        ({"^w$": trainer.Adagrad(row_wise=True), "": trainer.SGD()}, "row_wise is for tables"),
        ({"(": trainer.SGD()}, "regular expressions"),
        ({"": trainer.SGD}, "parentheses included"),
        (Forgetful(), r"Forgetful.update returned .* slots \['total'\]"),
    ],
)
def test_a_mistake_is_refused_with_the_remedy(tmp_path, optimizer, message):
    with pytest.raises(trainer.ConfigError, match=message):
        check(tmp_path, optimizer, {})


@pytest.mark.slow
@pytest.mark.parametrize("is_warm_start", [True, False])
def test_ftrl_keeps_weights_that_were_trained_before_it(tmp_path, is_warm_start):
    jobs.train(tmp_path / "run", max_steps=20)
    before = jobs.weights(tmp_path / "run")
    folder, start = (
        (tmp_path / "new", tmp_path / "run") if is_warm_start else (tmp_path / "run", None)
    )
    ftrl = trainer.Ftrl(1e-5, l1=0.1, l2=0.1)
    for steps in (21, 24):
        jobs.train(folder, optimizer=ftrl, warm_start=start, max_steps=steps)
    for name in ("first", "table"):
        np.testing.assert_allclose(jobs.weights(folder)[name], before[name], 0, 1e-3)


def ftrl_steps(optimizer, gradients):
    weights, slots = tf.constant(FIRST["w"]), {"Ftrl": tf.fill([3], 0.1), "Ftrl_1": tf.zeros(3)}
    for step, gradient in enumerate(gradients):
        rate = optimizer.rate_at(tf.constant(step, tf.int64))
        weights, slots = optimizer.update(weights, gradient(weights), slots, rate, step)
        yield weights, slots


@pytest.mark.parametrize("l1", [0.0, 0.05])
@pytest.mark.parametrize(
    "rate",
    [
        trainer.CosineDecay(0.5, 60),
        trainer.ExponentialDecay(2.0, 10, 0.3),
        trainer.PiecewiseConstant([30, 40], [0.5, 0.0, 1e-4]),
    ],
)
def test_ftrl_keeps_its_weights_as_the_rate_falls(rate, l1):
    best = np.array([2, -1, 0], "f")
    *_, (weights, _) = ftrl_steps(trainer.Ftrl(rate, l1=l1), [lambda w: w - best] * 70)
    np.testing.assert_allclose(weights, best, atol=0.2)


def test_ftrl_at_a_constant_rate_has_tensorflows_own_slots():
    gradients = RANDOM.normal(size=(20, 3)).astype("f")
    state = [tf.Variable(value) for value in (FIRST["w"], tf.fill([3], 0.1), tf.zeros(3))]
    steps = ftrl_steps(trainer.Ftrl(0.1, l1=0.5, l2=0.1), [lambda _, g=g: g for g in gradients])
    for gradient, (weights, slots) in zip(gradients, steps, strict=True):
        handles = dict(zip(("var", "accum", "linear"), (v.handle for v in state), strict=True))
        tf.raw_ops.ResourceApplyFtrl(
            **handles, grad=gradient, lr=0.1, l1=0.5, l2=0.1, lr_power=-0.5
        )
        np.testing.assert_allclose([weights, *slots.values()], state, 1e-4, 1e-6)
