"""The notices that end a job for every task: finished, failed, or asked to stop by a hook."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from trainer.cluster.restarts import LAUNCH_ID_VARIABLE
from trainer.cluster.topology import Topology
from trainer.coordination.heartbeat import Beat
from trainer.errors import ConfigError, TrainerError
from trainer.run.directory import RunDir, StateFile
from trainer.run.failure import Failure
from trainer.run.settings import Invocation


class Verdicts:
    """Tells this job's notices from those that an earlier job left in the directory."""

    def __init__(
        self,
        topology: Topology,
        ending: Mapping[str, object],
        run_dir: RunDir,
        invocation: Invocation,
        previous: Beat | None,
    ) -> None:
        self._topology = topology
        self._run_dir = run_dir
        self._ending = ending
        self._started = invocation.started
        self._launch = invocation.environ.get(LAUNCH_ID_VARIABLE, "")
        self._origin = {"launch": self._launch, "config": invocation.config_digest}
        # With no launch id, a restart is the same command after an end that schedulers retry.
        restarted = run_dir.state(StateFile.ORIGIN).read() == self._origin and bool(
            self._launch or not (previous and previous.ended_for_good)
        )
        self.starts_over = invocation.start_new_model and not restarted
        self._old_finish = run_dir.state(StateFile.FINISHED).read() if self.starts_over else None
        self._old_failure = Failure.read(run_dir)
        self._relayed = False

    def record_start_over(self) -> None:
        self._run_dir.state(StateFile.ORIGIN).write(self._origin)

    def finished_step(self) -> int | None:
        notice = self._run_dir.state(StateFile.FINISHED).read()
        return None if notice == self._old_finish else self._step_of(notice)

    def finish(self, step: int) -> None:
        self._run_dir.state(StateFile.FINISHED).write(self._notice(step))

    def stop_step(self) -> int | None:
        return self._step_of(self._run_dir.state(StateFile.STOPPING).read())

    def request_stop(self, step: int) -> None:
        """The step is kept, so that a run that rolls back still trains that far."""
        if self.stop_step() is None:
            self._run_dir.state(StateFile.STOPPING).write(self._notice(step))

    def fail(self, code: int, message: str) -> None:
        if self._relayed or self._current_failure():
            return
        failure = Failure(
            cluster=self._topology.identity,
            launch=self._launch,
            task=str(self._topology.task),
            code=code,
            message=message,
            time=time.time(),
        )
        with contextlib.suppress(OSError):
            failure.write(self._run_dir)

    def check_failure(self) -> None:
        if notice := self._current_failure():
            raise self._relay(notice, "")

    def check_old_failure(self, context: str) -> None:
        """For a task that waited in vain: a peer that failed before it began will not come."""
        notice = Failure.read(self._run_dir)
        if notice and not self._launch and self._topology.shares_job(notice.cluster):
            raise self._relay(notice, f"{context} Earlier, ")

    def forget_old_failure(self) -> None:
        if not self._current_failure():
            self._run_dir.state(StateFile.FAILURE).remove()

    def _current_failure(self) -> Failure | None:
        notice = Failure.read(self._run_dir)
        if not notice or not self._topology.shares_job(notice.cluster):
            return None
        if self._launch:
            return notice if notice.launch == self._launch else None
        return notice if notice != self._old_failure or notice.time > self._started else None

    def _relay(self, notice: Failure, context: str) -> TrainerError:
        self._relayed = True
        kind = ConfigError if notice.code == ConfigError.exit_code else TrainerError
        return kind(f"{context}{notice.task} failed: {notice.message}")

    def _notice(self, step: int) -> dict[str, object]:
        return {"ending": self._ending, "step": step, "time": time.time()}

    def _step_of(self, notice: Mapping[str, Any] | None) -> int | None:
        return notice["step"] if notice and notice["ending"] == self._ending else None
