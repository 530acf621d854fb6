"""Judges other tasks by their heartbeats, and by whether their ports answer."""

import functools
import math
import socket
import threading
import time
from collections.abc import Mapping, Sequence

from trainer import storage
from trainer.cluster.topology import TaskSpec, Topology, split_address
from trainer.coordination.heartbeat import Beat, read_beat
from trainer.errors import ConfigError
from trainer.run.directory import RunDir, StateFolder

_CONNECT_SECS = 2.0
_HEALTHY_PROBE_SECS = 0.5
_FAILING_PROBE_SECS = 0.1


class _Probe:
    """Connects to a port again and again. A refusal shows a death long before silence would."""

    def __init__(self, address: str, patience: float) -> None:
        self.address, self.closed = address, threading.Event()
        self.problem: str | None = "has not answered yet"
        self.first_answer: float | None = None
        arguments = (split_address(address), patience, self.closed)
        threading.Thread(target=self._run, args=arguments, name="probe", daemon=True).start()

    def _run(self, address: tuple[str, int], patience: float, closed: threading.Event) -> None:
        failing_since = None
        while not closed.is_set():
            began = time.monotonic()
            try:
                with socket.create_connection(address, min(_CONNECT_SECS, patience)) as link:
                    # With nobody listening, Linux can connect a local socket to itself.
                    if link.getsockname() == link.getpeername():
                        raise ConnectionRefusedError
                self.problem, failing_since = None, None
                self.first_answer = self.first_answer or began
            except ConnectionRefusedError:
                self.problem = "refuses connections"
            except OSError as error:
                failing_since = failing_since or began
                if self.problem or time.monotonic() - failing_since > patience:
                    self.problem = f"cannot be reached ({error.strerror or error})"
            closed.wait(_FAILING_PROBE_SECS if self.problem else _HEALTHY_PROBE_SECS)


class Peers:
    """Follows the heartbeats of `followed`, and also probes the ports of `probed`.

    One that `finds_workers` also follows any other worker that has announced itself in the run's
    directory. If it `probes_found`, it probes the ports that those name.
    """

    def __init__(
        self,
        topology: Topology,
        run_dir: RunDir,
        patience: float,
        probed: Sequence[TaskSpec],
        followed: Sequence[TaskSpec],
        *,
        finds_workers: bool = False,
        probes_found: bool = False,
    ) -> None:
        self._topology = topology
        self._run_dir = run_dir
        self._patience = patience
        self._finds_workers, self._probes_found = finds_workers, probes_found
        self.tasks = list(dict.fromkeys([*probed, *followed]))
        self._probed = [task for task in probed if task in topology.addresses]
        self._beats: dict[TaskSpec, Beat] = {}
        self._heard: dict[TaskSpec, float] = {}
        self._probes = {task: _Probe(topology.addresses[task], patience) for task in self._probed}

    def close(self) -> None:
        for probe in self._probes.values():
            probe.closed.set()

    def refresh(self) -> None:
        if self._finds_workers:
            names = (name.partition("-") for name in self._run_dir.keys(StateFolder.TASKS))
            found = {
                TaskSpec(job, int(n)) for job, _, n in names if job == "worker" and n.isdecimal()
            }
            self.tasks = [*self.tasks, *sorted(found - {self._topology.task, *self.tasks})]
        read = functools.partial(read_beat, self._run_dir)
        beats = storage.for_each(self._run_dir.path, read, self.tasks)
        for task, beat in zip(self.tasks, beats, strict=True):
            if beat and self._topology.shares_job(beat.cluster, task):
                # A file may be left from an earlier job, so only a change shows life.
                if self._beats.get(task, beat) != beat:
                    self._heard[task] = time.monotonic()
                self._beats[task] = beat
                if self._probes_found and task.type == "worker" and task not in self._probed:
                    self._follow_port(task, beat)

    def _follow_port(self, task: TaskSpec, beat: Beat) -> None:
        """Probes the port that a worker names, for as long as its heartbeat goes on."""
        is_heard = time.monotonic() - self._heard.get(task, -math.inf) < self._patience
        address = beat.address if is_heard and beat.code is None else ""
        if task in self._probes and self._probes[task].address != address:
            self._probes.pop(task).closed.set()
        if address and task not in self._probes:
            self._probes[task] = _Probe(address, self._patience)

    def was_heard(self, task: TaskSpec) -> bool:
        return task in self._heard

    def beat(self, task: TaskSpec) -> Beat | None:
        """The heartbeat of a task that is alive and in reach."""
        return None if self.problem(task) else self._beats[task]

    def problem(self, task: TaskSpec) -> str | None:
        """The end of a sentence that says why a task cannot be counted on."""
        beat, probe = self._beats.get(task), self._probes.get(task)
        unreachable = probe and probe.problem
        if beat is None or task not in self._heard:
            if beat and probe and not unreachable:
                return "has an open port but no heartbeat, as if frozen"
            return unreachable or "has not started"
        if beat.code is not None:
            return f"exited with code {beat.code}"
        if unreachable:
            return unreachable
        if time.monotonic() - self._heard[task] > self._patience:
            return f"has been silent for over {self._patience:g} s"
        return "is starting" if probe and not beat.serving else None

    def missing(self, members: Mapping[str, str], tasks: Sequence[TaskSpec]) -> str | None:
        """Why one of `tasks` can no longer play its part in a generation of these members."""
        for task in tasks:
            if problem := self.problem(task):
                return f"{self._topology.name(task)} {problem}."
            if self._beats[task].incarnation != members.get(str(task)):
                return f"{self._topology.name(task)} has restarted."
        return None

    def check_shared(self) -> None:
        """A task writes its heartbeat before it opens its port."""
        for task in self._probed:
            since = self._probes[task].first_answer
            if since and task not in self._beats and time.monotonic() - since > self._patience:
                raise ConfigError(
                    f"{self._topology.name(task)} answered, but has written nothing to "
                    f"{self._run_dir.path}. The train_dir must be shared: give every task the "
                    "same folder on common storage, and the same list of hosts."
                )
