"""Random ops, wherever they are: new in each step and on each worker, and the same on resume."""

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs
from trainer.tracing.determinism import DeterminismPass

v1 = tf.compat.v1
STEPS = 6


def uniform():
    return tf.random.uniform([])


@tf.function
def traced(x):
    return x * tf.reduce_sum(tf.nn.dropout(tf.range(50.0) ** 0.5, 0.5))


def looped(x):
    """The gradient is the difference of two turns' draws."""
    body = lambda turn, total: (turn + 1, x * uniform() - total)  # noqa: E731
    return tf.while_loop(lambda turn, _: turn < 2, body, (0, 0.0))[1]


@tf.custom_gradient
def noisy_gradient(x):
    return x, lambda gradient: gradient * uniform()


def sampled_softmax(x):
    weights, inputs = (
        tf.range(999.0)[:, None] / 999,
        tf.reshape(1 + x - tf.stop_gradient(x), [1, 1]),
    )
    return tf.nn.sampled_softmax_loss(weights, tf.zeros(999), tf.constant([[1]]), inputs, 5, 999)[0]


# The gradient of each, for x, depends on what it draws and not on x.
CALLS = {
    "function": traced,
    "function_again": traced,
    "cond": lambda x: tf.cond(x < 1e9, lambda: x * uniform(), lambda: x),
    "case": lambda x: tf.switch_case(tf.cast(x < 1e9, tf.int32), [lambda: x, lambda: traced(x)]),
    "loop": looped,
    "nested": tf.function(lambda x: tf.cond(x < 1e9, lambda: looped(traced(x)), lambda: x)),
    "map": lambda x: tf.reduce_sum(
        tf.map_fn(lambda sign: sign * x * uniform(), tf.constant([1.0, -1]))
    ),
    "compiled": tf.function(lambda x: x * uniform(), jit_compile=True),
}
DRAWS = CALLS | {
    "gradient": noisy_gradient,
    "shuffle": lambda x: x * tf.reduce_sum(tf.random.shuffle(tf.range(50.0))[:9] ** 0.5),
    "gamma": lambda x: x * tf.random.gamma([], 2.0),
    "poisson": lambda x: x * tf.reduce_sum(tf.random.poisson([9], 50.0) ** 0.5),
    "sampled_softmax": sampled_softmax,
}


@gin.configurable
class Drawing(trainer.Model):
    """Each step leaves its draws in its own entry of each variable."""

    def forward(self, features, context):
        step, total = tf.one_hot(context.step, STEPS), 0.0
        for name, draw in DRAWS.items():
            record = v1.get_variable(name, [STEPS], initializer=v1.zeros_initializer())
            total += draw(tf.reduce_sum(record * step))
        calls = v1.get_variable("calls", initializer=0.0, trainable=False)
        if context.training:
            count = tf.function(lambda: calls.assign_add(1 + 0 * uniform()))
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, count())
        return {"total": total + 0 * features["x"][:, 0]}

    def loss(self, outputs, labels):
        return outputs["total"]


def records(folder):
    weights = jobs.weights(folder)
    return np.array([weights[name] for name in DRAWS])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    jobs.train(folder, model=Drawing(), max_steps=STEPS)
    return folder


@pytest.mark.slow
def test_every_draw_is_new_and_a_resume_repeats_it(whole, tmp_path):
    found = records(whole)
    assert found.all() and len(np.unique(found)) == found.size
    assert jobs.weights(whole)["calls"] == STEPS
    for steps in (2, STEPS):
        jobs.train(tmp_path, model=Drawing(), max_steps=steps)
    assert (records(tmp_path) == found).all()


@pytest.mark.slow
def test_each_worker_draws_its_own(whole, shell, tmp_path):
    flags = jobs.flags(max_steps=STEPS, model="@Drawing()")
    flags.append("--gin_bindings=import tests.tracing.test_random_ops")
    shell.run("launch", "--workers=2", "--ps=0", *flags)
    # The first worker draws what one process does, and the second what a second turn does.
    jobs.train(tmp_path / "turns", model=Drawing(), max_steps=STEPS, accumulation_steps=2)
    np.testing.assert_allclose(records(shell.train_dir), records(tmp_path / "turns"), 1e-5, 1e-8)
    assert (records(shell.train_dir) != records(whole)).all()


def run(build, seeds=(1,)):
    with tf.Graph().as_default(), v1.Session() as session:
        seed, determinism = v1.placeholder(tf.int64, []), DeterminismPass()
        results = [tf.identity(each) for each in tf.nest.flatten(build())]
        determinism.apply(results, lambda name: tf.stack([seed, int(name.split()[-1])]))
        return [session.run(results, {seed: each}) for each in seeds]


def bounded_normal():
    bounds = {"means": [0.0, 9], "stdevs": [1.0, 2], "minvals": [-1.0, 8], "maxvals": [3.0, 20]}
    return tf.transpose(tf.raw_ops.ParameterizedTruncatedNormal(shape=[2, 9000], **bounds))


@pytest.mark.parametrize(
    "build",
    [
        lambda: tf.random.gamma([9000], [0.5, 7.0], 2.0),
        lambda: tf.random.poisson([9000], [0.5, 7.0]),
        bounded_normal,
    ],
)
def test_a_draw_keeps_its_distribution(build):
    (found,), (again,), (other,) = run(build, (1, 1, 2))
    assert (found == again).all() and (found != other).any()
    tf.random.set_seed(0)
    expected = build().numpy()
    tf.random.set_seed(None)
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(found, 0), statistic(expected, 0), 0.06, 0.03)


@pytest.mark.parametrize("unique", [False, True])
@pytest.mark.parametrize(
    ("sampler", "settings"),
    [
        (tf.random.uniform_candidate_sampler, {}),
        (tf.random.log_uniform_candidate_sampler, {}),
        (
            tf.random.fixed_unigram_candidate_sampler,
            {"unigrams": [9, 1, 4, 30, 2, 2, 7], "distortion": 0.75, "num_reserved_ids": 1},
        ),
    ],
)
def test_a_sampler_gives_tensorflows_classes_and_counts(sampler, settings, unique):
    def build():
        return sampler(tf.range(8, dtype=tf.int64)[None], 8, 4, unique, 8, seed=1, **settings)

    found = run(build, range(1000))
    with tf.Graph().as_default(), v1.Session() as session:
        own = list(build())
        expected = [session.run(own) for _ in found]
    for classes, true_counts, counts in found:
        assert (true_counts[0, classes] == counts).all() and (len(set(classes)) == 4 or not unique)
    for summary in (lambda each: np.bincount(each[0], minlength=8), lambda each: each[1][0]):
        means = [np.mean(list(map(summary, runs)), 0) for runs in (found, expected)]
        np.testing.assert_allclose(*means, atol=0.1)


def test_calls_and_loops_draw_anew_from_the_seed():
    first, again, other = run(
        lambda: [draw(tf.constant(1.0)) for draw in CALLS.values()], (1, 1, 2)
    )
    assert first == again and len({*first, *other}) == 2 * len(CALLS)


def test_ops_that_are_given_one_seed_draw_alike():
    def build():
        box = tf.image.sample_distorted_bounding_box([99, 99, 3], [[[0, 0, 1, 1.0]]])[1]
        return [*(tf.random.shuffle(tf.range(30), seed) for seed in (3, 3, 4)), box]

    (first, same, other, box), (later, *_, later_box) = run(build, (1, 2))
    assert sorted(first) == list(range(30)) and (first == same).all()
    assert (first != other).any() and (first != later).any() and (box != later_box).any()


def test_an_op_that_cannot_repeat_is_refused(tmp_path):
    class Learning(jobs.Witness):
        def forward(self, features, context):
            sampler, first = tf.random.learned_unigram_candidate_sampler, [[1]]
            noise = tf.function(lambda: sampler(first, 1, 4, True, 9).sampled_expected_count)()
            return super().forward({**features, "x": features["x"] + noise}, context)

    with pytest.raises(trainer.ConfigError, match="Use fixed_unigram_candidate_sampler"):
        jobs.train(tmp_path, model=Learning())


@pytest.mark.slow
def test_noise_in_an_optimizer_and_in_a_traced_keras_layer_repeats(tmp_path):
    class Langevin(trainer.Optimizer):
        def update(self, weights, gradient, slots, rate, step):
            return weights - rate * (gradient + tf.random.normal(tf.shape(weights))), slots

    unlisted = keras.random.SeedGenerator(1)

    class Traced(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.dropout = keras.layers.Dense(1), keras.layers.Dropout(0.5)

        def call(self, x, training=False):
            return self.inner(x + keras.random.normal([4], seed=unlisted))

        @tf.function
        def inner(self, x):
            return self.dense(self.dropout(x, training=True))

    def train(folder, steps):
        model = trainer.KerasModel(Traced, loss="mse", features=["x"])
        jobs.train(folder, model=model, optimizer=Langevin(0.01), max_steps=steps, towers=2)
        return jobs.weights(folder)

    train(tmp_path / "parts", 2)
    jobs.assert_same_weights(train(tmp_path / "parts", 5), train(tmp_path / "whole", 5))
