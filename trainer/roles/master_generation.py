"""The master's side of one generation: its graph and session, its steps, and its checkpoints."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from trainer import storage
from trainer.base.calls import finish_graph, open_session
from trainer.base.graphs import Session
from trainer.base.threads import CancellableThread, Interrupted, meanwhile
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.checkpoints.saver import SavePolicy, Saver
from trainer.checkpoints.schedule import Backlog, Save
from trainer.coordination.heartbeat import Heartbeat, TaskState
from trainer.coordination.peers import Peers
from trainer.errors import DataError
from trainer.evaluation.scoring import Scoring
from trainer.loop.periodic_save import PeriodicSave
from trainer.loop.progress_tracker import Meter, ProgressTracker
from trainer.loop.session_hooks import SessionHooks
from trainer.loop.sessions import LOOPS
from trainer.loop.step_hooks import StepHooks
from trainer.loop.steps import Every, Observer, train
from trainer.loop.summaries import ModelSummaries, Summaries, SummaryOps
from trainer.loop.table_stats import TableStatsReporter
from trainer.loop.timelines import Timelines
from trainer.pipeline.plan import ENDLESS, Plan, Position
from trainer.roles.evaluations import Evaluations, Outcome, PeriodicEvaluation
from trainer.roles.extension import Controls
from trainer.roles.opening import Opening
from trainer.roles.part_judge import PartJudge
from trainer.roles.part_schedule import PartSchedule
from trainer.roles.periodic_export import PeriodicExport
from trainer.roles.publisher import Publisher
from trainer.roles.runtime import Runtime
from trainer.run.directory import RunDir
from trainer.run.events import Events
from trainer.run.parts import PartRecord

_log = logging.getLogger(__name__)


class SaveFirst(Exception):
    """Ends an evaluation or a wait, so that a task that was told to stop need not wait for it."""


class MasterGeneration:
    """One generation. `open` it, `train` each plan, and `finish`. Any thread may `abandon` it.

    `must_save` says whether some task was told to stop. `request_stop` ends the job for a hook,
    and `alert` records what a gate has done.
    """

    def __init__(
        self,
        *,
        schedule: PartSchedule,
        runtime: Runtime,
        run_dir: RunDir,
        catalog: Catalog,
        heartbeat: Heartbeat,
        peers: Peers,
        tracker: ProgressTracker,
        evaluations: Evaluations,
        publisher: Publisher | None,
        export: Callable[[Outcome], None],
        must_save: Callable[[], bool],
        request_stop: Callable[[object, int], None],
        alert: Callable[[str], None],
    ) -> None:
        self.must_save = must_save
        self._schedule = schedule
        self._job = schedule.job
        self._runtime = runtime
        self._run_dir = run_dir
        self._catalog = catalog
        self._heartbeat = heartbeat
        self._peers = peers
        self._tracker = tracker
        self._evaluations = evaluations
        self._publisher = publisher
        self._export = export
        self._request_stop = request_stop
        self._alert = alert
        self._session: Session | None = None
        self._saver: Saver | None = None
        self._observers: list[Observer] = []
        self._resources = contextlib.ExitStack()
        self.is_open = True

    def open(self, opening: Opening, reservable: int, check_ownership: Callable[[], None]) -> None:
        """Builds the graph, gets the weights, and publishes the generation for others to join."""
        job, schedule, runtime = self._job, self._schedule, self._runtime
        announced, source = opening.generation, opening.source
        opening.announce()

        def check() -> None:
            self._check()
            check_ownership()

        with runtime.graph(job.settings.seed):
            self._placement = runtime.place(job.layout, announced, reservable)
            session = open_session(runtime.target, runtime.config, self._adopt)
            get_weights = functools.partial(
                opening.get_weights, self._placement, session, check, exact=runtime.mode.is_exact
            )
            # Weights that the ps tasks hold are taken over last, since others may be training them.
            is_live = self._placement.may_take_over()
            with meanwhile(*([] if is_live else [get_weights])):
                self._updates = runtime.mode.build(job, announced, self._placement)
                updates = self._updates
                self._summary_ops, self._hooks = SummaryOps(updates), SessionHooks(updates)
                self._extension = runtime.extension and runtime.extension.build(updates)
                scoring = None
                if schedule.scores_parts or schedule.has_many_parts:
                    scoring = Scoring(
                        job.settings, source, updates.store, job.towers[0], resident=False
                    )
            finish_graph(session)
            if is_live:
                get_weights()
            backlog = self._begin(opening)
            self._driver = self._resources.enter_context(LOOPS[job.settings.loop](session))
        self._events = self._resources.enter_context(Events(self._run_dir.path, updates.step + 1))
        self._saver = self._new_saver(opening.saved, backlog)
        self._judge = scoring and PartJudge(
            schedule=schedule,
            run_dir=self._run_dir,
            scoring=scoring,
            session=session,
            events=self._events,
            check=self._check_not_stopping,
            alert=self._alert,
        )
        self._meter = Meter(self._tracker, updates, self._everyone_trains)
        every = Every(updates.step, job.settings.summary_steps, None)
        self._table_stats = TableStatsReporter(
            self._placement.table_stats, every, self._events, self._tracker.progress
        )
        self._check()

    @property
    def unsaved_secs(self) -> float:
        return self._saver.unsaved_secs(self._tracker.progress.step) if self._saver else 0.0

    def describe(self, config: str | None) -> None:
        """Shows the graph and the config in TensorBoard."""
        assert self._session
        self._events.graph(self._session.graph)
        if config is not None:
            self._events.text(self._updates.step + 1, "config", config)

    def train(self, plan: Plan | None, stop_step: Callable[[], float]) -> None:
        """Trains a further plan, or with None the one that the generation opened with.

        It returns at the plan's end, at the `stop_step`, or once it `must_save`. If the gate
        rejects the plan's part, it returns at once.
        """
        assert self._session and self._saver
        updates = self._updates

        def end() -> int:
            self._check()
            return 0 if self.must_save() else int(min(updates.plan.last_step, stop_step()))

        with self._session.graph.as_default():
            if plan:
                self._check_weights(plan)
                if not self._admits(plan.origin, may_reject=True):
                    return
                self._turn_to(plan, self._schedule.parts[plan.origin.part])
                self._evaluations.deliver_part_scores(plan.origin)
                # No checkpoint may speak of a part before the run has recorded it.
                self._schedule.write()
                updates.take_up(self._generation)
                self._publish()
                self._meter.restart()
            else:
                # Until the saver has started, no other worker can train. A generation that begins
                # at the step of a part's scores has not made TensorBoard forget them.
                origin = updates.plan.origin
                if self._schedule.parts[origin.part].scored_step != origin.step:
                    self._admits(origin, may_reject=False)
                    self._evaluations.deliver_part_scores(origin)
                self._start_observers(self._session)
            self._saver.note_step(updates.step)
            if self._publisher:
                self._publisher.note_busy()
            train(updates, self._driver, self._observers, end)

    def place(self) -> tuple[Position, int]:
        """Where the last plan has ended, and the first ticket of any that follows."""
        plan = self._updates.plan
        return plan.position_at(self._updates.step), plan.tickets.stop

    def save(
        self, save: Save = Save.ORDINARY, *, last: bool = False, for_export: bool = False
    ) -> Chain:
        """Writes a checkpoint or a delta as `Saver.save` does, and waits for it."""
        assert self._saver
        self._heartbeat.announce(state=TaskState.SAVING)
        position = self._saver.save(save, last=last, for_export=for_export)
        self._saver.wait()
        self._table_stats.report(position.step, is_hurried=save is Save.DELTA)
        self._events.flush_soon()
        self._tracker.resume(position.step, self._updates.plan.last_step, position.examples)
        return self._saver.chain

    def finish(self) -> Chain:
        """Writes the last checkpoint, and closes the session."""
        assert self._session
        saved = self.save(last=True, for_export=not self.must_save())
        if not self.must_save():
            with self._session.graph.as_default():
                self._hooks.end()
        self._resources.close()
        return saved

    def abandon(self) -> None:
        """Gives the generation up without waiting, since a call to a lost task may never return."""

        def close(_: object) -> None:
            with self._resources:
                if self._session:
                    self._session.close()

        self.is_open = False
        if self._saver:
            self._saver.stop()
        CancellableThread("closer", close)

    @contextlib.contextmanager
    def saving_on_error(self, check: Callable[[], None]) -> Iterator[None]:
        """Keeps what was trained before an error, and closes. `check` raises for work given up."""
        try:
            yield
        except SaveFirst:
            raise
        except Exception as error:
            if self.is_open:
                check()
            with self._resources:
                if self._saver and self.is_open:
                    self._keep_trained(self._saver, error)
                self.is_open = False
            raise

    def _keep_trained(self, saver: Saver, error: Exception) -> None:
        if isinstance(error, DataError):
            self.save(last=True)
            return
        # The weights are in doubt, but a snapshot that is being written is from before the error.
        saver.stop()
        with contextlib.suppress(Exception):
            saver.wait()

    def _check_not_stopping(self) -> None:
        """Raises SaveFirst once a task is stopping, or whatever a checkpoint has raised."""
        self._check()
        if self._saver:
            self._saver.raise_errors()
        if self.must_save():
            raise SaveFirst

    def _adopt(self, session: Session) -> None:
        self._session = session
        self._resources.callback(session.close)
        self._check()

    def _check(self) -> None:
        if not self.is_open:
            raise Interrupted("The generation was given up.")

    def _begin(self, opening: Opening) -> Backlog:
        """Publishes the generation, and lets it train."""
        self._generation = generation = opening.generation
        self._turn_to(generation.plan, generation.part)
        self._publish()
        self._updates.open(self._generation)
        self._updates.join(self._generation)
        self._heartbeat.announce(opened=generation.id)
        backlog = opening.resume(self._tracker)
        self._log_start(generation.plan)
        return backlog

    def _log_start(self, plan: Plan) -> None:
        what = "Training"
        if plan.origin.step:
            is_live = self._generation.ancestors
            source = "the weights on the ps tasks" if is_live else "its checkpoint"
            what = f"Resuming step {plan.origin.step:,} from {source}"
        goal = f"step {plan.last_step:,}"
        if self._evaluations.plateau:
            goal = "it stops improving"
        elif not self._generation.is_last_plan:
            goal += " and the next part"
        elif plan.last_step == ENDLESS:
            goal = "its input ends"
        rows = "" if self._extension else f"{plan.rows:,} rows, "
        _log.info("%s: %s%s, until %s.", what, rows, self._runtime.mode.name, goal)

    def _check_weights(self, plan: Plan) -> None:
        """The graph takes a weight for each row of every part, or of none."""
        part = self._schedule.parts[plan.origin.part]
        if self._job.data.open(part).source.is_weighted != self._generation.is_weighted:
            raise DataError(
                f"Only one of the parts {self._generation.part.name!r} and {part.name!r} gives its "
                "rows weights. Give weights in every part, or in none."
            )

    def _turn_to(self, plan: Plan, part: PartRecord) -> None:
        schedule, progress = self._schedule, self._tracker.progress
        schedule.begin(plan)
        is_last = schedule.is_last(plan)
        self._generation = dataclasses.replace(
            self._generation, plan=plan, part=part, is_last_plan=is_last
        )
        progress.last_step, progress.part = plan.last_step, schedule.describe(part.number)
        progress.is_open = (
            bool(self._evaluations.plateau) or not is_last or plan.last_step == ENDLESS
        )

    def _publish(self) -> None:
        self._check()
        self._schedule.write()
        with storage.writing(self._run_dir.path):
            self._generation.publish(self._run_dir)

    def _new_saver(self, saved: Chain, backlog: Backlog) -> Saver:
        settings, layout = self._job.settings, self._job.layout

        def on_saved(step: int, samples: Mapping[str, np.ndarray]) -> None:
            if samples:
                self._events.histograms(step, samples)
            self._heartbeat.announce(saved=step)

        policy = SavePolicy(
            cadence=settings.cadence,
            every_steps=settings.checkpoint_steps,
            keep=settings.keep_checkpoints,
            layout_hash=layout.layout_hash,
            has_large_tables=layout.has_large_tables,
            in_use=lambda: [*self._evaluations.in_use(), *self._runtime.kept_steps()],
        )
        return Saver(
            training=self._updates,
            snapshot=self._placement.snapshot,
            catalog=self._catalog,
            policy=policy,
            chain=saved,
            backlog=backlog,
            check=self._check,
            on_saved=on_saved,
            updates=self._publisher,
        )

    def _start_observers(self, session: Session) -> None:
        """Sets up what happens between steps, in the order in which it happens."""
        updates, events, saver, meter = self._updates, self._events, self._saver, self._meter
        step, job, stop = updates.step, self._job, self._request_stop
        assert saver

        def is_last(step: int) -> bool:
            return self._generation.is_last_plan and step >= updates.plan.last_step

        def save() -> Chain:
            saver.save()
            saver.wait()
            return saver.chain

        saver.start(meter.count)
        if self._extension:
            own = [self._extension(Controls(session, stop, save, events))]
        else:
            summaries = Summaries(updates, self._summary_ops, session, events, self._tracker)
            own = [summaries, ModelSummaries(updates, events)]
        self._observers = [
            meter,
            *own,
            self._table_stats,
            Timelines(job.settings.trace_steps, step, self._run_dir, job.topology.task, events),
            StepHooks(updates, self._heartbeat, self._check, stop),
            *self._hooks.start(session, step, stop),
            PeriodicEvaluation(
                self._evaluations, saver, meter, step, is_last, self._check_not_stopping
            ),
        ]
        if self._publisher:
            periodic = PeriodicExport(
                publisher=self._publisher,
                evaluations=self._evaluations,
                saver=saver,
                meter=meter,
                export=self._export,
                is_last=is_last,
                check=self._check_not_stopping,
            )
            self._observers.append(periodic)
        self._observers.append(PeriodicSave(saver))

    def _admits(self, origin: Position, *, may_reject: bool) -> bool:
        """Has the judge score any part that begins here. Returns whether it is to be trained.

        A part that the run's position has entered already cannot be rejected.
        """
        if not (self._judge and self._schedule.is_judged(origin)):
            return True
        self._heartbeat.announce(state=TaskState.EVALUATING)
        return self._judge.admits(origin, may_reject=may_reject)

    def _everyone_trains(self) -> bool:
        """Whether every worker that is alive has taken a step."""
        beats = filter(None, map(self._peers.beat, self._job.topology.workers[1:]))
        return all(beat.trained == self._generation.id for beat in beats)
