"""A worker other than the master: trains in each generation that the master announces."""

import functools
import logging
import time
from typing import Any

from trainer.checkpoints.catalog import Catalog
from trainer.cluster import TaskSpec
from trainer.coordination.generation import Generation
from trainer.coordination.member import Member
from trainer.coordination.work import Interrupted, Work
from trainer.errors import ConfigError
from trainer.job import Job
from trainer.reporting.timelines import Timelines
from trainer.roles import attempts
from trainer.roles.preparation import open_job
from trainer.sessions import LOOPS

_log = logging.getLogger(__name__)
_IDLE_SECS = 0.1


class Worker:
    def __init__(self, member: Member, runtime: attempts.Runtime) -> None:
        self._member = member
        self._runtime = runtime
        self._master = member.topology.master
        self._attempts = attempts.Attempts(member, runtime)
        self._lock_step: bool = runtime.rule.lock_step
        self._master_seen = time.monotonic()

    def run(self) -> None:
        member = self._member
        member.wait_for(functools.partial(unprepared, member))
        job = self._open_job()
        while True:
            member.heartbeat.announce(state="waiting", generation=0)
            member.wait_for(self._unready)
            generation = self._generation
            if generation.fingerprint != job.fingerprint:
                job = self._open_job()
            if generation.fingerprint != job.fingerprint:
                raise ConfigError(
                    f"{member.topology.task} and the master differ in their model, optimizer, "
                    "mode or data. Give every task the same config and the same files."
                )
            member.heartbeat.announce(state="joining", generation=generation.id)
            try:
                self._attempts.run(
                    functools.partial(self._follow, job, generation),
                    functools.partial(self._trouble, generation),
                    lambda: self._lock_step and member.master_needs_me(),
                )
            except Interrupted as reason:
                member.heartbeat.announce(abandoned=generation.id)
                self._attempts.recover(reason)

    def _open_job(self) -> Job:
        member = self._member
        member.heartbeat.announce(state="preparing")
        record = member.run_dir.require_record()
        return self._attempts.run(
            lambda _: open_job(member.topology, member.settings, self._runtime.towers, record),
            lambda: None,
        )

    def _unready(self) -> dict[TaskSpec, str]:
        """Empty once there is a generation to join, which is then `_generation`."""
        member = self._member
        needs = self._runtime.rule.needs(member.topology)
        if reasons := member.absent(needs):
            return reasons
        master, own = member.peers.beat(self._master), member.heartbeat.beat
        generation = Generation.read(member.run_dir)
        if (
            master is None
            or generation is None
            or not generation.id == master.generation == master.opened
            or attempts.missing_member(member, generation.members, needs)
            or (self._lock_step and generation.members.get(own.task) != own.incarnation)
            or (self._lock_step and generation.id == own.abandoned)
        ):
            return {self._master: f"is {master.state if master else 'starting'}"}
        self._generation = generation
        return {}

    def _trouble(self, generation: Generation) -> str | None:
        member = self._member
        master = member.peers.beat(self._master)
        if master:
            self._master_seen = time.monotonic()
            if not master.generation and master.state in ("finishing", "evaluating"):
                return None
            if master.generation not in (0, generation.id) and master.generation == master.opened:
                return "The master has begun a new generation."
            if self._lock_step and master.generation != generation.id:
                return "The master has paused training."
        needs = self._runtime.rule.needs(member.topology)
        if not self._lock_step:
            # It trains on without the master, for as long as a restart may take.
            away = time.monotonic() - self._master_seen
            needs = needs if away > member.settings.peer_timeout_secs else member.topology.ps
        return attempts.missing_member(member, generation.members, needs)

    def _follow(self, job: Job, generation: Generation, work: Work[None]) -> None:
        member, runtime, settings = self._member, self._runtime, job.settings
        with runtime.graph(settings.seed):
            updates = runtime.rule(job, generation.id)
            if updates.holds_weights:
                catalog = Catalog(member.run_dir.path, runtime.config)
                updates.prepare_restore(catalog.open(generation.checkpoint_step, verify=False))

            def begin(session: Any) -> None:
                work.use(session)
                updates.join(session, generation)

            with LOOPS[settings.loop](runtime.target, runtime.config, begin) as driver:
                _log.info("Training from step %s.", f"{updates.step:,}")
                task = member.topology.task
                observers = [
                    Timelines(settings.trace_steps, updates.step, member.run_dir, task, None),
                    attempts.StepHooks(member, updates, work, member.verdicts.request_stop),
                ]
                attempts.take_steps(updates, driver, observers, lambda: updates.plan.last_step)
                # Peers may still be receiving from this session.
                while True:
                    work.check()
                    time.sleep(_IDLE_SECS)


def unprepared(member: Member) -> dict[TaskSpec, str]:
    """Empty once the run's record is the one that the master will use."""
    master = member.topology.master
    beat = member.peers.beat(master)
    return (
        member.absent([master])
        if beat is None
        else {}
        if beat.prepared
        else {master: "is preparing"}
    )
