"""Encodes a new run's data so that the weights of its warm start keep their meaning.

Numbers keep their scaling and buckets, features their order, and classes their places. A
vocabulary grows by the new values where the model only looks its ids up, and otherwise stays.
"""

import dataclasses
import logging

import numpy as np

from trainer.checkpoints import meaning
from trainer.checkpoints.matching import Match
from trainer.errors import ConfigError
from trainer.features import encoding
from trainer.features.columns import Column, Label
from trainer.schema import Schema
from trainer.variables.inventory import Inventory

_log = logging.getLogger(__name__)


def inherit(schema: Schema, inventory: Inventory, match: Match) -> Schema:
    """The schema to train with, in place of the data's own. It also fills `match.rows`."""
    old = meaning.schema_of(match.reader)
    if old is None:
        if schema.table:
            _log.warning(
                "%s does not say how its data was encoded, so its rows are taken by position.",
                match.reader.prefix,
            )
        return schema
    labels = {n: _label(each, old.all_labels.get(n)) for n, each in schema.all_labels.items()}
    if not (schema.table and old.table):
        return Schema.of(schema.features, labels, schema.table)
    heir, earlier = _Heir(schema, inventory, match), {c.name: c for c in old.table.columns}
    columns = tuple(heir.column(c, earlier.get(c.name)) for c in schema.table.columns)
    features = {name: feature for c in columns for name, feature in c.features().items()}
    if heir.loads_more and (changed := features.keys() ^ old.features.keys()):
        _log.warning(
            "The warm start had other features, and its layers take them by position: %s.",
            ", ".join(sorted(changed)),
        )
    order = [name for name in {**old.features, **features} if name in features]
    table = dataclasses.replace(schema.table, columns=columns)
    return Schema.of({name: features[name] for name in order}, labels, table)


class _Heir:
    def __init__(self, schema: Schema, inventory: Inventory, match: Match) -> None:
        self._match = match
        rows = {spec.name: spec.shape[:1] for spec in inventory.specs}
        self._tables: dict[str, set[str]] = {}
        for name, feature in schema.features.items():
            found = inventory.indexed_by(name) if feature.cardinality else None
            if found is not None and all(rows[each] == (feature.cardinality,) for each in found):
                self._tables[name] = found
        # Any other variable may depend on any feature.
        self.loads_more = bool(match.sources.keys() - set().union(*self._tables.values()))

    def column(self, new: Column, old: Column | None) -> Column:
        if old and new.type == old.type == "label" and self.loads_more:
            return dataclasses.replace(new, mean=old.mean, scale=old.scale)
        if not (old and old.features() and any(map(self._reaches_weights, new.features()))):
            return new
        if new.type != old.type:
            raise ConfigError(
                f"The column {new.name!r} is a {new.type}, but was a {old.type} for "
                f"{self._match.reader.prefix}. Set that in TableSource.types, or add the "
                "variables that depend on it to WarmStart.exclude."
            )
        old = dataclasses.replace(old, format=new.format)
        if new.type not in ("category", "list", "id"):
            return old
        grown, rows = _grown_ids(new, old) if new.type == "id" else _grown_words(new, old)
        if new.name in self._tables:
            self._match.rows.update(dict.fromkeys(self._tables[new.name], rows))
            return grown
        if count := len(grown.vocabulary) - len(old.vocabulary) + grown.limit - old.limit:
            _log.warning(
                "%s new values of %r get no rows of their own, because the model computes with "
                "that column's ids, which must stay as they were for the warm start.",
                f"{count:,}",
                new.name,
            )
        return old

    def _reaches_weights(self, feature: str) -> bool:
        if feature in self._tables:
            return not self._tables[feature].isdisjoint(self._match.sources)
        return self.loads_more


def _grown_words(new: Column, old: Column) -> tuple[Column, np.ndarray]:
    """A column with the values of both, and the id that each of its ids had in `old`."""
    known = set(old.vocabulary)
    added = [value for value in new.vocabulary if value not in known]
    # With a multiple of the old count, each bucket is a part of one old bucket.
    parts = -(-new.hash_buckets // old.hash_buckets)
    first_bucket = 1 + len(old.vocabulary)
    rows = [
        np.arange(first_bucket),
        encoding.Vocabulary(old).ids(encoding.fingerprints_of(added)),
        first_bucket + np.tile(np.arange(old.hash_buckets), parts),
    ]
    vocabulary, buckets = (*old.vocabulary, *added), parts * old.hash_buckets
    grown = dataclasses.replace(old, vocabulary=vocabulary, hash_buckets=buckets)
    return grown, np.concatenate(rows)


def _grown_ids(new: Column, old: Column) -> tuple[Column, np.ndarray]:
    limit = max(new.limit, old.limit)
    return dataclasses.replace(old, limit=limit), np.minimum(np.arange(limit + 1), old.limit)


def _label(new: Label, old: Label | None) -> Label:
    """Another number of classes gives the model another shape, which is not loaded."""
    classes, earlier = new.classes or (), (old and old.classes) or ()
    if not new.is_named or len(classes) != len(earlier):
        return new
    shared = set(classes) & set(earlier)
    others = (name for name in classes if name not in shared)
    return dataclasses.replace(
        new, classes=tuple(name if name in shared else next(others) for name in earlier)
    )
