"""A worker other than the master: trains in each generation that the master announces."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator

from trainer import storage
from trainer.base.calls import finish_graph, open_session
from trainer.base.threads import CancellableThread, Interrupted, apart
from trainer.checkpoints.catalog import Catalog
from trainer.cluster.topology import TaskSpec
from trainer.coordination.generation import Generation
from trainer.coordination.heartbeat import TaskState, period_secs
from trainer.coordination.presence import TaskPresence
from trainer.errors import ConfigError, DataError
from trainer.loop.session_hooks import SessionHooks
from trainer.loop.sessions import LOOPS
from trainer.loop.step_hooks import StepHooks
from trainer.loop.steps import train
from trainer.loop.timelines import Timelines
from trainer.pipeline.feeder import PartRows
from trainer.roles.extension import Controls
from trainer.roles.preparation import agreed_record, resume_job
from trainer.roles.recovery import FaultRecovery
from trainer.roles.runtime import Runtime
from trainer.run.computation import differences
from trainer.run.directory import StateFile
from trainer.run.job import Job
from trainer.sources.identity import Gone

_log = logging.getLogger(__name__)


class Worker:
    def __init__(self, presence: TaskPresence, runtime: Runtime) -> None:
        self._presence = presence
        self._runtime = runtime
        self._master = presence.topology.master
        self._recovery = FaultRecovery(presence, runtime.mode)
        self._mode = runtime.mode
        self._has_joined = False

    def run(self) -> None:
        presence = self._presence
        job = self._open_job()
        while True:
            presence.heartbeat.announce(state=TaskState.WAITING, generation=0)
            presence.wait_for(self._unready)
            generation = self._generation
            if generation.fingerprint != job.fingerprint:
                job = self._open_job()
            self._check_agrees(job, generation)
            presence.heartbeat.announce(state=TaskState.JOINING, generation=generation.id)
            self._recovery.release_memory()
            try:
                self._recovery.attempt(
                    functools.partial(self._follow, job, generation),
                    functools.partial(self._trouble, generation),
                    # In an exact mode, the master cannot reach a checkpoint without this worker.
                    lambda: self._mode.is_exact and presence.master_needs_me(),
                )
            except Interrupted as reason:
                presence.heartbeat.announce(abandoned=generation.id)
                self._recovery.recover(reason, has_joined=self._has_joined)

    def _open_job(self) -> Job:
        presence = self._presence
        record = agreed_record(presence)
        presence.heartbeat.announce(state=TaskState.PREPARING)
        job = resume_job(presence.topology, presence.settings, self._runtime.towers, record)
        # Building the model takes a while, in which the job may end.
        self._recovery.attempt(lambda _: (job.layout, job.computation))
        return job

    def _unready(self) -> dict[TaskSpec, str]:
        """Says what this task waits for. If nothing, `_generation` is the one to join."""
        presence = self._presence
        needs = self._mode.needs()
        reasons = presence.absent(needs)
        if reasons:
            return reasons
        master = presence.peers.beat(self._master)
        generation = None
        if master and master.generation:
            is_open = master.generation == master.opened
            file = StateFile.GENERATION if is_open else StateFile.OPENING
            generation = Generation.read(presence.run_dir, file)
        if (
            master is None
            or generation is None
            or generation.id != master.generation
            or presence.peers.missing(generation.members, needs)
            or not self._mode.may_join(presence.heartbeat.beat, generation)
            or self._is_saved(generation)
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
        return self._mode.trouble(presence.peers, generation)

    def _check_agrees(self, job: Job, generation: Generation) -> None:
        """Refuses to train with a master that stores or computes anything differently."""
        found = differences(job.computation, generation.computation)
        if found:
            # A model that draws a constant each time it is built differs even from itself.
            unsteady = differences(job.computation, self._open_job().computation)
            found = {name: phrase for name, phrase in found.items() if name not in unsteady}
        if found:
            raise self._differs(", and in ".join(found.values()))
        if generation.fingerprint != job.fingerprint:
            raise self._differs("their model, optimizer, checkpoint settings or data")

    def _differs(self, what: str) -> ConfigError:
        return ConfigError(
            f"{self._presence.topology.task} and the master differ in {what}. Give every task the "
            "same config, code, library versions and files. To change a setting, restart every "
            "worker with it."
        )

    def _is_saved(self, generation: Generation) -> bool:
        """Whether its plan is trained for good, so that the files may be gone."""
        return self._presence.run_dir.saved_step() >= generation.plan.last_step

    def _open_part(self, job: Job, generation: Generation, work: CancellableThread[None]) -> bool:
        """Opens a plan's part. Returns False if the others have trained it, and it is gone."""

        def open_patiently() -> PartRows:
            # The master may see a new file before this host does.
            for _ in storage.pauses(storage.STALE_SECS):
                with contextlib.suppress(Gone):
                    return job.data.open(generation.part)
            return job.data.open(generation.part)

        try:
            rows = apart(open_patiently, work.check)
        except DataError:
            if self._is_saved(generation):
                return False
            raise
        if rows.source.is_weighted != generation.is_weighted:
            raise self._differs("whether rows have weights")
        return True

    def _follow(self, job: Job, generation: Generation, work: CancellableThread[None]) -> None:
        presence, runtime, settings = self._presence, self._runtime, job.settings
        if not self._open_part(job, generation, work):
            generation = self._with_part(job, self._once_open(generation, work), work)
        with runtime.graph(settings.seed):
            reservable = presence.least_reservable(runtime.mode.servers)
            placement = runtime.place(job.layout, generation, reservable)
            session = open_session(runtime.target, runtime.config, work.use)
            with contextlib.closing(session), contextlib.ExitStack() as stack:
                updates = runtime.mode.build(job, generation, placement)
                hooks = SessionHooks(updates)
                extension = runtime.extension and runtime.extension.build(updates)
                finish_graph(session)
                if self._is_opening(generation):
                    updates.prepare(session)
                generation = self._with_part(job, self._once_open(generation, work), work)
                if placement.restores:
                    catalog = Catalog(presence.run_dir.manifests())
                    placement.restore(session, catalog.open(generation.checkpoint_step))
                self._has_joined = True
                work.check()
                updates.join(generation)
                driver = stack.enter_context(LOOPS[settings.loop](session))
                _log.info("Training from step %s.", f"{updates.step:,}")
                task, stop = presence.topology.task, presence.job_status.request_stop
                observers = [
                    Timelines(settings.trace_steps, updates.step, presence.run_dir, task, None),
                    StepHooks(updates, presence.heartbeat, work.check, stop),
                    *hooks.start(session, updates.step, stop),
                    *([extension(Controls(session, stop))] if extension else []),
                ]
                # The session stays to the end, since peers may still be receiving from it.
                while True:
                    try:
                        train(updates, driver, observers, lambda: updates.plan.last_step)
                    except DataError as error:
                        if self._is_saved(generation):
                            raise Interrupted("The others have trained this part.") from error
                        raise
                    if generation.is_last_plan:
                        hooks.end()
                    generation = self._with_part(job, self._next_plan(generation, work), work)
                    updates.take_up(generation)

    def _is_opening(self, generation: Generation) -> bool:
        master = self._presence.peers.beat(self._master)
        return bool(master and master.generation == generation.id != master.opened)

    def _once_open(self, generation: Generation, work: CancellableThread[None]) -> Generation:
        """Waits until the master has the weights. Returns the generation with its present plan."""
        for _ in self._looks(work):
            if self._is_opening(generation):
                continue
            published = Generation.read(self._presence.run_dir)
            if published and published.id == generation.id:
                return published
            master = self._presence.peers.beat(self._master)
            if not master or master.opened != generation.id:
                break
        raise Interrupted("The master has paused training.")

    def _with_part(
        self, job: Job, generation: Generation, work: CancellableThread[None]
    ) -> Generation:
        """Opens the part of this plan, or of the first after it whose files are not gone."""
        while not self._open_part(job, generation, work):
            generation = self._next_plan(generation, work)
        return generation

    def _next_plan(self, generation: Generation, work: CancellableThread[None]) -> Generation:
        """Waits for the master to publish another plan. The generation or the job may end first."""
        self._presence.heartbeat.note(state=TaskState.IDLE)
        looks = (Generation.read(self._presence.run_dir) for _ in self._looks(work))
        return next(
            later
            for later in looks
            if later and later.id == generation.id and later.plan.follows(generation.plan)
        )

    def _looks(self, work: CancellableThread[None]) -> Iterator[None]:
        """Yields at once, and then after ever longer pauses, until the work is given up."""
        began, longest = time.monotonic(), period_secs(self._presence.run_dir)
        while True:
            work.check()
            yield
            time.sleep(min(max((time.monotonic() - began) / 10, longest / 50), longest))
