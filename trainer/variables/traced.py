"""The variables that the rest of an UpdateGraph writes. They lie unpacked on the first shard."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from trainer.base.calls import Call
from trainer.base.graphs import on_host, scratch_variable
from trainer.base.hashing import stable_seed
from trainer.base.packed import PackedTensors
from trainer.checkpoints.bundle import Entry
from trainer.checkpoints.groups import GroupLoader, GroupSnapshot
from trainer.checkpoints.reading import ChainReader
from trainer.model import Gradients
from trainer.tracing.determinism import DeterminismPass
from trainer.tracing.specs import VariableSpec
from trainer.tracing.update_graph import STEP, Gradient, GraphVariable, UpdateGraph
from trainer.variables.changes import Change, as_dense
from trainer.variables.group import WEIGHTS, Binding, Group, Home, Pull, Share
from trainer.variables.rows import chosen, destroy

v1 = tf.compat.v1


@dataclasses.dataclass(frozen=True)
class _Inputs(Change):
    """What an update takes from the workers. `values` has its dense gradients, end to end.

    Only the leading share gives the `scalars`. Sparse gradients keep their repeated rows, as
    `entries` with their `places` in all those variables laid end to end.
    """

    scalars: tf.Tensor
    entries: tf.Tensor
    places: tf.Tensor

    def summands(self) -> list[tf.Tensor]:
        return [self.values, self.scalars]

    def columns(self) -> list[tf.Tensor]:
        return [] if self.entries.shape[0] == 0 else [self.entries, self.places]

    def combined(self, summands: Sequence[tf.Tensor], columns: Sequence[tf.Tensor]) -> Self:
        return type(self)(*summands, *(columns or [self.entries, self.places]))


class TracedGroup(Group):
    """Holds the `update`'s variables. Its `members` are those among the model's `specs`."""

    def __init__(self, update: UpdateGraph, specs: Sequence[VariableSpec], home: Home) -> None:
        self.update, self.home = update, home.hosts()
        self.parts: dict[str, list[GraphVariable]] = {}
        for variable in update.variables:
            self.parts.setdefault(variable.saved_as.tensor.name, []).append(variable)
        self.members = [spec for spec in specs if spec.name in self.parts]
        self.optimization = self.optimizer = None
        self.slots, self.shards = [WEIGHTS], range(len(home.devices))
        is_wide = any(each.values.dtype == tf.float64 for each in update.gradients)
        self.dtype, self.may_diverge = tf.float64 if is_wide else tf.float32, True
        self.variables = self.allocate_all("live")
        self.live = [list(self.variables.values())]
        self.dense = [each for each in update.gradients if each.indices is None]
        self.sparse = [each for each in update.gradients if each.indices is not None]
        self.scalars = list(dict.fromkeys([*update.scalars, *update.given]))
        # What every step reads travels as one tensor. Anything else travels if it is asked for.
        trained = [each.variable for each in update.gradients]
        self._pulled = [v for v in update.variables if v in trained or v.name in self.scalars]
        self._packed: PackedTensors | None = None

    def allocate_all(self, label: str) -> dict[str, tf.Variable]:
        """Makes a variable for each of the update's, by name."""
        with self.home.on(0), tf.name_scope(f"{self.home.name}/{label}/"):
            return {
                v.name: scratch_variable(v.saved_as.shape, v.saved_as.tensor.dtype, "part")
                for v in self.update.variables
            }

    def read(self, pull: Pull) -> tf.Tensor | None:
        if not (self.home.is_shared and self._pulled):
            return None
        with pull.on(self.home, 0):
            self._packed = PackedTensors([self._read(each) for each in self._pulled])
        return pull.arrived(self._packed.data)

    def bind(self, pull: Pull) -> Binding:
        with pull.on(self.home, 0):
            values = {each.name: self._read(each) for each in self.update.variables}
        if self._packed:
            with on_host():
                unpacked = self._packed.unpack(pull.values[self])
            values.update(zip((each.name for each in self._pulled), unpacked, strict=True))
        return _Values(self, values)

    def split(self, change: _Inputs) -> list[_Inputs]:  # type: ignore[override]
        nothing, nowhere = tf.zeros([0], self.dtype), tf.zeros([0], tf.int64)
        others = [_Inputs(nothing, change.scalars, nothing, nowhere) for _ in self.shards[1:]]
        return [change, *others] if self.update.scalars else [change]

    def apply(self, shard: int, change: _Inputs, step: tf.Tensor) -> tf.Operation:  # type: ignore[override]
        with self.home.on(shard), tf.control_dependencies(change.tensors()):
            values = self.deliver(change.scalars)
            if shard:
                return tf.no_op()
            values = {**values, STEP: step, **self._gradients(change)}
            values |= {name: variable.handle for name, variable in self.variables.items()}
            determinism = DeterminismPass()
            done = self.update.apply_rest(values)
            seed = lambda name: tf.stack([tf.constant(stable_seed(0, name), tf.int64), step])  # noqa: E731
            determinism.apply([done], seed)
        return done

    def scalars_in(self, change: Change) -> tf.Tensor:
        assert isinstance(change, _Inputs)
        return change.scalars

    def deliver(self, scalars: tf.Tensor) -> Mapping[str, tf.Tensor]:
        """Gives a step's scalars to the rules that are built next, and returns them by name."""
        values = tf.unstack(scalars, len(self.scalars)) if self.scalars else []
        self.update.arrived = {
            name: tf.cast(value, self._dtype_of(name))
            for name, value in zip(self.scalars, values, strict=True)
        }
        return self.update.arrived

    def loader(self) -> GroupLoader:
        return _Loader(self)

    def snapshot(self) -> GroupSnapshot:
        return _Snapshot(self)

    def _read(self, variable: GraphVariable) -> tf.Tensor:
        own = self.variables[variable.name]
        return tf.raw_ops.ReadVariableOp(resource=own.handle, dtype=own.dtype)

    def _dtype_of(self, scalar: str) -> tf.DType:
        return (self.update.given if scalar in self.update.given else self.variables)[scalar].dtype

    def _gradients(self, change: _Inputs) -> dict[str, tf.Tensor]:
        """Unpacks a change into the update's tensors, by their names."""
        found = {}
        for each, start, size in _spans(self.dense):
            values = tf.reshape(tf.slice(change.values, [start], [size]), _shape(each))
            found[each.values.name] = tf.cast(values, each.values.dtype)
            if l2 := next((m.l2 for m in self.members if m.name == each.variable.name), 0):
                found[each.values.name] += 2 * l2 * self._read(each.variable)
        for each, start, size in _spans(self.sparse):
            own = chosen((change.places >= start) & (change.places < start + size))
            values = tf.reshape(tf.gather(change.entries, own), [-1, *_shape(each)[1:]])
            width = math.prod(_shape(each)[1:])
            rows = (tf.gather(change.places, own[::width]) - start) // width
            tensors = [
                tf.cast(values, each.values.dtype),
                rows,
                tf.constant(_shape(each), tf.int64),
            ]
            found.update(zip((tensor.name for tensor in each.tensors), tensors, strict=True))
        return found


def _shape(gradient: Gradient) -> tuple[int, ...]:
    return gradient.variable.saved_as.shape


def _spans(gradients: Sequence[Gradient]) -> Iterator[tuple[Gradient, int, int]]:
    """Each gradient, with where its variable starts among the others' entries, and its size."""
    sizes = [math.prod(_shape(each)) for each in gradients]
    return zip(gradients, itertools.accumulate(sizes, initial=0), sizes, strict=False)


class _Values(Binding):
    """A model's own gradients may name a part of a variable, and any of the given scalars."""

    def __init__(self, group: TracedGroup, values: Mapping[str, tf.Tensor]) -> None:
        self._group, self._values = group, values
        self._wholes = {}
        for spec in group.members:
            parts = [values[part.name] for part in group.parts[spec.name]]
            self._wholes[spec.name] = tf.concat(parts, 0) if len(parts) > 1 else tf.identity(*parts)

    def value(self, spec: VariableSpec) -> tf.Tensor:
        return self._wholes[spec.name]

    def sources(self) -> list[tf.Tensor]:
        return list(self._wholes.values())

    def change(self, gradients: Sequence[tf.Tensor | None], share: Share) -> Change:
        found = zip(self._wholes, gradients, strict=True)
        return self._inputs({name: each for name, each in found if each is not None}, share)

    def given_change(self, gradients: Gradients, share: Share) -> Change:
        inputs = self._inputs(gradients, share)
        entries = share.of(inputs.entries)
        return dataclasses.replace(inputs, values=share.of(inputs.values), entries=entries)

    def _inputs(self, gradients: Gradients, share: Share) -> _Inputs:
        group = self._group
        values, entries = [tf.zeros([0], group.dtype)], [tf.zeros([0], group.dtype)]
        places = [tf.zeros([0], tf.int64)]
        for each, _, size in _spans(group.dense):
            gradient = as_dense(gradients.get(each.name), self._values[each.variable.name])
            values.append(tf.reshape(tf.cast(gradient, group.dtype), [size]))
        for each, start, _ in _spans(group.sparse):
            if (gradient := gradients.get(each.name)) is not None:
                width, rows = math.prod(_shape(each)[1:]), tf.cast(gradient.indices, tf.int64)
                entries.append(tf.reshape(tf.cast(gradient.values, group.dtype), [-1]))
                own = start + rows[:, None] * width + tf.range(width, dtype=tf.int64)
                places.append(tf.reshape(own, [-1]))
        known = {**self._values, **{name: gradients[name] for name in group.update.given}}
        with on_host():
            scalars = [tf.cast(known[name], tf.float64) for name in group.scalars]
            stacked = tf.stack(scalars) * int(share.leads) if scalars else tf.zeros([0], tf.float64)
            return _Inputs(
                tf.concat(values, 0), stacked, tf.concat(entries, 0), tf.concat(places, 0)
            )


class _Loader(GroupLoader):
    def __init__(self, group: TracedGroup) -> None:
        self._variables = group.update.variables
        fed = [v1.placeholder(variable.dtype) for variable in group.variables.values()]
        # This task may be replaced while the values are on their way, so the permit comes after.
        with group.home.on(0):
            arrived = [tf.identity(value) for value in fed]
        with tf.control_dependencies(arrived), group.home.permitted(0):
            pairs = zip(group.variables.values(), arrived, strict=True)
            assigns = [variable.assign(value, read_value=False) for variable, value in pairs]
            self._assign = Call([tf.group(assigns)], fed)

    def begin(self, reader: ChainReader) -> None:
        def value(variable: GraphVariable) -> np.ndarray:
            wanted = variable.saved_as
            if reader.chain.tip.tensors.get(wanted.tensor.name) == wanted.tensor:
                return reader.read(wanted)
            return np.full(wanted.shape, variable.first)

        self._assign(*map(value, self._variables))


class _Snapshot(GroupSnapshot):
    def __init__(self, group: TracedGroup) -> None:
        floats = [member for member in group.members if member.dtype.is_floating]
        super().__init__(floats, group.slots, may_diverge=True)
        self._group = group
        copies = group.allocate_all("snapshot")
        with group.home.permitted(0):
            for name, copy in copies.items():
                self.take.append(copy.assign(group.variables[name].read_value(), read_value=False))
                self.release.append(destroy(copy))
        with group.home.on(0):
            self._read = Call([tf.no_op(), *(copy.read_value() for copy in copies.values())])

    def entries(self, step: int, since: int | None) -> Iterator[Entry]:
        for variable, values in zip(self._group.update.variables, self._read(), strict=True):
            yield (
                variable.saved_as,
                np.asarray(values, variable.saved_as.tensor.dtype.as_numpy_dtype),
            )

    def weight_entries(self, step: int) -> Iterator[Entry]:
        names = {member.name for member in self._group.members}
        return (entry for entry in self.entries(step, None) if entry[0].tensor.name in names)
