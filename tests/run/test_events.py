"""A run has a few event files, however often it is evaluated or restarted."""

import errno

import pytest
import tensorflow as tf

from tests.support import events, jobs
from trainer import storage
from trainer.run import events as event_files
from trainer.run.events import Events


def add(folder, *steps):
    for step in steps:
        with Events(str(folder), step) as writer:
            writer.scalars(step, {"loss": step})


def steps(folder):
    return [step for step, _ in events.read(folder)["loss"]]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_writers_share_one_file_in_which_a_redone_step_replaces_later_ones(tmp_path, scheme):
    add(f"{scheme}{tmp_path}", *range(1100), 1000)
    (file,) = tmp_path.iterdir()
    assert steps(tmp_path) == list(range(1001))
    assert next(tf.compat.v1.train.summary_iterator(str(file))).file_version == "brain.Event:2"


def test_a_run_that_is_evaluated_often_and_resumed_has_two_files(tmp_path):
    for last in (4, 8):
        jobs.train(tmp_path, eval_data=jobs.Rows(), eval_steps=2, max_steps=last)
    assert len(list(tmp_path.rglob("*tfevents*"))) == 2
    assert steps(tmp_path / "eval") == [2, 4, 6, 8]


@pytest.mark.parametrize("lost", [1, 20, 30, 10**6])
def test_nothing_is_added_after_half_a_record(tmp_path, lost):
    add(tmp_path, 1, 2)
    (file,) = tmp_path.iterdir()
    file.write_bytes(torn := file.read_bytes()[:-lost])
    add(tmp_path, 3, 4)
    assert file.read_bytes() == torn and len(list(tmp_path.iterdir())) == 2
    assert steps(tmp_path)[-2:] == [3, 4]


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
def test_a_write_that_fails_is_made_again_in_another_file(tmp_path, monkeypatch, number):
    append = storage.append

    def append_a_little(path, data):
        append(path, data[:5])
        raise OSError(number, "It failed")

    add(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "append", append_a_little)
        add(tmp_path, 2)
    add(tmp_path, 3)
    assert steps(tmp_path) == [1, 2, 3]


def test_a_file_in_a_bucket_stays_small_since_each_write_uploads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "_REMOTE_FILE_BYTES", 1000)
    add(f"file://{tmp_path}", *range(30))
    assert max(file.stat().st_size for file in tmp_path.iterdir()) < 1200
    assert steps(tmp_path) == list(range(30))
