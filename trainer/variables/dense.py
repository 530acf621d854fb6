"""Variables that a step reads whole: flattened, laid end to end, and cut evenly."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.calls import Call
from trainer.checkpoints import contents
from trainer.checkpoints.bundle import ALIGNMENT
from trainer.checkpoints.groups import GroupLoader
from trainer.checkpoints.reading import ChainReader
from trainer.model import Gradients
from trainer.tracing.specs import Optimization, VariableSpec
from trainer.variables.changes import Change, as_dense
from trainer.variables.group import Binding, Group, Home, Pull, Share, round_up


class DenseGroup(Group):
    """The members are one vector, which passes through the master to and from a checkpoint."""

    def __init__(
        self, members: Sequence[VariableSpec], home: Home, optimization: Optimization | None
    ) -> None:
        shards = len(home.devices)
        self._sizes = [math.prod(member.shape) for member in members]
        padded = [round_up(size, ALIGNMENT) for size in self._sizes]
        self.offsets = list(itertools.accumulate(padded, initial=0))
        self.offsets[-1] = round_up(self.offsets[-1], ALIGNMENT * shards)
        super().__init__(members, home, optimization, (self.offsets[-1] // shards,))

    def read(self, pull: Pull) -> tf.Tensor:
        shards = []
        for shard, state in enumerate(self.live):
            with pull.on(self.home, shard):
                value = tf.raw_ops.ReadVariableOp(resource=state[0].handle, dtype=self.dtype)
                shards.append(self.narrowed(value))
        with self.beside_model():
            packed = tf.concat(shards, 0) if len(shards) > 1 else shards[0]
            return self.widened(pull.arrived(packed))

    def bind(self, pull: Pull) -> Binding:
        return _Weights(self, pull.values[self])

    def split(self, change: Change) -> list[Change]:
        if len(self.shards) == 1:
            return [change]
        return [Change(values) for values in tf.split(change.values, len(self.shards))]

    def apply(self, shard: int, change: Change, step: tf.Tensor) -> tf.Operation:
        return self._optimize(shard, change.values, None, step)

    def loader(self) -> GroupLoader:
        return _Loader(self)

    def members_in(self, shards: Sequence[np.ndarray]) -> Iterator[tuple[VariableSpec, np.ndarray]]:
        packed = np.concatenate(shards) if len(shards) > 1 else shards[0]
        for member, offset, size in zip(self.members, self.offsets, self._sizes, strict=False):
            yield member, packed[offset : offset + size].reshape(member.shape)

    def pack(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """Lays a value for each member end to end, with zeros in the gaps."""
        runs = []
        for index, (value, size) in enumerate(zip(values, self._sizes, strict=True)):
            runs.append(tf.reshape(value, [size]))
            gap = self.offsets[index + 1] - self.offsets[index] - size
            if gap:
                runs.append(tf.constant(np.zeros(gap, self.dtype.as_numpy_dtype)))
        return tf.concat(runs, 0)

    def unpack(self, packed: tf.Tensor) -> dict[VariableSpec, tf.Tensor]:
        return {
            member: tf.reshape(tf.slice(packed, [offset], [size]), member.shape)
            for member, offset, size in zip(self.members, self.offsets, self._sizes, strict=False)
        }


class ConstrainedGroup(DenseGroup):
    """Variables that have constraints. A constraint needs all of its own, so there is one shard."""

    def __init__(
        self, members: Sequence[VariableSpec], home: Home, optimization: Optimization | None
    ) -> None:
        super().__init__(members, dataclasses.replace(home, devices=home.devices[:1]), optimization)

    def apply(self, shard: int, change: Change, step: tf.Tensor) -> tf.Operation:
        return self._optimize(shard, change.values, None, step, constraint=self._constrained)

    def _constrained(self, packed: tf.Tensor) -> tf.Tensor:
        values = self.unpack(packed).items()
        return self.pack([spec.constraint(value) for spec, value in values if spec.constraint])


class _Loader(GroupLoader):
    def __init__(self, group: DenseGroup) -> None:
        self._group = group
        fed = [tf.compat.v1.placeholder(group.dtype, [None]) for _ in group.shards]
        assigns = []
        for shard, value in enumerate(fed):
            # This task may be replaced while its value is on the way, so the permit comes after.
            with group.home.on(shard):
                arrived = tf.identity(value)
            with tf.control_dependencies([arrived]), group.home.permitted(shard):
                assigns.append([v.assign(value, read_value=False) for v in group.live[shard]])
        self._assign_slots = [Call(shards, fed) for shards in zip(*assigns, strict=True)]

    def begin(self, reader: ChainReader) -> None:
        group = self._group
        for slot, assign in zip(group.slots, self._assign_slots, strict=True):
            packed = np.full(group.offsets[-1], slot.first, group.dtype.as_numpy_dtype)
            for member, view in group.members_in([packed]):
                view[...] = reader.read(contents.slot_of(member.whole(), slot), slot.first)
            assign(*np.split(packed, len(group.shards)))


class _Weights(Binding):
    def __init__(self, group: DenseGroup, packed: tf.Tensor) -> None:
        self._group = group
        with group.beside_model():
            self._values = group.unpack(packed)

    def value(self, spec: VariableSpec) -> tf.Tensor:
        return self._values[spec]

    def sources(self) -> list[tf.Tensor]:
        return list(self._values.values()) if self._group.optimizer else []

    def change(self, gradients: Sequence[tf.Tensor | None], share: Share) -> Change | None:
        pairs = zip(gradients, self.sources(), strict=True)
        filled = [as_dense(gradient, value) for gradient, value in pairs]
        return Change(self._group.pack(filled)) if filled else None

    def given_change(self, gradients: Gradients, share: Share) -> Change | None:
        if not self._group.optimizer:
            return None
        filled = [as_dense(gradients.get(spec.name), value) for spec, value in self._values.items()]
        return Change(share.of(self._group.pack(filled)))
