"""Retrieval: a vector for each query and each item, whose product ranks the items."""

from collections.abc import Container, Mapping, Sequence
from typing import Literal

import tensorflow as tf

from trainer.base import checks
from trainer.features.encoding import MISSING_KEY
from trainer.metrics import Metric
from trainer.model import Blocks, Context, Labels, Model
from trainer.models.column_tables import key_rules
from trainer.models.tower_columns import TowerColumns
from trainer.schema import Key, Schema

v1 = tf.compat.v1
_TOP = 20
_ITEMS_AT_ONCE = 1 << 15
# Recent counts of the items, by hash. A prime, so that the keys' structure does not matter.
_BUCKETS = 65521
_DECAY = 0.02
_LOWEST_SCORE = -1e9
# The weight of the loss that an item's side columns have alone.
_SIDE_SHARE = 0.5
_HIDDEN_SHARE = 0.1
# Wider vectors, and the rows that it takes to learn them. They must also fit in little memory.
_USUAL_SIZE, _MOST_VALUES = 32, 1 << 24
_LEAST_ROWS = {64: 100_000, 128: 125_000, 256: 150_000}
# Each key has one prior of this strength, as a factor on `l2`, which its rows share among them.
_PRIOR, _MOST_FACTOR = 135.0, 12.0


class TwoTower(Model):
    """Learns which `item` goes with each `query`, which name features or a table's columns.

    A row's negatives are its batch's other items, each lowered by its chance of being in a batch.
    An item's last entry is its bias, and a query's is 1, so an unknown query ranks by popularity.
    An unknown item has only a bias, so low that it ranks last.

    Either may be a list: the id, and then *side* columns that describe it. A query's vector is the
    sum of its id's and its side columns'. A known item's is its id's alone, so that the table
    `item` has all the candidates. Its side columns learn a vector by themselves, which the id's is
    drawn towards, and which an unknown item gets.

    After a part's first epoch, `l2` is multiplied by `repeat_l2_factor`. Rows that come again can
    be learnt by heart, while a penalty strong enough to prevent that slows a single pass.
    With "auto", that factor and `embedding_size` suit the rows and keys of a table's first part.
    """

    signatures = {"query": ("query",), "item": ("item",)}  # noqa: RUF012

    def __init__(
        self,
        query: Key | Sequence[Key],
        item: Key | Sequence[Key],
        *,
        embedding_size: int | Literal["auto"] = _USUAL_SIZE,
        l2: float = 0.01,
        repeat_l2_factor: float | Literal["auto"] = 1.0,
        min_count: int = 1,
        max_idle_steps: int | None = None,
    ) -> None:
        self._keying = key_rules("TwoTower", min_count, max_idle_steps)
        self._query, self._item = (
            TowerColumns(role, given, self._keying)
            for role, given in (("query", query), ("item", item))
        )
        self._l2 = checks.number("TwoTower.l2", l2)
        self._size: int | None = None
        self._repeat_factor: float | None = None
        if embedding_size != "auto":
            self._size = checks.whole("TwoTower.embedding_size", embedding_size)
        if repeat_l2_factor != "auto":
            self._repeat_factor = checks.number("TwoTower.repeat_l2_factor", repeat_l2_factor)

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        schema = context.schema
        size, repeat_factor = self._suited_to(schema)
        query_keys, item_keys = (features[t.id_feature(schema)] for t in (self._query, self._item))
        own_queries = context.embedding("query", query_keys, size, **self._keying)
        items = context.embedding("item", item_keys, size + 1, **self._keying)
        query_sides = self._query.side_vectors(features, context, size)
        item_sides = self._item.side_vectors(features, context, size + 1)
        query_vectors = own_queries
        if query_sides is not None:
            query_vectors = _sometimes_unknown(own_queries, context) + query_sides
        queries = tf.pad(query_vectors, [[0, 0], [0, 1]], constant_values=1)
        batch = _Negatives(_as_numbers(item_keys), context)
        if not context.training:
            return self._ranked(queries, items, item_sides, batch, context)
        losses, centred = batch.losses(queries, items), items
        if item_sides is not None:
            losses += _SIDE_SHARE * batch.losses(queries, item_sides)
            centred = items - tf.stop_gradient(item_sides)
        squares = tf.reduce_sum(tf.square(own_queries) + tf.square(centred[:, :-1]), 1)
        l2 = tf.where(context.epoch > 0, self._l2 * repeat_factor, self._l2)
        return {**_outputs(queries, items), "_losses": losses + l2 * squares}

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels) -> tf.Tensor:
        return outputs["_losses"]

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: Labels
    ) -> dict[str, tf.Tensor | Metric]:
        return {f"recall_at_{_TOP}": outputs["_is_found"]}

    def id_features(self, schema: Schema) -> dict[str, str]:
        """For each tower's signature, the feature that is its id."""
        return {"query": self._query.id_feature(schema), "item": self._item.id_feature(schema)}

    def row_blocks(
        self, schema: Schema, shapes: Mapping[str, tuple[int, ...]], earlier: Container[str]
    ) -> Blocks:
        return {**self._query.blocks(schema), **self._item.blocks(schema, ends_in_bias=True)}

    def _suited_to(self, schema: Schema) -> tuple[int, float]:
        """The embedding size, and the factor on `l2` for rows that come again."""
        size, factor = _USUAL_SIZE, 1.0
        # A run of the first revision had no other size.
        if schema.table and schema.revision > 1:
            ids = {tower.id_feature(schema) for tower in (self._query, self._item)}
            keys = sum(column.size for column in schema.table.inputs if column.value_name in ids)
            rows = schema.table.rows
            factor = min(max(_PRIOR * keys / rows, 1), _MOST_FACTOR)
            sizes = [n for n, least in _LEAST_ROWS.items() if rows >= least]
            size = max([size, *(n for n in sizes if n * keys <= _MOST_VALUES)])
        return self._size or size, factor if self._repeat_factor is None else self._repeat_factor

    def _ranked(
        self,
        queries: tf.Tensor,
        items: tf.Tensor,
        sides: tf.Tensor | None,
        batch: "_Negatives",
        context: Context,
    ) -> dict[str, tf.Tensor]:
        """The outputs outside training, in which an item may be unknown."""
        is_known = is_placed = tf.reduce_any(tf.not_equal(items, 0), 1)
        if sides is not None:
            items = tf.where(is_known[:, None], items, sides)
            is_placed = tf.reduce_any(tf.not_equal(items, 0), 1)
        # Zeros would outrank every negative score.
        last = tf.one_hot(items.shape[1] - 1, items.shape[1], on_value=_LOWEST_SCORE)
        outputs = _outputs(queries, tf.where(is_placed[:, None], items, last))
        _, all_items = context.embedding_rows("item")
        # A known item is one of them itself.
        ahead = _count_ahead(queries, items, all_items) - tf.cast(is_known, tf.int32)
        is_found = is_placed & (ahead < _TOP)
        return {**outputs, "_losses": batch.losses(queries, items), "_is_found": is_found}


class _Negatives:
    """A batch's distinct items, among which each row's own is to be told."""

    def __init__(self, keys: tf.Tensor, context: Context) -> None:
        self._keys = keys
        distinct, self._places = tf.unique(keys)
        rows = tf.range(tf.size(keys))
        self._first_rows = tf.math.unsorted_segment_min(rows, self._places, tf.size(distinct))
        chances = _chances(distinct % _BUCKETS, context)
        is_missing = tf.equal(distinct, MISSING_KEY)
        self._offsets = tf.where(is_missing, _LOWEST_SCORE, -tf.math.log(chances))

    def losses(self, queries: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
        """Each row's softmax loss. A row with no item has none."""
        vectors = tf.gather(items, self._first_rows)
        logits = tf.matmul(queries, vectors, transpose_b=True) + self._offsets
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(self._places, logits)
        return tf.where(tf.equal(self._keys, MISSING_KEY), 0.0, losses)


def _sometimes_unknown(vectors: tf.Tensor, context: Context) -> tf.Tensor:
    """In training, hides some rows' ids, so that side columns learn to do without them."""
    if not context.training:
        return vectors
    chances = tf.random.stateless_uniform(tf.shape(vectors)[:1], context.seed("id"), alg="philox")
    return tf.where(chances[:, None] < _HIDDEN_SHARE, 0.0, vectors)


def _outputs(queries: tf.Tensor, items: tf.Tensor) -> dict[str, tf.Tensor]:
    return {"query": queries, "item": items, "score": tf.reduce_sum(queries * items, 1)}


def _as_numbers(keys: tf.Tensor) -> tf.Tensor:
    if keys.dtype != tf.string:
        return tf.cast(keys, tf.int64)
    hashed = tf.strings.to_hash_bucket_fast(keys, 2**62)
    return tf.where(tf.equal(keys, ""), tf.constant(MISSING_KEY, tf.int64), hashed)


def _chances(buckets: tf.Tensor, context: Context) -> tf.Tensor:
    """The share of recent batches that had each of these, counting this one."""
    shares = v1.get_variable(
        "popularity", [_BUCKETS + 1], initializer=v1.zeros_initializer(), trainable=False
    )
    # The last entry is in every batch, so dividing by it makes up for starting from 0.
    present = tf.concat([buckets, [_BUCKETS]], 0)
    seen = tf.minimum(tf.scatter_nd(present[:, None], tf.ones(tf.shape(present)), shares.shape), 1)
    moved = shares * (1 - _DECAY) + seen * _DECAY
    if context.training:
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, shares.assign(moved))
    return tf.gather(moved, buckets) / moved[-1]


def _count_ahead(queries: tf.Tensor, items: tf.Tensor, all_items: tf.Tensor) -> tf.Tensor:
    """How many of `all_items` score as high as each row's own item, for its query."""
    own = tf.reduce_sum(queries * items, 1, keepdims=True)
    # A little below, so that rounding cannot hide the item itself, and ties count against it.
    bar = own - 1e-5 * tf.reduce_sum(tf.abs(queries * items), 1, keepdims=True)

    def count(start: tf.Tensor, ahead: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        scores = tf.matmul(queries, all_items[start : start + _ITEMS_AT_ONCE], transpose_b=True)
        return start + _ITEMS_AT_ONCE, ahead + tf.reduce_sum(tf.cast(scores >= bar, tf.int32), 1)

    none = tf.zeros(tf.shape(queries)[:1], tf.int32)
    _, ahead = tf.while_loop(
        lambda start, _: start < tf.shape(all_items)[0], count, (0, none), parallel_iterations=1
    )
    return ahead
