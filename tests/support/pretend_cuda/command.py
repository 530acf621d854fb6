"""Runs `python -m trainer` on pretend GPUs, without loading TensorFlow each time.

The libraries must be there when TensorFlow loads, so commands have a fork server of their own.
"""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys

from tests.support.harness import wait_until
from trainer import cli
from trainer.launchers.children import Child


@contextlib.contextmanager
def fork_server(libraries):
    """Gives the function that sends it a request, and returns the answer."""
    environment = os.environ | {"LD_LIBRARY_PATH": str(libraries)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], env=environment, **pipes) as server:

        def ask(*request):
            print(json.dumps(request, default=str), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield ask


class Command:
    def __init__(self, ask, arguments, variables, folder, log):
        self._ask = ask
        self.pid = ask("start", arguments, variables, folder, log)

    def wait(self, secs):
        wait_until(lambda: self._ask("poll", self.pid) is not None, secs)
        return self._ask("poll", self.pid)

    def kill(self):
        self._ask("kill", self.pid)
        self.wait(60)


def _serve():
    importlib.import_module("tests.support.preload")
    children = {}

    def start(arguments, variables, folder, log):
        os.chdir(folder)
        child = Child("trainer", arguments, os.environ | variables, log, cli.main)
        children[child.pid] = child
        return child.pid

    actions = {
        "start": start,
        "poll": lambda pid: children[pid].poll(),
        "kill": lambda pid: children[pid].send(signal.SIGKILL),
    }
    for action, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(actions[action](*arguments)), flush=True)


if __name__ == "__main__":
    _serve()
