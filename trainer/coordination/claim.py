"""Keeps a second job, or a second copy of a task, out of a run's directory."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import filelock

from trainer.base import storage
from trainer.coordination.heartbeat import Beat, period_secs, read_beat
from trainer.errors import ConfigError
from trainer.run.directory import RunDir

# A killed process keeps its lock while the kernel frees its memory.
_RELEASE_SECS = 3.0


@contextlib.contextmanager
def lock(run_dir: RunDir, name: str) -> Iterator[bool]:
    """Holds a lock that dies with this process. Gives False where storage has no locks."""
    if not storage.is_local(run_dir.path):
        yield False
        return
    held = filelock.FileLock(run_dir.lock_path(name), _RELEASE_SECS, fallback_to_soft=False)
    try:
        held.acquire()
    except filelock.Timeout:
        raise _in_use(run_dir, f"its {name} is running") from None
    except OSError:
        pass  # If the folder cannot be written, the first heartbeat says so.
    try:
        yield held.is_locked
    finally:
        held.release()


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
