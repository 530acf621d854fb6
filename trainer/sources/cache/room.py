"""Keeps the cache within its limit, by removing the entries that were used longest ago."""

import contextlib
import functools
import math
import os
import re
import shutil
import time
from pathlib import Path

from trainer import storage
from trainer.base import checks
from trainer.errors import ConfigError
from trainer.sources.cache import entries

LIMIT_VARIABLE = "TRAINER_CACHE_GB"
# In an entry that is being built, the bytes that it may come to hold.
RESERVED = "reserved"
_HOUR_SECS = 3600
_DAY_SECS = 24 * _HOUR_SECS
_KEEP_SECS, _KEEP_BYTES = 7 * _DAY_SECS, 20 << 30
_ENTRY = re.compile(rf"{entries.PREFIX}[0-9a-f]{{32}}(\.partial)?")
# For folders, locks and notes.
_USABLE = 0.95
# With no limit, entries smaller than this are weighed against the disk only every few seconds.
_SMALL_BYTES, _SMALL_SECS = 16 << 20, 10.0
_last_done: dict[tuple[str, Path], float] = {}


def limit() -> int | None:
    """In bytes, if the user has set one."""
    given: object = os.environ.get(LIMIT_VARIABLE, "").strip()
    if not given:
        return None
    with contextlib.suppress(ValueError):
        given = float(str(given))
    return int(min(checks.positive(LIMIT_VARIABLE, given), 1e9) * 1e9 * _USABLE)


def reserve(entry: Path, size: int) -> None:
    """For an entry that is being built. With no limit, the cache tries to leave half the disk."""
    folder, most = entry.parent, limit()
    if not most and size < _SMALL_BYTES and not _is_due("reserve", folder, _SMALL_SECS):
        return
    storage.write_text(str(entries.partial(entry) / RESERVED), str(size), durable=False)
    # Another builder may be about to give up its own claim.
    for _ in storage.pauses(2.0):
        sizes = _sizes(folder)
        used = sum(sizes.values())
        allowed, freed = most or (used + shutil.disk_usage(folder).free) // 2, 0
        for other in sorted(sizes, key=_last_use) if used > allowed else ():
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
    for path in (folder / entries.NOTES).glob("*"):
        if time.time() - _last_use(path) > _KEEP_SECS:
            path.unlink(missing_ok=True)
    sizes = _sizes(folder)
    used = sum(sizes.values())
    for entry in sorted(sizes, key=_last_use):
        longest = _DAY_SECS if used > _KEEP_BYTES else _KEEP_SECS
        if time.time() - _last_use(entry) > longest and _remove(entry):
            used -= sizes[entry]


def _is_due(chore: str, folder: Path, secs: float) -> bool:
    """Each chore looks at every entry, and a job may open thousands of parts in a row."""
    is_due = time.monotonic() > _last_done.get((chore, folder), -math.inf) + secs
    if is_due:
        _last_done[chore, folder] = time.monotonic()
    return is_due


def _sizes(folder: Path) -> dict[Path, int]:
    """Builds that were abandoned are removed on the way."""
    sizes = {}
    for found in (each for each in list(os.scandir(folder)) if _ENTRY.fullmatch(each.name)):
        path = Path(found)
        if not path.suffix:
            with contextlib.suppress(FileNotFoundError):
                sizes[path] = _whole_size(path, found.inode())
        elif not _remove(path):
            reserved = storage.read_json(str(path / RESERVED), patient=False)
            sizes[path] = reserved or 0
    return sizes


@functools.lru_cache(maxsize=1 << 16)
def _whole_size(entry: Path, inode: int) -> int:
    return sum(path.stat().st_size for path in entry.iterdir())


def _remove(path: Path) -> bool:
    """Unless it is being built or read."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if lock := entries.try_lock(path):
            stack.callback(lock.release)
            if not entries.is_in_use(path):
                shutil.rmtree(path, ignore_errors=True)
                path.with_suffix(".lock").unlink()
                return True
    return False


def _last_use(entry: Path) -> float:
    try:
        return entry.stat().st_mtime
    except FileNotFoundError:
        return 0.0
