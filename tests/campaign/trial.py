"""One job, the faults that it meets, and the checks on how it ends."""

import dataclasses
import functools
import random
import signal
import time

import numpy as np

from tests.campaign import sites
from tests.support import harness, jobs

ROWS, BATCH, EPOCHS = 1024, 16, 8
STEPS = ROWS // BATCH * EPOCHS
PEER_TIMEOUT_SECS = 3
HANG_SECS = 90
CHECKPOINT_STEPS = 40


@dataclasses.dataclass(frozen=True)
class Shape:
    mode: str | None
    workers: int = 1
    ps: int = 0
    evaluator: bool = False
    weighted: bool = False  # with two labels and two optimizers too

    @property
    def tasks(self):
        counts = {"worker": self.workers, "ps": self.ps, "evaluator": self.evaluator}
        return [f"{job}-{index}" for job, count in counts.items() for index in range(count)]

    def __str__(self):
        return (
            f"{self.mode or 'single'}-{self.workers}w{self.ps}p{'e' * self.evaluator}{self._kind}"
        )

    @property
    def _kind(self):
        return "-weighted" * self.weighted

    @property
    def source(self):
        return "WeightedRows" if self.weighted else "Rows"


@dataclasses.dataclass(eq=False)
class Fault:
    kind: str
    task: str
    moment: str
    recovery_secs: float | None = None


def job_flags(shape, loop):
    bindings = {"Rows__count": ROWS, "Witness__rows": ROWS, "Witness__dropout": 0.25}
    bindings |= {"epochs": EPOCHS, "loop": loop, "mode": shape.mode}
    bindings |= {"train_data": f"@train/{shape.source}()", "eval_data": f"@{shape.source}()"}
    if shape.weighted:
        bindings["optimizer"] = "{'seen': @SGD(), '': @Adam()}"
    elif shape.mode != "async":
        bindings["optimizer"] = "@Adam()"
    return jobs.flags(**bindings, peer_timeout_secs=PEER_TIMEOUT_SECS)


def unbroken_weights(folder, shape):
    """With no faults, no periodic checkpoints and no pauses."""
    with harness.Shell(folder) as shell:
        roles = [f"--workers={shape.workers}", f"--ps={shape.ps}"]
        shell.run("launch", *roles, *job_flags(shape, "monitored"))
        return jobs.weights(shell.train_dir)


class Trial:
    def __init__(self, shell, shape, site, loop, seed):
        self._shell, self._shape = shell, shape
        self._random = random.Random(seed)
        self._diary = shell.folder / "diary"
        self._diary.touch()
        self._limit = shell.folder / "limit"
        self._allow(0)
        # Reading is slowed, so that most faults meet a job that is taking steps.
        secs = 0.008 / BATCH * shape.workers
        watched = jobs.flags(
            hooks="[@Diary()]",
            Diary__path=self._diary,
            Diary__limit=self._limit,
            checkpoint_steps=CHECKPOINT_STEPS,
            export=True,
        )
        slowed = [f"--gin.train/Rows.secs={secs}"]
        self._site = site(shell, shape, [*job_flags(shape, loop), *watched[1:], *slowed])
        self.faults = []

    def run(self, count):
        """Injects `count` faults, and waits for the job to finish by itself.

        The job is held back until each has come. Only one that is aimed at the shutdown may miss.
        """
        choose, tasks = self._random, self._shape.tasks
        victims = [task for _ in range(count) for task in choose.sample(tasks, len(tasks))]
        stretch = STEPS * 7 // 8 // count
        for index, task in enumerate(victims[:count]):
            moment = choose.choice(["step", "step", "checkpoint", "recovery"])
            if index in (0, count - 1) and choose.random() < 0.7:
                moment = "shutdown" if index else "start-up"
            self._allow(2 * STEPS if moment == "shutdown" else (index + 1) * stretch)
            self._await(moment, index * stretch + choose.randrange(5, stretch - CHECKPOINT_STEPS))
            fault = Fault(choose.choice(self._site.kinds), task, moment)
            if moment == "shutdown":
                self._inject(fault)
            else:
                self._wait(functools.partial(self._inject, fault))
                assert fault in self.faults and not self._shell.result(), f"{fault} came too late"
        self._allow(2 * STEPS)
        self._wait(lambda: False)
        harness.wait_until(lambda: not any(map(harness.is_alive, self._site.seen)), 10)

    def check(self, unbroken):
        """Returns how many rows were trained more often than once an epoch."""
        result = self._shell.result()
        assert (result["examples"], result["metrics"]["examples"]) == (ROWS * EPOCHS, ROWS)
        assert list(self._shell.train_dir.glob("export/*/saved_model.pb"))
        if unbroken:
            jobs.assert_same_weights(jobs.weights(self._shell.train_dir), unbroken)
            return 0
        counts = jobs.times_seen(self._shell.train_dir, BATCH)
        if self._shape.weighted:
            counts /= jobs.row_weights(np.arange(ROWS))
        assert counts.min() >= EPOCHS, f"{(counts < EPOCHS).sum()} rows were lost"
        repeats = int((counts - EPOCHS).sum())
        assert repeats <= len(self.faults) * self._shape.workers * BATCH
        return repeats

    def _await(self, moment, step):
        if moment in ("start-up", "recovery"):
            self._pause(self._random.uniform(0, 2))
        elif moment == "shutdown":
            self._wait(lambda: any(entry[2] > STEPS - 5 for entry in self._entries()))
            self._pause(self._random.uniform(0, 0.5))
        else:
            since = self._allowed_at
            self._wait(lambda: self._has_reached(step, since))
            if moment == "checkpoint":
                drafts = functools.partial(self._shell.train_dir.glob, ".saving-*")
                self._wait(lambda: any(drafts()) or self._has_reached(self._allowed, since))

    def _allow(self, step):
        self._allowed, self._allowed_at = step, time.monotonic()
        self._limit.write_text(str(step))

    def _has_reached(self, step, since):
        return any(at > since and done >= step for at, _, done in self._entries())

    def _inject(self, fault):
        """Whether the task was there to meet it."""
        site, pid = self._site, self._site.pid(fault.task)
        is_timed = isinstance(site, sites.Launched) and fault.task != "evaluator-0"
        # Shorter than the time-out, so that it passes unnoticed, or longer.
        secs = self._random.choice([0.3, 2]) * PEER_TIMEOUT_SECS
        if fault.kind == "cut" and harness.is_alive(pid):
            site.network.cut(fault.task)
            self._pause(secs)
            site.network.heal(fault.task)
        elif fault.kind == "cut" or not sites.send(pid, sites.SIGNALS[fault.kind]):
            return False
        elif fault.kind == "freeze":
            self._pause(secs)
            sites.send(pid, signal.SIGCONT)
        elif fault.kind == "kill" and fault.moment in ("step", "checkpoint") and is_timed:
            fault.recovery_secs = self._time_recovery(fault.task, pid)
        self.faults.append(fault)
        return True

    def _time_recovery(self, task, old_pid):
        """Until the restarted worker has taken steps, or anyone has on the restarted ps."""
        killed = time.monotonic()
        self._wait(lambda: self._site.pid(task) != old_pid)
        self._wait(lambda: self._shell.beat(task).get("pid") == self._site.pid(task))
        back, pid = time.monotonic(), self._site.pid(task)

        def resumed():
            own = (e for e in self._entries() if e[1] == pid or task.startswith("ps"))
            return next((at - killed for at, _, _ in own if at > back), None)

        self._wait(resumed)
        return resumed()

    def _entries(self):
        lines = self._diary.read_text().split("\n")[:-1]
        return [(float(at), int(pid), int(step)) for at, pid, step in map(str.split, lines[-60:])]

    def _pause(self, secs):
        end = time.monotonic() + secs
        self._wait(lambda: time.monotonic() > end)

    def _wait(self, condition):
        def explain():
            return f"The job hangs after {self.faults}.\n{self._shell.logs()}"

        harness.wait_until(lambda: self._site.is_finished() or condition(), HANG_SECS, explain)
