"""The computing in a step: one worker's contribution to an update, and arithmetic on those."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from trainer.base.graphs import on_host
from trainer.errors import ConfigError
from trainer.model import Context
from trainer.optimizers import Optimizer
from trainer.pipeline.batches import Batch
from trainer.run.job import Job
from trainer.tracing.building import BuiltModel
from trainer.tracing.determinism import DeterminismPass, ordered_sum
from trainer.variables.changes import combine
from trainer.variables.group import Pull, Share
from trainer.variables.store import Changes, build_on

# Gives the context that places ops beside a shard.
Beside: TypeAlias = Callable[[int], contextlib.AbstractContextManager[object]]
# Gives the factor by which every worker scales an optimizer's gradient, from this worker's own.
Agree: TypeAlias = Callable[[Optimizer, tf.Tensor], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Contribution:
    """One worker's share of an update. All shares add up to the batch's mean loss and gradient."""

    loss: tf.Tensor
    changes: Changes
    # The model on the first tower's first rows, where this is the contribution that computed it.
    built: BuiltModel | None = None

    def tensors(self) -> list[tf.Tensor]:
        return [self.loss, *(change.values for change in self.changes.values())]


def compute(
    job: Job, pull: Pull, batches: Sequence[Batch], *, leads: bool, summarize: bool
) -> Contribution:
    """Runs the model on this worker's rows: on each tower at once, and in turns on each tower."""
    turns = job.settings.accumulation_steps
    totals: list[Contribution] = []
    for device, batch in zip(job.towers, batches, strict=True):
        total: Contribution | None = None
        for turn in range(turns):
            # Waiting for the previous turn is what keeps one turn's activations in memory.
            waits = total.tensors() if total else []
            is_first = not (totals or turn)
            with tf.device(device), tf.control_dependencies(waits):
                rows = batch.micro_batch(turn, turns)
                latest = _differentiate(job, pull, rows, leads and is_first, summarize and is_first)
                total = add([total, latest]) if total else latest
        assert total
        totals.append(total)
    with tf.device(job.towers[0]):
        return add(totals)


def add(contributions: Sequence[Contribution]) -> Contribution:
    """Sums in the order given, so that the result repeats bit for bit."""
    first, changes = contributions[0], {}
    for group in first.changes:
        with group.beside_model():
            changes[group] = combine([each.changes[group] for each in contributions])
    return Contribution(ordered_sum([each.loss for each in contributions]), changes, first.built)


def clip(
    shards: Sequence[Changes],
    on: Beside = contextlib.nullcontext,
    agree: Agree = lambda optimizer, scale: scale,
) -> list[Changes]:
    """Clips each optimizer's gradient, which may be held in several shards."""
    clipped = [dict(changes) for changes in shards]
    for optimizer in dict.fromkeys(group.optimizer for changes in shards for group in changes):
        if optimizer:
            _clip(optimizer, clipped, on, agree)
    return clipped


def _clip(optimizer: Optimizer, shards: Sequence[Changes], on: Beside, agree: Agree) -> None:
    places = [
        (s, g) for s, changes in enumerate(shards) for g in changes if g.optimizer is optimizer
    ]

    def each(function: Callable[[tf.Tensor], tf.Tensor]) -> list[tf.Tensor]:
        results = []
        for shard, group in places:
            with on(shard):
                results.append(function(shards[shard][group].values))
        return results

    def replace(function: Callable[[tf.Tensor], tf.Tensor]) -> None:
        for (shard, group), values in zip(places, each(function), strict=True):
            shards[shard][group] = shards[shard][group].with_values(values)

    limit, norm = optimizer.clip_value, optimizer.clip_norm
    if limit:
        replace(lambda values: tf.clip_by_value(values, -limit, limit))
    if norm:
        squares = each(lambda values: tf.cast(tf.reduce_sum(tf.square(values)), tf.float32))
        with on(0):
            scale = agree(optimizer, norm / tf.maximum(tf.sqrt(ordered_sum(squares)), norm))
        replace(lambda values: values * tf.cast(scale, values.dtype))


def _differentiate(
    job: Job, pull: Pull, batch: Batch, leads: bool, summarize: bool
) -> Contribution:
    stamp, model, dtype = batch.stamp, job.settings.model, job.settings.compute_dtype
    context = Context(
        training=True,
        step=stamp.step,
        schema=job.schema,
        run_seed=job.settings.seed,
        position=stamp.position,
        epoch=stamp.epoch,
    )
    determinism = DeterminismPass()
    built, bindings = build_on(pull, model, batch, context, summarize=summarize, dtype=dtype)
    with on_host():
        fraction = tf.cast(stamp.own_rows, tf.float32) / tf.cast(stamp.all_rows, tf.float32)
    share = Share(fraction, leads)
    loss = tf.cast(tf.reduce_mean(built.losses), tf.float32)
    if built.penalty is not None:
        loss += built.penalty
    loss *= share.fraction
    sources = {group: binding.sources() for group, binding in bindings.items()}
    if built.gradients is None:
        found = iter(_gradients(job, loss, [s for each in sources.values() for s in each]))
    changes: Changes = {}
    for group, binding in bindings.items():
        with tf.control_dependencies([*binding.loaded, *built.updates, built.losses]):
            if built.gradients is None:
                change = binding.change([next(found) for _ in sources[group]], share)
            else:
                change = binding.given_change(built.gradients, share)
        if change:
            changes[group] = change
    with tf.control_dependencies(built.updates):
        own = Contribution(tf.identity(loss), changes, built)
    sent = [tensor for change in changes.values() for tensor in change.tensors()]
    determinism.apply([own.loss, *sent], context.seed)
    return own


def _gradients(job: Job, loss: tf.Tensor, sources: Sequence[tf.Tensor]) -> list[tf.Tensor | None]:
    # Pairwise, for the reason that `ordered_sum` gives.
    found = tf.gradients(loss, sources, aggregation_method=tf.AggregationMethod.EXPERIMENTAL_TREE)
    if all(gradient is None for gradient in found):
        raise ConfigError(
            f"{type(job.settings.model).__name__}'s loss has no gradient for any variable. "
            "Compute it from the outputs with differentiable TensorFlow ops."
        )
    return list(found)
