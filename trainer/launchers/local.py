"""Runs a whole cluster on this machine, and does for it what a scheduler would."""

import contextlib
import dataclasses
import functools
import logging
import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable

from trainer import storage
from trainer.cluster.restarts import GPU_SHARERS_VARIABLE, LAUNCH_ID_VARIABLE
from trainer.cluster.topology import TaskSpec
from trainer.coordination import claim, fitting
from trainer.coordination.heartbeat import Beat, TaskState, period_secs, read_beat, read_beats
from trainer.errors import ConfigError, Held, PeerLost, Stopped, TrainerError
from trainer.launchers import scaling
from trainer.launchers.children import Child, Main, reserve_port
from trainer.launchers.job_spec import JobSpec
from trainer.run.directory import RunDir, StateFile, StateFolder
from trainer.run.failure import Failure
from trainer.run.progress import LINE_PREFIX, Display, Progress, Stall

_log = logging.getLogger(__name__)
_FINISHED_CODES = (0, Held.exit_code)
_POLL_SECS = 0.05
_END_SECS = 10.0
_STOP_SECS = 600.0
# A task has no heartbeat while it imports the user's modules.
_FIRST_BEAT_SECS = 120.0


@dataclasses.dataclass
class Slot:
    """One task of the cluster, and the process that runs it at present."""

    task: TaskSpec
    address: str | None
    log: str
    child: Child | None = None
    stall: Stall = Stall()  # noqa: RUF009
    beat: Beat | None = None
    silent_secs: float = 0.0

    @property
    def code(self) -> int | None:
        """The exit code, or None while it runs."""
        return self.child.poll() if self.child else 0

    @property
    def has_failed(self) -> bool:
        """Whether it has exited with a code that no restart would mend."""
        return self.code is not None and self.code < 128 and self.code not in _FINISHED_CODES


class LocalCluster:
    """Starts a job's tasks, and restarts those that die or freeze until the job ends.

    `load_main` imports what a task needs, and gives the function that a forked task calls.
    """

    def __init__(
        self,
        spec: JobSpec,
        max_restarts: int,
        load_main: Callable[[], Main],
        run_dir: RunDir,
    ) -> None:
        self._load_main = functools.cache(load_main)
        self._spec = spec
        self._max_restarts = max_restarts
        self._run_dir = run_dir
        self._launch = os.environ.get(LAUNCH_ID_VARIABLE) or uuid.uuid4().hex
        self._is_local = storage.is_local(run_dir.path)
        # TensorFlow's own file layer starts threads, which a fork would lose.
        paths = [run_dir.path, *spec.gin_files]
        self._fork = sys.platform == "linux" and all(
            storage.is_local(path) or storage.is_on_s3(path) for path in paths
        )
        self._display = Display()
        self._resources = contextlib.ExitStack()
        self._signal = 0
        self._slots: list[Slot] = []

    def run(self) -> int:
        with self._resources as stack:
            stack.enter_context(claim.lock(self._run_dir, "launcher"))
            with storage.writing(self._run_dir.path):
                claim.refuse_if_alive(self._run_dir, read_beats(self._run_dir))
                scaling.request_file(self._run_dir).remove()
                self._make_slots()
            self._main_of(self._slots[0])
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, self._catch)
            stack.callback(self._kill_all)
            for slot in self._slots:
                self._start(slot)
            self._list_tasks()
            self._announce()
            return self._supervise()

    def _announce(self) -> None:
        _log.info("Started %d tasks. Their logs are in %s.", len(self._slots), self._logs)

    def _make_slots(self) -> None:
        # A log is appended to, which an object store cannot do.
        self._logs = self._run_dir.join("logs") if self._is_local else tempfile.mkdtemp("-logs")
        storage.makedirs(self._logs)
        self._slots = [*map(self._new_slot, self._spec.tasks())]
        log = open(self._slots[0].log, "ab+")  # noqa: SIM115
        self._master_log = self._resources.enter_context(log)

    def _new_slot(self, task: TaskSpec) -> Slot:
        port = self._resources.enter_context(reserve_port()).getsockname()[1]
        address = None if task.type == "evaluator" else f"localhost:{port}"
        return Slot(task, address, os.path.join(self._logs, f"{task}.log"))

    def _follow_request(self) -> None:
        """Adds or removes workers, if `scale` has asked for that."""
        request, master = scaling.request_file(self._run_dir), self._slots[0].beat
        count = request.read(patient=False) if master else None
        if not (master and count):
            return
        request.remove()
        workers = [slot for slot in self._slots if slot.task.type == "worker"]
        _log.info("Going from %d to %d workers.", len(workers), count)
        # Otherwise every worker must start again, to learn of the others.
        is_live = master.terms.takes_new_workers or count == len(workers)
        self._stop(workers[count:] if is_live else workers)
        for slot in workers[count:]:
            self._run_dir.entry(StateFolder.TASKS, slot.task).remove()
        self._spec = dataclasses.replace(self._spec, workers=count)
        kept = {slot.task: slot for slot in self._slots if slot.child}
        self._slots = [kept.get(task) or self._new_slot(task) for task in self._spec.tasks()]
        for slot in self._slots:
            if not slot.child:
                self._start(slot)
        self._list_tasks()

    def _stop(self, slots: list[Slot]) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL) if slots else ():
            for child in filter(None, (slot.child for slot in slots)):
                child.send(number)
            self._await_exits(_END_SECS, only=slots)

    def _is_refused_alone(self, slot: Slot) -> bool:
        """Whether a task could not join a job that trains, and that can go on without it."""
        master, failure = self._slots[0].beat, Failure.read(self._run_dir)
        is_healthy = master and master.trained and not (failure and failure.launch == self._launch)
        is_refused = slot.code == ConfigError.exit_code
        return bool(is_healthy and is_refused) and fitting.goes_on_without(slot.task, master)

    def _start(self, slot: Slot) -> None:
        addresses = {each.task: str(each.address) for each in self._slots}
        arguments = self._spec.task_arguments(
            slot.task.type, slot.task.index, addresses.__getitem__
        )
        with storage.writing(self._run_dir.path):
            log = self._log_of(slot)
            slot.child = Child(str(slot.task), arguments, self._environ(), log, self._main_of(slot))
            slot.beat, slot.silent_secs = None, 0.0

    def _main_of(self, slot: Slot) -> Main | None:
        return self._load_main() if self._fork else None

    def _environ(self) -> dict[str, str]:
        # Each worker finds its own share, because this process must not start CUDA before it forks.
        sharers = {GPU_SHARERS_VARIABLE: str(self._spec.workers)}
        return {**os.environ, LAUNCH_ID_VARIABLE: self._launch, **sharers}

    def _log_of(self, slot: Slot) -> str | None:
        return slot.log

    def _list_tasks(self) -> None:
        listed = [
            {"job": s.task.type, "task": s.task.index, "pid": s.child.pid, "address": s.address}
            for s in self._slots
            if s.child
        ]
        with storage.writing(self._run_dir.path):
            storage.write_json(self._run_dir.join("tasks.json"), listed, durable=False)

    def _supervise(self) -> int:
        master, checked = self._slots[0], time.monotonic()
        while not self._signal:
            time.sleep(_POLL_SECS)
            self._relay_master_log()
            if master.code in _FINISHED_CODES:
                return self._conclude(master.code)
            for slot in (slot for slot in self._slots if slot.child):
                if slot.has_failed and self._is_refused_alone(slot):
                    _log.warning("Going on without %s: %s", slot.task, _last_line(slot.log))
                    slot.child = None
                    self._list_tasks()
                elif slot.has_failed:
                    return self._fail(slot)
                elif (slot.code or 0) >= 128 or (slot.code == 0 and self._is_needed_again()):
                    self._restart(slot)
            secs = time.monotonic() - checked
            if secs > period_secs(self._run_dir):
                checked += secs
                # If this process was suspended, so were the tasks.
                self._kill_frozen(min(secs, 4 * period_secs(self._run_dir)))
                self._show_progress()
                with storage.writing(self._run_dir.path):
                    self._follow_request()
        self._signal_all(signal.SIGTERM if self._signal == signal.SIGHUP else self._signal)
        self._await_exits(_END_SECS)
        if master.code in _FINISHED_CODES:
            return master.code
        raise Stopped("The cluster has stopped. Run the same command to resume.", self._signal)

    def _conclude(self, code: int) -> int:
        """Gives the job's exit code, once the master has finished with this one."""
        self._await_exits(_END_SECS)
        return code

    def _is_needed_again(self) -> bool:
        """A task leaves a finished job at once, but the master may find work to redo."""
        return not self._run_dir.state(StateFile.FINISHED).read()

    def _show_progress(self) -> None:
        beat = self._slots[0].beat
        if beat and beat.state == TaskState.TRAINING and self._display.is_terminal:
            self._display.show(Progress.read(self._run_dir) or Progress())

    def _restart(self, slot: Slot) -> None:
        if slot.code:
            slot.stall = slot.stall.after_restart(self._run_dir)
        if slot.stall.restarts > self._max_restarts:
            self._signal_all(signal.SIGTERM)
            self._await_exits(_END_SECS)
            raise PeerLost(
                f"{slot.task} exited with {slot.code} after {self._max_restarts} restarts without "
                f"progress, which is all that --max_restarts allows. See {slot.log}, then run the "
                "same command to resume."
            )
        if slot.code:
            _log.info("%s exited with %d. Restarting it.", slot.task, slot.code)
        self._start(slot)
        self._list_tasks()

    def _fail(self, slot: Slot) -> int:
        """Ends the job after a task has failed. The master's own report comes first."""
        failure = Failure.read(self._run_dir)
        recorded = failure.message if failure and failure.launch == self._launch else None
        master = self._slots[0]
        # With no notice to read, the others would wait for the task that failed.
        self._await_exits(_END_SECS if recorded or slot is not master else 0, only=[master])
        if master.code and master.has_failed:
            return master.code
        kind = ConfigError if slot.code == ConfigError.exit_code else TrainerError
        cause = recorded or _last_line(slot.log)
        raise kind(f"{slot.task} failed: {cause}\nIts log is {slot.log}.")

    def _kill_frozen(self, secs: float) -> None:
        """Kills each task whose heartbeat has stopped. `secs` have passed since the last look."""
        for slot in self._slots:
            if not slot.child or slot.code is not None:
                continue
            beat = read_beat(self._run_dir, slot.task)
            beat = beat if beat and beat.pid == slot.child.pid else None
            slot.silent_secs = slot.silent_secs + secs if beat == slot.beat else 0.0
            slot.beat = beat
            known = [s.beat.patience for s in self._slots if s.beat]
            limit = beat.patience if beat else _FIRST_BEAT_SECS
            if not beat and known and slot.child.is_stopped():
                limit = known[0]
            if slot.silent_secs > limit and self._should_beat(slot):
                _log.warning("%s has been silent for %.0f s. Ending it.", slot.task, limit)
                slot.child.send(signal.SIGKILL)

    def _should_beat(self, slot: Slot) -> bool:
        return True

    def _await_exits(self, secs: float, only: list[Slot] | None = None) -> None:
        """Waits for tasks to exit, and for longer while the master is saving."""
        began, signalled, master = time.monotonic(), self._signal, self._slots[0]
        while any(slot.code is None for slot in only or self._slots) and self._signal == signalled:
            beat = read_beat(self._run_dir, master.task)
            saving = (
                master.code is None and beat and (beat.state == TaskState.SAVING or beat.leaving)
            )
            if time.monotonic() - began > (_STOP_SECS if saving else secs):
                break
            time.sleep(_POLL_SECS)
            self._relay_master_log()
            self._kill_frozen(_POLL_SECS)
        self._relay_master_log()

    def _relay_master_log(self) -> None:
        """Shows the master's messages, since they are the job's."""
        for line in iter(self._master_log.readline, b""):
            if not line.endswith(b"\n"):
                self._master_log.seek(-len(line), os.SEEK_CUR)
                return
            text = line.decode(errors="replace").rstrip()
            if not (self._display.is_terminal and text.startswith(LINE_PREFIX)):
                _log.info("%s", text)

    def _catch(self, number: int, frame: object) -> None:
        # A second Ctrl-C ends the wait for a last checkpoint.
        self._signal = signal.SIGTERM if self._signal == number == signal.SIGINT else number

    def _signal_all(self, number: int) -> None:
        for slot in self._slots:
            if slot.child:
                slot.child.send(number)

    def _kill_all(self) -> None:
        self._display.close()
        self._signal_all(signal.SIGKILL)
        deadline = time.monotonic() + _END_SECS
        while any(slot.code is None for slot in self._slots) and time.monotonic() < deadline:
            time.sleep(_POLL_SECS / 5)


def _last_line(path: str) -> str:
    if not storage.exists(path):
        return "its log has been deleted"
    lines = storage.read_bytes(path).decode(errors="replace").strip().splitlines()
    return lines[-1].removeprefix("Error: ") if lines else "it printed nothing"
