"""examples/estimator. The archive is what its before.py wrote, on TensorFlow 2.15.1."""

import numpy as np
import pytest
import tensorflow as tf

from tests.release.archives import unpack
from tests.support import harness, jobs

EXAMPLE = harness.ROOT / "examples" / "estimator"


@pytest.mark.skipif(not harness.ADULT.is_dir(), reason="needs ../shared/data/adult, or $ADULT_DIR")
@pytest.mark.slow
def test_an_estimator_moves_over_predicts_alike_and_trains_on(shell, monkeypatch):
    unpack(shell, "estimator_2_15")
    flags = [f"--gin_file={EXAMPLE / 'after.gin'}", f"--gin.DATA_DIR={harness.ADULT}"]
    flags.append("--gin.Trainer.warm_start=model")
    moved = shell.start(*flags, "--gin.Trainer.max_steps=0").wait(secs=400)
    assert "fresh " not in moved.stderr and shell.result()["step"] == 0
    before, old = shell.result()["metrics"], jobs.weights(shell.folder / "model")
    for name, value in jobs.weights(shell.train_dir).items():
        assert name.startswith(("trainer/", "global_step")) or (value == old[name]).all()

    monkeypatch.syspath_prepend(EXAMPLE)
    import census

    features, _ = next(iter(census.input_fn(str(harness.ADULT / "adult.test"), 20_000)))
    served = tf.saved_model.load(str(next(shell.train_dir.glob("export/*"))))
    found = served.signatures["serving_default"](**features)["probability"]
    np.testing.assert_allclose(found, np.loadtxt(shell.folder / "model/predictions.txt"), 0, 1e-5)

    cluster = ["launch", "--workers=2", "--ps=2", *flags, "--gin.Trainer.epochs=1"]
    assert "mean_prediction = 0." in shell.start(*cluster).wait(secs=400).stderr
    assert shell.result()["metrics"]["auc"] > max(before["auc"], 0.9)
    saved = jobs.weights(shell.train_dir)
    assert {"wide/linear_model/bias_weights/Ftrl", "deep/dense/kernel/Adagrad"} <= saved.keys()
    tasks = harness.read_json(shell.train_dir / "tasks.json")
    assert [task["job"] for task in tasks].count("ps") == 2 and shell.result()["step"] == 255
