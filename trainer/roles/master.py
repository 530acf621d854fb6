"""The master's life: it begins the run, starts a generation after each fault, and finishes."""

import contextlib
import functools
import logging
import math
import secrets
import time
from collections.abc import Mapping

from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.cluster.topology import TaskSpec
from trainer.coordination.cancellable import CancellableThread, Interrupted
from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import STEP_SECS, TaskPresence
from trainer.errors import ConfigError, Replaced, Stopped, TrainerError
from trainer.pipeline.plan import Position
from trainer.result import Result
from trainer.roles.finishing import tell_parts_left
from trainer.roles.leader import Leader
from trainer.roles.office import Office
from trainer.roles.preparation import prepare
from trainer.roles.recovery import FaultRecovery
from trainer.roles.runtime import Runtime
from trainer.roles.salvage import salvage
from trainer.run.directory import StateFile
from trainer.run.layout import Layout
from trainer.run.progress import Progress

_log = logging.getLogger(__name__)
# Where weights can be saved without this task's step, a longer one is not waited for.
_SHORT_STEP_SECS = 2.0


class Master:
    def __init__(self, presence: TaskPresence, runtime: Runtime) -> None:
        self._presence = presence
        self._runtime = runtime
        self._run_dir = presence.run_dir
        self._catalog = Catalog(presence.run_dir.path, runtime.config)
        self._recovery = FaultRecovery(presence, runtime.mode)
        self._needs = runtime.mode.needs()
        self._layout: Layout | None = None
        self._warned = False

    def run(self) -> None:
        presence = self._presence
        try:
            self._run()
        except TrainerError as error:
            # Exit code 1 casts doubt on the weights themselves.
            if not (error.exit_code == 1 or presence.is_hurried or isinstance(error, Replaced)):
                self._salvage()
            if isinstance(error, Stopped) and not presence.is_hurried:
                raise presence.stopped(self._what_is_saved()) from None
            raise

    def _salvage(self) -> None:
        if self._presence.heartbeat.beat.unsaved or not self._presence.heartbeat.beat.record:
            # The reason to leave matters more than one that would follow from it.
            with contextlib.suppress(TrainerError, OSError):
                salvage(self._presence, self._runtime, self._catalog, self._layout)

    def _what_is_saved(self) -> str:
        saved, step = self._run_dir.saved_step(), (Progress.read(self._run_dir) or Progress()).step
        if step > saved:
            return f" before it could save, so steps {saved + 1:,} to {step:,} were dropped"
        return f" after saving step {saved:,}" if saved else ""

    def _run(self) -> None:
        presence = self._presence
        course = self._recovery.attempt(
            functools.partial(prepare, presence, self._runtime, self._catalog)
        )
        if not course:
            _log.info("The job is already finished. Raise Trainer.epochs or max_steps to go on.")
            return
        self._layout = course.job.layout
        self._run_dir.state(StateFile.FINISHED).remove()
        if not presence.settings.follow_secs:
            self._run_dir.result_file.remove()
        presence.heartbeat.announce(
            record=course.job.record.digest,
            state=TaskState.WAITING,
            unsaved=bool(presence.topology.ps),
        )
        self._office = office = Office(presence, self._runtime, self._catalog, course)
        code = 0
        try:
            result, doubts = self._conclude(self._train())
        except BaseException as error:
            code = getattr(error, "exit_code", 1)
            if office.plan and course.has_many_parts:
                progress = office.accounts.progress
                progress.parts_left = course.left(office.plan.position_at(progress.step))
                tell_parts_left(progress.parts_left)
            raise
        finally:
            office.accounts.close(interrupted=code > 130)
            office.evaluations.close()
        office.finisher.report(result, doubts, is_final=True)

    def _train(self) -> Checkpoint:
        """Runs generations until a checkpoint has reached the goal, and returns that checkpoint."""
        presence, office = self._presence, self._office
        office.read_stop_request()
        # A job ends with an ordinary checkpoint, even if a delta has reached the goal.
        while (chain := self._catalog.require_newest()).deltas or self._has_work(chain.base):
            presence.heartbeat.announce(state=TaskState.WAITING)
            presence.wait_for(self._unready)
            members = self._members(self._needs)
            number = secrets.randbits(62) + 1
            office.someone_left = None
            presence.heartbeat.announce(
                state=TaskState.JOINING, generation=number, unsaved=bool(presence.topology.ps)
            )
            try:
                position = self._recovery.attempt(
                    functools.partial(self._lead, number, members),
                    functools.partial(self._trouble, number, members),
                    self._may_linger,
                )
                presence.heartbeat.announce(unsaved=False)
                if presence.signal:
                    raise presence.stopped()
                if office.someone_left:
                    raise Interrupted(f"Saved step {position.step:,}, since a task is stopping.")
            except Interrupted as reason:
                presence.heartbeat.announce(state=TaskState.WAITING, generation=0)
                self._recovery.recover(reason)
                continue
            presence.heartbeat.announce(state=TaskState.FINISHING, generation=0)
            return self._catalog.open(position.step, verify=False)
        return chain.base

    def _lead(
        self, number: int, members: Mapping[str, str], work: CancellableThread[Position]
    ) -> Position:
        return Leader(self._office, work).lead(number, members)

    def _has_work(self, checkpoint: Checkpoint) -> bool:
        """A job that follows its data waits here for some, unless a generation does."""
        office, position = self._office, checkpoint.position
        if not office.is_over(position.step) and self._recovery.attempt(
            lambda _: office.course.next_plan(position)
        ):
            return True
        office.roll_back(checkpoint)
        self._presence.heartbeat.announce(unsaved=False)
        if not self._presence.settings.follow_secs or office.is_over(position.step):
            return False
        if not office.finisher.has_reported(position.step):
            office.finisher.report(*self._conclude(checkpoint), is_final=False)
        if office.is_over(position.step):
            return False
        self._recovery.attempt(
            lambda work: office.await_plan(position, 0, work.check), office.accounts.publish
        )
        return True

    def _may_linger(self) -> bool:
        """After a signal. The platform may not wait, so this says what is then lost."""
        presence = self._presence
        saving = presence.heartbeat.beat.state == TaskState.SAVING
        if not (self._warned or presence.may_linger(False, 1.0)):
            self._warned = True
            _log.info(
                "Stopping, once the step and a checkpoint are done. If this task is killed first, "
                "training after step %s may be dropped.",
                f"{self._run_dir.saved_step():,}",
            )
        return presence.may_linger(saving, _SHORT_STEP_SECS if presence.topology.ps else STEP_SECS)

    def _conclude(self, checkpoint: Checkpoint) -> tuple[Result, list[str]]:
        """Evaluates and exports."""
        presence, office, position = self._presence, self._office, checkpoint.position
        office.accounts.resume(position.step, position.step, position.examples)
        ps = office.evaluations.ps
        while True:
            presence.wait_for(lambda: presence.absent(ps))
            try:
                outcome = self._recovery.attempt(
                    lambda work: office.evaluations.final(checkpoint, work.check),
                    functools.partial(presence.peers.missing, self._members(ps), ps),
                )
                break
            except Interrupted as reason:
                self._recovery.recover(reason)
        presence.heartbeat.announce(state=TaskState.FINISHING)
        self._recovery.attempt(lambda _: office.finisher.export(outcome.checkpoint))
        return office.finisher.result(outcome, position), outcome.doubts

    def _members(self, tasks: list[TaskSpec]) -> dict[str, str]:
        beats = [self._presence.heartbeat.beat, *map(self._presence.peers.beat, tasks)]
        return {beat.task: beat.incarnation for beat in beats if beat}

    def _unready(self) -> dict[TaskSpec, str]:
        self._office.accounts.publish()
        reasons = self._presence.absent(self._needs)
        has_embeddings = any(spec.is_embedding for spec in self._office.job.inventory.specs)
        for task in self._needs:
            if not (beat := self._presence.peers.beat(task)):
                continue
            if beat.leaving:
                reasons[task] = "is stopping"
                if task.type == "ps":
                    self._salvage()
            elif task.type != "ps" and beat.state != TaskState.WAITING:
                reasons[task] = f"is {beat.state}"
            elif has_embeddings and task.type == "ps" and beat.train_dir != self._run_dir.path:
                raise ConfigError(
                    f"{task} has the train_dir at {beat.train_dir}, and the master at "
                    f"{self._run_dir.path}. It must be shared under one path, since each ps "
                    "saves its own rows."
                )
        return reasons

    def _trouble(self, number: int, members: Mapping[str, str]) -> str | None:
        self._office.accounts.publish()
        self._office.read_stop_request()
        beats = [beat for beat in map(self._presence.peers.beat, self._needs) if beat]
        if any(beat.leaving for beat in beats):
            self._office.someone_left = self._office.someone_left or time.monotonic()
        if self._presence.heartbeat.beat.state == TaskState.SAVING:
            # Workers have no part in a checkpoint.
            return self._presence.peers.missing(members, self._presence.topology.ps)
        is_slow = time.monotonic() - (self._office.someone_left or math.inf) > _SHORT_STEP_SECS
        for beat in beats:
            if beat.leaving and is_slow and self._presence.topology.ps:
                return f"{beat.task} is stopping."
            if beat.abandoned == number:
                return f"{beat.task} lost touch with a peer."
        return self._presence.peers.missing(members, self._needs)
