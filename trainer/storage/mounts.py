"""Questions about a disk, a mount or a store: whether it suits a run, and who has a file open."""

import fcntl
import glob
import logging
import os
import pathlib
import signal
import uuid

from trainer import storage
from trainer.errors import ConfigError
from trainer.storage import s3

_log = logging.getLogger(__name__)
_TABLE = pathlib.Path("/proc/self/mounts")


def check(folder: str) -> None:
    """Raises OSError unless files can be replaced and folders renamed. Warns of long caching."""
    first, second = (os.path.join(folder, f".check-{uuid.uuid4().hex[:8]}") for _ in range(2))
    try:
        if storage.is_on_s3(folder):
            _check_conditions(first)
            return
        for text in ("old", "new"):
            storage.write_text(os.path.join(first, "file"), text, durable=False)
        storage.rename(first, second)
    finally:
        storage.remove(first)
        storage.remove(second)
    if storage.is_local(folder) and _TABLE.exists():
        for warning in cache_warnings(folder, _TABLE.read_text(errors="replace")):
            _log.warning("%s", warning)


def _check_conditions(path: str) -> None:
    if not s3.S3FileSystem(storage.retried).honours_conditions(path):
        raise ConfigError(
            f"The store of {os.path.dirname(path)} does not honour conditional writes (If-Match "
            "and If-None-Match), so a replaced task could overwrite its successor's work. Use a "
            "store that does, such as Amazon S3 or a recent MinIO, or a shared folder."
        )


def is_open_for_writing(path: str) -> bool:
    """Whether a process on this host is known to be writing a file: Linux then grants no lease."""
    try:
        with open(path, "rb") as file:
            # The usual signal, sent if a writer comes during the lease, would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        # These refuse a lease for reasons of their own too.
        kind, _ = _mount(path, _TABLE.read_text(errors="replace"))
        return not kind.startswith(("nfs", "cifs", "smb"))
    except OSError:
        pass
    return False


def is_open_here(real_path: str) -> bool:
    """Whether this process has the file open."""
    return real_path in map(os.path.realpath, glob.glob("/proc/self/fd/*"))


def cache_warnings(folder: str, table: str) -> list[str]:
    """Warnings of a mount that hides changes for too long. `table` is /proc/self/mounts's text."""
    kind, listed = _mount(folder, table)
    options = dict(option.partition("=")[::2] for option in listed.split(","))
    caches_absence = options.get("lookupcache", "all") == "all"
    longest = max(int(options.get(name, 60)) for name in ("acregmax", "acdirmax"))
    if kind in ("nfs", "nfs4") and (caches_absence or longest > 3) and "noac" not in options:
        return [
            f"{folder} is on NFS, which may hide one task's writes from another for {longest} s. "
            "Mount it with lookupcache=positive,actimeo=1."
        ]
    if kind == "fuse.gcsfuse":
        return [f"{folder} is on gcsfuse, which caches for 60 s by default. Give a gs:// path."]
    return []


def _mount(place: str, table: str) -> tuple[str, str]:
    """The kind of file system that holds a path, and its options."""
    path = pathlib.Path(place).resolve()
    mounts = [line.split() for line in table.splitlines()]
    above = [mount for mount in mounts if path.is_relative_to(mount[1].replace("\\040", " "))]
    # Of two at one place, the later is on top.
    _, _, kind, options, *_ = max(reversed(above), key=lambda m: len(m[1]), default=[""] * 4)
    return kind, options
