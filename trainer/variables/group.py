"""Variables that are alike, packed together and cut into equal shards.

A step then moves and updates one tensor for each group and shard, however many variables the
model has, and every ps task holds the same amount. A group reads, applies, saves and restores
itself, so a new kind of variable is a new Group, with its Binding, and a line in `Store`.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.base.graphs import Node, clock_after, host_of, on_host, scratch_variable
from trainer.base.hashing import stable_seed
from trainer.checkpoints.bundle import Entry
from trainer.optimizers import Constraint, Slot
from trainer.variables.changes import Change
from trainer.variables.keyed.access import KeyedTable
from trainer.variables.repeatable import Draws
from trainer.variables.saving import SAMPLED, Copy, Saved, in_checkpoint
from trainer.variables.specs import Kind, Optimization, VariableSpec


@dataclasses.dataclass(frozen=True)
class Home:
    """Where a group lives. Tasks that give the same `name` and `devices` share its variables."""

    name: str
    devices: Sequence[str]
    # The type in which trained float32 values cross the network.
    wire_dtype: tf.DType | None = None
    # Whether another step's update may come between a step's reading and its own.
    is_shared: bool = False

    @contextlib.contextmanager
    def on(self, shard: int, after: Sequence[Node] = ()) -> Iterator[None]:
        """Places ops beside a shard, once that shard's entry of `after` has run."""
        with tf.device(self.devices[shard]), tf.control_dependencies(after[shard : shard + 1]):
            yield

    def hosts(self) -> "Home":
        """The same shards, in their tasks' main memory."""
        return dataclasses.replace(self, devices=[host_of(device) for device in self.devices])


class Pull:
    """One step's reading of the groups. Each shard is read once its entry of `after` has run.

    With `timed`, `arrivals` collects the time at which each read reaches this task.
    """

    def __init__(self, groups: Sequence["Group"], after: Sequence[Node], timed: bool) -> None:
        self.after = after
        self.arrivals: list[tf.Tensor] = []
        self._timed = timed
        self.values = {group: group.read(self) for group in groups}

    def lock(self, mutex: tf.Tensor) -> tf.Tensor:
        """Takes a mutex once the `values` are here, and lets nothing use them before."""
        values = {group: value for group, value in self.values.items() if value is not None}
        with on_host(), tf.control_dependencies(list(values.values())):
            lock = tf.raw_ops.MutexLock(mutex=mutex)
        self.arrivals.append(clock_after([lock]))
        for group, value in values.items():
            with group.beside_model(), tf.control_dependencies(self.arrivals[-1:]):
                self.values[group] = tf.identity(value)
        return lock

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
    def value(self, spec: VariableSpec) -> tf.Tensor | tf.Variable | KeyedTable:
        """What the model gets from `get_variable`, or for a keyed table."""

    def lookups(self) -> list[tf.Operation]:
        """Once the model is built: its ops that still wait for rows from this group."""
        return []

    def answer(self, lookups: Sequence[tf.Operation]) -> None:
        """Gives some of those ops their rows. None of them needs another's result."""
        raise NotImplementedError

    def finish(self) -> None:
        """Called once every lookup has been answered."""
        return

    def sources(self) -> list[tf.Tensor]:
        """The tensors whose gradients `change` wants."""
        return []

    @abc.abstractmethod
    def change(self, gradients: Sequence[tf.Tensor | None], share: Share) -> Change | None:
        """None when the step leaves the group as it is."""


class Census(NamedTuple):
    rows: tf.Tensor
    added: tf.Tensor


# To a shard, the weights are one more slot, whose name adds nothing to its variable's.
_WEIGHTS = Slot("", 0.0)
_FIXED = (Kind.FROZEN, Kind.HELD)


class Group(abc.ABC):
    """Each shard has its weights, and then the optimizer's slots."""

    def __init__(
        self,
        members: Sequence[VariableSpec],
        home: Home,
        optimization: Optimization | None,
        shard_shape: tuple[int | None, ...],
    ) -> None:
        self.members = list(members)
        self.home = home
        self.optimization = optimization
        self.optimizer = optimizer = optimization.optimizer if optimization else None
        self.dtype = members[0].dtype
        self.may_diverge = self.dtype.is_floating and members[0].kind not in _FIXED
        self.shards = range(len(home.devices))
        self._shard_shape = shard_shape
        slots = optimizer.slots_for(is_embedding=members[0].is_embedding) if optimizer else []
        self.parts = [_WEIGHTS, *slots]
        self._live = self._allocate(home, "live")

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
        """Adds this group. On a CPU, a copy shares its buffer until a whole shard is updated."""
        hosts, copies = self.home.hosts(), self._allocate(self.home.hosts(), "snapshot")
        for index, part in enumerate(self.parts):
            values = []
            for shard in self.shards:
                with self.home.on(shard, copy.after):
                    live, kept = self._live[shard][index].read_value(), copies[shard][index]
                with hosts.on(shard, copy.after):
                    copy.take.append(kept.assign(live, read_value=False))
                    copy.release.append(tf.raw_ops.DestroyResourceOp(resource=kept.handle))
                with hosts.on(shard):
                    values.append(kept.read_value())
            for device, (rows, value) in self._entries(values):
                copy.entries.setdefault(device, []).append((in_checkpoint(rows, part), value))
                if part is _WEIGHTS:
                    with tf.device(value.device):
                        if self.may_diverge:
                            copy.finite[rows] = tf.reduce_all(tf.math.is_finite(value))
                        if not rows.rows.start:
                            copy.samples[rows.tensor.name] = tf.reshape(value, [-1])[:SAMPLED]

    def census(self) -> dict[str, Census]:
        """For each member that grows."""
        return {}

    def beside_model(self) -> contextlib.AbstractContextManager[None]:
        """Places the group's values where the model runs. Integers do not suit a GPU."""
        return contextlib.nullcontext() if self.dtype.is_floating else on_host()

    def free(self) -> list[tf.Operation]:
        """Ops that give back the group's memory, which a ps would otherwise keep for ever."""
        ops = []
        for shard, state in enumerate(self._live):
            with self.home.on(shard):
                ops += [tf.raw_ops.DestroyResourceOp(resource=v.handle) for v in state]
        return ops

    def narrowed(self, values: tf.Tensor) -> tf.Tensor:
        """Weights or gradients in the type that they cross the network in."""
        narrows = self.home.wire_dtype and self.dtype == tf.float32 and self.optimizer
        return tf.cast(values, self.home.wire_dtype) if narrows else values

    def widened(self, values: tf.Tensor) -> tf.Tensor:
        return tf.cast(values, self.dtype)

    def _entries(self, shards: Sequence[tf.Tensor]) -> Iterator[tuple[str | None, Entry]]:
        """For `snapshot`: the members' values within these, each with the device that writes it."""
        raise NotImplementedError

    def _optimize(
        self,
        shard: int,
        gradient: tf.Tensor,
        rows: tf.Tensor | None,
        step: tf.Tensor,
        known: Sequence[tf.Tensor] = (),
        constraint: Constraint | None = None,
    ) -> tf.Operation:
        assert self.optimization
        optimizer, first_step = self.optimization

        def seed(name: str) -> tf.Tensor:
            fixed = stable_seed(shard, f"{self.members[0].name}/{name}")
            return tf.stack([tf.constant(fixed, tf.int64), tf.cast(step, tf.int64)])

        with self.home.on(shard):
            # An optimizer may add noise, which must be the same on each worker that applies it.
            draws, state = Draws(), self._live[shard]
            done = optimizer.apply(state, gradient, rows, step, first_step, known, constraint)
            draws.make_repeatable([done], seed)
        return done

    def _shape(self, part: Slot) -> tuple[int | None, ...]:
        return self._shard_shape[:1] if part.per_row else self._shard_shape

    def _allocate(self, home: Home, label: str) -> list[list[tf.Variable]]:
        def state(shard: int) -> list[tf.Variable]:
            with home.on(shard), tf.name_scope(f"{home.name}/{label}/{shard}/"):
                return [
                    scratch_variable(self._shape(part), self.dtype, f"part_{index}")
                    for index, part in enumerate(self.parts)
                ]

        return [state(shard) for shard in self.shards]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
