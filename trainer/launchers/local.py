"""Runs a whole cluster on this machine, and does for it what a scheduler would."""

import contextlib
import dataclasses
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
from trainer.coordination import claim
from trainer.coordination.heartbeat import Beat, TaskState, period_secs, read_beat, read_beats
from trainer.errors import ConfigError, PeerLost, Stopped, TrainerError
from trainer.launchers import command
from trainer.launchers.children import Child, Main, reserve_port
from trainer.run.directory import RunDir, StateFile
from trainer.run.failure import Failure
from trainer.run.progress import LINE_PREFIX, Display, Progress, Stall

_log = logging.getLogger(__name__)
_POLL_SECS = 0.05
_END_SECS = 10.0
_STOP_SECS = 600.0
# A task has no heartbeat while it imports the user's modules.
_FIRST_BEAT_SECS = 120.0


@dataclasses.dataclass
class _Slot:
    task: TaskSpec
    address: str | None
    log: str
    child: Child | None = None
    stall: Stall = Stall()  # noqa: RUF009
    beat: Beat | None = None
    silent_secs: float = 0.0

    @property
    def code(self) -> int | None:
        return self.child.poll() if self.child else 0


class LocalCluster:
    """`load_main` imports what a task needs, and gives the function that a forked task calls."""

    def __init__(
        self, spec: command.JobSpec, max_restarts: int, load_main: Callable[[], Main]
    ) -> None:
        self._load_main = load_main
        self._spec = spec
        self._max_restarts = max_restarts
        self._run_dir = RunDir(spec.train_dir)
        self._launch = os.environ.get(LAUNCH_ID_VARIABLE) or uuid.uuid4().hex
        self._is_local = storage.is_local(spec.train_dir)
        self._fork = (
            sys.platform == "linux"
            and self._is_local
            and all(map(storage.is_local, spec.gin_files))
        )
        self._display = Display()
        self._signal = 0
        self._slots: list[_Slot] = []

    def run(self) -> int:
        with contextlib.ExitStack() as stack:
            stack.enter_context(claim.lock(self._run_dir, "launcher"))
            with storage.writing(self._run_dir.path):
                claim.refuse_if_alive(self._run_dir, read_beats(self._run_dir))
                self._make_slots(stack)
            self._main = self._load_main() if self._fork else None
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, self._catch)
            stack.callback(self._kill_all)
            for slot in self._slots:
                self._start(slot)
            _log.info("Started %d tasks. Their logs are in %s.", len(self._slots), self._logs)
            return self._supervise()

    def _make_slots(self, stack: contextlib.ExitStack) -> None:
        # A log is appended to, which an object store cannot do.
        self._logs = self._run_dir.join("logs") if self._is_local else tempfile.mkdtemp("-logs")
        storage.makedirs(self._logs)
        for job, count in self._spec.roles().items():
            for task in (TaskSpec(job, index) for index in range(count)):
                port = stack.enter_context(reserve_port()).getsockname()[1]
                address = None if job == "evaluator" else f"localhost:{port}"
                self._slots.append(_Slot(task, address, os.path.join(self._logs, f"{task}.log")))
        self._master_log = stack.enter_context(open(self._slots[0].log, "ab+"))  # noqa: SIM115

    def _start(self, slot: _Slot) -> None:
        workers, ps = (
            [str(s.address) for s in self._slots if s.task.type == job] for job in ("worker", "ps")
        )
        arguments = command.task_arguments(
            self._spec, slot.task.type, str(slot.task.index), workers, ps
        )
        environ = {**os.environ, LAUNCH_ID_VARIABLE: self._launch}
        # Each worker finds its own share, because this process must not start CUDA before it forks.
        environ[GPU_SHARERS_VARIABLE] = str(len(workers))
        with storage.writing(self._run_dir.path):
            slot.child = Child(str(slot.task), arguments, environ, slot.log, self._main)
            slot.beat, slot.silent_secs = None, 0.0
            listed = [
                {"job": s.task.type, "task": s.task.index, "pid": s.child.pid, "address": s.address}
                for s in self._slots
                if s.child
            ]
            if len(listed) == len(self._slots):
                storage.write_json(self._run_dir.join("tasks.json"), listed, durable=False)

    def _supervise(self) -> int:
        master, checked = self._slots[0], time.monotonic()
        while not self._signal:
            time.sleep(_POLL_SECS)
            self._relay()
            if master.code == 0:
                self._wind_down(_END_SECS)
                return 0
            for slot in self._slots:
                if slot.code is not None and 0 < slot.code < 128:
                    return self._fail(slot)
                # A task leaves a finished job at once, but the master may find work to redo.
                finished = self._run_dir.state(StateFile.FINISHED)
                if slot.code or (slot.code == 0 and not finished.read()):
                    self._restart(slot)
            if (secs := time.monotonic() - checked) > period_secs(self._run_dir):
                checked += secs
                # If this process was suspended, so were the tasks.
                self._kill_frozen(min(secs, 4 * period_secs(self._run_dir)))
                if (
                    self._display.is_terminal
                    and master.beat
                    and master.beat.state == TaskState.TRAINING
                ):
                    self._display.show(Progress.read(self._run_dir) or Progress())
        number = signal.SIGTERM if self._signal == signal.SIGHUP else self._signal
        for slot in self._slots:
            if slot.child:
                slot.child.send(number)
        self._wind_down(_END_SECS)
        if master.code == 0:
            return 0
        raise Stopped("The cluster has stopped. Run the same command to resume.", self._signal)

    def _restart(self, slot: _Slot) -> None:
        if slot.code:
            slot.stall = slot.stall.after_restart(self._run_dir)
        if slot.stall.restarts > self._max_restarts:
            code = slot.code
            for other in self._slots:
                if other.child:
                    other.child.send(signal.SIGTERM)
            self._wind_down(_END_SECS)
            raise PeerLost(
                f"{slot.task} exited with {code} after {self._max_restarts} restarts without "
                f"progress, which is all that --max_restarts allows. See {slot.log}, then run the "
                "same command to resume."
            )
        if slot.code:
            _log.info("%s exited with %d. Restarting it.", slot.task, slot.code)
        self._start(slot)

    def _fail(self, slot: _Slot) -> int:
        failure = Failure.read(self._run_dir)
        recorded = failure.message if failure and failure.launch == self._launch else None
        master = self._slots[0]
        # With no notice to read, the others would wait for the task that failed.
        self._wind_down(_END_SECS if recorded or slot is not master else 0, only=[master])
        if master.code is not None and 0 < master.code < 128:
            return master.code
        kind = ConfigError if slot.code == ConfigError.exit_code else TrainerError
        cause = recorded or _last_line(slot.log)
        raise kind(f"{slot.task} failed: {cause}\nIts log is {slot.log}.")

    def _kill_frozen(self, secs: float) -> None:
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
            if slot.silent_secs > limit:
                _log.warning("%s has been silent for %.0f s. Ending it.", slot.task, limit)
                slot.child.send(signal.SIGKILL)

    def _wind_down(self, secs: float, only: list[_Slot] | None = None) -> None:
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
            self._relay()
            self._kill_frozen(_POLL_SECS)
        self._relay()

    def _relay(self) -> None:
        """Shows the master's messages, since they are the job's."""
        while (line := self._master_log.readline()).endswith(b"\n"):
            text = line.decode(errors="replace").rstrip()
            if not (self._display.is_terminal and text.startswith(LINE_PREFIX)):
                _log.info("%s", text)
        self._master_log.seek(-len(line), os.SEEK_CUR)

    def _catch(self, number: int, frame: object) -> None:
        # A second Ctrl-C ends the wait for a last checkpoint.
        self._signal = signal.SIGTERM if self._signal == number == signal.SIGINT else number

    def _kill_all(self) -> None:
        self._display.close()
        for slot in self._slots:
            if slot.child:
                slot.child.send(signal.SIGKILL)
        deadline = time.monotonic() + _END_SECS
        while any(slot.code is None for slot in self._slots) and time.monotonic() < deadline:
            time.sleep(_POLL_SECS / 5)


def _last_line(path: str) -> str:
    if not storage.exists(path):
        return "its log has been deleted"
    lines = storage.read_bytes(path).decode(errors="replace").strip().splitlines()
    return lines[-1].removeprefix("Error: ") if lines else "it printed nothing"
