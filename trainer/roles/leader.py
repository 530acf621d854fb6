"""The master's part in one generation: it opens it, and trains one plan after another."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping

import tensorflow as tf

from trainer import storage
from trainer.base.graphs import Session
from trainer.checkpoints.checkpoint import Damaged
from trainer.coordination.cancellable import CancellableThread, Interrupted, apart
from trainer.coordination.generation import Generation
from trainer.coordination.heartbeat import TaskState, read_beats
from trainer.errors import DataError
from trainer.evaluation.scoring import Scoring
from trainer.loop.accounts import Meter
from trainer.loop.census import TableCensus
from trainer.loop.saver import Backlog, Saver
from trainer.loop.session_hooks import SessionHooks
from trainer.loop.sessions import LOOPS
from trainer.loop.step_hooks import StepHooks
from trainer.loop.steps import Every, Observer, train
from trainer.loop.summaries import ModelSummaries, Summaries, SummaryOps
from trainer.loop.timelines import Timelines
from trainer.loop.writer import CheckpointWriter
from trainer.pipeline.plan import Plan, Position
from trainer.result import describe_metrics
from trainer.roles.evaluations import PeriodicEvaluation
from trainer.roles.office import Office
from trainer.run.events import Events

_log = logging.getLogger(__name__)
_ANCESTORS_KEPT = 32
_SHORTEST_INTERVAL_SECS = 1.0


class _SaveNow(Exception):
    """Ends an evaluation or a wait, so that a task that was told to stop does not wait for it."""


class Leader:
    """It runs in a thread of its own, as `work`."""

    def __init__(self, office: Office, work: CancellableThread[Position]) -> None:
        self._office = office
        self._presence, self._course, self._job = office.presence, office.course, office.job
        self._run_dir = office.presence.run_dir
        self._work = work

    def lead(self, number: int, members: Mapping[str, str]) -> Position:
        """Returns the position that it saved last."""
        office, job, course = self._office, self._job, self._course
        runtime, settings = office.runtime, job.settings
        self._chain = chain = office.catalog.require_newest()
        checkpoint = chain.tip
        office.roll_back(checkpoint)
        plan = course.next_plan(checkpoint.position) or course.plan(checkpoint.position)
        source = job.data.open(course.parts[plan.origin.part]).source
        self._generation = Generation(
            id=number,
            ancestors=(),
            plan=plan,
            part=course.parts[plan.origin.part],
            is_weighted=source.is_weighted,
            members=members,
            checkpoint_step=checkpoint.position.step,
            fingerprint=job.fingerprint,
            layout=job.layout.name,
            computation=job.computation,
            slots_began=job.assignment.slots_began(checkpoint),
        )
        with runtime.graph(settings.seed) as graph, contextlib.ExitStack() as stack:
            self._updates = updates = runtime.mode.build(job, self._generation)
            updates.prepare_restore(lambda: chain, self._presence.least_reservable())
            ops, hooks = SummaryOps(updates), SessionHooks(updates)
            self._counts, self._scoring = updates.store.census(), None
            if course.scores_parts:
                tower = job.towers[0]
                self._scoring = Scoring(settings, source, updates.store, tower, resident=False)
            loop = LOOPS[settings.loop](runtime.target, runtime.config, self._open)
            self._driver = stack.enter_context(loop)
            self._events = stack.enter_context(Events(self._run_dir.path, updates.step + 1))
            if not office.has_described:
                office.has_described = True
                self._events.graph(graph)
                if (config := self._presence.invocation.operative_config()) is not None:
                    self._events.text(updates.step + 1, "config", config)
            return self._train_and_save(ops, hooks)

    def _open(self, session: Session) -> None:
        """Takes over the weights on the ps tasks if they are this run's, and otherwise restores."""
        office, presence, updates, draft = (
            self._office,
            self._presence,
            self._updates,
            self._generation,
        )
        self._session = session
        self._work.use(session)
        presence.ownership.check()
        updates.claim(session)
        presence.ownership.check()
        previous, plan = Generation.read(self._run_dir), draft.plan
        if (
            previous
            and (previous.fingerprint, previous.slots_began)
            == (draft.fingerprint, draft.slots_began)
            and previous.part.identity in (part.identity for part in self._course.parts)
            and (position := updates.live_position(session, previous))
        ):
            ancestors = [previous.id, *previous.ancestors][:_ANCESTORS_KEPT]
            self._generation = dataclasses.replace(draft, ancestors=ancestors)
            # A part that is saved whole may have been deleted.
            plan = plan if position.step == draft.checkpoint_step else self._course.plan(position)
        else:
            self._restore()
        self._turn_to(plan)
        self._publish()
        generation = self._generation
        updates.open(session, generation)
        updates.join(session, generation)
        presence.heartbeat.announce(opened=generation.id)
        presence.verdicts.forget_old_failure()
        # In `async` the workers may have trained on while there was no master to count.
        beats = read_beats(self._run_dir) if previous else []
        steps = [b.step or 0 for b in beats if previous and b.trained == previous.id]
        lost_secs = office.accounts.resume(
            plan.origin.step, plan.last_step, plan.origin.examples, max(steps, default=0)
        )
        is_ahead = plan.origin.step > generation.checkpoint_step
        self._backlog = Backlog(
            self._chain,
            office.catalog.age(self._chain.tip) if is_ahead else 0.0,
            max(lost_secs / 2, _SHORTEST_INTERVAL_SECS) if lost_secs else math.inf,
        )
        how = "from the weights on the ps tasks" if generation.ancestors else "from its checkpoint"
        _log.info(
            "%s: %s rows, %s, until %s.",
            f"Resuming step {plan.origin.step:,} {how}" if plan.origin.step else "Training",
            f"{plan.rows:,}",
            self._job.settings.mode,
            "it stops improving"
            if office.evaluations.plateau
            else f"step {plan.last_step:,}" + " and the next part" * (not generation.is_last_plan),
        )

    def _restore(self) -> None:
        """Restoring checks each checksum, so this master's own files were not read first."""
        self._work.check()
        try:
            self._updates.restore(self._session)
        except (Damaged, tf.errors.DataLossError, tf.errors.OutOfRangeError) as error:
            if self._office.catalog.doubt():
                raise Interrupted(f"{self._chain.tip.prefix} was not restored.") from error
            raise

    def _turn_to(self, plan: Plan) -> None:
        course, progress = self._course, self._office.accounts.progress
        part, is_last = course.parts[plan.origin.part], course.is_last(plan)
        if not plan.origin.frontier:
            part = dataclasses.replace(part, first_step=plan.origin.step)
            course.amend(part)
        self._office.plan = plan
        self._generation = dataclasses.replace(
            self._generation, plan=plan, part=part, is_last_plan=is_last
        )
        progress.last_step, progress.part = plan.last_step, course.describe(part.number)
        progress.is_open = bool(self._office.evaluations.plateau) or not is_last

    def _publish(self) -> None:
        self._work.check()
        with storage.writing(self._run_dir.path):
            self._course.write(self._run_dir)
            self._generation.publish(self._run_dir)

    def _train_and_save(self, ops: SummaryOps, hooks: SessionHooks) -> Position:
        office, presence, updates = self._office, self._presence, self._updates
        settings, session, events = self._job.settings, self._session, self._events
        keep, in_use = settings.keep_checkpoints, office.evaluations.in_use
        writer = CheckpointWriter(office.catalog, keep, self._work.check, in_use)
        saver = Saver(updates, session, writer, events, self._backlog, presence.heartbeat)
        self._saver = saver
        meter = Meter(office.accounts, updates, self._everyone_trains)

        def end() -> int:
            return 0 if self._must_save() else int(min(updates.plan.last_step, office.stop_step))

        def is_last(step: int) -> bool:
            return self._generation.is_last_plan and step >= updates.plan.last_step

        step, progress = updates.step, office.accounts.progress
        every = Every(step, settings.summary_steps, None)
        self._census = TableCensus(self._counts, session, every, events, progress)
        try:
            # Until the escort begins, no other worker can train.
            self._score_part(again=False)
            with saver.escorting(meter.count):
                task = presence.topology.task
                observers: list[Observer] = [
                    meter,
                    Summaries(updates, ops, session, events, office.accounts),
                    ModelSummaries(updates, events),
                    self._census,
                    Timelines(settings.trace_steps, step, self._run_dir, task, events),
                    StepHooks(presence, updates, self._work.check, office.request_stop),
                    *hooks.start(session, step, office.request_stop),
                    PeriodicEvaluation(
                        office.evaluations, saver, meter, step, is_last, self._check
                    ),
                    saver,
                ]
                goes_on = True
                while goes_on:
                    train(updates, self._driver, observers, end)
                    with meter.paused():
                        goes_on = self._move_on()
        except _SaveNow:
            pass
        except DataError:
            self._save(last=True)
            raise
        except Exception:
            # The snapshot that is being written is from before the error.
            with contextlib.suppress(Exception):
                saver.wait()
            raise
        position = self._save(last=True)
        if not self._must_save():
            hooks.end()
        return position

    def _move_on(self) -> bool:
        """Whether there is another plan, which it then gives to every worker."""
        office, done, step = self._office, self._updates.plan, self._updates.step
        if step < done.last_step or self._must_save() or office.is_over(step):
            return False
        position, first = done.position_at(step), done.tickets.stop
        plan = apart(lambda: self._course.next_plan(position, first), self._check)
        if not plan and self._job.settings.follow_secs:
            self._report()
            if not office.is_over(step):
                plan = office.await_plan(position, first, self._check)
        if not plan:
            return False
        self._turn_to(plan)
        self._score_part(again=True)
        # No checkpoint may speak of a part before the run has recorded it.
        with storage.writing(self._run_dir.path):
            self._course.write(self._run_dir)
        self._updates.take_up(self._session, self._generation)
        self._publish()
        return True

    def _score_part(self, *, again: bool) -> None:
        """A generation that begins at the same step has not made TensorBoard forget the scores."""
        origin = self._generation.plan.origin
        part = self._course.parts[origin.part]
        is_due = self._course.is_scored_first(part) and not origin.frontier
        if not (self._scoring and is_due) or (part.scored_step == origin.step and not again):
            return
        self._presence.heartbeat.announce(state=TaskState.EVALUATING)
        source = self._job.data.open(part).source
        metrics = self._scoring.score(self._session, source, origin.step, self._check).metrics
        _log.info("Scored %s before training on it: %s.", part.name, describe_metrics(metrics))
        scores = {f"next_part/{name}": v for name, v in metrics.items() if name != "examples"}
        self._events.scalars(origin.step, scores)
        self._events.flush()
        self._course.amend(dataclasses.replace(part, metrics=metrics, scored_step=origin.step))
        self._work.check()
        with storage.writing(self._run_dir.path):
            self._course.write(self._run_dir)
        self._office.evaluations.deliver_part_scores(origin)

    def _report(self) -> None:
        """All that was found is trained, and the job goes on."""
        office, position = self._office, self._save(last=False)
        self._events.flush()
        if not office.finisher.has_reported(position.step):
            checkpoint = office.catalog.open(position.step, verify=False)
            outcome = apart(lambda: office.evaluations.final(checkpoint, self._check), self._check)
            apart(lambda: office.finisher.export(checkpoint), self._work.check)
            result = office.finisher.result(outcome, position)
            office.finisher.report(result, outcome.doubts, is_final=False)

    def _save(self, *, last: bool) -> Position:
        self._presence.heartbeat.announce(state=TaskState.SAVING)
        position = self._saver.save(last=last)
        self._saver.wait()
        self._census.take(position.step)
        last_step = self._updates.plan.last_step
        self._office.accounts.resume(position.step, last_step, position.examples)
        return position

    def _must_save(self) -> bool:
        self._work.check()
        return bool(self._presence.signal or self._office.someone_left)

    def _check(self) -> None:
        self._saver.check()
        if self._must_save():
            raise _SaveNow

    def _everyone_trains(self) -> bool:
        """Whether every worker that is alive has taken a step."""
        peers = self._presence.peers
        beats = filter(None, map(peers.beat, self._presence.topology.workers[1:]))
        return all(beat.trained == self._generation.id for beat in beats)
