"""What a master that must leave waits for, and what it says of the training that it saved."""

import logging

from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import STEP_SECS, TaskPresence
from trainer.errors import Stopped
from trainer.roles import states
from trainer.run.progress import Progress

_log = logging.getLogger(__name__)


class Leaving:
    """Follows a signal. With `has_servers`, weights can be saved without waiting for a step."""

    def __init__(self, presence: TaskPresence, *, has_servers: bool) -> None:
        self._presence = presence
        self._step_secs = states.SHORT_STEP_SECS if has_servers else STEP_SECS
        self._has_warned = False

    @property
    def is_saving(self) -> bool:
        return self._presence.heartbeat.beat.state == TaskState.SAVING

    def may_linger(self) -> bool:
        """Whether to go on waiting for the step and the checkpoint."""
        presence = self._presence
        if not (self._has_warned or presence.may_linger(False, 1.0)):
            self._has_warned = True
            _log.info(
                "Stopping, once the step and a checkpoint are done. If this task is killed first, "
                "training after step %s may be dropped.",
                f"{presence.run_dir.saved_step():,}",
            )
        return presence.may_linger(self.is_saving, self._step_secs)

    def stopped(self) -> Stopped:
        """The error with which the task ends."""
        run_dir = self._presence.run_dir
        saved, step = run_dir.saved_step(), (Progress.read(run_dir) or Progress()).step
        detail = f" after saving step {saved:,}" if saved else ""
        if step > saved:
            detail = f" before it could save, so steps {saved + 1:,} to {step:,} were dropped"
        return self._presence.stopped(detail)
