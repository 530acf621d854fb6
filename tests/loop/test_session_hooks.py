"""TensorFlow's SessionRunHooks."""

import re
import shutil

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs

v1 = tf.compat.v1


class Named(jobs.Witness):
    def forward(self, features, context):
        tf.identity(features["row"], name="rows")
        v1.add_to_collection("sizes", tf.size(features["row"]))
        return super().forward(features, context)


class Recorder(v1.train.SessionRunHook):
    def begin(self):
        self.calls, self.rows = [], []
        self._wanted = [v1.train.get_global_step(), "rows:0", *v1.get_collection("sizes")]
        (self._second,) = v1.trainable_variables("second")

    def after_create_session(self, session, coord):
        self.calls.append(("start", session.run(v1.train.get_global_step())))

    def before_run(self, run_context):
        return v1.train.SessionRunArgs(self._wanted)

    def after_run(self, run_context, run_values):
        step, rows, size = run_values.results
        self.calls.append((step, size, run_context.session.run(self._wanted[0])))
        self.rows += rows.tolist()

    def end(self, session):
        self.second = session.run(self._second)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The folder of a run of three steps, and the weights that it goes on to with no hook."""
    folder = tmp_path_factory.mktemp("plain")
    jobs.train(folder / "begun", max_steps=3)
    jobs.train(folder / "whole")
    return folder / "begun", jobs.weights(folder / "whole")


@pytest.mark.parametrize("loop", ["monitored", "supervisor"])
def test_a_hook_sees_every_step_and_changes_nothing(tmp_path, plain, loop):
    begun, expected = plain
    shutil.copytree(begun, tmp_path / "hooked")
    hook = Recorder()
    jobs.train(tmp_path / "hooked", model=Named(), hooks=[hook], loop=loop)
    assert hook.calls == [("start", 3), *((step, 16, step + 1) for step in range(3, 16))]
    assert len(set(hook.rows)) == 13 * 16
    jobs.assert_same_weights(jobs.weights(tmp_path / "hooked"), expected)
    np.testing.assert_array_equal(hook.second, expected["second"])


@pytest.mark.parametrize(
    ("mode", "loop"), [("sync", "supervisor"), ("allreduce", "monitored"), ("async", "monitored")]
)
@pytest.mark.slow
def test_stock_hooks_from_gin_log_and_stop_a_cluster(shell, mode, loop):
    hooks = "[@LoggingTensorHook(), @StopAtStepHook(), @NanTensorHook()]"
    flags = jobs.flags(
        mode=mode, loop=loop, hooks=hooks, epochs=10**5, StopAtStepHook__last_step=21
    )
    flags += ["--gin.LoggingTensorHook.tensors=['global_step', 'loss']"]
    flags += ["--gin.LoggingTensorHook.every_n_iter=5", "--gin.NanTensorHook.loss_tensor=loss:0"]
    shell.run("launch", "--workers=2", *flags)
    logs = "".join(path.read_text() for path in shell.train_dir.glob("logs/*"))
    assert re.search(r"global_step = \d+, loss = -?\d", logs)
    step = shell.result()["step"]
    assert step == 21 or (mode == "async" and step > 21)
    assert jobs.times_seen(shell.train_dir).sum() == step * 16


def test_a_nan_hook_ends_the_job_and_nothing_bad_is_saved(tmp_path):
    class Unstable(jobs.Witness):
        def forward(self, features, context):
            tf.identity(tf.math.sqrt(6.5 - tf.cast(context.step, tf.float32)), name="root")
            return super().forward(features, context)

    with pytest.raises(v1.train.NanLossDuringTrainingError):
        jobs.train(
            tmp_path, model=Unstable(), hooks=[v1.train.NanTensorHook("root:0")], checkpoint_steps=5
        )
    assert jobs.weights(tmp_path)["global_step"] == 5


def test_a_hook_cannot_take_a_batch_from_training(tmp_path):
    class Greedy(v1.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            run_context.session.run("rows:0")

    with pytest.raises(trainer.ConfigError, match="Greedy ran a tensor that needs a batch"):
        jobs.train(tmp_path, model=Named(), hooks=[Greedy()])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: v1.train.CheckpointSaverHook(path, save_steps=5), "Trainer.checkpoint_steps"),
        (
            lambda path: v1.train.SummarySaverHook(5, None, path, summary_op="x"),
            "Trainer.summary_steps",
        ),
        (lambda path: v1.train.GlobalStepWaiterHook(5), "Trainer.mode"),
        (lambda path: v1.train.LoggingTensorHook(["lose"], 1), "LoggingTensorHook asks.*lose"),
        (lambda path: v1.train.NanTensorHook("lose:0"), "NanTensorHook asks.*lose"),
    ],
)
def test_a_hook_that_cannot_work_is_refused_with_the_remedy(tmp_path, make, message):
    with pytest.raises(trainer.ConfigError, match=message):
        jobs.train(tmp_path, hooks=[make(str(tmp_path))])
