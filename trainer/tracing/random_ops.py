"""Stateless replacements for TensorFlow's random ops: the same distributions, from a given seed."""

import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.base import tf_private
from trainer.errors import ConfigError

# Gives the op's outputs, from the op and a seed.
Draw: TypeAlias = Callable[[tf.Operation, tf.Tensor], Sequence[tf.Tensor]]
_UNUSED_SEEDS = ("AllCandidateSampler", "ComputeAccidentalHits")


def is_random(op: tf.Operation) -> bool:
    """Whether it draws from a generator of its own. All such ops have two seeds as attributes."""
    if not tf_private.has_attribute(op.type, "seed2") or op.type in _UNUSED_SEEDS:
        return False
    if op.type.startswith("CudnnRNN"):
        return bool(op.get_attr("dropout"))
    return not (op.type.startswith("Fractional") and op.get_attr("deterministic"))


def replacement_for(op: tf.Operation) -> Draw:
    """What builds a random op's stateless replacement. Refuses an op that has none."""
    if op.type not in _DRAWS:
        remedy = next((text for word, text in _REMEDIES.items() if word in op.type), _REMEDY)
        raise ConfigError(
            f"The random op {op.name!r} ({op.type}) cannot be made to repeat after a restart. "
            + remedy
        )
    return _DRAWS[op.type]


def _stateless_twin(name: str, *attributes: str) -> Draw:
    """The stateless op that has the same inputs in the same order, and a seed among them."""

    def draw(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
        names = [each for each in tf_private.input_names(name) if each != "seed"]
        arguments = dict(zip(names, op.inputs, strict=True))
        arguments |= {attribute: op.get_attr(attribute) for attribute in attributes}
        return tf.nest.flatten(getattr(tf.raw_ops, name)(seed=seed, **arguments))

    return draw


def _sample_shape(op: tf.Operation) -> tf.Tensor:
    shape, parameter = op.inputs
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


def _gamma(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    return [
        tf.raw_ops.StatelessRandomGammaV2(shape=_sample_shape(op), seed=seed, alpha=op.inputs[1])
    ]


def _poisson(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    return [tf.random.stateless_poisson(_sample_shape(op), seed, op.inputs[1], op.outputs[0].dtype)]


def _truncated_normal(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    # The stateful op's parameters go with the first axis, and the stateless op's with the last.
    shape, *parameters = op.inputs
    count = tf.stack([tf.reduce_prod(shape[1:]), shape[0]])
    values = tf.random.stateless_parameterized_truncated_normal(count, seed, *parameters)
    return [tf.reshape(tf.transpose(values), shape)]


def _shuffle(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    return [tf.random.experimental.stateless_shuffle(op.inputs[0], seed, alg="philox")]


def _candidates(
    op: tf.Operation,
    seed: tf.Tensor,
    class_at: Callable[[tf.Tensor], tf.Tensor],
    chance_of: Callable[[tf.Tensor], tf.Tensor],
) -> Sequence[tf.Tensor]:
    """A candidate sampler's classes, and the expected counts of the true and the sampled ones.

    `class_at` turns uniform numbers into classes. Unique classes are drawn until there are enough.
    """
    count = op.get_attr("num_sampled")

    def draw_more(classes: tf.Tensor) -> list[tf.Tensor]:
        own = tf.random.experimental.stateless_fold_in(seed, tf.size(classes, tf.int64))
        uniform = tf.random.stateless_uniform([tf.size(classes) + count], own, dtype=tf.float64)
        return [tf.concat([classes, class_at(uniform)], 0)]

    (sampled,) = draw_more(tf.zeros([0], tf.int64))
    tries = tf.constant(count, tf.float64)
    if op.get_attr("unique"):
        (classes,) = tf.while_loop(
            lambda classes: tf.size(tf.unique(classes).y) < count,
            draw_more,
            [sampled],
            shape_invariants=[tf.TensorShape([None])],
        )
        distinct, places = tf.unique(classes)
        sampled = distinct[:count]
        tries = tf.cast(tf.argmax(places >= count - 1) + 1, tf.float64)

    def expected(classes: tf.Tensor) -> tf.Tensor:
        chances = chance_of(classes)
        if_rejected = -tf.math.expm1(tries * tf.math.log1p(-chances))
        return tf.cast(tf.where(tries > count, if_rejected, chances * count), tf.float32)

    return [sampled, expected(op.inputs[0]), expected(sampled)]


def _check_enough_classes(op: tf.Operation, possible: int) -> None:
    """Refuses a sampler that would draw for ever."""
    if op.get_attr("unique") and op.get_attr("num_sampled") > possible:
        raise ConfigError(
            f"The sampler {op.name!r} wants {op.get_attr('num_sampled')} distinct classes, and "
            f"there are {possible}. Lower num_sampled."
        )


def _uniform_candidates(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    size = op.get_attr("range_max")
    _check_enough_classes(op, size)
    return _candidates(
        op,
        seed,
        lambda uniform: tf.cast(uniform * size, tf.int64),
        lambda classes: tf.ones_like(classes, tf.float64) / size,
    )


def _log_uniform_candidates(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    size = op.get_attr("range_max")
    _check_enough_classes(op, size)
    return _candidates(
        op,
        seed,
        lambda uniform: tf.cast(tf.math.expm1(uniform * np.log1p(size)), tf.int64) % size,
        lambda classes: tf.math.log1p(1 / tf.cast(classes + 1, tf.float64)) / np.log1p(size),
    )


def _unigram_candidates(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    counts = op.get_attr("unigrams")
    path = op.get_attr("vocab_file")
    if path:
        lines = storage.read_bytes(os.fsdecode(path)).split(b"\n")
        counts = [float(line.rpartition(b",")[2]) for line in lines if line.strip()]
    weights = np.pad(
        np.power(counts, op.get_attr("distortion")), (op.get_attr("num_reserved_ids"), 0)
    )
    weights = weights[op.get_attr("shard") :: op.get_attr("num_shards")]
    _check_enough_classes(op, int(np.count_nonzero(weights)))
    totals = np.cumsum(weights)
    chances, edges = tf.constant(weights / totals[-1]), tf.constant(totals / totals[-1])
    return _candidates(
        op,
        seed,
        lambda uniform: tf.searchsorted(edges, uniform, "right", tf.int64),
        lambda classes: tf.gather(chances, classes),
    )


_BOX = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")
_DRAWS: dict[str, Draw] = {
    "RandomUniform": _stateless_twin("StatelessRandomUniform", "dtype"),
    "RandomStandardNormal": _stateless_twin("StatelessRandomNormal", "dtype"),
    "TruncatedNormal": _stateless_twin("StatelessTruncatedNormal", "dtype"),
    "RandomUniformInt": _stateless_twin("StatelessRandomUniformInt"),
    "Multinomial": _stateless_twin("StatelessMultinomial", "output_dtype"),
    "SampleDistortedBoundingBoxV2": _stateless_twin("StatelessSampleDistortedBoundingBox", *_BOX),
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "ParameterizedTruncatedNormal": _truncated_normal,
    "RandomShuffle": _shuffle,
    "UniformCandidateSampler": _uniform_candidates,
    "LogUniformCandidateSampler": _log_uniform_candidates,
    "FixedUnigramCandidateSampler": _unigram_candidates,
}
_REMEDY = "Use one of tf.random.stateless_*, with a seed from context.seed."
_REMEDIES = {
    "Unigram": "It learns counts that are not saved. Use fixed_unigram_candidate_sampler.",
    "Fractional": "Give it a seed, which fixes its regions, or use another kind of pooling.",
    "CudnnRNN": "Give it no dropout, and apply dropout to its inputs.",
}
