"""A run that resumes from deltas ends as one that was never broken."""

import functools
import shutil

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import harness, jobs, keyed_job
from tests.support.marks import slow, slow_but
from trainer import storage
from trainer.checkpoints import bundle, saving
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.manifests import Manifests
from trainer.checkpoints.reading import ChainReader

STEPS, CRASH = 48, 30
JOBS = {
    "adam": lambda: {"optimizer": trainer.Adam(), "model": jobs.Laden()},
    "row-wise": lambda: {"optimizer": trainer.Adagrad(row_wise=True), "freeze": "seen"},
    "keyed": lambda: {
        "optimizer": trainer.Adam(),
        "model": keyed_job.Learner(),
        "train_data": keyed_job.Drift(),
    },
}


class Crash(jobs.AwaitWrite):
    every_steps = 5

    def __init__(self, step):
        self._step = step

    def after_step(self, report):
        super().after_step(report)
        if report.step >= self._step:
            raise RuntimeError("crash")


def crash(folder, step=CRASH, **settings):
    """Gives the steps of the deltas that it leaves."""
    with pytest.raises(RuntimeError, match="crash"):
        jobs.train(folder, max_steps=STEPS, delta_secs=1e-6, hooks=[Crash(step)], **settings)
    return sorted(int(path.stem.split("-")[1]) for path in folder.glob("model.delta-*.json"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.cache
    def weights(job, steps=STEPS):
        folder = tmp_path_factory.mktemp("unbroken")
        jobs.train(folder, max_steps=steps, delta_secs=None, **JOBS[job]())
        return jobs.weights(folder)

    return weights


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """Copies a run that has crashed to a folder, and gives the steps of its deltas."""

    @functools.cache
    def original(job, checkpoint_steps):
        folder = tmp_path_factory.mktemp("crashed")
        return folder, crash(folder, checkpoint_steps=checkpoint_steps, **JOBS[job]())

    def copy(folder, job, checkpoint_steps=None):
        run, deltas = original(job, checkpoint_steps)
        shutil.copytree(run, folder)
        return deltas

    return copy


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(saving, "_PIECE_BYTES", 600)
    monkeypatch.setattr(storage, "STALE_SECS", 0.1)


@pytest.mark.parametrize(
    ("job", "checkpoint_steps"), [("adam", None), slow(("row-wise", 12)), slow(("keyed", 12))]
)
def test_a_chain_is_restored_exactly(tmp_path, messages, crashed, unbroken, job, checkpoint_steps):
    deltas = crashed(tmp_path / "run", job, checkpoint_steps)
    assert deltas[-1] >= CRASH - 5
    jobs.train(tmp_path / "run", max_steps=STEPS, **JOBS[job]())
    assert f"Resuming step {deltas[-1]} " in messages.text
    jobs.assert_same_weights(jobs.weights(tmp_path / "run"), unbroken(job))


@pytest.mark.parametrize(
    ("harm", "job"),
    [("a flipped byte", "keyed"), *((h, "adam") for h in ("no index", "no manifest", "no files"))],
)
@pytest.mark.slow
def test_recovery_falls_back_past_a_damaged_link(tmp_path, messages, crashed, unbroken, harm, job):
    *_, good, bad, orphan = crashed(run := tmp_path / "run", job)
    files = sorted(run.glob(f"model.delta-{bad}.*"))
    if harm == "a flipped byte":
        content = bytearray(files[0].read_bytes())
        content[len(content) // 2] ^= 1
        files[0].write_bytes(content)
    for path in {"no index": files[-2:-1], "no manifest": files[-1:], "no files": files}.get(
        harm, ()
    ):
        path.unlink()
    jobs.train(run, max_steps=STEPS, **JOBS[job]())
    assert f"Using the checkpoint of step {good}." in messages.text
    assert (run / f"damaged/model.delta-{orphan}.index").exists()
    jobs.assert_same_weights(jobs.weights(run), unbroken(job))


@pytest.mark.slow
def test_a_delta_does_not_follow_another_runs_parent(tmp_path, messages):
    crash(run := tmp_path / "run", checkpoint_steps=20)
    jobs.train(tmp_path / "other", max_steps=20, seed=1)
    for path in run.glob("model.ckpt-20.*"):
        path.unlink()
    for path in (tmp_path / "other").glob("model.ckpt-20.*"):
        path.rename(run / path.name)
    jobs.train(run, max_steps=STEPS)
    assert "gone or replaced" in messages.text and "Resuming step 20 " in messages.text


def test_a_delta_has_only_the_rows_that_changed(tmp_path):
    *_, before, step = crash(tmp_path)
    reader = tf.train.load_checkpoint(f"{tmp_path}/model.delta-{step}")
    names = [name for name in reader.get_variable_to_shape_map() if name.endswith("ids/seen")]
    ids = np.concatenate([reader.get_tensor(name) for name in names])
    # Training goes on during the write, and a row that it changes may be there too.
    assert 16 * (step - before) <= len(set(ids)) <= 16 * (step + 5 - before) < 256


@pytest.mark.parametrize("job", slow_but(["adam"], ["adam", "keyed"]))
def test_a_job_whose_goal_a_delta_has_reached_ends_with_a_checkpoint(
    tmp_path, crashed, unbroken, job
):
    last = crashed(run := tmp_path / "run", job)[-1]
    assert jobs.train(run, max_steps=last, export=True, **JOBS[job]()).step == last
    assert list(run.glob("export/*/saved_model.pb"))
    jobs.assert_same_weights(jobs.weights(run), unbroken(job, last))


@pytest.mark.slow
def test_keys_that_a_chain_has_forgotten_stay_so_under_other_rules(tmp_path):
    data = {"train_data": keyed_job.Drift()}
    last = crash(tmp_path, model=keyed_job.Counter(), **data)[-1]
    jobs.train(tmp_path, max_steps=last, model=keyed_job.Counter(1, None), **data)
    expected, _ = keyed_job.expected_counts(keyed_job.drifting(800)[: last * 16], 3, 6)
    assert keyed_job.counts(tmp_path, "gated") == expected


@pytest.mark.slow
def test_another_optimizer_begins_another_chain(tmp_path):
    last = crash(tmp_path, optimizer=trainer.Adam())[-1]
    crash(tmp_path, 45, optimizer=trainer.Momentum())
    (later,) = (int(p.stem.split("-")[1]) for p in tmp_path.glob("model.ckpt-*.index"))
    assert last <= later < 45


@pytest.mark.slow
def test_a_chain_resumes_on_any_number_of_ps_tasks(shell):
    flags, settings = keyed_job.flags, {"max_steps": STEPS, "mode": "sync", "model": "@Mixed()"}
    shell.run(*flags(**settings), f"--train_dir={shell.folder}/unbroken")
    for ps, step in ((2, 15), (3, 30)):
        gate = {"hooks": "[@AwaitWrite(), @At()]", "At__step": step, "At__path": shell.gate()}
        tasks = shell.cluster(1, ps).values()
        own = flags(**settings, **gate, At__action="wait", delta_secs=1e-6)
        started = [shell.start(*task, *own) for task in tasks]
        last = shell.train_dir / f"model.delta-{step - 1}.json"
        harness.wait_until(last.exists, explain=shell.logs)
        for command in started:
            command.kill()
    assert "Resuming step 29 " in shell.run(*flags(**settings)).stderr
    expected = jobs.weights(shell.folder / "unbroken")
    jobs.assert_same_weights(jobs.weights(shell.train_dir), expected, 1e-6)


@pytest.mark.slow
def test_a_checkpoint_has_the_rows_of_its_step_though_training_goes_on(
    tmp_path, unbroken, monkeypatch
):
    steps, save = [0], saving._Writing._write

    class Note(trainer.Hook):
        def after_step(self, report):
            steps.append(report.step)

    def late(writing, *arguments):
        harness.wait_until(lambda: steps[-1] >= min(writing._step + 18, 39))
        save(writing, *arguments)

    expected = unbroken("adam", 20)
    monkeypatch.setattr(saving._Writing, "_write", late)
    settings = {"checkpoint_steps": 20, "delta_secs": 1000, "hooks": [Note()]}
    jobs.train(tmp_path / "run", max_steps=39, **settings, **JOBS["adam"]())
    jobs.assert_same_weights(jobs.weights(tmp_path / "run", 20), expected)


@pytest.mark.parametrize("job", slow_but(["adam", "row-wise"], JOBS))
def test_a_chain_reads_as_the_checkpoint_of_its_step(tmp_path, monkeypatch, crashed, unbroken, job):
    last = crashed(tmp_path / "run", job, 12)[-1]
    expected = unbroken(job, last)
    monkeypatch.setattr(bundle, "SLICE_BYTES", 200)
    reader = ChainReader(Catalog(Manifests(str(tmp_path / "run"))).require_newest())
    unread = ("/last_steps", "/candidates")
    for name in (name for name in expected if not name.endswith(unread)):
        found = [reader.read(rows) for rows in reader.tensors[name].slices()]
        found = np.concatenate(found) if len(found) > 1 else found[0]
        np.testing.assert_array_equal(found, expected[name], name)


@pytest.mark.parametrize("job", slow_but(["adam"], ["adam", "keyed"]))
def test_export_evaluate_and_warm_start_use_the_deltas_of_a_killed_run(tmp_path, crashed, job):
    last = crashed(killed := tmp_path / "killed", job)[-1]
    whole = tmp_path / "whole"
    jobs.train(whole, max_steps=last, **JOBS[job]())
    found = []
    for run in (killed, whole):
        settings = {"train_data": jobs.Rows(), **JOBS[job]()}
        own = trainer.Trainer(
            None, trainer.TaskSpec("worker"), run, eval_data=settings["train_data"], **settings
        )
        exported = tf.train.load_checkpoint(f"{own.export()}/variables/variables")
        tensors = {name: exported.get_tensor(name) for name in exported.get_variable_to_shape_map()}
        jobs.train(run / "warm", max_steps=0, warm_start=run, **JOBS[job]())
        found.append((own.evaluate(), tensors, jobs.weights(run / "warm")))
    (scores, exported, warm), expected = found
    assert scores == expected[0] and scores["step"] == last
    jobs.assert_same_weights(exported, expected[1])
    jobs.assert_same_weights(warm, expected[2])
