"""Keeps a second job, or a second copy of a task, out of a run's directory."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence

import filelock

from trainer import storage
from trainer.coordination.heartbeat import Beat, period_secs, read_beat, read_beats
from trainer.errors import ConfigError, PeerLost
from trainer.run.directory import RunDir

_log = logging.getLogger(__name__)
# A killed process keeps its lock while the kernel frees its memory.
_RELEASE_SECS = 3.0
_LEAVING_SECS = 660.0
# The first change seen may only be a cache catching up with a dead task's last write.
_CHANGES_OF_LIFE = 2


@contextlib.contextmanager
def lock(run_dir: RunDir, name: str, outwait: Callable[[], bool] | None = None) -> Iterator[bool]:
    """Holds a lock that dies with this process. Gives False where it has to go without.

    That is on storage with no locks, and once `outwait` says that the holder is lost.
    """
    held = filelock.FileLock(run_dir.task_path(f"{name}.lock"), fallback_to_soft=False)
    while storage.is_local(run_dir.path):
        try:
            held.acquire(period_secs(run_dir) if outwait else _RELEASE_SECS)
        except filelock.Timeout:
            if not outwait:
                raise _in_use(run_dir, f"its {name} is running") from None
            if not outwait():
                continue
        except OSError:
            pass  # If the folder cannot be written, the first heartbeat says so.
        break
    try:
        yield held.is_locked
    finally:
        held.release()


class Holder:
    """The process that has a task's lock. It may be frozen, or on a host that has vanished.

    A task that a platform `restarts` for this `cluster` is never a second job.
    """

    def __init__(
        self, run_dir: RunDir, name: str, patience: float, cluster: str, restarts: bool
    ) -> None:
        self._run_dir, self._name, self._patience = run_dir, name, patience
        self._own_cluster = cluster if restarts else None
        self._began = self._heard = time.monotonic()
        self._beat, self._changes, self._was_silent = self._read(), 0, False

    def is_lost(self) -> bool:
        """Raises if it is alive, and is not about to leave."""
        now, beat = time.monotonic(), self._read()
        if beat != self._beat:
            self._beat, self._heard, self._changes = beat, now, self._changes + 1
        if now - self._heard > _RELEASE_SECS and not self._was_silent:
            self._was_silent = True
            _log.info("Waiting for the earlier %s, which is silent.", self._name)
        is_leaving = beat and (beat.leaving or beat.code is not None)
        allowed = _LEAVING_SECS if is_leaving else _RELEASE_SECS
        if beat and self._changes >= _CHANGES_OF_LIFE and now - self._began > allowed:
            error = _in_use(self._run_dir, f"its {self._name} is running, as process {beat.pid}")
            may_pass = self._was_silent or is_leaving or beat.cluster == self._own_cluster
            raise PeerLost(str(error)) if may_pass else error
        return now - self._heard > max(beat.patience if beat else self._patience, _RELEASE_SECS)

    def _read(self) -> Beat | None:
        beats = read_beats(self._run_dir)
        own = [b for b in beats if ("master" if b.is_master else b.task) == self._name]
        return min(own, key=lambda beat: beat.code is not None, default=None)


def refuse_if_alive(run_dir: RunDir, rivals: Sequence[Beat]) -> None:
    """Watches heartbeats for a few periods. Unlike a time stamp, this needs no common clock."""
    rivals = [beat for beat in rivals if not beat.is_dead_here]
    seen = {beat.task: {beat} for beat in rivals if beat.code is None and not beat.leaving}
    deadline = time.monotonic() + 4 * period_secs(run_dir)
    while seen and time.monotonic() < deadline:
        time.sleep(period_secs(run_dir) / 2)
        for before in (beat for beat in rivals if beat.task in seen):
            now = read_beat(run_dir, before.task)
            if now and now.code is None and now.cluster == before.cluster:
                seen[now.task].add(now)
                if len(seen[now.task]) > _CHANGES_OF_LIFE:
                    raise _in_use(run_dir, f"its {now.task} is running, as process {now.pid}")


def _in_use(run_dir: RunDir, sign: str) -> ConfigError:
    return ConfigError(
        f"Another job is using {run_dir.path}: {sign}. Stop that job, or give this one a "
        "--train_dir of its own."
    )
