"""TwoTower's unknown items, and how it trains on rows that come again."""

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs, tables
from trainer.schema import Column, Table


@pytest.mark.slow
def test_an_unknown_item_ranks_last(tmp_path):
    users = np.arange(400) % 4
    known = trainer.ArraySource({"user": users, "item": users * 2 + np.arange(400) // 200})
    unknown = trainer.ArraySource({"user": users, "item": users + 50})
    job = {"train_data": known, "eval_data": unknown, "optimizer": trainer.Adagrad(0.5)}
    result = jobs.train(tmp_path, model=trainer.TwoTower("user", "item"), export=True, **job)
    assert result.metrics["recall_at_20"] == 0
    served = tf.saved_model.load(str(next(tmp_path.glob("export/*")))).signatures
    items = tf.constant([*range(8), 50], tf.int64)
    for user in (0, 99):
        users = tf.constant([user] * 9, tf.int64)
        scores = served["serving_default"](user=users, item=items)["score"].numpy()
        vectors = served["query"](user=users)["query"] * served["item"](item=items)["item"]
        np.testing.assert_allclose(np.sum(vectors, 1), scores, 1e-5, 1e-6)
        assert scores[-1] < scores[:-1].min() < 0


@pytest.mark.slow
def test_the_stronger_penalty_begins_with_each_parts_second_epoch(tmp_path):
    for day in range(2):
        rows = np.arange(32) + day
        np.savez(tmp_path / f"day-{day}.npz", user=rows % 4, item=rows % 7, label=rows)

    def items(factor, epochs):
        model = trainer.TwoTower("user", "item", repeat_l2_factor=factor)
        days = trainer.NpzSource(tmp_path / "*.npz", parts="file")
        folder = tmp_path / f"run-{factor}-{epochs}"
        jobs.train(folder, model=model, train_data=days, epochs=epochs)
        return jobs.weights(folder)["item"][:, :-1]

    np.testing.assert_array_equal(items(500, 1), items(1, 1))
    assert np.linalg.norm(items(500, 2)) < 0.95 * np.linalg.norm(items(1, 2))


@pytest.mark.slow
def test_retrieval_with_no_settings_repeats_every_row_of_a_lone_part(shell):
    """Each user has one row, so a row that was held out would leave its user with no vector."""
    users = np.arange(600)
    tables.write(shell.folder / "rows.csv", user=users, item=users % 9)
    macros = {"TRAIN_DATA": "rows.csv", "QUERY": "user", "ITEM": "item", "Trainer.export": False}
    shell.run("--gin_file=retrieval.gin", *(f"--gin.{k}={v}" for k, v in macros.items()))
    assert shell.result()["examples"] == 10 * 600
    assert len(jobs.weights(shell.train_dir)["query"]) == 600


@pytest.mark.slow
def test_side_columns_place_unknown_queries_and_items(shell):
    """Each user of a region buys only the items of one genre."""
    random = np.random.default_rng(0)
    users, items = random.integers(300, size=4000), random.integers(40, size=4000) * 5
    items += users % 5
    sides = {"region": [f"r{u % 5}" for u in users], "genre": [f"g{i % 5}|t{i % 3}" for i in items]}
    tables.write(shell.folder / "rows.csv", user=users, item=items, price=items / 7, **sides)
    macros = {
        "TRAIN_DATA": "rows.csv",
        "QUERY": ["user", "region"],
        "ITEM": ["item", "genre", "price"],
    }
    flags = [f"--gin.{name}={value}" for name, value in macros.items()]
    types = "--gin.TableSource.types={'user': 'category', 'item': 'category', 'genre': 'list'}"
    shell.run("--gin_file=retrieval.gin", *flags, types, "--gin.Trainer.epochs=4")
    served = tf.saved_model.load(str(next(shell.train_dir.glob("export/*")))).signatures
    new = tf.constant(["new"] * 5)
    queries = served["query"](user=new, region=tf.constant([f"r{n}" for n in range(5)]))["query"]
    genres = tf.constant([[f"g{n}", "t0"] for n in range(5)])
    for ids in (new, tf.constant([str(n) for n in range(5)])):
        vectors = served["item"](item=ids, genre=genres, price=tf.fill([5], 14.0))["item"]
        scores = (queries @ tf.transpose(vectors)).numpy()
        assert scores.argmax(0).tolist() == scores.argmax(1).tolist() == [*range(5)]


@pytest.mark.parametrize(
    ("rows", "keys", "revision", "expected"),
    [
        (3000, 700, 2, (32, 12)),
        (270_000, 4000, 2, (256, 4)),
        (270_000, 50_000, 2, (128, 12)),
        (10**9, 10**6, 2, (32, 1)),
        (270_000, 4000, 1, (32, 1)),
    ],
)
def test_auto_suits_the_first_part_and_leaves_a_released_run_as_it_is(
    rows, keys, revision, expected
):
    columns = tuple(Column(name=name, type="category", is_key=True, size=keys) for name in "ab")
    table = Table(columns=columns, rows=rows, has_header=True, missing=())
    features = columns[0].features() | columns[1].features()
    schema = trainer.Schema(features=features, table=table, revision=revision)
    model = trainer.TwoTower("a", "b", embedding_size="auto", repeat_l2_factor="auto")
    assert model._suited_to(schema) == expected
