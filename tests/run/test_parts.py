"""New files continue a run, and each of their rows is trained as often as it should be."""

import itertools
import json
import os
import shutil
import signal
import struct

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.run.test_files import KINDS, write_csv
from tests.support import events, harness, jobs, keyed_job, tables
from tests.support.marks import slow_but
from trainer.run.directory import RunDir
from trainer.run.parts import PartRecord
from trainer.sources import identity


def days(folder, write, **rows):
    folder.mkdir(parents=True, exist_ok=True)
    for name, (start, stop) in rows.items():
        write(folder / name, range(start, stop))
    return folder


def train(folder, source, **settings):
    """Batches are whole, so that `seen` counts exactly."""
    result = jobs.train(folder / "run", model=jobs.Tally(), train_data=source, **settings)
    return result, jobs.times_seen(folder / "run").tolist()


def runs(*counts):
    """16 rows with each count, and then zeros."""
    return [count for count in (*counts, *[0] * 16)[:16] for _ in range(16)]


def table_source(path, **settings):
    """The first part fixes the largest id, so each test's begins with the last rows."""
    return trainer.TableSource(path, types={"row": "id"}, **settings)


@pytest.mark.parametrize("kind", slow_but(["csv"], KINDS))
def test_the_same_command_trains_only_new_files_and_old_ones_may_go(tmp_path, kind, messages):
    write, source = KINDS[kind]
    data = days(tmp_path / "data", write, a=(48, 80))
    train(tmp_path, source(data), epochs=2)
    (data / "a").unlink()
    days(data, write, b=(0, 16), c=(16, 32))
    result, seen = train(tmp_path, source(data), epochs=2, export=True, eval_data=source(data))
    assert seen == runs(2, 2, 0, 2, 2) and (result.step, result.examples) == (8, 128)
    assert [(p["name"], p["rows"]) for p in result.parts] == [("a", 32), ("b and 1 more", 32)]
    assert "New files: b, c." in messages.text
    assert "New data, as part 2 of 2: b and 1 more, with 32 rows." in messages.text
    assert result.metrics["examples"] == 32 and list(tmp_path.glob("run/export/*"))
    assert train(tmp_path, source(data), epochs=3)[1] == runs(3, 3, 0, 2, 2)
    shutil.rmtree(data)
    assert train(tmp_path, source(data), epochs=3)[0].step == 10


def test_idx_files_come_in_pairs(tmp_path):
    def write(day, values):
        (folder := tmp_path / "data" / day).mkdir(parents=True)
        header = struct.pack(">4BI", 0, 0, 8, 1, len(values))
        (folder / "train-images-idx1-ubyte").write_bytes(header + bytes(values))
        (folder / "train-labels-idx1-ubyte").write_bytes(header + bytes(len(values)))

    class Pixels(jobs.Tally):
        def forward(self, features, context):
            return super().forward({"row": tf.cast(features["pixels"], tf.int32)}, context)

    for day, start in (("1", 0), ("2", 16)):
        write(day, range(start, start + 16))
        source = trainer.IdxSource(tmp_path / "data", parts="folder")
        if start:
            write("3", range(32, 48))
            (tmp_path / "data/3/train-labels-idx1-ubyte").unlink()
            (tmp_path / "data/1/train-images-idx1-ubyte").unlink()
        result = jobs.train(tmp_path / "run", model=Pixels(), train_data=source)
    assert jobs.times_seen(tmp_path / "run").tolist() == runs(1, 1)
    assert [part["name"] for part in result.parts] == ["1", "2"]


def test_a_backlog_is_trained_in_natural_order_and_scored_just_before(tmp_path):
    data = days(tmp_path / "data", write_csv, d2=(0, 48), d10=(0, 16), d9=(0, 32))
    (data / "d3").write_text("row,x,y\n")
    source = table_source(data, parts="file")
    train(tmp_path, source, evaluate_parts=True, max_steps=4, epochs=1)
    result, seen = train(tmp_path, source, evaluate_parts=True, epochs=1)
    assert seen == runs(3, 2, 1)
    found = [(p["name"], p["rows"], p["metrics"]["loss"] * -1024) for p in result.parts]
    assert found == [("d2", 48, 0), ("d9", 32, 1), ("d10", 16, 2)]
    curve = events.read(tmp_path / "run")["next_part/loss"]
    assert [(step, value * -1024) for step, value in curve] == [(0, 0), (3, 1), (5, 2)]
    assert harness.read_json(tmp_path / "run/result.json")["parts"] == list(result.parts)


def test_with_only_max_steps_each_part_comes_once_and_the_last_repeats(tmp_path):
    days(tmp_path / "data/1", write_csv, a=(32, 48), b=(16, 32))
    source = table_source(days(tmp_path / "data/2", write_csv, a=(0, 16)).parent, parts="folder")
    assert train(tmp_path, source, max_steps=6)[1] == runs(4, 1, 1)


def test_history_is_not_read_again_and_a_copy_is_not_new(tmp_path, monkeypatch):
    data = days(tmp_path / "data", write_csv, a=(16, 32), b=(0, 16))
    train(tmp_path, table_source(data, parts="file"))
    data = data.rename(tmp_path / "moved")
    shutil.copy(data / "a", data / "z")
    assert train(tmp_path, table_source(data, parts="file"))[1] == runs(1, 1)
    (data / "z").unlink()
    write_csv(data / "c", range(8, 24))
    monkeypatch.setenv("TRAINER_CACHE_DIR", str(tmp_path / "another cache"))
    hashed, digest = [], identity._digest
    monkeypatch.setattr(identity, "_digest", lambda file: hashed.append(file.name) or digest(file))
    assert train(tmp_path, table_source(data, parts="file"))[0].examples == 48
    assert set(hashed) == {"c"}


@pytest.mark.parametrize("is_mended", slow_but([True], [True, False]))
def test_an_unusable_file_is_refused_by_name_with_nothing_lost(tmp_path, is_mended):
    data = days(tmp_path / "data", write_csv, a=(32, 48), c=(0, 16))
    (data / "b").write_text("line,x,y\n1,2,1\n")
    with pytest.raises(trainer.DataError, match=f"{data}/b has no column 'row'"):
        train(tmp_path, table_source(data, parts="file"))
    assert jobs.times_seen(tmp_path / "run").tolist() == runs(0, 0, 1)
    write_csv(data / "b", range(16, 32)) if is_mended else (data / "b").unlink()
    assert train(tmp_path, table_source(data, parts="file"))[1] == runs(1, is_mended, 1)


@pytest.mark.parametrize("is_mended", slow_but([False], [True, False]))
def test_a_file_that_fails_only_in_training_may_be_mended_or_removed(tmp_path, is_mended):
    class Scaled(jobs.Tally):
        def forward(self, features, context):
            return {"seen": super().forward(features, context)["seen"] * features["scale"]}

    def write(name, first, scale):
        rows = np.arange(first, first + 16)
        np.savez(tmp_path / name, row=rows, scale=np.full(16, scale), label=rows % 2)

    def run():
        jobs.train(
            tmp_path / "run", model=Scaled(), train_data=trainer.NpzSource(f"{tmp_path}/*.npz")
        )

    write("a.npz", 0, 1.0)
    run()
    write("b.npz", 16, np.nan)
    with pytest.raises(trainer.TrainerError, match="loss is nan"):
        run()
    write("b.npz", 16, 1.0) if is_mended else (tmp_path / "b.npz").unlink()
    run()
    assert jobs.times_seen(tmp_path / "run").tolist() == runs(1, is_mended)


@pytest.mark.parametrize("kind", slow_but(["npz"], KINDS))
def test_a_file_with_no_rows_takes_no_other_with_it(tmp_path, kind):
    write, source = KINDS[kind]
    train(tmp_path, source(data := days(tmp_path / "data", write, a=(16, 32))))
    assert train(tmp_path, source(days(data, write, b=(0, 0), c=(0, 16))))[1] == runs(1, 1)


def test_a_long_history_is_kept_whole(tmp_path):
    run_dir = RunDir(str(tmp_path))
    parts = [PartRecord(number=n, name=str(n), rows=1) for n in range(200)]
    for written, count in itertools.pairwise([0, 63, 64, 65, 200, 128, 3]):
        run_dir.write_parts(parts[:count], parts[:written])
        assert run_dir.parts() == parts[:count]


def test_a_trained_file_that_has_grown_is_not_trained_twice(tmp_path):
    data = days(tmp_path / "data", write_csv, a=(16, 32), b=(0, 16))
    train(tmp_path, table_source(data, parts="file"))
    write_csv(data / "a", range(32))
    with pytest.raises(trainer.DataError, match=f"{data}/a has changed"):
        train(tmp_path, table_source(data, parts="file"))


@pytest.mark.slow
def test_a_table_that_stopped_by_itself_goes_on_with_untidy_new_files(tmp_path, messages):
    def columns(rows, towns):
        x = np.sin(np.arange(rows) * len(towns))
        return {"x": x, "town": np.resize(towns, rows), "y": (x > 0).astype(int)}

    tables.write(tmp_path / "data/1.csv", **columns(300, ["a", "b"]))
    first = tables.job(tmp_path / "run", tmp_path / "data").run()
    later = columns(200, ["a", "b", "c", "d"])
    tables.write(
        tmp_path / "data/2.csv", y=later["y"], more=later["x"], x=[""] * 200, town=later["town"]
    )
    tables.write(tmp_path / "data/3.parquet", **columns(200, ["b", "c", "d"]) | {"x": [None] * 200})
    (tmp_path / "data/1.csv").unlink()
    second = tables.job(tmp_path / "run", tmp_path / "data").run()
    assert first.chosen_step and second.chosen_step is None
    assert (second.examples - first.examples, second.metrics["examples"]) == (400, 400)
    assert "% of 'town'. A new run with TableSource.keys = True" in messages.text
    assert second.metrics == second.parts[1]["metrics"]
    shutil.rmtree(tmp_path / "data")
    tables.write(tmp_path / "data/README.md", words=["These are daily files."])
    assert tables.job(tmp_path / "run", tmp_path / "data").run() == second
    assert tables.job(tmp_path / "run", tmp_path / "data", epochs=1).run().metrics == second.metrics


def test_a_part_in_which_a_hook_stopped_is_passed_through_once(tmp_path):
    class Once(trainer.Hook):
        def after_step(self, report):
            if report.step == 1:
                report.request_stop()

    data = days(tmp_path / "data", write_csv, a=(16, 48))
    assert train(tmp_path, table_source(data), epochs=3, hooks=[Once()])[0].step == 1
    write_csv(data / "b", range(16))
    assert train(tmp_path, table_source(data), epochs=3, hooks=[Once()])[1] == runs(3, 1, 1)


def cluster_flags(shell, **bindings):
    source = {"train_data": "@NpzSource()", "NpzSource__files": shell.folder / "data"}
    return keyed_job.flags(**source, NpzSource__parts="file", **bindings)


def assert_trained_once(shell, parts):
    expected, _ = keyed_job.expected_counts(np.concatenate(parts))
    assert keyed_job.counts(shell.train_dir, "seen") == expected


@pytest.mark.slow
def test_tasks_started_before_the_master_stay_for_new_files(shell):
    tasks, flags, parts = shell.cluster(2, 1), cluster_flags(shell, mode="sync"), []
    for day in range(2):
        parts.append(keyed_job.write_part(shell.folder / f"data/{day}.npz", 64, 64 * day))
        others = [shell.start(*tasks[task], *flags) for task in ("ps-0", "worker-1")]
        for task in others:
            task.wait_for_text("Waiting for")
        for task in [shell.start(*tasks["worker-0"], *flags), *others]:
            task.wait()
    assert_trained_once(shell, parts)
    assert "nothing to do" in shell.run(*tasks["ps-0"], *flags).stderr


@pytest.mark.parametrize("mode", ["async", "sync", "allreduce"])
@pytest.mark.slow
def test_a_job_follows_a_folder_in_one_generation(shell, mode):
    flags = cluster_flags(shell, mode=mode, follow_secs=0.2, evaluate_parts=True, export=True)
    roles = ["--workers=2", f"--ps={2 * (mode != 'allreduce')}"]
    job = shell.start("launch", *roles, *flags, "--gin.Trainer.keep_exports=1")
    data, parts = shell.folder / "data", []

    def await_rest(words=""):
        def rests():
            beat = shell.beat("worker-0")
            is_done = len(shell.result().get("parts", ())) == len(parts)
            return is_done and beat.get("state") == "idle" and words in beat["awaits"]

        harness.wait_until(rests, explain=shell.logs)

    await_rest()
    parts += [keyed_job.write_part(data / f"{day}.npz", 160, 160 * day) for day in range(3)]
    await_rest()
    first_export, generation = (
        os.listdir(shell.train_dir / "export"),
        shell.beat("worker-0")["opened"],
    )
    for path in data.iterdir():
        path.unlink()
    (data / "3.npz").write_text("no archive")
    await_rest("3.npz is")
    assert "waiting for data. " in shell.run("status").stdout
    parts.append(keyed_job.write_part(data / "3.npz", 160, 480))
    await_rest()
    job.send(signal.SIGTERM)
    job.wait(143)
    assert_trained_once(shell, parts)
    exports = os.listdir(shell.train_dir / "export")
    assert len(exports) == 1 and exports != first_export
    assert shell.beat("worker-0")["opened"] == generation and not shell.result()["restarts"]
    seen = keyed_job.expected_counts(np.concatenate(parts[:3]))[0]
    least = sum(seen.get(key, 0) for key in parts[3].ravel().tolist()) / 160 / 1024
    assert least <= -shell.result()["parts"][3]["metrics"]["loss"] <= 2 * least


@pytest.mark.slow
def test_a_following_job_waits_out_a_slow_writer_and_ends_at_max_steps(shell):
    data = days(shell.folder / "data", write_csv, a=(16, 48))
    flags = jobs.flags(model="@Tally()", train_data="@TableSource()", follow_secs=0.1, max_steps=3)
    flags += [f"--gin.TableSource.files={data}", "--gin.TableSource.types={'row': 'id'}"]
    job = shell.start(*flags)
    harness.wait_until(shell.result, explain=shell.logs)
    write_csv(whole := shell.folder / "whole", range(16))

    def idle_secs():
        return json.loads((shell.train_dir / "state/progress.json").read_text())["idle_secs"]

    with (data / "b").open("w") as file:
        print(whole.read_text()[:40], end="", file=file, flush=True)
        since = idle_secs()
        harness.wait_until(lambda: idle_secs() > since + 5, explain=shell.logs)
        assert "b may still be being written" in shell.run("status").stdout
        file.write(whole.read_text()[40:])
    job.wait()
    assert jobs.times_seen(shell.train_dir).tolist() == runs(1, 1, 1)
    assert "finished" in shell.run("status").stdout
