"""What looks wrong gets a line, and a healthy run gets none."""

import json
import logging

import numpy as np
import pytest

from tests.support import tables
from tests.support.marks import slow_but
from tests.support.tables import write

ROWS = 1000
random = np.random.default_rng(0)
X, NOISE = random.normal(size=(2, ROWS)).round(3)
Y = (X + NOISE > 0).astype(int)
WORDS = random.choice(list("abc"), ROWS)
HEXES = [f"{n:032x}" for n in random.integers(2**62, size=9)]
NOISES = {"two classes": NOISE > 0, "three classes": WORDS, "a quantity": NOISE}
LEARNABLE = {"classes": Y, "a quantity": X + NOISE}
DOUBTS = {
    "tokens": ({"y": random.choice(HEXES, ROWS)}, "'y' looks like an id"),
    "row numbers": ({"y": np.arange(ROWS)}, "'y' looks like an id"),
    "a copy in words": ({"paid": np.array(["n", "y"])[Y], "y": Y}, "'paid' alone gives 'y' away"),
    "a multiple": ({"cents": NOISE * 100, "y": NOISE}, "'cents' alone gives 'y' away"),
}


def warnings(messages):
    return {record.message for record in messages.records if record.levelno == logging.WARNING}


def assert_one_line(messages, words):
    (line,) = [line for line in warnings(messages) if words in line]
    assert "\n" not in line


@pytest.mark.parametrize("case", DOUBTS)
def test_each_doubt_about_the_data_is_one_line_before_any_step(tmp_path, messages, case):
    columns, words = DOUBTS[case]
    path = write(tmp_path / "a.csv", x=X, **columns)
    tables.job(tmp_path / "run", path, max_steps=0, eval_data=None).run()
    assert_one_line(messages, words)


@pytest.mark.parametrize("label", slow_but(["two classes"], NOISES))
def test_a_result_that_a_constant_would_match_is_one_line(tmp_path, messages, label):
    tables.job(tmp_path / "run", write(tmp_path / "a.csv", x=X, y=NOISES[label]), epochs=2).run()
    assert_one_line(messages, "no better than a constant")


@pytest.mark.parametrize("label", slow_but(["a quantity"], LEARNABLE))
def test_a_healthy_run_gets_none(tmp_path, messages, label):
    path = write(tmp_path / "a.csv", x=X, word=WORDS, y=LEARNABLE[label])
    tables.job(tmp_path / "run", path, epochs=4).run()
    assert not warnings(messages)


@pytest.mark.slow
def test_one_class_and_unseen_values_in_evaluation_and_predict(shell):
    write(shell.folder / "a.csv", x=X, word=WORDS, y=Y)
    write(shell.folder / "b.csv", x=X, word=np.char.upper(WORDS), y=Y * 0)
    flags = ["--gin_file=tabular.gin", "--gin.TRAIN_DATA=a.csv", "--gin.EVAL_DATA=b.csv"]
    said = shell.run(*flags, "--gin.Trainer.keep_best=auc").stderr
    assert "auc is undefined" in said and "100% of 'word'" in said
    assert json.loads(shell.run("evaluate").stdout)["step"] == shell.result()["step"]
    assert "100% of 'word'" in shell.run("predict", "--input=b.csv").stderr
    assert "unseen" not in shell.run("predict", "--input=a.csv").stderr
