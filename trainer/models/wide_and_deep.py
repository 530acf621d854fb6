"""A linear model over ids and their crosses, added to a network and to pairs of embeddings."""

import dataclasses
import itertools
import math
from collections.abc import Container, Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.base import checks
from trainer.base.hashing import scramble
from trainer.errors import ConfigError, suggestion
from trainer.metrics import Metric
from trainer.model import Block, Blocks, Context, Labels, Model
from trainer.models import heads, layers
from trainer.models.column_tables import (
    ColumnTables,
    Ids,
    inputs_of,
    joint_keys,
    key_rules,
    meanings_of,
    stand_ins,
)
from trainer.schema import BUCKET_SUFFIX, Schema

_PRIME, _MULTIPLIER = 2**31 - 1, 742938285
# The strengths of the priors, tuned on the tables of benchmarks/tables.py.
_LINEAR_L2, _NETWORK_L2, _EMBEDDING_L2, _PAIR_L2 = 0.3, 5.0, 30.0, 2.1
_CLASS_NOISE, _QUANTITY_NOISE = 0.5, 2.0
# In deviations of the label. From this mean error on, the priors have their full strength.
_NOISY_ERROR = 0.4
_PAIR_SIZE = 16
# Far past the first count, the terms of a sum together move as the second count would.
_MANY_TERMS, _DAMPED_TERMS = 128, 16
# Products of small vectors have tiny gradients, so these are stored at a third of their length.
_PAIR_SCALE = 3.0
_FIRST_SPREAD, _LEAST_SPREAD = 0.2, 0.02


class _Priors:
    """The penalties that hold weights to what the rows can show. Each has a value for every row.

    They are scaled by how many of the table's `rows` share a weight, so one `strength` suits tables
    of any size.
    """

    def __init__(self, rows: int, strength: float) -> None:
        self._rows = rows
        self._strength = strength
        self._terms: list[tf.Tensor] = []

    def total(self) -> tf.Tensor:
        return self._strength * sum(self._terms)

    def on_kernel(self, kernel: tf.Tensor, l2: float) -> None:
        self._terms.append(l2 / self._rows * tf.reduce_sum(tf.square(kernel)))

    def on_vectors(self, vectors: tf.Tensor, ids: Sequence[Ids], l2: float) -> None:
        squares = tf.reduce_sum(tf.square(vectors), 2)
        self._terms.append(l2 * tf.reduce_sum(squares * self._shares(ids), 1))

    def on_columns(self, weights: tf.Tensor, ids: Sequence[Ids], noise: float) -> None:
        """Adds a group lasso, by way of a spread that each column learns.

        It silences a column whose values' mean gradients are what rows of this `noise` would give
        by chance, and barely shrinks one that is well beyond that.
        """
        spreads = _LEAST_SPREAD + _FIRST_SPREAD * tf.exp(layers.bias("spreads", len(ids)))
        norms = (tf.reduce_sum(tf.square(weights), 2) / spreads + spreads) / 2
        self._terms.append(noise * tf.reduce_sum(norms * np.sqrt(self._shares(ids)), 1))

    def _shares(self, ids: Sequence[Ids]) -> np.ndarray:
        """One over the rows that a value has, on average."""
        return np.array([each.count / self._rows for each in ids], np.float32)


class WideAndDeep(Model):
    """Classifies or regresses on a table, as each label requires.

    Each of `crosses` lists columns whose combination gets a linear weight of its own, in at most
    `cross_buckets` rows. With no `hidden` layers the model is linear. `l2` scales the priors
    that keep it from memorising a table. `min_count` and `max_idle_steps` are for keyed columns.
    `group` names a column, such as the user, within whose values the metric `gauc` ranks rows.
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
        group: str | None = None,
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
        if not isinstance(group, str | None) or group == "":
            raise ConfigError(f"WideAndDeep.group is {group!r}. Give a column's name.")
        self._group = group

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        schema, table = context.schema, context.schema.table
        widths = heads.widths(schema, "WideAndDeep")
        if self._group and all(label.task != "binary" for label in schema.all_labels.values()):
            raise ConfigError("WideAndDeep.group is for a label with two classes. Remove it.")
        width, tables = sum(widths), ColumnTables(features, schema, self._keying)
        tables.check_keying()
        # A run of the first revision has neither the priors' variables nor the pairs'.
        priors = _Priors(table.rows, self._l2) if table and table.revision > 1 else None
        numbers = _numbers({n: features[n] for n in inputs_of(schema) if n not in tables.ids})
        embedded, paired = _deep_ids(tables, schema)

        crosses = (self._cross(i, _crossed(names, tables)) for i, names in enumerate(self._crosses))
        wide = [*tables.ids.values(), *crosses]
        terms = []
        if wide:
            weights = tables.look_up(context, "wide", wide, width, 0)
            weights = _damped(weights, len(wide)) if priors else weights
            terms.append(tf.reduce_sum(weights, 1))
            if priors:
                is_quantity = any(not label.classes for label in schema.all_labels.values())
                noise = _QUANTITY_NOISE if is_quantity else _CLASS_NOISE
                priors.on_columns(weights, wide, noise)
        if numbers:
            terms.append(
                _dense(numbers[0], width, "wide/numbers/all", priors, _LINEAR_L2, is_last=True)
            )
        if self._hidden:
            top = self._network(numbers, tables, embedded, priors, context)
            terms.append(_dense(top, width, "output", priors, _NETWORK_L2, is_last=True))
        if self._hidden and priors and len(paired) > 1:
            terms.append(_pairs(context, tables, paired, width, priors))

        scores = tf.reduce_sum(tf.stack(terms), 0) + layers.bias("scores", width)
        outputs = heads.outputs_of(tf.split(scores, widths, 1), schema)
        if not priors:
            return outputs
        for_loss = {"_penalty": priors.total()}
        if not any(label.classes for label in schema.all_labels.values()):
            for_loss["_noise"] = 1 + layers.bias("noise", 1)
        return {**outputs, **for_loss} if context.training else outputs

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels) -> tf.Tensor:
        loss = heads.loss(outputs, labels)
        if "_noise" not in outputs:
            return loss + outputs.get("_penalty", 0.0)
        # The less noise quantities have, the less their weights need to be held back.
        noise, seen = outputs["_noise"], tf.stop_gradient(tf.sqrt(loss)) / _NOISY_ERROR
        # This is 0, with the gradient that takes `noise` to the mean of what is seen.
        tracking = (noise - tf.stop_gradient(noise)) * tf.stop_gradient(noise - seen)
        strength = tf.stop_gradient(tf.clip_by_value(noise, 0, 1))
        return loss + strength * outputs["_penalty"] + tracking

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: Labels
    ) -> dict[str, tf.Tensor | Metric]:
        return heads.metrics(outputs, labels, self._group)

    def row_blocks(
        self, schema: Schema, shapes: Mapping[str, tuple[int, ...]], earlier: Container[str]
    ) -> Blocks:
        """What is new adds nothing to a score, until it has been trained."""
        tables = ColumnTables(stand_ins(schema), schema, self._keying)
        embedded, paired = _deep_ids(tables, schema)
        wide = [*tables.ids.values()]
        for index, names in enumerate(self._crosses):
            if set(names) <= _crossable(tables).keys():
                wide.append(self._outline_of_cross(index, _crossed(names, tables)))
        # Two vectors of zeros would stay so, since each is the other's gradient.
        has_pairs = any(f"pairs: {ids.meaning}" in earlier for ids in paired)
        zeroed = {ids.meaning for ids in (paired if has_pairs else paired[1:])}
        return {
            **tables.blocks("wide", wide),
            **tables.blocks("deep", embedded),
            **tables.blocks("pairs", paired, zeroed),
            "spreads/bias": [Block(f"spread: {ids.meaning}", 1) for ids in wide],
            **_kernel_blocks(schema, shapes, earlier, tables, embedded),
        }

    def _network(
        self,
        numbers: Sequence[tf.Tensor],
        tables: ColumnTables,
        embedded: Sequence[Ids],
        priors: _Priors | None,
        context: Context,
    ) -> tf.Tensor:
        """The last hidden layer, over the numbers and the embeddings of `embedded`."""
        parts = list(numbers)
        if embedded:
            vectors = tables.look_up(context, "deep", embedded, self._embedding_size, 0.05)
            parts.append(tf.reshape(vectors, [-1, len(embedded) * self._embedding_size]))
            if priors:
                priors.on_vectors(vectors, embedded, _EMBEDDING_L2)
        values = tf.concat(parts, 1)
        for index, size in enumerate(self._hidden):
            values = tf.nn.relu(_dense(values, size, f"dense{index}", priors, _NETWORK_L2))
            values = layers.dropout(values, self._dropout, f"dense{index}", context)
        return values

    def _cross(self, index: int, crossed: Sequence[Ids]) -> Ids:
        """An id for each row's combination of some columns' values."""
        cross = self._outline_of_cross(index, crossed)
        if cross.are_keys:
            return dataclasses.replace(cross, values=joint_keys([ids.values for ids in crossed]))
        is_exact = math.prod(ids.count for ids in crossed) <= self._cross_buckets
        combined = tf.constant(0, tf.int64)
        for ids in crossed:
            base = ids.count if is_exact else _MULTIPLIER
            combined = (combined * base + tf.cast(ids.values, tf.int64)) % _PRIME
        return dataclasses.replace(cross, values=tf.cast(combined % cross.count, tf.int32))

    def _outline_of_cross(self, index: int, crossed: Sequence[Ids]) -> Ids:
        """All of a cross but its values, of which it has only the shape."""
        rows = min(math.prod(ids.count for ids in crossed), self._cross_buckets)
        are_keys = any(ids.are_keys for ids in crossed)
        meaning = " by ".join(ids.meaning for ids in crossed) + ("" if are_keys else f" in {rows}")
        shape = tf.TensorSpec([None])
        return Ids(f"cross/{index}", shape, rows, are_keys=are_keys, meaning=f"cross of {meaning}")


def _crossable(tables: ColumnTables) -> dict[str, Ids]:
    single = {name: ids for name, ids in tables.ids.items() if ids.values.shape.rank == 1}
    return {name.removesuffix(BUCKET_SUFFIX): ids for name, ids in single.items()}


def _crossed(names: Sequence[str], tables: ColumnTables) -> list[Ids]:
    usable = _crossable(tables)
    for name in names:
        if name not in usable:
            raise ConfigError(
                f"WideAndDeep.crosses names {name!r}. Give columns that hold one value a row: "
                f"{', '.join(usable)}." + suggestion(str(name), usable)
            )
    return [usable[name] for name in names]


def _deep_ids(tables: ColumnTables, schema: Schema) -> tuple[list[Ids], list[Ids]]:
    """The ids that the network embeds, and those that the factorization machine pairs.

    The network gets a number itself, which it cannot memorise as it could the number's bucket.
    A whole number may be a code, so its id is paired all the same.
    """
    columns = schema.table.inputs if schema.table else ()
    whole = {c.value_name or c.name + BUCKET_SUFFIX for c in columns if c.is_whole}
    embedded, codes = [], []
    for name, ids in tables.ids.items():
        if name in whole:
            codes.append(ids)
        elif not name.endswith(BUCKET_SUFFIX):
            embedded.append(ids)
    return embedded, embedded + codes


def _kernel_blocks(
    schema: Schema,
    shapes: Mapping[str, tuple[int, ...]],
    earlier: Container[str],
    tables: ColumnTables,
    embedded: Sequence[Ids],
) -> Blocks:
    """Describes each dense layer by its inputs. In a layer that was there, new ones start at 0."""
    meanings = meanings_of(schema)
    inputs = {
        meanings[name]: math.prod(size or 0 for size in schema.features[name].shape)
        for name in inputs_of(schema)
        if name not in tables.ids
    }
    layers_inputs = {"wide/numbers/all": dict(inputs)}
    size = max((shape[1] for n, shape in shapes.items() if n.startswith("deep/")), default=0)
    inputs |= {f"vector of {ids.meaning}": size for ids in embedded}
    for layer in (f"dense{index}" for index in itertools.count()):
        if f"{layer}/kernel" not in shapes:
            break
        layers_inputs[layer], inputs = inputs, {layer: shapes[f"{layer}/kernel"][1]}
    layers_inputs["output"] = inputs
    blocks = {}
    for layer, sizes in layers_inputs.items():
        was_there = any(f"{layer}: {meaning}" in earlier for meaning in sizes)
        blocks[f"{layer}/kernel"] = [Block(f"{layer}: {m}", n, was_there) for m, n in sizes.items()]
    return blocks


def _dense(
    values: tf.Tensor,
    width: int,
    name: str,
    priors: _Priors | None,
    l2: float,
    *,
    is_last: bool = False,
) -> tf.Tensor:
    """A dense layer with its prior. A last one starts from zero, so the model starts constant."""
    first = tf.compat.v1.zeros_initializer() if is_last else None
    kernel = layers.get_variable(f"{name}/kernel", [values.shape[-1], width], initializer=first)
    if priors:
        kernel = _damped(kernel, values.shape[-1])
        priors.on_kernel(kernel, l2)
    return tf.nn.bias_add(values @ kernel, layers.bias(name, width))


def _damped(weights: tf.Tensor, terms: int) -> tf.Tensor:
    """The same values with smaller gradients, since the steps of many terms of a sum add up."""
    if terms <= _MANY_TERMS:
        return weights
    part = weights * (_DAMPED_TERMS / (_DAMPED_TERMS + terms - _MANY_TERMS))
    return part + tf.stop_gradient(weights - part)


def _pairs(
    context: Context, tables: ColumnTables, ids: Sequence[Ids], width: int, priors: _Priors
) -> tf.Tensor:
    """A factorization machine. Its dimensions compete for weight, so those of no use fade away."""
    table = context.schema.table
    first_ids = table.began_with[1] if table and table.began_with else len(ids)
    scale = _PAIR_SCALE * min(1, _PAIR_SIZE / max(first_ids, 1))
    vectors = scale * _damped(tables.look_up(context, "pairs", ids, _PAIR_SIZE, 0.03), len(ids))
    priors.on_vectors(vectors, ids, _PAIR_L2 * math.sqrt(len(ids) - 1))
    products = (tf.square(tf.reduce_sum(vectors, 1)) - tf.reduce_sum(tf.square(vectors), 1)) / 2
    shares = _PAIR_SIZE * tf.nn.softmax(3 * layers.bias("dimensions", _PAIR_SIZE))
    # Each score takes the dimensions with signs of its own, or all classes would move as one.
    signs = scramble(np.arange(_PAIR_SIZE * width, dtype=np.uint64), 1) % 2 * 2.0 - 1
    return (products * (shares + 1e-9) ** 0.35) @ signs.reshape(-1, width).astype(np.float32)


def _numbers(features: dict[str, tf.Tensor]) -> list[tf.Tensor]:
    """The numeric features as one matrix, in a list that is empty if there are none.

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
