"""Keyed tables follow their rules, in every mode and through every kind of restart."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import events, jobs, keyed_job
from tests.support.keyed_job import Counter, Drift, counts, drifting, expected_counts, table
from tests.support.marks import slow_but
from trainer.base import memory, mixing
from trainer.base.graph_search import upstream
from trainer.base.graphs import scatter
from trainer.checkpoints.saving import Snapshot
from trainer.tracing.specs import Keying
from trainer.variables.keyed import register, transfer
from trainer.variables.keyed.shard import KeyedShard

v1 = tf.compat.v1


class Custom(trainer.Model):
    def __init__(self, forward):
        self._forward = forward

    def forward(self, features, context):
        return {"vectors": self._forward(features["ids"], context)}

    def loss(self, outputs, labels):
        rows = tf.shape(outputs["vectors"])[0]
        return tf.reduce_sum(tf.square(tf.reshape(outputs["vectors"], [rows, -1]) - 1), 1)


def train_on(folder, ids, forward, **settings):
    source = trainer.ArraySource({"ids": np.array(ids)})
    return jobs.train(folder, model=Custom(forward), train_data=source, **settings)


def served(folder, ids):
    export = max((folder / "export").iterdir())
    signature = tf.saved_model.load(str(export)).signatures["serving_default"]
    return signature(ids=tf.constant(np.array(ids)))["vectors"].numpy()


@pytest.mark.parametrize(("min_count", "idle"), slow_but([(3, 6)], [(1, 1), (3, 6), (2, None)]))
def test_admission_and_forgetting_follow_the_rules_at_every_checkpoint(tmp_path, min_count, idle):
    job = {"model": Counter(min_count, idle), "train_data": Drift(seed=min_count)}
    for steps in (17, 50):
        jobs.train(tmp_path, **job, max_steps=steps, checkpoint_steps=10, keep_checkpoints=9)
    ids = drifting(800, min_count)
    for step in (10, 17, 20, 30, 40, 50):
        expected, added = expected_counts(ids[: 16 * step], min_count, idle)
        assert counts(tmp_path, "gated", step) == expected
        assert counts(tmp_path, "seen", step) == expected_counts(ids[: 16 * step])[0]
    shown = {k: events.read(tmp_path)[f"tables/gated/{k}"][-1] for k in ("rows", "forgotten")}
    assert shown == {"rows": (50, len(expected)), "forgotten": (50, added - len(expected))}


@pytest.mark.parametrize(
    ("first", "is_large"),
    [
        ("", True),
        ("tf.zeros([1])", False),
        ("resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))", False),
    ],
)
@pytest.mark.slow
def test_a_python_program_gets_the_large_reserve_wherever_it_is_free(first, is_large):
    code = f"""import resource, tensorflow as tf, trainer; from trainer.base import memory
{first}
trainer.Trainer(None, trainer.TaskSpec("worker"), "run", model=trainer.MLP(),
    train_data=trainer.DigitsSource())
print(memory.reservable() == memory.physical())"""
    environ = {name: os.environ[name] for name in os.environ if "ALLOCATOR" not in name}
    environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    said = subprocess.check_output([sys.executable, "-c", code], env=environ, timeout=120)
    assert said.strip() == str(is_large).encode()


@pytest.mark.slow
def test_a_table_grows_past_its_reserve(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "reservable", lambda: 0)
    monkeypatch.setattr(transfer, "_MARGIN_ROWS", 4)
    jobs.train(tmp_path, model=Counter(2, None), train_data=Drift())
    assert counts(tmp_path, "gated") == expected_counts(drifting(800), 2)[0]


def test_rows_are_reused_and_a_snapshot_stays_as_it_was_taken():
    with tf.Graph().as_default(), v1.Session() as session:
        weights = v1.Variable(np.zeros((0, 1), "f"), shape=[None, 1])
        shard = KeyedShard("t", [weights], [], Keying(max_idle_steps=3), [0.0], is_shared=True)
        keys, step = v1.placeholder(tf.int64, [None, 2]), v1.placeholder(tf.int64, [])

        def add_step(rows, known):
            added = tf.cast(step + 1, tf.float32)
            return tf.raw_ops.ResourceScatterAdd(
                resource=weights.handle, indices=rows, updates=added
            )

        update = shard.apply(keys, step, add_step)
        room = v1.placeholder(tf.int32, [None])
        session.run(shard.reset(room[0], room[1:], step, [0, 0]), {room: [9999, 0], step: 0})
        session.run(shard.begin())

        def train(steps):
            for each in steps:
                codes = mixing.mix(np.arange(10 * each, 10 * each + 20))
                session.run(update, {keys: np.stack([codes, np.ones(20, int)], 1), step: each})

        train(range(50))
        rows = tf.range(2, session.run(shard.admitted.used()))
        before = session.run(weights.sparse_read(rows))
        entries = session.run(shard.admitted.entries())
        session.run(shard.admitted.undo.begin(2, shard.admitted.used()))
        train(range(50, 500))
        assert session.run(shard.admitted.used()) < 120
        kept_weights, kept_entries = session.run(shard.admitted.undo.read(rows))
        assert (kept_weights == before).all()
        assert (kept_entries == entries).all()
        assert (session.run(weights.sparse_read(rows)) != before).mean() > 0.5


@pytest.mark.parametrize("idle", slow_but([6], [6, None]))
def test_a_checkpoint_that_is_written_late_and_in_chunks_is_of_its_own_step(
    tmp_path, monkeypatch, idle
):
    moved_on, write, steps_at_writing = threading.Event(), Snapshot.write, []

    class Mover(trainer.Hook):
        every_steps, step = 1, 0

        def after_step(self, report):
            Mover.step = report.step
            if report.step >= 45:
                moved_on.set()

    def write_late(*arguments):
        moved_on.wait(120)
        steps_at_writing.append(Mover.step)
        return write(*arguments)

    monkeypatch.setattr(Snapshot, "write", write_late)
    for module in (register, transfer):
        monkeypatch.setattr(module, "CHUNK_ROWS", 7)
    job = {"model": Counter(3, idle), "train_data": Drift(), "hooks": [Mover()]}
    jobs.train(tmp_path, **job, checkpoint_steps=30)
    assert steps_at_writing[0] >= 45
    assert counts(tmp_path, "gated", 30) == expected_counts(drifting(800)[:480], 3, idle)[0]
    expected = expected_counts(drifting(800), 3, idle)[0]
    assert events.read(tmp_path)["tables/gated/rows"][-1] == (50, len(expected))
    # The keys that were still being counted show only in what is trained after them.
    for path in tmp_path.glob("model.ckpt-50.*"):
        path.unlink()
    (tmp_path / "state" / "finished.json").unlink()
    jobs.train(tmp_path, **job)
    assert counts(tmp_path, "gated") == expected


def test_first_vectors_never_change():
    codes, deviations = tf.constant([0, -(2**62), 12345], tf.int64), tf.constant([1.0, 1.0, 0.5])
    assert mixing.first_values(codes, deviations, 2, 3).numpy().tolist() == [
        [1.039241075515747, -0.8737955093383789],
        [-1.3514467477798462, -0.8902079463005066],
        [0.4093587398529053, 0.21374452114105225],
    ]


def test_a_step_that_is_abandoned_while_it_adds_keys_can_be_repeated():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        weights = v1.Variable(np.zeros((0, 1), "f"), shape=[None, 1])
        shard = KeyedShard("t", [weights], [], Keying(), [0.0], is_shared=True)
        room = v1.placeholder(tf.int32, [2])
        keys, step = tf.constant([[5, 1], [9, 1]], tf.int64), tf.constant(0, tf.int64)
        shard.look_up(keys, training=True)
        update = shard.apply(keys, step, lambda rows, known: scatter(weights, rows, 1.0))
        ops = [op for op in graph.get_operations() if op in upstream([update])]
        writes = [op for op in ops if op.type.startswith(("Assign", "ResourceSc", "LookupTableI"))]
        reset, begin = shard.reset(room[0], room[1:], step, [0, 0]), shard.begin()
        entries, (vectors, _) = shard.admitted.entries(), shard.look_up(keys, training=False)
        assert len(writes) > 6
        for last in writes:
            for fetches in (reset, begin, last, update):
                session.run(fetches, {room: [99, 0]})
            assert [code for code, stamp in session.run(entries) if stamp >= 0] in ([5, 9], [9, 5])
            assert (session.run(vectors) == 1).all()


@pytest.mark.parametrize(
    "optimizer",
    [
        {
            "keyed": trainer.Adam(0.1, weight_decay=0.1),
            "fixed": trainer.Adam(0.1, weight_decay=0.1),
        },
        *({"": kind(0.1)} for kind in (trainer.Momentum, trainer.RMSProp, trainer.Ftrl)),
        {"": trainer.Adagrad(row_wise=True)},
        {"keyed": trainer.Adagrad(clip_norm=0.1), "fixed": trainer.Adagrad(clip_norm=0.1)},
    ],
)
@pytest.mark.slow
def test_an_optimizer_trains_it_as_it_does_a_fixed_table(tmp_path, optimizer):
    def both(ids, context):
        fixed = v1.get_variable("fixed", [40, 3], initializer=v1.zeros_initializer())
        is_even = tf.equal(ids % 2, 0)
        # The missing key's gradient must not count towards a norm.
        missing = tf.where(is_even, ids, tf.constant(-(2**63), tf.int64))
        own = tf.gather(fixed, ids) * tf.cast(is_even, tf.float32)[:, None]
        return tf.stack([context.embedding("keyed", missing, 3, stddev=0), own], 1)

    ids = np.random.default_rng(0).integers(40, size=96)
    for steps in (4, 12):
        train_on(tmp_path, ids, both, optimizer=optimizer, max_steps=steps)
    found, fixed = table(tmp_path, "keyed"), jobs.weights(tmp_path)["fixed"]
    assert set(found) == set(ids[ids % 2 == 0].tolist()) and np.abs(fixed).max() > 0.01
    np.testing.assert_allclose([*found.values()], fixed[[*found]], 1e-5)


@pytest.mark.slow
def test_a_first_value_depends_only_on_the_seed_the_name_and_the_key(tmp_path):
    def first(folder, ids, names, **settings):
        def forward(ids, context):
            return tf.concat([context.embedding(n, ids, 8, stddev=0.5) for n in names], 1)

        train_on(tmp_path / folder, ids, forward, optimizer=trainer.SGD(0), **settings)
        return {name: table(tmp_path / folder, name) for name in names}

    ids = [0, -1, 2**63 - 1, 1 - 2**63, *range(2**32, 2**42, 2**32)]
    many, few = first("a", ids, ["a", "b"], batch_size=512), first("b", ids[8::-1], ["b"])
    assert set(many["a"]) == set(ids)
    assert all((row == many["b"][key]).all() for key, row in few["b"].items())
    values = np.array([[each[key] for key in ids] for each in many.values()])
    assert abs(values.std() - 0.5) < 0.01 and abs(values.mean()) < 0.02
    assert np.abs(np.corrcoef(np.hstack(values).T) - np.eye(16)).max() < 0.15
    assert (first("c", ids[:9], ["b"], seed=1)["b"][0] != few["b"][0]).all()


@pytest.mark.slow
def test_the_export_takes_raw_keys_and_reads_unknown_ones_as_zeros(tmp_path):
    def forward(words, context):
        rare = context.embedding("rare", words, 2, min_count=99)
        return tf.concat([context.embedding("words", words, 2), rare], 1)

    train_on(tmp_path, ["ä", "b", "", "b"], forward, export=True)
    found = served(tmp_path, ["b", "ä", "", "new"])
    assert len(table(tmp_path, "words")) == 2 and not table(tmp_path, "rare")
    assert sorted(found[:2, :2].tolist()) == sorted(jobs.weights(tmp_path)["words"].tolist())
    assert not found[2:].any() and not found[:, 2:].any()


def test_all_rows_are_there_in_evaluation_and_in_the_export(tmp_path):
    def forward(ids, context):
        if context.training:
            return context.embedding("t", ids, 2)
        keys, vectors = context.embedding_rows("t")
        return tf.cast(tf.equal(ids[:, None], keys), tf.float32) @ vectors

    asked = trainer.ArraySource({"ids": np.array([7, -3, 5])})
    result = train_on(tmp_path, [-3, 7, 2**40], forward, eval_data=asked, export=True)
    rows = table(tmp_path, "t")
    expected = np.array([rows[7], rows[-3], [0, 0]])
    assert result.metrics["loss"] == pytest.approx(np.square(expected - 1).sum(1).mean())
    np.testing.assert_array_equal(served(tmp_path, [7, -3, 5]), expected)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A run whose table "old" has the keys 0 to 49."""
    folder = tmp_path_factory.mktemp("exported")
    train_on(folder, range(50), lambda i, c: c.embedding("old", i, 2), export=True)
    return folder


@pytest.mark.parametrize("source", ["", "export"])
@pytest.mark.slow
def test_a_warm_start_gives_each_key_its_vector(tmp_path, exported, source):
    path = max((exported / "export").iterdir()) if source else exported
    start = trainer.WarmStart(path, name_map={"new": "old"})
    train_on(tmp_path, [99, 7], lambda i, c: c.embedding("new", i, 2), warm_start=start)
    old, new = table(exported, "old"), table(tmp_path, "new")
    assert set(new) == {*range(50), 99}
    assert [key for key in old if (old[key] != new[key]).any()] == [7]
    assert np.abs(new[7] - old[7]).max() < 0.03


@pytest.mark.slow
def test_a_frozen_table_gains_no_key(tmp_path):
    def forward(ids, context):
        return context.embedding("t", ids, 2, max_idle_steps=2) + v1.get_variable("b", [2])

    train_on(tmp_path / "a", [1, 2], forward)
    train_on(tmp_path / "b", [2, 3], forward, warm_start=tmp_path / "a", freeze="t", epochs=5)
    old, new = (table(tmp_path / name, "t") for name in "ab")
    assert old.keys() == new.keys() and (old[2] == new[2]).all()


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda i, c: c.embedding("t", tf.cast(i, tf.float32), 2), "integers or strings"),
        (lambda i, c: c.embedding("t", i, 2) + c.embedding("t", i, 2, min_count=2), "two widths"),
        (lambda i, c: c.embedding("t", i, 2, min_count=0), "min_count of the table 't' is 0"),
        (lambda i, c: c.embedding("t", i, 2) + c.embedding_rows("t")[1], "in training"),
        (lambda i, c: c.embedding("t", i, 2) + v1.get_variable("t", [2]), "Rename one"),
        (lambda i, c: c.embedding("t", i, 2) + v1.get_variable("t/keys", [2]), "needs the name"),
        (lambda i, c: c.embedding("a b", i, 2), "Use letters"),
        (lambda i, c: tf.map_fn(lambda k: c.embedding("t", k, 2), i, tf.float32), "inside a cond"),
    ],
)
def test_a_mistake_is_named(tmp_path, forward, words):
    with pytest.raises(trainer.ConfigError, match=words):
        train_on(tmp_path, [1, 2], forward)


def test_a_fixed_table_is_not_taken_for_a_keyed_one(tmp_path):
    train_on(tmp_path / "a", [1, 2], lambda i, c: tf.gather(v1.get_variable("t", [3, 2]), i))
    with pytest.raises(trainer.ConfigError, match="afresh as a keyed table of width 2"):
        train_on(tmp_path / "a", [1, 2], lambda i, c: c.embedding("t", i, 2), epochs=2)
    with pytest.raises(trainer.ConfigError, match="cannot be matched"):
        train_on(
            tmp_path / "b", [1], lambda i, c: c.embedding("t", i, 2), warm_start=tmp_path / "a"
        )


@pytest.mark.slow
def test_the_rules_hold_on_any_cluster_and_through_a_change_of_it(shell):
    clusters = [("sync", 3, 2), ("allreduce", 2, 0), ("hybrid", 2, 3)]
    for turn, (mode, workers, ps) in enumerate(clusters, 1):
        flags = keyed_job.flags(mode=mode, max_steps=15 * turn, accumulation_steps=1 + (turn == 2))
        shell.run("launch", f"--workers={workers}", f"--ps={ps}", *flags)
        expected, added = expected_counts(drifting(800)[: 240 * turn], 3, 6)
        assert counts(shell.train_dir, "gated") == pytest.approx(expected, abs=1e-3)
    said = f"table gated: {len(expected)} rows, {added} added, {added - len(expected)} forgotten"
    assert said in shell.run("status").stdout


@pytest.mark.slow
def test_async_trains_each_id_as_often_as_it_comes(shell):
    flags = keyed_job.flags(epochs=3, eval_data="@Drift()", export=True)
    shell.run("launch", "--workers=2", "--ps=2", *flags)
    expected = {key: 3 * count for key, count in expected_counts(drifting(800))[0].items()}
    assert counts(shell.train_dir, "seen") == expected
    gated = counts(shell.train_dir, "gated")
    total = sum(expected[key] + gated.get(key, 0) for key in drifting(800).ravel().tolist())
    assert shell.result()["metrics"]["loss"] == pytest.approx(-total / 800 / 1024)
