"""The commands, their flags, and what they say to bad input."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import jobs
from tests.support.marks import slow_but

USERS_MODULE = """
import gin, numpy as np, tensorflow as tf, trainer

@gin.configurable
class Line(trainer.Source):
    def __len__(self):
        return 100
    def read(self, indices):
        return {"x": indices[:, None] / 100}, indices / 50

@gin.configurable
class Slope(trainer.Model):
    def forward(self, features, context):
        return {"y": (features["x"] @ tf.compat.v1.get_variable("w", [1, 1]))[:, 0]}
    def loss(self, outputs, labels):
        return tf.square(outputs["y"] - labels)
"""


@pytest.mark.parametrize("loop", slow_but(["monitored"], ["monitored", "supervisor"]))
def test_the_default_job_learns_the_digits_quietly(shell, loop):
    done = shell.run("--job=worker", "--task=0", f"--gin.Trainer.loop={loop}")
    assert shell.result()["metrics"]["accuracy"] >= 0.95
    assert done.stderr.startswith("Training: 1,438 rows") and "WARNING" not in done.stderr
    scores = json.loads(shell.run("evaluate").stdout)
    assert scores == {"step": 1350, **shell.result()["metrics"]}
    assert json.loads(shell.run("evaluate", "--follow").stdout) == scores


def test_help_needs_no_tensorflow():
    program = "import sys; from trainer import cli; cli.run(['--help']); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert "--train_dir" in output and "predict" in output
    assert not {"tensorflow", "pyarrow"} & set(output.split())


@pytest.mark.slow
def test_a_users_module_beside_the_gin_file_and_the_saved_config(shell):
    project = shell.folder / "project"
    project.mkdir()
    (project / "mine.py").write_text(USERS_MODULE)
    (project / "base.gin").write_text("Trainer.optimizer = @SGD()\nSGD.learning_rate = 0.5\n")
    lines = ["import mine", "include 'base.gin'", "Trainer.model = @Slope()"]
    lines += ["Trainer.train_data = @Line()", "Trainer.max_steps = 1e2"]
    (project / "mine.gin").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert "Everything is in order" in shell.run("check", "--gin_file=project/mine.gin").stdout
    assert not shell.train_dir.exists()
    shell.run("--gin_file=project/mine.gin")
    assert jobs.weights(shell.train_dir)["w"] == pytest.approx(2)
    assert (Path(shell.run("export").stdout.strip()) / "saved_model.pb").exists()
    saved = (shell.train_dir / "config.gin").rename(project / "saved.gin")
    shell.run(f"--gin_file={saved}", "--train_dir=again")
    jobs.assert_same_weights(jobs.weights(shell.folder / "again"), jobs.weights(shell.train_dir))


def test_check_says_how_many_rows_the_model_sees(shell):
    flags = jobs.flags(mode="sync", batch_size=96, towers=2, accumulation_steps=3)
    checked = shell.run("check", *shell.cluster(2, 1)["worker-0"], *flags)
    assert "96 rows an update; the model sees 8 at a time" in checked.stdout


@pytest.mark.parametrize("name", slow_but(["RMSProp"], ["RMSProp", "StopAtStepHook"]))
def test_a_users_class_keeps_a_name_that_the_trainer_has_too(shell, name):
    (shell.folder / "mine.py").write_text(USERS_MODULE.replace("Slope", name))
    lines = ["import mine", f"Trainer.model = @{name}()", "Trainer.train_data = @Line()"]
    (shell.folder / "mine.gin").write_text("\n".join(lines))
    shell.run("--gin_file=mine.gin")
    assert "w" in jobs.weights(shell.train_dir)


def test_start_new_model_sets_aside_only_what_a_run_wrote(shell):
    shell.run(*jobs.flags(epochs=2))
    (shell.train_dir / "notes.txt").write_text("mine")
    shell.refused(*jobs.flags(Witness__widht=3), "--start_new_model")
    assert shell.result()["step"] == 32
    shell.run(*jobs.flags(epochs=1), "--start_new_model")
    assert set(jobs.times_seen(shell.train_dir)) == {1}
    assert set(jobs.times_seen(next(shell.train_dir.glob("previous/*")))) == {2}
    assert (shell.train_dir / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lanch"], "Did you mean 'launch'?"),
        (["--gin_fle=a"], "Did you mean 'gin_file'?"),
        (["--gin_file=digit.gin"], "Did you mean 'digits.gin'?"),
        (["--task=-1"], "0 or more"),
        (["--job=master", "--task=1"], "exactly one master"),
        (
            ["--job=ps", "--master_host=localhost:1,localhost:2", "--ps_hosts=localhost:3"],
            "exactly one master",
        ),
        (
            ["--job=worker", "--task=2", "--worker_hosts=localhost:1,localhost:2"],
            "not in the cluster",
        ),
        (["--job=worker", "--worker_hosts=localhost:1", "--ps_hosts=localhost:1"], "same address"),
        (["--gin.Trainer.max_step=5"], "Did you mean 'max_steps'?"),
        (["--gin.Trainer.max_steps=many"], "Trainer.max_steps is 'many'"),
        (["--gin.evl/DigitsSource.split=eval"], "Did you mean 'eval'?"),
        (["--gin.SGD.learning_rate=0.1"], "Nothing uses SGD.learning_rate"),
        (["--gin.wroker/Devices.intra_op_threads=1"], "Did you mean 'worker'?"),
        (["--gin.ps/Devices.gpu_memory_fraction=2"], "up to 1"),
        (["--gin.Devices.require_gpu=True", "--gin.Devices.device_count={'GPU':0}"], "require_gpu"),
        (["--gin_file=fashion_mlp.gin"], "--gin.DATA_DIR=VALUE"),
        (["--gin_file=fashion_mlp.gin", "--gin.DATA_DR=x"], "Did you mean 'DATA_DIR'?"),
        (["--gin_file=tabular.gin", "--gin.TRAIN_DATA=none-*.csv"], "No data file matches"),
        (["--train_dir=abfs://bucket/run"], "no file system for abfs://"),
        (["launch", "--gin.Trainer.mode=allreduce", "--ps=1"], "uses no ps tasks"),
        (["evaluate"], "holds no run"),
        (["predict"], "holds no run"),
    ],
)
def test_bad_input_is_exit_2_with_the_remedy(shell, arguments, message):
    assert message in shell.refused(*arguments)
    assert not list(shell.train_dir.glob("model.*"))


@pytest.mark.slow
def test_a_run_on_a_store_behind_tensorflows_file_layer(shell):
    """file:// takes the same code path as gs://."""
    store = f"--train_dir=file://{shell.train_dir}"
    job = {"eval_data": "@Rows()", "keep_best": "mae", "export": True}
    shell.run(store, *jobs.flags(epochs=1, **job))
    tasks = shell.cluster(1, 1).values()
    for command in [shell.start(store, *task, *jobs.flags(epochs=2, **job)) for task in tasks]:
        command.wait()
    assert set(jobs.times_seen(shell.train_dir)) == {2}
    assert not list(shell.train_dir.glob("state/tasks/*.lock"))
    assert json.loads(shell.run("evaluate", store).stdout)["step"] == 32
