"""What the trainer knows of each of a model's variables."""

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from trainer.checkpoints.bundle import TensorInfo
from trainer.checkpoints.contents import describe_keyed
from trainer.optimizers import Constraint, Optimizer

# From this size, a variable that looks like a table but is updated whole gets a warning.
LARGE_BYTES = 1 << 20
Initializer: TypeAlias = Callable[..., tf.Tensor] | tf.Tensor | np.ndarray | None


class Kind(enum.Enum):
    """How a step changes a variable. The model's own ops write the last four."""

    TRAINED = enum.auto()  # by an optimizer
    FROZEN = enum.auto()
    SUMMED = enum.auto()  # something of the batch is added: every replica's change counts
    TICKED = enum.auto()  # a constant is added: once an update
    AVERAGED = enum.auto()  # it is assigned, or moved towards a value: replicas' are averaged
    HELD = enum.auto()  # Trainer.freeze matches it, so the writes are dropped


class Keying(NamedTuple):
    """The settings of `context.embedding`, and the run's seed."""

    stddev: float = 0.0
    min_count: int = 1
    max_idle_steps: int | None = None
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of a `get_variable` call or, with a `keying`, those for a keyed table."""

    name: str
    shape: tf.TensorShape
    dtype: tf.DType
    initializer: Initializer
    trainable: bool
    constraint: Constraint | None
    keying: Keying | None = None
    keys: tf.Tensor | None = None  # of a lookup in a keyed table, as the model gave them
    l2: float = 0.0


@dataclasses.dataclass(frozen=True)
class VariableSpec(TensorInfo):
    """A variable's name, shape and type, and how training uses it.

    An embedding is a variable of which training reads only some rows at a time.
    One with a `keying` has a row for each key, and none in its `shape`.
    """

    kind: Kind
    is_embedding: bool
    keying: Keying | None = None
    # Applied after each update. Stored runs know their variables by the repr, so it is left out.
    constraint: Constraint | None = dataclasses.field(default=None, repr=False, compare=False)
    l2: float = dataclasses.field(default=0.0, repr=False, compare=False)  # see model.L2

    def describe(self) -> str:
        return describe_keyed(self) if self.keying else super().describe()


class Optimization(NamedTuple):
    """What trains a variable, and the step at which it took over any weights trained before."""

    optimizer: Optimizer
    first_step: int | None = None
