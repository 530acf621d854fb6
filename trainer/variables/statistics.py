"""Variables that the model's own update ops write, such as moving averages and counters.

The model updates private copies, so replicas cannot race. Their changes travel with the gradients
and are committed with them.
"""

import abc
import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from trainer.base.graphs import scratch_variable
from trainer.variables.changes import Change
from trainer.variables.dense import DenseGroup
from trainer.variables.group import Binding, Home, Pull, Share
from trainer.variables.specs import VariableSpec


class _Statistics(DenseGroup):
    def __init__(self, members: Sequence[VariableSpec], home: Home) -> None:
        # They are small, and not worth a call to every ps.
        super().__init__(members, dataclasses.replace(home, devices=home.devices[:1]), None)

    def bind(self, pull: Pull) -> Binding:
        return _Copies(self, pull.values[self])

    @abc.abstractmethod
    def contribution(self, before: tf.Tensor, after: tf.Tensor, share: Share) -> tf.Tensor:
        """One share's term of the sum that `apply` gets."""


class AddedGroup(_Statistics):
    def contribution(self, before: tf.Tensor, after: tf.Tensor, share: Share) -> tf.Tensor:
        return (after - before) * tf.cast(share.fraction > 0, self.dtype)

    def apply(self, shard: int, change: Change, step: tf.Tensor) -> tf.Operation:
        return self._live[shard][""].assign_add(change.values, read_value=False)


class AssignedGroup(_Statistics):
    def contribution(self, before: tf.Tensor, after: tf.Tensor, share: Share) -> tf.Tensor:
        # Integers have no mean, so the leading share's are kept.
        return after * tf.cast(
            share.fraction if self.dtype.is_floating else share.leads, self.dtype
        )

    def apply(self, shard: int, change: Change, step: tf.Tensor) -> tf.Operation:
        return self._live[shard][""].assign(change.values, read_value=False)


class _Copies(Binding):
    def __init__(self, group: _Statistics, packed: tf.Tensor) -> None:
        self._group = group
        self._packed = packed
        values = group.unpack(packed)
        name = f"{group.home.name}_copy"
        self._copies = {spec: scratch_variable(spec.shape, spec.dtype, name) for spec in values}
        self.loaded = [self._copies[s].assign(v, read_value=False) for s, v in values.items()]

    def value(self, spec: VariableSpec) -> tf.Variable:
        return self._copies[spec]

    def change(self, gradients: Sequence[tf.Tensor], share: Share) -> Change:
        updated = self._group.pack([copy.read_value() for copy in self._copies.values()])
        return Change(self._group.contribution(self._packed, updated, share))
