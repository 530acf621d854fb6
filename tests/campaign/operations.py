"""A run that gains a column, meets a day that its gate rejects, and is rolled back across both."""

import functools
import signal

import numpy as np

from tests.campaign.sites import Launched
from tests.campaign.trial import PEER_TIMEOUT_SECS, Fault, Trial
from tests.support import days, harness, jobs, keyed_job

DAY_ROWS = 256
DAY_STEPS = DAY_ROWS // keyed_job.BATCH
BEFORE, AFTER, UNDONE, REJECTED = range(4), range(4, 8), 2, 5
CHANGED = jobs.flags(
    NpzSource__features="['ids', 'extra']", Operated__width=6, accept_changes=True
)[1:]


def write_days(folder, numbers):
    for number in numbers:
        days.write(folder / "data", number, rows=DAY_ROWS, is_bad=number == REJECTED)


class OperationsTrial(Trial):
    """Three jobs and a rollback. Faults meet the second job, the rollback and the replay."""

    def __init__(self, shell, *arguments):
        write_days(shell.folder, BEFORE)
        super().__init__(shell, *arguments)

    @classmethod
    def job_flags(cls, shell, shape, loop, hardship):
        bindings = {"Operated__keyed": "['seen']", "NpzSource__features": "['ids']"}
        bindings |= {"optimizer": "{'seen': @SGD(), '': @Adam()}", "loop": loop, "mode": shape.mode}
        bindings |= {"part_gate": "@Gate()", "Gate__metric": "labels", "Gate__at_most": 0.9}
        if not shape.evaluator:
            return days.flags(**bindings, peer_timeout_secs=PEER_TIMEOUT_SECS)
        days.write(shell.folder / "held", max(AFTER) + 1)
        bindings["eval_data"] = "@held/NpzSource()"
        flags = days.flags(**bindings, peer_timeout_secs=PEER_TIMEOUT_SECS)
        return [*flags, "--gin.held/NpzSource.files=held"]

    @classmethod
    def unbroken_weights(cls, folder, shape, hardship="operations"):
        """Of a run that never had either day. As in the replay, it is widened at step 0."""
        with harness.Shell(folder) as shell:
            roles = ["launch", f"--workers={shape.workers}", f"--ps={shape.ps}"]
            flags = cls.job_flags(shell, shape, "monitored", hardship)
            write_days(folder, set(BEFORE) - {UNDONE})
            shell.run(*flags, "--gin.Trainer.max_steps=0")
            wider = jobs.flags(Operated__width=6, accept_changes=True)[1:]
            shell.start(*roles, *flags, *wider).wait(secs=600)
            write_days(folder, set(AFTER) - {REJECTED})
            shell.start(*roles, *flags, *CHANGED).wait(secs=600)
            return jobs.weights(shell.train_dir)

    def run(self, count, kinds=None):
        self._finish()
        write_days(self._shell.folder, AFTER)
        first = len(BEFORE) * DAY_STEPS
        self._train(first, first + 2 * DAY_STEPS, (count - 1) // 2, kinds)
        self._roll_back()
        self._train(0, 5 * DAY_STEPS, count // 2, kinds)

    def check(self, unbroken):
        kept = [day for day in (*BEFORE, *AFTER) if day != UNDONE]
        told = [(part["name"], part["rejected"]) for part in self._shell.result()["parts"]]
        assert told == [(f"{day}.npz", day == REJECTED) for day in kept]
        if unbroken:
            jobs.assert_same_weights(jobs.weights(self._shell.train_dir), unbroken)
            return 0
        ids = np.concatenate([days.ids(day, DAY_ROWS) for day in kept if day != REJECTED])
        expected, _ = keyed_job.expected_counts(ids)
        found = keyed_job.counts(self._shell.train_dir, "seen")
        assert found.keys() == expected.keys()
        assert all(found[key] >= expected[key] for key in expected), "an update was lost"
        repeats = int(sum(found.values()) - sum(expected.values()))
        assert repeats <= len(self.faults) * self._shape.most_repeated * 3
        return repeats

    def _train(self, first, last, count, kinds):
        """Runs the changed job, with a fault for the master's change and others up to a step."""
        self._furthest, steps = 0, np.linspace(first, last, count + 1)[1:].astype(int)
        self._diary.write_text("")
        self._allow(first)
        self._site = Launched(self._shell, self._shape, [*self._flags, *CHANGED], final_code=3)
        for index, step in enumerate(steps):
            self._allow(step)
            task, moment = self._random.choice(self._shape.tasks), "step"
            if index:
                self._await(moment, step - self._random.randrange(1, DAY_STEPS // 2))
            else:
                self._wait(self._is_switching)
                task, moment = "worker-0", "change"
            fault = Fault(self._random.choice(kinds or self._site.kinds), task, moment)
            self._wait(functools.partial(self._inject, fault))
            assert fault in self.faults and not self._site.is_finished(), f"{fault} came too late"
        self._finish()

    def _roll_back(self):
        command = ["rollback", f"--without=data/{UNDONE}.npz"]
        killed = self._shell.start(*command)
        harness.wait_until(lambda: self._is_switching() or killed.code is not None)
        killed.send(signal.SIGKILL)
        killed.wait(128 + signal.SIGKILL)
        self.faults.append(Fault("kill", "rollback", "rollback"))
        self._shell.run(*command)

    def _is_switching(self):
        return (self._shell.train_dir / "state/staged").exists()

    def _finish(self):
        self._allow(10**6)
        self._wait(lambda: False)
