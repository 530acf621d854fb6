"""Retrieval: a vector for each query and each item, whose product ranks the items."""

import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError, suggestion
from trainer.features.encoding import MISSING_KEY
from trainer.metrics import Metric
from trainer.model import Context, Labels, Model
from trainer.models.column_tables import key_rules
from trainer.schema import Schema

v1 = tf.compat.v1
_TOP = 20
_ITEMS_AT_ONCE = 1 << 15
# Recent counts of the items, by hash. A prime, so that the keys' structure does not matter.
_BUCKETS = 65521
_DECAY = 0.02
_LOWEST_SCORE = -1e9


class TwoTower(Model):
    """Learns which `item` goes with each `query`, which name features or a table's columns.

    A row's negatives are its batch's other items, each lowered by its chance of being in a batch.
    An item's last entry is its bias, and a query's is 1, so an unknown query ranks by popularity.
    An unknown item has only a bias, so low that it ranks last.

    After a part's first epoch, `l2` is multiplied by `repeat_l2_factor`. Rows that come again can
    be learnt by heart, while a penalty strong enough to prevent that slows a single pass.
    """

    signatures = {"query": ("query",), "item": ("item",)}  # noqa: RUF012

    def __init__(
        self,
        query: str | int,
        item: str | int,
        *,
        embedding_size: int = 32,
        l2: float = 0.01,
        repeat_l2_factor: float = 1.0,
        min_count: int = 1,
        max_idle_steps: int | None = None,
    ) -> None:
        self._names = {"query": query, "item": item}
        self._size = checks.whole("TwoTower.embedding_size", embedding_size)
        self._l2 = checks.number("TwoTower.l2", l2)
        self._repeat_l2 = self._l2 * checks.number("TwoTower.repeat_l2_factor", repeat_l2_factor)
        self._keying = key_rules("TwoTower", min_count, max_idle_steps)

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        query_keys, item_keys = (features[self._feature(r, context.schema)] for r in self._names)
        query_vectors = context.embedding("query", query_keys, self._size, **self._keying)
        items = context.embedding("item", item_keys, self._size + 1, **self._keying)
        queries = tf.pad(query_vectors, [[0, 0], [0, 1]], constant_values=1)
        losses = _softmax_losses(queries, items, _as_numbers(item_keys), context)
        if context.training:
            squares = tf.reduce_sum(tf.square(query_vectors) + tf.square(items[:, :-1]), 1)
            l2 = tf.where(context.epoch > 0, self._repeat_l2, self._l2)
            return {**_outputs(queries, items), "_losses": losses + l2 * squares}
        # The table gives an unknown item zeros, which would outrank every negative score.
        is_known = tf.reduce_any(tf.not_equal(items, 0), 1)
        last = tf.one_hot(self._size, self._size + 1, on_value=_LOWEST_SCORE)
        outputs = _outputs(queries, tf.where(is_known[:, None], items, last))
        _, all_items = context.embedding_rows("item")
        is_found = is_known & _is_among_best(queries, items, all_items)
        return {**outputs, "_losses": losses, "_is_found": is_found}

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels) -> tf.Tensor:
        return outputs["_losses"]

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: Labels
    ) -> dict[str, tf.Tensor | Metric]:
        return {f"recall_at_{_TOP}": outputs["_is_found"]}

    def _feature(self, role: str, schema: Schema) -> str:
        """The name of the feature that holds the query or the item."""
        given, columns = self._names[role], schema.table.columns if schema.table else ()
        usable = []
        for name, each in schema.features.items():
            is_id = each.is_key if columns else each.dtype.startswith(("int", "uint", "string"))
            if is_id and not each.shape:
                usable.append(name)
        if isinstance(given, int) and -len(columns) <= given < len(columns):
            given = columns[given].name
        if given not in usable:
            raise ConfigError(
                f"TwoTower.{role} is {given!r}. Give a feature with one integer or string a row, "
                f"or a category under TableSource.keys: {usable}." + suggestion(str(given), usable)
            )
        return str(given)


def _outputs(queries: tf.Tensor, items: tf.Tensor) -> dict[str, tf.Tensor]:
    return {"query": queries, "item": items, "score": tf.reduce_sum(queries * items, 1)}


def _as_numbers(keys: tf.Tensor) -> tf.Tensor:
    if keys.dtype != tf.string:
        return tf.cast(keys, tf.int64)
    hashed = tf.strings.to_hash_bucket_fast(keys, 2**62)
    return tf.where(tf.equal(keys, ""), tf.constant(MISSING_KEY, tf.int64), hashed)


def _softmax_losses(
    queries: tf.Tensor, items: tf.Tensor, keys: tf.Tensor, context: Context
) -> tf.Tensor:
    """Each row's softmax loss over the batch's distinct items. A row with no item has none."""
    distinct, places = tf.unique(keys)
    count = tf.size(distinct)
    vectors = tf.gather(items, tf.math.unsorted_segment_min(tf.range(tf.size(keys)), places, count))
    chances = _chances(distinct % _BUCKETS, context)
    offsets = tf.where(tf.equal(distinct, MISSING_KEY), _LOWEST_SCORE, -tf.math.log(chances))
    logits = tf.matmul(queries, vectors, transpose_b=True) + offsets
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(places, logits)
    return tf.where(tf.equal(keys, MISSING_KEY), 0.0, losses)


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


def _is_among_best(queries: tf.Tensor, items: tf.Tensor, all_items: tf.Tensor) -> tf.Tensor:
    """Whether each row's item is among the best of `all_items` for its query."""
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
    return ahead <= _TOP
