"""After a rollback and a replay, a run is the one that it would have been without the file."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

import trainer
from tests.support import days, events, harness, jobs
from tests.support.days import STEPS, Run

CHANGED = {"features": ["ids", "extra"], "accept_changes": True}


def daily(folder, *jobs_days, **settings):
    run = Run(folder, **settings)
    for new in jobs_days:
        run.train(*new)
    return run


def states(run):
    return {part["name"]: part["state"] for part in run.history()["parts"]}


def test_the_weights_curves_result_and_exports_tell_the_new_history(tmp_path):
    settings = {"evaluate_parts": True, "summary_steps": 1, "export": True}
    run = daily(tmp_path / "a", [0, 1], [2, 3], **settings)
    first, second = (export["version"] for export in run.history()["exports"])
    assert [point["step"] for point in run.history()["restore_points"]] == [0, 8, 16]

    assert "Went back to step 8" in run.command("rollback", f"--without={run.data}/2.npz")
    assert os.listdir(run.train_dir / "export") == [first]
    (undone,) = (run.train_dir / "previous").iterdir()
    assert (undone / "export" / second).exists() and (undone / "model.ckpt-16.index").exists()
    result = harness.read_json(run.train_dir / "result.json")
    assert (result["step"], result["parts_left"]) == (8, ["3.npz"])
    assert max(step for step, _ in events.read(run.train_dir)["loss"]) == 8
    assert "Queued to be trained again: 3.npz" in run.command("status")

    found, never = run.train(), daily(tmp_path / "b", [0, 1], **settings)
    assert found.parts == never.train(3).parts and not found.steps_redone
    jobs.assert_same_weights(run.weights(), never.weights())
    curves, expected = events.read(run.train_dir), events.read(never.train_dir)
    assert all(curves[tag] == expected[tag] for tag in ("loss", "next_part/loss"))
    assert states(run)["2.npz"] == "rolled back"

    os.utime(run.data / "2.npz", (1, 1))
    assert run.train().step == 3 * STEPS
    days.write(run.data, 2, label=1)
    assert [part["name"] for part in run.train().parts] == ["0.npz", "1.npz", "3.npz", "2.npz"]


@pytest.mark.parametrize("day", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_one_file_leaves_a_part_of_several_and_later_parts_stay_apart(tmp_path, day):
    groups = [[0, 1], [2, 3], [5]] if day else [[0, 1], [2]]
    run = daily(tmp_path / "a", *groups, parts=None)
    run.command("rollback", f"--without={day}.npz")
    rest = [[each for each in group if each != day] for group in groups]
    assert [part["rows"] for part in run.train().parts] == [days.ROWS * len(g) for g in rest]
    jobs.assert_same_weights(run.weights(), daily(tmp_path / "b", *rest, parts=None).weights())


@pytest.mark.slow
def test_a_replay_gives_patience_to_a_first_part_that_came_alone(shell):
    days.write(shell.folder / "held", 0, is_bad=True)
    # The loss falls for ever unless `seen` stays 0.
    same = {"patience": 1, "freeze": "seen"}
    held = trainer.NpzSource(shell.folder / "held")
    settings = {**same, "eval_data": held, "optimizer": trainer.Adam(0.05)}
    run = daily(shell.folder, [0, 1], [2], **settings)
    run.command("rollback", "--without=1.npz")
    # The ps outlives the first part, with weights that are not the chosen ones.
    own = {"optimizer": "@Adam()", "Adam__learning_rate": 0.05, "eval_data": "@held/NpzSource()"}
    flags = [*days.flags(**same, **own, epochs=None), "--gin.held/NpzSource.files=held"]
    shell.run("launch", "--workers=1", "--ps=1", "--gin.Trainer.mode=sync", *flags)
    never = daily(shell.folder / "never", [0], [2], **settings)
    assert shell.result()["step"] == never.train().step > 3 * STEPS
    jobs.assert_same_weights(run.weights(), never.weights(), 1e-6)


def test_a_replay_changes_columns_where_the_run_did(tmp_path):
    run, never = daily(tmp_path / "a", [0, 1, 2]), daily(tmp_path / "b", [0, 2])
    run.train(4, **CHANGED)
    never.train(4, **CHANGED)
    run.command("rollback", "--without=1.npz")
    assert "extra" not in run.weights()
    run.train(**CHANGED)
    jobs.assert_same_weights(run.weights(), never.weights())


@pytest.mark.slow
def test_going_back_to_a_step_undoes_a_change_and_files_may_then_go(tmp_path, messages):
    run = daily(tmp_path / "a", [0])
    run.train(4, 5, width=6, **CHANGED)
    run.command("rollback", f"--to={STEPS}")
    (run.data / "4.npz").unlink()
    run.train()
    assert "4.npz is changed or gone" in messages.text
    jobs.assert_same_weights(run.weights(), daily(tmp_path / "b", [0], [5]).weights())


@pytest.mark.parametrize("kept", [7, pytest.param(0, marks=pytest.mark.slow)])
def test_there_is_a_way_out_of_a_loss_that_is_not_finite(tmp_path, kept):
    run = daily(tmp_path, [0], keep_restore_points=kept)
    days.write(run.data, 1, label=-1)
    with pytest.raises(trainer.TrainerError, match=r"The loss is nan.*rollback --without"):
        run.train(2)
    run.command("rollback", "--without=1.npz")
    assert [part["name"] for part in run.train().parts] == ["0.npz", "2.npz"]
    ids = np.concatenate([days.ids(0), days.ids(2)]).ravel() // 2**33
    assert (jobs.times_seen(run.train_dir)[:, 0] == np.bincount(ids, minlength=days.IDS)).all()


def test_bad_input_changes_nothing(tmp_path):
    run = daily(tmp_path, [0, 1], [2, 3], [5], keep_restore_points=3)
    before, away = run.contents(), tmp_path / "away"
    for flags, words in [
        ([], "Give --without=FILE or --to=STEP"),
        (["--without=2.npy"], "Did you mean '2.npz'?"),
        (["--without=2.npz", "--without="], "no part or file"),
        (["--to=0"], "The run has: 8, 16, 20."),
        (["--to=16", "--without=2.npz"], "Step 16 has trained on 2.npz"),
        (["--without=1.npz"], "No restore point from before 1.npz"),
    ]:
        assert words in run.command("rollback", *flags, code=2)
    (run.data / "3.npz").rename(away)
    for flag in ("--without=2.npz", "--to=8"):
        assert f"changed or gone: {run.data}/3.npz" in run.command("rollback", flag, code=2)
    assert run.contents() == before

    away.rename(run.data / "3.npz")
    run.command("rollback", "--without=2.npz")
    (run.data / "3.npz").unlink()
    with pytest.raises(trainer.DataError, match=r"The replay after a rollback needs .*3\.npz"):
        run.train()
    run.command("rollback", "--without=3.npz")
    assert [part["name"] for part in run.train().parts] == ["0.npz", "1.npz", "5.npz"]


@pytest.mark.slow
def test_a_rollback_that_dies_between_its_changes_to_files_can_be_run_again(tmp_path):
    def outcome():
        files = run.contents().items()
        # These have the time in them, or tell of it.
        timed = ("previous", "events.out", "staged")
        kept = {path: digest for path, digest in files if not any(n in str(path) for n in timed)}
        return kept, events.read(run.train_dir)["loss"]

    run = daily(tmp_path, [0], [1, 2], summary_steps=1, export=True)
    shutil.copytree(run.train_dir, tmp_path / "before")
    with days.dying_at(10**6) as changes:
        run.command("rollback", "--without=1.npz")
    expected = outcome()
    journal = [index for index, path in enumerate(changes) if path.endswith("switch.json")]
    assert journal[-1] - journal[0] > 20
    for count in [*range(0, journal[0], 9), *range(journal[0], len(changes), 2)]:
        shutil.rmtree(run.train_dir)
        shutil.copytree(tmp_path / "before", run.train_dir)
        with days.dying_at(count):
            run.command("rollback", "--without=1.npz")
            pytest.fail("It did not die.")
        steps = [export["step"] for export in run.history()["exports"]]
        assert (steps, states(run)["1.npz"]) in [([4, 12], "trained"), ([4], "rolled back")]
        run.command("rollback", "--without=1.npz")
        assert outcome() == expected, changes[count]


@pytest.mark.slow
def test_a_job_that_follows_keeps_a_point_an_hour_and_cannot_be_rolled_back_meanwhile(shell):
    def add(day):
        days.write(run.data, day)
        harness.wait_until(lambda: shell.result().get("step") == STEPS * (day + 1), 60, shell.logs)
        harness.wait_until(lambda: shell.beat("worker-0")["state"] == "idle")
        return [point["step"] for point in run.history()["restore_points"]]

    run = Run(shell.folder)
    job = shell.start(*days.flags(follow_secs=0.1))
    assert add(0) == add(1) == [0, STEPS]
    os.utime(shell.train_dir / f"restore_points/{STEPS}/point.json", (1, 1))
    assert add(2) == [0, STEPS, 3 * STEPS]
    assert "A job is running" in shell.refused("rollback", "--without=1.npz")
    job.send(signal.SIGTERM)
    job.wait(128 + signal.SIGTERM)
    shell.run("rollback", "--without=1.npz")
    assert json.loads(shell.run("history", "--json").stdout)["parts"][2]["state"] == "queued"
