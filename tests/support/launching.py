"""What the tests of every platform share: manifests, a real job, and a stand-in for containers."""

import contextlib
import dataclasses
import io
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import jobs, netns
from tests.support.harness import ROOT, read_json
from trainer import cli

AWKWARD = """it's "a" $HOME $$ $(JOB_COMPLETION_INDEX) ${X} `id` %j é\\n #x\nline"""
# Python may be installed in root's home, so the container's user keeps the right to read.
# Without the secure bit, access(2), which TensorFlow uses, would ignore that right.
AS_CONTAINER_USER = [
    "setpriv",
    "--reuid=10001",
    "--regid=10001",
    "--clear-groups",
    "--no-new-privs",
    "--securebits=+no_setuid_fixup",
    "--inh-caps=+dac_read_search",
    "--ambient-caps=+dac_read_search",
]


def try_manifest(*flags, cwd=ROOT):
    """Runs the command in this process."""
    output, errors = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    redirected = contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors)
    with contextlib.chdir(cwd), redirected[0], redirected[1]:
        code = cli.run(["manifest", *map(os.fsdecode, flags)])
    printed = output.detach().getvalue().decode()
    return subprocess.CompletedProcess(flags, code, printed, errors.getvalue())


def manifest(*flags, cwd=ROOT):
    done = try_manifest(*flags, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def need_programs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH (see .ci/install-system)")


def need_hosts():
    if reason := netns.available():
        pytest.skip(reason)


class HeldJob:
    """A synchronous witness job that waits halfway until it is released, so no fault comes late."""

    def __init__(self, folder):
        self._gate = folder / "gate"
        self._gate.touch()
        self.flags = [
            *jobs.flags(mode="sync", epochs=2, checkpoint_steps=8, hooks="[@At()]"),
            *("--gin.At.step=20", "--gin.At.action=wait", f"--gin.At.path={self._gate}"),
        ]

    def is_under_way(self, train_dir):
        return (train_dir / "model.ckpt-16.json").exists()

    def release(self):
        self._gate.unlink()

    def assert_trained(self, train_dir):
        assert read_json(train_dir / "result.json")["restarts"] > 0
        assert jobs.times_seen(train_dir).tolist() == [2] * 256


@contextlib.contextmanager
def running(command, log, **options):
    """A process in a group of its own. The whole group is gone afterwards."""
    with open(log, "ab") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(command, start_new_session=True, **streams, **options)
    try:
        yield process
    finally:
        kill(process)


def kill(process):
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def logs(folder):
    found = sorted(folder.glob("*.log"))
    return "\n".join(f"--- {p.name}\n{p.read_text(errors='replace')[-3000:]}" for p in found)


@dataclasses.dataclass
class Container:
    """`files` maps a path under /etc to its text, and `mounts` a path to the folder seen there."""

    host: str
    command: list
    environment: dict
    files: dict
    mounts: dict


class Engine(contextlib.ExitStack):
    """Runs each container on its host, as the image's user, with only its own variables."""

    def __init__(self, network, folder):
        super().__init__()
        need_programs("setpriv")
        if "overlay" not in Path("/proc/filesystems").read_text():
            pytest.skip("needs the overlay file system")
        self._network = network
        self._folder = folder

    def start(self, container):
        home = self._folder / container.host
        if not home.exists():
            self._prepare(container, home)
        image = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "USER": "trainer"}
        image |= {"HOME": str(home / "tmp"), "TMPDIR": str(home / "tmp"), "PYTHONPATH": ROOT}
        variables = [f"{key}={value}" for key, value in (image | container.environment).items()]
        command = [*AS_CONTAINER_USER, "env", "-i", *variables, *container.command]
        log = self._folder / f"{container.host}.log"
        prefix = self._network.prefix(container.host)
        return self.enter_context(running([*prefix, *command], log, cwd=home))

    def logs(self):
        return logs(self._folder)

    def _prepare(self, container, home):
        def mount(*arguments):
            command = [*self._network.prefix(container.host), "mount", *map(str, arguments)]
            subprocess.run(command, check=True, timeout=60)

        hosts = subprocess.check_output(
            [*self._network.prefix(container.host), "cat", "/etc/hosts"]
        )
        for path, text in {**container.files, "/etc/hosts": hosts.decode()}.items():
            file = home / "etc" / Path(path).relative_to("/etc")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        mount("-t", "overlay", "-o", f"lowerdir={home / 'etc'}:/etc", "overlay", "/etc")
        for folder in (home / "tmp", *container.mounts.values()):
            folder.mkdir(parents=True, exist_ok=True)
            os.chown(folder, 10001, 10001)
        for path, folder in container.mounts.items():
            assert Path(path).is_relative_to(self._folder), "a test mounts only in its own folder"
            os.makedirs(path, exist_ok=True)
            mount("--bind", folder, path)
