"""A trainer cluster whose tasks are started by hand in network namespaces, and its counters."""

import contextlib
import dataclasses
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks.processes import DEADLINE_SECONDS, failure
from tests.support import netns

CALL_LINE = b"Starting call: "


def preload() -> None:
    """Imports TensorFlow once for all the tasks to be forked, and has it log each gRPC call."""
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "grpc_state=2"}
    # The trainer's default for this would silence every log, the calls' included.
    os.environ["GRPC_VERBOSITY"] = ""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    from trainer.base import quiet

    quiet.import_tensorflow()
    import benchmarks.jobs  # noqa: F401


@dataclasses.dataclass(frozen=True)
class Counters:
    """Totals for the whole cluster. `bytes` counts every packet once, headers included."""

    seconds: float
    bytes: int
    calls: int
    ps_cpu_seconds: float


@dataclasses.dataclass(frozen=True)
class RunningCluster:
    tasks: dict[str, BaseProcess]
    interfaces: list[Path]
    folder: Path

    def counters(self) -> Counters:
        ps = self.tasks.get("ps0")
        return Counters(
            seconds=time.monotonic(),
            bytes=self.bytes_sent(),
            ps_cpu_seconds=_cpu_seconds(ps.pid) if ps else 0,
            calls=sum(log.read_bytes().count(CALL_LINE) for log in self.folder.glob("*.log")),
        )

    def bytes_sent(self) -> int:
        lines = (line for path in self.interfaces for line in path.read_text().splitlines()[2:])
        return sum(int(line.partition(":")[2].split()[8]) for line in lines)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            for name, task in self.tasks.items():
                if task.exitcode:
                    raise failure(
                        f"{name} exited with {task.exitcode}", self.folder / f"{name}.log"
                    )
            if time.monotonic() > deadline:
                raise failure("The cluster made no progress", self.folder / "worker0.log")
            time.sleep(0.05)


@contextlib.contextmanager
def cluster(
    workers: int, ps: int, bits_per_second: float | None, flags: Sequence[str], folder: Path
) -> Iterator[RunningCluster]:
    """Each task has a host and a link of that speed. With None, all share one host's loopback."""
    places = [("worker", i) for i in range(workers)] + [("ps", i) for i in range(ps)]
    hosts = [f"{job}{index}" if bits_per_second else "alone" for job, index in places]
    with netns.Network(dict.fromkeys(hosts)) as network, contextlib.ExitStack() as stack:
        addresses = [
            f"{network.address(host) if bits_per_second else '127.0.0.1'}:{2222 + number}"
            for number, host in enumerate(hosts)
        ]
        flags = [*flags, f"--worker_hosts={','.join(addresses[:workers])}"]
        flags += [f"--ps_hosts={','.join(addresses[workers:])}"] if ps else []
        tasks: dict[str, BaseProcess] = {}
        for (job, index), host in zip(places, hosts, strict=True):
            if bits_per_second:
                network.shape(host, bits_per_second)
            arguments = [f"--job={job}", f"--task={index}", *flags]
            task = multiprocessing.get_context("fork").Process(
                target=_task, args=(network.name(host), arguments, folder / f"{job}{index}.log")
            )
            task.start()
            stack.callback(task.join)
            stack.callback(task.kill)
            tasks[f"{job}{index}"] = task
        interfaces = [Path(network.name(host)).parent / "net/dev" for host in network.hosts]
        yield RunningCluster(tasks, interfaces, folder)


def _task(host: str, arguments: list[str], log: Path) -> None:
    from trainer import cli

    netns.enter(host)
    with log.open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    sys.argv = ["trainer", *arguments]
    sys.exit(cli.main())


def _cpu_seconds(pid: int | None) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
