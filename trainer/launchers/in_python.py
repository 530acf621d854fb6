"""`launch`: the command of that name, called from Python."""

import collections
import ctypes
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from trainer.base import checks
from trainer.errors import ConfigError, Held, TrainerError
from trainer.launchers.children import PR_SET_PDEATHSIG
from trainer.result import Result
from trainer.run.directory import RunDir

_ERROR = "Error: "
_KEPT_LINES = 200


def launch(
    train_dir: str | os.PathLike[str],
    *,
    gin_file: str | Sequence[str] = (),
    gin_bindings: str | Sequence[str] = (),
    workers: int = 1,
    ps: int | None = None,
    evaluator: bool = False,
    max_restarts: int | None = None,
    start_new_model: bool = False,
) -> Result:
    """Runs a cluster on this machine until its job ends. Each argument is the flag of that name.

    The tasks are new processes, which can import whatever this one can. The result tells what
    gates did. An error is raised as ConfigError if the command exits 2, or else as TrainerError.
    """
    path = checks.path("train_dir", train_dir)
    single = {"train_dir": path, "workers": workers, "ps": ps, "max_restarts": max_restarts}
    single |= {"evaluator": evaluator, "start_new_model": start_new_model}
    flags = [f"--{name}={value}" for name, value in single.items() if value is not None]
    flags += [f"--gin_file={each}" for each in checks.names("gin_file", gin_file)]
    bindings = [gin_bindings] if isinstance(gin_bindings, str) else gin_bindings
    if not isinstance(bindings, Sequence):
        raise ConfigError(f"gin_bindings is {bindings!r}. Give a list like ['Trainer.epochs = 2'].")
    flags += [f"--gin_bindings={each}" for each in bindings]
    code, messages = _run([sys.executable, "-m", "trainer", "launch", *flags])
    result = RunDir(path).result()
    if code in (0, Held.exit_code) and result:
        return result
    kind = ConfigError if code == ConfigError.exit_code else TrainerError
    cause = messages.rpartition(f"\n{_ERROR}")[2] if _ERROR in messages else f"It exited {code}."
    raise kind(cause.strip())


def _run(command: Sequence[str]) -> tuple[int, str]:
    """Shows a command's messages as they come. Returns its exit code, and the last of them."""
    lines = collections.deque(["\n"], _KEPT_LINES)
    # If this process is killed, the job saves and stops.
    tie = functools.partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGTERM)
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=environ,
        errors="replace",
        start_new_session=True,
        preexec_fn=tie,
    ) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                lines.append(line)
                print(line, end="", file=sys.stderr, flush=True)
        except BaseException:
            process.terminate()
            process.communicate()
            raise
    return process.returncode, "".join(lines)
