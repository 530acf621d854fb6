"""What people who write graph-mode TensorFlow put in a model."""

import functools
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import events, graph_job, jobs
from trainer.sources.bound import describe
from trainer.tracing.inventory import Inventory

v1 = tf.compat.v1
STEPS = 10


def classic(folder, dropout=0.0, **settings):
    folder.mkdir(exist_ok=True)
    model, rows = graph_job.Classic(graph_job.vocabulary(folder), dropout), graph_job.colours()
    job = {"model": model, "train_data": rows, "optimizer": trainer.Adam(0.05), "max_steps": STEPS}
    return jobs.train(folder / "run", summary_steps=4, **{**job, **settings})


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classic")
    return folder, classic(folder, eval_data=graph_job.colours(), export=True)


def assert_summaries(run):
    found = events.read(run)
    for tag in ("old/step", "new/step"):
        assert found[tag] == [(4, 3), (8, 7), (10, 9)]
    for tag in ("loss", "loss_1", "all_tags"):
        assert [step for step, _ in found[tag]] == [4, 8, 10]
    assert found["all_tags"][0][1][:, 2].sum() == 160 and found["all_tags"][0][1][0, 0] < 0
    assert events.read(run / "eval")["new/step"] == [(10, 10)]


def test_it_trains_evaluates_and_exports_with_its_vocabulary(one_process, tmp_path):
    folder, result = one_process
    weights = jobs.weights(folder / "run")
    assert (weights["rows"], weights["ticks"]) == (STEPS * 16, STEPS)
    np.testing.assert_allclose(weights["batch_normalization/moving_mean"], 5, atol=0.8)
    assert_summaries(folder / "run")
    moved = shutil.copytree(next(folder.glob("run/export/*")), tmp_path / "export")
    (folder / "words.txt").unlink()
    features, labels = graph_job.colours().read(np.arange(graph_job.ROWS))
    tags = tf.ragged.constant([row.tolist() for row in features["tags"]], tf.int64)
    served = tf.saved_model.load(str(moved))
    outputs = served.signatures["serving_default"](
        x=tf.constant(features["x"], tf.float32),
        word=tf.constant(features["word"]),
        tags=tags.to_tensor(),
        tags_length=tf.cast(tags.row_lengths(), tf.int32),
    )
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, outputs["logits"])
    assert np.mean(losses) == pytest.approx(result.metrics["loss"], rel=1e-5)
    assert result.metrics["loss"] < 0.2 and outputs["step"][0] == STEPS


def test_its_sparse_lookups_and_columns_are_embeddings(tmp_path):
    model = graph_job.Classic(graph_job.vocabulary(tmp_path))
    specs = Inventory(model, describe(graph_job.colours()), 0).specs
    assert {spec.name for spec in specs if spec.is_embedding} == {
        "input_layer/word_embedding/embedding_weights",
        "linear_model/word/weights",
        "tags",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "workers", "ps"),
    [("sync", 2, 2), ("allreduce", 2, 0), ("hybrid", 2, 1), ("async", 1, 1)],
)
def test_every_mode_agrees_with_one_process(shell, one_process, mode, workers, ps):
    flags = jobs.flags(mode=mode, max_steps=STEPS, summary_steps=4, optimizer="@Adam()")
    flags += ["--gin_bindings=import tests.support.graph_job", "--gin.Adam.learning_rate=0.05"]
    flags += jobs.flags(model="@Classic()", train_data="@colours()", eval_data="@colours()")[1:]
    flags.append(f"--gin.Classic.vocabulary={graph_job.vocabulary(shell.folder)}")
    shell.run("launch", f"--workers={workers}", f"--ps={ps}", *flags)
    found, expected = jobs.weights(shell.train_dir), jobs.weights(one_process[0] / "run")
    # Each worker takes the variance of its own rows.
    variances = [each.pop("batch_normalization/moving_variance") for each in (found, expected)]
    np.testing.assert_allclose(*variances, rtol=0.3)
    jobs.assert_same_weights(found, expected, 1e-4)
    assert_summaries(shell.train_dir)


@pytest.mark.slow
def test_stateful_dropout_repeats_after_a_restart_and_summaries_stay_clean(tmp_path):
    class Crash(trainer.Hook):
        def after_step(self, report):
            if report.step == 9:
                raise RuntimeError("crash")

    classic(tmp_path / "whole", 0.5)
    with pytest.raises(RuntimeError, match="crash"):
        classic(tmp_path / "parts", 0.5, hooks=[Crash()], checkpoint_steps=3)
    classic(tmp_path / "parts", 0.5)
    jobs.assert_same_weights(
        *(jobs.weights(tmp_path / name / "run") for name in ("whole", "parts"))
    )
    assert events.read(tmp_path / "parts/run")["old/step"] == [(4, 3), (8, 7), (10, 9)]


class Normalised(jobs.Witness):
    def forward(self, features, context):
        x = v1.layers.batch_normalization(
            features["x"] + 5, training=context.training, momentum=0.5
        )
        return super().forward({**features, "x": x}, context)


@pytest.mark.slow
def test_moving_averages_move_once_an_update_however_it_is_cut(tmp_path):
    job = {"train_data": jobs.Rows(96), "batch_size": 96, "max_steps": 3}
    jobs.train(tmp_path, model=Normalised(), accumulation_steps=2, towers=2, **job)
    mean = (jobs.Rows(96).x.mean(0) + 5) * (1 - 0.5**3)
    np.testing.assert_allclose(
        jobs.weights(tmp_path)["batch_normalization/moving_mean"], mean, 1e-5
    )


def test_frozen_statistics_stay(tmp_path):
    jobs.train(tmp_path, model=Normalised(), freeze="^batch_normalization/")
    found = jobs.weights(tmp_path)
    assert not found["batch_normalization/moving_mean"].any() and found["seen"].all()
    assert (found["batch_normalization/moving_variance"] == 1).all()


def test_a_statistic_that_is_not_finite_is_never_saved(tmp_path):
    class Exploding(jobs.Witness):
        def forward(self, features, context):
            peak = v1.get_variable("peak", initializer=1.0, trainable=False)
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, peak.assign(peak * 1e10))
            return super().forward(features, context)

    with pytest.raises(trainer.TrainerError, match="'peak' is not finite at step 4"):
        jobs.train(tmp_path, model=Exploding(), checkpoint_steps=2)
    assert jobs.weights(tmp_path)["global_step"] == 2


@pytest.mark.slow
def test_summaries_cost_other_steps_nothing(tmp_path):
    steps = []

    class Watched(jobs.Witness):
        def forward(self, features, context):
            noted = tf.numpy_function(lambda s: steps.append(s) or s, [context.step], tf.int64)
            tf.summary.scalar("new", tf.ensure_shape(noted, []))
            tf.cond(context.step > 0, lambda: tf.summary.scalar("nested", 1.0), lambda: False)
            return super().forward(features, context)

    jobs.train(tmp_path / "watched", model=Watched(), summary_steps=5, optimizer=trainer.Adam())
    assert steps == [4, 9, 14, 15]
    jobs.train(tmp_path / "plain", optimizer=trainer.Adam())
    jobs.assert_same_weights(jobs.weights(tmp_path / "watched"), jobs.weights(tmp_path / "plain"))


def test_each_building_has_its_own_collections_and_true_names(tmp_path):
    class Decayed(trainer.Model):
        def forward(self, features, context):
            with v1.variable_scope("layer"):
                w = v1.get_variable("w", initializer=np.ones(4, "f"))
                bias = v1.get_variable("bias", initializer=1.0)
            v1.add_to_collection("mine", tf.reduce_sum(features["x"] * 0 * w[None], 1) + 0 * bias)
            return {"w": w}

        def loss(self, outputs, labels):
            (zeros,) = v1.get_collection("mine")
            decayed = [v for v in v1.trainable_variables("layer") if not v.name.endswith("bias:0")]
            return zeros + tf.add_n([tf.nn.l2_loss(v) for v in decayed])

    jobs.train(tmp_path, model=Decayed(), optimizer=trainer.SGD(0.5), max_steps=2, towers=2)
    found = jobs.weights(tmp_path)
    assert (found["layer/w"].tolist(), found["layer/bias"]) == ([0.25] * 4, 1)


def test_pooled_lookups_match_tensorflows_own_gradient(tmp_path):
    first = np.random.default_rng(0).normal(size=(9, 2)).astype("f")
    ids = np.array([[1, 1, 4], [7, 4, 0], [2, 1, 1]])
    names = [f"{way}/{kind}" for way in ("sum", "mean", "sqrtn") for kind in ("plain", "weighted")]

    def losses(name, table, ids):
        sparse, (combiner, kind) = tf.sparse.from_dense(ids), name.split("/")
        weights = tf.cast(sparse, tf.float32) if kind == "weighted" else None
        return tf.reduce_sum(
            tf.nn.embedding_lookup_sparse(table, sparse, weights, combiner) ** 2, 1
        )

    class Pooled(trainer.Model):
        def forward(self, features, context):
            tables = {name: v1.get_variable(name, initializer=first) for name in names}
            return {name: losses(name, tables[name], features["ids"]) for name in names}

        def loss(self, outputs, labels):
            return sum(outputs.values())

    source = trainer.ArraySource({"ids": ids})
    assert all(spec.is_embedding for spec in Inventory(Pooled(), describe(source), 0).specs)
    jobs.train(tmp_path, model=Pooled(), train_data=source, optimizer=trainer.SGD(0.1))
    for name in names:
        with tf.GradientTape() as tape:
            tape.watch(table := tf.constant(first))
            loss = tf.reduce_mean(losses(name, table, ids))
        expected = first - 0.1 * tf.convert_to_tensor(tape.gradient(loss, table))
        np.testing.assert_allclose(jobs.weights(tmp_path)[name], expected, atol=1e-5)


def test_a_large_variable_that_is_gathered_from_yet_dense_is_reported(tmp_path, messages):
    class Penalised(jobs.Witness):
        def forward(self, features, context):
            table = v1.get_variable("big", [40_000, 8], regularizer=tf.nn.l2_loss)
            x = features["x"] + tf.gather(table, features["row"])[:, :4]
            return super().forward({**features, "x": x}, context)

    jobs.train(tmp_path, model=Penalised(), max_steps=1)
    assert "'big' is gathered from, but L2Loss (a L2Loss op) reads it whole" in messages.text


def loose_variable():
    return v1.Variable(1.0, collections=[], name="loose")


def counted():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    return table.lookup(tf.constant(1, tf.int64))


class Scale(tf.Module):
    def __init__(self):
        self.scale = tf.Variable(1.0)

    @tf.function
    def __call__(self):
        return self.scale * 2


def made_outside():
    return {
        "table": tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1.0]), 0),
        "module": Scale(),
        "generator": tf.random.Generator.from_seed(1),
        "layer": keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
    }


def constrained(constraint, **settings):
    return v1.get_variable("w", [], constraint=constraint, **settings)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _: tf.Variable(1.0), "with tf.Variable"),
        (lambda _: Scale()(), "with tf.Variable"),
        (lambda _: tf.random.Generator.from_seed(1).normal([]), "with tf.Variable"),
        (lambda _: v1.get_variable("w", []).assign_add(1.0), "writes the variable 'w'"),
        (lambda made: made["table"].lookup(tf.constant("a")), "made outside forward"),
        (lambda made: made["module"].scale, "made outside forward"),
        (lambda made: made["module"](), "made outside forward"),
        (lambda made: made["generator"].normal([]), "made outside forward"),
        (lambda made: made["layer"](tf.ones([1, 1])), "made outside forward"),
        (lambda _: loose_variable(), "reads 'loose' .* does not hold"),
        (lambda _: v1.Variable(1.0, collections=[], use_resource=False), "does not hold"),
        (lambda _: tf.function(loose_variable().read_value)(), "does not hold"),
        (lambda _: counted(), "MutableHashTable.* does not hold"),
        (lambda _: tf.cond(tf.timestamp() > 0, counted, lambda: 0.0), "does not hold"),
        (lambda _: tf.queue.FIFOQueue(1, tf.float32, [[]]).dequeue(), "does not hold"),
        (lambda _: constrained(tf.abs, trainable=False), "nothing trains it"),
        (lambda _: constrained(functools.partial(tf.maximum, tf.ones([]))), "constraint of 'w'"),
    ],
)
def test_what_a_model_may_not_do_is_refused_with_the_remedy(misuse, message):
    made = made_outside()

    class Wrong(jobs.Witness):
        def forward(self, features, context):
            return super().forward({**features, "x": features["x"] * misuse(made)}, context)

    with pytest.raises(trainer.ConfigError, match=message):
        Inventory(Wrong(), describe(jobs.Rows()), 0)


def test_a_constraint_follows_each_update(tmp_path):
    class Bounded(trainer.Model):
        def forward(self, features, context):
            halved = v1.get_variable("halved", initializer=8.0, constraint=lambda w: w / 2)
            free = v1.get_variable("free", initializer=8.0, collections=["mine"])
            assert v1.get_collection("mine") == [free]
            return {"y": halved + free + 0 * features["x"][:, 0]}

        def loss(self, outputs, labels):
            return outputs["y"]

    jobs.train(tmp_path, model=Bounded(), optimizer=trainer.SGD(1.0), max_steps=2)
    found = jobs.weights(tmp_path)
    assert (found["halved"], found["free"]) == (((8 - 1) / 2 - 1) / 2, 6)


@pytest.mark.slow
def test_a_function_that_is_traced_once_reads_each_turns_own_weights(tmp_path):
    class Traced(jobs.Witness):
        def forward(self, features, context):
            self.scale = v1.get_variable("scale", initializer=1.0)
            return super().forward({**features, "x": self.scaled(features["x"])}, context)

        @tf.function
        def scaled(self, x):
            return x * self.scale

    for turns in (1, 2):
        jobs.train(tmp_path / str(turns), model=Traced(), accumulation_steps=turns, max_steps=3)
    jobs.assert_same_weights(jobs.weights(tmp_path / "1"), jobs.weights(tmp_path / "2"), 1e-6)
