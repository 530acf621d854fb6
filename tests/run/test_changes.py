"""A run goes on with other columns and variables, and keeps all that it can."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import trainer
from tests.release.archives import unpack
from tests.support import days, harness, jobs, tables
from tests.support.days import STEPS, Run
from tests.support.marks import slow

v1 = tf.compat.v1
FIRST = ["age", "town", "price", "shop"]
ADDED = ["device", "hour", "tags", "score"]


def write(path, seed, columns=FIRST + ADDED):
    random, rows = np.random.default_rng(seed), 256
    table = {
        "age": random.integers(18, 30, rows),
        "town": random.choice(["Oslo", "Bern", "Graz"], rows),
        "price": random.normal(size=rows).round(3),
        "shop": random.choice(list("abcde"), rows),
        "device": random.choice(["phone", "desk"], rows),
        "hour": random.integers(24, size=rows),
        "tags": random.choice(["a|b", "b|c|d", "a"], rows),
        "score": random.normal(size=rows).round(3),
    }
    label = (table["town"] == "Oslo") ^ (table["price"] > 0) ^ (random.random(rows) < 0.1)
    return tables.write(path, y=label * 1, **{name: table[name] for name in columns})


def job(folder, source=None, **settings):
    source = {"label": "y", "parts": "file", **(source or {})}
    return tables.job(folder / "run", folder / "data", source, batch_size=64, **settings)


def change_only(folder, source=None, **settings):
    """Makes the change for the next file, and is stopped before it takes a step."""

    def die(*arguments, **options):
        raise days.Died

    with pytest.MonkeyPatch.context() as patch, pytest.raises(days.Died):
        patch.setattr("trainer.roles.master.MasterGeneration", die)
        job(folder, source, accept_changes=True, **settings).run()


def predictions(export, path):
    signature, rows = tf.saved_model.load(export).signatures["serving_default"], pd.read_csv(path)
    inputs = {}
    for name, spec in signature.structured_input_signature[1].items():
        values = rows[name].astype(str if spec.dtype == tf.string else "float32").tolist()
        inputs[name] = tf.constant([[v] for v in values] if spec.shape.rank == 2 else values)
    return set(inputs), signature(**inputs)["logits"].numpy()


@pytest.mark.parametrize(
    ("keys", "before", "model"),
    [
        (False, FIRST, {"embedding_size": 12, "hidden": (80, 32), "crosses": [["town", "device"]]}),
        (False, ["town"], {}),
        (True, FIRST, {"embedding_size": 12}),
    ],
)
@pytest.mark.slow
def test_wide_and_deep_predicts_as_before_until_it_has_trained(tmp_path, keys, before, model):
    write(tmp_path / "data/1.csv", 1, before)
    first = job(tmp_path, {"keys": keys}, epochs=3)
    first.run()
    later = write(tmp_path / "data/2.csv", 2)
    _, expected = predictions(first.export(), later)
    source = {"keys": keys, "features": FIRST + ADDED}
    settings = {"model": trainer.WideAndDeep(**model), "epochs": 3}
    with pytest.raises(
        trainer.ConfigError, match=r"(?s)includes 'device'.*'score'.*accept_changes"
    ):
        job(tmp_path, source, **settings).run()
    change_only(tmp_path, source, **settings)
    changed = job(tmp_path, source, **settings)
    inputs, found = predictions(changed.export(), later)
    assert inputs == {*FIRST, *ADDED} and np.ptp(expected) > 0.1
    np.testing.assert_allclose(found, expected, 0, 1e-6)
    untrained = jobs.weights(tmp_path / "run")
    assert changed.run().step == 24
    trained = jobs.weights(tmp_path / "run")
    for name in ("wide/device", "deep/device", "pairs/device", "pairs/hour_value", "pairs/town"):
        name = name if name in trained else name.replace("_value", "_bucket")
        assert trained[name].any() and not np.array_equal(trained[name], untrained[name]), name


def test_a_column_goes_or_changes_its_type_and_the_others_keep_their_weights(tmp_path):
    write(tmp_path / "data/1.csv", 1, FIRST)
    crosses = [["age", "town"], ["town", "shop"]]
    job(tmp_path, model=trainer.WideAndDeep(crosses=crosses)).run()
    old = jobs.weights(tmp_path / "run")
    write(tmp_path / "data/2.csv", 2, ["age", "town", "shop"])
    source = {"types": {"price": "ignore", "age": "category"}}
    change_only(tmp_path, source, model=trainer.WideAndDeep(crosses=crosses[1:]))
    new = jobs.weights(tmp_path / "run")
    assert not [name for name in new if "price" in name or "age_" in name or "numbers" in name]
    assert not new["wide/age"].any() and new["global_step"] == 4
    for slot in ("", "/Adagrad"):
        for name in ("wide/town", "deep/shop", "pairs/town", "dense1/kernel", "scores/bias"):
            np.testing.assert_array_equal(new[name + slot], old[name + slot])
        np.testing.assert_array_equal(new["wide/cross/0" + slot], old["wide/cross/1" + slot])
        # The two numbers came first, and the new category comes last.
        np.testing.assert_array_equal(
            new["dense0/kernel" + slot][:16], old["dense0/kernel" + slot][2:]
        )
    assert not new["dense0/kernel"][16:].any()


@pytest.mark.slow
def test_a_cross_of_other_columns_is_a_change_though_its_shape_is_the_same(tmp_path):
    def model(*cross):
        return trainer.WideAndDeep(crosses=[cross], cross_buckets=7)

    write(tmp_path / "data/1.csv", 1)
    job(tmp_path, model=model("town", "shop")).run()
    with pytest.raises(trainer.ConfigError, match=r"wide/cross/0 was .*afresh"):
        job(tmp_path, model=model("town", "hour")).run()


class Sized(trainer.Model):
    def __init__(self, rows, width, extra):
        self._rows, self._width, self._extra = rows, width, extra

    def forward(self, features, context):
        table = v1.get_variable("table", [self._rows, self._width])
        hidden = tf.gather(table, features["row"] % 70) @ v1.get_variable("out", [self._width, 1])
        shift = v1.get_variable("shift", [], initializer=v1.ones_initializer())
        return {"value": hidden[:, 0] + shift + v1.get_variable(self._extra, [1])}

    def loss(self, outputs, labels):
        return tf.square(outputs["value"] - labels)


@pytest.mark.parametrize("optimizer", [trainer.Adam(), slow(trainer.Adagrad(row_wise=True))])
def test_a_table_grows_a_slice_at_a_time_and_any_other_shape_starts_afresh(
    tmp_path, monkeypatch, messages, optimizer
):
    monkeypatch.setattr("trainer.checkpoints.bundle.SLICE_BYTES", 600)
    jobs.train(tmp_path / "run", model=Sized(70, 3, "old"), optimizer=optimizer)
    old, grown = (
        jobs.weights(tmp_path / "run"),
        {"model": Sized(100, 5, "new"), "optimizer": optimizer},
    )
    jobs.train(tmp_path / "run", **grown, accept_changes=True)
    assert "The change waits" in messages.text
    jobs.assert_same_weights(jobs.weights(tmp_path / "run"), old)
    jobs.train(tmp_path / "run", **grown, accept_changes=True, max_steps=16)
    jobs.train(tmp_path / "fresh", **grown, max_steps=0)
    new, first = jobs.weights(tmp_path / "run"), jobs.weights(tmp_path / "fresh")
    first["table"][:70, :3] = old["table"]
    for name in ("table", "out", "new"):
        np.testing.assert_array_equal(new[name], first[name])
    for slot in optimizer.slots_for(is_embedding=True):
        kept = old[f"table/{slot.name}"]
        padding = [(0, 30), (0, 2)][: kept.ndim]
        expected = np.pad(kept, padding, constant_values=slot.first)
        np.testing.assert_array_equal(new[f"table/{slot.name}"], expected)
    assert all(new[name] == old[name] for name in old if name.startswith("shift"))
    assert "out was float32[3, 1], and starts afresh" in messages.text and "old" not in new


@pytest.mark.slow
def test_keyed_tables_widen_from_deltas_with_their_counts_and_their_ages(tmp_path):
    class Kill(trainer.Hook):
        def after_step(self, report):
            jobs.AwaitWrite().after_step(report)
            if report.step == 11:
                raise days.Died

    run, whole = (Run(tmp_path / name, keyed=["vectors"]) for name in "ab")
    with pytest.raises(days.Died):
        run.train(0, 1, 2, hooks=[Kill()], delta_secs=1e-6)
    step = max(int(path.stem.split("-")[1]) for path in run.train_dir.glob("model.delta-*.json"))
    run.train(width=6, accept_changes=True, max_steps=step)
    whole.train(0, 1, 2, max_steps=step)
    new, old = run.weights(), whole.weights()
    assert step > 8 and len(old["vectors/candidates"]) and new["vectors"][:, 4:].all()
    for name in (name for name in old if name.startswith(("vectors", "second"))):
        np.testing.assert_array_equal(new[name][..., : old[name].shape[-1]], old[name], name)


@pytest.mark.slow
def test_a_part_that_was_begun_ends_with_its_own_columns(tmp_path):
    changed = {"features": ["ids", "extra"], "accept_changes": True}
    run, whole = Run(tmp_path / "a"), Run(tmp_path / "b")
    run.train(0, max_steps=2)
    run.train(4, **changed)
    whole.train(0)
    whole.train(4, **changed)
    jobs.assert_same_weights(run.weights(), whole.weights())


@pytest.mark.slow
def test_a_change_that_dies_at_any_change_to_a_file_leaves_one_model_or_the_other(tmp_path):
    def change():
        run.train(width=6, features=["ids", "extra"], accept_changes=True, max_steps=STEPS + 1)

    run = Run(tmp_path)
    run.train(0)
    days.write(run.data, 4)
    shutil.copytree(run.train_dir, tmp_path / "before")
    with days.dying_at(10**6) as changes:
        change()
    expected, seen = run.weights(), set()
    journal = [index for index, path in enumerate(changes) if path.endswith("switch.json")]
    for count in range(journal[0] - 2, journal[-1] + 1):
        shutil.rmtree(run.train_dir)
        shutil.copytree(tmp_path / "before", run.train_dir)
        with days.dying_at(count):
            change()
        run.history()
        weights, record = run.weights(), harness.read_json(run.train_dir / "state/run.json")
        seen.add(("extra" in record["schema"]["features"], weights["vectors"].shape[1]))
        if count % 8 == 0:
            change()
            jobs.assert_same_weights(run.weights(), expected)
    assert seen == {(False, 4), (True, 6)}


def test_a_source_with_no_settings_brings_its_new_features(tmp_path):
    def train(epochs, accept_changes=False, **features):
        source = trainer.ArraySource({"ids": days.ids(0), **features}, np.ones(days.ROWS))
        job = {"model": days.Operated(), "train_data": source, "epochs": epochs}
        jobs.train(tmp_path, **job, accept_changes=accept_changes)
        return "extra" in jobs.weights(tmp_path)

    assert not train(1)
    assert train(2, accept_changes=True, extra=np.arange(days.ROWS) % 5)
    assert not train(3, accept_changes=True)


@pytest.mark.slow
def test_check_lists_the_differences_and_a_cluster_with_an_evaluator_goes_through_them(shell):
    macros = ["--gin_file=tabular.gin", "--gin.TRAIN_DATA=data", "--gin.LABEL=y"]
    flags = [*macros, "--gin.EVAL_DATA=held.csv", "--gin.TableSource.parts=file"]
    flags += ["--gin.Trainer.batch_size=64", "--gin.Trainer.export=False"]
    write(shell.folder / "held.csv", 0, FIRST)
    write(shell.folder / "data/1.csv", 1, FIRST)
    shell.run(*flags, "--gin.Trainer.max_steps=2")
    write(shell.folder / "data/2.csv", 2)
    flags.append("--gin.TableSource.types={'device': 'category'}")
    assert "makes 'device' a category" in shell.refused("check", *flags)
    flags.append("--gin.Trainer.accept_changes=True")
    assert (
        "'device' a category, but the run does not use it; that waits"
        in shell.run("check", *flags).stdout
    )
    cluster = ["launch", "--workers=2", "--evaluator", "--gin.Trainer.mode=allreduce"]
    assert "deep/device is new" in shell.run(*cluster, *flags).stderr
    scores = json.loads(shell.run("evaluate").stdout)
    assert scores == pytest.approx({"step": 8, **shell.result()["metrics"]})


@pytest.mark.slow
def test_a_run_of_the_last_release_widens_and_is_rolled_back(shell):
    unpack(shell, "format_2/retrieval")
    old, step = jobs.weights(shell.train_dir), shell.result()["step"]
    width = old["query"].shape[1]
    flags = [f"--gin.TwoTower.embedding_size={width + 2}", "--gin.Trainer.accept_changes=True"]
    shell.run("--gin_file=run/config.gin", *flags, f"--gin.Trainer.max_steps={step}")
    new = jobs.weights(shell.train_dir)
    np.testing.assert_array_equal(new["item"][:, [*range(width), -1]], old["item"])
    shell.run("rollback", f"--to={step}")
    jobs.assert_same_weights(jobs.weights(shell.train_dir), old)


@pytest.mark.slow
def test_columns_that_came_from_a_rejected_part_are_inferred_again(tmp_path):
    def weights(folder, is_spoilt):
        write(folder / "data/1.csv", 1, ["town", "price"])
        job(folder, epochs=3).run()
        if is_spoilt:
            rows = pd.read_csv(write(folder / "data/2.csv", 2))
            rows = rows.assign(y=1 - rows.y, device="x" + rows.device, score=rows.score * 1000)
            rows.to_csv(folder / "data/2.csv", index=False)
        write(folder / "data/3.csv", 3)
        source = {"features": ["town", "price", "device", "score"]}
        gate = trainer.Gate("auc", at_least=0.5)
        parts = job(folder, source, epochs=3, part_gate=gate, accept_changes=True).run().parts
        assert sum(part["rejected"] for part in parts) == is_spoilt
        return jobs.weights(folder / "run")

    jobs.assert_same_weights(weights(tmp_path / "a", True), weights(tmp_path / "b", False))


@pytest.mark.slow
def test_a_job_that_follows_changes_when_the_next_file_has_settled(shell):
    run = Run(shell.folder)
    days.write(run.data, 0)
    shell.run(*days.flags(NpzSource__features=["ids"]))
    changed = {"NpzSource__features": ["ids", "extra"], "accept_changes": True}
    job = shell.start(*days.flags(**changed, follow_secs=0.1, max_steps=2 * STEPS))
    job.wait_for_text("Waiting for data")
    days.write(run.data, 4)
    assert "extra is new" in job.wait().stderr and "extra" in run.weights()
