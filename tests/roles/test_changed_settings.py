"""Tasks whose settings differ from each other's, or from those that the ps tasks last served."""

import psutil
import pytest
import tensorflow as tf

from tests.support import harness, jobs, keyed_job
from trainer.variables.keyed.register import hash_table

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("mode", "change", "named"),
    [
        ("async", {"SGD__learning_rate": 0.5}, "the optimizer's learning rate."),
        ("sync", {"Witness__dropout": 0.5}, "the model's settings."),
        ("allreduce", {"batch_size": 8}, "Trainer.batch_size (8 here, and 16 on the master)."),
    ],
)
def test_a_worker_that_would_compute_otherwise_is_refused(shell, mode, change, named):
    tasks = shell.cluster(2, int(mode != "allreduce"))
    usual = {"mode": mode, "epochs": 10**6}
    odd = tasks.pop("worker-1")
    others = [shell.start(*task, *jobs.flags(**usual)) for task in tasks.values()]
    message = shell.refused(*odd, *jobs.flags(**usual, **change))
    assert f"worker-1 and the master differ in {named} Give every task the same" in message
    assert not shell.beat("worker-1")["trained"]
    if mode == "async":
        shell.wait_for_step((shell.beat("worker-0").get("step") or 0) + 200)
        assert not (shell.train_dir / "state/failure.json").exists()
    for other in others:
        assert other.code is None if mode == "async" else other.wait(2)


def test_a_model_that_differs_even_from_itself_is_not_refused(shell):
    flags = jobs.flags(mode="sync", epochs=1, model="@Jittery()")
    shell.run("launch", "--workers=2", *flags)
    assert set(jobs.times_seen(shell.train_dir)) == {1}


def test_a_new_rate_for_every_worker_takes_over_the_live_weights(shell):
    tasks = shell.cluster(2, 1)
    usual = {"mode": "sync", "epochs": 2, "checkpoint_secs": None}
    ps = shell.start(*tasks.pop("ps-0"), *jobs.flags(**usual))
    waiting = jobs.flags(**usual, hooks="[@At()]", At__step=16, At__action="wait", At__path="/")
    workers = [shell.start(*task, *waiting) for task in tasks.values()]
    shell.wait_for_step(16)
    for worker in workers:
        worker.kill()
    doubled = jobs.flags(**usual, SGD__learning_rate=2 / 64)
    master, worker = (shell.start(*task, *doubled) for task in tasks.values())
    for task in (master, worker, ps):
        task.wait()
    assert "Resuming step 16 from the weights on the ps tasks" in master.stderr
    assert set(jobs.times_seen(shell.train_dir)) == {1 + 2}


def test_a_ps_frees_its_store_when_the_optimizer_changes(shell):
    """The table and Adagrad's slot are 100 MB each. A store comes back after it was freed."""
    tasks = shell.cluster(1, 1)
    ps = shell.start(*tasks["ps-0"], *jobs.flags())
    usual = {"model": "@Laden()", "Laden__megabytes": 100, "checkpoint_secs": None}
    usual |= {"hooks": "[@At()]", "At__action": "wait", "At__path": "/", "delta_secs": None}
    used = []
    for step, optimizer in enumerate(["Adagrad", "Momentum", "RMSProp", "Adagrad"], 1):
        flags = jobs.flags(**usual, optimizer=f"@{optimizer}()", At__step=step)
        master = shell.start(*tasks["worker-0"], *flags)
        shell.wait_for_step(step)
        used.append(psutil.Process(ps.pid).memory_info().rss)
        master.kill()
    assert max(used) < used[0] + 100e6, used
    shell.run(*tasks["worker-0"], *jobs.flags(model="@Laden()", Laden__megabytes=100))
    assert set(jobs.times_seen(shell.train_dir)) == {1}


def test_every_ps_frees_a_keyed_store(shell):
    tasks = shell.cluster(1, 2)
    for name in ("ps-0", "ps-1"):
        shell.start(*tasks[name], *keyed_job.flags())
    waiting = {"hooks": "[@At()]", "At__action": "wait", "At__path": "/"}
    found = []
    for step, optimizer in ((5, "Adagrad"), (6, "Momentum")):
        flags = keyed_job.flags(**waiting, optimizer=f"@{optimizer}()", At__step=step)
        master = shell.start(*tasks["worker-0"], *flags)
        shell.wait_for_step(step)
        master.kill()
        layout = harness.read_json(shell.train_dir / "state" / "generation.json")["layout"]
        found.append(layout)
        address = tasks["ps-0"][-1].removeprefix("--ps_hosts=").split(",")[0]
        for each in found:
            assert _holds_keys(address, each) == [each == layout] * 4


def _holds_keys(address, layout):
    """For each ps, whether it has the first group's vectors, and any key in their index."""
    config = tf.compat.v1.ConfigProto(device_filters=["/job:ps"])
    with tf.Graph().as_default(), tf.compat.v1.Session(f"grpc://{address}", config=config) as there:
        answers = []
        for shard in range(2):
            with tf.device(f"/job:ps/task:{shard}"):
                name = f"store_{layout}/0/live/{shard}/part_0"
                vectors = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=None, shared_name=name)
                index = hash_table(f"store_{layout}/0/keyed/{shard}/admitted/index")
                answers.append(tf.raw_ops.VarIsInitializedOp(resource=vectors))
                answers.append(tf.raw_ops.LookupTableSizeV2(table_handle=index) > 0)
        return there.run(answers)
