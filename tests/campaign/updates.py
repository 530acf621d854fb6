"""A job that follows a folder and publishes updates, with a server that is asked throughout."""

import gin
import numpy as np
import tensorflow as tf

from tests.campaign.arrivals import PART_ROWS, PART_STEPS, PARTS, ArrivalsTrial
from tests.campaign.trial import BATCH, STEPS
from tests.support import keyed_job
from tests.support.server import Server, assert_same_outputs, exported

IDS = np.arange(0, PART_ROWS * PARTS // 3, 7)[:, None].repeat(3, 1) * 2**33


@gin.configurable
class Telling(keyed_job.Learner):
    """Also gives the count of each row's first id."""

    def forward(self, features, context):
        seen = context.embedding("seen", features["ids"][:, 0], 1, stddev=0)[:, 0]
        return {**super().forward(features, context), "seen": tf.stop_gradient(seen) * 64 * BATCH}


class UpdatesTrial(ArrivalsTrial):
    @classmethod
    def job_flags(cls, shell, shape, loop, hardship):
        own = keyed_job.flags(model="@Telling()", update_secs=0.2, export_secs=20, export=True)
        flags = [flag for flag in own[1:] if "train_data" not in flag]
        return [
            *super().job_flags(shell, shape, loop, hardship),
            *flags,
            f"--gin_bindings=import {__name__}",
        ]

    def run(self, count, kinds=None):
        self._shell.train_dir.mkdir(exist_ok=True)
        # grpcio passes Python's time to C, whose clock is not skewed with it.
        self._server = Server(self._shell, is_ready=False, env={"UNTIDY_CLOCK": ""})
        with self._server.asked(0.2, may_be_unready=True, inputs=IDS.tolist()) as self._replies:
            super().run(count, kinds)
            self._server.wait_for_step(STEPS)

    def check(self, unbroken):
        steps = [reply.step for reply in self._replies]
        assert steps == sorted(steps), "the server went back"
        assert self._server.metric("updates_total") and not self._server.metric("damaged_total")
        ids = [keyed_job.drifting(PART_ROWS, first=PART_ROWS * n) for n in range(PARTS)]
        for reply in self._replies if unbroken else ():
            if reply.step % PART_STEPS == 0:
                trained = np.concatenate(ids[: reply.step // PART_STEPS]).ravel()
                assert reply.body["outputs"]["seen"] == (trained == IDS[:, :1]).sum(1).tolist()
        export = max((self._shell.train_dir / "export").glob("[0-9]*"))
        assert_same_outputs(self._server.answer(inputs=IDS.tolist()), exported(export, ids=IDS))
        return super().check(unbroken)

    def _is_idle(self):
        is_done = self._server.step == self._written * PART_STEPS
        return is_done and self._shell.beat("worker-0").get("state") == "idle"
