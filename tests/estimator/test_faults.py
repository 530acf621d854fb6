"""An Estimator program on real processes, some of which are killed."""

import json
import os
import signal

import numpy as np
import pytest
import tensorflow as tf

from tests.support import events, harness, jobs

pytestmark = pytest.mark.slow
CLUSTER = ["--workers=2", "--ps=2"]


def await_hold(shell):
    harness.wait_until((shell.folder / "held").exists, explain=shell.logs)


def kill_at_the_hold(shell, task):
    await_hold(shell)
    os.kill(shell.pids()[task], signal.SIGKILL)
    (shell.folder / "gate").unlink()


def learnt(folder):
    return {n: v for n, v in jobs.weights(folder).items() if not n.startswith("trainer/")}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with harness.Shell(tmp_path_factory.mktemp("unbroken")) as shell:
        program = harness.ROOT / "tests/estimator/programs/tally.py"
        shell.run("estimator", "--train_dir=run", *CLUSTER, program, "--together")
        return learnt(shell.train_dir)


@pytest.mark.parametrize(
    ("mode", "task"),
    [("sync", "worker-0"), ("sync", "worker-1"), ("sync", "ps-1"), ("hybrid", "worker-1")],
)
def test_in_sync_a_kill_leaves_the_weights_bit_identical(shell, start, unbroken, mode, task):
    shell.gate()
    job = start(
        "tally.py", "--together", "--hold=14", flags=[*CLUSTER, f"--gin.Trainer.mode={mode}"]
    )
    kill_at_the_hold(shell, task)
    assert json.loads(job.wait().stdout) == 30 and task in job.stderr
    # Each step takes the mean of two workers' gradients.
    assert (unbroken["seen"] == 0.5).all()
    jobs.assert_same_weights(learnt(shell.train_dir), unbroken)


@pytest.mark.parametrize(("task", "options"), [("ps-0", []), ("worker-1", ["--generator"])])
def test_in_async_each_batch_is_trained_once_through_a_kill(shell, start, task, options):
    shell.gate()
    job = start("tally.py", "--hold=25", "--epochs=2", *options, flags=CLUSTER)
    kill_at_the_hold(shell, task)
    assert json.loads(job.wait().stdout) == 120 and task in job.stderr
    assert (learnt(shell.train_dir)["seen"] == 2).all()


def test_a_loop_of_train_and_evaluate_goes_on_where_it_was_killed(shell, start):
    gate, arguments = shell.gate(), ["tally.py", "--plan=rounds", "--hold=35"]
    first = start(*arguments)
    await_hold(shell)
    first.kill()
    gate.unlink()
    counts = json.loads(start(*arguments).wait().stdout)
    assert counts == pytest.approx([1 / 3, 2 / 3, 1, 240])
    # Once it has ended, the same command trains as many steps again.
    assert json.loads(start(*arguments).wait().stdout)[-1] == 480


def test_the_tasks_of_a_tf_config_train_evaluate_and_export(shell, start):
    chief, worker, ps = shell.addresses(3)
    cluster = {"chief": [chief], "worker": [worker], "ps": [ps]}

    def task(role):
        config = json.dumps({"cluster": cluster, "task": {"type": role, "index": 0}})
        return start(
            "tally.py", "--plan=train_and_evaluate", "--hold=15", env={"TF_CONFIG": config}
        )

    gate = shell.gate()
    tasks = {role: task(role) for role in ("chief", "worker", "ps", "evaluator")}
    await_hold(shell)
    tasks["chief"].kill()
    gate.unlink()
    tasks["chief"] = task("chief")
    for command in tasks.values():
        command.wait()
    assert (learnt(shell.train_dir)["seen"] == 1).all()
    (final,) = shell.train_dir.glob("export/final/*")
    served = tf.saved_model.load(str(final)).signatures["serving_default"]
    found = served(row=tf.constant([3, 200], tf.int64), x=tf.zeros([2, 3]))
    np.testing.assert_array_equal(found["count"], [1, 1])
    assert events.read(shell.train_dir / "eval")["count"][-1] == (60, 1.0)


def test_on_a_local_cluster_the_master_evaluates_and_gets_the_result(shell, start):
    job = start("tally.py", "--plan=train_and_evaluate", flags=["--workers=2", "--ps=1"])
    assert json.loads(job.wait().stdout) == 1.0
    assert len([*shell.train_dir.glob("export/final/*")]) == 1
