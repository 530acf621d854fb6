"""All of a model's variables in one graph, as groups on the devices that hold them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from trainer.base.graphs import Node
from trainer.model import Context, ModelLike
from trainer.optimizers import Optimizer
from trainer.pipeline.batches import Batch
from trainer.variables.building import BuiltModel, Request, build_model, unknown_variable
from trainer.variables.changes import Change
from trainer.variables.dense import DenseGroup
from trainer.variables.embeddings import EmbeddingGroup
from trainer.variables.group import Binding, Group, Home, Pull
from trainer.variables.specs import Kind, VariableSpec
from trainer.variables.statistics import AddedGroup, AssignedGroup
from trainer.variables.uses import downstream

Changes: TypeAlias = dict[Group, Change]


class Store:
    """With no `optimizer`, it can only be restored and read."""

    def __init__(
        self, specs: Sequence[VariableSpec], home: Home, optimizer: Optimizer | None = None
    ) -> None:
        self.home = home
        alike: dict[object, list[VariableSpec]] = {}
        for spec in specs:
            key = (spec.kind, spec.dtype, spec.shape[1:] if spec.is_embedding else None)
            alike.setdefault(key, []).append(spec)
        self.groups = [
            _group(members, dataclasses.replace(home, name=f"{home.name}/{index}"), optimizer)
            for index, members in enumerate(alike.values())
        ]

    def pull(self, after: Sequence[Node] = (), *, timed: bool = False) -> Pull:
        return Pull(self.groups, after, timed)

    def split(self, changes: Changes) -> list[Changes]:
        """Each shard's part of the changes."""
        parts: list[Changes] = [{} for _ in self.home.devices]
        for group, change in changes.items():
            for part, piece in zip(parts, group.split(change), strict=False):
                part[group] = piece
        return parts

    def apply(self, shard: int, changes: Changes, step: tf.Tensor) -> list[tf.Operation]:
        with self.home.on(shard):
            return [group.apply(shard, change, step) for group, change in changes.items()]

    def free(self) -> list[tf.Operation]:
        return [op for group in self.groups for op in group.free()]


def build_on(
    pull: Pull, model: ModelLike, batch: Batch, context: Context
) -> tuple[BuiltModel, Mapping[Group, Binding]]:
    """Builds a model on the values that a step has pulled."""
    bindings = {group: group.bind(pull) for group in pull.values}
    owners = {m.name: (m, binding) for group, binding in bindings.items() for m in group.members}

    def supply(request: Request) -> tf.Tensor | tf.Variable:
        if request.name not in owners:
            raise unknown_variable(request.name)
        spec, binding = owners[request.name]
        return binding.value(spec)

    with tf.control_dependencies([op for binding in bindings.values() for op in binding.loaded]):
        built = build_model(model, batch.features, batch.labels, context, supply)
    pending = {binding: binding.lookups() for binding in bindings.values()}
    while any(pending.values()):
        # Ids that come out of another lookup must wait for a later round.
        later = downstream(op for ops in pending.values() for op in ops)
        for binding, ops in pending.items():
            if ready := [op for op in ops if op not in later]:
                binding.answer(ready)
            pending[binding] = [op for op in ops if op in later]
    return built, bindings


def _group(members: Sequence[VariableSpec], home: Home, optimizer: Optimizer | None) -> Group:
    first = members[0]
    if first.kind is Kind.ADDED:
        return AddedGroup(members, home)
    if first.kind is Kind.ASSIGNED:
        return AssignedGroup(members, home)
    kind = EmbeddingGroup if first.is_embedding else DenseGroup
    return kind(members, home, optimizer if first.kind is Kind.TRAINED else None)
