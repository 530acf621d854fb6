"""The step at which a hook or a plateau has asked a job to end."""

import math

from trainer.coordination.job_status import JobStatus
from trainer.hooks import EarlyStopping
from trainer.roles.part_schedule import PartSchedule


class Stops:
    """The master's view of the requests to stop. `step` is the earliest, or infinity."""

    def __init__(self, job_status: JobStatus, schedule: PartSchedule) -> None:
        self.step = math.inf
        self._job_status = job_status
        self._schedule = schedule
        self.read()

    def request(self, hook: object, step: int) -> None:
        """Ends the job at a step, for a hook or for a plateau."""
        schedule, plan = self._schedule, self._schedule.current
        if isinstance(hook, EarlyStopping) and schedule.has_many_parts:
            # A plateau ends a part, once its epoch is over, and never skips a later one.
            if not plan:
                return
            schedule.amend(plan.origin.part, was_stopped=True)
            schedule.write()
            if schedule.has_successor(plan.origin.part) or schedule.job.settings.follow_secs:
                return
            step = max(step, plan.last_step)
        self._job_status.request_stop(hook, step)
        self.step = min(self.step, step)

    def read(self) -> None:
        """Takes in a stop that a hook has asked for on another worker, or before a restart."""
        self.step = min(self.step, self._job_status.stop_step() or math.inf)
