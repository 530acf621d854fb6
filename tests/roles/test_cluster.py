"""Clusters of real processes, without faults."""

import json
import socket

import numpy as np
import pytest

import trainer
from tests.support import harness, jobs


@pytest.mark.parametrize(
    ("mode", "workers", "ps"),
    [("sync", 1, 1), ("sync", 3, 2), ("allreduce", 3, 0), ("hybrid", 3, 2), ("async", 1, 2)],
)
@pytest.mark.slow
def test_workers_agree_with_one_process(shell, uneven, mode, workers, ps):
    """Two workers are compared in test_faults.py, where one of them is killed too."""
    roles = [f"--workers={workers}", f"--ps={ps}", f"--gin.Trainer.mode={mode}"]
    shell.run("launch", *roles, *uneven.flags)
    jobs.assert_same_weights(jobs.weights(shell.train_dir), uneven.weights, 1e-5)
    assert not any(map(harness.is_alive, shell.pids().values()))


@pytest.mark.parametrize("mode", ["sync", "allreduce"])
@pytest.mark.slow
def test_half_precision_transfer_stays_close(shell, uneven, mode):
    flags = [f"--gin.Trainer.mode={mode}", "--gin.Trainer.transfer_dtype=bfloat16"]
    shell.run("launch", "--workers=2", *uneven.flags, *flags)
    found = jobs.weights(shell.train_dir)
    jobs.assert_same_weights(found, uneven.weights, 0.03)
    assert not np.array_equal(found["first"], uneven.weights["first"])


@pytest.mark.slow
def test_three_workers_gradients_are_added_in_a_fixed_order(shell):
    """AddN picks its order at run time, and graph optimisers like to introduce it."""
    shell.run("launch", "--workers=3", *jobs.flags(mode="sync", max_steps=2, trace_steps=[2]))
    ran = harness.read_json(shell.train_dir / "timelines" / "step-2-worker-0.json")["traceEvents"]
    sums = [event["args"] for event in ran if event["name"] == "AddN" and event["ph"] == "X"]
    assert any(event["name"] == "AddV2" for event in ran)
    assert not [args for args in sums if "input2" in args]


@pytest.mark.slow
def test_tasks_start_in_any_order_and_a_late_one_trains_nothing(shell):
    tasks, flags = shell.cluster(3, 1), jobs.flags(epochs=3, Rows__secs=0.002)
    worker = shell.start(*tasks["worker-1"], *flags)
    worker.wait_for_text("Waiting for worker-0 at localhost")
    master = shell.start(*tasks["worker-0"], *flags)
    master.wait_for_text("Waiting for ps-0")
    for command in (shell.start(*tasks["ps-0"], *flags), master, worker):
        command.wait()
    assert "already finished" in shell.run(*tasks["worker-2"], *flags).stderr
    assert set(jobs.times_seen(shell.train_dir)) == {3}


@pytest.mark.slow
def test_a_slow_worker_holds_nobody_up_and_rows_count_once(shell):
    """Worker 1 stays in its hook, holding batches, until the job has ended."""
    gate = shell.gate()
    flags = [*jobs.flags(epochs=5), *jobs.held(1, gate, shell.folder)]
    job = shell.start("launch", "--workers=2", "--ps=2", *flags)
    shell.wait_for_step(1, "worker-1")
    gate.unlink()
    job.wait()
    assert shell.beat("worker-1")["step"] <= 2
    assert set(jobs.times_seen(shell.train_dir)) == {5}


@pytest.mark.slow
def test_a_run_moves_between_shapes_and_modes(shell):
    shapes = [("async", 2, 2, 9), ("sync", 2, 3, 21), ("allreduce", 2, 0, 27), ("sync", 1, 0, 48)]
    for mode, workers, ps, steps in shapes:
        flags = jobs.flags(mode=mode, max_steps=steps)
        shell.run("launch", f"--workers={workers}", f"--ps={ps}", *flags)
    assert set(jobs.times_seen(shell.train_dir)) == {3}


@pytest.mark.slow
def test_every_id_keeps_its_vector_and_slots_when_the_shards_change(shell):
    """Each variable has an optimizer of another kind."""
    kinds = {"table": "Adagrad", "seen": "SignedMean", "first": "RMSProp", "": "Adam"}
    written = ", ".join(f"{pattern!r}: @{kind}()" for pattern, kind in kinds.items())
    for ps, steps in ((2, 9), (3, 20), (1, 30)):
        flags = jobs.flags(optimizer=f"{{{written}}}", max_steps=steps, Adagrad__row_wise=True)
        shell.run("launch", f"--ps={ps}", *flags)
    made = [trainer.Adagrad(row_wise=True), jobs.SignedMean(), trainer.RMSProp(), trainer.Adam()]
    jobs.train(shell.folder / "whole", optimizer=dict(zip(kinds, made, strict=True)), max_steps=30)
    expected = jobs.weights(shell.folder / "whole")
    assert expected["table/RowAdagrad"].shape == (30,)
    assert {"seen/total", "first/RMSProp", "second/Adam_1"} <= expected.keys()
    jobs.assert_same_weights(jobs.weights(shell.train_dir), expected, 1e-5)


@pytest.mark.slow
def test_tf_config_with_a_chief_and_an_evaluator_that_stops_every_role(shell):
    jobs_ = dict(zip(("chief", "worker", "ps"), ([a] for a in shell.addresses(3)), strict=True))
    flags = jobs.flags(epochs=10**5, eval_data="@Rows()", eval_steps=20)
    flags += ["--gin.EarlyStopping.metric=mae", "--gin.EarlyStopping.min_delta=99"]
    gate, commands = shell.gate(), []
    # Until it is known to be there, the master would do the evaluator's work.
    flags += jobs.flags(hooks="[@At(), @EarlyStopping()]", At__step=1, At__action="wait")[1:]
    flags.append(f"--gin.At.path={gate}")
    for job in ("evaluator", *jobs_):
        config = {"cluster": jobs_, "task": {"type": job, "index": 0}, "environment": "cloud"}
        commands.append(shell.start(*flags, env={"TF_CONFIG": json.dumps(config)}))
    harness.wait_until(lambda: shell.beat("evaluator-0").get("serving"), explain=shell.logs)
    shell.wait_for_step(1, "worker-0")
    gate.unlink()
    for command in commands:
        command.wait()
    assert shell.beat("evaluator-0")["step"] == shell.result()["step"]


@pytest.mark.parametrize("mode", ["async", "sync", "allreduce"])
@pytest.mark.slow
def test_a_workers_hook_stops_the_cluster(shell, mode):
    flags = jobs.flags(mode=mode, epochs=10**5, hooks="[@At()]", At__step=9, At__action="stop")
    shell.run("launch", "--workers=2", *flags, "--gin.At.on_master=False")
    assert 9 <= shell.result()["step"] == jobs.weights(shell.train_dir)["global_step"]


@pytest.mark.slow
def test_a_cluster_with_no_steps_to_take_evaluates_and_exports(shell):
    flags = jobs.flags(max_steps=0, eval_data="@Rows()", export=True)
    shell.run("launch", "--workers=2", "--evaluator", *flags)
    assert (shell.result()["step"], shell.result()["metrics"]["examples"]) == (0, 256)
    assert list(shell.train_dir.glob("export/*/saved_model.pb"))


@pytest.mark.slow
def test_a_peer_that_never_comes_is_named(shell):
    tasks = shell.cluster(1, 1)
    done = shell.run(*tasks["worker-0"], *jobs.flags(startup_timeout_secs=2), code=200)
    address = tasks["ps-0"][-1].removeprefix("--ps_hosts=")
    assert f"ps-0 at {address}, which refuses connections" in done.stderr


def test_a_taken_port_is_refused(shell):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        hosts = [
            f"--worker_hosts={shell.addresses(1)[0]}",
            f"--ps_hosts=localhost:{holder.getsockname()[1]}",
        ]
        assert "cannot use port" in shell.refused("--job=ps", *hosts, *jobs.flags())
