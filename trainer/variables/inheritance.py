"""Encodes a new run's data so that the weights of its warm start keep their meaning.

Numbers keep their scaling and buckets, features their order, and classes their places. A
vocabulary grows by the new values where the model only looks its ids up, and otherwise stays.
"""

import dataclasses
import logging

import numpy as np

from trainer.base.mixing import mix
from trainer.checkpoints.warm_start import Match
from trainer.errors import ConfigError
from trainer.features import encoding
from trainer.schema import Column, Label, Schema
from trainer.tracing.inventory import Inventory

_log = logging.getLogger(__name__)

# What a column says of the new run's files and settings, and not of what the weights mean.
_READING = (
    *("format", "is_bracketed", "is_sparse", "has_weights", "revision"),
    *("not_missing", "missing", "is_optional", "set_as"),
)


def inherit(schema: Schema, inventory: Inventory, match: Match) -> Schema:
    """The schema to train with, in place of the data's own. It also fills `match.rows`."""
    old = match.schema()
    if old is None:
        if schema.table:
            _log.warning(
                "%s does not say how its data was encoded, so its rows are taken by position.",
                match.reader.prefix,
            )
        return schema
    # Texts keep their keys.
    return dataclasses.replace(_inherited(schema, old, inventory, match), revision=old.revision)


def _inherited(schema: Schema, old: Schema, inventory: Inventory, match: Match) -> Schema:
    labels = {
        name: _label(
            label, old.all_labels.get(name), is_text=bool(schema.table) or label.has_named_classes
        )
        for name, label in schema.all_labels.items()
    }
    if not (schema.table and old.table):
        return Schema.of(schema.features, labels, schema.table)
    heir, earlier = _Heir(schema, inventory, match), {c.name: c for c in old.table.columns}
    columns = tuple(heir.column(c, earlier.get(c.name)) for c in schema.table.columns)
    features = {name: feature for c in columns for name, feature in c.features().items()}
    changed = features.keys() ^ old.features.keys()
    if heir.loads_more and changed:
        _log.warning(
            "The warm start had other features, and its layers take them by position: %s.",
            ", ".join(sorted(changed)),
        )
    order = [name for name in {**old.features, **features} if name in features]
    table = dataclasses.replace(
        schema.table, columns=columns, revision=old.table.revision, began_with=old.table.began_with
    )
    return Schema.of({name: features[name] for name in order}, labels, table)


class _Heir:
    def __init__(self, schema: Schema, inventory: Inventory, match: Match) -> None:
        self._match = match
        rows = {spec.name: spec.shape[:1] for spec in inventory.specs}
        self._tables: dict[str, set[str]] = {}
        for name, feature in schema.features.items():
            # A keyed table has no rows in its shape.
            count = 0 if feature.is_key else feature.cardinality
            found = None if count is None else inventory.indexed_by(name)
            if found is not None and all(rows[each] == (count,) for each in found):
                self._tables[name] = found
        # Any other variable may depend on any feature.
        self.loads_more = bool(match.sources.keys() - set().union(*self._tables.values()))

    def column(self, new: Column, old: Column | None) -> Column:
        self._check_own_tables(new, old)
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
        if new.is_key or old.is_key:
            return self._keyed(new, old)
        old = dataclasses.replace(old, **{field: getattr(new, field) for field in _READING})
        ids = new.name if new.type == "id" else new.ids_name
        if ids is None or not (old.ids_name or old.limit):
            return old
        grown, rows = _grown_ids(new, old) if new.type == "id" else _grown_words(new, old)
        if ids in self._tables:
            self._match.rows.update(dict.fromkeys(self._tables[ids], rows))
            return grown
        count = len(grown.vocabulary) - len(old.vocabulary) + grown.limit - old.limit
        if count:
            _log.warning(
                "%s new values of %r get no rows of their own, because the model computes with "
                "that column's ids, which must stay as they were for the warm start.",
                f"{count:,}",
                new.name,
            )
        return old

    def _keyed(self, new: Column, old: Column) -> Column:
        """Has each word of a vocabulary keep its vector as a key. Hash buckets are dropped."""
        kept = ["mean", "scale", "boundaries"]
        if old.is_key and old.type != "list":
            kept += ["revision", "is_text"]
        new = dataclasses.replace(new, **{field: getattr(old, field) for field in kept})
        if new.is_key and not old.is_key and old.value_name:
            words = {word: index for index, word in enumerate(old.vocabulary, 1)}
            words |= {word: words[as_] for word, as_ in encoding.stored_spellings(old).items()}
            keys = encoding.keys_of(words, new) + encoding.MISSING_KEY
            order = np.argsort(mix(keys))
            for name in self._tables.get(str(new.value_name), ()):
                self._match.keys[name] = keys[order]
                self._match.rows[name] = np.array([*words.values()], np.int64)[order]
        return new

    def _check_own_tables(self, new: Column, old: Column | None) -> None:
        if new.is_key and (old is None or old.is_key):
            return
        tables = (name for feature in new.features() for name in self._tables.get(feature, ()))
        for name in filter(self._match.sources.__contains__, tables):
            source = self._match.sources[name].name
            if old is None or (new.name in name and new.name not in source):
                raise ConfigError(
                    f"{name} would be loaded from {source}, whose rows are for another column than "
                    f"{new.name!r}. Give the column its earlier name, or exclude that table."
                )

    def _reaches_weights(self, feature: str) -> bool:
        if feature in self._tables:
            return not self._tables[feature].isdisjoint(self._match.sources)
        return self.loads_more


def _grown_words(new: Column, old: Column) -> tuple[Column, np.ndarray]:
    """A column with the values of both, and the id that each of its ids had in `old`."""
    earlier = encoding.Vocabulary(old)
    ids = earlier.ids(encoding.keys_of(new.vocabulary, old))
    added = [word for word, row in zip(new.vocabulary, ids, strict=True) if row >= earlier.size]
    # With a multiple of the old count, each bucket is a part of one old bucket.
    parts = -(-new.hash_buckets // old.hash_buckets)
    rows = [
        np.arange(earlier.size),
        ids[ids >= earlier.size],
        earlier.size + np.tile(np.arange(old.hash_buckets), parts),
    ]
    vocabulary, buckets = (*old.vocabulary, *added), parts * old.hash_buckets
    grown = dataclasses.replace(old, vocabulary=vocabulary, hash_buckets=buckets)
    return grown, np.concatenate(rows)


def _grown_ids(new: Column, old: Column) -> tuple[Column, np.ndarray]:
    limit = max(new.limit, old.limit)
    return dataclasses.replace(old, limit=limit), np.minimum(np.arange(limit + 1), old.limit)


def _label(new: Label, old: Label | None, *, is_text: bool) -> Label:
    """Keeps each class in its place, unless their number, and so the model's shape, differs."""
    classes, earlier = new.classes or (), (old and old.classes) or ()
    if len(classes) != len(earlier) or not classes:
        return new
    shared = set(classes) & set(earlier)
    others = (name for name in classes if name not in shared)
    ordered = tuple(name if name in shared else next(others) for name in earlier)
    if ordered != classes and not is_text:
        raise ConfigError(
            f"The warm start's classes are {list(earlier[:20])}, which these files number in "
            "another order. Store their labels as text."
        )
    return dataclasses.replace(new, classes=ordered)
