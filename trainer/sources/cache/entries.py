"""The local folder of decoded data: locks, atomic entries and clean-up."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from trainer.errors import ConfigError, PeerLost

LOCATION_VARIABLE = "TRAINER_CACHE_DIR"
MANIFEST = "manifest.json"
PREFIX = "spool-"

_NOTES = "notes"
_KEEP_SECS = 7 * 24 * 3600
_KEEP_BYTES = 20 << 30
_KEEP_ENTRIES = 200
_STALL_SECS = 600.0
_ENTRY = re.compile(rf"({PREFIX}[0-9a-f]{{32}})(\.partial|\.lock)?")

_log = logging.getLogger(__name__)


def location() -> Path:
    given = os.environ.get(LOCATION_VARIABLE)
    folder = Path(given or Path(tempfile.gettempdir(), f"trainer-cache-{os.getuid()}"))
    with writing(folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # Anyone can create the default name first, and so choose the rows that we train on.
        if not given and folder.lstat().st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
    return folder


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write the cache of decoded data in {folder}: {error.strerror or error}. Free "
            f"some space, or set {LOCATION_VARIABLE} to a writable folder on a local disk with "
            "room for the data."
        ) from None


def note(name: str) -> str:
    """The path of a small file, which is kept for as long as an idle entry."""
    return str(location() / _NOTES / name)


def partial(entry: Path) -> Path:
    """Where an entry is built, before one rename makes it appear."""
    return entry.with_suffix(".partial")


@contextlib.contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Holds an entry's lock, waiting for as long as its holder makes progress."""
    written, deadline, announced = 0, time.monotonic() + _STALL_SECS, False
    while True:
        with writing(entry.parent):
            lock = _try_lock(entry)
        if lock:
            break
        if (size := _size(partial(entry))) != written:
            written, deadline = size, time.monotonic() + _STALL_SECS
        if written > 64 << 20 and not announced:
            _log.info("Waiting for another task on this host to decode the data.")
            announced = True
        if time.monotonic() > deadline:
            raise PeerLost(
                f"The process that is decoding data into {partial(entry)} has written nothing for "
                f"{_STALL_SECS:g} s. End it, then run again."
            )
        time.sleep(0.05)
    try:
        yield
    finally:
        lock.release()


def mark_in_use(entry: Path) -> int:
    """Protects an entry from clean-up until the returned descriptor is closed."""
    descriptor = os.open(entry / MANIFEST, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    os.utime(entry)
    return descriptor


def clean(folder: Path) -> None:
    """Removes abandoned builds, and idle entries that are old or past the cache's budget."""
    for path in (folder / _NOTES).glob("*"):
        if time.time() - _last_use(path) > _KEEP_SECS:
            path.unlink(missing_ok=True)
    names = {match[1] for name in os.listdir(folder) if (match := _ENTRY.fullmatch(name))}
    budget = min(_KEEP_BYTES, shutil.disk_usage(folder).free // 2)
    newest_first = sorted((folder / name for name in names), key=_last_use, reverse=True)
    for rank, entry in enumerate(newest_first):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if not (lock := _try_lock(entry)):
                continue
            stack.callback(lock.release)
            shutil.rmtree(partial(entry), ignore_errors=True)
            if _in_use(entry):
                continue
            size, idle = _size(entry), time.time() - _last_use(entry)
            if size <= budget and idle < _KEEP_SECS and rank < _KEEP_ENTRIES:
                budget -= size
            else:
                shutil.rmtree(entry, ignore_errors=True)
                entry.with_suffix(".lock").unlink()


def _try_lock(entry: Path) -> filelock.BaseFileLock | None:
    lock = filelock.FileLock(entry.with_suffix(".lock"), blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock


def _in_use(entry: Path) -> bool:
    try:
        with open(entry / MANIFEST, "rb+") as manifest:
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _last_use(entry: Path) -> float:
    try:
        return entry.stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _size(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.iterdir())
    except FileNotFoundError:
        return 0
