"""Every access to a run's directory, whose storage may be slow, cached, or failing for a while."""

import contextlib
import dataclasses
import errno
import json
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from trainer.errors import ConfigError, StorageOutage
from trainer.storage import fence, file_systems
from trainer.storage.file_systems import is_local

T = TypeVar("T")
OUTAGE_SECS = 60.0
# How long one host may go on seeing what another has since changed.
STALE_SECS = 6.0
_PASSING = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN),
    *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTDOWN),
    *(errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}
# How TensorFlow's messages name those, from a mount and from an object store.
PASSING_WORDS = (*map(os.strerror, _PASSING), "retry attempts failed", "HTTP response code 5")


def check_scheme(path: str) -> None:
    """Refuses a URL that TensorFlow has no file system for, without opening it."""
    if is_local(path):
        return
    scheme = path.split("://")[0]
    with file_systems.file_layer() as gfile:
        known = gfile.get_registered_schemes()
    if scheme not in map(os.fsdecode, known):
        raise ConfigError(
            f"TensorFlow has no file system for {scheme}:// ({path}). Mount that storage as a "
            "folder on every task and give its path, or use gs://."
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
    """Outlasts passing errors. For a file that `is_there`, "not found" is one, for a short time."""
    began = time.monotonic()
    for _ in pauses(OUTAGE_SECS):
        try:
            return action()
        except OSError as error:
            is_cached = is_there and time.monotonic() - began < STALE_SECS
            if error.errno not in _PASSING and not (is_cached and error.errno == errno.ENOENT):
                raise
            cause = error.strerror
    raise StorageOutage(
        f"{path} has been out of reach for {OUTAGE_SECS:g} s: {cause}. Restart this task when the "
        "storage is back."
    )


@contextlib.contextmanager
def writing(train_dir: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {train_dir}: {error.strerror or error}. Give a --train_dir that is "
            "a writable folder with free space, in which files can be renamed."
        ) from None


def status(path: str) -> file_systems.Status | None:
    try:
        return retried(path, lambda: file_systems.of(path).status(path))
    except (OSError, ValueError):
        return None


def exists(path: str) -> bool:
    return status(path) is not None


def is_folder(path: str) -> bool:
    found = status(path)
    return found is not None and found.is_folder


def age(*paths: str, beside: str | None = None) -> float:
    """The seconds since the oldest file was written, by the storage's clock: hosts' differ.

    That clock is read from a passing file, which is written `beside` a path: by default, the first.
    """
    probe = os.path.join(os.path.dirname(beside or paths[0]), f".clock-{uuid.uuid4().hex[:8]}")
    write_text(probe, "", durable=False)
    now, found = status(probe), map(status, paths)
    remove(probe)
    return max((now.modified - then.modified for then in found if now and then), default=math.inf)


def listdir(path: str) -> list[str]:
    """The sorted names in a folder; none when it is missing."""
    try:
        return sorted(retried(path, lambda: file_systems.of(path).listdir(path)))
    except (FileNotFoundError, NotADirectoryError):
        return []


def makedirs(path: str) -> None:
    """A folder passes through no other, so the fence is asked after it is made as well."""
    fence.passage(path)
    retried(path, lambda: file_systems.of(path).makedirs(path))
    fence.passage(path)


def read_bytes(path: str, start: int = 0, size: int = -1) -> bytes:
    return retried(path, lambda: file_systems.of(path).read(path, start, size))


def read_json(path: str, *, patient: bool = True) -> Any:
    """The file's value, or None when it is missing or garbled.

    A cached length cuts a file short, so a `patient` read gives that time to pass.
    """
    for _ in pauses(STALE_SECS * patient):
        try:
            return json.loads(read_bytes(path))
        except (FileNotFoundError, NotADirectoryError):
            break
        except ValueError:
            pass
    return None


def write_text(path: str, text: str, *, durable: bool = True) -> None:
    """Makes the file appear whole or not at all. A durable file also survives a power cut."""
    files, folder = file_systems.of(path), os.path.dirname(path) or "."

    def write() -> None:
        scratch = fence.passage(path) or folder
        files.makedirs(folder)
        files.write(path, text.encode(), scratch, durable)

    retried(path, write)


def write_json(path: str, value: object, *, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", durable=durable)


@dataclasses.dataclass(frozen=True)
class JsonFile:
    path: str

    def read(self, *, patient: bool = True) -> Any:
        return read_json(self.path, patient=patient)

    def write(self, value: object, *, durable: bool = True) -> None:
        write_json(self.path, value, durable=durable)

    def remove(self) -> None:
        remove(self.path)


def sync(path: str) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    retried(path, lambda: file_systems.of(path).sync(path), is_there=True)


def rename(source: str, target: str) -> None:
    """Moves a file or a folder, in a way that survives a power cut."""
    fence.passage(target)
    try:
        retried(source, lambda: file_systems.of(source).rename(source, target))
    except FileNotFoundError:
        # An attempt may have worked, and only its answer been lost.
        if not exists(target):
            raise
    sync(os.path.dirname(target) or ".")


def copy(source: str, target: str) -> None:
    """Copies a file that will never change, by a hard link where the file system has them."""
    fence.passage(target)
    retried(source, lambda: file_systems.of(source).copy(source, target))


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    files, doomed = file_systems.of(path), path
    if scratch := fence.passage(path):
        doomed = os.path.join(scratch, uuid.uuid4().hex)
        with contextlib.suppress(FileNotFoundError):
            retried(path, lambda: files.rename(path, doomed))
    with contextlib.suppress(FileNotFoundError):
        retried(path, lambda: files.remove(doomed))
