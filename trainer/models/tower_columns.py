"""The columns of one of TwoTower's towers: an id, and any side columns that describe it."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

import tensorflow as tf

from trainer.errors import ConfigError, suggestion
from trainer.model import Block, Context
from trainer.models import layers
from trainer.models.column_tables import ColumnTables, KeyRules, inputs_of, meanings_of, stand_ins
from trainer.schema import Key, Schema


def tower_keys(given: Key | Sequence[Key]) -> list[Key]:
    """A tower's columns, given as an id or as a list that begins with one."""
    return cast(list[Key], list(given) if isinstance(given, list | tuple) else [given])


class TowerColumns:
    """`role` is "query" or "item". It names the setting, and the id's table."""

    def __init__(self, role: str, given: Key | Sequence[Key], keying: KeyRules) -> None:
        listed = tower_keys(given)
        if not listed or not all(isinstance(key, str | int) for key in listed):
            raise ConfigError(
                f"TwoTower.{role} is {given!r}. Give a column, or a list of them with the id first."
            )
        self._role, self._keying = role, keying
        self._id, *self._sides = listed

    def id_feature(self, schema: Schema) -> str:
        usable = []
        for name, each in schema.features.items():
            is_id = (
                each.is_key if schema.table else each.dtype.startswith(("int", "uint", "string"))
            )
            if is_id and not each.shape:
                usable.append(name)
        name = _name(self._id, schema)
        if name not in usable:
            raise ConfigError(
                f"TwoTower.{self._role} is {name!r}. Give a feature with one integer or string a "
                f"row, or a category under TableSource.keys: {usable}." + suggestion(name, usable)
            )
        return name

    def side_vectors(
        self, features: Mapping[str, tf.Tensor], context: Context, width: int
    ) -> tf.Tensor | None:
        """The sum of a vector for each side column. All start at 0. None if there is no column."""
        schema, scope = context.schema, f"{self._role}_side"
        for name in (_name(key, schema) for key in self._sides):
            if not _features_of(name, schema):
                known = [*schema.raw_features()]
                raise ConfigError(
                    f"TwoTower.{self._role} names {name!r}, but the data has only {known}."
                    + suggestion(name, known)
                )
        tables, slugs = ColumnTables(features, schema, self._keying), inputs_of(schema)
        terms = []
        for name in self._side_features(schema):
            values, table = features[name], f"{scope}/{slugs[name]}"
            if name in tables.ids:
                terms.append(tables.look_up(context, scope, [tables.ids[name]], width, 0)[:, 0])
            elif schema.features[name].is_sequence:
                raise ConfigError(
                    f"TwoTower cannot use {name!r}, which is a sequence with no cardinality. Read "
                    "it with TableSource, or declare a Feature with a cardinality."
                )
            elif values.dtype.is_floating:
                size = math.prod(values.shape[1:])
                zeros = tf.compat.v1.zeros_initializer()
                kernel = layers.get_variable(table, [size, width], initializer=zeros)
                numbers = tf.asinh(tf.reshape(tf.cast(values, tf.float32), [-1, size]))
                terms.append(numbers @ kernel / math.sqrt(size))
            else:
                vectors = context.embedding(table, values, width, stddev=0, **self._keying)
                terms.append(tf.reduce_mean(vectors, list(range(1, values.shape.rank))))
        return tf.add_n(terms) if terms else None

    def blocks(self, schema: Schema, *, ends_in_bias: bool = False) -> dict[str, list[Block]]:
        """Describes its variables. A schema from before a change may lack some of its columns."""
        scope, meanings, slugs = f"{self._role}_side", meanings_of(schema), inputs_of(schema)
        tables = ColumnTables(stand_ins(schema), schema, self._keying)
        own = meanings.get(_name(self._id, schema))
        blocks = {self._role: [Block(f"{self._role}: {own}", 0)]} if own else {}
        for name in self._side_features(schema):
            feature = schema.features[name]
            if name in tables.ids:
                blocks |= tables.blocks(scope, [tables.ids[name]])
            else:
                rows = math.prod(feature.step_shape) if "float" in feature.dtype else 0
                blocks[f"{scope}/{slugs[name]}"] = [Block(f"{scope}: {meanings[name]}", rows)]
        return {
            n: [b._replace(ends_in_bias=ends_in_bias) for b in own] for n, own in blocks.items()
        }

    def _side_features(self, schema: Schema) -> list[str]:
        names = (_name(key, schema) for key in self._sides)
        return [*dict.fromkeys(f for name in names for f in _features_of(name, schema))]


def _name(key: Key, schema: Schema) -> str:
    columns = schema.table.columns if schema.table else ()
    is_position = isinstance(key, int) and -len(columns) <= key < len(columns)
    return columns[int(key)].name if is_position else str(key)


def _features_of(name: str, schema: Schema) -> list[str]:
    """The inputs that a column or a feature of this name gives."""
    columns = schema.input_columns
    names = columns[name].features() if name in columns else [name]
    inputs = inputs_of(schema)
    return [each for each in names if each in inputs]
