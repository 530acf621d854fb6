"""Finds the cluster, and this process's place in it: from flags, TF_CONFIG or Slurm."""

import json
import re
from collections.abc import Mapping
from typing import TypeVar

from trainer.cluster.topology import Jobs, TaskSpec
from trainer.errors import ConfigError

# Slurm numbers a step's tasks but gives them no roles, so these say how many are not workers.
SLURM_PS_VARIABLE = "TRAINER_SLURM_PS"
SLURM_EVALUATOR_VARIABLE = "TRAINER_SLURM_EVALUATOR"
SLURM_PORT_VARIABLE = "TRAINER_SLURM_PORT"
# The address of a worker that its list of hosts is too short for, with {task} for its index.
WORKER_ADDRESS_VARIABLE = "TRAINER_WORKER_ADDRESS"

# Below Linux's ephemeral ports, which any outgoing connection may take.
_SLURM_PORTS = range(20000, 32000, 32)
_MOST_NODES = 100_000
_EXAMPLE = '{"cluster": {"worker": ["host:2222"]}, "task": {"type": "worker", "index": 0}}'

T = TypeVar("T")


def discover(
    *,
    job: str | None,
    task: int | None,
    master_host: str | None,
    worker_hosts: str | None,
    ps_hosts: str | None,
    environ: Mapping[str, str],
) -> tuple[Jobs | None, TaskSpec]:
    """The cluster (None for a job in one process) and this task. `Topology` validates them."""
    lists = {"master": master_host, "worker": worker_hosts, "ps": ps_hosts}
    cluster = _without_empty_jobs({name: _split(hosts) for name, hosts in lists.items()})
    found_job, found_index = None, 0
    if not cluster or job is None or task is None:
        found, found_job, found_index = _from_tf_config(environ.get("TF_CONFIG", ""))
        if not (cluster or found or found_job):
            found, found_job, found_index = _from_slurm(environ)
        cluster = cluster or found
    if task is None:
        # An index means nothing in another job than the one it came with.
        task = found_index if job is None or found_job in (None, job) else 0
    spec = TaskSpec(job or found_job or "worker", task)
    pattern, workers = environ.get(WORKER_ADDRESS_VARIABLE), cluster.get("worker")
    if pattern and spec.type == "worker" and isinstance(workers, list) and task >= len(workers):
        own = pattern.replace("{task}", str(task))
        cluster = {**cluster, "worker": {**dict(enumerate(workers)), task: own}}
    return cluster or None, spec


def _split(hosts: str | None) -> list[str]:
    return [host.strip() for host in (hosts or "").split(",") if host.strip()]


def _without_empty_jobs(cluster: Jobs) -> Jobs:
    return {job: tasks for job, tasks in cluster.items() if tasks not in (None, [], {})}


def _from_tf_config(text: str) -> tuple[Jobs, str | None, int]:
    """The cluster, job and index in TF_CONFIG."""
    try:
        config = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"TF_CONFIG is not JSON ({error}). Write it like {_EXAMPLE}.") from None
    config = _field("value", config, dict, "an object")
    cluster = _without_empty_jobs(_field("cluster", config.get("cluster"), dict, "an object"))
    for job, tasks in cluster.items():
        addresses = list(tasks.values()) if isinstance(tasks, dict) else tasks
        if not isinstance(addresses, list) or not all(isinstance(a, str) for a in addresses):
            raise _wrong(f"cluster.{job}", tasks, "a list of host:port strings")
    task = _field("task", config.get("task"), dict, "an object")
    index = task.get("index")
    if isinstance(index, str) and index.isdecimal():
        index = int(index)
    return (
        cluster,
        _field("task.type", task.get("type"), str, "a job's name") or None,
        _field("task.index", index, int, "a whole number"),
    )


def _field(name: str, value: object, kind: type[T], wanted: str) -> T:
    """The value, or an empty one for a null, which is how Go writes a field that is unset."""
    if value is None:
        return kind()
    if type(value) is not kind:
        raise _wrong(name, value, wanted)
    return value


def _wrong(name: str, value: object, wanted: str) -> ConfigError:
    return ConfigError(
        f"TF_CONFIG's {name} is {json.dumps(value)[:80]}, but must be {wanted}. "
        f"Write TF_CONFIG like {_EXAMPLE}."
    )


def _from_slurm(environ: Mapping[str, str]) -> tuple[Jobs, str | None, int]:
    """The cluster, job and index in a Slurm step: workers, then ps tasks, then the evaluator."""
    # A batch script has SLURM_PROCID too, but only what srun starts is part of a step.
    total = _number(environ, "SLURM_STEP_NUM_TASKS", default=1)
    if total <= 1:
        return {}, None, 0
    ps = _number(environ, SLURM_PS_VARIABLE, default=0)
    evaluators = _number(environ, SLURM_EVALUATOR_VARIABLE, default=0)
    if ps + evaluators >= total:
        raise ConfigError(
            f"This Slurm step has {total} tasks, and {SLURM_PS_VARIABLE} and "
            f"{SLURM_EVALUATOR_VARIABLE} leave none of them to train. Raise --ntasks."
        )
    nodes = _expand_nodes(_required(environ, "SLURM_STEP_NODELIST"))
    counts = _expand_counts(_required(environ, "SLURM_STEP_TASKS_PER_NODE"))
    if len(counts) != len(nodes) or sum(counts) != total:
        raise _inconsistent(
            f"{total} tasks, but {sum(counts)} on {len(counts)} of {len(nodes)} nodes"
        )
    # Jobs may share a node, so each step takes ports of its own.
    step = _number(environ, "SLURM_JOB_ID", default=0) * 7
    step += _number(environ, "SLURM_STEP_ID", default=0)
    port = _number(environ, SLURM_PORT_VARIABLE, default=_SLURM_PORTS[step % len(_SLURM_PORTS)])
    # On a single node, nothing needs to be reachable from outside.
    hosts = nodes if len(nodes) > 1 else ["localhost"]
    addresses = []
    for host, count in zip(hosts, counts, strict=True):
        addresses += [f"{host}:{port + place}" for place in range(count)]

    rank = _number(environ, "SLURM_PROCID")
    if "SLURM_NODEID" in environ and "SLURM_LOCALID" in environ:
        # SLURM_PROCID follows the node order only under the block distribution.
        rank = sum(counts[: _number(environ, "SLURM_NODEID")]) + _number(environ, "SLURM_LOCALID")
    if rank >= total:
        raise _inconsistent(f"{total} tasks, but this is number {rank}")
    jobs = ["worker"] * (total - ps - evaluators) + ["ps"] * ps + ["evaluator"] * evaluators
    cluster: dict[str, list[str]] = {}
    for job, address in zip(jobs, addresses, strict=True):
        cluster.setdefault(job, []).append(address)
    return cluster, jobs[rank], rank - jobs.index(jobs[rank])


def _inconsistent(detail: str) -> ConfigError:
    return ConfigError(
        f"Slurm's variables do not describe one step: {detail}. Start the tasks with a single "
        "srun, or give --worker_hosts and --ps_hosts."
    )


def _required(environ: Mapping[str, str], name: str) -> str:
    if not environ.get(name):
        raise _inconsistent(f"{name} is not set")
    return environ[name]


def _number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    if default is not None and not environ.get(name):
        return default
    text = _required(environ, name).strip()
    if not text.isdecimal():
        raise ConfigError(f"{name} is {text!r}. Set it to a whole number, 0 or more.")
    return int(text)


def _expand_nodes(text: str) -> list[str]:
    """`n[01-02,07],gpu3` is n01, n02, n07 and gpu3. A name may have several ranges."""
    name = r"(?:[^\[\],\s]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"
    if not re.fullmatch(rf"{name}(?:,{name})*", text):
        raise _inconsistent(f"SLURM_STEP_NODELIST is {text!r}")
    nodes = []
    for pattern in re.findall(name, text):
        names = [""]
        for position, part in enumerate(re.split(r"[\[\]]", pattern)):
            endings = _expand_ranges(part) if position % 2 else [part]
            names = [start + ending for start in names for ending in endings]
        nodes += names
    return nodes


def _expand_ranges(text: str) -> list[str]:
    numbers = []
    for span in text.split(","):
        first, _, last = span.partition("-")
        members = range(int(first), int(last or first) + 1)
        numbers += [str(number).zfill(len(first)) for number in members[:_MOST_NODES]]
    return numbers


def _expand_counts(text: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2 and 1."""
    counts = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d{1,6})\))?", part)
        if not match:
            raise _inconsistent(f"SLURM_STEP_TASKS_PER_NODE is {text!r}")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts
