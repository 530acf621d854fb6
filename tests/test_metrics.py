"""Ranking scores and slices equal what scikit-learn and pandas compute."""

import math

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn import metrics as sk

import trainer
from tests.support import events, jobs, tables
from tests.support.marks import slow
from trainer import metrics


def frame(seed, rows=400):
    random = np.random.default_rng(seed)
    y = random.integers(2, size=rows)
    columns = {"y": y, "p": (0.2 * y + 0.05 + 0.7 * random.random(rows)).round(1 + seed % 3)}
    columns["p"] = np.clip(columns["p"], 0.05, 0.95).astype(np.float32)
    columns["user"] = [f"u{n}" for n in random.integers(rows // 5, size=rows)]
    columns["country"] = random.choice(["NO", "a/b", ""], rows, p=[0.6, 0.3, 0.1]).astype("U4")
    columns["country"][:3] = "rare"
    return pd.DataFrame(columns | {"w": random.choice([0, 0.5, 1, 4], rows)})


def expected(rows):
    def mean(score, weight, is_defined):
        groups = [group for _, group in rows[rows.w > 0].groupby("user") if is_defined(group)]
        return np.average([*map(score, groups)], weights=[*map(weight, groups)])

    def ndcg(group):
        return sk.ndcg_score([group.y], [group.p], k=3) if len(group) > 1 else 1

    rate = np.average(rows.y, weights=rows.w)
    constant = sk.log_loss(rows.y, np.full(len(rows), rate), sample_weight=rows.w)
    return {
        "gauc": mean(
            lambda group: sk.roc_auc_score(group.y, group.p, sample_weight=group.w),
            lambda group: group.w.sum(),
            lambda group: group.y.nunique() == 2,
        ),
        "ndcg": mean(ndcg, lambda group: group.w.mean(), lambda group: group.y.any()),
        "calibration": np.average(rows.p, weights=rows.w) / rate,
        "entropy": sk.log_loss(rows.y, rows.p.astype(float), sample_weight=rows.w) / constant,
        "own": float(rows.w @ rows.p),
        "mean": np.average(rows.p, weights=rows.w),
    }


class Judged(trainer.Model):
    def forward(self, features, context):
        return {"p": features["p"] + 0 * tf.compat.v1.get_variable("unused", [])}

    def loss(self, outputs, labels):
        return outputs["p"]

    def metrics(self, outputs, labels):
        p, metric = outputs["p"], trainer.Metric
        return {
            "gauc": metric.gauc(labels, p, "user"),
            "ndcg": metric.ndcg(labels, p, "user", 3),
            "calibration": metric.calibration(labels, p),
            "entropy": metric.normalized_entropy(labels, p),
            "own": metric(lambda p, weights: weights @ p, p, weighted=True),
            "mean": p,
        }


def assert_scores(found, rows):
    wanted = expected(rows)
    for value in ("NO", "a/b"):
        own = expected(rows[rows.country == value])
        wanted |= {f"{name}/country={value}": score for name, score in own.items()}
        assert found[f"examples/country={value}"] == (rows.country == value).sum()
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, 1e-5)
    assert not [name for name in found if name.endswith(("=", "=rare"))]


@pytest.mark.parametrize("seed", range(3))
def test_groups_ties_weights_and_graded_labels(seed):
    rows = frame(seed)
    rows["y"] *= np.random.default_rng(seed).integers(1, 2 + seed, len(rows))
    arrays = [rows[name].to_numpy() for name in ("y", "p", "user", "w")]
    groups = [g for _, g in rows[rows.w > 0].groupby("user") if g.y.any()]
    scores = [sk.ndcg_score([g.y], [g.p], k=2) if len(g) > 1 else 1 for g in groups]
    wanted = np.average(scores, weights=[group.w.mean() for group in groups])
    assert metrics.mean_ndcg(*arrays, k=2) == pytest.approx(wanted)
    rows["y"] = rows.y.clip(0, 1)
    assert metrics.grouped_auc(*arrays) == pytest.approx(expected(rows)["gauc"])


@pytest.mark.parametrize(("label", "weight"), [(0, 1), (1, 0)])
def test_a_score_with_nothing_to_go_by_is_undefined(label, weight):
    y, p, groups, w = np.full(4, label), np.full(4, 0.5), np.arange(4) // 2, np.full(4, weight)
    found = [metrics.grouped_auc(y, p, groups, w), metrics.mean_ndcg(y, p, groups, w, 2)]
    found += [metrics.calibration(y, p, w), metrics.normalized_entropy(y, p, w)]
    assert all(map(math.isnan, found))


@pytest.mark.parametrize("in_shards", [False, slow(True)])
def test_slices_and_groups_of_unused_columns_for_each_part_and_in_tensorboard(
    tmp_path, monkeypatch, in_shards
):
    if in_shards:
        monkeypatch.setattr("trainer.sources.cache.index._LEAST_FILE_BYTES", 0)
        monkeypatch.setattr("trainer.sources.cache.index._LEAST_PIECE_BYTES", 512)
        monkeypatch.setattr("trainer.sources.cache.index._LEAST_SHARD_BYTES", 512)
    parts = [frame(seed) for seed in range(3)]
    for name, rows in zip(["data/0.csv", "data/1.parquet", "held.csv"], parts, strict=True):
        tables.write(tmp_path / name, **rows.to_dict("list"))
    source = {"label": "y", "weight": "w", "features": ["p"], "types": {"p": "raw"}}
    source |= {"eval_files": tmp_path / "held.csv", "parts": "file"}
    settings = {"model": Judged(), "slices": ["country"], "evaluate_parts": True}
    result = tables.job(tmp_path / "run", tmp_path / "data", source, **settings).run()
    stored = (tmp_path / "run/state/parts/0.json").read_text()
    assert ('"listed"' in stored) == in_shards
    for found, rows in zip(
        [*(p["metrics"] for p in result.parts), result.metrics], parts, strict=True
    ):
        assert_scores(found, rows)
    ((_, shown),) = events.read(tmp_path / "run/eval")["gauc/country=NO"]
    assert shown == pytest.approx(result.metrics["gauc/country=NO"])
    assert len(events.read(tmp_path / "run")["next_part/ndcg/country=a/b"]) == 2


def test_features_serve_as_columns_and_a_name_that_is_none_is_refused(tmp_path):
    rows = frame(0)
    features = {name: np.array(rows[name].tolist()) for name in ("p", "user", "country")}
    source = trainer.ArraySource(features, rows.y.to_numpy(), weights=rows.w.to_numpy())
    job = {"model": Judged(), "train_data": source, "eval_data": source}
    with pytest.raises(trainer.ConfigError, match="Did you mean 'country'"):
        jobs.train(tmp_path, **job, slices="contry")
    with pytest.raises(trainer.ConfigError, match="slices needs rows to score"):
        jobs.train(tmp_path, **job | {"eval_data": None}, slices="country")
    assert_scores(jobs.train(tmp_path, **job, slices="country").metrics, rows)


@pytest.mark.slow
def test_wide_and_deep_ranks_within_a_column_whose_values_share_their_ids(tmp_path):
    rows = frame(1).drop(columns="w")
    path = tables.write(tmp_path / "rows.csv", **rows.to_dict("list"))
    source = {"label": "y", "eval_files": path, "max_vocabulary": 0, "hash_buckets": 2}
    tables.write(tmp_path / "data/rows.csv", **frame(2).drop(columns="w").to_dict("list"))
    job = tables.job(
        tmp_path / "run",
        tmp_path / "data",
        source,
        epochs=2,
        model=trainer.WideAndDeep(group="user"),
    )
    found = job.run().metrics
    inputs = {name: tf.constant(rows[name].tolist()) for name in ("p", "user", "country")}
    served = tf.saved_model.load(job.export()).signatures["serving_default"](**inputs)
    wanted = expected(rows.assign(p=served["probabilities"].numpy()[:, 1], w=1.0))
    assert [found[name] for name in ("gauc", "calibration", "normalized_entropy")] == pytest.approx(
        [wanted[name] for name in ("gauc", "calibration", "entropy")], 1e-4
    )
