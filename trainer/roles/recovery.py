"""Runs work that a peer's fault may interrupt, and judges how it ended."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar, cast

import tensorflow as tf

from trainer.base import memory
from trainer.base.threads import CancellableThread, Interrupted
from trainer.coordination.presence import TaskPresence
from trainer.errors import PeerLost, TrainerError, gist
from trainer.updates.ledger import DEPOSED
from trainer.updates.modes import Mode

T = TypeVar("T")
_log = logging.getLogger(__name__)

# A call can fail a moment before a heartbeat or a probe shows which peer is gone.
_DIAGNOSIS_SECS = 2.0
_MOST_FRUITLESS_ATTEMPTS = 20
_LOST_PEER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


class FaultRecovery:
    """Tells a lost peer from a real error, and bounds how often a task recovers in vain."""

    def __init__(self, presence: TaskPresence, mode: Mode) -> None:
        self._presence = presence
        self._mode = mode
        self._last: CancellableThread[object] | None = None
        self._fruitless = 0
        self._step: int | None = None

    def attempt(
        self,
        action: Callable[[CancellableThread[T]], T],
        trouble: Callable[[], str | None] = lambda: None,
        linger: Callable[[], bool] = lambda: False,
    ) -> T:
        """Runs `action` in a thread. See `TaskPresence.supervise` for the rest."""
        work = CancellableThread("attempt", action)
        self._last = cast(CancellableThread[object], work)
        try:
            return self._presence.supervise(work, trouble, linger)
        except tf.errors.OpError as error:
            raise self._diagnose(error, trouble) from None

    def release_memory(self) -> None:
        """Frees what earlier attempts have built. Call it before building another graph."""
        if self._last:
            # Calls that were stuck on a peer end soon after it is back.
            self._last.done.wait(_DIAGNOSIS_SECS)
            self._last = None
            memory.release()

    def recover(self, reason: Interrupted, *, has_joined: bool = True) -> None:
        """Returns if this process can try again. Only one that `has_joined` may have stepped."""
        presence = self._presence
        if presence.signal:
            raise presence.stopped()
        step = presence.heartbeat.beat.step
        self._fruitless = self._fruitless + 1 if step == self._step else 0
        self._step = step
        if has_joined:
            self._mode.check_can_recover(str(reason))
        if self._fruitless > _MOST_FRUITLESS_ATTEMPTS:
            raise PeerLost.restart(str(reason))
        _log.warning("%s Recovering.", reason)

    def _diagnose(self, error: tf.errors.OpError, trouble: Callable[[], str | None]) -> Exception:
        if not self._presence.topology.is_distributed:
            return _failure(error)
        if DEPOSED in error.message:
            return Interrupted(DEPOSED)
        deadline = time.monotonic() + _DIAGNOSIS_SECS
        while time.monotonic() < deadline:
            self._presence.pause()
            reason = trouble()
            if reason:
                return Interrupted(reason)
        if isinstance(error, _LOST_PEER_ERRORS):
            return Interrupted(f"A call to another task failed: {gist(error.message)}.")
        return _failure(error)


def _failure(error: tf.errors.OpError) -> TrainerError:
    return TrainerError(f"TensorFlow raised {type(error).__name__}: {gist(error.message)}")
