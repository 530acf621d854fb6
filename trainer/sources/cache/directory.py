"""The cache's directory on a local disk, which all tasks of a host share.

Each entry is a folder of decoded rows. One task builds it under a lock, and a rename makes it
appear whole. When the cache is too large, the entries that were used longest ago are removed.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import logging
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from trainer import storage
from trainer.base import checks
from trainer.errors import ConfigError, PeerLost

LOCATION_VARIABLE = "TRAINER_CACHE_DIR"
MANIFEST = "manifest.json"
_PREFIX = "spool-"
_NOTES = "notes"

_STALL_SECS = 600.0

_log = logging.getLogger(__name__)
LIMIT_VARIABLE = "TRAINER_CACHE_GB"
# In an entry that is being built, the bytes that it may come to hold.
_RESERVED = "reserved"
_HOUR_SECS = 3600
_DAY_SECS = 24 * _HOUR_SECS
_KEEP_SECS, _KEEP_BYTES = 7 * _DAY_SECS, 20 << 30
_ENTRY = re.compile(rf"{_PREFIX}[0-9a-f]{{32}}(\.partial)?")
# The rest of the limit is for folders, locks and notes.
_USABLE = 0.95
# With no limit, entries smaller than this are weighed against the disk only every few seconds.
_SMALL_BYTES, _SMALL_SECS = 16 << 20, 10.0
_chores_done: dict[tuple[str, Path], float] = {}


def location() -> Path:
    """Returns the cache's directory, which it creates if need be."""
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
    """Turns a failure to write in the cache into an error that says what to do."""
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write the cache of decoded data in {folder}: {error.strerror or error}. Free "
            f"some space, or set {LOCATION_VARIABLE} to a writable folder on a local disk with "
            "room for the data."
        ) from None


def entry_name(identity: object) -> str:
    """Returns the name of the entry or the note for a JSON value."""
    text = json.dumps(identity, sort_keys=True)
    return _PREFIX + hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def note_path(name: str) -> str:
    """Returns the path of a small file, which is kept for as long as an idle entry."""
    return str(location() / _NOTES / name)


def build_folder(entry: Path) -> Path:
    """Returns the folder in which an entry is built."""
    return entry.with_suffix(".partial")


@contextlib.contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Holds an entry's lock, waiting for as long as its holder makes progress."""
    written, deadline, announced = 0, time.monotonic() + _STALL_SECS, False
    lock = _lock(entry)
    while True:
        with writing(entry.parent), contextlib.suppress(filelock.Timeout):
            lock.acquire()
            break
        size = _size_of(build_folder(entry))
        if size != written:
            written, deadline = size, time.monotonic() + _STALL_SECS
        if written > 64 << 20 and not announced:
            _log.info("Waiting for another task on this host to decode the data.")
            announced = True
        if time.monotonic() > deadline:
            raise PeerLost(
                f"The process that is decoding data into {build_folder(entry)} has written "
                f"nothing for {_STALL_SECS:g} s. End it, then run again."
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


def _lock(entry: Path) -> filelock.BaseFileLock:
    """Returns an entry's lock. If another holds it, taking it raises filelock.Timeout at once."""
    return filelock.FileLock(entry.with_suffix(".lock"), blocking=False, fallback_to_soft=False)


def _size_of(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.iterdir())
    except FileNotFoundError:
        return 0


def size_limit() -> int | None:
    """Returns the bytes that the cache may take, if the user has set a limit."""
    given: object = os.environ.get(LIMIT_VARIABLE, "").strip()
    if not given:
        return None
    with contextlib.suppress(ValueError):
        given = float(str(given))
    return int(min(checks.positive(LIMIT_VARIABLE, given), 1e9) * 1e9 * _USABLE)


def reserve(entry: Path, size: int) -> None:
    """Makes room for an entry that is being built. With no limit, it spares half the disk."""
    folder, most = entry.parent, size_limit()
    if not most and size < _SMALL_BYTES and not _is_due("reserve", folder, _SMALL_SECS):
        return
    storage.write_text(str(build_folder(entry) / _RESERVED), str(size), durable=False)
    # Another builder may be about to give up its own claim.
    for _ in storage.pauses(2.0):
        sizes = _sizes(folder)
        used = sum(sizes.values())
        allowed, freed = most or (used + shutil.disk_usage(folder).free) // 2, 0
        if used <= allowed:
            return
        for other in sorted(sizes, key=_last_use):
            if used - freed > allowed and _remove(other):
                freed += sizes[other]
        if used - freed <= allowed or not most:
            return
    raise ConfigError(
        f"{LIMIT_VARIABLE} is {os.environ[LIMIT_VARIABLE]}, and this host needs at least "
        f"{(used - freed) / _USABLE / 1e9:.2g} GB of decoded data at once. Raise it. A new run "
        "needs less if its data is plain text or records, small row groups, or many small files."
    )


def clean_hourly(folder: Path) -> None:
    if _is_due("clean", folder, _HOUR_SECS):
        clean(folder)


def clean(folder: Path) -> None:
    """Removes what has been idle for a week, or for a day if the cache is large."""
    for path in (folder / _NOTES).glob("*"):
        if time.time() - _last_use(path) > _KEEP_SECS:
            path.unlink(missing_ok=True)
    sizes = _sizes(folder)
    used = sum(sizes.values())
    for entry in sorted(sizes, key=_last_use):
        longest = _DAY_SECS if used > _KEEP_BYTES else _KEEP_SECS
        if time.time() - _last_use(entry) > longest and _remove(entry):
            used -= sizes[entry]


def _is_due(chore: str, folder: Path, secs: float) -> bool:
    """Spaces out a chore, since each looks at every entry and a job may open thousands."""
    is_due = time.monotonic() > _chores_done.get((chore, folder), -math.inf) + secs
    if is_due:
        _chores_done[chore, folder] = time.monotonic()
    return is_due


def _sizes(folder: Path) -> dict[Path, int]:
    """Returns the bytes of each entry. It removes any build that was abandoned."""
    sizes = {}
    for found in list(os.scandir(folder)):
        if not _ENTRY.fullmatch(found.name):
            continue
        path = Path(found)
        if not path.suffix:
            with contextlib.suppress(FileNotFoundError):
                sizes[path] = _finished_size(path, found.inode())
        elif not _remove(path):
            reserved = storage.read_json(str(path / _RESERVED), patient=False)
            sizes[path] = reserved or 0
    return sizes


@functools.lru_cache(maxsize=1 << 16)
def _finished_size(entry: Path, inode: int) -> int:
    return sum(path.stat().st_size for path in entry.iterdir())


def _remove(path: Path) -> bool:
    """Removes an entry unless it is being built or read, and returns whether it did."""
    with contextlib.suppress(OSError, filelock.Timeout), _lock(path):
        # While there is a reader, this raises BlockingIOError.
        with contextlib.suppress(FileNotFoundError), open(path / MANIFEST, "rb+") as manifest:
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(path, ignore_errors=True)
        path.with_suffix(".lock").unlink()
        return True
    return False


def _last_use(entry: Path) -> float:
    try:
        return entry.stat().st_mtime
    except FileNotFoundError:
        return 0.0
