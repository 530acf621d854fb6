"""Joins a step's lookups into one, and deals its keys out to the shards that hold them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graphs import on_host
from trainer.variables.uses import POOLS


class JoinedIds:
    """The `ids` of several lookups end to end, as int64, and the `counts` that came from each."""

    def __init__(self, ids: Sequence[tf.Tensor]) -> None:
        dtype = ids[0].dtype if len({i.dtype for i in ids}) == 1 else tf.int64
        flat = [tf.cast(i if i.shape.rank == 1 else tf.reshape(i, [-1]), dtype) for i in ids]
        self.counts = tf.concat(tf.shape_n(flat), 0)
        self.ids = tf.cast(tf.concat(flat, 0), tf.int64)
        places = tf.range(tf.size(self.ids))
        self.source = tf.searchsorted(tf.cumsum(self.counts), places, side="right")

    def of_lookup(self, values: Sequence[int]) -> tf.Tensor:
        """For each id, the value of the lookup that it came from."""
        if len(set(values)) == 1:
            return tf.constant(values[0], tf.int64)
        return tf.gather(tf.constant(values, tf.int64), self.source)

    def answer(self, lookups: Sequence[tf.Operation], rows: tf.Tensor) -> None:
        """Puts `rows`, one for each id, in the place of the lookups."""
        for op, part in zip(lookups, tf.split(rows, self.counts, num=len(lookups)), strict=True):
            _give_rows(op, part, tuple(rows.shape[1:]))


class _Route(NamedTuple):
    owners: tf.Tensor
    keys: list[tf.Tensor]


class Router:
    """`locate` gives each key's shard, and what that shard calls it."""

    def __init__(
        self, shards: int, locate: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
    ) -> None:
        self._shards = shards
        self._locate = locate
        self._routes: dict[object, _Route] = {}

    def keys(self, keys: tf.Tensor) -> list[tf.Tensor]:
        return self._route(keys).keys if self._shards > 1 else [keys]

    def deal(self, values: tf.Tensor, keys: tf.Tensor) -> list[tf.Tensor]:
        """Each shard's part of `values`, which has an entry for each key."""
        if self._shards == 1:
            return [values]
        with on_host():
            return list(tf.dynamic_partition(values, self._route(keys).owners, self._shards))

    def collect(self, parts: Sequence[tf.Tensor], keys: tf.Tensor) -> tf.Tensor:
        """The reverse of `deal`."""
        if self._shards == 1:
            return parts[0]
        with on_host():
            return tf.dynamic_stitch(self.deal(tf.range(tf.shape(keys)[0]), keys), parts)

    def _route(self, keys: tf.Tensor) -> _Route:
        # Remembered, so that an update reuses the tensors that its lookup has sent to the shards.
        if keys.ref() not in self._routes:
            with on_host():
                owners, own = self._locate(keys)
                owners = tf.cast(owners, tf.int32)
                dealt = tf.dynamic_partition(own, owners, self._shards)
            self._routes[keys.ref()] = _Route(owners, list(dealt))
        return self._routes[keys.ref()]


def _give_rows(lookup: tf.Operation, rows: tf.Tensor, row_shape: tuple[int, ...]) -> None:
    ids = lookup.inputs[1]
    if lookup.type in POOLS:
        tf_private.set_input(lookup, 1, tf.range(tf.size(ids, ids.dtype)))
        tf_private.set_input(lookup, 0, rows)
        return
    if ids.shape.rank != 1:
        rows = tf.reshape(rows, tf.concat([tf.shape(ids), tf.constant(row_shape, tf.int32)], 0))
    rows.set_shape(lookup.outputs[0].shape)
    tf_private.redirect(lookup.outputs[0], rows)
