"""One job, the faults that it meets, and the checks on how it ends."""

import contextlib
import dataclasses
import functools
import random
import signal
import time

import numpy as np

from tests.campaign import sites
from tests.campaign.exposure import Watcher
from tests.support import harness, jobs

ROWS, BATCH, EPOCHS = 1024, 16, 8
STEPS = ROWS // BATCH * EPOCHS
PEER_TIMEOUT_SECS, S3_PEER_TIMEOUT_SECS, DELTA_SECS = 3, 8, 0.5
HANG_SECS = 90
STEP_SECS, LONG_SECS = 0.02, 2.5
# What else a job meets: faults oftener than checkpoints, long steps and evaluations, storage that
# is slow, cached and failing, a table of 200 MB, files and ids that arrive while it runs, a
# change, a gate and a rollback, or updates for a server. Every process's clock is skewed.
HARDSHIPS = ("none", "frequent", "slow", "storage", "large", "arrivals", "operations", "updates")


@dataclasses.dataclass(frozen=True)
class Shape:
    mode: str | None
    workers: int = 1
    ps: int = 0
    evaluator: bool = False
    weighted: bool = False  # with two labels and two optimizers too
    in_flight: int = 1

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
        return "-weighted" * self.weighted + "-overlapping" * (self.in_flight > 1)

    @property
    def most_repeated(self):
        """Rows, for each fault."""
        return self.workers * self.in_flight * BATCH

    @property
    def source(self):
        return "WeightedRows" if self.weighted else "Rows"


@dataclasses.dataclass(eq=False)
class Fault:
    kind: str
    task: str
    moment: str
    recovery_secs: float | None = None


class Trial:
    moments = ("step", "step", "checkpoint", "recovery")

    def __init__(self, shell, shape, site, loop, seed, hardship="none"):
        self._shell, self._shape, self._hardship = shell, shape, hardship
        is_on_s3 = shell.run_path != shell.train_dir
        self._patience = S3_PEER_TIMEOUT_SECS if is_on_s3 else PEER_TIMEOUT_SECS
        self._checkpoint_secs = 5 if hardship == "frequent" or is_on_s3 else 1.5
        self._random = random.Random(seed)
        self._diary = shell.folder / "diary"
        self._diary.touch()
        self._limit = shell.folder / "limit"
        self._allow(0)
        self._furthest = 0
        self.at_stake = None
        # Reading is slowed, so that most faults meet a job that is taking steps.
        secs = STEP_SECS / BATCH * shape.workers
        watched = jobs.flags(
            hooks="[@Diary()]",
            Diary__path=self._diary,
            Diary__limit=self._limit,
            checkpoint_secs=self._checkpoint_secs,
            delta_secs=None if hardship == "none" and loop == "supervisor" else DELTA_SECS,
            steps_in_flight=shape.in_flight,
            export=True,
            peer_timeout_secs=self._patience,
        )
        slowed = [f"--gin.train/Rows.secs={secs}"] * (type(self) is Trial)
        if hardship == "slow":
            long = jobs.flags(Laden__secs=LONG_SECS, Laden__folder=shell.folder, eval_steps=56)
            slowed += long[1:]
        if hardship == "storage":
            shell.environment["UNTIDY_STORAGE"] = str(shell.train_dir)
        shell.environment["UNTIDY_CLOCK"] = "random"
        self._watcher = shell.enter_context(
            contextlib.closing(Watcher(shell.train_dir, str(shell.run_path).startswith("s3:")))
        )
        flags = [*self.job_flags(shell, shape, loop, hardship), *watched[1:], *slowed]
        self._flags, self._site = flags, site(shell, shape, flags)
        self.faults = []

    @classmethod
    def job_flags(cls, shell, shape, loop, hardship):
        bindings = {"Rows__count": ROWS, "Witness__rows": ROWS, "Witness__dropout": 0.25}
        bindings |= {"epochs": EPOCHS, "loop": loop, "mode": shape.mode}
        bindings |= {"train_data": f"@train/{shape.source}()", "eval_data": f"@{shape.source}()"}
        bindings |= {"model": "@Laden()", "Laden__megabytes": 200 * (hardship == "large")}
        if shape.weighted or shape.mode != "async":
            bindings["optimizer"] = "{'seen|big': @SGD(), '': @Adam()}"
        return jobs.flags(**bindings, peer_timeout_secs=PEER_TIMEOUT_SECS)

    @classmethod
    def unbroken_weights(cls, folder, shape, hardship="none"):
        """With no faults, no periodic checkpoints and no pauses."""
        with harness.Shell(folder) as shell:
            roles = [f"--workers={shape.workers}", f"--ps={shape.ps}"]
            flags = cls.job_flags(shell, shape, "monitored", hardship)
            shell.start("launch", *roles, *flags, "--gin.Trainer.delta_secs=None").wait(secs=600)
            return jobs.weights(shell.train_dir)

    def run(self, count, kinds=None):
        """Injects `count` faults, and waits for the job to finish by itself.

        The job is held back until each has come. Only one that is aimed at the shutdown may miss.
        """
        choose, tasks = self._random, self._shape.tasks
        victims = [task for _ in range(count) for task in choose.sample(tasks, len(tasks))]
        stretch = STEPS * 7 // 8 // count
        for index, task in enumerate(victims[:count]):
            moment = choose.choice(self.moments)
            if self._hardship == "slow":
                moment = choose.choice(["long step", "long evaluation"][: 1 + bool(index)])
            elif index in (0, count - 1) and choose.random() < 0.7:
                moment = "shutdown" if index else "start-up"
            self._allow(2 * STEPS if moment == "shutdown" else (index + 1) * stretch)
            moment = self._await(moment, index * stretch + choose.randrange(5, stretch // 3))
            fault = Fault(choose.choice(kinds or self._site.kinds), task, moment)
            if moment == "shutdown":
                self._inject(fault)
            else:
                self._wait(functools.partial(self._inject, fault))
                is_late = (self._shell.train_dir / "state/finished.json").exists()
                assert fault in self.faults and not is_late, f"{fault} came too late"
        self._allow(2 * STEPS)
        self._wait(lambda: False)
        harness.wait_until(lambda: not any(map(harness.is_alive, self._site.seen)), 10)

    def check(self, unbroken):
        """Returns how many rows were trained more often than once an epoch."""
        result = self._shell.result()
        assert (result["examples"], result["metrics"]["examples"]) == (ROWS * EPOCHS, ROWS)
        assert list(self._shell.train_dir.glob("export/*/saved_model.pb"))
        # Workers go on for a second after their master is lost, and the diary lags a little.
        allowed = self._checkpoint_secs + self._watcher.longest_write + 0.3
        allowed += self._shape.mode == "async"
        self.at_stake = self._watcher.most_at_stake(self._entries(0))
        assert 0 < self.at_stake <= allowed
        assert not list(self._shell.train_dir.glob("damaged/*.json"))
        if unbroken:
            jobs.assert_same_weights(jobs.weights(self._shell.train_dir), unbroken)
            return 0
        return self._repeats()

    def _repeats(self):
        assert np.abs(jobs.weights(self._shell.train_dir)["mean"]).max() < 1
        counts = jobs.times_seen(self._shell.train_dir, BATCH)
        if self._shape.weighted:
            counts /= jobs.row_weights(np.arange(ROWS))
        assert counts.min() >= EPOCHS, f"{(counts < EPOCHS).sum()} rows were lost"
        repeats = int((counts - EPOCHS).sum())
        assert repeats <= len(self.faults) * self._shape.most_repeated
        return repeats

    def _await(self, moment, step):
        if moment in ("start-up", "recovery"):
            self._pause(self._random.uniform(0, 2))
        elif moment == "shutdown":
            self._wait(lambda: any(entry[2] > STEPS - 5 for entry in self._entries()))
            self._pause(self._random.uniform(0, 0.5))
        elif moment.startswith("long"):
            # A killed process leaves its mark behind, and a step that is saved may not come again.
            (mark := self._shell.folder / moment).unlink(missing_ok=True)
            self._wait(lambda: mark.exists() or self._is_held())
            return moment if mark.exists() else "step"
        else:
            since = self._allowed_at
            self._wait(lambda: self._has_reached(step, since))
            if moment == "checkpoint":
                drafts = functools.partial(self._shell.train_dir.glob, ".saving-*")
                self._wait(lambda: any(drafts()) or self._is_held())
        return moment

    def _is_held(self):
        return self._has_reached(self._allowed, self._allowed_at)

    def _allow(self, step):
        self._allowed, self._allowed_at = step, time.monotonic()
        self._limit.write_text(str(step))

    def _has_reached(self, step, since):
        return any(at > since and done >= step for at, _, done in self._entries())

    def _inject(self, fault):
        """Whether the task was there to meet it."""
        site, pid = self._site, self._site.pid(fault.task)
        is_timed = isinstance(site, sites.Launched) and fault.task != "evaluator-0"
        is_timed &= self._hardship in ("none", "frequent")
        # Shorter than the time-out, so that it passes unnoticed, or longer.
        secs = self._random.choice([0.3, 2]) * self._patience
        if fault.kind == "cut" and harness.is_alive(pid):
            site.network.cut(fault.task)
            self._pause(secs)
            site.network.heal(fault.task)
        elif fault.kind == "cut" or not sites.send(pid, sites.SIGNALS[fault.kind]):
            return False
        elif fault.kind == "freeze":
            self._pause(secs)
            sites.send(pid, signal.SIGCONT)
        elif fault.kind == "replace":
            self._wake_too_late(fault.task, site.replace(fault.task))
        elif fault.kind == "kill" and fault.moment in ("step", "checkpoint") and is_timed:
            fault.recovery_secs = self._time_recovery(fault.task, pid)
        self.faults.append(fault)
        return True

    def _wake_too_late(self, task, earlier):
        has_joined = self._shell.beat(task).get("pid") == earlier.pid
        self._wait(lambda: self._shell.beat(task).get("pid") == self._site.pid(task))
        self._pause(self._random.uniform(0, 3))
        # One that had not yet joined would wake as a second job.
        earlier.send(signal.SIGCONT if has_joined else signal.SIGKILL)
        self._wait(lambda: earlier.code is not None)
        harness.wait_until(lambda: earlier.code is not None, HANG_SECS, self._shell.logs)
        assert earlier.code >= 128 or self._shell.result(), earlier.stderr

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

    def _entries(self, latest=60):
        lines = self._diary.read_text().split("\n")[:-1]
        return [
            (float(at), int(pid), int(step)) for at, pid, step in map(str.split, lines[-latest:])
        ]

    def _pause(self, secs):
        end = time.monotonic() + secs
        self._wait(lambda: time.monotonic() > end)

    def _wait(self, condition):
        """A job hangs if it reaches no new step for HANG_SECS. A busy machine only slows it."""

        def explain():
            return f"The job hangs after {self.faults}.\n{self._shell.logs()}"

        def news():
            if self._site.is_finished() or condition():
                return "done"
            furthest = max((step for _, _, step in self._entries()), default=0)
            if furthest > self._furthest:
                self._furthest = furthest
                return "further"
            return None

        while harness.wait_until(news, HANG_SECS, explain) != "done":
            pass
