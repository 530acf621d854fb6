"""Runs that release e777eee wrote. Each archive holds `run/`, and what that run was given.

Its `continued.json` is the result.json that the same release wrote when it trained the run on.
"""

import csv
import io
import json

import numpy as np
import pytest

from tests.release.archives import unpack
from tests.support import harness, jobs
from tests.support.marks import slow
from trainer.pipeline.order import RowOrder
from trainer.run.directory import FORMAT
from trainer.sources.base import Locality


def assert_continues(shell, *flags):
    """The stored scores are reproduced, and training goes on as it did in that release."""
    stored, flags = shell.result(), ["--gin_file=run/config.gin", *flags]
    scores = json.loads(shell.run("evaluate", *flags).stdout)
    wanted = {"step": stored["step"], **stored["metrics"]}
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)
    shell.run(*flags)
    expected = harness.read_json(shell.folder / "continued.json")
    assert shell.result()["step"] == expected["step"] > stored["step"]
    found = {name: shell.result()["metrics"][name] for name in expected["metrics"]}
    assert found == pytest.approx(expected["metrics"], abs=1e-4)


def probabilities(text):
    return [float(row["probability_yes"]) for row in csv.DictReader(io.StringIO(text))]


def test_a_run_stopped_inside_an_epoch(shell):
    unpack(shell, "format_1/witness")
    assert "step 7 of 7" in shell.run("status").stdout
    assert "already finished" in shell.run(*jobs.flags(max_steps=7)).stderr
    assert harness.read_json(shell.train_dir / "state/run.json")["format"] == FORMAT
    shell.run(*jobs.flags(epochs=2))
    assert set(jobs.times_seen(shell.train_dir)) == {2}


@pytest.mark.slow
def test_a_table_run_and_its_export(shell):
    unpack(shell, "format_1/table")
    expected = pytest.approx(
        probabilities((shell.folder / "predictions.csv").read_text()), abs=1e-5
    )
    assert probabilities(shell.run("predict", "--input=table.csv").stdout) == expected
    shell.run("export", "--gin_file=run/config.gin")
    assert probabilities(shell.run("predict", "--input=table.csv").stdout) == expected
    best = json.loads(
        shell.run("evaluate", "--checkpoint=best", "--gin_file=run/config.gin").stdout
    )
    stored = harness.read_json(shell.train_dir / "best" / "metrics.json")
    expected = {"step": stored["step"], **stored["metrics"]}
    assert {name: best[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert_continues(shell, "--gin.Trainer.epochs=5")


def test_a_table_run_learns_its_files(shell):
    unpack(shell, "format_1/table")
    shell.run("--gin_file=run/config.gin")
    header, *rows = (shell.folder / "table.csv").read_text().splitlines(keepends=True)
    (shell.folder / "table.csv").write_text("".join([header, *rows[1:]]))
    assert "table.csv has changed" in shell.refused("--gin_file=run/config.gin")


@pytest.mark.slow
def test_a_table_run_goes_on_with_a_file_that_came_before_the_upgrade(shell):
    unpack(shell, "format_1/table")
    stored, data = shell.result(), shell.folder / "data"
    data.mkdir()
    header, *rows = (shell.folder / "table.csv").rename(data / "1.csv").read_text().splitlines(True)
    (data / "0.csv").write_text("".join([header, *rows[:50]]))
    flags = ["--gin_file=run/config.gin", "--gin.TRAIN_DATA=data"]
    assert "the run began with" in shell.refused(*flags)
    (data / "0.csv").rename(data / "2.csv")
    shell.run(*flags)
    old, new = shell.result()["parts"]
    assert (old["name"], new["name"], new["rows"]) == ("1.csv", "2.csv", 50)
    assert shell.result()["examples"] == stored["examples"] // old["rows"] * (old["rows"] + 50)


@pytest.mark.slow
def test_a_keras_run(shell):
    unpack(shell, "format_1/keras")
    assert_continues(shell, "--gin.Trainer.max_steps=50")


@pytest.mark.parametrize("command", [[], slow(["launch", "--workers=2", "--ps=3"])])
def test_an_async_run_with_gaps(shell, command):
    unpack(shell, "format_1/gaps")
    assert set(jobs.times_seen(shell.train_dir)) == {3, 4, 5, 6, 7}
    shell.run(*command, *jobs.flags(epochs=8))
    assert set(jobs.times_seen(shell.train_dir)) == {8}


@pytest.mark.parametrize(
    ("locality", "rows"),
    [(None, [65501, 10029, 39294, 95488]), (Locality(100, 8), [96711, 68126, 14204, 28511])],
)
def test_the_order_of_large_data_is_that_of_format_1(locality, rows):
    order = RowOrder(100_001, 3, locality)
    assert order.rows_of(np.arange(99_999, 100_003)).tolist() == rows
    assert sorted(order.rows_of(np.arange(100_001, 200_002))) == list(range(100_001))
