"""The notice of an error that a restart would not cure."""

import dataclasses

from trainer.run.directory import RunDir, StateFile


@dataclasses.dataclass(frozen=True, kw_only=True)
class Failure:
    cluster: str
    launch: str
    task: str
    code: int
    message: str
    time: float

    @classmethod
    def read(cls, run_dir: RunDir) -> "Failure | None":
        saved = run_dir.state(StateFile.FAILURE).read()
        return cls(**saved) if saved else None

    def write(self, run_dir: RunDir) -> None:
        run_dir.state(StateFile.FAILURE).write(vars(self))
