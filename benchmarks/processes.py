"""Runs one measured command: cut off from the network, with a deadline, its memory watched."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
DEADLINE_SECONDS = 300


class BenchmarkError(Exception):
    """A measurement that could not be made."""


def isolated(command: Sequence[str]) -> list[str]:
    """`command`, in a network namespace that has only loopback.

    TensorFlow's stock server listens on every interface and runs code for whoever connects.
    """
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    return ["unshare", "--net", *as_root, "sh", "-c", script, "sh", *command]


@contextlib.contextmanager
def started(
    command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen]:
    """Runs `command` in the checkout, and ends its whole process group afterwards."""
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=CHECKOUT,
            env={**inherited, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def failure(what: str, log: Path) -> BenchmarkError:
    tail = log.read_text(errors="replace").splitlines()[-25:]
    return BenchmarkError("\n".join([f"{what}. Its output ends:", *tail]))


def run(
    command: Sequence[str], folder: Path, env: Mapping[str, str], secs: float = DEADLINE_SECONDS
) -> dict[str, float]:
    """Returns the peak resident megabytes of the largest task of each job.

    A cluster lists its tasks in `folder`/tasks.json. Otherwise the process is the one worker.
    """
    log = folder.with_suffix(".log")
    deadline = time.monotonic() + secs
    peaks: dict[int, float] = {}
    jobs: dict[int, str] = {}
    with started(isolated(command), log, env) as process:
        while process.poll() is None:
            if time.monotonic() > deadline:
                raise failure(f"The run took over {secs} s", log)
            jobs.update(listed_tasks(folder))
            for pid in jobs or [process.pid]:
                peaks[pid] = max(peaks.get(pid, 0), _peak_megabytes(pid))
            time.sleep(0.1)
    if process.returncode:
        raise failure(f"The run exited with {process.returncode}", log)
    figures: dict[str, float] = {}
    for pid, job in (jobs or {process.pid: "worker"}).items():
        name = f"{'worker' if job == 'chief' else job}_megabytes"
        figures[name] = max(figures.get(name, 0), peaks[pid])
    return figures


def listed_tasks(folder: Path) -> dict[int, str]:
    """The job of each process in tasks.json, or nothing while that file is not yet written."""
    try:
        tasks = json.loads((folder / "tasks.json").read_text())
    except (FileNotFoundError, json.JSONDecodeError):
        return {}
    return {task["pid"]: task["job"] for task in tasks if task["pid"]}


def _peak_megabytes(pid: int) -> float:
    try:
        found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return int(found[1]) * 1024 / 1e6 if found else 0
