"""Judges other tasks by their heartbeats, and by whether their ports answer."""

import socket
import threading
import time
from collections.abc import Mapping, Sequence

from trainer.cluster.topology import TaskSpec, Topology, split_address
from trainer.coordination.heartbeat import Beat, read_beat
from trainer.errors import ConfigError
from trainer.run.directory import RunDir

_CONNECT_SECS = 2.0
_HEALTHY_PROBE_SECS = 0.5
_FAILING_PROBE_SECS = 0.1


class _Probe:
    """Connects to a port again and again. A refusal shows a death long before silence would."""

    def __init__(self, address: str, patience: float, closed: threading.Event) -> None:
        self.problem: str | None = "has not answered yet"
        self.first_answer: float | None = None
        arguments = (split_address(address), patience, closed)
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
    """Follows the heartbeats of `followed`, and also probes the ports of `probed`."""

    def __init__(
        self,
        topology: Topology,
        run_dir: RunDir,
        patience: float,
        probed: Sequence[TaskSpec],
        followed: Sequence[TaskSpec],
    ) -> None:
        self._topology = topology
        self._run_dir = run_dir
        self._patience = patience
        self._tasks = list(dict.fromkeys([*probed, *followed]))
        self._beats: dict[TaskSpec, Beat] = {}
        self._heard: dict[TaskSpec, float] = {}
        self._closed = threading.Event()
        self._probes = {
            task: _Probe(topology.addresses[task], patience, self._closed)
            for task in probed
            if task in topology.addresses
        }

    def close(self) -> None:
        self._closed.set()

    def refresh(self) -> None:
        for task in self._tasks:
            beat = read_beat(self._run_dir, task)
            if beat and self._topology.shares_job(beat.cluster, task):
                # A file may be left from an earlier job, so only a change shows life.
                if self._beats.get(task, beat) != beat:
                    self._heard[task] = time.monotonic()
                self._beats[task] = beat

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
        for task, probe in self._probes.items():
            since = probe.first_answer
            if since and task not in self._beats and time.monotonic() - since > self._patience:
                raise ConfigError(
                    f"{self._topology.name(task)} answered, but has written nothing to "
                    f"{self._run_dir.path}. The train_dir must be shared: give every task the "
                    "same folder on common storage, and the same list of hosts."
                )
