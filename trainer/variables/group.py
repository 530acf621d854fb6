"""A group is variables that are alike, packed together and cut into equal shards.

A step then moves and updates one tensor for each group and shard, however many variables the
model has, and every ps task holds the same amount. A new kind of variable is a new Group, with its
Binding, and a line in `Store`.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base.calls import Call
from trainer.base.graphs import Node, clock_after, host_of, on_host, scratch_variable
from trainer.base.hashing import stable_seed
from trainer.checkpoints import contents
from trainer.checkpoints.bundle import Entry
from trainer.checkpoints.groups import GroupLoader, GroupSnapshot, RowWriter
from trainer.model import Gradients
from trainer.optimizers import Constraint, Optimizer, Slot
from trainer.tracing.determinism import DeterminismPass
from trainer.tracing.keyed_tables import KeyedTable
from trainer.tracing.specs import Kind, Optimization, VariableSpec
from trainer.variables.changes import Change
from trainer.variables.rows import destroy


@dataclasses.dataclass(frozen=True)
class Home:
    """Where a group lives. Tasks that give the same `name` and `devices` share its variables."""

    name: str
    devices: Sequence[str]
    # The type in which trained float32 values cross the network.
    wire_dtype: tf.DType | None = None
    # Whether another step's update may come between a step's reading and its own.
    is_shared: bool = False
    # The bytes of address space that a keyed table may set aside on each shard, to grow into.
    reservable: int = 0
    # Builds an op beside a shard, which fails unless this task may overwrite what the shard holds.
    permit: Callable[[int], Node] = lambda shard: tf.no_op()

    @contextlib.contextmanager
    def on(self, shard: int, after: Sequence[Node] = ()) -> Iterator[None]:
        """Places ops beside a shard, once that shard's entry of `after` has run."""
        with tf.device(self.devices[shard]), tf.control_dependencies(after[shard : shard + 1]):
            yield

    @contextlib.contextmanager
    def permitted(self, shard: int) -> Iterator[None]:
        """Places ops beside a shard, where they run only if this task may overwrite it."""
        with self.on(shard), tf.control_dependencies([self.permit(shard)]):
            yield

    def hosts(self) -> "Home":
        """The same shards, in their tasks' main memory."""
        return dataclasses.replace(self, devices=[host_of(device) for device in self.devices])


class Pull:
    """One step's reading of the groups. A task's shards are read once its node in `after` has run.

    With `timed`, `arrivals` collects the time at which each read reaches this task.
    """

    def __init__(self, groups: Sequence["Group"], after: Mapping[str, Node], timed: bool) -> None:
        self._after = {host_of(device): [node] for device, node in after.items()}
        self.arrivals: list[tf.Tensor] = []
        self._timed = timed
        self.values = {group: group.read(self) for group in groups}

    @contextlib.contextmanager
    def on(self, home: Home, shard: int) -> Iterator[None]:
        """Places ops that read a shard."""
        after = self._after.get(host_of(home.devices[shard]), [])
        with home.on(shard), tf.control_dependencies(after):
            yield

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
        # A control edge from another task would be a call of its own.
        value = tf.identity(value)
        self.arrivals.append(clock_after([value]))
        # Otherwise one thread could run the whole model before it reads the clock.
        with tf.control_dependencies(self.arrivals[-1:]):
            return tf.identity(value)


@dataclasses.dataclass(frozen=True)
class Share:
    """The fraction of an update's rows that one building of the model sees.

    Exactly one share of an update `leads`.
    """

    fraction: tf.Tensor
    leads: bool

    def of(self, gradient: tf.Tensor) -> tf.Tensor:
        """This share's term in a mean over all the rows, from the mean over its own."""
        return gradient * tf.cast(self.fraction, gradient.dtype)


class Binding(abc.ABC):
    """Ties a group to one building of the model, which runs once the ops in `loaded` have."""

    loaded: Sequence[Node] = ()

    @abc.abstractmethod
    def value(self, spec: VariableSpec) -> tf.Tensor | tf.Variable | KeyedTable:
        """What the model gets from `get_variable`, or for a keyed table."""

    def lookups(self) -> list[tf.Operation]:
        """Returns the built model's ops that still wait for rows from this group."""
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
        """Turns gradients into a Change. Returns None if the step leaves the group as it is."""

    def given_change(self, gradients: Gradients, share: Share) -> Change | None:
        """The same from a model's own gradients, which are yet to be scaled to the share."""
        return self.change([], share)


class TableStats(NamedTuple):
    """How many rows a keyed table has, and how many it has ever been given."""

    rows: tf.Tensor
    added: tf.Tensor


# To a shard, the weights are one more slot, whose name adds nothing to its variable's.
WEIGHTS = Slot("", 0.0)
_FIXED = (Kind.FROZEN, Kind.HELD)


class Group(abc.ABC):
    """Variables packed together. Each shard has one for the weights, and one for each slot."""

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
        is_by_row = members[0].is_embedding and not members[0].l2
        slots = optimizer.slots_for(is_embedding=is_by_row) if optimizer else []
        self.slots = [WEIGHTS, *slots]
        self.live = self.allocate(home, "live")

    def read(self, pull: Pull) -> tf.Tensor | None:
        """What a step takes before it has seen its batch."""
        return None

    @abc.abstractmethod
    def bind(self, pull: Pull) -> Binding: ...

    @abc.abstractmethod
    def split(self, change: Change) -> Sequence[Change]:
        """Cuts a change into each shard's."""

    @abc.abstractmethod
    def apply(self, shard: int, change: Change, step: tf.Tensor) -> tf.Operation: ...

    @abc.abstractmethod
    def loader(self) -> GroupLoader:
        """Builds the ops that fill the group from a checkpoint."""

    def snapshot(self) -> GroupSnapshot:
        """Builds the ops that hand the group over to a checkpoint."""
        return _Copy(self)

    def row_writer(
        self,
        shard: int,
        row_dtype: tf.DType,
        read: Callable[[tf.Tensor], list[tf.Tensor]],
        drop: Callable[[tf.Tensor], Node],
    ) -> RowWriter:
        """Builds the ops that save rows from a shard's snapshot, and then `drop` them from it."""
        with self.home.on(shard):
            # A master that has been replaced must not drop rows from its successor's snapshot.
            return RowWriter(self.slots, row_dtype, read, self.home.permitted(shard)(drop))

    def table_stats(self) -> dict[str, TableStats]:
        """Builds the counts of each member that grows."""
        return {}

    def beside_model(self) -> contextlib.AbstractContextManager[None]:
        """Places the group's values where the model runs. Integers do not suit a GPU."""
        return contextlib.nullcontext() if self.dtype.is_floating else on_host()

    def free(self) -> list[tf.Operation]:
        """Ops that give back the group's memory, which a ps would otherwise keep for ever."""
        ops: list[tf.Operation] = []
        for shard, state in enumerate(self.live):
            with self.home.on(shard):
                ops += map(destroy, state)
        return ops

    def narrowed(self, values: tf.Tensor) -> tf.Tensor:
        """Weights or gradients in the type that they cross the network in."""
        narrows = self.home.wire_dtype and self.dtype == tf.float32 and self.optimizer
        return tf.cast(values, self.home.wire_dtype) if narrows else values

    def widened(self, values: tf.Tensor) -> tf.Tensor:
        return tf.cast(values, self.dtype)

    def members_in(self, shards: Sequence[np.ndarray]) -> Iterator[tuple[VariableSpec, np.ndarray]]:
        """Takes each member's values out of a copy of the shards' weights, or of one slot."""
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
            determinism, state = DeterminismPass(), self.live[shard]
            if self.members[0].l2:
                gradient, rows, known = self._with_l2(state[0], gradient, rows), None, ()
            done = optimizer.apply(state, gradient, rows, step, first_step, known, constraint)
            determinism.apply([done], seed)
        return done

    def _with_l2(
        self, weights: tf.Variable, gradient: tf.Tensor, rows: tf.Tensor | None
    ) -> tf.Tensor:
        whole = gradient if rows is None else Optimizer.for_every_row(weights, gradient, rows)
        with tf.control_dependencies([whole]):
            return whole + 2 * self.members[0].l2 * weights.read_value()

    def shape_of(self, slot: Slot) -> tuple[int | None, ...]:
        """The shape of a slot on one shard."""
        return self._shard_shape[:1] if slot.per_row else self._shard_shape

    def allocate(self, home: Home, label: str) -> list[list[tf.Variable]]:
        """Makes a variable for each shard and slot."""

        def state(shard: int) -> list[tf.Variable]:
            with home.on(shard), tf.name_scope(f"{home.name}/{label}/{shard}/"):
                return [
                    scratch_variable(self.shape_of(slot), self.dtype, f"part_{index}")
                    for index, slot in enumerate(self.slots)
                ]

        return [state(shard) for shard in self.shards]


class _Copy(GroupSnapshot):
    """A snapshot that copies the group. On a CPU, a copy shares its buffer until an update."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.members, group.slots, may_diverge=group.may_diverge)
        self._group = group
        hosts = group.home.hosts()
        copies = group.allocate(hosts, "snapshot")
        values: list[list[tf.Tensor]] = []
        for shard in group.shards:
            with group.home.permitted(shard):
                live = [variable.read_value() for variable in group.live[shard]]
            with hosts.permitted(shard):
                for copy, value in zip(copies[shard], live, strict=True):
                    self.take.append(copy.assign(value, read_value=False))
                    self.release.append(destroy(copy))
            with hosts.on(shard):
                values.append([copy.read_value() for copy in copies[shard]])
        self._read_slots = [Call(shards) for shards in zip(*values, strict=True)]

    def entries(self, step: int, since: int | None) -> Iterator[Entry]:
        return self._entries_of(self.slots)

    def weight_entries(self, step: int) -> Iterator[Entry]:
        return self._entries_of(self.slots[:1])

    def _entries_of(self, slots: Sequence[Slot]) -> Iterator[Entry]:
        for slot, read in zip(slots, self._read_slots, strict=False):
            for member, values in self._group.members_in(read()):
                yield contents.slot_of(member.whole(), slot), values


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
