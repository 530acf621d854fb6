"""A real server follows a real job through kills, damage, gates, changes and rollbacks."""

import os
import signal

import numpy as np
import pytest

from tests.support import days, harness
from tests.support.days import STEPS
from tests.support.server import Server, assert_same_outputs, exported

pytestmark = pytest.mark.slow
IDS = (np.arange(days.IDS)[:, None].repeat(3, 1) * 2**33).tolist()
FOLLOWING = {"follow_secs": 0.1, "update_secs": 0.1, "export": True}


def totals(*trained):
    """What the model says of each row of IDS once these days are trained."""
    ids = np.concatenate([days.ids(day) for day in trained]).ravel() // 2**33
    return pytest.approx((3 * np.bincount(ids, minlength=days.IDS) / 64 / 16).tolist())


def add(shell, day, **options):
    days.write(shell.folder / "coming", day, **options)
    (shell.folder / "data").mkdir(exist_ok=True)
    (shell.folder / "coming" / f"{day}.npz").rename(shell.folder / "data" / f"{day}.npz")


def versions(shell):
    return sorted((shell.train_dir / "export").glob("[0-9]*"))


def stop(job):
    job.send(signal.SIGTERM)
    job.wait(128 + signal.SIGTERM)


def test_each_reply_is_of_one_saved_step_through_kills_of_a_ps_and_of_the_server(shell):
    flags = days.flags(**FOLLOWING, mode="sync", Operated__keyed=["vectors"])
    job = shell.start("launch", "--workers=2", "--ps=2", *flags)
    add(shell, 0)
    server = Server(shell)
    with server.asked(inputs=IDS) as replies:
        for day, victim in enumerate([None, "ps-1"], 1):
            server.wait_for_step(day * STEPS)
            add(shell, day)
            if victim:
                os.kill(shell.pids()[victim], signal.SIGKILL)
        server.wait_for_step(3 * STEPS)
    steps = [reply.step for reply in replies]
    assert steps == sorted(steps)
    for reply in (reply for reply in replies if reply.step % STEPS == 0):
        assert reply.body["outputs"]["total"] == totals(*range(reply.step // STEPS))
    assert len(versions(shell)) == server.metric("loads_total") == 1

    server.command.kill()
    server = Server(shell)
    assert server.step == 3 * STEPS
    found = server.answer(inputs=IDS)
    assert_same_outputs(found, exported(shell.run("export").stdout.strip(), ids=np.int64(IDS)))
    add(shell, 3)
    server.wait_for_step(4 * STEPS)
    assert server.answer(inputs=IDS)["total"] == totals(*range(4))
    assert server.metric("version") == int(versions(shell)[1].name)
    assert len(versions(shell)) == 2 and server.metric("loads_total") == 1
    stop(job)


def test_damage_a_rollback_and_a_new_column_fail_no_request(shell):
    job = shell.start(*days.flags(**FOLLOWING))
    add(shell, 0)
    server = Server(shell)
    server.wait_for_step(STEPS)
    (log,) = (shell.train_dir / "updates" / version.name for version in versions(shell))
    rows = [{"ids": ids, "extra": 0} for ids in IDS]

    def assert_serves(*trained):
        server.wait_for_step(len(trained) * STEPS)
        assert [row["total"] for row in server.answer(instances=rows)] == totals(*trained)

    def is_published(step):
        return any(harness.read_json(path)["step"] == step for path in log.glob("*.json"))

    with server.asked(instances=rows):
        server.command.send(signal.SIGSTOP)
        applied = set(log.glob("*"))
        add(shell, 1)
        harness.wait_until(lambda: is_published(2 * STEPS), explain=shell.logs)
        damaged = min(set(log.glob("*.data-*")) - applied)
        sound = damaged.read_bytes()
        damaged.write_bytes(bytes(len(sound)))
        server.command.send(signal.SIGCONT)
        server.wait_until(lambda: server.metric("stale"))
        assert_serves(0)
        assert server.metric("damaged_total") == 1
        damaged.write_bytes(sound)
        assert_serves(0, 1)
        server.wait_until(lambda: not server.metric("stale"))

        add(shell, 2)
        assert_serves(0, 1, 2)
        stop(job)
        shell.run("rollback", "--without=1.npz")
        assert_serves(0)
        changed = {"NpzSource__features": ["ids", "extra"], "accept_changes": True}
        job = shell.start(*days.flags(**FOLLOWING))
        assert_serves(0, 2)
        stop(job)
        add(shell, 4)
        shell.start(*days.flags(**FOLLOWING, **changed))
        assert_serves(0, 2, 4)
    assert "lacks the input 'extra'" in server.call("predict", inputs={"ids": IDS}).body["error"]


def test_no_update_follows_an_export_that_is_held_until_it_is_forced(shell):
    days.write(shell.folder / "held", 9)
    gate = {"export_gate": "@Gate()", "Gate__metric": "labels", "Gate__at_most": 0.9}
    flags = [*days.flags(**FOLLOWING, **gate, eval_data="@held/NpzSource()")]
    flags.append("--gin.held/NpzSource.files=held")
    add(shell, 0)
    shell.run(*flags, f"--gin.Trainer.max_steps={STEPS}")
    server = Server(shell)
    days.write(shell.folder / "held", 9, is_bad=True)
    add(shell, 1)
    # Too long for an update to come before the job's end, where the gate is asked.
    shell.run(
        *flags, f"--gin.Trainer.max_steps={2 * STEPS}", "--gin.Trainer.update_secs=600", code=3
    )
    add(shell, 2)
    job = shell.start(*flags)
    harness.wait_until(lambda: shell.result().get("step") == 3 * STEPS, explain=shell.logs)
    assert shell.result()["export_held"] and not list(shell.train_dir.glob("updates/*/1.json"))
    assert server.step == STEPS
    shell.run("export", "--force")
    server.wait_for_step(3 * STEPS)
    add(shell, 3)
    server.wait_for_step(4 * STEPS)
    assert server.answer(inputs=IDS)["total"] == totals(0, 1, 2, 3)
    stop(job)


def test_a_step_that_a_damaged_delta_undoes_is_replaced_by_a_whole_export(shell):
    shell.start("launch", "--workers=1", "--ps=1", *days.flags(**FOLLOWING))
    add(shell, 0)
    server = Server(shell)
    server.wait_for_step(STEPS)
    add(shell, 1)
    server.wait_for_step(2 * STEPS)
    for path in shell.train_dir.glob(f"model.delta-{2 * STEPS}.data-*"):
        path.write_bytes(bytes(path.stat().st_size))
    os.kill(shell.pids()["ps-0"], signal.SIGKILL)
    server.wait_until(lambda: server.metric("loads_total") == 2)
    server.wait_for_step(2 * STEPS)
    assert server.answer(inputs=IDS)["total"] == totals(0, 1)
