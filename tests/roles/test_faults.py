"""Real signals to real processes, judged by the weights."""

import os
import resource
import signal

import psutil
import pytest

from tests.campaign.__main__ import TRIALS
from tests.campaign.sites import Hosts, Launched
from tests.campaign.trial import Shape, Trial
from tests.support import harness, jobs, netns
from tests.support.marks import slow

ENDLESS = {"epochs": 10**5, "Rows__secs": 0.0005}


@pytest.mark.parametrize(
    ("shape", "site", "loop", "hardship", "kinds"),
    [
        (Shape(None), Launched, "supervisor", "frequent", ["kill"]),
        (Shape("async", 2, 2, weighted=True), Launched, "supervisor", "storage", None),
        (Shape("sync", 2, 1, weighted=True), Launched, "monitored", "none", None),
        (Shape("allreduce", 2), Launched, "monitored", "arrivals", None),
        (Shape("hybrid", 2, 1), Launched, "supervisor", "none", ["kill"]),
        (Shape("sync", 2, 2), Launched, "supervisor", "operations", ["kill"]),
        (Shape("async", 2, 1), Hosts, "monitored", "none", ["cut", "replace"]),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.slow
def test_a_short_campaign(shell, shape, site, loop, hardship, kinds):
    if site is Hosts and (reason := netns.available()):
        pytest.skip(reason)
    kind = TRIALS.get(hardship, Trial)
    unbroken = shape.mode != "async" and kind.unbroken_weights(shell.folder / "unbroken", shape)
    trial = kind(shell, shape, site, loop, 1, hardship)
    trial.run(3, kinds)
    trial.check(unbroken)


@pytest.mark.parametrize(
    ("mode", "workers", "ps"), [(None, 1, 0), ("sync", 2, 1), ("allreduce", 2, 0), ("hybrid", 2, 1)]
)
def test_a_job_with_a_killed_worker_agrees_with_one_unbroken_process(
    shell, uneven, mode, workers, ps
):
    gate, victim = shell.gate(), f"worker-{workers - 1}"
    hold = {"hooks": "[@At()]", "At__step": 11, "At__action": "wait", "At__path": gate}
    flags = [*uneven.flags, *jobs.flags(**hold, mode=mode, checkpoint_steps=8)[1:]]
    job = shell.start("launch", f"--workers={workers}", f"--ps={ps}", *flags)
    shell.wait_for_step(11)
    harness.wait_until((shell.train_dir / "model.ckpt-8.json").exists, explain=shell.logs)
    os.kill(pid := shell.pids()[victim], signal.SIGKILL)
    harness.wait_until(lambda: not harness.is_alive(pid))
    gate.unlink()
    job.wait()
    assert shell.beat(victim)["restarts"]
    jobs.assert_same_weights(jobs.weights(shell.train_dir), uneven.weights, 1e-5)
    assert not any(map(harness.is_alive, shell.pids().values()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "victim"), [("sync", "worker-0"), ("hybrid", "worker-0"), ("async", "ps-0")]
)
def test_workers_build_while_the_master_does_and_outlive_a_fault_then(shell, mode, victim):
    tasks, gate = shell.cluster(2, 1), shell.gate()
    flags = {
        name: [*role, *jobs.flags(mode=mode, epochs=9, hooks="[@Building()]")]
        for name, role in tasks.items()
    }
    for name, own in flags.items():
        own.append(f"--gin.Building.mark={shell.folder / name}")
    flags["worker-0"].append(f"--gin.Building.path={gate}")
    started = {name: shell.start(*own) for name, own in flags.items()}
    for name in ("worker-0", "worker-1"):
        harness.wait_until((shell.folder / name).exists, explain=shell.logs)
    assert not (shell.train_dir / "state/generation.json").exists()
    started[victim].kill()
    gate.unlink()
    started[victim] = shell.start(*flags[victim])
    for task in started.values():
        task.wait()
    assert set(jobs.times_seen(shell.train_dir)) == {9}


def finish(shell, *arguments):
    """Runs an endless job on to the end of its next epoch, and checks every row's count."""
    epochs = int(jobs.weights(shell.train_dir)["global_step"]) // 16 + 9
    shell.run(*arguments, *jobs.flags(epochs=epochs))
    assert set(jobs.times_seen(shell.train_dir)) == {epochs}


@pytest.mark.parametrize(
    ("command", "number"),
    [
        ([], signal.SIGTERM),
        slow(([], signal.SIGINT)),
        slow((["launch", "--workers=2"], signal.SIGTERM)),
    ],
)
def test_a_signal_saves_and_is_never_exit_0(shell, command, number):
    job = shell.start(*command, *jobs.flags(**ENDLESS))
    shell.wait_for_step(20)
    job.send(number)
    job.wait(128 + number)
    assert jobs.weights(shell.train_dir)["global_step"] >= 20
    assert "stopped" in shell.run("status").stdout
    finish(shell)


@pytest.mark.slow
def test_a_restarted_master_keeps_the_progress_on_the_ps(shell):
    tasks, flags = shell.cluster(2, 1), jobs.flags(**ENDLESS)
    master, *_ = (shell.start(*role, *flags) for role in tasks.values())
    shell.wait_for_step(50)
    master.kill()
    assert jobs.weights(shell.train_dir)["global_step"] == 0
    master = shell.start(*tasks["worker-0"], *flags)
    master.wait_for_text("from the weights on the ps tasks")
    assert "1 restarts, 0 steps redone" in shell.run("status").stdout
    master.send(signal.SIGTERM)
    master.wait(143)
    assert jobs.weights(shell.train_dir)["global_step"] >= 50


@pytest.mark.slow
def test_another_runs_weights_on_the_ps_are_never_adopted(shell):
    tasks = shell.cluster(1, 1)
    master, _ = (shell.start(*role, *jobs.flags(**ENDLESS)) for role in tasks.values())
    shell.wait_for_step(50)
    master.kill()
    shell.run(*tasks["worker-0"], *jobs.flags(epochs=1), "--start_new_model")
    assert set(jobs.times_seen(shell.train_dir)) == {1}


@pytest.mark.parametrize(
    ("spoil", "redone"),
    [(bytes, 5), slow((lambda data: bytes(len(data)), 25)), slow((lambda data: data[:-1], 25))],
    ids=["whole", "overwritten", "cut short"],
)
def test_a_lost_ps_rolls_weights_and_position_back_together(shell, spoil, redone):
    gate = shell.gate()
    hold = jobs.flags(hooks="[@At()]", At__step=45, At__action="wait", At__path=gate)
    # With deltas, the ps writes the tables' rows to files of their own.
    job = shell.start("launch", *hold, *jobs.flags(epochs=4, checkpoint_steps=20, delta_secs=600))
    shell.wait_for_step(45)
    harness.wait_until(lambda: "ckpt-40" in (shell.train_dir / "checkpoint").read_text())
    (rows,) = shell.train_dir.glob("model.ckpt-40.data-00000-*")
    rows.write_bytes(spoil(rows.read_bytes()))
    os.kill(ps := shell.pids()["ps-0"], signal.SIGKILL)
    harness.wait_until(lambda: not harness.is_alive(ps))
    gate.unlink()
    job.wait()
    assert set(jobs.times_seen(shell.train_dir)) == {4}
    result = shell.result()
    assert (result["restarts"], result["steps_redone"]) == (1, redone)
    assert 0 < result["goodput"] < 1
    assert ("was not restored" in shell.logs()) == (redone > 5)


@pytest.mark.slow
def test_the_rows_of_a_worker_that_never_returns_go_to_the_others(shell):
    tasks, gate = shell.cluster(2, 1), shell.gate()
    flags = [*jobs.flags(epochs=12), *jobs.held(1, gate, shell.folder)]
    master, worker, ps = (shell.start(*role, *flags) for role in tasks.values())
    shell.wait_for_step(1, "worker-1")
    worker.kill()
    assert worker.code == 137 and shell.beat("worker-1")["step"] <= 2
    gate.unlink()
    master.wait()
    ps.wait()
    assert set(jobs.times_seen(shell.train_dir)) == {12}


@pytest.mark.slow
def test_a_ps_that_stays_frozen_ends_in_exit_200(shell):
    tasks, flags = shell.cluster(1, 1), jobs.flags(**ENDLESS, peer_timeout_secs=2)
    ps = shell.start(*tasks["ps-0"], *flags)
    ps.wait_for_text("Serving")
    master = shell.start(*tasks["worker-0"], *flags, "--gin.Trainer.startup_timeout_secs=5")
    shell.wait_for_step(5)
    ps.send(signal.SIGSTOP)
    assert "has been silent" in master.wait(200).stderr


@pytest.mark.parametrize("mode", ["async", "sync", "allreduce"])
@pytest.mark.slow
def test_a_real_error_stops_the_whole_job_with_its_cause(shell, mode):
    flags = jobs.flags(**ENDLESS, mode=mode, hooks="[@At()]", At__step=5, At__action="raise")
    done = shell.run("launch", "--workers=2", *flags, "--gin.At.on_master=False", code=1)
    assert "worker-1 failed: RuntimeError('the hook broke')" in done.stderr
    assert not any(map(harness.is_alive, shell.pids().values()))


@pytest.mark.slow
def test_restarts_are_bounded(shell):
    job = shell.start("launch", "--max_restarts=0", *jobs.flags(**ENDLESS))
    shell.wait_for_step(1)
    os.kill(shell.pids()["ps-0"], signal.SIGKILL)
    assert "--max_restarts" in job.wait(200).stderr


@pytest.mark.slow
def test_a_second_job_is_refused_and_a_killed_launcher_blocks_nobody(shell):
    job = shell.start("launch", *jobs.flags(**ENDLESS))
    shell.wait_for_step(1)
    assert "Another job is using" in shell.refused(*jobs.flags(), "--start_new_model")
    harness.wait_until(lambda: "running" in shell.run("status").stdout)
    job.kill()
    harness.wait_until(lambda: not any(map(harness.is_alive, shell.pids().values())))
    finish(shell)


@pytest.mark.slow
def test_a_ps_with_another_train_dir_is_refused_before_step_1(shell):
    tasks, flags = shell.cluster(1, 1), jobs.flags(peer_timeout_secs=2)
    shell.start(*tasks["ps-0"], *flags, f"--train_dir={shell.folder / 'elsewhere'}")
    assert "must be shared" in shell.refused(*tasks["worker-0"], *flags)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(shell):
    job = shell.start(*jobs.flags(**ENDLESS, checkpoint_steps=10, Witness__rows=10**6))
    shell.wait_for_step(25)
    psutil.Process(job.pid).rlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))
    assert "could not be written" in job.wait(2).stderr
    assert jobs.weights(shell.train_dir)["global_step"] >= 10
    assert not list(shell.train_dir.glob(".saving-*"))
