"""The one way to reach files: a run's, the data's and the outputs'.

A path is local, an s3:// URL, or a URL that TensorFlow knows, such as gs://. Storage may be slow,
cached, or away for a while, so these functions retry for a minute and then raise StorageOutage.
Any other failure is one of OSError's own classes, such as FileNotFoundError. A change to a run's
directory also obeys the fence.
"""

import contextlib
import dataclasses
import errno
import glob
import io
import json
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from trainer.errors import ConfigError, StorageOutage
from trainer.storage import fence, gfile, local, remote, s3
from trainer.storage.file_systems import (
    TRANSIENT,
    Files,
    FileSystem,
    Status,
    for_each,
    is_local,
    is_on_s3,
)

T = TypeVar("T")
OUTAGE_SECS = 60.0
# How long one host may go on seeing what another has since changed.
STALE_SECS = 6.0
# TensorFlow's checkpoint reader loses the class of an error, and leaves only these in its message.
PASSING_WORDS = (*map(os.strerror, TRANSIENT), "retry attempts failed", "HTTP response code 5")


def file_system(path: str) -> FileSystem:
    if is_local(path):
        return local.LocalFileSystem()
    if is_on_s3(path):
        return s3.S3FileSystem(retried)
    return gfile.GFileSystem()


def check_scheme(path: str) -> None:
    """Refuses a URL that could not be opened, without trying it."""
    scheme = path.split("://")[0]
    if not (is_local(path) or is_on_s3(path)) and scheme not in gfile.schemes():
        raise ConfigError(
            f"TensorFlow has no file system for {scheme}:// ({path}). Mount that storage as a "
            "folder on every task and give its path, or use s3:// or gs://."
        )


def pauses(secs: float) -> Iterator[None]:
    """Yields at once, and then after ever longer sleeps, until `secs` have passed."""
    deadline, pause = time.monotonic() + secs, 0.01
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.5)
        yield


def retried(path: str, action: Callable[[], T], *, is_there: bool = False) -> T:
    """Repeats an action on a path while the storage is away.

    If the file `is_there` for sure, "not found" is taken for a stale cache, for a short time.
    """
    began = time.monotonic()
    for _ in pauses(OUTAGE_SECS):
        try:
            return action()
        except OSError as error:
            may_be_stale = is_there and time.monotonic() - began < STALE_SECS
            is_stale = may_be_stale and isinstance(error, FileNotFoundError)
            if error.errno not in TRANSIENT and not is_stale:
                raise
            cause = error.strerror
    raise StorageOutage(
        f"{path} has been out of reach for {OUTAGE_SECS:g} s: {cause}. Restart this task when the "
        "storage is back."
    )


@contextlib.contextmanager
def writing(train_dir: str) -> Iterator[None]:
    """Turns a failure to write in a run's directory into a ConfigError with the remedy."""
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {train_dir}: {error.strerror or error}. Give a --train_dir that is "
            "a writable folder with free space, in which files can be renamed."
        ) from None


def require_status(path: str) -> Status:
    """The status of a file or a folder. It raises OSError if there is none."""
    return retried(path, lambda: file_system(path).status(path))


def status(path: str) -> Status | None:
    """The status of a file or a folder, or None if it is missing or forbidden."""
    try:
        return require_status(path)
    except (OSError, ValueError):
        return None


def exists(path: str) -> bool:
    return status(path) is not None


def is_folder(path: str) -> bool:
    found = status(path)
    return found is not None and found.is_folder


def age(*paths: str, beside: str | None = None) -> float:
    """The seconds since the oldest of these files was written, or infinity if none is there.

    Hosts' clocks differ, so the storage's own is read from a temporary file. That is written
    `beside` a path: by default, the first.
    """
    probe = os.path.join(os.path.dirname(beside or paths[0]), f".clock-{uuid.uuid4().hex[:8]}")
    write_text(probe, "", durable=False)
    now = status(probe)
    remove(probe)
    times = [found.modified for found in map(status, paths) if found]
    return now.modified - min(times) if now and times else math.inf


def listdir(path: str) -> list[str]:
    """The sorted names in a folder, or none if it is missing."""
    try:
        return sorted(retried(path, lambda: file_system(path).listdir(path)))
    except (FileNotFoundError, NotADirectoryError):
        return []


def find(pattern: str) -> dict[str, Files]:
    """Each match of a path or a glob, with the file that it is or the visible files below it.

    A name that exists is literal, whatever brackets it holds.
    """
    check_scheme(pattern)
    files = file_system(pattern)
    try:
        found = require_status(pattern)
    except (OSError, ValueError) as error:
        if isinstance(error, PermissionError) and not glob.has_magic(pattern):
            raise
        with contextlib.suppress(FileNotFoundError):
            return retried(pattern, lambda: files.glob(pattern))
        return {}
    if found.is_folder:
        return {pattern: retried(pattern, lambda: files.walk(pattern))}
    return {pattern: {pattern: found}}


def makedirs(path: str) -> None:
    """Makes a folder, and any that are missing above it."""
    if is_on_s3(path):
        return
    fence.check(path)
    retried(path, lambda: file_system(path).makedirs(path))
    # No scratch folder guards this change, so the process may have been replaced meanwhile.
    fence.check(path)


def read_bytes(path: str, start: int = 0, size: int = -1) -> bytes:
    return retried(path, lambda: file_system(path).read(path, start, size))


def open_remote(path: str, size: int, version: int | str) -> BinaryIO:
    """A seekable stream of the file at a URL, given the size and the version in its status."""

    def read(start: int, count: int) -> bytes:
        return retried(path, lambda: file_system(path).read(path, start, count, version))

    return io.BufferedReader(remote.RemoteStream(read, size, (path, size, version)))


def read_json(path: str, *, patient: bool = True) -> Any:
    """The file's value, or None when it is missing or garbled.

    A cached length cuts a file short, so a `patient` read gives that time to pass.
    """
    for _ in pauses(STALE_SECS if patient else 0):
        try:
            return json.loads(read_bytes(path))
        except (FileNotFoundError, NotADirectoryError):
            break
        except ValueError:
            pass
    return None


def write_bytes(path: str, data: bytes, *, durable: bool = True) -> None:
    """Makes the file appear whole or not at all. A durable file also survives a power cut."""
    files, folder = file_system(path), os.path.dirname(path) or "."

    def write() -> None:
        # S3's own `write` checks the fence.
        scratch = folder if is_on_s3(path) else fence.scratch_for(path) or folder
        files.makedirs(folder)
        files.write(path, data, scratch, durable)

    retried(path, write)


def write_text(path: str, text: str, *, durable: bool = True) -> None:
    write_bytes(path, text.encode(), durable=durable)


def write_json(path: str, value: object, *, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", durable=durable)


def writer(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    """A stream for a file of any size, which appears only if the block ends well."""
    if not os.path.basename(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    fence.check(path)
    makedirs(os.path.dirname(path) or ".")
    return file_system(path).writer(path)


def append(path: str, data: bytes) -> None:
    """Adds to a file. This is not retried, since a failure may leave some of the data there."""
    fence.check(path)
    file_system(path).append(path, data)


@dataclasses.dataclass(frozen=True)
class JsonFile:
    """A path at which one JSON value is kept."""

    path: str

    def read(self, *, patient: bool = True) -> Any:
        return read_json(self.path, patient=patient)

    def write(self, value: object, *, durable: bool = True) -> None:
        write_json(self.path, value, durable=durable)

    def remove(self) -> None:
        remove(self.path)


def sync(path: str) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    retried(path, lambda: file_system(path).sync(path), is_there=True)


def rename(source: str, target: str) -> None:
    """Moves a file or a folder, in a way that survives a power cut."""
    fence.check(target)
    try:
        retried(source, lambda: file_system(source).rename(source, target))
    except FileNotFoundError:
        # An attempt may have worked, and only its answer been lost.
        if not exists(target):
            raise
    sync(os.path.dirname(target) or ".")


def copy(source: str, target: str) -> None:
    """Copies a file that will never change, by a hard link where the file system has them."""
    fence.check(target)
    retried(source, lambda: file_system(source).copy(source, target))


def copy_tree(source: str, target: str) -> None:
    """Like `copy`, for a file or a whole folder, if it is there. Hidden files are left out."""
    found = status(source)
    if found and found.is_folder:
        names = [name for name in listdir(source) if not name.startswith(".")]
        for_each(
            source, lambda n: copy_tree(os.path.join(source, n), os.path.join(target, n)), names
        )
    elif found:
        makedirs(os.path.dirname(target))
        copy(source, target)


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    files, doomed = file_system(path), path
    scratch = fence.scratch_for(path)
    if scratch:
        doomed = os.path.join(scratch, uuid.uuid4().hex)
        with contextlib.suppress(FileNotFoundError):
            retried(path, lambda: files.rename(path, doomed))
    with contextlib.suppress(FileNotFoundError):
        retried(path, lambda: files.remove(doomed))
