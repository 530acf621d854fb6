"""What the master keeps from one generation to the next."""

import math
from collections.abc import Callable

from trainer import storage
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.coordination.cancellable import apart
from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import TaskPresence
from trainer.hooks import EarlyStopping
from trainer.loop.accounts import Accounts
from trainer.pipeline.plan import Plan, Position
from trainer.roles.course import Course
from trainer.roles.evaluations import Evaluations
from trainer.roles.finishing import Finisher
from trainer.roles.runtime import Runtime


class Office:
    def __init__(
        self, presence: TaskPresence, runtime: Runtime, catalog: Catalog, course: Course
    ) -> None:
        self.presence = presence
        self.runtime = runtime
        self.catalog = catalog
        self.course = course
        self.job = course.job
        self.plan: Plan | None = None  # the one that is being trained, or was last
        self.stop_step: float = math.inf  # at which a hook has asked for the job to end
        self.someone_left: float | None = None  # when a task was first seen to be stopping
        self.has_described = False  # the graph and the config, to TensorBoard
        self.accounts = Accounts(
            presence.run_dir, presence.invocation.started, presence.settings.startup_timeout_secs
        )
        self.evaluations = Evaluations(
            presence, runtime, course, catalog, self.accounts.progress, self.request_stop
        )
        self.finisher = Finisher(presence, course, self.accounts, runtime.config)

    def request_stop(self, hook: object, step: int) -> None:
        course = self.course
        if isinstance(hook, EarlyStopping) and course.has_many_parts:
            # A plateau ends a part, once its epoch is over, and never skips a later one.
            if not self.plan:
                return
            course.settle_for_one_pass(self.plan.origin.part)
            with storage.writing(self.presence.run_dir.path):
                course.write(self.presence.run_dir)
            if course.has_successor(self.plan.origin.part) or self.job.settings.follow_secs:
                return
            step = max(step, self.plan.last_step)
        self.presence.verdicts.request_stop(hook, step)
        self.stop_step = min(self.stop_step, step)

    def read_stop_request(self) -> None:
        self.stop_step = min(self.stop_step, self.presence.verdicts.stop_step() or math.inf)

    def is_over(self, step: int) -> bool:
        """Whether the job ends here, whatever data is left."""
        return step >= self.stop_step or self.job.settings.ending.is_out_of_steps(step)

    def roll_back(self, checkpoint: Checkpoint) -> None:
        with storage.writing(self.presence.run_dir.path):
            self.catalog.tidy()
            self.evaluations.history.roll_back_to(checkpoint.position.step)

    def await_plan(self, position: Position, first: int, check: Callable[[], None]) -> Plan:
        """For a job that follows its data."""
        while True:
            with self.accounts.idling():
                self.course.wait(check, self.presence.await_data)
            if plan := apart(lambda: self.course.next_plan(position, first), check):
                self.presence.heartbeat.announce(state=TaskState.PREPARING)
                return plan
