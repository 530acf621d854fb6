"""The master's announcement of one unbroken stretch of training."""

import dataclasses
from collections.abc import Mapping, Sequence

from trainer.pipeline.plan import Plan
from trainer.run.directory import RunDir, StateFile


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    """Any fault among its `members` ends a generation, and the master announces another."""

    id: int
    # Earlier generations whose weights this one took over on the ps tasks, with no restore.
    ancestors: Sequence[int]
    plan: Plan
    # Each task that it cannot do without, and that task's incarnation.
    members: Mapping[str, str]
    checkpoint_step: int
    fingerprint: str
    layout: str = ""
    # For each variable whose optimizer slots began on trained weights: at which step.
    slots_began: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def publish(self, run_dir: RunDir) -> None:
        run_dir.state(StateFile.GENERATION).write({**vars(self), "plan": self.plan.to_json()})

    @classmethod
    def read(cls, run_dir: RunDir) -> "Generation | None":
        saved = run_dir.state(StateFile.GENERATION).read()
        return cls(**{**saved, "plan": Plan.from_json(saved["plan"])}) if saved else None
