"""A run of many days trains every row, from the right weights, and says what it has left."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.run.test_files import write_csv
from tests.run.test_parts import days, runs, table_source, train
from tests.support import jobs, tables
from tests.support.marks import slow
from trainer import storage


def split(data, **settings):
    return {
        "source": table_source(data, split="train", **settings),
        "eval_data": table_source(data, split="eval", **settings),
    }


def test_only_a_first_part_holds_rows_out(tmp_path, messages):
    data = days(tmp_path / "data", write_csv, a=(48, 128))
    first, seen = train(tmp_path, **split(data))
    assert (first.examples, first.metrics["examples"], sum(seen)) == (64, 16, 64)
    days(data, write_csv, b=(0, 32))
    result, seen = train(tmp_path, **split(data))
    assert seen[:32] == [1] * 32 and sum(seen) == 96
    assert (result.metrics["examples"], result.parts[1]["metrics"]["examples"]) == (16, 32)
    (data / "a").unlink()
    days(data, write_csv, c=(16, 48))
    result, _ = train(tmp_path, **split(data))
    assert result.metrics == result.parts[2]["metrics"] == {"loss": -0.5 / 1024, "examples": 32}
    assert "That is for c, just before it was trained." in messages.text


def test_a_job_with_parts_trains_every_row_and_hooks_get_each_parts_scores(tmp_path):
    class Listener(trainer.Hook):
        def after_evaluation(self, report):
            heard.append((report.step, [metrics["examples"] for metrics in report.history]))

    heard, data = [], days(tmp_path / "data", write_csv, a=(16, 48), b=(0, 16))
    result, seen = train(tmp_path, **split(data, parts="file"), patience=5, hooks=[Listener()])
    assert seen == runs(1, 1, 1) and heard == [(0, [32]), (2, [32, 16])]
    assert result.parts_left == []


class Flat(jobs.Tally):
    def metrics(self, outputs, labels):
        return {"mae": tf.ones_like(outputs["seen"])}


@pytest.mark.parametrize(("eval_steps", "first"), [(1, 1), slow((2, 2))])
def test_early_stopping_ends_a_part_and_never_skips_a_later_one(tmp_path, eval_steps, first):
    data = days(tmp_path / "data", write_csv, a=(64, 96), b=(32, 64), c=(0, 32))
    write_csv(tmp_path / "test.csv", range(8))
    settings = {
        "model": Flat(),
        "train_data": table_source(data, parts="file"),
        "eval_data": table_source(tmp_path / "test.csv"),
        "hooks": [trainer.EarlyStopping("mae", patience=1)],
    }
    result = jobs.train(tmp_path / "run", **settings, epochs=9, eval_steps=eval_steps)
    assert jobs.times_seen(tmp_path / "run").tolist() == runs(1, 1, 1, 1, first, first)
    assert result.parts_left == []


def test_a_job_that_ends_early_names_what_is_left_and_what_may_go(shell, messages):
    def status(*flags):
        return shell.run("status", *flags).stdout

    data = days(shell.folder / "data", write_csv, a=(48, 80), b=(16, 48), c=(0, 16))
    source = table_source(data, parts="file")
    assert train(shell.folder, source, max_steps=3)[0].parts_left == ["b", "c"]
    assert "Not yet trained in full: b, c." in messages.text
    assert status("--deletable") == f"{data}/a\n"
    write_csv(data / "d", range(8))
    assert train(shell.folder, source, max_steps=3)[0].parts_left == ["b", "c", "d"]
    assert "Not yet trained in full: b, c, d." in messages.text
    assert "Not yet trained in full: b, c, d\n" in (text := status()) and f": {data}/a\n" in text
    (data / "a").unlink()
    assert train(shell.folder, source)[0].parts_left == []
    assert status("--deletable").split() == [f"{data}/{name}" for name in "bcd"]


def test_a_half_trained_part_is_found_after_its_link_has_moved_on(tmp_path):
    data, link = days(tmp_path / "data", write_csv, a=(16, 48), b=(0, 16)), tmp_path / "latest"
    link.symlink_to(data / "a")
    train(tmp_path, table_source(link), max_steps=1)
    link.unlink()
    link.symlink_to(data / "b")
    assert train(tmp_path, table_source(link))[1] == runs(1, 1, 1)


@pytest.mark.parametrize("keep", [1, 5])
@pytest.mark.slow
def test_day_two_goes_on_from_the_weights_that_were_exported(tmp_path, keep):
    random, run, data = np.random.default_rng(0), tmp_path / "run", tmp_path / "data"

    def write(name):
        ids = [f"v{value}" for value in random.integers(150, size=300)]
        tables.write(data / name, x=random.normal(size=300), v=ids, y=random.integers(2, size=300))

    def model_weights(folder):
        found = jobs.weights(folder)
        return {n: found[n] for n in found if not n.startswith(("trainer/", "global_step"))}

    write("1.csv")
    first = tables.job(run, data, keep_checkpoints=keep).run()
    best = model_weights(run / "best")
    assert first.chosen_step < first.step
    assert any((best[name] != value).any() for name, value in model_weights(run).items())
    tables.job(tmp_path / "warm", data, max_steps=0, warm_start=run).run()
    started = model_weights(tmp_path / "warm")
    jobs.assert_same_weights(started, {name: best[name] for name in started})
    write("2.csv")
    second = tables.job(run, data, optimizer=trainer.Adagrad(1e-30), keep_checkpoints=keep).run()
    assert (second.step, second.examples) == (first.step + 3, first.examples + 300)
    ended = model_weights(run)
    for name in started:
        np.testing.assert_allclose(ended[name], best[name], 0, 1e-6, err_msg=name)


@pytest.mark.parametrize("is_a_run", [True, False])
def test_a_warm_start_from_a_folder_takes_its_newest_good_checkpoint(tmp_path, is_a_run):
    def damage(step):
        (path,) = old.glob(f"model.ckpt-{step}.data-00000*")
        path.write_bytes(bytes(path.stat().st_size))

    old = tmp_path / "old"
    jobs.train(old, max_steps=4, checkpoint_steps=2, hooks=[jobs.AwaitWrite()])
    if not is_a_run:
        shutil.rmtree(old / "state")
    damage(4)
    jobs.train(tmp_path / "new", max_steps=0, warm_start=old)
    assert (jobs.weights(tmp_path / "new")["seen"] == jobs.weights(old, 2)["seen"]).all()
    with pytest.raises(trainer.ConfigError, match="is unreadable"):
        jobs.train(tmp_path / "other", max_steps=0, warm_start=old / "model.ckpt-4")


def test_evaluate_chooses_again_when_a_live_job_prunes_its_checkpoint(tmp_path, monkeypatch):
    class Overtaken(jobs.Rows):
        def use_schema(self, schema):
            jobs.train(tmp_path, max_steps=8, keep_checkpoints=1)

    monkeypatch.setattr(storage, "STALE_SECS", 0)
    jobs.train(tmp_path, max_steps=4)
    data = {"train_data": jobs.Rows(), "eval_data": Overtaken()}
    outside = trainer.Trainer(
        None, trainer.TaskSpec("worker"), tmp_path, model=jobs.Witness(), **data
    )
    assert outside.evaluate()["step"] == 8
