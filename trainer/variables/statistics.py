"""Variables that the model's own update ops write, such as moving averages and counters.

The model updates private copies, so replicas cannot race. Their changes travel with the gradients
and are committed with them, so that an update moves them as it would in one process.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from trainer.base.graphs import scratch_variable
from trainer.tracing.specs import VariableSpec
from trainer.variables.changes import Change
from trainer.variables.dense import DenseGroup
from trainer.variables.group import Binding, Home, Pull, Share


class HeldGroup(DenseGroup):
    """The copies are written, and forgotten."""

    def __init__(self, members: Sequence[VariableSpec], home: Home, optimization: None) -> None:
        # They are small, and not worth a call to every ps.
        super().__init__(members, dataclasses.replace(home, devices=home.devices[:1]), None)

    def bind(self, pull: Pull) -> Binding:
        return _Copies(self, pull.values[self])

    def contribution(self, before: tf.Tensor, after: tf.Tensor, share: Share) -> Change | None:
        """One share's term of the sum that `apply` gets."""
        return None


class SummedGroup(HeldGroup):
    def contribution(self, before: tf.Tensor, after: tf.Tensor, share: Share) -> Change:
        return Change((after - before) * tf.cast(share.fraction > 0, self.dtype))

    def apply(self, shard: int, change: Change, step: tf.Tensor) -> tf.Operation:
        with self.home.on(shard):
            return self.live[shard][0].assign_add(change.values, read_value=False)


class TickedGroup(SummedGroup):
    def contribution(self, before: tf.Tensor, after: tf.Tensor, share: Share) -> Change:
        return Change((after - before) * int(share.leads))


class AveragedGroup(HeldGroup):
    def contribution(self, before: tf.Tensor, after: tf.Tensor, share: Share) -> Change:
        # Integers have no mean, so the leading share's are kept.
        weight = share.fraction if self.dtype.is_floating else share.leads
        return Change(after * tf.cast(weight, self.dtype))

    def apply(self, shard: int, change: Change, step: tf.Tensor) -> tf.Operation:
        with self.home.on(shard):
            return self.live[shard][0].assign(change.values, read_value=False)


class _Copies(Binding):
    def __init__(self, group: HeldGroup, packed: tf.Tensor) -> None:
        self._group = group
        self._packed = packed
        with group.beside_model():
            values = group.unpack(packed)
            self._copies = {s: scratch_variable(s.shape, s.dtype, f"copy/{s.name}") for s in values}
            self.loaded = [self._copies[s].assign(v, read_value=False) for s, v in values.items()]

    def value(self, spec: VariableSpec) -> tf.Variable:
        return self._copies[spec]

    def change(self, gradients: Sequence[tf.Tensor | None], share: Share) -> Change | None:
        with self._group.beside_model():
            updated = self._group.pack([copy.read_value() for copy in self._copies.values()])
            return self._group.contribution(self._packed, updated, share)
