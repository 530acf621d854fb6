"""What is at stake stays within `checkpoint_secs`, and what is said of it is true."""

import os
import signal

import pytest

from tests.support import harness, jobs

pytestmark = pytest.mark.slow

ENDLESS = {"epochs": 10**5, "Rows__secs": 0.0005}


def saved_step(shell):
    names = (path.stem for path in shell.train_dir.glob("model.ckpt-*.json"))
    return max((int(name.rpartition("-")[2]) for name in names), default=0)


def counted_step(shell):
    return harness.read_json(shell.train_dir / "state/progress.json").get("step", 0)


def kill(shell, task):
    """And waits until its successor has taken a step."""
    os.kill(pid := shell.pids()[task], signal.SIGKILL)
    harness.wait_until(
        lambda: (beat := shell.beat(task))["pid"] != pid and beat["step"], explain=shell.logs
    )


@pytest.mark.parametrize(("mode", "victim"), [("sync", "worker-1"), (None, "worker-0")])
def test_faults_oftener_than_checkpoints_neither_stop_them_nor_use_up_restarts(shell, mode, victim):
    """No generation lives for as long as checkpoint_secs."""
    roles = ["--workers=2"] if mode else ["--ps=0"]
    shell.start(
        "launch", *roles, "--max_restarts=1", *jobs.flags(**ENDLESS, mode=mode, checkpoint_secs=12)
    )
    shell.wait_for_step(1, victim)
    for life in range(1, 9):
        target = counted_step(shell) + 50 + 50 * life
        harness.wait_until(lambda t=target: counted_step(shell) > t, explain=shell.logs)
        kill(shell, victim)
        if life > 1 and saved_step(shell):
            break
    assert saved_step(shell) and shell.beat(victim)["restarts"] > 1


def test_saving_and_counting_go_on_while_an_async_master_evaluates(shell):
    slow = {"model": "@Laden()", "Laden__secs": 1000, "Laden__period": 10**9, "eval_steps": 20}
    flags = jobs.flags(**ENDLESS, **slow, eval_data="@Rows()", Laden__folder=shell.folder)
    job = shell.start("launch", "--workers=2", *flags, "--gin.Trainer.checkpoint_secs=1")
    harness.wait_until((shell.folder / "long evaluation").exists, explain=shell.logs)
    begun = shell.beat("worker-0")["step"]
    harness.wait_until(lambda: counted_step(shell) > saved_step(shell) > begun + 200)
    assert shell.beat("worker-0")["state"] == "evaluating"
    reached = shell.beat("worker-1")["step"]
    job.send(signal.SIGTERM)
    assert "after saving step" in job.wait(143).stderr and saved_step(shell) >= reached


def test_async_workers_wait_for_a_lost_master_at_the_bound_and_what_they_did_is_counted(shell):
    tasks, flags = shell.cluster(2, 1), jobs.flags(**ENDLESS, checkpoint_secs=3)
    master, _, ps = (shell.start(*role, *flags) for role in tasks.values())
    shell.wait_for_step(20, "worker-1")
    steps = {}

    def is_frozen_with_steps_uncounted():
        master.send(signal.SIGSTOP)
        if shell.beat("worker-1")["step"] > counted_step(shell):
            return True
        master.send(signal.SIGCONT)
        return False

    def has_rested():
        beat = shell.beat("worker-1")
        return beat["time"] - steps.setdefault(beat["step"], beat["time"]) > 3

    harness.wait_until(is_frozen_with_steps_uncounted, explain=shell.logs)
    master.kill()
    harness.wait_until(has_rested, 60, shell.logs)
    lost = shell.beat("worker-1")["step"] - saved_step(shell)
    assert shell.beat("worker-1")["step"] > counted_step(shell)
    ps.kill()
    for task in ("ps-0", "worker-0"):
        master = shell.start(*tasks[task], *flags)
    master.wait_for_text(" rows, async, until")
    harness.wait_until(lambda: f" {lost:,} steps redone" in shell.run("status").stdout, 30)


@pytest.mark.parametrize(("command", "secs"), [([], 10), (["launch"], 1000)])
def test_sigterm_in_a_long_step_says_what_is_at_stake_and_saves(shell, command, secs):
    """On ps tasks, the steps before it are saved without waiting for that one."""
    slow = {"model": "@Laden()", "Laden__secs": secs, "Laden__folder": shell.folder}
    job = shell.start(*command, *jobs.flags(**ENDLESS, **slow, mode="sync"))
    harness.wait_until((shell.folder / "long step").exists, explain=shell.logs)
    job.send(signal.SIGTERM)
    said = job.wait(143).stderr
    assert "training after step 0 may be dropped" in said and "after saving step" in said
    assert saved_step(shell) == 28 if command else saved_step(shell) > 28


def test_a_task_that_makes_no_progress_runs_out_of_restarts_with_no_platform_counting(shell):
    flags, limit = jobs.flags(hooks="[@Stuck()]"), {"TRAINER_MAX_RESTARTS": "1"}
    for _ in range(2):
        job = shell.start(*flags, env=limit)
        job.wait_for_text("Training")
        job.kill()
    assert "2 times with no progress" in shell.run(*flags, env=limit, code=1).stderr
    shell.run(*jobs.flags(), env=limit)
