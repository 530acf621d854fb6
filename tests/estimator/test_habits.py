"""Hooks, inputs, warm starts and refusals, in one process."""

import json
import re
import subprocess
import sys

import pytest

from tests.estimator.make_references import PROGRAMS
from tests.support import events, jobs

HABITS = PROGRAMS / "habits.py"


def results(command):
    return [json.loads(line) for line in command.stdout.splitlines()]


def test_hooks_scaffolds_listeners_and_summaries(shell, start):
    (seen,) = results(start("habits.py", "hooks").wait())
    totals = [100, 101, 103, 106, 110, 115, 121]
    assert seen == {
        "steps": [[step, -step * totals[step - 1]] for step in range(1, 7)],
        "totals": totals[1:],
        "saves": [0, 4, 6],
        "end": 121,
    }
    assert jobs.weights(shell.folder / "hooks", 4)["total"] == 110
    assert events.read(shell.folder / "hooks")["so_far"] == [(1, 100), (3, 103), (5, 110)]


@pytest.mark.slow
def test_a_restart_does_not_read_the_input_up_to_its_place_again(start):
    start("habits.py", "long_input").wait(137)
    ((step, total),) = results(start("habits.py", "long_input").wait())
    assert step > 300 and total == pytest.approx(step * (step + 1) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(("habit", "result"), [("resuming_by_itself", 20), ("stopped", 10)])
def test_a_restart_ends_where_an_unbroken_run_would(start, habit, result):
    start("habits.py", habit).wait(137)
    assert results(start("habits.py", habit).wait()) == [result]


def test_checkpoints_that_the_list_leaves_out_are_not_written_over(start, references):
    (references[0] / "adam" / "checkpoint").unlink()
    command = start("kinds.py", references[0], 9, "adam").wait(2)
    assert 'model_checkpoint_path: "model.ckpt-5"' in command.stderr
    assert (references[0] / "adam" / "model.ckpt-5.index").exists()


@pytest.mark.slow
def test_inputs_warm_starts_and_divergence_in_a_program_that_installs_it(tmp_path):
    command = [sys.executable, HABITS, "inputs", "warm_starts", "frozen", "diverging"]
    command += ["shared_stream", "fed_rate", "assigned_rate"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    shared = [last * (last + 1) / 2 for last in (10, 20, 21, 30, 38, 48)]
    expected = [[6, 61, 171, 185], [58, 58], 55, "raised", shared, 110, 165]
    assert results(done) == expected, done.stderr


@pytest.mark.slow
def test_what_cannot_be_honoured_exits_2_with_its_line_and_trains_nothing(shell, start):
    constructs = {
        "two_steps": "a train_op that adds 2 to the global step",
        "computing_after_an_update": "a step that updates 'logit/bias' and then computes",
        "a_mutable_table": ".* whose contents it could not save",
    }
    command = start("habits.py", *constructs, "mirrored", "another_model").wait()
    assert results(command) == [2] * 5
    lines = HABITS.read_text().splitlines()
    for name, construct in constructs.items():
        (line,) = [n for n, text in enumerate(lines, 1) if text.endswith(f"# {name}")]
        place = f"{HABITS}, line {line}: the trainer cannot run {construct}"
        assert re.search(place, command.stderr), command.stderr
        assert not [*(shell.folder / name).glob("model.ckpt*")]
    assert "a MirroredStrategy with several replicas" in command.stderr
    assert "hidden/bias is absent in the checkpoint" in command.stderr
    assert jobs.weights(shell.folder / "another_model")["total"] == 55


@pytest.mark.slow
def test_a_programs_own_package_may_be_named_trainer_and_prepare_its_data(shell):
    (package := shell.folder / "trainer").mkdir()
    (package / "__init__.py").write_text("")
    (package / "model.py").write_text("from habits import counting, numbers, total_of")
    (package / "task.py").write_text(
        "import os, sys\nimport trainer.model\nfrom . import model\n"
        "open('preparing', 'x').close()\nestimator = model.counting('run')\n"
        "os.remove('preparing')\n"
        "print(trainer.model.total_of(estimator.train(model.numbers)), *sys.argv[1:])"
    )
    (shell.folder / "habits.py").write_text(
        HABITS.read_text().replace("trainer.estimator.install()", "")
    )
    (shell.folder / "kinds.py").write_text((PROGRAMS / "kinds.py").read_text())
    cluster = ["--workers=2", "--ps=1", "--train_dir=run"]
    assert shell.run("estimator", *cluster, "-m", "trainer.task", "-x").stdout == "110.0 -x\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "No program is given"),
        (["absent.py"], "There is no file 'absent.py'"),
        (["--gin.Trainer.epochs=2", HABITS], "no effect on an Estimator program"),
        (["--workers=2", "--job=ps", HABITS], "Drop one of the two"),
    ],
)
def test_a_wrong_command_is_refused(shell, arguments, message):
    assert message in shell.refused("estimator", "--train_dir=run", *arguments)
