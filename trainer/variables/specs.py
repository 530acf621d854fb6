"""What the trainer knows of each of a model's variables."""

import dataclasses
import enum

from trainer.checkpoints.bundle import TensorInfo


class Kind(enum.Enum):
    """How a step changes a variable."""

    TRAINED = "trained"  # by an optimizer
    FROZEN = "frozen"
    ADDED = "added"  # the model adds to it: every replica's change counts
    ASSIGNED = "assigned"  # the model assigns it: replicas' values are averaged


@dataclasses.dataclass(frozen=True)
class VariableSpec(TensorInfo):
    """An embedding is a variable of which training reads only some rows at a time."""

    kind: Kind
    is_embedding: bool
