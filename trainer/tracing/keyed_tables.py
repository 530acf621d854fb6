"""Answers `context.embedding` and `context.embedding_rows` while a model is built."""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, cast

import tensorflow as tf

from trainer.base import checks
from trainer.base.graphs import on_host
from trainer.errors import ConfigError
from trainer.features.tensors import text_keys
from trainer.model import Context
from trainer.tracing.specs import Keying, Request


class KeyedTable(NamedTuple):
    """One keyed table in a graph.

    `look_up` takes int64 keys and whether this is training. `rows` gives all keys and vectors.
    """

    look_up: Callable[[tf.Tensor, bool], tf.Tensor]
    rows: Callable[[], tuple[tf.Tensor, tf.Tensor]]

    @classmethod
    def stand_in(cls, vectors: tf.Tensor) -> "KeyedTable":
        """A table of the right shapes, for a graph that is never run."""
        return cls(
            lambda keys, _: tf.gather(vectors, keys),
            lambda: (tf.zeros(tf.shape(vectors)[:1], tf.int64), vectors),
        )


Supply: TypeAlias = Callable[[Request], tf.Tensor | tf.Variable | KeyedTable]


class KeyedTables:
    """Checks a model's requests for keyed tables, and passes them on to `supply`."""

    def __init__(self, context: Context, supply: Supply) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._supply = supply
        self.context = dataclasses.replace(context, _keyed=self)

    def look_up(
        self,
        name: str,
        keys: tf.Tensor,
        width: int,
        stddev: float,
        min_count: int,
        max_idle_steps: int | None,
    ) -> tf.Tensor:
        self._check(name)
        of = f"of the table {name!r}"
        keying = Keying(
            checks.number(f"The stddev {of}", stddev),
            checks.whole(f"The min_count {of}", min_count),
            checks.optional_whole(f"The max_idle_steps {of}", max_idle_steps),
            self.context.run_seed,
        )
        width = checks.whole(f"The width {of}", width)
        is_dense = not isinstance(keys, tf.RaggedTensor | tf.SparseTensor)
        keys = tf.convert_to_tensor(keys) if is_dense else keys
        if not (is_dense and (keys.dtype.is_integer or keys.dtype == tf.string)):
            raise ConfigError(
                f"The keys {of} are a {type(keys).__name__} of {keys.dtype.name}. Give a tensor of "
                "integers or strings, such as a category column under TableSource.keys."
            )
        table = self._table(name, width, keying, keys)
        with on_host():
            if keys.dtype == tf.string:
                keys = text_keys(keys, self.context.schema.revision)
            keys = tf.cast(keys, tf.int64)
        return table.look_up(keys, self.context.training)

    def rows(self, name: str) -> tuple[tf.Tensor, tf.Tensor]:
        self._check(name)
        if self.context.training:
            raise ConfigError(
                f"The model asks for all rows of {name!r} in training, which would move the whole "
                "table at each step. Call embedding_rows only when context.training is false."
            )
        return self._table(name, None, Keying()).rows()

    def _table(
        self, name: str, width: int | None, keying: Keying, keys: tf.Tensor | None = None
    ) -> KeyedTable:
        """Asks for a table. A request for all its rows has no width."""
        shape = tf.TensorShape([None, width])
        request = Request(name, shape, tf.float32, None, True, None, keying, keys)
        return cast(KeyedTable, self._supply(request))

    def _check(self, name: str) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9.][\w./-]*(?<!/)", name, re.A)):
            raise ConfigError(f"A keyed table is named {name!r}. Use letters, digits and _ . / -.")
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise ConfigError(
                f"The table {name!r} is used inside a cond, a loop or a tf.function. Look its keys "
                "up outside, and pass the vectors in."
            )
