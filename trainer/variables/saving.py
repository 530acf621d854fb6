"""What a group is given, and what it gives, when it is saved or restored."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from trainer.base.graphs import Node, Session
from trainer.checkpoints.bundle import Draft, Entry, Slice, TensorInfo
from trainer.checkpoints.deltas import Chain
from trainer.errors import TrainerError
from trainer.optimizers import Slot

SAMPLED = 1 << 16  # values of each variable, for its histogram
# Builds an op on a shard, which fails unless this task may overwrite what that shard holds.
Permit: TypeAlias = Callable[[int], Node]


class Origin(NamedTuple):
    """A checkpoint to restore from: its fed prefix, and the names that it has."""

    prefix: tf.Tensor
    names: Mapping[str, TensorInfo]


@dataclasses.dataclass(frozen=True)
class Saved:
    """The ends of the chain to restore from. `step` is fed, and `zero` is a fed int64 0.

    What has no fixed size is left to `loaders`. A keyed table may set aside `reservable` bytes on
    each shard to grow into.
    """

    base: Origin
    tip: Origin
    step: tf.Tensor
    zero: tf.Tensor
    permit: Permit
    reservable: int
    loaders: list[Callable[[Session, Chain], None]]

    @property
    def has_deltas(self) -> bool:
        return self.tip is not self.base

    def whole_in(self, variable: TensorInfo) -> Origin:
        """The newest end that has all of a variable.

        Deltas have only some rows of a table, and another model or optimizer may have written them.
        """
        is_whole = self.has_deltas and self.tip.names[variable.name].shape == variable.shape
        return self.tip if is_whole else self.base


@dataclasses.dataclass(frozen=True)
class Writing:
    """One checkpoint on its way to a draft. A delta has the rows that changed `since` a step.

    `rest` gets the seconds that each piece took, and may leave the cores to training for a while.
    """

    session: Session
    draft: Draft
    step: int
    since: int | None
    rest: Callable[[float], None]


@dataclasses.dataclass
class Copy:
    """The ops behind a snapshot. `entries` has what each device writes; None is this task.

    Tables that are not copied are left to `writers`, which yield what this task is to write.
    `samples` has a tensor with some of each variable's first values.
    """

    after: Sequence[Node]  # for each shard
    take: list[tf.Operation] = dataclasses.field(default_factory=list)
    release: list[tf.Operation] = dataclasses.field(default_factory=list)
    finite: dict[Slice, tf.Tensor] = dataclasses.field(default_factory=dict)
    entries: dict[str | None, list[Entry]] = dataclasses.field(default_factory=dict)
    writers: list[Callable[[Writing], Iterator[Entry]]] = dataclasses.field(default_factory=list)
    samples: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)


def not_finite(name: str, step: int) -> TrainerError:
    return TrainerError(
        f"The variable {name!r} is not finite at step {step}, so nothing was saved. Lower the "
        "learning rate or set the optimizer's clip_norm, then run again to resume from the last "
        "checkpoint."
    )


def in_checkpoint(rows: Slice, part: Slot) -> Slice:
    """Where a checkpoint has some of a variable's weights, or a slot for them."""
    variable = rows.tensor
    name = f"{variable.name}/{part.name}" if part.name else variable.name
    shape = variable.shape[:1] if part.per_row else variable.shape
    return Slice(TensorInfo(name, shape, variable.dtype), rows.rows)
