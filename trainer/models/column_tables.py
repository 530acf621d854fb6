"""Gives each id feature a table."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence

import tensorflow as tf

from trainer.models import layers
from trainer.schema import LENGTH_SUFFIX, Schema

v1 = tf.compat.v1
# Past this many columns, a variable and its ops for each would take minutes to build.
_MOST_SEPARATE = 256


@dataclasses.dataclass(frozen=True)
class Ids:
    """An id a row, a matrix of them, or lists with their `lengths`. Each is below `count`."""

    slug: str
    values: tf.Tensor
    count: int
    lengths: tf.Tensor | None = None


def inputs_of(schema: Schema) -> dict[str, str]:
    """Each input, and a name for its variables that TensorFlow accepts."""
    lengths = {name + LENGTH_SUFFIX for name, f in schema.features.items() if f.is_sequence}
    slugs: dict[str, str] = {}
    taken = set()
    for index, name in enumerate(name for name in schema.features if name not in lengths):
        slug = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
        slugs[name] = f"{slug}.{index}" if slug in taken else slug
        taken.add(slug)
    return slugs


class ColumnTables:
    def __init__(self, features: Mapping[str, tf.Tensor], schema: Schema) -> None:
        table = schema.table
        self.ids = {
            name: Ids(slug, features[name], count, features.get(name + LENGTH_SUFFIX))
            for name, slug in inputs_of(schema).items()
            if (count := schema.features[name].cardinality)
        }
        self._shares = bool(table and table.revision > 1 and len(table.inputs) > _MOST_SEPARATE)

    def look_up(self, scope: str, ids: Sequence[Ids], width: int, deviation: float) -> tf.Tensor:
        """[rows, len(ids), width]. A list counts as the mean of its values."""
        single = [each for each in ids if self._shares and each.values.shape.rank == 1]
        others = [each for each in ids if not (self._shares and each.values.shape.rank == 1)]
        first = v1.random_normal_initializer(0, deviation) if deviation else v1.zeros_initializer()

        def table(slug: str, count: int) -> tf.Tensor:
            return layers.get_variable(f"{scope}/{slug}", [count, width], initializer=first)

        parts = []
        if single:
            *offsets, count = itertools.accumulate((each.count for each in single), initial=0)
            rows = tf.stack([each.values for each in single], 1) + offsets
            parts.append(tf.gather(table("all.columns", count), rows))
        if others:
            parts.append(tf.stack([_pooled(table(i.slug, i.count), i) for i in others], 1))
        vectors, places = tf.concat(parts, 1), {id(e): i for i, e in enumerate(single + others)}
        return tf.gather(vectors, [places[id(e)] for e in ids], axis=1) if parts[1:] else vectors


def _pooled(table: tf.Tensor, ids: Ids) -> tf.Tensor:
    if ids.values.shape.rank == 1:
        return tf.gather(table, ids.values)
    if ids.lengths is None:
        return tf.reduce_mean(tf.gather(table, ids.values), 1)
    places = tf.where(tf.sequence_mask(ids.lengths, tf.shape(ids.values)[1]))
    vectors = tf.gather(table, tf.gather_nd(ids.values, places))
    return tf.math.unsorted_segment_mean(vectors, places[:, 0], tf.size(ids.lengths))
