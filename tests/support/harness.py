"""Runs `python -m trainer` as real processes, forked from one that has TensorFlow loaded."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import netns
from trainer.launchers.children import reserve_port

ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
ADULT = Path(os.environ.get("ADULT_DIR", SHARED_DATA / "adult"))
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preload"])


def wait_until(condition, secs=120, explain=str):
    """The condition's first true value."""
    deadline = time.monotonic() + secs
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {secs} s.\n{explain()}"
        time.sleep(0.01)
    return value


def read_json(path):
    with contextlib.suppress(FileNotFoundError):
        return json.loads(Path(path).read_text())
    return {}


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _become(arguments, folder, stem, environment, host, stdin):
    os.setsid()
    if host:
        netns.enter(host)
    os.chdir(folder)
    os.dup2(os.open(stdin or os.devnull, os.O_RDONLY), 0)
    for descriptor, suffix in ((1, ".out"), (2, ".log")):
        os.dup2(os.open(stem + suffix, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.path.append(str(ROOT))
    from tests.support import untidy
    from trainer import cli

    untidy.install(environment)
    cli.main(arguments)


class Command:
    def __init__(self, arguments, folder, stem, environment, host, stdin):
        self._stem = stem
        self._process = _FORKS.Process(
            target=_become, args=(arguments, str(folder), str(stem), environment, host, stdin)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def code(self):
        """None while it runs. A signal's number comes with 128 added, as from a shell."""
        code = self._process.exitcode
        return code if code is None or code >= 0 else 128 - code

    @property
    def stdout(self):
        return self._text(".out")

    @property
    def stderr(self):
        return self._text(".log")

    def send(self, number):
        if self.code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send(signal.SIGKILL)
        self._process.join(30)

    def wait(self, expected=0, secs=120):
        self._process.join(secs)
        assert self.code is not None, f"Still running after {secs} s.\n{self.stderr}"
        assert self.code == expected, f"Exit {self.code}, not {expected}:\n{self.stderr}"
        return self

    def wait_for_text(self, text):
        wait_until(lambda: text in self.stderr, explain=lambda: self.stderr)

    def _text(self, suffix):
        path = Path(f"{self._stem}{suffix}")
        return path.read_text(errors="replace") if path.exists() else ""


class Shell(contextlib.ExitStack):
    """Commands in one working folder, whose run is `train_dir`. None outlives the block."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.run_path = self.train_dir = self.folder / "run"
        self.environment = {"TRAINER_CACHE_DIR": str(self.folder / "cache")}
        self._numbers = itertools.count()

    def start(self, *arguments, env=None, host=None, stdin=None):
        arguments = [str(argument) for argument in arguments]
        if not any(argument.startswith("--train_dir") for argument in arguments):
            arguments.append(f"--train_dir={self.run_path}")
        environment = {**self.environment, **(env or {})}
        stem = self.folder / f"command-{next(self._numbers):02d}"
        command = Command(arguments, self.folder, stem, environment, host, stdin and str(stdin))
        self.callback(command.kill)
        return command

    def run(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).wait(code)

    def refused(self, *arguments, **options):
        """The message of a command that must exit 2 with no traceback."""
        message = self.run(*arguments, code=2, **options).stderr
        assert "Traceback" not in message
        return message

    def addresses(self, count):
        ports = [self.enter_context(reserve_port()).getsockname()[1] for _ in range(count)]
        return [f"localhost:{port}" for port in ports]

    def cluster(self, workers, ps):
        """Each task's name, and the flags that start it by hand."""
        addresses = self.addresses(workers + ps)
        return cluster_flags(addresses[:workers], addresses[workers:])

    def gate(self):
        """A file for hooks to wait on, until the test removes it."""
        (path := self.folder / "gate").touch()
        return path

    def beat(self, task):
        return read_json(self.train_dir / "state" / "tasks" / f"{task}.json")

    def wait_for_step(self, step, task="worker-0"):
        wait_until(lambda: (self.beat(task).get("step") or 0) >= step, explain=self.logs)

    def pids(self):
        """Of the tasks under `launch`."""
        tasks = read_json(self.train_dir / "tasks.json")
        return {f"{task['job']}-{task['task']}": task["pid"] for task in tasks}

    def result(self):
        return read_json(self.train_dir / "result.json")

    def logs(self):
        paths = sorted(
            p for glob in ("", "run/logs/", "tmp/*/") for p in self.folder.glob(f"{glob}*.log")
        )
        return "\n".join(f"--- {p.name}\n{p.read_text(errors='replace')[-2500:]}" for p in paths)


def cluster_flags(workers, ps):
    hosts = [f"--worker_hosts={','.join(workers)}", *[f"--ps_hosts={','.join(ps)}"] * bool(ps)]
    return {
        f"{job}-{index}": [f"--job={job}", f"--task={index}", *hosts]
        for job, addresses in (("worker", workers), ("ps", ps))
        for index in range(len(addresses))
    }
