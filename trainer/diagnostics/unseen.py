"""Counts a table's values that its training vocabulary lacks."""

import collections
import re
from collections.abc import Iterator, Mapping

import numpy as np

from trainer.diagnostics.sample import sample
from trainer.features import encoding
from trainer.features.columns import Column, ids_name
from trainer.schema import Schema
from trainer.sources.bound import BoundSource
from trainer.sources.cache.rows import Chunk, Ragged

_ENOUGH_VALUES = 20_000
_MANY, _WORTH_SAYING = 0.3, 0.01
# Whole numbers that seldom repeated in training are quantities, and new ones are no surprise.
_RARE_AMONG_NAMES = 0.1


class Unseen:
    def __init__(self, schema: Schema) -> None:
        self._columns = [
            column
            for column in (schema.table.inputs if schema.table else ())
            if ids_name(column) and (column.type != "number" or column.rare < _RARE_AMONG_NAMES)
        ]
        self._unseen: collections.Counter[str] = collections.Counter()
        self._present: collections.Counter[str] = collections.Counter()

    def add(self, features: Mapping[str, np.ndarray]) -> None:
        for column in self._columns:
            if (ids := features.get(str(ids_name(column)))) is not None:
                self._unseen[column.name] += int((ids > len(column.vocabulary)).sum())
                self._present[column.name] += int(np.count_nonzero(ids))

    def add_raw(self, inputs: Chunk) -> None:
        """From an export's inputs, of which it looks at the first."""
        for column in (c for c in self._columns if self._present[c.name] < _ENOUGH_VALUES):
            values = raw_values(inputs[column.name], column)[:_ENOUGH_VALUES]
            words = (v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values)
            self.add(
                {
                    str(ids_name(column)): encoding.Vocabulary(column).ids(
                        encoding.keys_of(words, column)
                    )
                }
            )

    def shares(self, above: float) -> str:
        shares = {name: self._unseen[name] / count for name, count in (+self._present).items()}
        return ", ".join([f"{v:.0%} of {name!r}" for name, v in shares.items() if v > above][:10])

    def doubts(self, what: str) -> Iterator[str]:
        if many := self.shares(_MANY):
            yield (
                f"Many values in {what} were unseen or rare in training, and get no weights of "
                f"their own: {many}. Check that both write them alike."
            )


def raw_values(given: np.ndarray | Ragged, column: Column) -> np.ndarray:
    """The values in an export's input, end to end and without any weights."""
    values = given.values if isinstance(given, Ragged) else given
    if column.has_weights:
        return np.array([re.sub(encoding.WEIGHTED, r"\1", entry) for entry in values], object)
    return values


def new_values(source: BoundSource, part: str) -> Iterator[str]:
    """For a later part of the training data, which has the first one's vocabulary."""
    unseen = Unseen(source.schema)
    for rows in sample(source, _ENOUGH_VALUES, thrifty=True) if source.schema.table else ():
        unseen.add(rows.features)
    if some := unseen.shares(_WORTH_SAYING):
        yield (
            f"Values in {part} that were unseen or rare in the first part get no weights of their "
            f"own: {some}. A new run with TableSource.keys = True gives every value its own."
        )
