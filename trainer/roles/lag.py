"""How far a job is behind its data, for `status` and the metrics."""

import logging
import time

from trainer.coordination.heartbeat import Heartbeat, TaskState
from trainer.roles.part_schedule import PartSchedule
from trainer.run.progress import Progress

_log = logging.getLogger(__name__)


class Lag:
    """Knows when the master last had nothing to do but wait for data."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._caught_up_at = time.monotonic()

    def note_waiting(self, obstacle: str) -> None:
        """Tells the log and `status` that the job waits for data, and what holds that up."""
        if self._heartbeat.beat.state != TaskState.IDLE:
            _log.info("Waiting for data.")
        self._heartbeat.note(state=TaskState.IDLE, awaits=obstacle)
        if not obstacle:
            self._caught_up_at = time.monotonic()

    def enter(self, progress: Progress, schedule: PartSchedule) -> None:
        """Enters in the progress what is yet to be trained."""
        beat = self._heartbeat.beat
        if beat.state == TaskState.IDLE and not beat.awaits:
            self._caught_up_at = time.monotonic()
        progress.lag_secs = time.monotonic() - self._caught_up_at
        progress.lag_rows, progress.lag_parts = schedule.behind(progress.step)
        progress.parts_rejected = schedule.rejected
