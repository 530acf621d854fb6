"""A job that follows a folder while files and ids arrive, with admission and forgetting on."""

import numpy as np

from tests.campaign.trial import BATCH, PEER_TIMEOUT_SECS, ROWS, STEPS, Trial
from tests.support import keyed_job

PART_STEPS = 16
PART_ROWS, PARTS = PART_STEPS * BATCH, STEPS // PART_STEPS


def write_parts(folder, numbers):
    for number in numbers:
        keyed_job.write_part(folder / f"data/{number}.npz", PART_ROWS, PART_ROWS * number)


class ArrivalsTrial(Trial):
    """A file comes only when the job may train it, and goes once a result lists a later one."""

    moments = (*Trial.moments, "waiting")
    _written = 0

    @classmethod
    def job_flags(cls, shell, shape, loop, hardship):
        bindings = {"model": "@Learner()", "optimizer": "{'seen|gated': @SGD(), '': @Adam()}"}
        bindings |= {"train_data": "@NpzSource()", "NpzSource__files": shell.folder / "data"}
        bindings |= {"NpzSource__parts": "file", "follow_secs": 0.2, "evaluate_parts": True}
        bindings |= {"eval_data": "@Drift()", "Drift__rows": ROWS, "keep_exports": 2}
        bindings |= {"max_steps": STEPS, "loop": loop, "mode": shape.mode}
        return keyed_job.flags(**bindings, peer_timeout_secs=PEER_TIMEOUT_SECS)

    @classmethod
    def unbroken_weights(cls, folder, shape, hardship="arrivals"):
        write_parts(folder, range(PARTS))
        return super().unbroken_weights(folder, shape, hardship)

    def check(self, unbroken):
        names = [part["name"] for part in self._shell.result()["parts"]]
        assert names == [f"{number}.npz" for number in range(PARTS)]
        assert len(keyed_job.table(self._shell.train_dir, "vectors")) < 1000, "none was forgotten"
        return super().check(unbroken)

    def _repeats(self):
        """In updates of ids, of which a row has three."""
        ids = [keyed_job.drifting(PART_ROWS, first=PART_ROWS * n) for n in range(PARTS)]
        expected, _ = keyed_job.expected_counts(np.concatenate(ids))
        found = keyed_job.counts(self._shell.train_dir, "seen")
        assert found.keys() == expected.keys()
        assert all(found[key] >= expected[key] for key in expected), "an update was lost"
        gated = keyed_job.counts(self._shell.train_dir, "gated")
        assert gated and all(count <= found[key] for key, count in gated.items())
        repeats = int(sum(found.values()) - sum(expected.values()))
        assert repeats <= len(self.faults) * self._shape.most_repeated * 3
        return repeats

    def _allow(self, step):
        super()._allow(step)
        count = min(-(-step // PART_STEPS), PARTS)
        write_parts(self._shell.folder, range(self._written, count))
        self._written = max(count, self._written)
        for part in self._shell.result().get("parts", [])[:-1]:
            (self._shell.folder / "data" / part["name"]).unlink(missing_ok=True)

    def _await(self, moment, step):
        if moment != "waiting":
            return super()._await(moment, step)
        self._limit.write_text(str(2 * STEPS))
        self._wait(self._is_idle)
        return moment

    def _has_reached(self, step, since):
        return super()._has_reached(step, since) or self._is_idle()

    def _is_idle(self):
        is_done = self._shell.result().get("step") == self._written * PART_STEPS
        return is_done and self._shell.beat("worker-0").get("state") == "idle"
