"""What looks wrong gets a line, and a healthy run gets none."""

import json
import logging

import numpy as np
import pytest

from tests.support import tables
from tests.support.tables import write

ROWS = 1000
random = np.random.default_rng(0)
X, NOISE = random.normal(size=(2, ROWS)).round(3)
Y = (X + NOISE > 0).astype(int)
WORDS = random.choice(list("abc"), ROWS)
HEXES = [f"{n:032x}" for n in random.integers(2**62, size=9)]
DOUBTS = {
    "two classes of noise": ({"y": NOISE > 0}, "no better than a constant"),
    "three classes of noise": ({"y": WORDS}, "no better than a constant"),
    "a quantity of noise": ({"y": NOISE}, "no better than a constant"),
    "tokens": ({"y": random.choice(HEXES, ROWS)}, "'y' looks like an id"),
    "row numbers": ({"y": np.arange(ROWS)}, "'y' looks like an id"),
    "a copy in words": ({"paid": np.array(["n", "y"])[Y], "y": Y}, "'paid' alone gives 'y' away"),
    "a multiple": ({"cents": NOISE * 100, "y": NOISE}, "'cents' alone gives 'y' away"),
}


def warnings(messages):
    return {record.message for record in messages.records if record.levelno == logging.WARNING}


@pytest.mark.parametrize("case", DOUBTS)
def test_each_doubt_is_one_line(tmp_path, messages, case):
    columns, words = DOUBTS[case]
    tables.job(tmp_path / "run", write(tmp_path / "a.csv", x=X, **columns), epochs=2).run()
    (line,) = [line for line in warnings(messages) if words in line]
    assert "\n" not in line


@pytest.mark.parametrize("label", [Y, X + NOISE], ids=["classes", "a quantity"])
def test_a_healthy_run_gets_none(tmp_path, messages, label):
    path = write(tmp_path / "a.csv", x=X, word=WORDS, y=label)
    tables.job(tmp_path / "run", path, epochs=4).run()
    assert not warnings(messages)


def test_one_class_and_unseen_values_in_evaluation_and_predict(shell):
    write(shell.folder / "a.csv", x=X, word=WORDS, y=Y)
    write(shell.folder / "b.csv", x=X, word=np.char.upper(WORDS), y=Y * 0)
    flags = ["--gin_file=tabular.gin", "--gin.TRAIN_DATA=a.csv", "--gin.EVAL_DATA=b.csv"]
    said = shell.run(*flags, "--gin.Trainer.keep_best=auc").stderr
    assert "auc is undefined" in said and "100% of 'word'" in said
    assert json.loads(shell.run("evaluate").stdout)["step"] == shell.result()["step"]
    assert "100% of 'word'" in shell.run("predict", "--input=b.csv").stderr
    assert "unseen" not in shell.run("predict", "--input=a.csv").stderr
