"""A task's presence in a job: its claim, its heartbeat, its signals and its waits."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from trainer import storage
from trainer.base import memory
from trainer.base.threads import CancellableThread, Interrupted
from trainer.cluster.firewall import Firewall
from trainer.cluster.restarts import MAX_RESTARTS_VARIABLE, check_restarts, replacement_secs
from trainer.cluster.topology import TaskSpec, Topology
from trainer.coordination import claim, fitting
from trainer.coordination.admission import Admission
from trainer.coordination.heartbeat import (
    Beat,
    Heartbeat,
    TaskState,
    Terms,
    period_secs,
    read_beat,
    read_beats,
    this_host,
)
from trainer.coordination.job_status import JobStatus
from trainer.coordination.ownership import Ownership
from trainer.coordination.peers import Peers
from trainer.errors import ConfigError, DataError, Held, PeerLost, Stopped, TrainerError
from trainer.run.directory import RunDir
from trainer.run.progress import Stall
from trainer.run.settings import Invocation, Settings
from trainer.storage import mounts

T = TypeVar("T")
_log = logging.getLogger(__name__)

_FIRST_NOTICE_SECS = 2.0
_NOTICE_SECS = 10.0
# How long a peer may take to get ready while it is alive, as when it decodes a large data set.
_BUSY_PEER_SECS = 6 * 3600.0
# How long a task that was told to stop waits for a step to end. The platform may cut that short.
STEP_SECS = 50.0
_STOP_WHILE_SAVING_SECS = 600.0
_ALLOW_HOSTS_ADVICE = (
    " A task's port admits only the job's hosts. If the network rewrites their addresses, give "
    "every task the rewritten ones, like --allow_hosts=10.1.0.0/16."
)


class Finished(Exception):
    """The master has finished the job."""


class TaskPresence:
    """One task as a member of its job. Other threads may only use `heartbeat` and read `peers`."""

    heartbeat: Heartbeat
    job_status: JobStatus
    peers: Peers

    def __init__(
        self,
        topology: Topology,
        settings: Settings,
        run_dir: RunDir,
        invocation: Invocation,
        terms: Terms,
    ) -> None:
        self.topology = topology
        self.settings = settings
        self.run_dir = run_dir
        self.invocation = invocation
        self._terms = terms
        self.signal = 0
        self._signalled = 0.0
        self._trimmed_at = 0
        self.is_hurried = False  # by a second SIGINT
        self._name = "master" if topology.is_master else str(topology.task)
        self.ownership = Ownership(run_dir, self._name)
        self._admission: Admission | None = None
        self._tick_secs = period_secs(run_dir) * 0.4
        # Each look at a bucket is a request, which is slow and is paid for.
        self._steady_secs = (
            self._tick_secs if storage.is_local(run_dir.path) else period_secs(run_dir)
        )
        self._next_tick = 0.0

    @contextlib.contextmanager
    def present(self, probed: Sequence[TaskSpec], followed: Sequence[TaskSpec]) -> Iterator[None]:
        """Joins the job. An error that a restart would not cure is passed on to every task."""
        topology = self.topology
        with self._catching_signals(), self._entered():
            patience = self.settings.peer_timeout_secs
            finds_workers = bool(self._terms.min_workers)
            self.peers = Peers(
                *(topology, self.run_dir, patience, probed, followed),
                finds_workers=finds_workers,
                probes_found=finds_workers,
            )
            code = 0
            try:
                restarts = self.heartbeat.beat.stall.restarts
                check_restarts(self.invocation.environ, topology.task, restarts)
                yield
            except Finished:
                pass
            except Held:
                code = Held.exit_code
                raise
            except BaseException as error:
                code = getattr(error, "exit_code", 1)
                # Losing the directory makes all sorts of things fail.
                self.ownership.check()
                if code < 128 and not self._fails_alone(error):
                    own = isinstance(error, TrainerError)
                    self.job_status.fail(code, str(error) if own else repr(error))
                raise
            finally:
                self.peers.close()
                self.heartbeat.end(code)
                if self._admission:
                    self._admission.close()

    def admit_peers(self, firewall: Firewall) -> None:
        """Keeps this task's port open to the job's other hosts, until it leaves the job."""
        patience = self.settings.peer_timeout_secs
        self._admission = Admission(firewall, self.topology, self.run_dir, self.heartbeat, patience)

    def tick(self) -> None:
        """Reads the news. Raises when the job has failed or, off the master, finished."""
        self.ownership.check()
        if self.signal and not self.heartbeat.beat.leaving:
            self.heartbeat.announce(leaving=True)
        if not self.topology.is_master and (
            self.job_status.finished_step() is not None or self.invocation.is_over()
        ):
            raise Finished
        self.job_status.check_failure()
        self.peers.refresh()
        self.peers.check_shared()
        if master := self._master_beat():
            fitting.check_fits(self.topology, master)
        if self._admission:
            self._admission.check()
        saved = (master or self.heartbeat.beat).saved
        if saved != self._trimmed_at:
            self._trimmed_at = saved
            memory.trim()

    def pause(self, *, is_steady: bool = False) -> None:
        """Sleeps until the next tick. That comes later for a task that waits for nothing."""
        time.sleep(self._steady_secs if is_steady else self._tick_secs)
        self.tick()

    def wait_for(self, missing: Callable[[], Mapping[TaskSpec, str]]) -> None:
        """Waits until nobody is `missing`, which gives the reason for each task that is."""
        began = all_alive = time.monotonic()
        notice = began + _FIRST_NOTICE_SECS
        limit = self.settings.startup_timeout_secs + replacement_secs(self.invocation.environ)
        self.tick()
        while reasons := missing():
            if self.signal:
                raise self.stopped()
            now = time.monotonic()
            if not any(self.peers.problem(task) for task in reasons):
                all_alive = now
            master = self._master_beat()
            if master and master.state == TaskState.IDLE:
                began, notice = now, now + _FIRST_NOTICE_SECS
            text = "; ".join(f"{self.topology.name(t)}, which {why}" for t, why in reasons.items())
            is_blocked = any("timed out" in why for why in reasons.values())
            advice = _ALLOW_HOSTS_ADVICE if is_blocked else ""
            if now - all_alive > limit or now - began > limit + _BUSY_PEER_SECS:
                message = f"Gave up after {now - began:.0f} s of waiting for {text}."
                self.job_status.check_old_failure(message)
                if self.job_status.is_finish_in_doubt():
                    _log.info("%s The job stays finished.", message)
                    raise Finished
                raise PeerLost(
                    f"{message} Start it, or raise Trainer.startup_timeout_secs.{advice}"
                )
            if now > notice:
                _log.info("Waiting for %s.%s", text, advice)
                notice = now + _NOTICE_SECS
            self.pause()

    def least_reservable(self, servers: Sequence[TaskSpec]) -> int:
        """The bytes of address space that the `servers` all have, or without any, this task."""
        beats = filter(None, map(self.peers.beat, servers))
        return min((beat.reservable for beat in beats), default=self.heartbeat.beat.reservable)

    def absent(self, tasks: Sequence[TaskSpec]) -> dict[TaskSpec, str]:
        """Gives the reason for each of these tasks that cannot be counted on."""
        problems = {task: self.peers.problem(task) for task in tasks}
        return {task: problem for task, problem in problems.items() if problem}

    def supervise(
        self,
        work: CancellableThread[T],
        trouble: Callable[[], str | None] = lambda: None,
        linger: Callable[[], bool] = lambda: False,
    ) -> T:
        """Waits for work, and gives it up on `trouble`, or on a signal unless told to `linger`."""
        try:
            while True:
                # By the clock, since many short pieces of work may follow one another.
                if time.monotonic() >= self._next_tick:
                    self._next_tick = time.monotonic() + self._steady_secs
                    self.tick()
                    reason = trouble()
                    if reason:
                        raise Interrupted(reason)
                    if self.signal and not linger():
                        raise self.stopped()
                if work.done.wait(self._next_tick - time.monotonic()):
                    return work.result()
        finally:
            work.cancel()

    def may_linger(self, saving: bool, step_secs: float = STEP_SECS) -> bool:
        """Whether there is still time, since this task began to leave, to wait for a checkpoint."""
        self._signalled = self._signalled or time.monotonic()
        limit = _STOP_WHILE_SAVING_SECS if saving else step_secs
        return time.monotonic() - self._signalled < limit

    def master_needs_me(self) -> bool:
        """Says whether a task that is leaving should stay until the master has saved."""
        master = self.peers.beat(self.topology.master)
        is_ps = self.topology.task.type == "ps"
        if not (master and (master.generation or (is_ps and master.unsaved))):
            return False
        return self.may_linger(saving=master.state == TaskState.SAVING)

    def watch_peers(self) -> None:
        """Sleeps briefly and reads the heartbeats, but ignores the job's end."""
        time.sleep(self._tick_secs)
        self.ownership.check()
        self.peers.refresh()

    def stopped(self, detail: str = "") -> Stopped:
        name = signal.Signals(self.signal).name
        return Stopped(f"Stopped by {name}{detail}. Run the same command to resume.", self.signal)

    def _fails_alone(self, error: BaseException) -> bool:
        """A task that is refused before it has trained is no reason to end a job that can go on.

        Data that fails a task of the job on its restart has changed, for the others too.
        """
        beat = self.heartbeat.beat
        is_misfit = isinstance(error, ConfigError) or (
            isinstance(error, DataError) and not beat.restarts
        )
        if not is_misfit or beat.trained or beat.is_master:
            return False
        master = read_beat(self.run_dir, self.topology.master)
        return fitting.goes_on_without(self.topology.task, master)

    def _master_beat(self) -> Beat | None:
        return None if self.topology.is_master else self.peers.beat(self.topology.master)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        topology, run_dir = self.topology, self.run_dir
        run_dir.check_format()
        restarts = MAX_RESTARTS_VARIABLE in self.invocation.environ
        patience = self.settings.peer_timeout_secs
        holder = claim.Holder(run_dir, self._name, patience, topology.identity, restarts)

        def outwait() -> bool:
            if self.signal:
                raise self.stopped()
            return holder.is_lost()

        with claim.lock(run_dir, self._name, outwait) as locked:
            rivals = [
                beat
                for beat in read_beats(run_dir)
                if (beat.task == str(topology.task) and not (locked and beat.has_lock))
                or not (beat.task.startswith("evaluator") or topology.shares_job(beat.cluster))
            ]
            claim.refuse_if_alive(run_dir, rivals)
            with self.ownership.taken():
                with storage.writing(run_dir.path):
                    if topology.is_master:
                        mounts.check(run_dir.path)
                    self.heartbeat = Heartbeat(run_dir, self._first_beat(locked))
                yield

    def _first_beat(self, locked: bool) -> Beat:
        topology, run_dir = self.topology, self.run_dir
        previous = read_beat(run_dir, topology.task)
        self.job_status = JobStatus(
            topology, self.settings.ending, run_dir, self.invocation, previous
        )
        restarts, stall = 0, Stall()
        if previous and not self.job_status.starts_over:
            restarts = previous.restarts + (not previous.ended_for_good)
            if previous.code == 128 + signal.SIGTERM:
                stall = previous.stall
            elif not previous.ended_for_good:
                stall = previous.stall.after_restart(run_dir)
        return Beat(
            task=str(topology.task),
            cluster=topology.identity,
            is_master=topology.is_master,
            incarnation=self.ownership.incarnation,
            pid=os.getpid(),
            host=this_host(),
            address=topology.addresses.get(topology.task, ""),
            train_dir=run_dir.path,
            patience=self.settings.peer_timeout_secs,
            has_lock=locked,
            terms=self._terms,
            reservable=memory.reservable(),
            restarts=restarts,
            stall=stall,
        )

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def catch(number: int, frame: object) -> None:
            if self.signal == number == signal.SIGINT and time.monotonic() - self._signalled > 1:
                self.is_hurried = True
                raise Stopped("Stopped by a second SIGINT, without waiting to save.", number)
            if not self.signal:
                self.signal, self._signalled = number, time.monotonic()

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, catch) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
