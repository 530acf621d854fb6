"""Embedding tables for the built-in models: one for each feature that holds ids."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypedDict

import tensorflow as tf

from trainer.base import checks
from trainer.base.hashing import stable_seed
from trainer.errors import ConfigError
from trainer.features.encoding import MISSING_KEY
from trainer.model import Block, Context
from trainer.models import layers
from trainer.schema import LENGTH_SUFFIX, WEIGHT_SUFFIX, Schema, without_lengths

v1 = tf.compat.v1
# Past this many columns, a variable and its ops for each would take minutes to build.
_MOST_SEPARATE = 256
_ALL_FIXED = "all.columns"
_ODD = 0x2545F4914F6CDD1D


class KeyRules(TypedDict):
    """When a key gets a vector and when it loses it, as arguments for `context.embedding`."""

    min_count: int
    max_idle_steps: int | None


def key_rules(model: str, min_count: int, max_idle_steps: int | None) -> KeyRules:
    return KeyRules(
        min_count=checks.whole(f"{model}.min_count", min_count),
        max_idle_steps=checks.optional_whole(f"{model}.max_idle_steps", max_idle_steps),
    )


@dataclasses.dataclass(frozen=True)
class Ids:
    """A feature's ids: one a row, a matrix of them, or lists with their `lengths`.

    `slug` names its tables, and `meaning` says what they are of. Each id is below `count`.
    Ids that `are_keys` can be anything, and `count` is how many the first part had. The values of
    lists may have `weights`.
    """

    slug: str
    values: tf.Tensor
    count: int
    lengths: tf.Tensor | None = None
    are_keys: bool = False
    weights: tf.Tensor | None = None
    meaning: str = ""


def inputs_of(schema: Schema) -> dict[str, str]:
    """Each input, and a name for its variables that TensorFlow accepts."""
    columns = schema.table.inputs if schema.table else ()
    weights = {column.name + WEIGHT_SUFFIX for column in columns if column.has_weights}
    names = [name for name in without_lengths(schema.features) if name not in weights]
    slugs: dict[str, str] = {}
    taken = set()
    for index, name in enumerate(names):
        slug = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
        slugs[name] = f"{slug}.{index}" if slug in taken else slug
        taken.add(slug)
    return slugs


def meanings_of(schema: Schema) -> dict[str, str]:
    """For each feature, words that are the same for just as long as its values mean the same."""
    columns = schema.table.inputs if schema.table else ()
    kinds = {name: column.type for column in columns for name in column.features()}
    return {name: f"{kinds.get(name, 'feature')} {name}" for name in schema.features}


def stand_ins(schema: Schema) -> dict[str, tf.TensorSpec]:
    """The features' shapes, which is all that `blocks` needs of them."""
    return {name: tf.TensorSpec([None, *each.shape]) for name, each in schema.features.items()}


class ColumnTables:
    """Looks up vectors for `ids`, which has an entry for each feature that holds ids."""

    def __init__(self, features: Mapping[str, tf.Tensor], schema: Schema, keying: KeyRules) -> None:
        table, meanings = schema.table, meanings_of(schema)
        columns = table.inputs if table else ()
        sizes = {column.value_name: column.size for column in columns if column.is_key}
        weights = {c.name: features[c.name + WEIGHT_SUFFIX] for c in columns if c.has_weights}
        self.ids: dict[str, Ids] = {}
        for name, slug in inputs_of(schema).items():
            count = sizes.get(name) or schema.features[name].cardinality
            if count:
                lengths, own = features.get(name + LENGTH_SUFFIX), weights.get(name)
                self.ids[name] = Ids(
                    slug, features[name], count, lengths, name in sizes, own, meanings[name]
                )
        self._keying = keying
        self._shares_tables = bool(
            table and table.revision > 1 and table.first_counts()[0] > _MOST_SEPARATE
        )

    def check_keying(self) -> None:
        is_set = self._keying != KeyRules(min_count=1, max_idle_steps=None)
        if is_set and not any(ids.are_keys for ids in self.ids.values()):
            raise ConfigError(
                "The model's min_count and max_idle_steps are for keyed columns, and the data has "
                "none. Remove them, or begin a run with TableSource.keys = True."
            )

    def blocks(
        self, scope: str, ids: Sequence[Ids], zeroed: Container[str] = ()
    ) -> dict[str, list[Block]]:
        """Describes the tables of `look_up`. New rows are 0 for the meanings that are `zeroed`."""

        def block(each: Ids) -> Block:
            rows = 0 if each.are_keys else each.count
            return Block(f"{scope}: {each.meaning}", rows, each.meaning in zeroed)

        fixed, _, separate = self._grouped(ids)
        blocks = {f"{scope}/{each.slug}": [block(each)] for each in separate}
        return blocks | ({f"{scope}/{_ALL_FIXED}": [*map(block, fixed)]} if fixed else {})

    def look_up(
        self, context: Context, scope: str, ids: Sequence[Ids], width: int, deviation: float
    ) -> tf.Tensor:
        """Vectors of shape [rows, len(ids), width]. A list gives its values' weighted mean."""
        fixed, keyed, separate = self._grouped(ids)
        first = v1.random_normal_initializer(0, deviation) if deviation else v1.zeros_initializer()

        def vectors_of(each: Ids, values: tf.Tensor) -> tf.Tensor:
            name = f"{scope}/{each.slug}"
            if each.are_keys:
                return context.embedding(name, values, width, stddev=deviation, **self._keying)
            return tf.gather(
                layers.get_variable(name, [each.count, width], initializer=first), values
            )

        parts = []
        if fixed:
            *offsets, count = itertools.accumulate((each.count for each in fixed), initial=0)
            rows = tf.stack([each.values for each in fixed], 1) + offsets
            parts.append(vectors_of(Ids(_ALL_FIXED, rows, count), rows))
        if keyed:
            salts = tf.constant([stable_seed(0, each.slug) for each in keyed], tf.int64)
            rows = joint_keys([tf.stack([each.values for each in keyed], 1), salts])
            parts.append(vectors_of(Ids("all.keys", rows, 0, are_keys=True), rows))
        if separate:
            parts.append(tf.stack([_pooled(vectors_of, each) for each in separate], 1))
        vectors = tf.concat(parts, 1)
        if len(parts) == 1:
            return vectors
        places = {id(each): index for index, each in enumerate(fixed + keyed + separate)}
        return tf.gather(vectors, [places[id(each)] for each in ids], axis=1)

    def _grouped(self, ids: Sequence[Ids]) -> tuple[list[Ids], list[Ids], list[Ids]]:
        """With very many columns, those with one id a row share a fixed table and a keyed one."""
        fixed, keyed, separate = [], [], []
        for each in ids:
            if not self._shares_tables or each.values.shape.rank != 1:
                separate.append(each)
            elif each.are_keys:
                keyed.append(each)
            else:
                fixed.append(each)
        return fixed, keyed, separate


def joint_keys(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """A key for each combination, which is missing if any part is."""
    joint, is_missing = tf.constant(0, tf.int64), tf.constant(False)
    for part in (tf.cast(part, tf.int64) for part in parts):
        joint, is_missing = joint * _ODD + part, is_missing | tf.equal(part, MISSING_KEY)
    return tf.where(is_missing, tf.constant(MISSING_KEY, tf.int64), joint)


def _pooled(vectors_of: Callable[[Ids, tf.Tensor], tf.Tensor], ids: Ids) -> tf.Tensor:
    """One vector for each row: the mean, where a row has several ids."""
    if ids.values.shape.rank == 1:
        return vectors_of(ids, ids.values)
    if ids.lengths is None:
        return tf.reduce_mean(vectors_of(ids, ids.values), 1)
    places = tf.where(tf.sequence_mask(ids.lengths, tf.shape(ids.values)[1]))
    vectors = vectors_of(ids, tf.gather_nd(ids.values, places))
    if ids.weights is not None:
        vectors *= tf.gather_nd(ids.weights, places)[:, None]
    return tf.math.unsorted_segment_mean(vectors, places[:, 0], tf.size(ids.lengths))
