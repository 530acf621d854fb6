"""Keeps a second job, or a second copy of a task, out of a run's directory."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator, Sequence

from trainer import storage
from trainer.coordination.heartbeat import Beat, period_secs, read_beat
from trainer.errors import ConfigError
from trainer.run_dir import RunDir

# A killed process keeps its lock while the kernel frees its memory.
_RELEASE_SECS = 3.0


@contextlib.contextmanager
def lock(run_dir: RunDir, name: str) -> Iterator[bool]:
    """Holds a lock that dies with this process. Gives False where storage has no locks."""
    if not storage.is_local(run_dir.path):
        yield False
        return
    with storage.writing(run_dir.path):
        storage.makedirs(run_dir.join("state", "tasks"))
        path = run_dir.join("state", "tasks", f"{name}.lock")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield _acquire(descriptor, run_dir, name)
    finally:
        # Closing alone would leave the lock with any process that the user's code has forked.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _acquire(descriptor: int, run_dir: RunDir, name: str) -> bool:
    deadline = time.monotonic() + _RELEASE_SECS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
        except OSError:
            return False
        else:
            return True
    raise _in_use(run_dir, f"its {name} is running")


def refuse_if_alive(run_dir: RunDir, rivals: Sequence[Beat]) -> None:
    """Watches heartbeats for a few periods. Unlike a time stamp, this needs no common clock."""
    rivals = [beat for beat in rivals if beat.code is None]
    deadline = time.monotonic() + 4 * period_secs(run_dir)
    while rivals and time.monotonic() < deadline:
        time.sleep(period_secs(run_dir) / 2)
        for before in rivals:
            now = read_beat(run_dir, before.task)
            if now and now.code is None and now.cluster == before.cluster and now != before:
                raise _in_use(run_dir, f"its {now.task} is running, as process {now.pid}")


def _in_use(run_dir: RunDir, sign: str) -> ConfigError:
    return ConfigError(
        f"Another job is using {run_dir.path}: {sign}. Stop that job, or give this one a "
        "--train_dir of its own."
    )
