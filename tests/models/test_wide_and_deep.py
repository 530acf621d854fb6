"""A table's first run: it stops by itself, keeps its best, and learns what there is to learn."""

import json

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import tables
from tests.support.tables import write
from trainer.run.directory import RunDir


def rare_ids(path, rows=6003):
    random = np.random.default_rng(0)
    users, items = (random.integers(size, size=rows) for size in (1200, 600))
    score = random.normal(size=rows).round(3)
    clicks = (score - 1.3 > random.logistic(size=rows)).astype(int)
    return write(path, user_id=users, item_id=items, score=score, y=clicks)


def losses(run):
    saved = (json.loads(path.read_text()) for path in run.glob("state/evaluations/*.json"))
    return {each["step"]: each["metrics"]["loss"] for each in saved}


def exported(run):
    return tf.train.load_variable(
        str(max(run.glob("export/*")) / "variables/variables"), "scores/bias"
    )


@pytest.mark.parametrize(
    "command",
    [["train"], ["launch", "--workers=2"], ["launch", "--workers=2", "--ps=0", "--evaluator"]],
    ids=" ".join,
)
@pytest.mark.slow
def test_it_stops_when_it_stops_improving_and_exports_its_best(shell, command):
    rare_ids(shell.folder / "a.csv")
    flags = [*command, "--gin_file=tabular.gin", "--gin.TRAIN_DATA=a.csv"]
    assert "The same rows chose them" in shell.run(*flags).stderr
    result, history, run = shell.result(), losses(shell.train_dir), shell.train_dir
    assert result["metrics"]["loss"] == history[result["chosen_step"]] == min(history.values())
    assert result["metrics"]["loss"] < 0.51 and result["chosen_step"] < result["step"] < 2000
    assert exported(run) == tf.train.load_variable(str(run / "best"), "scores/bias")
    assert json.loads(shell.run("evaluate").stdout)["step"] == result["chosen_step"]
    assert "already finished" in shell.run(*flags).stderr


@pytest.mark.slow
def test_more_patience_goes_on_and_a_target_ends_with_the_last_weights(tmp_path):
    path, run = rare_ids(tmp_path / "a.csv", 1600), tmp_path / "run"
    first = tables.job(run, path, patience=1).run()
    second = tables.job(run, path, patience=3).run()
    assert second.step >= first.step + 20
    last = tables.job(run, path, max_steps=second.step + 3, export=True).run()
    assert (last.step, last.chosen_step) == (second.step + 3, None)
    assert exported(run) == tf.train.load_variable(str(run), "scores/bias")


@pytest.mark.slow
def test_the_weights_that_a_run_already_has_may_stay_the_best(tmp_path):
    path, run = rare_ids(tmp_path / "a.csv", 1600), tmp_path / "run"
    first = tables.job(run, path, epochs=2).run()
    spoilt = tables.job(run, path, patience=1, optimizer=trainer.Adam(0.3)).run()
    assert (spoilt.chosen_step, spoilt.metrics) == (first.step, first.metrics)


def test_with_nothing_to_judge_by_it_trains_ten_epochs(tmp_path):
    path = rare_ids(tmp_path / "a.csv", 160)
    assert tables.job(tmp_path / "run", path, eval_data=None).run().examples == 1280


@pytest.mark.slow
def test_numbers_that_matter_only_in_pairs_are_learnt(tmp_path):
    random = np.random.default_rng(0)
    users, items = random.integers(300, size=(2, 30_000))
    tastes, traits = random.normal(size=(2, 300, 2))
    liked = (tastes[users] * traits[items]).sum(1) > 0
    path = write(tmp_path / "a.csv", a=users, b=items, y=liked)
    assert tables.job(tmp_path / "run", path, epochs=6).run().metrics["auc"] > 0.9


@pytest.mark.slow
def test_several_labels_share_embeddings_and_rows_have_weights(tmp_path):
    random = np.random.default_rng(0)
    word, x = random.integers(3, size=3000), random.normal(size=3000).round(3)
    # Most rows have the opposite answer, and no weight.
    weight = random.random(3000) < 0.4
    columns = {"word": np.array(list("abc"))[word], "x": x, "w": weight * 2.0}
    columns |= {"up": (x > 0) == weight, "kind": word, "size": 100 + 10 * x}
    source = {"label": ["up", "kind", "size"], "weight": "w"}
    path, run = write(tmp_path / "a.csv", **columns), tmp_path / "run"
    metrics = tables.job(run, path, source, epochs=8, export=True).run().metrics
    assert metrics["up/auc"] > 0.99 and metrics["kind/accuracy"] == 1 and metrics["size/rmse"] < 2
    assert [name for name, _ in tf.train.list_variables(str(run))].count("deep/word") == 1
    served = tf.saved_model.load(RunDir(str(run)).exports()[-1]).signatures["serving_default"]
    found = served(word=tf.constant(["c"]), x=tf.constant([1.0]))
    assert found["up/probabilities"][0, 1] > 0.5 and found["kind/class"][0] == b"2"


@pytest.mark.slow
def test_hundreds_of_columns_share_their_ops_and_tables(tmp_path):
    random = np.random.default_rng(0)
    cells = random.integers(5, size=(330, 2500))
    kinds = (lambda v: v + random.random(len(v)).round(2), np.array(list("abcde")).take, np.array)
    columns = {f"c{n}": kinds[n % 3](each) for n, each in enumerate(cells)}
    path, run = write(tmp_path / "a.csv", **columns, y=cells[:3].sum(0) > 6), tmp_path / "run"
    metrics = tables.job(run, path, epochs=6).run().metrics
    assert metrics["auc"] > 0.88 and metrics["loss"] < 0.45
    assert len(tf.train.list_variables(str(run))) < 50


def test_a_named_signature_takes_only_its_own_columns(tmp_path):
    class Halves(trainer.WideAndDeep):
        signatures = {"left": ["doubled"]}  # noqa: RUF012

        def forward(self, features, context):
            return {**super().forward(features, context), "doubled": features["a/bucket"] * 2}

    path = write(tmp_path / "a.csv", a=[0.5, 1.5] * 9, b=[2.5, 3.5] * 9, y=[0, 1] * 9)
    tables.job(tmp_path / "run", path, model=Halves(), max_steps=0, export=True).run()
    left = tf.saved_model.load(str(max(tmp_path.glob("run/export/*")))).signatures["left"]
    assert left(a=tf.constant([1.5, 0.5]))["doubled"].numpy().tolist() == [4, 2]
