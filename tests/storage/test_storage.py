"""Storage that fails for a while, hides changes, loses power or has odd names."""

import errno
import json
import os

import pytest

import trainer
from tests.support import jobs
from tests.support.marks import slow
from trainer import storage
from trainer.errors import StorageOutage
from trainer.storage import mounts
from trainer.storage.local import LocalFileSystem


def failing(monkeypatch, name, numbers):
    real, left = getattr(LocalFileSystem, name), iter(numbers)

    def call(*arguments):
        if number := next(left, None):
            raise OSError(number, os.strerror(number))
        return real(*arguments)

    monkeypatch.setattr(LocalFileSystem, name, call)


def test_a_passing_error_is_outlasted_within_a_deadline_and_no_other(tmp_path, monkeypatch):
    storage.write_json(path := str(tmp_path / "a.json"), 7)
    failing(monkeypatch, "read", [errno.EIO, errno.ESTALE, None, errno.EACCES, *[errno.EIO] * 999])
    assert storage.read_json(path) == 7
    with pytest.raises(PermissionError):
        storage.read_json(path)
    monkeypatch.setattr(storage, "OUTAGE_SECS", 0.1)
    with pytest.raises(StorageOutage, match="Input/output error"):
        storage.read_json(path)


def test_a_file_that_is_read_at_its_old_length_is_read_again(monkeypatch):
    answers = iter([b'{"step": 1', b'{"step": 10}'])
    monkeypatch.setattr(LocalFileSystem, "read", lambda *_: next(answers))
    assert storage.read_json("any") == {"step": 10}


@pytest.mark.slow
def test_a_good_checkpoint_is_never_set_aside(shell):
    shell.run(*jobs.flags(max_steps=9, checkpoint_steps=3))
    spoilt = {"UNTIDY_STORAGE": str(shell.train_dir), "UNTIDY_FAILURES": "0.15"}
    done = shell.run(*jobs.flags(epochs=1, export=True), env=spoilt)
    assert "Resuming step 9" in done.stderr and not (shell.train_dir / "damaged").exists()
    assert set(jobs.times_seen(shell.train_dir)) == {1}


def test_a_checkpoint_that_cannot_be_read_is_not_damaged(tmp_path, monkeypatch):
    jobs.train(tmp_path, max_steps=9, checkpoint_steps=3)
    (tmp_path / "model.ckpt-9.index").rename(tmp_path / "aside")
    (tmp_path / "model.ckpt-9.index").mkdir()
    with pytest.raises(trainer.ConfigError, match=r"Cannot read .*ckpt-9\.index"):
        jobs.train(tmp_path, max_steps=12)
    assert not (tmp_path / "damaged").exists()


def test_every_rename_that_must_last_is_followed_by_a_sync_of_its_folder(tmp_path, monkeypatch):
    unsynced, replace, sync = set(), os.replace, LocalFileSystem.sync
    passing = (".scratch", "tasks", ".check-")

    def renamed(source, target):
        replace(source, target)
        folder, name = os.path.split(target)
        may_be_lost = name.startswith((".", "progress", "events.out."))
        if not any(part in folder for part in passing) and not may_be_lost:
            unsynced.add(target)

    def synced(self, path):
        sync(self, path)
        unsynced.difference_update([t for t in unsynced if os.path.dirname(t) == path])

    monkeypatch.setattr(os, "replace", renamed)
    monkeypatch.setattr(LocalFileSystem, "sync", synced)
    jobs.train(tmp_path, eval_data=jobs.Rows(), keep_best="mae", export=True)
    assert not unsynced and (tmp_path / "best/metrics.json").exists()


def test_storage_that_cannot_rename_is_refused_at_once(tmp_path, monkeypatch):
    failing(monkeypatch, "rename", [errno.ENOSYS])
    with pytest.raises(trainer.ConfigError, match="can be renamed"):
        jobs.train(tmp_path)
    assert not list(tmp_path.glob("model.*"))


@pytest.mark.parametrize(
    ("mount", "remedy"),
    [
        ("nfs4 rw,vers=4.1", "lookupcache=positive,actimeo=1"),
        ("nfs rw,acregmax=1,acdirmax=1", "lookupcache=positive"),
        ("nfs4 rw,acregmin=1,acregmax=1,acdirmin=1,acdirmax=1,lookupcache=pos", None),
        ("fuse.gcsfuse rw", "gs://"),
        ("ext4 rw", None),
    ],
)
def test_a_mount_that_caches_for_long_gets_a_warning(mount, remedy):
    table = f"/dev/a / ext4 rw 0 0\nx:/y /my\\040runs {mount} 0 0\nz /my nfs rw 0 0\n"
    found = mounts.cache_warnings("/my runs/first", table)
    assert [remedy in warning for warning in found] == [True] * bool(remedy)


@pytest.mark.slow
def test_any_name_works_for_any_path_and_a_proxy_is_ignored(shell):
    odd = shell.folder / "run [v2] *?\\ 100%s"
    odd.mkdir()
    (odd / "a.csv").write_text("w,y\n" + "a,0\nb,1\n" * 40)
    flags = ["--gin_file=tabular.gin", f"--gin.TRAIN_DATA={odd}/*.csv", "--gin.Trainer.epochs=9"]
    run = f"--train_dir={odd / 'first [1]'}"
    proxy = f"http://{shell.addresses(1)[0]}"
    proxies = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], proxy)
    proxies |= {"no_proxy": "", "no_grpc_proxy": ""}
    shell.run("launch", run, *flags, "--gin.Trainer.keep_best=auc", env=proxies)
    assert json.loads(shell.run("evaluate", run, "--checkpoint=best").stdout)["auc"] == 1
    shell.run("predict", run, f"--input={odd}/a.csv", f"--output={odd}/[out].txt")
    assert len((odd / "[out].txt").read_text().splitlines()) == 81
    shell.run(*flags, f"--gin.Trainer.warm_start={odd / 'first [1]'}", "--gin.Trainer.max_steps=0")
    assert shell.result()["metrics"]["auc"] == 1


@pytest.mark.parametrize(("first", "second"), [(3600, 0), slow((0, -3600))])
def test_an_old_failure_from_a_host_whose_clock_is_ahead_ends_no_rerun(shell, first, second):
    broken = jobs.flags(hooks="[@At()]", At__step=3, At__action="raise")
    shell.run(*broken, code=1, env={"UNTIDY_CLOCK": str(first)})
    shell.run(*jobs.flags(), env={"UNTIDY_CLOCK": str(second)})
