"""Builds a model on the store's current values."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.errors import ConfigError
from trainer.model import Context
from trainer.pipeline.batches import Batch
from trainer.variables import tables
from trainer.variables.inventory import Rule, scratch_variable
from trainer.variables.layout import DenseGroup
from trainer.variables.store import Store
from trainer.variables.tracing import Trace, trace


@dataclasses.dataclass(frozen=True)
class Bound:
    trace: Trace
    lookups: list[tables.Lookup]
    # The statistics' packed values once the model's update ops have run.
    statistics: dict[DenseGroup, tf.Tensor]


class Weights:
    """One reading of every dense variable, taken once each shard's entry of `after` has run."""

    def __init__(self, store: Store, after: Sequence[Any] = ()) -> None:
        self.store = store
        self.after = after
        self.packed = {g: store.read(g, after) for g in store.groups if isinstance(g, DenseGroup)}
        self.values = {
            member.name: value
            for group, packed in self.packed.items()
            for member, value in zip(group.members, group.unpack(packed), strict=True)
        }

    def bind(self, model: Any, batch: Batch, context: Context) -> Bound:
        written = [g for g in self.packed if g.rule in (Rule.ADDED, Rule.ASSIGNED)]
        # The model updates private copies, so replicas cannot race, and their changes travel
        # with the gradients and are committed with them.
        copies = {
            member.name: scratch_variable(member.shape, member.dtype, f"{self.store.name}_copy")
            for group in written
            for member in group.members
        }
        loaded = [copy.assign(self.values[n], read_value=False) for n, copy in copies.items()]
        known = {member.name: member for group in self.store.groups for member in group.members}
        stand_ins: dict[str, tf.Tensor] = {}
        graph = tf.compat.v1.get_default_graph()

        def supply(name: str, **_: Any) -> Any:
            if name not in known:
                raise ConfigError(
                    f"The model asked for a new variable, {name!r}, when it was built again. Make "
                    "forward ask for the same names each time."
                )
            if known[name].is_table:
                # `forward` may ask from inside a cond or a loop of its own.
                with graph.as_default():
                    return stand_ins.setdefault(name, tables.stand_in(known[name]))
            return copies[name] if name in copies else self.values[name]

        with tf.control_dependencies(loaded):
            built = trace(model, batch, context, supply)
        lookups = tables.connect(self.store, stand_ins, self.after)
        with tf.control_dependencies([*loaded, *built.updates, built.losses]):
            statistics = {group: _pack(group, copies) for group in written}
        return Bound(built, lookups, statistics)


def _pack(group: DenseGroup, variables: Mapping[str, tf.Variable]) -> tf.Tensor:
    return group.pack([variables[member.name].read_value() for member in group.members])
