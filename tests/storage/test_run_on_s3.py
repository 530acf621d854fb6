"""A train_dir on S3, against the same job on a disk."""

import json
import os
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.campaign.sites import Launched, keep_in_distant_bucket
from tests.campaign.trial import Shape, Trial
from tests.support import days, harness, jobs
from tests.support.server import Server, assert_same_outputs, exported
from trainer import storage
from trainer.checkpoints import bundle, on_s3
from trainer.coordination.ownership import Ownership
from trainer.errors import Replaced
from trainer.run.directory import RunDir
from trainer.storage import staging


def test_a_resumed_run_has_the_weights_of_one_on_a_disk(bucket, tmp_path):
    bucket.proxy.mirror = tmp_path
    bucket.proxy.spoil(0.03)
    for epochs in (1, 2):
        result = jobs.train(f"{bucket.url}/run", epochs=epochs, export=epochs == 2)
    jobs.train(tmp_path / "disk", epochs=2)
    assert result.step == 32
    jobs.assert_same_weights(jobs.weights(tmp_path / "run"), jobs.weights(tmp_path / "disk"))
    rows = {"x": np.ones((2, 4), "f"), "row": np.arange(2)}
    (export,) = (tmp_path / "run/export").iterdir()
    found = trainer.Predictor(f"{bucket.url}/run").predict(rows)
    assert_same_outputs(found, exported(export, **rows))


def test_a_reader_fetches_only_the_files_with_its_rows_and_keeps_few(bucket, monkeypatch):
    monkeypatch.setattr(bundle, "SLICE_BYTES", 1 << 18)
    monkeypatch.setattr(on_s3, "_KEPT_BYTES", 2 << 20)
    values = np.arange(2**21, dtype="f").reshape(-1, 4)
    table = bundle.TensorInfo("table", values.shape, tf.float32)
    with bundle.draft(bucket.url) as draft:
        draft.add((each, values[each.rows.start : each.rows.stop]) for each in table.slices())
        names = draft.merge("model")
    assert len(names) > 30 and storage.listdir(bucket.url) == names
    reader = bundle.Reader(f"{bucket.url}/model")
    staged = os.path.dirname(staging.new_folder())
    before = set(os.listdir(staged))
    for rows in (range(5), range(300_000, 317_000), range(len(values) - 1, len(values))):
        bucket.proxy.requests.clear()
        np.testing.assert_array_equal(reader.read(bundle.Slice(table, rows)), values[rows])
        assert len(bucket.proxy.requests) <= 2
    reader.verify()
    assert len(set(os.listdir(staged)) - before) < 10


def test_a_write_that_has_passed_its_check_cannot_undo_a_successors(bucket):
    run_dir, path = RunDir(f"{bucket.url}/run"), f"{bucket.url}/run/state/generation.json"

    def replace(request):
        if request.command == "PUT" and request.path.endswith("generation.json"):
            bucket.proxy.on_request = lambda request: None
            storage.file_system(path).remove(run_dir.task_path())
            bucket.put("run/state/run.json", b"{}")
            bucket.put("run/state/generation.json", b"successor")

    with Ownership(run_dir, "master").taken():
        storage.write_text(path, "first")
        bucket.proxy.on_request = replace
        with pytest.raises(Replaced):
            storage.write_text(path, "stale")
    assert storage.read_bytes(path) == b"successor"


@pytest.mark.parametrize("status", [None, 501])
def test_a_store_without_conditional_writes_is_refused(bucket, status):
    def ignore(request):
        is_conditional = "If-Match" in request.headers or "If-None-Match" in request.headers
        if "If-None-Match" in request.headers and not status:
            # The header is signed and cannot be dropped, so its condition is made to hold.
            storage.file_system(bucket.url).remove(f"s3:/{request.path}")
        return status if is_conditional else None

    bucket.proxy.on_request = ignore
    with pytest.raises(trainer.ConfigError, match="does not honour conditional writes"):
        jobs.train(f"{bucket.url}/run")


@pytest.mark.slow
def test_a_rollback_is_replayed_exactly(bucket, tmp_path):
    run, clean = days.Run(tmp_path), days.Run(tmp_path / "clean")
    run.train_dir, bucket.proxy.mirror = f"{bucket.url}/run", tmp_path
    for day in (1, 2, 3):
        run.train(day, export=True)
    run.command("rollback", "--without=2.npz")
    run.train()
    for day in (1, 3):
        clean.train(day)
    jobs.assert_same_weights(jobs.weights(tmp_path / "run"), clean.weights())
    assert json.loads(run.command("status", "--json"))["state"] == "finished"


@pytest.mark.slow
def test_a_cluster_with_keyed_tables_is_served_and_shown_in_tensorboard(shell, bucket):
    bucket.hold_run(shell)
    days.write(shell.folder / "data", 1)
    following = {"follow_secs": 1, "update_secs": 1, "export": True, "summary_steps": 1}
    flags = days.flags(**following, Operated__keyed=["vectors"], mode="sync")
    job = shell.start("launch", "--workers=1", "--ps=2", *flags)
    job.wait_for_text("Training")
    server = Server(shell)
    days.write(shell.folder / "data", 2)
    server.wait_for_step(2 * days.STEPS)
    assert server.metric("updates_total")
    ids = days.ids(2)[:4]
    live = server.answer(inputs={"ids": ids.tolist()})
    job.send(signal.SIGTERM)
    job.wait(143)
    shell.run("export")
    assert_same_outputs(live, exported(max((shell.train_dir / "export").iterdir()), ids=ids))

    port = shell.addresses(1)[0].split(":")[1]
    command = [sys.executable, "-m", "trainer.launchers.tensorboard", f"--logdir={shell.run_path}"]
    url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=.&tag=loss"

    def steps():
        try:
            with urllib.request.urlopen(url, timeout=10) as reply:
                return [step for _, step, _ in json.load(reply)]
        except OSError:
            return []

    with subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"]) as board:
        try:
            harness.wait_until(lambda: 2 * days.STEPS in steps(), 60, lambda: str(steps()))
        finally:
            board.kill()


@pytest.mark.slow
def test_a_short_campaign_in_a_distant_bucket(shell, bucket):
    shape = Shape("sync", 2, 1)
    unbroken = Trial.unbroken_weights(shell.folder / "unbroken", shape)
    keep_in_distant_bucket(shell, bucket)
    trial = Trial(shell, shape, Launched, "monitored", 1)
    trial.run(3, ["kill"])
    trial.check(unbroken)
