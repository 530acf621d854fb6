"""The master: begins the run, announces generations, saves, evaluates, exports and finishes."""

import contextlib
import dataclasses
import functools
import logging
import math
import secrets
from collections.abc import Mapping
from typing import Any

from trainer import storage
from trainer.checkpoints.catalog import Catalog, Checkpoint
from trainer.checkpoints.saver import Saver
from trainer.cluster import TaskSpec
from trainer.coordination.generation import Generation
from trainer.coordination.member import Member
from trainer.coordination.work import Interrupted, Work
from trainer.errors import ConfigError, DataError, TrainerError
from trainer.loop import Observer
from trainer.pipeline.plan import Plan, Position
from trainer.reporting.accounts import Accounts, Meter
from trainer.reporting.events import Events
from trainer.reporting.summaries import Summaries, SummaryOps
from trainer.reporting.timelines import Timelines
from trainer.result import Result
from trainer.roles import attempts, finishing
from trainer.roles.evaluations import Evaluations, PeriodicEvaluation
from trainer.roles.preparation import prepare
from trainer.sessions import LOOPS, Driver
from trainer.updates.base import Updates

_log = logging.getLogger(__name__)
_ANCESTORS_KEPT = 32


class _SaveNow(Exception):
    """Ends an evaluation, so that a task that was told to stop does not wait for it."""


class Master:
    def __init__(self, member: Member, runtime: attempts.Runtime) -> None:
        self._member = member
        self._runtime = runtime
        self._run_dir = member.run_dir
        self._catalog = Catalog(member.run_dir.path, runtime.config)
        self._attempts = attempts.Attempts(member, runtime)
        self._needs: list[TaskSpec] = runtime.rule.needs(member.topology)
        self._stop_step: float = math.inf
        self._someone_leaves = False
        self._described = False

    def run(self) -> None:
        member = self._member
        action = functools.partial(prepare, member, self._runtime.towers, self._catalog)
        self._job = self._attempts.run(action, lambda: None)
        checkpoint = self._catalog.require_newest()
        if member.verdicts.finished_step() == checkpoint.position.step and self._run_dir.result():
            _log.info("The job is already finished. Raise Trainer.epochs or max_steps to go on.")
            return
        self._run_dir.remove("finished")
        storage.remove(self._run_dir.join("result.json"))
        member.heartbeat.announce(prepared=True, state="waiting")
        self._accounts = Accounts(
            self._run_dir, member.invocation.started, member.settings.startup_timeout_secs
        )
        progress = self._accounts.progress
        self._evaluations = Evaluations(
            member, self._runtime, self._job, self._catalog, progress, self._request_stop
        )
        code = 0
        try:
            result = self._finish(self._train())
        except BaseException as error:
            code = getattr(error, "exit_code", 1)
            raise
        finally:
            self._accounts.close(interrupted=code > 130)
            self._evaluations.close()
        finishing.announce(member, result)

    def _train(self) -> Checkpoint:
        """Runs generations until a checkpoint has reached the goal, and returns that checkpoint."""
        member = self._member
        self._read_stop_request()
        checkpoint = self._catalog.require_newest()
        while checkpoint.position.step < min(
            self._plan(checkpoint.position).last_step, self._stop_step
        ):
            member.wait_for(self._unready)
            members = self._members(self._needs)
            number = secrets.randbits(62) + 1
            self._someone_leaves = False
            member.heartbeat.announce(state="joining", generation=number)
            try:
                position = self._attempts.run(
                    functools.partial(self._lead, number, members),
                    functools.partial(self._trouble, number, members),
                    lambda: member.may_linger(saving=member.heartbeat.beat.state == "saving"),
                )
                if member.signal:
                    raise member.stopped(f" after saving step {position.step:,}")
                if self._someone_leaves:
                    raise Interrupted(f"Saved step {position.step:,}, since a task is stopping.")
            except Interrupted as reason:
                member.heartbeat.announce(state="waiting", generation=0)
                self._attempts.recover(reason)
                continue
            member.heartbeat.announce(state="finishing", generation=0)
            return self._catalog.open(position.step, verify=False)
        self._roll_back(checkpoint)
        return checkpoint

    def _finish(self, checkpoint: Checkpoint) -> Result:
        member, position = self._member, checkpoint.position
        self._accounts.resume(position.step, position.step, position.examples)
        ps = self._evaluations.ps
        while True:
            member.wait_for(lambda: member.absent(ps))
            try:
                metrics = self._attempts.run(
                    lambda work: self._evaluations.final(checkpoint, work.check),
                    functools.partial(attempts.missing_member, member, self._members(ps), ps),
                )
                break
            except Interrupted as reason:
                self._attempts.recover(reason)
        member.heartbeat.announce(state="finishing")
        self._attempts.run(lambda _: finishing.export(member, self._job, checkpoint), lambda: None)
        return self._accounts.result(metrics)

    def _plan(self, position: Position) -> Plan:
        settings = self._job.settings
        return Plan(position, self._job.rows, settings.batch_size, settings.goal)

    def _members(self, tasks: list[TaskSpec]) -> dict[str, str]:
        beats = [self._member.heartbeat.beat, *map(self._member.peers.beat, tasks)]
        return {beat.task: beat.incarnation for beat in beats if beat}

    def _unready(self) -> dict[TaskSpec, str]:
        self._accounts.publish()
        reasons = self._member.absent(self._needs)
        has_tables = any(spec.is_table for spec in self._job.inventory.specs)
        for task in self._needs:
            if not (beat := self._member.peers.beat(task)):
                continue
            if beat.leaving:
                reasons[task] = "is stopping"
            elif task.type != "ps" and beat.state != "waiting":
                reasons[task] = f"is {beat.state}"
            elif has_tables and task.type == "ps" and beat.train_dir != self._run_dir.path:
                raise ConfigError(
                    f"{task} has the train_dir at {beat.train_dir}, and the master at "
                    f"{self._run_dir.path}. It must be shared under one path, since each ps "
                    "saves its own rows."
                )
        return reasons

    def _trouble(self, number: int, members: Mapping[str, str]) -> str | None:
        self._accounts.publish()
        self._read_stop_request()
        beats = [beat for beat in map(self._member.peers.beat, self._needs) if beat]
        self._someone_leaves |= any(beat.leaving for beat in beats)
        if self._member.heartbeat.beat.state == "saving":
            # Workers have no part in a checkpoint.
            return attempts.missing_member(self._member, members, self._member.topology.ps)
        for beat in beats:
            if beat.abandoned == number:
                return f"{beat.task} lost touch with a peer."
        return attempts.missing_member(self._member, members, self._needs)

    def _request_stop(self, step: int) -> None:
        self._member.verdicts.request_stop(step)
        self._stop_step = min(self._stop_step, step)

    def _read_stop_request(self) -> None:
        self._stop_step = min(self._stop_step, self._member.verdicts.stop_step() or math.inf)

    def _roll_back(self, checkpoint: Checkpoint) -> None:
        with storage.writing(self._run_dir.path):
            self._catalog.roll_back_to(checkpoint.position.step)
            self._evaluations.history.roll_back_to(checkpoint.position.step)

    def _lead(self, number: int, members: Mapping[str, str], work: Work[Position]) -> Position:
        """One generation, in a thread of its own. Returns the position that it saved last."""
        runtime, settings = self._runtime, self._job.settings
        checkpoint = self._catalog.require_newest()
        self._roll_back(checkpoint)
        with runtime.graph(settings.seed) as graph, contextlib.ExitStack() as stack:
            updates = runtime.rule(self._job, number)
            updates.prepare_restore(checkpoint)
            ops = SummaryOps(updates)
            draft = Generation(
                id=number,
                ancestors=(),
                plan=self._plan(checkpoint.position),
                members=members,
                checkpoint_step=checkpoint.position.step,
                fingerprint=self._job.fingerprint,
            )
            begin = functools.partial(self._open, updates, draft, work)
            driver = stack.enter_context(
                LOOPS[settings.loop](runtime.target, runtime.config, begin)
            )
            events = stack.enter_context(Events(self._run_dir.path, updates.step + 1))
            if not self._described:
                self._described = True
                events.graph(graph)
                if (config := self._member.invocation.operative_config()) is not None:
                    events.text(updates.step + 1, "config", config)
            return self._step_and_save(updates, driver, ops, events, work)

    def _open(self, updates: Updates, draft: Generation, work: Work[Any], session: Any) -> None:
        """Takes over the weights on the ps tasks if they are this run's, and otherwise restores."""
        work.use(session)
        previous = Generation.read(self._run_dir)
        generation = draft
        if (
            previous
            and previous.fingerprint == draft.fingerprint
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
        self._member.heartbeat.announce(opened=generation.id)
        self._member.verdicts.forget_old_failure()
        plan = generation.plan
        self._accounts.resume(plan.origin.step, plan.last_step, plan.origin.examples)
        how = "from the weights on the ps tasks" if generation.ancestors else "from its checkpoint"
        _log.info(
            "%s: %s rows, %s, until step %s.",
            f"Resuming step {plan.origin.step:,} {how}" if plan.origin.step else "Training",
            f"{plan.rows:,}",
            self._job.settings.mode,
            f"{plan.last_step:,}",
        )

    def _step_and_save(
        self, updates: Updates, driver: Driver, ops: SummaryOps, events: Events, work: Work[Any]
    ) -> Position:
        member, settings = self._member, self._job.settings
        session = driver.run(lambda session: session)
        saver = Saver(updates, session, self._catalog, events, work, self._evaluations.in_use)
        meter = Meter(self._accounts, updates, self._everyone_trains)

        def must_save() -> bool:
            work.check()
            return bool(member.signal or self._someone_leaves)

        def check() -> None:
            if must_save():
                raise _SaveNow

        def end() -> int:
            return 0 if must_save() else int(min(updates.plan.last_step, self._stop_step))

        def save() -> Position:
            member.heartbeat.announce(state="saving")
            position = saver.save(last=True)
            saver.wait()
            self._accounts.resume(position.step, updates.plan.last_step, position.examples)
            return position

        steps = range(updates.step, updates.plan.last_step)
        try:
            observers: list[Observer] = [
                meter,
                Summaries(updates, ops, session, events, self._accounts),
                Timelines(
                    settings.trace_steps, steps.start, self._run_dir, member.topology.task, events
                ),
                attempts.StepHooks(member, updates, work, self._request_stop),
                PeriodicEvaluation(self._evaluations, saver, meter, steps, check),
                saver,
            ]
            attempts.take_steps(updates, driver, observers, end)
        except _SaveNow:
            pass
        except DataError:
            save()
            raise
        except TrainerError:
            # The loss may have turned NaN after the snapshot that is being written.
            with contextlib.suppress(TrainerError):
                saver.wait()
            raise
        return save()

    def _everyone_trains(self) -> bool:
        """Whether every worker that is alive has taken a step."""
        peers = self._member.peers
        beats = filter(None, map(peers.beat, self._member.topology.workers[1:]))
        return all(beat.state == "training" for beat in beats)
