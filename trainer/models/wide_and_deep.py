"""A linear model over ids and their crosses, added to a network and to pairs of embeddings."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from trainer.base import checks
from trainer.base.hashing import scramble
from trainer.errors import ConfigError, suggestion
from trainer.metrics import Metric
from trainer.model import Context, Labels, Model
from trainer.models import heads, layers
from trainer.models.column_tables import ColumnTables, Ids, inputs_of, joint_keys, key_rules
from trainer.models.priors import Priors
from trainer.schema import BUCKET_SUFFIX

_PRIME, _MULTIPLIER = 2**31 - 1, 742938285
# The strengths of the priors, tuned on the tables of benchmarks/tables.py.
_LINEAR_L2, _NETWORK_L2, _EMBEDDING_L2, _PAIR_L2 = 0.3, 5.0, 30.0, 2.1
_CLASS_NOISE, _QUANTITY_NOISE = 0.5, 2.0
# In deviations of the label. From this mean error on, the priors have their full strength.
_NOISY_ERROR = 0.4
_PAIR_SIZE = 16
# Far past the first count, the terms of a sum together move as the second count would.
_MANY_TERMS, _CALM_TERMS = 128, 16
# Products of small vectors have tiny gradients, so these are stored at a third of their length.
_PAIR_SCALE = 3.0


class WideAndDeep(Model):
    """Classifies or regresses on a table, as each label requires.

    Each of `crosses` lists columns whose combination gets a linear weight of its own, in at most
    `cross_buckets` rows. With no `hidden` layers the model is linear. `l2` scales the priors
    that keep it from memorising a table. `min_count` and `max_idle_steps` are for keyed columns.
    """

    def __init__(
        self,
        hidden: Sequence[int] = (64, 32),
        *,
        embedding_size: int = 8,
        crosses: Sequence[Sequence[str]] = (),
        cross_buckets: int = 100_000,
        dropout: float = 0.0,
        l2: float = 1.0,
        min_count: int = 1,
        max_idle_steps: int | None = None,
    ) -> None:
        self._hidden = checks.sizes("WideAndDeep.hidden", hidden)
        self._embedding_size = checks.whole("WideAndDeep.embedding_size", embedding_size)
        self._crosses = [
            checks.listed("A cross in WideAndDeep.crosses", cross)
            for cross in checks.listed("WideAndDeep.crosses", crosses)
        ]
        self._cross_buckets = checks.whole("WideAndDeep.cross_buckets", cross_buckets)
        self._dropout = checks.number("WideAndDeep.dropout", dropout, below=1)
        if self._dropout and not self._hidden:
            raise ConfigError("WideAndDeep.dropout needs a hidden layer. Add one, or remove it.")
        self._l2 = checks.number("WideAndDeep.l2", l2)
        self._keying = key_rules("WideAndDeep", min_count, max_idle_steps)

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        schema, table = context.schema, context.schema.table
        widths = heads.widths(schema, "WideAndDeep")
        width, tables = sum(widths), ColumnTables(features, context, self._keying)
        # A run of the first revision has neither the priors' variables nor the pairs'.
        priors = Priors(table.rows, self._l2) if table and table.revision > 1 else None
        numbers = _numbers({n: features[n] for n in inputs_of(schema) if n not in tables.ids})
        whole = [column for column in (table.inputs if table else ()) if column.is_whole]
        named = {column.value_name or column.name + BUCKET_SUFFIX for column in whole}
        # The network gets a number itself, which it cannot memorise as it could its buckets.
        words = [v for n, v in tables.ids.items() if not (n.endswith(BUCKET_SUFFIX) or n in named)]
        names = [*words, *(ids for name, ids in tables.ids.items() if name in named)]

        crosses = (self._cross(f"cross/{i}", c, tables) for i, c in enumerate(self._crosses))
        wide = [*tables.ids.values(), *crosses]
        terms = []
        if wide:
            weights = tables.look_up("wide", wide, width, 0)
            weights = _calmed(weights, len(wide)) if priors else weights
            terms.append(tf.reduce_sum(weights, 1))
            if priors:
                is_quantity = any(not label.classes for label in schema.all_labels.values())
                noise = _QUANTITY_NOISE if is_quantity else _CLASS_NOISE
                priors.on_columns(weights, wide, noise, "spreads")
        if numbers:
            terms.append(_dense(numbers[0], width, "wide/numbers/all", priors, _LINEAR_L2, True))
        if self._hidden:
            top = self._network(numbers, tables, words, priors, context)
            terms.append(_dense(top, width, "output", priors, _NETWORK_L2, True))
        if self._hidden and priors and len(names) > 1:
            terms.append(_pairs(tables, names, width, priors))

        scores = tf.reduce_sum(tf.stack(terms), 0) + layers.bias("scores", width)
        outputs = heads.outputs_of(tf.split(scores, widths, 1), schema)
        if not priors:
            return outputs
        held = {"_penalty": priors.total()}
        if not any(label.classes for label in schema.all_labels.values()):
            held["_noise"] = 1 + layers.bias("noise", 1)
        return {**outputs, **held} if context.training else outputs

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels) -> tf.Tensor:
        loss = heads.loss(outputs, labels)
        if "_noise" not in outputs:
            return loss + outputs.get("_penalty", 0.0)
        # The less noise quantities have, the less their weights need to be held back.
        noise, seen = outputs["_noise"], tf.stop_gradient(tf.sqrt(loss)) / _NOISY_ERROR
        # This is 0, with the gradient that takes `noise` to the mean of what is seen.
        tracking = (noise - tf.stop_gradient(noise)) * tf.stop_gradient(noise - seen)
        return (
            loss + tf.stop_gradient(tf.clip_by_value(noise, 0, 1)) * outputs["_penalty"] + tracking
        )

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: Labels
    ) -> dict[str, tf.Tensor | Metric]:
        return heads.metrics(outputs, labels)

    def _network(
        self,
        numbers: Sequence[tf.Tensor],
        tables: ColumnTables,
        words: Sequence[Ids],
        priors: Priors | None,
        context: Context,
    ) -> tf.Tensor:
        parts = list(numbers)
        if words:
            vectors = tables.look_up("deep", words, self._embedding_size, 0.05)
            parts.append(tf.reshape(vectors, [-1, len(words) * self._embedding_size]))
            if priors:
                priors.on_vectors(vectors, words, _EMBEDDING_L2)
        values = tf.concat(parts, 1)
        for index, size in enumerate(self._hidden):
            values = tf.nn.relu(_dense(values, size, f"dense{index}", priors, _NETWORK_L2, False))
            values = layers.dropout(values, self._dropout, f"dense{index}", context)
        return values

    def _cross(self, slug: str, names: Sequence[str], tables: ColumnTables) -> Ids:
        """Each row's combination."""
        usable = {
            name.removesuffix(BUCKET_SUFFIX): ids
            for name, ids in tables.ids.items()
            if ids.values.shape.rank == 1
        }
        for name in names:
            if name not in usable:
                raise ConfigError(
                    f"WideAndDeep.crosses names {name!r}. Give columns that hold one value a row: "
                    f"{', '.join(usable)}." + suggestion(str(name), usable)
                )
        crossed = [usable[name] for name in names]
        combinations = math.prod(ids.count for ids in crossed)
        rows = min(combinations, self._cross_buckets)
        if any(ids.are_keys for ids in crossed):
            return Ids(slug, joint_keys([ids.values for ids in crossed]), rows, are_keys=True)
        combined = tf.constant(0, tf.int64)
        for ids in crossed:
            base = ids.count if combinations <= self._cross_buckets else _MULTIPLIER
            combined = (combined * base + tf.cast(ids.values, tf.int64)) % _PRIME
        return Ids(slug, tf.cast(combined % rows, tf.int32), rows)


def _dense(
    values: tf.Tensor, width: int, name: str, priors: Priors | None, l2: float, is_last: bool
) -> tf.Tensor:
    """A last layer starts from zero, so that the model starts from a constant."""
    first = tf.compat.v1.zeros_initializer() if is_last else None
    kernel = layers.get_variable(f"{name}/kernel", [values.shape[-1], width], initializer=first)
    if priors:
        kernel = _calmed(kernel, values.shape[-1])
        priors.on_kernel(kernel, l2)
    return tf.nn.bias_add(values @ kernel, layers.bias(name, width))


def _calmed(weights: tf.Tensor, terms: int) -> tf.Tensor:
    """The same values with smaller gradients, since the steps of many terms of a sum add up."""
    if terms <= _MANY_TERMS:
        return weights
    part = weights * (_CALM_TERMS / (_CALM_TERMS + terms - _MANY_TERMS))
    return part + tf.stop_gradient(weights - part)


def _pairs(tables: ColumnTables, names: Sequence[Ids], width: int, priors: Priors) -> tf.Tensor:
    """A factorization machine. Its dimensions compete for weight, so those of no use fade away."""
    scale = _PAIR_SCALE * min(1, _PAIR_SIZE / len(names))
    vectors = scale * _calmed(tables.look_up("pairs", names, _PAIR_SIZE, 0.03), len(names))
    priors.on_vectors(vectors, names, _PAIR_L2 * math.sqrt(len(names) - 1))
    products = (tf.square(tf.reduce_sum(vectors, 1)) - tf.reduce_sum(tf.square(vectors), 1)) / 2
    shares = _PAIR_SIZE * tf.nn.softmax(3 * layers.bias("dimensions", _PAIR_SIZE))
    # Each score takes the dimensions with signs of its own, or all classes would move as one.
    signs = scramble(np.arange(_PAIR_SIZE * width, dtype=np.uint64), 1) % 2 * 2.0 - 1
    return (products * (shares + 1e-9) ** 0.35) @ signs.reshape(-1, width).astype(np.float32)


def _numbers(features: dict[str, tf.Tensor]) -> list[tf.Tensor]:
    """As one matrix, if there are any.

    They are near-linear around 0 and logarithmic far out, so that an outlier cannot swamp a step.
    """
    for name, values in features.items():
        if values.dtype == tf.string or not values.shape[1:].is_fully_defined():
            raise ConfigError(
                f"WideAndDeep cannot use {name!r}, which is text or a sequence with no "
                "cardinality. Read it with TableSource, or declare a Feature with a cardinality."
            )
    parts = []
    for shape, alike in itertools.groupby(features.values(), lambda each: tuple(each.shape[1:])):
        stacked = tf.stack([tf.cast(each, tf.float32) for each in alike], 1)
        parts.append(tf.reshape(stacked, [-1, stacked.shape[1] * math.prod(shape)]))
    return [tf.asinh(tf.concat(parts, 1))] if parts else []
