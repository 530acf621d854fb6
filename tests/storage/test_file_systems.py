"""Every file system does the same, and fails with the same classes of error."""

import errno
import os

import pytest
import tensorflow as tf

from trainer import storage
from trainer.storage import file_systems


@pytest.fixture(params=["local", "gfile", "s3"])
def root(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket").url + "/root"
    return {"local": str(tmp_path), "gfile": f"file://{tmp_path}"}[request.param]


def test_files_are_written_read_listed_and_removed(root):
    storage.write_text(path := f"{root}/a/b.txt", "0123")
    storage.append(path, b"456")
    storage.copy(path, f"{root}/a.txt")
    assert storage.read_bytes(f"{root}/a.txt") == b"0123456"
    ranges = [(2, 3), (5, -1), (5, 9), (7, 1), (0, 0)]
    assert [storage.read_bytes(path, *each) for each in ranges] == [b"234", b"56", b"56", b"", b""]
    assert storage.status(path)[:2] == (False, 7) and storage.is_folder(f"{root}/a")
    assert storage.listdir(root) == ["a", "a.txt"] and 0 <= storage.age(path) < 60
    storage.remove(f"{root}/a")
    assert storage.listdir(root) == ["a.txt"]


def test_what_is_missing_is_not_found(root):
    path = f"{root}/nothing"
    for call in (storage.read_bytes, storage.require_status):
        with pytest.raises(FileNotFoundError):
            call(path)
    assert (storage.status(path), storage.read_json(path)) == (None, None)
    assert not (storage.listdir(path) or storage.find(path) or storage.find(f"{path}/*"))
    storage.remove(path)


def test_a_stream_appears_only_when_it_is_whole(root):
    storage.write_text(path := f"{root}/out", "earlier")
    with pytest.raises(KeyboardInterrupt), storage.writer(path) as stream:
        stream.write(b"half")
        stream.flush()
        raise KeyboardInterrupt
    assert (storage.listdir(root), storage.read_bytes(path)) == (["out"], b"earlier")
    for data in (b"later", b""):
        with storage.writer(path) as stream:
            stream.write(data)
        assert (storage.listdir(root), storage.read_bytes(path)) == (["out"], data)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a.csv", {"a.csv": ["a.csv"]}),
        ("d1", {"d1": ["d1/b.csv", "d1/e/c.csv"]}),
        ("d*", {"d1": ["d1/b.csv", "d1/e/c.csv"], "d2": ["d2/f"]}),
        ("d1/*", {"d1/b.csv": ["d1/b.csv"], "d1/e": ["d1/e/c.csv"]}),
        ("d1/_S*", {"d1/_SUCCESS": ["d1/_SUCCESS"]}),
    ],
)
def test_find_gives_each_match_with_its_visible_files(root, pattern, expected):
    for name in ("a.csv", "d1/b.csv", "d1/_SUCCESS", "d1/.hidden/g", "d1/e/c.csv", "d2/f"):
        storage.write_text(f"{root}/{name}", "1")
    found = storage.find(f"{root}/{pattern}")
    assert [(match, list(files)) for match, files in found.items()] == [
        (f"{root}/{match}", [f"{root}/{name}" for name in names])
        for match, names in expected.items()
    ]
    assert {status.size for files in found.values() for status in files.values()} == {1}


def test_a_pipe_is_written_in_place(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with storage.writer(str(path)) as stream:
            stream.write(b"1")
        assert reader.read() == b"1" and path.is_fifo()


@pytest.mark.parametrize(
    ("kind", "number"),
    [
        (tf.errors.NotFoundError, errno.ENOENT),
        (tf.errors.UnauthenticatedError, errno.EACCES),
        (tf.errors.ResourceExhaustedError, errno.ENOSPC),
        (tf.errors.AbortedError, errno.EIO),
        (tf.errors.UnavailableError, errno.EIO),
    ],
)
def test_tensorflows_errors_are_told_apart_by_class_whatever_they_say(kind, number):
    for text in ("a; Input/output error", "a; No such file or directory"):
        assert file_systems.as_os_error(kind(None, None, text)).errno == number


def test_a_folder_that_tensorflow_fails_to_look_up_is_not_empty(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    failures, listdir = [tf.errors.NotFoundError(None, None, "No directory")], tf.io.gfile.listdir

    def fail_once(path):
        if failures:
            raise failures.pop()
        return listdir(path)

    monkeypatch.setattr(tf.io.gfile, "listdir", fail_once)
    assert storage.listdir(f"file://{tmp_path}") == ["a"]
