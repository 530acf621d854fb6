"""All of a model's variables in one graph, as groups on the devices that hold them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from trainer.base.graph_search import downstream, upstream
from trainer.base.graphs import Node
from trainer.model import Context, ModelLike
from trainer.pipeline.batches import Batch
from trainer.tracing.building import BuiltModel, build_model, lower_precision, unknown_variable
from trainer.tracing.keyed_tables import KeyedTable
from trainer.tracing.specs import Kind, Optimization, Request, VariableSpec
from trainer.tracing.update_graph import UpdateGraph
from trainer.variables.changes import Change
from trainer.variables.dense import ConstrainedGroup, DenseGroup
from trainer.variables.embeddings import EmbeddingGroup
from trainer.variables.group import Binding, Group, Home, Pull, TableStats
from trainer.variables.keyed.group import KeyedGroup
from trainer.variables.statistics import AveragedGroup, HeldGroup, SummedGroup, TickedGroup
from trainer.variables.traced import TracedGroup
from trainer.variables.tracked import TrackedEmbeddings

Changes: TypeAlias = dict[Group, Change]


_STATISTICS = {
    Kind.SUMMED: SummedGroup,
    Kind.TICKED: TickedGroup,
    Kind.AVERAGED: AveragedGroup,
    Kind.HELD: HeldGroup,
}
# Embeddings up to this fit a GPU easily, even with two slots beside them, and are cheap to copy.
SMALL_EMBEDDING_BYTES = 64 << 20


class Store:
    """Sorts variables into groups, each in the home that `home_of` chooses for its members.

    Each variable to train has one of the `optimizations`, or is in the rest of one of the
    `updates`. Evaluation has neither. Only a store that `tracks` its embeddings can write deltas.
    """

    def __init__(
        self,
        specs: Sequence[VariableSpec],
        home_of: Callable[[VariableSpec], Home],
        optimizations: Mapping[str, Optimization],
        *,
        updates: Sequence[UpdateGraph] = (),
        tracks: bool = False,
    ) -> None:
        self.groups: list[Group] = []
        for index, update in enumerate(updates):
            # It goes where any tables are, whose rules must not wait for another task.
            home = home_of(max(specs, key=lambda spec: spec.is_embedding))
            home = dataclasses.replace(home, name=f"{home.name}/traced_{index}")
            self.groups.append(TracedGroup(update, specs, home))
        placed = {member.name for group in self.groups for member in group.members}
        alike: dict[object, list[VariableSpec]] = {}
        for spec in (spec for spec in specs if spec.name not in placed):
            width = spec.shape[1:] if spec.is_embedding else None
            rules = spec.keying and spec.keying._replace(stddev=0.0)
            is_free = spec.constraint is None
            key = (
                spec.kind,
                spec.dtype,
                width,
                rules,
                is_free,
                spec.l2,
                optimizations.get(spec.name),
            )
            alike.setdefault((*key, home_of(spec).is_shared), []).append(spec)
        is_large = sum(spec.bytes for spec in specs if spec.is_embedding) > SMALL_EMBEDDING_BYTES
        for index, members in enumerate(alike.values()):
            first = members[0]
            home = home_of(first)
            home = dataclasses.replace(home, name=f"{home.name}/{index}")
            stays_off_gpu = first.is_embedding and (is_large or tracks or first.keying)
            if stays_off_gpu or not first.dtype.is_floating:
                home = home.hosts()
            self.groups.append(
                _kind_of(first, tracks)(members, home, optimizations.get(first.name))
            )

    def pull(self, after: Mapping[str, Node] | None = None, *, timed: bool = False) -> Pull:
        return Pull(self.groups, after or {}, timed)

    def table_stats(self) -> dict[str, TableStats]:
        return {name: each for group in self.groups for name, each in group.table_stats().items()}

    def free(self) -> list[tf.Operation]:
        return [op for group in self.groups for op in group.free()]


def _kind_of(spec: VariableSpec, tracks: bool) -> Callable[..., Group]:
    if spec.kind in _STATISTICS:
        return _STATISTICS[spec.kind]
    if spec.keying:
        return KeyedGroup
    if spec.constraint:
        return ConstrainedGroup
    if spec.is_embedding:
        return TrackedEmbeddings if tracks else EmbeddingGroup
    return DenseGroup


def split(changes: Changes, shards: int) -> list[Changes]:
    """Cuts the changes into each shard's."""
    by_shard: list[Changes] = [{} for _ in range(shards)]
    for group, change in changes.items():
        for own, piece in zip(by_shard, group.split(change), strict=False):
            own[group] = piece
    return by_shard


def apply(shard: int, changes: Changes, step: tf.Tensor) -> list[tf.Operation]:
    # A traced group's change brings the scalars that its rules need.
    ordered = sorted(changes, key=lambda group: not isinstance(group, TracedGroup))
    return [group.apply(shard, changes[group], step) for group in ordered]


def build_on(
    pull: Pull,
    model: ModelLike,
    batch: Batch,
    context: Context,
    *,
    summarize: bool,
    dtype: tf.DType | None = None,
) -> tuple[BuiltModel, Mapping[Group, Binding]]:
    """Builds a model on the values that a step has pulled. Its products are in any `dtype`."""
    bindings = {group: group.bind(pull) for group in pull.values}
    owners = {m.name: (m, binding) for group, binding in bindings.items() for m in group.members}

    def supply(request: Request) -> tf.Tensor | tf.Variable | KeyedTable:
        if request.name not in owners:
            raise unknown_variable(request.name)
        spec, binding = owners[request.name]
        return binding.value(spec)

    with tf.control_dependencies([op for binding in bindings.values() for op in binding.loaded]):
        built = build_model(model, batch, context, supply, summarize=summarize)
    needed = upstream(built.results())
    lookups = {binding: binding.lookups() for binding in bindings.values()}
    # Those that only a summary or a hook wants are fetched apart, and cost other steps nothing.
    for is_needed in (True, False):
        _answer(
            {b: [op for op in ops if (op in needed) == is_needed] for b, ops in lookups.items()}
        )
    for binding in bindings.values():
        binding.finish()
    if dtype:
        lower_precision([op for op in built.ops if op in needed], dtype)
    return built, bindings


def _answer(pending: dict[Binding, list[tf.Operation]]) -> None:
    while any(pending.values()):
        # Ids that come out of another lookup must wait for a later round.
        later = downstream(op for ops in pending.values() for op in ops)
        for binding, ops in pending.items():
            ready = [op for op in ops if op not in later]
            if ready:
                binding.answer(ready)
            pending[binding] = [op for op in ops if op in later]
