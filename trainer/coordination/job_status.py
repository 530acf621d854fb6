"""The notices that end a job for every task: finished, failed, or asked to stop by a hook."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainer import storage
from trainer.cluster.restarts import LAUNCH_ID_VARIABLE
from trainer.cluster.topology import Topology
from trainer.coordination.heartbeat import Beat
from trainer.errors import ConfigError, Held, TrainerError
from trainer.run.directory import RunDir, StateFile
from trainer.run.ending import Ending
from trainer.run.failure import Failure
from trainer.run.settings import Invocation

_CLOCK_GRAIN_SECS = 1.0


class JobStatus:
    """Tells this job's notices from those that an earlier job left in the directory."""

    def __init__(
        self,
        topology: Topology,
        ending: Ending,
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
        self._old_finish = run_dir.state(StateFile.FINISHED).read()
        self._doubts_finish = False
        # Whether this task was killed while its own job finished.
        self.is_late = bool(
            self._launch
            and self._launch == (self._old_finish or {}).get("launch")
            and previous
            and not previous.ended_for_good
        )
        self._old_stop = run_dir.state(StateFile.STOPPING).read()
        self._old_failure = Failure.read(run_dir)
        self._is_current: dict[Failure, bool] = {}
        self._relayed = False
        # The exit code has delivered them.
        if topology.is_master and previous and previous.code == Held.exit_code:
            run_dir.state(StateFile.ALERTS).remove()

    def alert(self, message: str) -> None:
        """Notes what a gate has done, so that the job ends with exit code 3 through any kill."""
        alerts = list(dict.fromkeys([*self.alerts(), message]))
        with storage.writing(self._run_dir.path):
            self._run_dir.state(StateFile.ALERTS).write(alerts)

    def alerts(self) -> list[str]:
        return self._run_dir.state(StateFile.ALERTS).read() or []

    def record_start_over(self) -> None:
        self._run_dir.state(StateFile.ORIGIN).write(self._origin)

    def finished_step(self) -> int | None:
        notice = self._run_dir.state(StateFile.FINISHED).read()
        if notice == self._old_finish:
            return None if self.starts_over or self._doubts_finish else self._step_of(notice)
        return self._step_of(notice, is_new=True)

    def doubt_finish(self, listing: Callable[[], str | None]) -> None:
        """Leaves it to the master whether a job is finished, if its data has changed since."""
        step = self.finished_step()
        if not self._old_finish or step is None or self.is_late:
            return
        if not self._ending.is_out_of_steps(step):
            found = listing()
            self._doubts_finish = found is None or found != self._old_finish.get("listing", "")

    def is_finish_in_doubt(self) -> bool:
        notice = self._run_dir.state(StateFile.FINISHED).read()
        return self._doubts_finish and notice == self._old_finish

    def finish(self, step: int, listing: str | None = "") -> None:
        """Ends the job. `listing` is a digest of its data, or None if some is left to train."""
        stop = self._run_dir.state(StateFile.STOPPING).read()
        hooks = [] if self.stop_step() is None else stop["ending"]["hooks"]
        notice = {**self._notice(step, hooks), "launch": self._launch, "listing": listing}
        self._run_dir.state(StateFile.FINISHED).write(notice)

    def stop_step(self) -> int | None:
        notice = self._run_dir.state(StateFile.STOPPING).read()
        return self._step_of(notice, is_new=notice != self._old_stop)

    def request_stop(self, hook: object, step: int) -> None:
        """Records a hook's stop with its step, so a run that loses steps still trains that far."""
        if self.stop_step() is None:
            self._run_dir.state(StateFile.STOPPING).write(
                self._notice(step, [self._ending.describe(hook)])
            )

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
        with contextlib.suppress(OSError, TrainerError):
            failure.write(self._run_dir)

    def check_failure(self) -> None:
        if notice := self._current_failure():
            raise self._relay(notice, "")

    def check_old_failure(self, context: str) -> None:
        """Raises the failure of a peer that ended before this task began, and so will not come."""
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
        if notice not in self._is_current:
            # It may be from while this process loaded, or an old one that a cache had hidden.
            margin = -_CLOCK_GRAIN_SECS if notice == self._old_failure else _CLOCK_GRAIN_SECS
            age = storage.age(self._run_dir.state(StateFile.FAILURE).path)
            self._is_current[notice] = age < time.time() - self._started + margin
        return notice if self._is_current[notice] else None

    def _relay(self, notice: Failure, context: str) -> TrainerError:
        self._relayed = True
        kind = ConfigError if notice.code == ConfigError.exit_code else TrainerError
        return kind(f"{context}{notice.task} failed: {notice.message}")

    def _notice(self, step: int, hooks: Sequence[str]) -> dict[str, object]:
        return {"ending": {**self._ending.goal, "hooks": hooks}, "step": step, "time": time.time()}

    def _step_of(self, notice: Mapping[str, Any] | None, *, is_new: bool = False) -> int | None:
        """A notice's step, if it holds for this job. A new one may name another task's hook."""
        if not notice:
            return None
        goal = dict(notice["ending"])
        hooks = goal.pop("hooks")
        holds = self._ending.is_met_by(goal) and (is_new or self._ending.has(hooks))
        return notice["step"] if holds else None
