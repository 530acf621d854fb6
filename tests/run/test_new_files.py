"""Which new files become parts: never old rows, evaluation rows, absurd ones or half a file."""

import gzip
import os
import shutil
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import settled_files, tables
from trainer.cluster.topology import Topology
from trainer.pipeline.plan import Position
from trainer.roles import part_discovery
from trainer.roles.part_schedule import PartSchedule
from trainer.roles.preparation import Preparation, resume_job
from trainer.run.directory import RunDir
from trainer.sources import file_parts
from trainer.sources.taken import PartFiles


class Zero(trainer.Model):
    def forward(self, features, context):
        return {"value": features["x"] * tf.compat.v1.get_variable("scale", [])}

    def loss(self, outputs, labels):
        return outputs["value"]


def take(folder, source, **settings):
    """Goes through a job's parts without training. Returns each new one's name and rows."""
    job = trainer.Trainer(
        None,
        trainer.TaskSpec("worker"),
        folder / "run",
        model=Zero(),
        train_data=source,
        **settings,
    )
    runner, run_dir = job.runner, RunDir(str(folder / "run"))
    preparation = Preparation(Topology(None, job.task), runner.settings, ["/cpu:0"], run_dir)
    if record := run_dir.record():
        *_, last = before = run_dir.parts()
        position = Position(1, last.rows, part=last.number)
        job = resume_job(Topology(None, job.task), runner.settings, ["/cpu:0"], record)
        schedule = PartSchedule.resume(job, run_dir, position)
    else:
        preparation.begin(wait=None)
        before, position, schedule = [], Position(), preparation.schedule
    while plan := schedule.next_plan(position):
        position = plan.position_at(plan.last_step)
    schedule.write()
    run_dir.write_record(schedule.job.record)
    return [(part.name, part.rows) for part in schedule.parts[len(before) :]]


def day(path, start, stop, **more):
    rows = np.arange(start, stop) if start < stop else np.arange(start - 1, stop - 1, -1)
    columns = {"x": rows / 8, "town": [f"t{row % 3}" for row in rows], **more}
    return tables.write(path, **columns | {"y": more.get("y", rows % 2)})


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.mark.parametrize("parts", [None, "file"])
def test_the_same_rows_in_another_wrapping_are_a_copy(tmp_path, data, messages, parts):
    source = trainer.TableSource(data, parts=parts)
    first = day(data / "1.csv", 0, 30)
    assert take(tmp_path, source) == [("1.csv", 30)]
    shutil.copy(first, data / "2.csv")
    (data / "3.csv.gz").write_bytes(gzip.compress(first.read_bytes()))
    day(data / "4.parquet", 30, 0)
    day(data / "5.csv", 30, 40)
    day(data / "6.parquet", 30, 40)
    assert take(tmp_path, source) == [("5.csv", 10)]
    for name in ("2.csv", "3.csv.gz", "4.parquet", "6.parquet"):
        assert messages.text.count(f"Skipped {data / name}, which has the same rows as") == 1
    assert take(tmp_path, source) == []
    day(data / "2.csv", 40, 45)
    assert take(tmp_path, source) == [("2.csv", 5)]
    assert take(tmp_path, source, accept_parts="4.parquet") == [("4.parquet", 30)]
    os.utime(data / "4.parquet", (0, 0))
    assert take(tmp_path, source, accept_parts="4.parquet") == []


def test_a_day_with_a_deleted_days_bytes_is_named_and_can_be_accepted(tmp_path, data, messages):
    source = trainer.TableSource(data)
    day(data / "1.csv", 0, 30)
    take(tmp_path, source)
    (data / "1.csv").rename(data / "2.csv")
    assert take(tmp_path, source) == [] and "accept_parts = ['2.csv']" in messages.text
    assert take(tmp_path, source, accept_parts=["2.csv"]) == [("2.csv", 30)]


@pytest.mark.parametrize("stop", [30, 35], ids=["compacted", "with late rows"])
@pytest.mark.parametrize(("folder", "parts"), [("dt=1", None), ("dt=1", "file"), ("1", "folder")])
def test_a_partition_whose_files_were_replaced_is_refused(tmp_path, data, folder, parts, stop):
    def source(**settings):
        return trainer.TableSource(data, parts=parts, features=["x"], **settings)

    old = [day(data / folder / "a.parquet", 0, 20), day(data / folder / "b.parquet", 20, 30)]
    take(tmp_path, source())
    for path in old:
        path.unlink()
    day(data / folder / "c.parquet", 0, stop)
    with pytest.raises(trainer.DataError) as refusal:
        take(tmp_path, source())
    assert f"TableSource.exclude = ['{folder}']" in str(refusal.value)
    assert f"Trainer.accept_parts = ['{folder}']" in str(refusal.value)
    assert take(tmp_path, source(exclude=[folder])) == []
    assert [rows for _, rows in take(tmp_path, source(), accept_parts=[folder])] == [stop]
    day(data / folder / "late.parquet", 50, 53)
    assert [rows for _, rows in take(tmp_path, source())] == [3]


def test_trained_files_that_were_merged_split_or_changed_are_refused(tmp_path, data):
    source = trainer.TableSource(data)
    for number in range(3):
        day(data / f"{number}.csv", 10 * number, 10 * number + 10)
        take(tmp_path, source)
    merged = day(data / "month.parquet", 10, 30)
    with pytest.raises(trainer.DataError, match=r"month.parquet already, in 1.csv to 2.csv"):
        take(tmp_path, source)
    merged.unlink()
    halves = [day(data / "a.csv", 0, 4), day(data / "b.csv", 4, 10)]
    with pytest.raises(trainer.DataError, match=r"a.csv, b.csv already, in 0.csv"):
        take(tmp_path, source)
    for path in halves:
        path.unlink()
    day(data / "2.csv", 20, 33)
    with pytest.raises(trainer.DataError, match=r"2.csv has changed.*accept_parts = \['2.csv'\]"):
        take(tmp_path, source)
    assert take(tmp_path, source, accept_parts=["2.csv"]) == [("2.csv", 13)]


@pytest.mark.parametrize("way", ["eval_files", "eval_data"])
def test_evaluation_files_among_the_training_files_are_never_trained(tmp_path, data, messages, way):
    test = day(data / "test.csv", 100, 120, y=[0] * 20)
    day(data / "train.csv", 0, 30)
    source = trainer.TableSource(data, **{way: test} if way == "eval_files" else {})
    settings = {way: trainer.TableSource(test)} if way == "eval_data" else {}
    assert take(tmp_path, source, **settings) == [("train.csv", 30)]
    assert "because they are evaluation data: test.csv" in messages.text
    shutil.copy(test, data / "test again.csv")
    (data / "train.csv").unlink()
    assert take(tmp_path, source, **settings) == []
    with pytest.raises(trainer.ConfigError, match="Every training file is also an evaluation"):
        take(tmp_path / "another", source, **settings)


def test_evaluation_rows_in_another_wrapping_are_never_trained(tmp_path, data):
    settings = {"eval_data": trainer.TableSource(day(tmp_path / "test.csv", 100, 120))}
    day(data / "1.csv", 0, 30)
    day(data / "2.parquet", 100, 120)
    assert take(tmp_path, trainer.TableSource(data), **settings) == [("1.csv", 30)]
    day(data / "3.csv", 120, 100)
    assert take(tmp_path, trainer.TableSource(data), **settings) == []


def test_first_files_do_not_give_their_rows_twice(tmp_path, data):
    day(data / "a.csv", 0, 30)
    day(data / "a.parquet", 0, 30)
    day(data / "b.csv", 30, 40)
    assert take(tmp_path, trainer.TableSource(data)) == [("a.csv and 1 more", 40)]
    day(data / "all.csv", 0, 40)
    with pytest.raises(trainer.DataError, match=r"all.csv holds just the rows of the other"):
        take(tmp_path / "another", trainer.TableSource(data))


def test_exclude_matches_only_below_the_given_path(tmp_path, data, messages):
    for number, name in enumerate(["a.csv", "data/b.csv", "old/1/c.csv", "d[1].csv"]):
        day(data / name, 10 * number, 10 * number + 10)
    exclude = ["data", "old/*/*.csv", "d[1].csv", f"{tmp_path.name[:3]}*"]
    assert take(tmp_path, trainer.TableSource(data, exclude=exclude)) == [("a.csv", 10)]
    assert messages.text.count("matches no file") == 1 and repr(exclude[-1]) in messages.text


def test_tiny_values_make_no_ordinary_one_absurd_and_a_mark_cures_one(tmp_path, data):
    chances = np.where(np.arange(100) % 25, 1e-10, 0.75) * np.linspace(1, 1.2, 100)
    day(data / "1.csv", 0, 100, p=chances, y=np.linspace(0, 1, 100))
    assert take(tmp_path, trainer.TableSource(data)) == [("1.csv", 100)]
    day(data / "2.csv", 100, 103, p=[0.5] * 3, y=[0.5, 1e30, 0.25])
    assert take(tmp_path, trainer.TableSource(data, missing=["1e30"])) == [("2.csv", 2)]


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        ("w", 2147483647, "2147483647 for the weight 'w'"),
        ("y", 1e30, "1e\\+30 for the label 'y'"),
        ("z", -9e15, "-9e\\+15 for 'z'"),
    ],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_one_absurd_value_is_refused_by_its_row(tmp_path, data, column, value, words, is_first):
    def write(name, start):
        values = {name: np.random.default_rng(start).uniform(1, 9, 30) for name in "wzy"}
        values[column][7] = value if name == "2.csv" else 1
        day(data / name, start, start + 30, **values)

    source = trainer.TableSource(data, weight="w")
    if not is_first:
        write("1.csv", 0)
        take(tmp_path, source)
    write("2.csv", 30)
    with pytest.raises(trainer.DataError, match=f"2.csv, row 8 .* has {words}.*accept_parts"):
        take(tmp_path, source)
    assert take(tmp_path, source, accept_parts=["2.csv"]) == [("2.csv", 30)]


def test_a_new_column_and_one_that_was_empty_are_reported_once(tmp_path, data, messages):
    source = trainer.TableSource(data)
    day(data / "1.csv", 0, 10, late=[""] * 10)
    take(tmp_path, source)
    for number in (2, 3):
        day(data / f"{number}.csv", 10 * number, 10 * number + 10, late=["a"] * 10, new=[1] * 10)
        take(tmp_path, source)
    (line,) = (line for line in messages.text.splitlines() if "does not train on" in line)
    assert "2.csv has values in 'new', 'late'" in line and "Trainer.accept_changes" in line


def test_a_link_is_its_target(tmp_path, data):
    link = tmp_path / "latest.csv"
    for number in (1, 2):
        link.unlink(missing_ok=True)
        link.symlink_to(day(data / f"{number}.csv", 10 * number, 10 * number + 10))
        assert take(tmp_path, trainer.TableSource(link))[0][1] == 10
    assert [
        PartFiles.of(part.part).files[0].path for part in RunDir(str(tmp_path / "run")).parts()
    ] == [
        str(data / "1.csv"),
        str(data / "2.csv"),
    ]
    (data / "latest.csv").symlink_to("2.csv")
    assert take(tmp_path, trainer.TableSource(data)) == []


@pytest.mark.slow
def test_a_first_run_waits_for_a_file_that_is_still_growing(tmp_path, data, monkeypatch):
    monkeypatch.setattr(file_parts, "_SETTLE_SECS", settled_files.SETTLE_SECS)
    lines = day(tmp_path / "whole.csv", 0, 30).read_text().splitlines(keepends=True)
    data.mkdir()
    (data / "a.csv").write_text("".join(lines[:20]))
    looked, look = threading.Event(), part_discovery.PartDiscovery._look
    monkeypatch.setattr(
        part_discovery.PartDiscovery, "_look", lambda self: (look(self), looked.set())
    )

    def finish():
        assert looked.wait(60)
        with (data / "a.csv").open("a") as file:
            file.writelines(lines[20:])

    writer = threading.Thread(target=finish)
    writer.start()
    assert take(tmp_path, trainer.TableSource(data)) == [("a.csv", 30)]
    writer.join()


def test_a_file_that_does_not_settle_is_left(tmp_path, data, monkeypatch):
    monkeypatch.setattr(file_parts, "_SETTLE_SECS", 3600)
    monkeypatch.setattr(part_discovery, "_PATIENCE_SECS", 0)
    old, new = day(data / "1.csv", 0, 10), day(data / "2.csv", 10, 20)
    with pytest.raises(trainer.DataError, match=r"1.csv is still being written"):
        take(tmp_path, trainer.TableSource(data))
    os.utime(old, (time.time() - 7200,) * 2)
    assert take(tmp_path, trainer.TableSource(data)) == [("1.csv", 10)]
    os.utime(new, (0, 0))
    with new.open("a"):
        assert take(tmp_path, trainer.TableSource(data)) == []
        assert take(tmp_path, trainer.TableSource(new)) == [("2.csv", 10)]


def test_temporary_files_and_unfinished_folders_are_left(tmp_path, data, monkeypatch):
    monkeypatch.setattr(part_discovery, "_PATIENCE_SECS", 0)
    endings = [".tmp", ".part", ".crdownload", "._COPYING_", ".3fA9c0De", "_.gstmp", "~"]
    names = ["1/a.csv", "2/b.csv", "3/c.csv", "2/_temporary/0/d.csv", "1/.e.csv"]
    for index, name in enumerate([*names, *(f"1/f.csv{ending}" for ending in endings)]):
        day(data / "1.csv", 10 * index, 10 * index + 10)
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / "1.csv").rename(data / name)

    def taken(parts, folder):
        return take(tmp_path / folder, trainer.TableSource(f"{data}/**/*.*", parts=parts))

    assert taken("file", "a") == [(name, 10) for name in names[:3]]
    assert taken(None, "b") == [("1/a.csv and 2 more", 30)]
    assert taken("folder", "c") == [("1", 10)]
    with (data / names[1]).open("a"):
        assert taken("file", "d") == [("1/a.csv", 10)]
        assert taken(None, "e") == [("1/a.csv and 1 more", 20)]
