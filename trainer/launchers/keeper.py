"""Runs `python -m trainer` with these arguments, and restarts it on exit codes from 128.

It is the entry point of every manifest, because no platform does that at once, for one task and a
bounded number of times. Manifests that were printed earlier name this module, so it cannot move.
"""

import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from trainer.cluster.restarts import MAX_RESTARTS_VARIABLE, RESTARTS_VARIABLE, UNCOUNTED_VARIABLE
from trainer.errors import ConfigError

_FIRST_RETRIED_CODE = 128
# A platform that stops a job may signal the task just before it signals this process.
_PAUSE_SECS = 0.5


def keep(command: Sequence[str]) -> int:
    """Runs the command to its last exit, and gives that exit's code."""
    limit = os.environ.get(MAX_RESTARTS_VARIABLE, "")
    if not limit.isdecimal():
        remedy = "Set it to how often the task may restart."
        print(f"{MAX_RESTARTS_VARIABLE} is {limit!r}. {remedy}", file=sys.stderr)
        return ConfigError.exit_code
    task: subprocess.Popen[bytes] | None = None
    stop_signal = restarts = 0

    def stop(number: int, frame: object) -> None:
        nonlocal stop_signal
        stop_signal = number
        if task:
            task.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with tempfile.TemporaryDirectory() as folder:
        uncounted = pathlib.Path(folder, "uncounted")
        while True:
            uncounted.touch()
            told = {RESTARTS_VARIABLE: str(restarts), UNCOUNTED_VARIABLE: str(uncounted)}
            task = subprocess.Popen(command, env={**os.environ, **told})
            if stop_signal:
                task.send_signal(stop_signal)
            status = task.wait()
            code = status if status >= 0 else _FIRST_RETRIED_CODE - status
            if code < _FIRST_RETRIED_CODE:
                return code
            # A task that gets as far as the run's directory keeps the count there.
            restarts = restarts + 1 if uncounted.exists() else 0
            time.sleep(_PAUSE_SECS)
            # The extra start trains nothing: it tells the others to end (see check_restarts).
            if stop_signal or restarts > int(limit) + 1:
                return code
            print(f"The task exited with {code}. Restarting it.", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(keep([sys.executable, "-m", "trainer", *sys.argv[1:]]))
