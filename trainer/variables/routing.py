"""Deals a step's keys out to the shards that hold them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.base.graphs import on_host


class _Route(NamedTuple):
    owners: tf.Tensor
    keys: list[tf.Tensor]


class Router:
    """Sends keys to their shards. `locate` gives each key's shard, and its name there."""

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
