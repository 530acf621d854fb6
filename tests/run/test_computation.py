"""Which differences between two workers' settings count, without a cluster."""

import json
import os
import subprocess
import sys

import pytest

import trainer
from tests.support import harness, jobs, tables
from tests.support.computations import Untidy, awkward, computed, keras_model
from trainer.run.computation import differences

RATE, UPDATE = "the optimizer's learning rate", "the optimizer's kind or settings"
MODEL = "the model's settings"


def differing(one, other):
    return set(differences(computed(**one), computed(task=1, **other)))


@pytest.mark.parametrize(
    ("setting", "one", "other", "named"),
    [
        ("optimizer", trainer.SGD(0.1), trainer.SGD(0.2), RATE),
        ("optimizer", *(trainer.SGD(trainer.CosineDecay(0.1, n)) for n in (50, 60)), RATE),
        ("optimizer", trainer.SGD(lambda step: 0.1), trainer.SGD(lambda step: 0.2), RATE),
        ("optimizer", *({"seen": trainer.SGD(n), "": trainer.SGD()} for n in (1, 2)), RATE),
        ("optimizer", trainer.Adam(), trainer.Adam(beta2=0.99), UPDATE),
        ("optimizer", trainer.SGD(), trainer.SGD(clip_norm=1), UPDATE),
        ("optimizer", trainer.SGD(), trainer.SGD(clip_value=1), UPDATE),
        ("optimizer", trainer.SGD(), trainer.SGD(weight_decay=0.1), UPDATE),
        ("optimizer", trainer.Momentum(), trainer.Momentum(nesterov=True), UPDATE),
        ("optimizer", trainer.Ftrl(l1=1), trainer.Ftrl(l2=1), UPDATE),
        ("model", jobs.Witness(dropout=0.1), jobs.Witness(dropout=0.2), MODEL),
        ("model", Untidy(), Untidy(inner=3.0), MODEL),
        ("model", Untidy(), Untidy(words=("b", "a", "c", "d")), MODEL),
        ("batch_size", 16, 32, "Trainer.batch_size"),
        ("accumulation_steps", 1, 2, "Trainer.accumulation_steps"),
        ("compute_dtype", None, "bfloat16", "Trainer.compute_dtype"),
        ("mode", "sync", "async", "Trainer.mode"),
        ("seed", 0, 1, "Trainer.seed"),
        ("synthetic_input", False, True, "Trainer.synthetic_input"),
    ],
)
def test_a_setting_that_changes_a_step_is_named(setting, one, other, named):
    assert differing({setting: one}, {setting: other}) == {named}


def test_freezing_is_named():
    assert "the model's variables or Trainer.freeze" in differing({}, {"freeze": "first"})


def test_a_tables_marks_count_and_its_path_does_not(tmp_path):
    def job(name, **settings):
        tables.write(tmp_path / name, x=[1.5, -1, 2.5, 4] * 9, y=[0, 1] * 18)
        source = trainer.TableSource(tmp_path / name, **settings)
        return {"model": trainer.WideAndDeep(), "train_data": source}

    assert not differing(job("a.csv"), job("b.csv"))
    assert "how Trainer.train_data is read" in differing(job("a.csv"), job("a.csv", missing=["?!"]))


def test_what_belongs_to_a_task_may_differ():
    own = {
        "towers": 2,
        "hooks": [jobs.At(1, "stop")],
        "peer_timeout_secs": 99,
        "loop": "supervisor",
    }
    own |= {
        "summary_steps": 7,
        "trace_steps": [3],
        "steps_in_flight": 2,
        "compute_dtype": "float32",
    }
    assert not differing({}, {**own, "train_data": jobs.Rows(secs=0.001)})


@pytest.mark.slow
def test_a_keras_models_settings_count():
    usual = computed(model=keras_model())
    for name, value in {"dropout": 0.2, "l2": 0.02, "momentum": 0.8, "max_norm": 3}.items():
        changed = computed(model=keras_model(**{name: value}))
        assert set(differences(usual, changed)) == {MODEL}, name


@pytest.mark.slow
def test_equal_settings_agree_in_another_process():
    """Here Keras has named other layers before, and there sets have another order."""
    command = [sys.executable, "-m", "tests.support.computations"]
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    printed = subprocess.check_output(command, cwd=harness.ROOT, env=environment, timeout=300)
    assert json.loads(printed) == awkward() == awkward()
