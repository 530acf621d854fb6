"""However a model lays out its lookups, a step equals that of plain TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs
from tests.support.marks import slow

v1 = tf.compat.v1
RANDOM = np.random.default_rng(0)
WIDTHS = {"a": 2, "b": 2, "c": 2, "wide": 3, "wider": 3}
FIRST = {name: RANDOM.normal(size=(5, width)).astype("f") for name, width in WIDTHS.items()}
IDS = {name: RANDOM.integers(5, size=16) for name in ("i", "j")}


@tf.RegisterGradient("Reversed")
def reversed_gradient(op, gradient):
    return -gradient


def reversing(vectors):
    with v1.get_default_graph().gradient_override_map({"Identity": "Reversed"}):
        return tf.identity(vectors)


def with_a_product(look):
    a, b = look("a", "i"), look("b", "j")
    return tf.concat([a, b, a * b, look("c", "i")], 1)


def twice(look):
    a = look("a", "i")
    return tf.concat([a, look("b", "i"), a], 1)


LAYOUTS = {
    "side by side": lambda look: tf.concat([look("a", "i"), look("b", "j"), look("a", "j")], 1),
    "two widths": lambda look: tf.concat(
        [look(name, "ij"[k % 2]) for k, name in enumerate(["a", "wide", "wider", "b", "c"])], -1
    ),
    "nested": lambda look: tf.concat(
        [tf.concat([look("a", "i"), look("b", "j")], 1), look("c", "j")], 1
    ),
    "end to end": lambda look: tf.reshape(tf.concat([look("a", "i"), look("b", "j")], 0), [-1, 4]),
    "a gradient of its own": lambda look: tf.concat([reversing(look("a", "i")), look("b", "j")], 1),
    "with a product": with_a_product,
    "twice": twice,
}


def losses(layout, table, ids):
    laid = layout(lambda name, column: tf.nn.embedding_lookup(table(name), ids[column]))
    return tf.sin(tf.reduce_sum(laid * np.arange(1, laid.shape[1] + 1, dtype="f"), 1))


def variable(name):
    return v1.get_variable(name, initializer=FIRST[name])


class Laid(trainer.Model):
    def __init__(self, layout):
        self._layout = layout

    def forward(self, features, context):
        return {"losses": losses(self._layout, variable, features)}

    def loss(self, outputs, labels):
        return outputs["losses"]


def take_a_step(folder, model, ids=IDS, **settings):
    data = trainer.ArraySource(ids, np.zeros(16))
    optimizer = trainer.SGD(1.0)
    return jobs.train(folder, model=model, train_data=data, optimizer=optimizer, **settings)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_step_equals_plain_tensorflow(tmp_path, name):
    # That layout couples rows, so there the order of a batch must not matter.
    ids = {column: np.full(16, k) for k, column in enumerate(IDS)} if name == "end to end" else IDS
    with tf.Graph().as_default(), v1.Session() as session:
        tables = {table: tf.constant(first) for table, first in FIRST.items()}
        loss = tf.reduce_mean(losses(LAYOUTS[name], tables.get, ids))
        gradients = zip(tables, tf.gradients(loss, list(tables.values())), strict=True)
        expected = session.run({t: tables[t] - g for t, g in gradients if g is not None})
    take_a_step(tmp_path, Laid(LAYOUTS[name]), ids)
    found = jobs.weights(tmp_path)
    jobs.assert_same_weights({table: found[table] for table in expected}, expected, 1e-5)


def failing(look):
    return tf.control_dependencies([tf.Assert(tf.reduce_all(look("c", "i") > 100), ["too small"])])


def checked_concat(look):
    a, b = look("a", "i"), look("b", "j")
    with failing(look):
        return tf.concat([a, b], 1)


def checked_lookup(look):
    with failing(look):
        return look("a", "i")


def checked_lookup_in_a_concat(look):
    return tf.concat([checked_lookup(look), look("b", "j")], 1)


class Keyed(Laid):
    def forward(self, features, context):
        laid = self._layout(lambda name, column: context.embedding(name, features[column], 2))
        return {"losses": tf.reduce_sum(laid, 1)}


@pytest.mark.parametrize("model", [Laid, slow(Keyed)])
@pytest.mark.parametrize("layout", [checked_concat, checked_lookup, checked_lookup_in_a_concat])
def test_a_check_that_comes_first_still_runs(tmp_path, model, layout):
    with pytest.raises(trainer.TrainerError, match="too small"):
        take_a_step(tmp_path, model(layout))


def test_a_hook_reads_a_lookup_that_the_step_reads_only_through_a_concat(tmp_path):
    def named(look):
        return tf.concat([tf.identity(look("a", "i"), "seen"), look("b", "j")], 1)

    class Reading(v1.train.SessionRunHook):
        def before_run(self, context):
            return v1.train.SessionRunArgs("seen:0")

        def after_run(self, context, values):
            self.seen = values.results

    hook = Reading()
    take_a_step(tmp_path, Laid(named), hooks=[hook])
    assert sorted(hook.seen.tolist()) == sorted(FIRST["a"][IDS["i"]].tolist())
