"""The YouTube-8M models, on generated records of the real schema."""

import csv
import io

import numpy as np
import pytest

from tests.support.marks import slow
from tests.support.records import example, write_records

CLASSES = 30


def videos(count, seed, frames):
    looks = np.random.default_rng(0).normal(size=(CLASSES, 1152))
    random = np.random.default_rng(seed)
    for index in range(count):
        labels = random.choice(CLASSES, random.integers(1, 4), replace=False)
        context = {"id": f"v{index}", "labels": labels}
        steps = looks[labels].mean(0) + random.normal(0, 2, (random.integers(1, 9), 1152))
        if frames:
            packed = np.clip((steps + 2) * 64, 0, 255).astype(np.uint8)
            parts = {"rgb": packed[:, :1024], "audio": packed[:, 1024:]}
            yield labels, example(context, {n: [r.tobytes() for r in p] for n, p in parts.items()})
        else:
            mean = steps.mean(0)
            yield labels, example({**context, "mean_rgb": mean[:1024], "mean_audio": mean[1024:]})


def scores(probabilities, truths):
    ranked = np.argsort(-probabilities, 1)
    pairs = list(zip(ranked, truths, strict=True))
    pooled = [
        (-p[c], c in t) for p, (r, t) in zip(probabilities, pairs, strict=True) for c in r[:20]
    ]
    hits = np.array([hit for _, hit in sorted(pooled)])
    precisions = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return {
        "hit_at_one": np.mean([order[0] in truth for order, truth in pairs]),
        "perr": np.mean([np.isin(order[: len(truth)], truth).mean() for order, truth in pairs]),
        "gap": precisions[hits].sum() / sum(map(len, truths)),
    }


@pytest.mark.parametrize(
    "flags",
    [
        slow(["--gin_file=youtube8m.gin"]),
        ["--gin_file=youtube8m.gin", "--gin.Trainer.model=@VideoLogistic()"],
        slow(["--gin_file=youtube8m_frames.gin", "--gin.FrameLevelModel.hidden_units=128"]),
    ],
)
def test_a_model_learns_and_its_metrics_match_its_predictions(shell, flags):
    frames = "frames" in flags[0]
    write_records(shell.folder / "train.tfrecord", [r for _, r in videos(800, 1, frames)])
    truths, held_out = zip(*videos(70, 2, frames), strict=True)
    write_records(shell.folder / "eval.tfrecord", held_out)
    data = ["--gin.TRAIN_DATA=train*.tfrecord", "--gin.EVAL_DATA=eval.tfrecord"]
    small = [f"--gin.YouTube8MSource.classes={CLASSES}", "--gin.Trainer.batch_size=16"]
    shell.run(*flags, *data, *small)
    output = shell.run("predict", "--input=eval.tfrecord", "--key=id").stdout
    rows = list(csv.DictReader(io.StringIO(output)))
    assert rows[3]["id"] == "v3"
    found = np.array([[float(row[f"probability_{c}"]) for c in range(CLASSES)] for row in rows])
    metrics = shell.result()["metrics"]
    for name, value in scores(found, truths).items():
        assert metrics[name] == pytest.approx(value, abs=1e-4) and value > 0.6
