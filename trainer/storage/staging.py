"""Local copies of what is kept elsewhere, such as on S3, where TensorFlow's ops cannot reach.

Each process stages them in a temporary folder of its own, and clears away those of dead processes.
"""

import atexit
import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

from trainer import storage
from trainer.errors import ConfigError

PREFIX = f"trainer-staging-{os.getuid()}-"
_CHUNK_BYTES = 32 << 20
_first_use = threading.Lock()
# By process id, since a fork must not use its parent's.
_folders: dict[int, tuple[str, filelock.BaseFileLock]] = {}


def new_folder() -> str:
    """An empty folder, which goes with this process at the latest."""
    with _locally(), _first_use:
        if os.getpid() not in _folders:
            _folders[os.getpid()] = _locked_folder()
        return tempfile.mkdtemp(dir=_folders[os.getpid()][0])


@contextlib.contextmanager
def folder() -> Iterator[str]:
    path = new_folder()
    try:
        yield path
    finally:
        discard(path)


def discard(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)


def clear() -> None:
    """Removes all of this process's. Call it before an exit that skips the usual handlers."""
    if os.getpid() in _folders:
        discard(_folders.pop(os.getpid())[0])


def write(path: str, data: bytes) -> None:
    """Adds to a staged file."""
    with _locally():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.write(data)


def download(url: str, path: str) -> None:
    """Raises OSError only for the remote file."""
    start, chunk = 0, b""
    while not start or len(chunk) == _CHUNK_BYTES:
        chunk = storage.read_bytes(url, start, _CHUNK_BYTES)
        write(path, chunk)
        start += _CHUNK_BYTES


def download_tree(url: str, path: str) -> None:
    urls = list(storage.find(url).get(url, ()))
    storage.for_each(url, lambda each: download(each, path + each.removeprefix(url)), urls)


def upload_tree(path: str, url: str) -> None:
    def upload(file: Path) -> None:
        target = f"{url}/{file.relative_to(path)}"
        if file.stat().st_size <= _CHUNK_BYTES:
            storage.write_bytes(target, file.read_bytes())
            return
        with file.open("rb") as source, storage.writer(target) as stream:
            shutil.copyfileobj(source, stream, _CHUNK_BYTES)

    storage.for_each(url, upload, [each for each in Path(path).rglob("*") if each.is_file()])


@contextlib.contextmanager
def _locally() -> Iterator[None]:
    """A full disk here must not be taken for damage to what is being fetched."""
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write temporary files in {tempfile.gettempdir()}: "
            f"{error.strerror or error}. Free some space, or set TMPDIR to another folder."
        ) from None


def _locked_folder() -> tuple[str, filelock.BaseFileLock]:
    for mark in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/locked"):
        with contextlib.suppress(OSError), _lock(str(mark.parent)):
            discard(str(mark.parent))
    path = tempfile.mkdtemp(prefix=PREFIX)
    lock = _lock(path)
    lock.acquire()
    Path(path, "locked").touch()
    atexit.register(clear)
    return path, lock


def _lock(path: str) -> filelock.BaseFileLock:
    return filelock.FileLock(os.path.join(path, "lock"), blocking=False, thread_local=False)
