"""The master's announcement of one unbroken stretch of training."""

import dataclasses
from collections.abc import Mapping, Sequence

from trainer.pipeline.plan import Plan
from trainer.run.computation import Computation
from trainer.run.directory import RunDir, StateFile
from trainer.run.parts import PartRecord


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    """A stretch of training by one set of tasks. A fault among its `members` ends it.

    Once all of `plan` is trained, the master publishes the same generation with the next. Before
    it has weights, it is published as OPENING, so that the workers build their graphs while the
    master does. That one's plan and part may yet change, and nobody trains them.
    """

    id: int
    # Earlier generations whose weights this one took over on the ps tasks, with no restore.
    ancestors: Sequence[int] = ()
    plan: Plan
    part: PartRecord
    is_weighted: bool = False
    is_last_plan: bool = True
    # Each task that it cannot do without, and that task's incarnation.
    members: Mapping[str, str]
    checkpoint_step: int
    fingerprint: str
    layout: str = ""
    # What the master computes from a batch. A worker that would compute otherwise may not join.
    computation: Computation = dataclasses.field(default_factory=dict)
    # For each variable whose optimizer slots began on trained weights: at which step.
    slots_began: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def workers(self) -> list[str]:
        """The members that train, the master first."""
        return [task for task in self.members if not task.startswith("ps-")]

    def publish(self, run_dir: RunDir, file: StateFile = StateFile.GENERATION) -> None:
        nested = {"plan": self.plan.to_json(), "part": self.part.to_json()}
        run_dir.state(file).write(vars(self) | nested)

    @classmethod
    def read(cls, run_dir: RunDir, file: StateFile = StateFile.GENERATION) -> "Generation | None":
        saved = run_dir.state(file).read()
        if not saved:
            return None
        nested = {
            "plan": Plan.from_json(saved["plan"]),
            "part": PartRecord.from_json(saved["part"]),
        }
        return cls(**saved | nested)
