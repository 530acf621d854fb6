"""A task's identity, the cluster around it, and the single-master rule."""

import dataclasses
import ipaddress
import numbers
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from trainer.errors import ConfigError, suggestion

_MASTER_JOBS = ("master", "chief")
JOBS = (*_MASTER_JOBS, "worker", "ps", "evaluator")
Jobs: TypeAlias = Mapping[str, Sequence[str] | Mapping[int, str]]


@runtime_checkable
class _ClusterSpec(Protocol):
    def as_dict(self) -> Jobs: ...


Cluster: TypeAlias = _ClusterSpec | Jobs


@dataclasses.dataclass(frozen=True, order=True)
class TaskSpec:
    """One process of a cluster: its job (master, chief, worker, ps or evaluator) and index."""

    type: str
    index: int = 0

    def __post_init__(self) -> None:
        if self.type not in JOBS:
            raise ConfigError(
                f"The job is {self.type!r}. Give one of {', '.join(JOBS)}."
                + suggestion(str(self.type), JOBS)
            )
        index = self.index
        if isinstance(index, bool) or not isinstance(index, numbers.Integral) or index < 0:
            raise ConfigError(f"The task index is {index!r}. Give a whole number, 0 or more.")
        if self.type in _MASTER_JOBS and index != 0:
            raise ConfigError(
                f"A cluster has exactly one master, so {self.type} must be task 0, not {index}. "
                "Run the other training tasks as workers."
            )

    def __str__(self) -> str:
        return f"{self.type}-{self.index}"


EVALUATOR = TaskSpec("evaluator")


def cpu_of(task: TaskSpec) -> str:
    return f"{device_of(task)}/device:CPU:0"


def device_of(task: TaskSpec) -> str:
    return f"/job:{task.type}/task:{task.index}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = str(address).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536) or set(host) & set("/ "):
        raise ConfigError(
            f"The address {address!r} is not host:port. Write it like 10.0.0.5:2222, with a "
            "port from 1 to 65535."
        )
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Topology:
    """A validated cluster, as one of its tasks sees it.

    `workers` lists every training task, the master first. Without a cluster, it is this task.
    """

    def __init__(self, cluster: Cluster | None, task: TaskSpec) -> None:
        if not isinstance(task, TaskSpec):
            raise ConfigError(f"The task is {task!r}. Give one like TaskSpec('worker', 0).")
        self.task = task
        self.addresses = _addresses(cluster)
        self._check_single_master()
        self.task = task = self._as_listed(task)
        known = sorted(self.addresses) or [TaskSpec("worker") if task.type == "evaluator" else task]
        self.master = next((t for t in known if t.type in _MASTER_JOBS), TaskSpec("worker"))
        self.workers = [self.master, *(t for t in known if t.type == "worker" and t != self.master)]
        self.ps = [t for t in known if t.type == "ps"]
        self.is_master = task == self.master
        self.is_distributed = len(self.workers) + len(self.ps) > 1

    @property
    def identity(self) -> str:
        """A name for the cluster that all its tasks agree on. One process has none."""
        if not self.is_distributed:
            return ""
        return self.addresses.get(self.ps[0] if self.ps else self.master, "")

    def shares_job(self, identity: str, task: TaskSpec | None = None) -> bool:
        """Whether a task with that identity is in this job. An evaluator may know no cluster."""
        if self.task.type == "evaluator" and not self.identity:
            return True
        return identity == self.identity or bool(task and task.type == "evaluator" and not identity)

    def local_tasks(self) -> int:
        """How many of the cluster's tasks share this one's machine."""

        def machine(task: TaskSpec) -> str:
            host, _ = split_address(self.addresses[task])
            return "localhost" if is_loopback(host) else host.lower()

        if self.task not in self.addresses:
            return max(sum(machine(task) == "localhost" for task in self.addresses), 1)
        return sum(machine(task) == machine(self.task) for task in self.addresses)

    def jobs(self, *, with_evaluator: bool = False) -> dict[str, dict[int, str]]:
        """The cluster in the form that ClusterSpec takes. The evaluator runs no server."""
        jobs: dict[str, dict[int, str]] = {}
        for task, address in self.addresses.items():
            if with_evaluator or task.type != "evaluator":
                jobs.setdefault(task.type, {})[task.index] = address
        return jobs

    def name(self, task: TaskSpec) -> str:
        """A task and its address, for messages."""
        return f"{task} at {self.addresses[task]}" if task in self.addresses else str(task)

    def _check_single_master(self) -> None:
        masters = [t for t in self.addresses if t.type in _MASTER_JOBS]
        if len(masters) > 1:
            raise ConfigError(
                "A cluster has exactly one master, but this one has both a master and a chief. "
                "Keep one, and list the other as a worker."
            )
        workers = [t for t in self.addresses if t.type == "worker"]
        # A sparse list, as TFJob gives with dynamic workers, may leave the master out of view.
        in_view = 0 if self.task.type == "ps" and not workers else 1
        sparse = len(workers) == in_view and TaskSpec("ps") in self.addresses
        if self.addresses and not (masters or TaskSpec("worker") in workers or sparse):
            raise ConfigError(
                "A cluster has exactly one master, but this one has none. Add a master, or a "
                "worker 0."
            )
        if any(t.type == "evaluator" and t.index for t in (self.task, *self.addresses)):
            raise ConfigError("A cluster has at most one evaluator. Run it as task 0.")

    def _as_listed(self, task: TaskSpec) -> TaskSpec:
        """The task as the cluster names it. Refuses one that is not in the cluster."""
        if task.type == "evaluator" or task in self.addresses:
            return task
        if not self.addresses:
            if task.type == "ps" or task.index:
                raise ConfigError(
                    f"Task {task} needs a cluster. Give --worker_hosts and --ps_hosts, or "
                    "TF_CONFIG; or run the whole job as --job=worker --task=0."
                )
            return task
        # The two names of the master's job mean the same task.
        for master in map(TaskSpec, _MASTER_JOBS):
            if task.type in _MASTER_JOBS and master in self.addresses:
                return master
        raise ConfigError(
            f"Task {task} is not in the cluster, which has "
            f"{', '.join(map(str, sorted(self.addresses)))}. Correct the job or the index."
        )


def _addresses(cluster: Cluster | None) -> dict[TaskSpec, str]:
    """Each task's host:port, checked."""
    jobs = cluster.as_dict() if isinstance(cluster, _ClusterSpec) else cluster or {}
    if not isinstance(jobs, Mapping):
        raise ConfigError(f"The cluster is {cluster!r}. Give a tf.train.ClusterSpec, or None.")
    addresses: dict[TaskSpec, str] = {}
    owners: dict[tuple[str, int], TaskSpec] = {}
    for job, tasks in jobs.items():
        if not isinstance(tasks, Mapping | list | tuple):
            raise ConfigError(f"The cluster's {job} job is {tasks!r}. Give a list of host:port.")
        if job in _MASTER_JOBS and len(tasks) > 1:
            raise ConfigError(
                f"A cluster has exactly one master, but its {job} job has {len(tasks)} tasks. "
                "Keep one, and list the others as workers."
            )
        for index, address in tasks.items() if isinstance(tasks, Mapping) else enumerate(tasks):
            task = TaskSpec(job, int(index) if str(index).isdecimal() else index)
            host, port = split_address(address)
            owner = owners.setdefault(("127.0.0.1" if host == "localhost" else host, port), task)
            if owner != task:
                raise ConfigError(
                    f"{owner} and {task} have the same address, {address}. Give each task a "
                    "port of its own."
                )
            addresses[task] = address
    return addresses
