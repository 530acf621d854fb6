"""Stored runs of format 2. Each archive holds `run/`, its files, and what came of them."""

import json

import numpy as np
import pytest

from tests.release.archives import unpack
from tests.support import jobs, keyed_job


@pytest.mark.slow
def test_keyed_tables_in_the_middle_of_a_part_train_on_as_they_did(shell):
    """Two ps wrote it, and its first part's file is gone."""
    unpack(shell, "format_2/keyed")
    # This only upgrades the run.
    assert "already finished" in shell.run("--gin_file=run/config.gin").stderr
    shell.run("--gin_file=run/config.gin", "--gin.Trainer.max_steps=30")
    saved = (shell.train_dir / "config.gin").read_text()
    assert saved.index("'seen|gated': @") < saved.index("'': @"), "the first pattern wins"
    found = jobs.weights(shell.train_dir)
    with np.load(shell.folder / "continued.npz") as expected:
        assert len(expected["vectors/candidates"]) and len(expected["vectors"])
        for name in set(expected) - jobs.UNCOMPARED:
            np.testing.assert_allclose(found[name], expected[name], 0, 1e-4, err_msg=name)
            assert found[name].dtype.kind == "f" or (found[name] == expected[name]).all()
    ids = np.concatenate([keyed_job.drifting(160, first=first) for first in (0, 160, 320)])
    assert keyed_job.counts(shell.train_dir, "seen") == keyed_job.expected_counts(ids)[0]


def test_a_killed_run_on_shards_resumes_from_its_deltas_with_the_rows_that_are_left(shell):
    unpack(shell, "format_2/shards")
    assert "Resuming step 9 " in shell.run("--gin_file=job.gin").stderr
    assert set(jobs.times_seen(shell.train_dir)) == {1}
    assert keyed_job.counts(shell.train_dir, "keyed") == dict.fromkeys(range(256), 1)


def test_a_killed_run_is_read_with_its_deltas_and_left_as_it_is(shell):
    def contents():
        return {p: p.read_bytes() for p in shell.train_dir.rglob("*") if p.is_file()}

    unpack(shell, "format_2/shards")
    before = contents()
    flags = ["--gin_file=job.gin", "--gin.Trainer.warm_start=run", "--gin.Trainer.max_steps=0"]
    shell.run(*flags, "--train_dir=warm")
    assert contents() == before
    assert sorted(jobs.times_seen(shell.folder / "warm")) == [0] * (256 - 9 * 16) + [1] * 9 * 16
    assert len(keyed_job.table(shell.folder / "warm", "keyed")) == 9 * 16


@pytest.mark.slow
def test_text_keeps_its_keys(shell):
    unpack(shell, "format_2/retrieval")
    stored = shell.result()
    scores = json.loads(shell.run("evaluate", "--gin_file=run/config.gin").stdout)
    assert scores == pytest.approx({"step": stored["step"], **stored["metrics"]}, abs=1e-5)
    expected = np.loadtxt(shell.folder / "scores.csv", delimiter=",", skiprows=1)
    shell.run("export", "--gin_file=run/config.gin")
    found = shell.run("predict", "--input=table.csv").stdout.splitlines()
    np.testing.assert_allclose(np.loadtxt(found, delimiter=",", skiprows=1), expected, 0, 1e-5)
