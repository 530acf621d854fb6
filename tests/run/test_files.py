"""A run knows its data files by their contents."""

import os
import shutil

import numpy as np
import pytest

import trainer
from tests.support import jobs, records, tables
from tests.support.marks import slow_but
from trainer.sources import files, identity


def write_csv(path, rows):
    path.write_text("row,x,y\n" + "".join(f"{row},{row % 7},{row % 2}\n" for row in rows))


def write_npz(path, rows):
    with path.open("wb") as file:
        np.savez(file, row=np.array(rows), label=np.array(rows) % 2)


def write_records(path, rows):
    records.write_records(path, [records.example({"row": row, "label": row % 2}) for row in rows])


KINDS = {
    "csv": (write_csv, lambda path: trainer.TableSource(path, types={"row": "id"})),
    "npz": (write_npz, trainer.NpzSource),
    "tfrecord": (write_records, trainer.TFRecordSource),
}


def train(folder, source, steps):
    jobs.train(folder / "run", model=jobs.Tally(), train_data=source, max_steps=steps)
    return set(jobs.times_seen(folder / "run")[100:164])


@pytest.fixture(params=slow_but(["csv"], KINDS))
def half_trained(request, tmp_path):
    (write, source), data = KINDS[request.param], tmp_path / "data"
    data.mkdir()
    for name, start in (("a", 100), ("b", 132)):
        write(data / name, range(start, start + 32))
    assert train(tmp_path, source(data), 2) == {0, 1}
    return data, write, source


def test_a_file_that_is_rewritten_or_gone_is_named_until_it_is_put_back(tmp_path, half_trained):
    data, write, source = half_trained
    before, stat = (data / "b").read_bytes(), (data / "b").stat()
    write(data / "b", range(163, 131, -1))
    os.utime(data / "b", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (data / "b").stat().st_size == stat.st_size
    with pytest.raises(trainer.DataError, match=f"{data}/b has changed"):
        train(tmp_path, source(data), 4)
    (data / "b").write_bytes(before)
    aside = (data / "a").rename(tmp_path / "aside")
    with pytest.raises(trainer.DataError, match=f"{data}/a has left"):
        train(tmp_path, source(data), 4)
    aside.rename(data / "a")
    assert train(tmp_path, source(data), 4) == {1}


def test_moving_renaming_and_copying_change_nothing(tmp_path, half_trained):
    data, _, source = half_trained
    moved = data.rename(tmp_path / "moved")
    (moved / "a").rename(moved / "z")
    shutil.copy(moved / "b", moved / "b again")
    assert train(tmp_path, source(moved), 4) == {1}


def test_unchanged_files_are_not_read_again_even_on_another_host(
    tmp_path, half_trained, monkeypatch
):
    data, _, source = half_trained
    monkeypatch.setattr(identity, "_digest", None)
    monkeypatch.setenv("TRAINER_CACHE_DIR", str(tmp_path / "another cache"))
    assert train(tmp_path, source(data), 4) == {1}


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    write_csv(tmp_path / "a.csv", range(9))
    (file,) = files.find([str(tmp_path / "a.csv")])
    with pytest.raises(trainer.DataError, match="changed while"), file.open():
        write_csv(tmp_path / "a.csv", range(10))


@pytest.mark.slow
def test_renaming_files_does_not_change_which_rows_are_held_out(tmp_path):
    for name, rows in (("a", range(103)), ("b", range(103, 300))):
        tables.write(tmp_path / f"data/{name}.csv", x=np.sin(rows), y=np.array(rows) % 2)
    before = tables.job(tmp_path / "run", tmp_path / "data", epochs=1).run().metrics
    (tmp_path / "data/a.csv").rename(tmp_path / "data/z.csv")
    after = tables.job(tmp_path / "run", tmp_path / "data", epochs=1).evaluate()
    assert after["loss"] == pytest.approx(before["loss"])


@pytest.mark.slow
def test_equal_files_in_different_partitions_are_different_data(tmp_path):
    for town in "ab":
        tables.write(tmp_path / f"data/town={town}/0.csv", x=np.arange(20) / 3, y=[0, 1] * 10)
    assert tables.job(tmp_path / "run", tmp_path / "data", epochs=1).run().examples == 32
    assert tables.job(tmp_path / "run", tmp_path / "data", epochs=2).run().examples == 64


def test_another_label_is_not_silently_overruled(tmp_path):
    write_csv(path := tmp_path / "a.csv", range(100, 164))
    train(tmp_path, trainer.TableSource(path, label="y", types={"row": "id"}), 2)
    with pytest.raises(trainer.ConfigError, match="began with 'y'"):
        train(tmp_path, trainer.TableSource(path, label="x"), 4)


@pytest.mark.parametrize("victim", ["worker-1", "worker-0"])
@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.slow
def test_the_master_saves_before_a_task_that_finds_changed_data_ends_the_job(shell, mode, victim):
    write_csv(path := shell.folder / "a.csv", range(100, 164))
    flags = jobs.flags(mode=mode, epochs=10**6, model="@Tally()", train_data="@TableSource()")
    flags += [f"--gin.TableSource.files={path}", "--gin.TableSource.types={'row': 'id'}"]
    job = shell.start("launch", "--workers=2", *flags)
    shell.wait_for_step(50, "worker-1")
    write_csv(path, range(163, 99, -1))
    os.kill(shell.pids()[victim], 9)
    assert f"{path} has changed" in job.wait(2).stderr
    assert jobs.weights(shell.train_dir)["global_step"] >= 45
    write_csv(path, range(100, 164))
    epochs = int(jobs.weights(shell.train_dir)["trainer/position"][0]) // 64 + 2
    shell.run(*flags, f"--gin.Trainer.epochs={epochs}")
    assert set(jobs.times_seen(shell.train_dir)[100:164]) == {epochs}
