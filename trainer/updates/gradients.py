"""One worker's contribution to an update, and the arithmetic on contributions."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer.errors import ConfigError
from trainer.job import Job
from trainer.model import Context
from trainer.pipeline.batches import Batch
from trainer.pipeline.plan import share
from trainer.variables.binding import Bound, Weights
from trainer.variables.inventory import Rule
from trainer.variables.store import Changes, Sparse, Store


@dataclasses.dataclass(frozen=True)
class Contribution:
    """Summed over all workers, `loss` is the batch's mean loss and `changes` its update."""

    loss: tf.Tensor
    changes: Changes

    def tensors(self) -> list[tf.Tensor]:
        return [
            self.loss,
            *(c.values if isinstance(c, Sparse) else c for c in self.changes.values()),
        ]


def contribute(job: Job, weights: Weights, batch: Batch, *, leads: bool = True) -> Contribution:
    """Runs the model on this worker's rows: on each tower at once, and in turns on each tower.

    Exactly one worker of an update `leads`: its integer statistics are the ones kept.
    """
    turns = job.settings.accumulation_steps
    parts = turns * len(job.towers)
    totals = []
    for tower, device in enumerate(job.towers):
        total = None
        for index in range(tower * turns, (tower + 1) * turns):
            # Waiting for the previous turn is what keeps one turn's activations in memory.
            waits = tf.control_dependencies(total.tensors()) if total else contextlib.nullcontext()
            with tf.compat.v1.device(device), waits:
                rows = _cut(batch, index, parts) if parts > 1 else batch
                latest = _differentiate(job, weights, rows, leads and index == 0)
                total = add([total, latest]) if total else latest
        assert total
        totals.append(total)
    return add(totals)


def add(contributions: Sequence[Contribution]) -> Contribution:
    """Sums in the order given, so that the result repeats bit for bit."""
    first = contributions[0]
    changes = {g: total([c.changes[g] for c in contributions]) for g in first.changes}
    return Contribution(total([c.loss for c in contributions]), changes)


def total(values: Sequence[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if not isinstance(values[0], Sparse):
        # AddN reorders its inputs to reuse whichever buffer happens to be free.
        return functools.reduce(tf.add, values)
    return merged(tf.concat([v.keys for v in values], 0), tf.concat([v.values for v in values], 0))


def merged(keys: tf.Tensor, values: tf.Tensor) -> Sparse:
    unique, places = tf.unique(keys)
    return Sparse(unique, tf.math.unsorted_segment_sum(values, places, tf.size(unique)))


def clip(optimizer: Any, parts: Sequence[Changes], store: Store | None = None) -> list[Changes]:
    """Clips a gradient that is held in parts. With `store`, each part stays on its shard."""

    def each(function: Any) -> list[Changes]:
        results = []
        for shard, part in enumerate(parts):
            with store.on(shard) if store else contextlib.nullcontext():
                results.append(
                    {
                        g: _map(function, c) if g.rule is Rule.GRADIENT else c
                        for g, c in part.items()
                    }
                )
        return results

    if limit := optimizer.clip_value:
        parts = each(lambda value: tf.clip_by_value(value, -limit, limit))
    if optimizer.clip_norm:
        squares = each(lambda value: tf.cast(tf.reduce_sum(tf.square(value)), tf.float32))
        terms = [
            change.values if isinstance(change, Sparse) else change
            for part in squares
            for group, change in part.items()
            if group.rule is Rule.GRADIENT
        ]
        with store.on(0) if store else contextlib.nullcontext():
            scale = optimizer.clip_norm / tf.maximum(tf.sqrt(total(terms)), optimizer.clip_norm)
        parts = each(lambda value: value * tf.cast(scale, value.dtype))
    return list(parts)


def _map(function: Any, change: Any) -> Any:
    if isinstance(change, Sparse):
        return Sparse(change.keys, function(change.values))
    return function(change)


def _cut(batch: Batch, index: int, parts: int) -> Batch:
    stamp = batch.stamp
    first, last = share(stamp.own_rows, index, parts)
    # Models may fail on no rows, so an empty part holds the first row, with no weight.
    start = tf.where(last > first, first, tf.zeros_like(first))
    stop = tf.maximum(start + 1, tf.where(last > first, last, start))
    return Batch(
        {name: value[start:stop] for name, value in batch.features.items()},
        None if batch.labels is None else batch.labels[start:stop],
        dataclasses.replace(stamp, position=stamp.position + start, own_rows=last - first),
    )


def _differentiate(job: Job, weights: Weights, batch: Batch, leads: bool) -> Contribution:
    stamp = batch.stamp
    context = Context(
        training=True,
        step=stamp.step,
        schema=job.schema,
        _run_seed=job.settings.seed,
        _position=stamp.position,
    )
    bound = weights.bind(job.settings.model, batch, context)
    weight = tf.cast(stamp.own_rows, tf.float32) / tf.cast(stamp.all_rows, tf.float32)
    loss = tf.cast(tf.reduce_mean(bound.trace.losses), tf.float32)
    if bound.trace.penalty is not None:
        loss += bound.trace.penalty
    loss *= weight
    changes = _gradients(job, loss, weights, bound)
    for group, value in bound.statistics.items():
        if group.rule is Rule.ADDED:
            counted = tf.cast(stamp.own_rows > 0, group.dtype)
            changes[group] = (value - weights.packed[group]) * counted
        elif group.dtype.is_floating:
            changes[group] = value * tf.cast(weight, group.dtype)
        else:
            changes[group] = value * int(leads)
    with tf.control_dependencies(bound.trace.updates):
        return Contribution(tf.identity(loss), changes)


def _gradients(job: Job, loss: tf.Tensor, weights: Weights, bound: Bound) -> Changes:
    groups = [group for group in weights.packed if group.rule is Rule.GRADIENT]
    lookups = [lookup for lookup in bound.lookups if lookup.group.rule is Rule.GRADIENT]
    sources = [weights.values[member.name] for group in groups for member in group.members]
    sources += [lookup.rows for lookup in lookups]
    # Pairwise, for the reason given in `total`.
    found = tf.gradients(loss, sources, aggregation_method=tf.AggregationMethod.EXPERIMENTAL_TREE)
    if all(gradient is None for gradient in found):
        raise ConfigError(
            f"{type(job.settings.model).__name__}'s loss has no gradient for any variable. "
            "Compute it from the outputs with differentiable TensorFlow ops."
        )
    dense = iter(
        tf.zeros_like(source) if gradient is None else _densify(gradient, source)
        for source, gradient in zip(sources, found, strict=True)
    )
    changes: Changes = {group: group.pack([next(dense) for _ in group.members]) for group in groups}
    for lookup in lookups:
        earlier = [changes[lookup.group]] if lookup.group in changes else []
        changes[lookup.group] = total([*earlier, Sparse(lookup.keys, next(dense))])
    return changes


def _densify(gradient: Any, source: tf.Tensor) -> tf.Tensor:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, tf.shape(source)[0])
