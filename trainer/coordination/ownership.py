"""Which process is each task. One that has been replaced finds out before it writes."""

import contextlib
import os
import uuid
from collections.abc import Iterator

from trainer import storage
from trainer.errors import ConfigError, Replaced, TrainerError
from trainer.run.directory import RunDir, StateFile
from trainer.storage.fence import Fence

_SUFFIX = ".scratch"
_SECOND_LOOK_SECS = 2.0


class Ownership:
    """This process's right to write as a task. `name` is that task's, or "master"."""

    def __init__(self, run_dir: RunDir, name: str) -> None:
        self.incarnation = uuid.uuid4().hex
        self._run_dir = run_dir
        self._name = name
        self._scratch = run_dir.task_path(f"{name}.{self.incarnation}{_SUFFIX}")
        # An object store has no empty folders.
        self._marker = os.path.join(self._scratch, "owner")
        self._loss: TrainerError | None = None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Takes it from any other process."""
        run_dir = self._run_dir
        with storage.writing(run_dir.path):
            storage.write_text(self._marker, "", durable=False)
            for folder in self._others():
                # In one move, which a write that is under way cannot come between.
                doomed = os.path.join(self._scratch, uuid.uuid4().hex)
                with contextlib.suppress(FileNotFoundError):
                    storage.rename(folder, doomed)
                storage.remove(doomed)
        near = (run_dir.path, run_dir.join("state"), run_dir.task_path())
        try:
            with Fence(run_dir.path, self._scratch, near, self.check).standing():
                yield
        finally:
            with contextlib.suppress(OSError, TrainerError):
                storage.remove(self._scratch)

    def check(self) -> None:
        looks = (storage.exists(self._marker) for _ in storage.pauses(_SECOND_LOOK_SECS))
        if not self._loss and not any(looks):
            self._loss = self._explain()
        if self._loss:
            raise self._loss

    def _explain(self) -> TrainerError:
        path = self._run_dir.path
        if self._others() or storage.exists(self._run_dir.state(StateFile.RUN).path):
            return Replaced(f"Another process has taken over as the {self._name} of {path}.")
        return ConfigError(
            f"{path} was deleted or moved while the job ran. Put it back and run again to resume, "
            "or run again to start afresh."
        )

    def _others(self) -> list[str]:
        names = storage.listdir(self._run_dir.task_path())
        found = (n for n in names if n.startswith(f"{self._name}.") and n.endswith(_SUFFIX))
        return [self._run_dir.task_path(name) for name in found if self.incarnation not in name]
