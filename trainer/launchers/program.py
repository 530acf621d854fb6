"""Runs an Estimator program as a cluster on this machine."""

import logging
import os
import signal
from collections.abc import Callable

from trainer import storage
from trainer.cluster.restarts import ARRIVALS_VARIABLE
from trainer.errors import Stopped
from trainer.launchers.children import Main
from trainer.launchers.job_spec import JobSpec
from trainer.launchers.local import LocalCluster, Slot
from trainer.run.directory import RunDir

_log = logging.getLogger(__name__)
# For an evaluator's last evaluation, or whatever else a task does once the master has ended.
_TAIL_SECS = 6 * 3600.0


class ProgramCluster(LocalCluster):
    """A cluster whose directory is known only once the master has come to a call of `train`.

    Until then it uses the folder `scratch`. The master writes where this process does. The
    program's own code may run for any time between jobs, with no heartbeat.
    """

    def __init__(
        self, spec: JobSpec, max_restarts: int, load_main: Callable[[], Main], scratch: str
    ) -> None:
        super().__init__(spec, max_restarts, load_main, RunDir(scratch))
        self._arrivals = os.path.join(scratch, "arrivals")
        storage.makedirs(self._arrivals)
        for task in spec.tasks():
            storage.write_text(os.path.join(self._arrivals, str(task)), "", durable=False)

    def _announce(self) -> None:
        _log.info("Started %d tasks.", len(self._slots))

    def _environ(self) -> dict[str, str]:
        return {**super()._environ(), ARRIVALS_VARIABLE: self._arrivals}

    def _main_of(self, slot: Slot) -> Main | None:
        """The master runs the program to its end, with its exit handlers, which a fork cannot."""
        return None if slot is self._slots[0] else super()._main_of(slot)

    def _log_of(self, slot: Slot) -> str | None:
        return None if slot is self._slots[0] else slot.log

    def _relay_master_log(self) -> None:
        """There is none. This follows the master to its model_dir instead."""
        paths = [os.path.join(self._arrivals, str(slot.task)) for slot in self._slots]
        folders = [os.fsdecode(storage.read_bytes(path)) for path in paths]
        if all(folders) and folders[0] != self._run_dir.path:
            self._run_dir = RunDir(folders[0])
            with storage.writing(self._run_dir.path):
                self._list_tasks()
                for slot in self._slots[1:] if storage.is_local(folders[0]) else ():
                    slot.log = self._run_dir.join("logs", f"{slot.task}.log")
                    storage.makedirs(os.path.dirname(slot.log))

    def _show_progress(self) -> None:
        """The master shows its own."""

    def _follow_request(self) -> None:
        """A program's input is shared out among the workers that it began with."""

    def _is_needed_again(self) -> bool:
        return False

    def _should_beat(self, slot: Slot) -> bool:
        is_in_job = slot.beat is not None and slot.beat.code is None
        return is_in_job or bool(slot.child and slot.child.is_stopped())

    def _conclude(self, code: int) -> int:
        """A task that is killed by now is not restarted, except for the evaluator."""
        evaluators = [slot for slot in self._slots if slot.task.type == "evaluator"]
        for slot in evaluators:
            self._await_exits(_TAIL_SECS, only=[slot])
            while (slot.code or 0) >= 128 and not self._signal:
                self._restart(slot)
                self._await_exits(_TAIL_SECS, only=[slot])
            if slot.has_failed:
                return self._fail(slot)
            if slot.code != 0:
                cause = self._signal or signal.SIGTERM
                raise Stopped("The evaluator was stopped before its last evaluation.", cause)
        return super()._conclude(code)
