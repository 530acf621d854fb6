"""A task that has been replaced, or whose directory is gone, writes nothing more."""

import contextlib
import shutil
import signal
import threading

import pytest
import tensorflow as tf

import trainer
from tests.support import jobs, keyed_job
from trainer import storage
from trainer.base.calls import open_session
from trainer.checkpoints import bundle
from trainer.checkpoints.saving import Snapshot
from trainer.coordination.ownership import Ownership
from trainer.errors import Replaced
from trainer.run.directory import RunDir
from trainer.storage.local import LocalFileSystem
from trainer.updates.ledger import DEPOSED, Ledger
from trainer.variables.group import Home

ENDLESS = {"epochs": 10**5, "Rows__secs": 0.0005, "peer_timeout_secs": 3}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: path.read_bytes() for path in files if "tfevents" not in path.name}


@pytest.mark.slow
def test_a_frozen_master_is_replaced_and_leaves_when_it_wakes(shell):
    frozen = shell.start(*jobs.flags(**ENDLESS, checkpoint_steps=5))
    shell.wait_for_step(12)
    frozen.send(signal.SIGSTOP)
    epochs = shell.beat("worker-0")["step"] // 16 + 9
    assert "Waiting for the earlier master" in shell.run(*jobs.flags(epochs=epochs)).stderr
    before = contents(shell.train_dir)
    frozen.send(signal.SIGCONT)
    assert "has taken over" in frozen.wait(200).stderr
    assert contents(shell.train_dir) == before
    assert set(jobs.times_seen(shell.train_dir)) == {epochs}


@pytest.mark.slow
def test_a_replacement_that_cannot_have_the_port_asks_to_be_restarted(shell):
    tasks, flags = shell.cluster(1, 1), jobs.flags(**ENDLESS)
    frozen, _ = (shell.start(*role, *flags) for role in tasks.values())
    shell.wait_for_step(5)
    frozen.send(signal.SIGSTOP)
    shell.run(*tasks["worker-0"], *flags, code=200)
    frozen.send(signal.SIGCONT)
    frozen.wait(200)
    shell.start(*tasks["worker-0"], *flags).wait_for_text("from the weights on the ps tasks")


@pytest.mark.parametrize("change", [lambda path: storage.write_text(path, "late"), storage.remove])
def test_a_process_that_froze_after_its_check_still_changes_nothing(tmp_path, monkeypatch, change):
    (path := tmp_path / "checkpoint").write_text("the successor's")
    run_dir = RunDir(str(tmp_path))
    with Ownership(run_dir, "master").taken():
        monkeypatch.setattr(storage, "exists", lambda path: True)
        with Ownership(run_dir, "master").taken():
            pass
        with contextlib.suppress(FileNotFoundError):
            change(str(path))
    assert path.read_text() == "the successor's"


@pytest.mark.parametrize("is_folder_made", [False, True])
def test_a_checkpoint_begun_before_a_takeover_leaves_no_file(tmp_path, monkeypatch, is_folder_made):
    run_dir = RunDir(str(tmp_path))
    makedirs = LocalFileSystem.makedirs

    def make_late(files, path):
        monkeypatch.setattr(LocalFileSystem, "makedirs", makedirs)
        take_over()
        makedirs(files, path)

    def take_over():
        (tmp_path / "state" / "run.json").write_text("{}")
        for folder in [*tmp_path.rglob("*.scratch"), *tmp_path.glob(".saving-*")]:
            shutil.rmtree(folder)

    monkeypatch.setattr(storage, "STALE_SECS", 0)
    with Ownership(run_dir, "master").taken(), pytest.raises(Replaced):
        if not is_folder_made:
            monkeypatch.setattr(LocalFileSystem, "makedirs", make_late)
        with bundle.draft(str(tmp_path)) as draft:
            if is_folder_made:
                take_over()
            draft.add([bundle.integers("late", 1)])
            draft.merge("model.ckpt-1")
    assert [path.name for path in contents(tmp_path)] == ["run.json"]


def test_only_the_latest_master_can_change_a_ps():
    with tf.Graph().as_default():
        ledger = Ledger(["/device:CPU:0"], 1)
        session = open_session("", tf.compat.v1.ConfigProto())
        ledger.claim()
        ledger.open(0)
        session.run(ledger._shards[0].write(claimant=2))
        for change in (ledger.pause, ledger.disown, lambda: ledger.open(5)):
            with pytest.raises(tf.errors.InvalidArgumentError, match=DEPOSED):
                change()
        assert ledger.is_open() and ledger.step() == 0


@pytest.mark.parametrize(
    ("model", "source"), [(jobs.Tally, jobs.Rows), (keyed_job.Counter, keyed_job.Drift)]
)
def test_a_replaced_masters_late_write_leaves_the_next_snapshot_whole(
    tmp_path, monkeypatch, model, source
):
    job = {"model": model(), "train_data": source(), "delta_secs": 1000, "epochs": 9}
    jobs.train(tmp_path / "plain", **job, max_steps=20)
    is_replaced, has_tried, has_moved_on = (threading.Event() for _ in range(3))
    write = Snapshot.write

    @contextlib.contextmanager
    def permitted(home, shard):
        with home.on(shard):
            refused = tf.numpy_function(is_replaced.is_set, [], tf.bool)
            with tf.control_dependencies([tf.raw_ops.Assert(condition=~refused, data=[DEPOSED])]):
                yield

    def write_after_a_predecessor(snapshot, draft, step, since):
        if step == 20:
            is_replaced.set()
            with bundle.draft(draft.parent) as stale, contextlib.suppress(tf.errors.OpError):
                write(snapshot, stale, step)
            is_replaced.clear()
            has_tried.set()
            assert has_moved_on.wait(120)
        return write(snapshot, draft, step, since)

    class Pace(trainer.Hook):
        def after_step(self, report):
            if report.step == 21:
                assert has_tried.wait(120)
            if report.step == 39:
                has_moved_on.set()

    monkeypatch.setattr(Home, "permitted", permitted)
    monkeypatch.setattr(Snapshot, "write", write_after_a_predecessor)
    jobs.train(tmp_path / "run", **job, max_steps=39, checkpoint_steps=20, hooks=[Pace()])
    assert has_tried.is_set()
    jobs.assert_same_weights(jobs.weights(tmp_path / "run", 20), jobs.weights(tmp_path / "plain"))


@pytest.mark.parametrize("command", [[], ["launch", "--workers=2"]])
@pytest.mark.slow
def test_a_deleted_directory_is_a_clear_error(shell, command):
    job = shell.start(*command, *jobs.flags(**ENDLESS))
    shell.wait_for_step(5)
    shutil.rmtree(shell.train_dir.rename(shell.folder / "doomed"), ignore_errors=True)
    assert "was deleted or moved" in job.wait(2).stderr and "Traceback" not in job.stderr
    assert not list(shell.train_dir.glob("model.*"))
