"""Gates keep bad parts from being trained, and bad weights from being exported."""

import math

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import days, harness, jobs, tables
from tests.support.days import Run
from trainer.diagnostics.parts import far_worse
from trainer.run.parts import PartList, PartRecord, Standing

LABELS = trainer.Gate("labels", at_most=0.9)


class Mean(trainer.Model):
    """One step of `SGD(0.5)` takes it to its batch's mean label."""

    def forward(self, features, context):
        return {"mean": features["x"] * 0 + tf.compat.v1.get_variable("mean", initializer=0.0)}

    def loss(self, outputs, labels):
        return tf.square(outputs["mean"] - labels)


def write(path, label):
    tables.write(path, x=np.arange(16) + sum(path.name.encode()) / 1000, y=[label + 0.0] * 16)


def mean_job(folder, **settings):
    def source(name, **more):
        return trainer.TableSource(folder / name, task="regression", **more)

    job = {"model": Mean(), "optimizer": trainer.SGD(0.5), "batch_size": 16}
    job |= {"train_data": source("data", parts="file"), "eval_data": source("held")}
    return trainer.Trainer(None, trainer.TaskSpec("worker"), folder / "run", **job | settings)


@pytest.mark.parametrize(
    ("settings", "value", "usual", "words"),
    [
        ({"metric": "auc", "at_least": 0.6}, 0.6, None, ""),
        ({"metric": "auc", "at_least": 0.6}, 0.59, None, "at_least is 0.6"),
        ({"at_most": 1}, math.inf, None, "at_most is 1"),
        ({"metric": "auc", "max_worsening": 0.1}, 0.65, 0.8, "0.1500 worse"),
        ({"metric": "auc", "max_worsening": 0.1}, 0.95, 0.8, ""),
        ({"metric": "normalized_entropy", "max_worsening": 0.1}, 0.95, 0.8, "0.1500 worse"),
        ({"metric": "loss/at=1:30", "max_worsening": 0.1}, 0.5, 0.8, ""),
        ({"metric": "calibration", "max_worsening": 0.1}, 1.3, 0.9, "0.2000 worse"),
        ({"metric": "max:calibration", "max_worsening": 0.1}, 1.3, 0.9, ""),
    ],
)
def test_a_gate_knows_which_way_is_worse(settings, value, usual, words):
    gate = trainer.Gate(**settings)
    name = gate.criterion.name
    objection = gate.objection({name: value}, usual and gate.criterion.score({name: usual}), "")
    assert words in objection and bool(words) == bool(objection)
    assert gate.can_judge({name: value}) and not gate.can_judge({name: math.nan})


def test_a_gate_that_cannot_work_is_refused_before_anything_is_written(tmp_path):
    for settings in ({}, {"at_least": 2, "at_most": 1}, {"at_most": "1"}, {"max_worsening": -1}):
        with pytest.raises(trainer.ConfigError, match="Gate"):
            trainer.Gate(**settings)
    for settings, words in [
        ({"part_gate": trainer.Gate("label", at_most=1)}, "Did you mean 'labels'"),
        ({"part_gate": trainer.Gate("labels/a=b", at_most=1)}, "Add that column to Trainer.slices"),
        ({"export_gate": LABELS, "export": True}, "export_gate needs an evaluation set"),
        ({"part_gate": LABELS, "train_data": jobs.Rows()}, "part_gate is about new data"),
    ]:
        with pytest.raises(trainer.ConfigError, match=words):
            Run(tmp_path).train(0, **settings)
    assert not list(tmp_path.glob("run/model.*"))


def test_a_rejected_part_is_as_if_it_had_never_come_until_it_is_accepted(tmp_path):
    run, never = Run(tmp_path / "a", part_gate=LABELS), Run(tmp_path / "b")
    run.train(0)
    for day in (1, 3):
        days.write(run.data, day, is_bad=True)
    result = run.train(2)
    assert [part["rejected"] for part in result.parts] == [False, True, False, True]
    assert result.parts[1]["metrics"]["labels"] == 1 and not result.parts_left
    never.train(0, 2)
    jobs.assert_same_weights(run.weights(), never.weights())
    assert "The gate has rejected 1.npz: its labels is 1.0000" in run.command("status")
    assert "rejected  loss" in run.command("history")
    assert run.train(part_gate=None) == result

    parts = run.train(accept_parts=["1.npz"]).parts
    assert [(p["name"], p["rejected"]) for p in parts[1:]] == [
        ("2.npz", False),
        ("3.npz", True),
        ("1.npz", False),
    ]
    days.write(never.data, 1, is_bad=True)
    never.train()
    jobs.assert_same_weights(run.weights(), never.weights())


def test_a_part_is_compared_with_the_median_of_the_last_seven_that_were_accepted(tmp_path):
    """A day's loss is the square of its step from the last one that was trained."""
    steps = [50, 3, 3, 3, 3, 3, 1, 1, 1, 1, 3, 2]
    level = 0
    for day, step in enumerate(steps):
        write(tmp_path / f"data/{day}.csv", level + step)
        level += step * (day != 10)
    gate = trainer.Gate(max_worsening=3.5)
    parts = mean_job(tmp_path, part_gate=gate, eval_data=None, export=False).run().parts
    assert [part["metrics"]["loss"] for part in parts] == [step**2 for step in steps]
    assert [part["name"] for part in parts if part["rejected"]] == ["10.csv"]


def test_an_export_is_compared_with_the_last_one_on_the_same_rows(tmp_path):
    def day(number, label):
        write(tmp_path / f"data/{number}.csv", label)
        return job.run().export_held, len(list(tmp_path.glob("run/export/*")))

    settings = {"keep_checkpoints": 1, "keep_restore_points": 0}
    job = mean_job(tmp_path, export_gate=trainer.Gate(max_worsening=0.5), **settings)
    write(tmp_path / "held/rows.csv", 1)
    assert day(0, 1) == (False, 1)
    assert day(1, 3) == (True, 1)
    with pytest.raises(trainer.TrainerError, match=r"4\.0000 worse than the last export's"):
        job.export()
    # The export's loss was 0, and is now 16. That of the new weights is 9.
    write(tmp_path / "held/rows.csv", 5)
    assert day(2, 2) == (False, 2)
    assert day(3, 0) == (True, 2)
    assert "held the export of step 4" in days.command("status", f"--train_dir={job.train_dir}")
    job.export(force=True)
    assert not harness.read_json(tmp_path / "run/result.json")["export_held"]
    assert day(4, 0.5) == (False, 4)


@pytest.mark.parametrize("command", [[], pytest.param(["launch"], marks=pytest.mark.slow)])
def test_the_job_exits_with_3_once_even_if_it_was_killed_after_the_rejection(shell, command):
    flags = days.flags(part_gate="@Gate()", Gate__metric="labels", Gate__at_most=0.9)
    for day in range(3):
        days.write(shell.folder / "data", day, is_bad=day == 1)
    hold = shell.gate()
    killed = shell.start(*flags, *jobs.held(days.STEPS + 2, hold, hold))
    shell.wait_for_step(days.STEPS + 2)
    killed.kill()
    told = shell.run(*command, *flags, code=3).stderr
    assert "The gate has rejected 1.npz" in told and "Restarting" not in told
    assert "Scored 1.npz" not in told and shell.result()["step"] == 2 * days.STEPS
    assert "already finished" in shell.run(*flags).stderr


@pytest.mark.slow
def test_a_rollback_has_the_gate_judge_again_what_a_spoilt_model_rejected(tmp_path):
    job = mean_job(tmp_path, part_gate=trainer.Gate(at_most=30), eval_data=None, export=False)
    for day, label in enumerate([0, 5, -1]):
        write(tmp_path / f"data/{day}.csv", label)
    assert [part["rejected"] for part in job.run().parts] == [False, False, True]
    days.command("rollback", f"--train_dir={job.train_dir}", "--without=1.csv")
    assert [part["rejected"] for part in job.run().parts] == [False, False]
    assert jobs.weights(job.train_dir)["mean"] == -1


def test_with_no_gate_a_part_that_scores_far_worse_gets_a_warning(tmp_path, messages):
    for day, label in enumerate([0, 1, 2, 3, 30]):
        write(tmp_path / f"data/{day}.csv", label)
    write(tmp_path / "held/rows.csv", 7)
    assert mean_job(tmp_path, export=False).run().step == 5
    (line,) = (line for line in messages.text.splitlines() if "far worse" in line)
    assert "its loss is 729.0000, where 1.0000 is usual" in line
    assert f"rollback --train_dir={tmp_path}/run --without=4.csv`" in line


def test_far_worse_allows_for_chance_and_for_scores_that_always_vary():
    steady = [{"loss": 0.5, "auc": 0.62}] * 7
    assert "loss" in far_worse({"loss": 0.7, "examples": 10_000}, steady)
    assert "auc" in far_worse({"loss": 0.55, "auc": 0.38, "examples": 10_000}, steady)
    assert not far_worse({"loss": 0.7, "auc": math.nan, "examples": 30}, steady)
    assert not far_worse({"loss": 0.7, "examples": 10_000}, [{"loss": n / 10} for n in range(2, 9)])
    assert "recall" in far_worse({"recall_at_20": 0, "examples": 900}, [{"recall_at_20": 0.07}])
    assert not far_worse({"recall_at_20": 0, "examples": 90}, [{"recall_at_20": 0.07}])
    assert not far_worse({"loss": 9.0, "examples": 10_000}, [])


def test_parts_behind_a_gap_in_the_line_are_queued():
    """A kill may come between two pages of the list."""
    stored = [PartRecord(number=number, name=str(number)) for number in range(4)]
    stored[1] = PartRecord(number=1, name="1", standing=Standing.REJECTED)
    parts = PartList(stored)
    assert [[part.name for part in each] for each in (parts.line, parts.queue)] == [
        ["0"],
        ["2", "3"],
    ]


def test_a_part_that_the_gate_cannot_judge_passes_with_a_warning(tmp_path, messages):
    for day, label in enumerate([0, 1, 30]):
        write(tmp_path / f"data/{day}.csv", label)
    gate = {"part_gate": trainer.Gate("loss/x=none", at_most=2), "slices": "x"}
    assert mean_job(tmp_path, **gate, eval_data=None, export=False).run().step == 3
    assert "cannot judge 1.csv" in messages.text and "2.csv scores far worse" in messages.text
