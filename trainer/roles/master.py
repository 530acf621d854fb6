"""The master: begins the run, announces generations, saves, evaluates, exports and finishes."""

import contextlib
import dataclasses
import functools
import logging
import math
import secrets
import time
from collections.abc import Mapping

from trainer.base import storage
from trainer.base.graphs import Session
from trainer.checkpoints.catalog import Catalog, Checkpoint
from trainer.cluster.topology import TaskSpec
from trainer.coordination.cancellable import CancellableThread, Interrupted
from trainer.coordination.generation import Generation
from trainer.coordination.heartbeat import TaskState, read_beats
from trainer.coordination.presence import STEP_SECS, TaskPresence
from trainer.errors import ConfigError, DataError, Replaced, Stopped, TrainerError
from trainer.loop.accounts import Accounts, Meter
from trainer.loop.saver import Backlog, CheckpointWriter, Saver
from trainer.loop.session_hooks import SessionHooks
from trainer.loop.sessions import LOOPS, Driver
from trainer.loop.step_hooks import StepHooks
from trainer.loop.steps import Observer, train
from trainer.loop.summaries import ModelSummaries, Summaries, SummaryOps
from trainer.loop.timelines import Timelines
from trainer.pipeline.plan import Plan, Position
from trainer.result import Result
from trainer.roles import finishing
from trainer.roles.evaluations import Evaluations, PeriodicEvaluation
from trainer.roles.preparation import prepare
from trainer.roles.recovery import FaultRecovery
from trainer.roles.runtime import Runtime
from trainer.roles.salvage import salvage
from trainer.run.directory import StateFile
from trainer.run.events import Events
from trainer.run.layout import Layout
from trainer.run.progress import Progress
from trainer.updates.base import Updates

_log = logging.getLogger(__name__)
_ANCESTORS_KEPT = 32
# Where weights can be saved without this task's step, a longer one is not waited for.
_SHORT_STEP_SECS = 2.0
_SHORTEST_INTERVAL_SECS = 1.0


class _SaveNow(Exception):
    """Ends an evaluation, so that a task that was told to stop does not wait for it."""


class Master:
    def __init__(self, presence: TaskPresence, runtime: Runtime) -> None:
        self._presence = presence
        self._runtime = runtime
        self._run_dir = presence.run_dir
        self._catalog = Catalog(presence.run_dir.path, runtime.config)
        self._recovery = FaultRecovery(presence, runtime.mode)
        self._needs = runtime.mode.needs()
        self._stop_step: float = math.inf
        self._someone_left: float | None = None  # when a task was first seen to be stopping
        self._layout: Layout | None = None
        self._described = self._warned = False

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
        self._job = self._recovery.attempt(
            functools.partial(prepare, presence, self._runtime, self._catalog)
        )
        self._layout = self._job.layout
        checkpoint = self._catalog.require_newest()
        if presence.verdicts.finished_step() == checkpoint.position.step and self._run_dir.result():
            _log.info("The job is already finished. Raise Trainer.epochs or max_steps to go on.")
            return
        self._run_dir.state(StateFile.FINISHED).remove()
        self._run_dir.result_file.remove()
        presence.heartbeat.announce(
            record=self._job.record.digest,
            state=TaskState.WAITING,
            unsaved=bool(presence.topology.ps),
        )
        self._accounts = Accounts(
            self._run_dir, presence.invocation.started, presence.settings.startup_timeout_secs
        )
        progress = self._accounts.progress
        progress.is_open = bool(presence.settings.plateau)
        self._evaluations = Evaluations(
            presence, self._runtime, self._job, self._catalog, progress, self._request_stop
        )
        code = 0
        try:
            result, doubts = self._finish(self._train())
        except BaseException as error:
            code = getattr(error, "exit_code", 1)
            raise
        finally:
            self._accounts.close(interrupted=code > 130)
            self._evaluations.close()
        finishing.announce(presence, result, doubts)

    def _train(self) -> Checkpoint:
        """Runs generations until a checkpoint has reached the goal, and returns that checkpoint."""
        presence = self._presence
        self._read_stop_request()
        checkpoint = self._catalog.require_newest()
        while checkpoint.position.step < min(
            self._plan(checkpoint.position).last_step, self._stop_step
        ):
            presence.wait_for(self._unready)
            members = self._members(self._needs)
            number = secrets.randbits(62) + 1
            self._someone_left = None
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
                if self._someone_left:
                    raise Interrupted(f"Saved step {position.step:,}, since a task is stopping.")
            except Interrupted as reason:
                presence.heartbeat.announce(state=TaskState.WAITING, generation=0)
                self._recovery.recover(reason)
                continue
            presence.heartbeat.announce(state=TaskState.FINISHING, generation=0)
            return self._catalog.open(position.step, verify=False)
        self._roll_back(checkpoint)
        presence.heartbeat.announce(unsaved=False)
        return checkpoint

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

    def _finish(self, checkpoint: Checkpoint) -> tuple[Result, list[str]]:
        presence, position = self._presence, checkpoint.position
        self._accounts.resume(position.step, position.step, position.examples)
        ps = self._evaluations.ps
        while True:
            presence.wait_for(lambda: presence.absent(ps))
            try:
                outcome = self._recovery.attempt(
                    lambda work: self._evaluations.final(checkpoint, work.check),
                    functools.partial(presence.peers.missing, self._members(ps), ps),
                )
                break
            except Interrupted as reason:
                self._recovery.recover(reason)
        presence.heartbeat.announce(state=TaskState.FINISHING)
        config, kept = self._runtime.config, outcome.checkpoint
        self._recovery.attempt(lambda _: finishing.export(presence, self._job, kept, config))
        chosen = kept.position.step if outcome.is_chosen else None
        return self._accounts.result(outcome.metrics, chosen), outcome.doubts

    def _plan(self, position: Position) -> Plan:
        settings = self._job.settings
        return Plan(position, self._job.rows, settings.batch_size, settings.goal)

    def _members(self, tasks: list[TaskSpec]) -> dict[str, str]:
        beats = [self._presence.heartbeat.beat, *map(self._presence.peers.beat, tasks)]
        return {beat.task: beat.incarnation for beat in beats if beat}

    def _unready(self) -> dict[TaskSpec, str]:
        self._accounts.publish()
        reasons = self._presence.absent(self._needs)
        has_embeddings = any(spec.is_embedding for spec in self._job.inventory.specs)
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
        self._accounts.publish()
        self._read_stop_request()
        beats = [beat for beat in map(self._presence.peers.beat, self._needs) if beat]
        if any(beat.leaving for beat in beats):
            self._someone_left = self._someone_left or time.monotonic()
        if self._presence.heartbeat.beat.state == TaskState.SAVING:
            # Workers have no part in a checkpoint.
            return self._presence.peers.missing(members, self._presence.topology.ps)
        is_slow = time.monotonic() - (self._someone_left or math.inf) > _SHORT_STEP_SECS
        for beat in beats:
            if beat.leaving and is_slow and self._presence.topology.ps:
                return f"{beat.task} is stopping."
            if beat.abandoned == number:
                return f"{beat.task} lost touch with a peer."
        return self._presence.peers.missing(members, self._needs)

    def _request_stop(self, hook: object, step: int) -> None:
        self._presence.verdicts.request_stop(hook, step)
        self._stop_step = min(self._stop_step, step)

    def _read_stop_request(self) -> None:
        self._stop_step = min(self._stop_step, self._presence.verdicts.stop_step() or math.inf)

    def _roll_back(self, checkpoint: Checkpoint) -> None:
        with storage.writing(self._run_dir.path):
            self._catalog.tidy()
            self._evaluations.history.roll_back_to(checkpoint.position.step)

    def _lead(
        self, number: int, members: Mapping[str, str], work: CancellableThread[Position]
    ) -> Position:
        """One generation, in a thread of its own. Returns the position that it saved last."""
        runtime, settings = self._runtime, self._job.settings
        checkpoint = self._catalog.require_newest()
        self._roll_back(checkpoint)
        with runtime.graph(settings.seed) as graph, contextlib.ExitStack() as stack:
            draft = Generation(
                id=number,
                ancestors=(),
                plan=self._plan(checkpoint.position),
                members=members,
                checkpoint_step=checkpoint.position.step,
                fingerprint=self._job.fingerprint,
                layout=self._job.layout.name,
                slots_began=self._job.assignment.slots_began(checkpoint),
            )
            updates = runtime.mode.build(self._job, draft)
            updates.prepare_restore(lambda: checkpoint)
            ops, hooks = SummaryOps(updates), SessionHooks(updates)
            begin = functools.partial(self._open, updates, draft, work)
            driver = stack.enter_context(
                LOOPS[settings.loop](runtime.target, runtime.config, begin)
            )
            events = stack.enter_context(Events(self._run_dir.path, updates.step + 1))
            if not self._described:
                self._described = True
                events.graph(graph)
                if (config := self._presence.invocation.operative_config()) is not None:
                    events.text(updates.step + 1, "config", config)
            return self._step_and_save(updates, driver, ops, hooks, events, work)

    def _open(
        self,
        updates: Updates,
        draft: Generation,
        work: CancellableThread[Position],
        session: Session,
    ) -> None:
        """Takes over the weights on the ps tasks if they are this run's, and otherwise restores."""
        work.use(session)
        self._presence.ownership.check()
        updates.claim(session)
        self._presence.ownership.check()
        previous = Generation.read(self._run_dir)
        generation = draft
        if (
            previous
            and (previous.fingerprint, previous.slots_began)
            == (draft.fingerprint, draft.slots_began)
            and (position := updates.live_position(session, previous))
        ):
            ancestors = [previous.id, *previous.ancestors][:_ANCESTORS_KEPT]
            generation = dataclasses.replace(draft, ancestors=ancestors, plan=self._plan(position))
        else:
            work.check()
            updates.restore(session)
        work.check()
        with storage.writing(self._run_dir.path):
            generation.publish(self._run_dir)
        updates.open(session, generation)
        updates.join(session, generation)
        self._presence.heartbeat.announce(opened=generation.id)
        self._presence.verdicts.forget_old_failure()
        plan = generation.plan
        # In `async` the workers may have trained on while there was no master to count.
        beats = read_beats(self._run_dir) if previous else []
        steps = [b.step or 0 for b in beats if previous and b.trained == previous.id]
        lost_secs = self._accounts.resume(
            plan.origin.step, plan.last_step, plan.origin.examples, max(steps, default=0)
        )
        saved = generation.checkpoint_step
        self._backlog = Backlog(
            saved,
            self._catalog.age(saved) if plan.origin.step > saved else 0.0,
            max(lost_secs / 2, _SHORTEST_INTERVAL_SECS) if lost_secs else math.inf,
        )
        how = "from the weights on the ps tasks" if generation.ancestors else "from its checkpoint"
        _log.info(
            "%s: %s rows, %s, until %s.",
            f"Resuming step {plan.origin.step:,} {how}" if plan.origin.step else "Training",
            f"{plan.rows:,}",
            self._job.settings.mode,
            "it stops improving" if self._job.settings.plateau else f"step {plan.last_step:,}",
        )

    def _step_and_save(
        self,
        updates: Updates,
        driver: Driver,
        ops: SummaryOps,
        hooks: SessionHooks,
        events: Events,
        work: CancellableThread[Position],
    ) -> Position:
        presence, settings = self._presence, self._job.settings
        session = driver.run(lambda session: session)
        keep, in_use = settings.keep_checkpoints, self._evaluations.in_use
        writer = CheckpointWriter(self._catalog, keep, work.check, in_use)
        saver = Saver(updates, session, writer, events, self._backlog)
        meter = Meter(self._accounts, updates, self._everyone_trains)

        def must_save() -> bool:
            work.check()
            return bool(presence.signal or self._someone_left)

        def check() -> None:
            saver.check()
            if must_save():
                raise _SaveNow

        def end() -> int:
            return 0 if must_save() else int(min(updates.plan.last_step, self._stop_step))

        def save() -> Position:
            presence.heartbeat.announce(state=TaskState.SAVING)
            position = saver.save(last=True)
            saver.wait()
            self._accounts.resume(position.step, updates.plan.last_step, position.examples)
            return position

        steps = range(updates.step, updates.plan.last_step)
        try:
            with saver.escorting(meter.count):
                observers: list[Observer] = [
                    meter,
                    Summaries(updates, ops, session, events, self._accounts),
                    ModelSummaries(updates, events),
                    Timelines(
                        settings.trace_steps,
                        steps.start,
                        self._run_dir,
                        presence.topology.task,
                        events,
                    ),
                    StepHooks(presence, updates, work.check, self._request_stop),
                    *hooks.start(session, updates.step, self._request_stop),
                    PeriodicEvaluation(self._evaluations, saver, meter, steps, check),
                    saver,
                ]
                train(updates, driver, observers, end)
        except _SaveNow:
            pass
        except DataError:
            save()
            raise
        except Exception:
            # The snapshot that is being written is from before the error.
            with contextlib.suppress(Exception):
                saver.wait()
            raise
        position = save()
        if not must_save():
            hooks.end()
        return position

    def _everyone_trains(self) -> bool:
        """Whether every worker that is alive has taken a step."""
        peers = self._presence.peers
        beats = filter(None, map(peers.beat, self._presence.topology.workers[1:]))
        return all(beat.state == TaskState.TRAINING for beat in beats)
