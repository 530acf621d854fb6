"""A worker other than the master: trains in each generation that the master announces."""

import functools
import logging
import time

from trainer.base.graphs import Session
from trainer.checkpoints.catalog import Catalog
from trainer.cluster.topology import TaskSpec
from trainer.coordination.cancellable import CancellableThread, Interrupted
from trainer.coordination.generation import Generation
from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import TaskPresence
from trainer.errors import ConfigError
from trainer.loop.session_hooks import SessionHooks
from trainer.loop.sessions import LOOPS
from trainer.loop.step_hooks import StepHooks
from trainer.loop.steps import train
from trainer.loop.timelines import Timelines
from trainer.roles.preparation import agreed_record, resume_job
from trainer.roles.recovery import FaultRecovery
from trainer.roles.runtime import Runtime
from trainer.run.job import Job

_log = logging.getLogger(__name__)
_IDLE_SECS = 0.1


class Worker:
    def __init__(self, presence: TaskPresence, runtime: Runtime) -> None:
        self._presence = presence
        self._runtime = runtime
        self._master = presence.topology.master
        self._recovery = FaultRecovery(presence, runtime.mode)
        self._mode = runtime.mode

    def run(self) -> None:
        presence = self._presence
        job = self._open_job()
        while True:
            presence.heartbeat.announce(state=TaskState.WAITING, generation=0)
            presence.wait_for(self._unready)
            generation = self._generation
            if generation.fingerprint != job.fingerprint:
                job = self._open_job()
            if generation.fingerprint != job.fingerprint:
                raise ConfigError(
                    f"{presence.topology.task} and the master differ in their model, optimizer, "
                    "mode or data. Give every task the same config and the same files."
                )
            presence.heartbeat.announce(state=TaskState.JOINING, generation=generation.id)
            try:
                self._recovery.attempt(
                    functools.partial(self._follow, job, generation),
                    functools.partial(self._trouble, generation),
                    functools.partial(self._mode.stays_for_save, presence),
                )
            except Interrupted as reason:
                presence.heartbeat.announce(abandoned=generation.id)
                self._recovery.recover(reason)

    def _open_job(self) -> Job:
        presence = self._presence
        record = agreed_record(presence)
        presence.heartbeat.announce(state=TaskState.PREPARING)
        return self._recovery.attempt(
            lambda _: resume_job(
                presence.topology, presence.settings, self._runtime.towers, record
            ),
        )

    def _unready(self) -> dict[TaskSpec, str]:
        """Empty once there is a generation to join, which is then `_generation`."""
        presence = self._presence
        needs = self._mode.needs()
        if reasons := presence.absent(needs):
            return reasons
        master = presence.peers.beat(self._master)
        generation = Generation.read(presence.run_dir)
        if (
            master is None
            or generation is None
            or not generation.id == master.generation == master.opened
            or presence.peers.missing(generation.members, needs)
            or not self._mode.may_join(presence, generation)
        ):
            return {self._master: f"is {master.state if master else 'starting'}"}
        self._generation = generation
        return {}

    def _trouble(self, generation: Generation) -> str | None:
        presence = self._presence
        master = presence.peers.beat(self._master)
        if master:
            if not master.generation and master.state in (
                TaskState.FINISHING,
                TaskState.EVALUATING,
            ):
                return None
            if master.generation not in (0, generation.id) and master.generation == master.opened:
                return "The master has begun a new generation."
        return self._mode.trouble(presence, generation)

    def _follow(self, job: Job, generation: Generation, work: CancellableThread[None]) -> None:
        presence, runtime, settings = self._presence, self._runtime, job.settings
        with runtime.graph(settings.seed):
            updates = runtime.mode.build(job, generation)
            hooks = SessionHooks(updates)
            catalog = Catalog(presence.run_dir.path, runtime.config)
            updates.prepare_restore(lambda: catalog.open(generation.checkpoint_step, verify=False))

            def begin(session: Session) -> None:
                work.use(session)
                updates.join(session, generation)

            with LOOPS[settings.loop](runtime.target, runtime.config, begin) as driver:
                _log.info("Training from step %s.", f"{updates.step:,}")
                task = presence.topology.task
                session, stop = driver.run(lambda session: session), presence.verdicts.request_stop
                observers = [
                    Timelines(settings.trace_steps, updates.step, presence.run_dir, task, None),
                    StepHooks(presence, updates, work.check, stop),
                    *hooks.start(session, updates.step, stop),
                ]
                train(updates, driver, observers, lambda: updates.plan.last_step)
                hooks.end()
                # Peers may still be receiving from this session.
                while True:
                    work.check()
                    time.sleep(_IDLE_SECS)
