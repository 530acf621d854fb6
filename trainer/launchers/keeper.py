"""Runs `python -m trainer` with these arguments, and restarts it on exit codes from 128.

It is the entry point of every manifest, because no platform does that at once, for one task and a
bounded number of times.
"""

import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from types import FrameType

from trainer.cluster.restarts import MAX_RESTARTS_VARIABLE, RESTARTS_VARIABLE, UNCOUNTED_VARIABLE
from trainer.errors import ConfigError

_FIRST_RETRIED_CODE = 128
# A platform that stops a job may signal the task just before it signals this process.
_PAUSE_SECS = 0.5


class _Keeper:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._task: subprocess.Popen[bytes] | None = None
        self._stop_signal = 0

    def run(self, max_restarts: int) -> int:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._stop)
        restarts = 0
        with tempfile.TemporaryDirectory() as folder:
            uncounted = pathlib.Path(folder, "uncounted")
            while (code := self._run_once(restarts, uncounted)) >= _FIRST_RETRIED_CODE:
                # A task that gets as far as the run's directory keeps the count there.
                restarts = (restarts + 1) * uncounted.exists()
                time.sleep(_PAUSE_SECS)
                # The extra start trains nothing: it tells the others to end (see check_restarts).
                if self._stop_signal or restarts > max_restarts + 1:
                    break
                _say(f"The task exited with {code}. Restarting it.")
        return code

    def _run_once(self, restarts: int, uncounted: pathlib.Path) -> int:
        uncounted.touch()
        told = {RESTARTS_VARIABLE: str(restarts), UNCOUNTED_VARIABLE: str(uncounted)}
        environment = {**os.environ, **told}
        self._task = subprocess.Popen(self._command, env=environment)
        if self._stop_signal:
            self._task.send_signal(self._stop_signal)
        code = self._task.wait()
        return code if code >= 0 else _FIRST_RETRIED_CODE - code

    def _stop(self, number: int, frame: FrameType | None) -> None:
        self._stop_signal = number
        if self._task:
            self._task.send_signal(number)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def keep(command: Sequence[str]) -> int:
    """Runs the command to its last exit, and gives that exit's code."""
    limit = os.environ.get(MAX_RESTARTS_VARIABLE, "")
    if not limit.isdecimal():
        _say(f"{MAX_RESTARTS_VARIABLE} is {limit!r}. Set it to how often the task may restart.")
        return ConfigError.exit_code
    return _Keeper(command).run(int(limit))


if __name__ == "__main__":
    sys.exit(keep([sys.executable, "-m", "trainer", *sys.argv[1:]]))
