"""Variables that are alike, packed together and cut into equal shards.

A step then moves and updates one tensor for each group and shard, however many variables the
model has, and every ps task holds the same amount. A group reads, applies, saves and restores
itself, so a new kind of variable is a new Group, with its Binding, and a line in `Store`.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Container, Iterator, Mapping, Sequence

import tensorflow as tf

from trainer.base.graphs import Node, clock_after, scratch_variable
from trainer.checkpoints.bundle import Entry
from trainer.optimizers import Optimizer
from trainer.variables.changes import Change
from trainer.variables.specs import VariableSpec


@dataclasses.dataclass(frozen=True)
class Home:
    """Where a group lives. Tasks that give the same `name` and `devices` share its variables."""

    name: str
    devices: Sequence[str]
    # The type in which trained float32 values cross the network.
    wire_dtype: tf.DType | None = None

    @contextlib.contextmanager
    def on(self, shard: int, after: Sequence[Node] = ()) -> Iterator[None]:
        """Places ops beside a shard, once that shard's entry of `after` has run."""
        with tf.device(self.devices[shard]), tf.control_dependencies(after[shard : shard + 1]):
            yield


class Pull:
    """One step's reading of the groups. Each shard is read once its entry of `after` has run.

    With `timed`, `arrivals` collects the time at which each read reaches this task.
    """

    def __init__(self, groups: Sequence["Group"], after: Sequence[Node], timed: bool) -> None:
        self.after = after
        self.arrivals: list[tf.Tensor] = []
        self._timed = timed
        self.values = {group: group.read(self) for group in groups}

    def arrived(self, value: tf.Tensor) -> tf.Tensor:
        if not self._timed:
            return value
        self.arrivals.append(clock_after([value]))
        # Otherwise one thread could run the whole model before it reads the clock.
        with tf.control_dependencies(self.arrivals[-1:]):
            return tf.identity(value)


@dataclasses.dataclass(frozen=True)
class Share:
    """The part of an update's rows that one building of the model sees.

    Exactly one share of an update `leads`.
    """

    fraction: tf.Tensor
    leads: bool


class Binding(abc.ABC):
    """A group's part in one building of the model, which runs once `loaded` has."""

    loaded: Sequence[Node] = ()

    @abc.abstractmethod
    def value(self, spec: VariableSpec) -> tf.Tensor | tf.Variable:
        """What the model gets from `get_variable`."""

    def lookups(self) -> list[tf.Operation]:
        """Once the model is built: its ops that still wait for rows from this group."""
        return []

    def answer(self, lookups: Sequence[tf.Operation]) -> None:
        """Gives some of those ops their rows. None of them needs another's result."""
        raise NotImplementedError

    def sources(self) -> list[tf.Tensor]:
        """The tensors whose gradients `change` wants."""
        return []

    @abc.abstractmethod
    def change(self, gradients: Sequence[tf.Tensor], share: Share) -> Change | None:
        """None when the step leaves the group as it is."""


@dataclasses.dataclass(frozen=True)
class Saved:
    """The checkpoint to restore from, and the names that it has. `zero` is a fed int64 0."""

    prefix: tf.Tensor
    names: Container[str]
    zero: tf.Tensor


@dataclasses.dataclass
class Copy:
    """The ops behind a snapshot. `entries` has what each device writes; None is this task."""

    take: list[tf.Operation] = dataclasses.field(default_factory=list)
    release: list[tf.Operation] = dataclasses.field(default_factory=list)
    finite: list[tf.Tensor] = dataclasses.field(default_factory=list)
    entries: dict[str | None, list[Entry]] = dataclasses.field(default_factory=dict)


class Group(abc.ABC):
    """Each shard has its weights, and then the optimizer's slots, all of `shard_shape`."""

    def __init__(
        self,
        members: Sequence[VariableSpec],
        home: Home,
        optimizer: Optimizer | None,
        shard_shape: tuple[int, ...],
    ) -> None:
        self.members = list(members)
        self.home = home
        self.optimizer = optimizer
        self.dtype = members[0].dtype
        self.shards = range(len(home.devices))
        self._shard_shape = shard_shape
        slots = optimizer.slots() if optimizer else {}
        # What follows a variable's name in a checkpoint, and the value that it starts from.
        self._suffixes = {"": 0.0, **{f"/{slot}": first for slot, first in slots.items()}}
        self._live = self._allocate("live")

    def read(self, pull: Pull) -> tf.Tensor | None:
        """What a step takes before it has seen its batch."""
        return None

    @abc.abstractmethod
    def bind(self, pull: Pull) -> Binding: ...

    @abc.abstractmethod
    def split(self, change: Change) -> Sequence[Change]:
        """Each shard's part of a change."""

    @abc.abstractmethod
    def apply(self, shard: int, change: Change, step: tf.Tensor) -> tf.Operation: ...

    @abc.abstractmethod
    def restore(self, saved: Saved, after: Sequence[Node]) -> list[Node]:
        """An op for each shard, which follows its entry of `after`. Absent slots start afresh."""

    def snapshot(self, copy: Copy) -> None:
        """Adds this group. A copy shares its buffer until the next update of a whole shard."""
        copies = self._allocate("snapshot")
        for suffix in self._suffixes:
            values = []
            for shard in self.shards:
                live, kept = self._live[shard][suffix], copies[shard][suffix]
                with self.home.on(shard):
                    copy.take.append(kept.assign(live, read_value=False))
                    copy.release.append(tf.raw_ops.DestroyResourceOp(resource=kept.handle))
                    values.append(kept.read_value())
                    if self.optimizer and not suffix:
                        copy.finite.append(tf.reduce_all(tf.math.is_finite(values[-1])))
            for device, (part, value) in self._entries(values):
                named = part.named(part.tensor.name + suffix)
                copy.entries.setdefault(device, []).append((named, value))

    def free(self) -> list[tf.Operation]:
        """Ops that give back the group's memory, which a ps would otherwise keep for ever."""
        ops = []
        for shard, state in enumerate(self._live):
            with self.home.on(shard):
                ops += [tf.raw_ops.DestroyResourceOp(resource=v.handle) for v in state.values()]
        return ops

    def narrowed(self, values: tf.Tensor) -> tf.Tensor:
        """Weights or gradients in the type that they cross the network in."""
        narrows = self.home.wire_dtype and self.dtype == tf.float32 and self.optimizer
        return tf.cast(values, self.home.wire_dtype) if narrows else values

    def widened(self, values: tf.Tensor) -> tf.Tensor:
        return tf.cast(values, self.dtype)

    @abc.abstractmethod
    def _entries(self, shards: Sequence[tf.Tensor]) -> Iterator[tuple[str | None, Entry]]:
        """The members' values within these packed ones, each with the device that writes it."""

    def _allocate(self, label: str) -> list[Mapping[str, tf.Variable]]:
        def state(shard: int) -> dict[str, tf.Variable]:
            with self.home.on(shard), tf.name_scope(f"{self.home.name}/{label}/{shard}/"):
                return {
                    suffix: scratch_variable(self._shard_shape, self.dtype, f"part_{index}")
                    for index, suffix in enumerate(self._suffixes)
                }

        return [state(shard) for shard in self.shards]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
