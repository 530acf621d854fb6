"""What TwoTower makes of an item that it has never seen."""

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs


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
