"""A linear model over ids and their crosses, added to a network over their embeddings."""

import math
import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError, suggestion
from trainer.metrics import Metric
from trainer.model import Context, Model
from trainer.models import layers
from trainer.schema import BUCKET_SUFFIX, LENGTH_SUFFIX, Schema

v1 = tf.compat.v1
_PRIME, _MULTIPLIER = 2**31 - 1, 742938285


class WideAndDeep(Model):
    """Classifies or regresses on a table, as its label requires.

    Each of `crosses` lists columns whose combination gets a linear weight of its own, in at most
    `cross_buckets` rows. With no `hidden` layers the model is linear.
    """

    def __init__(
        self,
        hidden: Sequence[int] = (64, 32),
        *,
        embedding_size: int = 8,
        crosses: Sequence[Sequence[str]] = (),
        cross_buckets: int = 100_000,
        dropout: float = 0.0,
    ) -> None:
        self._hidden = checks.sizes("WideAndDeep.hidden", hidden)
        self._embedding_size = checks.whole("WideAndDeep.embedding_size", embedding_size)
        self._crosses = [
            checks.listed("A cross in WideAndDeep.crosses", cross)
            for cross in checks.listed("WideAndDeep.crosses", crosses)
        ]
        self._cross_buckets = checks.whole("WideAndDeep.cross_buckets", cross_buckets)
        self._dropout = checks.number("WideAndDeep.dropout", dropout, below=1)

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        schema = context.schema
        if schema.task is None:
            raise ConfigError(
                f"WideAndDeep needs a label that is one class or one number, and the data has "
                f"{schema.label}. Read it with TableSource, or write a Model."
            )
        width = len(schema.classes or ()) if schema.task == "multiclass" else 1
        numbers, wide, deep = [], [], []
        for name, slug in _slugs(schema).items():
            values, rows = features[name], schema.features[name].cardinality
            if rows is None:
                numbers.append(_squashed(name, values))
                continue
            lengths = features.get(name + LENGTH_SUFFIX) if values.shape.rank == 2 else None
            wide.append(_lookup(f"wide/{slug}", rows, width, 0.0, values, lengths))
            # The network gets a number itself, which it cannot memorise as it could its buckets.
            if self._hidden and not name.endswith(BUCKET_SUFFIX):
                deep.append(
                    _lookup(f"deep/{slug}", rows, self._embedding_size, 0.05, values, lengths)
                )
        for index, cross in enumerate(self._crosses):
            ids, rows = self._cross(cross, features, schema)
            wide.append(_lookup(f"wide/cross/{index}", rows, width, 0.0, ids, None))
        if numbers:
            wide.append(layers.dense(tf.concat(numbers, 1), width, "wide/numbers/all"))
        if self._hidden:
            values = tf.concat([*numbers, *deep], 1)
            for index, size in enumerate(self._hidden):
                values = tf.nn.relu(layers.dense(values, size, f"dense{index}"))
                values = layers.dropout(values, self._dropout, f"dense{index}", context)
            wide.append(layers.dense(values, width, "output"))
        scores = tf.reduce_sum(tf.stack(wide), 0) + layers.bias("scores", width)
        if schema.task != "regression":
            return {"logits": scores}
        # Learning in units of the label's deviation lets one learning rate suit any label.
        mean, scale = (
            (schema.table.label.mean, schema.table.label.scale) if schema.table else (0, 1)
        )
        return {"prediction": mean + scale * scores[:, 0], "_scale": tf.constant(float(scale))}

    def loss(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None) -> tf.Tensor:
        if "prediction" in outputs:
            return tf.square((outputs["prediction"] - labels) / outputs["_scale"])
        logits = outputs["logits"]
        if logits.shape[1] == 1:
            return tf.nn.sigmoid_cross_entropy_with_logits(
                tf.cast(labels, tf.float32), logits[:, 0]
            )
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(labels, tf.int64), logits)

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None
    ) -> dict[str, tf.Tensor | Metric]:
        if "prediction" in outputs:
            errors = outputs["prediction"] - labels
            return {"rmse": Metric(_root_mean_square, errors), "mae": tf.abs(errors)}
        logits, ids = outputs["logits"], tf.cast(labels, tf.int64)
        if logits.shape[1] > 1:
            return {"accuracy": tf.equal(tf.argmax(logits, 1), ids)}
        correct = tf.equal(tf.cast(logits[:, 0] > 0, tf.int64), ids)
        return {"accuracy": correct, "auc": Metric.auc(ids, logits[:, 0])}

    def _cross(
        self, names: Sequence[str], features: dict[str, tf.Tensor], schema: Schema
    ) -> tuple[tf.Tensor, int]:
        """Each row's combination, and how many rows the cross's table has."""
        usable = {
            name.removesuffix(BUCKET_SUFFIX): (features[name], feature.cardinality)
            for name, feature in schema.features.items()
            if feature.cardinality and not feature.shape
        }
        for name in names:
            if name not in usable:
                raise ConfigError(
                    f"WideAndDeep.crosses names {name!r}. Give columns that hold one value a row: "
                    f"{', '.join(usable)}." + suggestion(str(name), usable)
                )
        combinations = math.prod(usable[name][1] for name in names)
        combined = tf.constant(0, tf.int64)
        for ids, count in (usable[name] for name in names):
            base = count if combinations <= self._cross_buckets else _MULTIPLIER
            combined = (combined * base + tf.cast(ids, tf.int64)) % _PRIME
        rows = min(combinations, self._cross_buckets)
        return tf.cast(combined % rows, tf.int32), rows


def _slugs(schema: Schema) -> dict[str, str]:
    """Each input, and a name for its variables that TensorFlow accepts."""
    lengths = {name + LENGTH_SUFFIX for name, f in schema.features.items() if f.is_sequence}
    slugs: dict[str, str] = {}
    for index, name in enumerate(name for name in schema.features if name not in lengths):
        slug = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
        slugs[name] = f"{slug}.{index}" if slug in slugs.values() else slug
    return slugs


def _squashed(name: str, values: tf.Tensor) -> tf.Tensor:
    """Near-linear around 0 and logarithmic far out, so that an outlier cannot swamp a step."""
    if values.dtype == tf.string or not values.shape[1:].is_fully_defined():
        raise ConfigError(
            f"WideAndDeep cannot use {name!r}, which is text or a sequence with no cardinality. "
            "Read it with TableSource, or declare a Feature with a cardinality."
        )
    return tf.asinh(tf.reshape(tf.cast(values, tf.float32), [-1, math.prod(values.shape[1:])]))


def _lookup(
    name: str, rows: int, width: int, deviation: float, ids: tf.Tensor, lengths: tf.Tensor | None
) -> tf.Tensor:
    """A vector a row: the id's own, or the mean of a list's."""
    first = v1.random_normal_initializer(stddev=deviation) if deviation else v1.zeros_initializer()
    table = layers.get_variable(name, [rows, width], initializer=first)
    if ids.shape.rank == 1:
        return tf.gather(table, ids)
    if lengths is None:
        return tf.reduce_mean(tf.gather(table, ids), 1)
    places = tf.where(tf.sequence_mask(lengths, tf.shape(ids)[1]))
    vectors = tf.gather(table, tf.gather_nd(ids, places))
    return tf.math.unsorted_segment_mean(vectors, places[:, 0], tf.size(lengths))


def _root_mean_square(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(errors, dtype=np.float64))))
