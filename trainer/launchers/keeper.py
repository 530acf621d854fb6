"""Runs `python -m trainer` with these arguments, and restarts it on exit codes from 128.

It is the entry point on platforms that cannot do that themselves, a bounded number of times.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from types import FrameType

from trainer.cluster.restarts import MAX_RESTARTS_VARIABLE, RESTARTS_VARIABLE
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
        code = self._run_once(0)
        # The extra start trains nothing: it tells the other tasks to end (see check_restarts).
        for restarts in range(1, max_restarts + 2):
            if code < _FIRST_RETRIED_CODE:
                break
            time.sleep(_PAUSE_SECS)
            if self._stop_signal:
                break
            if restarts <= max_restarts:
                _say(f"The task exited with {code}. Restart {restarts} of {max_restarts}.")
            code = self._run_once(restarts)
        return code

    def _run_once(self, restarts: int) -> int:
        environment = {**os.environ, RESTARTS_VARIABLE: str(restarts)}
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
