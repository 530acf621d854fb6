"""The local folder of decoded data: its place, and entries that appear whole."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from trainer.errors import ConfigError, PeerLost

LOCATION_VARIABLE = "TRAINER_CACHE_DIR"
MANIFEST = "manifest.json"
PREFIX = "spool-"
NOTES = "notes"

_STALL_SECS = 600.0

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


def named(identity: object) -> str:
    """The name of the entry or the note for a JSON value."""
    text = json.dumps(identity, sort_keys=True)
    return PREFIX + hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def note(name: str) -> str:
    """The path of a small file, which is kept for as long as an idle entry."""
    return str(location() / NOTES / name)


def partial(entry: Path) -> Path:
    """Where an entry is built, before one rename makes it appear."""
    return entry.with_suffix(".partial")


@contextlib.contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Holds an entry's lock, waiting for as long as its holder makes progress."""
    written, deadline, announced = 0, time.monotonic() + _STALL_SECS, False
    while True:
        with writing(entry.parent):
            lock = try_lock(entry)
        if lock:
            break
        if (size := size_of(partial(entry))) != written:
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


def try_lock(entry: Path) -> filelock.BaseFileLock | None:
    lock = filelock.FileLock(entry.with_suffix(".lock"), blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock


def is_in_use(entry: Path) -> bool:
    try:
        with open(entry / MANIFEST, "rb+") as manifest:
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def size_of(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.iterdir())
    except FileNotFoundError:
        return 0
