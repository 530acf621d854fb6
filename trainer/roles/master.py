"""The master: the one worker that plans the training, saves it, and recovers it from faults.

It is a state machine. `states.py` has the table of moves, and each state is a method here.
"""

import contextlib
import functools
import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from trainer import storage
from trainer.base.threads import CancellableThread, Interrupted
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.checkpoints.schedule import Save
from trainer.cluster.topology import EVALUATOR, TaskSpec
from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import TaskPresence
from trainer.errors import ConfigError, Held, Replaced, Stopped, TrainerError
from trainer.loop.progress_tracker import ProgressTracker
from trainer.pipeline.plan import Plan, Position
from trainer.result import Result
from trainer.roles import states
from trainer.roles.column_changes import with_due_columns
from trainer.roles.emergency_save import emergency_save
from trainer.roles.evaluations import Evaluations
from trainer.roles.lag import Lag
from trainer.roles.leaving import Leaving
from trainer.roles.master_generation import MasterGeneration, SaveFirst
from trainer.roles.opening import Opening
from trainer.roles.part_schedule import PartSchedule
from trainer.roles.preparation import Preparation
from trainer.roles.publisher import Publisher
from trainer.roles.recovery import FaultRecovery
from trainer.roles.reporting import Reporter, tell_parts_left
from trainer.roles.runtime import Runtime
from trainer.roles.states import Event, Membership, Over, State
from trainer.roles.stops import Stops
from trainer.run import restore_points
from trainer.run.directory import StateFile
from trainer.run.layout import Layout

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Master:
    """The state machine. It runs long work in a thread, and watches the other tasks meanwhile."""

    # From PREPARING on.
    _schedule: PartSchedule
    _tracker: ProgressTracker
    _stops: Stops
    _evaluations: Evaluations
    _publisher: Publisher | None
    _reporter: Reporter
    # The newest that was found or made outside a generation, or at its end.
    _saved: Chain
    _membership: Membership
    _fault: Interrupted

    def __init__(self, presence: TaskPresence, runtime: Runtime) -> None:
        self._presence = presence
        self._runtime = runtime
        self._settings = presence.settings
        self._run_dir = presence.run_dir
        self._announce = presence.heartbeat.announce
        self._servers = runtime.mode.servers
        self._catalog = Catalog(self._run_dir.manifests())
        self._recovery = FaultRecovery(presence, runtime.mode)
        self._layout: Layout | None = None
        self._generation: MasterGeneration | None = None
        self._next_plan: Plan | None = None
        self._leaving = Leaving(presence, has_servers=bool(self._servers))
        self._lag = Lag(presence.heartbeat)
        self._has_opened = False

    def run(self) -> None:
        """Goes from state to state until the job is done."""
        work = {
            State.PREPARING: self._prepare,
            State.PLANNING: self._plan,
            State.GATHERING: self._gather,
            State.OPENING: self._open,
            State.TRAINING: self._train,
            State.REPORTING: self._report,
            State.AWAITING_DATA: self._await_data,
            State.CHANGING: self._change,
            State.SAVING: self._save,
            State.RECOVERING: self._recover,
            State.FINISHING: self._finish,
        }
        state = State.PREPARING
        try:
            while state is not State.DONE:
                try:
                    event = work[state]()
                except SaveFirst:
                    event = Event.TASK_STOPPING
                except Interrupted as fault:
                    self._fault, event = fault, Event.FAULT
                state = states.MOVES[state][event]
        except BaseException as error:
            self._leave(error)
            if isinstance(error, Stopped) and not self._presence.is_hurried:
                raise self._leaving.stopped() from None
            raise
        alerts = self._presence.job_status.alerts()
        if alerts:
            raise Held("\n".join(["All the rest is done.", *alerts]))

    def _prepare(self) -> Event:
        presence, run_dir, settings = self._presence, self._run_dir, self._settings
        source = self._schedule.job.data.source if self._layout else None
        extension = self._runtime.extension
        if extension:
            self._recovery.attempt(lambda _: extension.prepare(self._catalog))
        preparation = Preparation(
            presence.topology, settings, self._runtime.towers, run_dir, source
        )
        prepare = functools.partial(
            preparation.run,
            mode=self._runtime.mode,
            catalog=self._catalog,
            job_status=presence.job_status,
            invocation=presence.invocation,
            on_wait=self._lag.note_waiting,
        )
        schedule = self._recovery.attempt(lambda work: prepare(check=work.check))
        if not schedule:
            _log.info("The job is already finished. Raise Trainer.epochs or max_steps to go on.")
            return Event.ALREADY_FINISHED
        run_dir.state(StateFile.FINISHED).remove()
        if not settings.follow_secs:
            run_dir.result_file.remove()
        record = schedule.job.record.digest
        self._announce(record=record, state=TaskState.WAITING, unsaved=bool(self._servers))
        started, longest_gap = presence.invocation.started, settings.startup_timeout_secs
        if not self._layout:
            self._tracker = ProgressTracker(run_dir, started, longest_gap)
            self._tracker.progress.unit = "batches" if extension else "examples"
        self._stops = Stops(presence.job_status, schedule)
        self._evaluations = Evaluations(
            schedule=schedule,
            runtime=self._runtime,
            run_dir=run_dir,
            catalog=self._catalog,
            progress=self._tracker.progress,
            evaluator=functools.partial(presence.peers.beat, EVALUATOR),
            on_start=functools.partial(self._announce, state=TaskState.EVALUATING),
            stop=self._stops.request,
        )
        self._publisher = preparation.publisher
        alert, config = presence.job_status.alert, self._runtime.config
        self._reporter = Reporter(schedule, run_dir, self._tracker, config, alert, self._publisher)
        self._schedule, self._layout = schedule, schedule.job.layout
        return Event.COMPLETED

    def _plan(self) -> Event:
        if not self._generation:
            self._saved = self._catalog.require_newest()
        position, first_ticket = self._place()
        plan, is_change_due = None, False
        if not self._why_over(position.step):
            plan, is_change_due = self._attempt(lambda _: self._next_work(position, first_ticket))
        over = self._why_over(position.step, has_rows=bool(plan))
        event = states.after_planning(
            over,
            has_rows=bool(plan),
            has_generation=bool(self._generation),
            needs_generation=not self._generation and self._needs_generation(position, over),
            is_change_due=is_change_due,
        )
        self._next_plan = plan
        if not self._generation and event is not Event.NEEDS_GENERATION:
            self._discard_after_saved()
            self._announce(unsaved=False)
        return event

    def _needs_generation(self, position: Position, over: Over | None) -> bool:
        """Whether to open one, even with no rows to train."""
        if self._publisher and not over:
            # So that the next rows are trained at once. A graph takes its shapes from a part.
            return self._schedule.is_there(position.part)
        # Only a generation can turn deltas into the ordinary checkpoint that a result is about.
        return bool(self._saved.deltas)

    def _gather(self) -> Event:
        presence = self._presence
        self._announce(state=TaskState.WAITING)
        mode, deadline = self._runtime.mode, time.monotonic() + self._settings.peer_timeout_secs
        optional = functools.partial(mode.optional_workers, presence.peers)

        def missing() -> dict[TaskSpec, str]:
            return self._why_not_ready() | states.why_too_few(
                presence.peers,
                optional(),
                mode.min_workers,
                awaits_all=not self._has_opened,
                is_patient=time.monotonic() < deadline,
            )

        presence.wait_for(missing)
        absent = states.why_not_ready(presence.peers, optional())
        for task in absent.keys() & set(presence.topology.workers):
            _log.warning("Going on without %s, which %s.", task, absent[task])
        workers = [task for task in optional() if task not in absent]
        self._membership = self._watch([*mode.needs(), *workers], optional)
        return Event.COMPLETED

    def _open(self) -> Event:
        presence, membership = self._presence, self._membership
        self._announce(
            state=TaskState.JOINING,
            generation=membership.generation_id,
            unsaved=bool(self._servers),
        )
        self._recovery.release_memory()
        self._next_plan = None
        self._generation = generation = MasterGeneration(
            schedule=self._schedule,
            runtime=self._runtime,
            run_dir=self._run_dir,
            catalog=self._catalog,
            heartbeat=presence.heartbeat,
            peers=presence.peers,
            tracker=self._tracker,
            evaluations=self._evaluations,
            publisher=self._publisher,
            export=self._reporter.export,
            must_save=lambda: bool(presence.signal or membership.why_to_end),
            request_stop=self._stops.request,
            alert=presence.job_status.alert,
        )

        def open_generation(work: CancellableThread[None]) -> None:
            # An emergency save may have added a checkpoint while the tasks gathered.
            self._saved = self._catalog.require_newest()
            self._discard_after_saved()
            opening = Opening(
                schedule=self._schedule,
                run_dir=self._run_dir,
                catalog=self._catalog,
                saved=self._saved,
                generation_id=membership.generation_id,
                members=membership.members,
            )
            reservable = presence.least_reservable(self._servers)
            generation.open(opening, reservable, presence.ownership.check)
            presence.job_status.forget_old_failure()
            if not self._has_opened:
                self._has_opened = True
                generation.describe(presence.invocation.operative_config())

        self._attempt(open_generation, is_step=True)
        return Event.COMPLETED

    def _train(self) -> Event:
        generation, plan = self._generation, self._next_plan
        assert generation
        self._attempt(lambda _: generation.train(plan, lambda: self._stops.step), is_step=True)
        return Event.TASK_STOPPING if generation.must_save() else Event.COMPLETED

    def _report(self) -> Event:
        generation, publisher = self._generation, self._publisher
        if publisher:
            publisher.note_caught_up()
            if generation:
                self._saved = self._attempt(lambda _: generation.save(Save.DELTA), is_step=True)
        if self._is_result_due():
            if generation:
                self._saved = self._attempt(
                    lambda _: generation.save(for_export=True), is_step=True
                )
            if publisher or not self._reporter.has_reported(self._saved.position):
                self._reporter.report(*self._conclude(), "Trained all the data")
        if restore_points.is_due(self._run_dir):
            self._keep_restore_point()
        return Event.OVER if self._why_over(self._saved.step) else Event.COMPLETED

    def _is_result_due(self) -> bool:
        """Whether a job that has caught up evaluates, exports and writes its result."""
        publisher, step = self._publisher, self._saved.step
        if not publisher:
            return True
        # Only a generation knows which rows have changed.
        return publisher.is_export_due(step) or (publisher.is_behind(step) and not self._generation)

    def _await_data(self) -> Event:
        position, first_ticket = self._place()

        def secs_left() -> float:
            return self._publisher.secs_until_due(position.step) if self._publisher else math.inf

        def await_plan(work: CancellableThread[None]) -> None:
            while secs := secs_left():
                with self._tracker.idling():
                    self._schedule.wait(work.check, self._lag.note_waiting, secs)
                if any(self._next_work(position, first_ticket)):
                    return

        self._attempt(await_plan)
        self._announce(state=TaskState.PREPARING)
        return Event.COMPLETED

    def _change(self) -> Event:
        self._save()
        self._prepare_again("The run's columns are about to change.")
        return Event.COMPLETED

    def _prepare_again(self, reason: str) -> None:
        self._evaluations.close()
        self._announce(state=TaskState.PREPARING, record="")
        if self._has_opened:
            self._runtime.mode.check_can_recover(reason)

    def _save(self) -> Event:
        generation = self._generation
        if not generation:
            return Event.COMPLETED
        self._saved = self._attempt(lambda _: generation.finish(), is_step=True)
        self._generation = None
        self._announce(unsaved=False)
        if self._presence.signal:
            raise self._presence.stopped()
        if reason := self._membership.why_to_end:
            raise Interrupted(f"Saved step {self._saved.step:,}, since {reason}.")
        self._announce(state=TaskState.FINISHING, generation=0)
        return Event.COMPLETED

    def _recover(self) -> Event:
        self._abandon_generation()
        self._announce(state=TaskState.WAITING, generation=0)
        self._recovery.recover(self._fault)
        # Its traceback holds the generation's graph.
        del self._fault
        return Event.COMPLETED

    def _finish(self) -> Event:
        result, warnings = self._conclude()
        if self._schedule.is_alone and result.parts_left:
            self._reporter.report(result, warnings, "Replayed the first part")
            self._schedule.end(self._saved.position)
            self._keep_restore_point()
            self._prepare_again("The replay has finished its first part.")
            return Event.REPLAY_GOES_ON
        self._note_lag()
        self._tracker.close(interrupted=False)
        self._evaluations.close()
        self._reporter.report(result, warnings, "Finished")
        tell_parts_left(result.parts_left)
        self._schedule.end(self._saved.position)
        with storage.writing(self._run_dir.path):
            self._presence.job_status.finish(result.step, self._schedule.listing)
        self._keep_restore_point()
        return Event.COMPLETED

    def _next_work(self, position: Position, first_ticket: int) -> tuple[Plan | None, bool]:
        """The next plan, if there is one. If not, whether that is because columns must change."""
        plan = self._schedule.next_plan(position, first_ticket)
        return plan, not plan and bool(with_due_columns(self._schedule, position))

    def _keep_restore_point(self) -> None:
        with storage.writing(self._run_dir.path):
            restore_points.keep(self._run_dir, self._saved, self._settings.keep_restore_points)

    def _leave(self, error: BaseException) -> None:
        """Records progress and saves what the ps tasks hold, before an error ends the job."""
        code = getattr(error, "exit_code", 1)
        self._abandon_generation()
        if self._layout:
            progress, plan = self._tracker.progress, self._schedule.current
            if plan and self._schedule.has_many_parts:
                progress.parts_left = self._schedule.left(plan.position_at(progress.step))
                tell_parts_left(progress.parts_left)
            self._note_lag()
            self._tracker.close(interrupted=code > 130)
            self._evaluations.close()
        # Exit code 1 casts doubt on the weights themselves.
        if not (code == 1 or self._presence.is_hurried or isinstance(error, Replaced)):
            self._save_from_servers()

    def _attempt(self, action: Callable[[CancellableThread[T]], T], *, is_step: bool = False) -> T:
        """Runs work until it ends, or a fault or a signal ends it.

        A task that is stopping wants a checkpoint at once. Only work that `is_step` is waited for.
        """
        generation = self._generation
        if not generation:
            self._recovery.release_memory()
            return self._recovery.attempt(action, self._publish_progress)

        def guarded(work: CancellableThread[T]) -> T:
            with generation.saving_on_error(work.check):
                return action(work)

        def fault() -> str | None:
            self._publish_progress()
            self._stops.read()
            reason = self._membership.fault(is_saving=self._leaving.is_saving)
            is_waited_for = is_step or self._leaving.is_saving or not generation.is_open
            if generation.must_save() and not (reason or is_waited_for):
                raise SaveFirst
            return reason

        return self._recovery.attempt(guarded, fault, self._leaving.may_linger)

    def _conclude(self) -> tuple[Result, list[str]]:
        """Evaluates and exports what was saved last. Returns the result, and warnings about it."""
        presence, saved = self._presence, self._saved
        evaluate = functools.partial(self._evaluations.final, saved)
        if self._generation:
            self._announce(state=TaskState.EVALUATING)
            outcome = self._attempt(lambda work: evaluate(work.check))
        else:
            self._tracker.resume(saved.step, saved.step, saved.position.examples)
            servers = self._evaluations.servers
            presence.wait_for(lambda: presence.absent(servers))
            fault = functools.partial(self._watch(servers).fault, is_saving=True)
            self._recovery.release_memory()
            outcome = self._recovery.attempt(lambda work: evaluate(work.check), fault)
        self._announce(state=TaskState.FINISHING)
        self._attempt(lambda _: self._reporter.export(outcome))
        return self._reporter.result(outcome, saved.position), outcome.warnings

    def _place(self) -> tuple[Position, int]:
        """Where training stands, and the first ticket of any further plan."""
        return self._generation.place() if self._generation else (self._saved.position, 0)

    def _why_over(self, step: int, *, has_rows: bool = True) -> Over | None:
        return states.why_over(
            step,
            max_steps=self._settings.goal.max_steps,
            stop_step=self._stops.step,
            has_rows=has_rows,
            follows=bool(self._settings.follow_secs),
        )

    def _watch(
        self, needs: list[TaskSpec], optional: Callable[[], Sequence[TaskSpec]] = tuple
    ) -> Membership:
        own, peers = self._presence.heartbeat.beat, self._presence.peers
        servers = [task for task in self._servers if task in needs]
        return Membership(secrets.randbits(62) + 1, own, peers, needs, servers, optional=optional)

    def _why_not_ready(self) -> dict[TaskSpec, str]:
        self._publish_progress()
        peers, path = self._presence.peers, self._run_dir.path
        reasons = states.why_not_ready(peers, self._runtime.mode.needs())
        for beat in filter(None, map(peers.beat, self._servers)):
            if beat.leaving:
                self._save_from_servers()
            elif self._schedule.job.layout.tables and beat.train_dir != path:
                raise ConfigError(
                    f"{beat.task} has the train_dir at {beat.train_dir}, and the master at {path}. "
                    "It must be shared under one path, since each ps saves its own rows."
                )
        return reasons

    def _publish_progress(self) -> None:
        self._note_lag()
        self._tracker.publish()

    def _note_lag(self) -> None:
        """Notes in the progress what is yet to be trained, or to be saved."""
        progress = self._tracker.progress
        self._lag.enter(progress, self._schedule)
        progress.unsaved_secs = self._generation.unsaved_secs if self._generation else 0.0

    def _discard_after_saved(self) -> None:
        """Forgets whatever came after the checkpoint that the run goes on from."""
        with storage.writing(self._run_dir.path):
            self._catalog.tidy()
            self._evaluations.history.roll_back_to(self._saved.step)
        if self._publisher:
            self._publisher.go_on_from(self._saved.step)

    def _abandon_generation(self) -> None:
        if self._generation:
            self._generation.abandon()
            self._generation = None

    def _save_from_servers(self) -> None:
        beat = self._presence.heartbeat.beat
        if beat.unsaved or not beat.record:
            # The reason to leave matters more than one that would follow from it.
            with contextlib.suppress(TrainerError, OSError):
                self._announce(state=TaskState.SAVING, generation=0, unsaved=bool(self._servers))
                emergency_save(self._presence, self._runtime, self._catalog, self._layout)
            self._announce(state=beat.state, unsaved=False)
