"""Where a job runs: under `launch`, or on separate hosts under a scheduler's restart rule."""

import contextlib
import os
import signal

from tests.support import harness, netns


class Launched:
    kinds = ("kill", "kill", "term", "freeze")

    def __init__(self, shell, shape, flags, final_code=0):
        self._shell, self._final_code = shell, final_code
        (shell.train_dir / "tasks.json").unlink(missing_ok=True)
        roles = [f"--workers={shape.workers}", f"--ps={shape.ps}", "--max_restarts=100"]
        self._launcher = shell.start("launch", *roles, *["--evaluator"] * shape.evaluator, *flags)
        self.seen = set(harness.wait_until(shell.pids, explain=shell.logs).values())

    def pid(self, task):
        return self._shell.pids()[task]

    def is_finished(self):
        self.seen.update(self._shell.pids().values())
        assert self._launcher.code in (None, self._final_code), self._shell.logs()
        return self._launcher.code is not None


class Hosts:
    kinds = ("cut", "cut", "replace", "kill", "term", "freeze")

    def __init__(self, shell, shape, flags):
        self._shell = shell
        self.network = shell.enter_context(netns.Network([*shape.tasks, "spare"]))
        hosts = [[f"{t}:2222" for t in shape.tasks if t.startswith(job)] for job in ("w", "p")]
        roles = harness.cluster_flags(*hosts)
        roles["evaluator-0"] = ["--job=evaluator", *roles["worker-0"][1:]]
        self._flags = {task: [*roles[task], *flags] for task in shape.tasks}
        self._tasks, self.seen = {}, set()
        for task in shape.tasks:
            self._start(task)

    def pid(self, task):
        return self._tasks[task].pid

    def is_finished(self):
        for task, command in self._tasks.items():
            assert not 0 < (command.code or 0) < 128, self._shell.logs()
            if command.code:
                self._start(task)
        return all(command.code == 0 for command in self._tasks.values())

    def replace(self, task):
        """Starts the task again on another machine. Returns the process that it was."""
        earlier = self._tasks[task]
        self.network.swap(task, "spare")
        self._start(task)
        return earlier

    def _start(self, task):
        self._tasks[task] = self._shell.start(*self._flags[task], host=self.network.name(task))
        self.seen.add(self._tasks[task].pid)


def keep_in_distant_bucket(shell, bucket, seed=0):
    """Each request takes 50 ms, and one in fifty fails, is cut off or loses its reply."""
    bucket.hold_run(shell)
    bucket.proxy.delay_secs = 0.05
    bucket.proxy.spoil(0.02, seed)


def send(pid, number):
    """Whether the process was there to receive the signal."""
    with contextlib.suppress(ProcessLookupError):
        if harness.is_alive(pid):
            os.kill(pid, number)
            return True
    return False


SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "freeze": signal.SIGSTOP}
SIGNALS["replace"] = signal.SIGSTOP
