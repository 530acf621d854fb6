"""The built-in models on TableSource.keys."""

import csv
import io

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import harness, keyed_job, tables

RETAIL = harness.SHARED_DATA / "retail"


def signatures(train_dir):
    return tf.saved_model.load(str(max((train_dir / "export").iterdir()))).signatures


def clicks(first, rows=1500):
    users = first + np.random.default_rng(first).integers(30, size=rows)
    tags = [f"t{user % 3}|t{user % 5}" * bool(user % 7) for user in users]
    return {"user_id": users, "tags": tags, "shop": ["a", "b", ""] * (rows // 3), "y": users % 2}


@pytest.mark.slow
def test_wide_and_deep_learns_ids_that_come_later_in_any_format(tmp_path):
    def run():
        model = trainer.WideAndDeep(crosses=[["user_id", "shop"]])
        job = tables.job(tmp_path / "run", data, {"keys": True}, model=model, epochs=3, export=True)
        return job.run().metrics["accuracy"]

    data = tables.write(tmp_path / "data/1.csv", **clicks(100)).parent
    run()
    tables.write(data / "2.parquet", **clicks(120))
    assert run() == 1
    assert len(keyed_job.table(tmp_path / "run", "wide/user_id")) == 50
    assert len(keyed_job.table(tmp_path / "run", "wide/tags")) == 5
    assert len(keyed_job.table(tmp_path / "run", "wide/shop")) == 2
    users = tf.constant(["101", "148.0", " 149"])
    inputs = {"tags": tf.constant([["t1", ""], ["", ""], ["t2", "t4"]]), "shop": ["a", "", "c"]}
    served = signatures(tmp_path / "run")["serving_default"]
    found = served(user_id=users, **{name: tf.constant(v) for name, v in inputs.items()})
    assert found["class"].numpy().tolist() == [b"1", b"0", b"1"]


@pytest.mark.slow
def test_keys_take_over_the_vectors_of_a_vocabulary(tmp_path):
    path = tables.write(tmp_path / "1.csv", **clicks(100) | {"shop": ["a", "b"] * 750})
    before = tables.job(tmp_path / "a", path, epochs=2).run().metrics
    with pytest.raises(trainer.ConfigError, match="began with vocabularies"):
        tables.job(tmp_path / "a", path, {"keys": True}, epochs=3).run()
    job = tables.job(tmp_path / "b", path, {"keys": True}, warm_start=tmp_path / "a", max_steps=0)
    assert job.run().metrics["loss"] == pytest.approx(before["loss"], rel=1e-4)
    assert before["loss"] < 0.1 and len(keyed_job.table(tmp_path / "b", "deep/user_id")) == 30


@pytest.mark.slow
def test_two_towers_recall_is_that_of_its_exported_vectors(shell):
    random = np.random.default_rng(0)

    def write(name, rows, items):
        users = random.integers(44, size=rows)
        bought = (users % 4 + 4 * random.zipf(1.3, size=rows)) % items
        names = [f"u{user}" * int(user < 40) for user in users]
        tables.write(shell.folder / name, note=users, user=names, item=bought)
        return names, bought

    _, known = write("train.csv", 6000, 200)
    users, wanted = write("eval.csv", 700, 240)
    macros = {"TRAIN_DATA": "train.csv", "EVAL_DATA": "eval.csv", "QUERY": "user", "ITEM": 2}
    shell.run("--gin_file=retrieval.gin", *(f"--gin.{k}={v}" for k, v in macros.items()))
    assert shell.result()["chosen_step"] < shell.result()["step"], "it stopped by itself"
    served, known = signatures(shell.train_dir), np.unique(known)
    queries = served["query"](user=tf.constant(users))["query"].numpy()
    items = served["item"](item=tf.constant(known.astype(str)))["item"].numpy()
    best = known[np.argsort(-queries @ items.T)[:, :20]]
    recall = (best == wanted[:, None]).any(1).mean()
    assert shell.result()["metrics"]["recall_at_20"] == pytest.approx(recall, abs=0.002)
    popular = np.isin(wanted, np.argsort(-np.bincount(wanted))[:20]).mean()
    assert recall > popular + 0.1
    predicted = shell.run("predict", "--signature=item", "--input=eval.csv").stdout
    assert len(list(csv.DictReader(io.StringIO(predicted)))) == 700


@pytest.mark.skipif(not RETAIL.exists(), reason="needs ../shared/data/retail")
@pytest.mark.slow
def test_retrieval_replays_real_days_on_a_cluster(shell):
    macros = {"TRAIN_DATA": RETAIL / "2010-12-0*", "QUERY": "CustomerID", "ITEM": "StockCode"}
    macros |= {"TableSource.parts": "file", "Trainer.evaluate_parts": True}
    flags = [f"--gin.{name}={value}" for name, value in macros.items()]
    shell.run("launch", "--workers=2", "--ps=2", "--gin_file=retrieval.gin", *flags)
    first, *later = shell.result()["parts"]
    assert (first["rows"], first["metrics"]["recall_at_20"], len(later)) == (3108, 0, 7)
    assert np.mean([part["metrics"]["recall_at_20"] for part in later]) > 0.05
