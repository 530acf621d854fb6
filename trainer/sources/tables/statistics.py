"""Gathers each column's statistics, in one pass and in bounded memory."""

import dataclasses
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.base.hashing import scramble
from trainer.errors import DataError
from trainer.schema import Column
from trainer.sources.tables import cells, lists, values
from trainer.sources.tables.settings import TableSettings
from trainer.sources.tables.table_file import CellBlock
from trainer.sources.tables.values import ColumnValues

# A number with no more values than this gets a bucket for each.
_FEW_VALUES = 256
_MOSTLY_RARE = 0.8
_QUANTILES = 32
_SAMPLE = 1 << 15
_SKETCH = 1 << 12
_MOST_HASH_BUCKETS = 1 << 20
_MOST_IDS = 2**31 - 2
_MOST_SPELLINGS = 1000
# Ids grow, and float32 merges those from twice this.
_LONG_ID = 2**23
# In seconds since 1970: from 2001 to 2100.
_TIMES = (1e9, 4.1e9)


class NumberStats:
    """The statistics of a number, a vector, a date or an id.

    `strays` counts the cells that were something else, and `stray` is the error for the first.
    Whole numbers may be identifiers, so until a fraction appears they are also counted in `names`.
    """

    def __init__(self, column: Column, names: "CategoryStats | None" = None) -> None:
        self.column = column
        self.count = self.strays = 0
        self.stray: DataError | None = None
        self._names = names
        self._distinct: np.ndarray | None = np.empty(0)  # None once there are many
        self._mean = self._squares = self._largest = 0.0
        self._ranks, self._sample = np.empty(0, np.uint64), np.empty(0)

    def add(self, block: CellBlock, used: np.ndarray) -> None:
        """Checks every row of a block, and measures those that are `used`."""
        given = ColumnValues(block, self.column)
        numbers, strays = given.try_numbers()
        is_fraction = np.floor(numbers) < numbers
        if self.column.type == "id":
            bad = is_fraction | (numbers >= _MOST_IDS)
            if bad.any():
                raise DataError(
                    f"{block.place(int(bad.argmax()))}, has {numbers[bad][0]:g} in "
                    f"{self.column.name!r}. An id is a whole number below {_MOST_IDS:,}. Make the "
                    "column a 'category'."
                )
        if strays.any():
            self.strays += int(strays.sum())
            self.stray = self.stray or given.stray_error(strays)
        if not self.column.format:
            shown = block.file.shown_format(given.index)
            self.column = dataclasses.replace(self.column, format=shown)
        if is_fraction.any():
            self._names = None
        elif self._names:
            words, codes = given.number_names(numbers)
            self._names.count_words(words, codes[used])
        numbers = numbers[used]
        numbers = numbers[np.abs(numbers) <= np.finfo(np.float32).max]
        if len(numbers):
            self._largest = max(self._largest, numbers.max())
            if self.column.type not in ("id", "raw"):
                self._measure(numbers)
            self.count += len(numbers)

    def result(self) -> Column:
        if self.column.type == "id":
            return dataclasses.replace(self.column, limit=int(self._largest) + 1)
        if self.column.type == "raw":
            return self.column
        deviation = math.sqrt(self._squares / max(self.count, 1))
        column = dataclasses.replace(
            self.column,
            mean=float(np.float32(self._mean)),
            scale=float(np.float32(deviation)) if deviation > 1e-30 else 1.0,
            boundaries=() if self.column.size else self._boundaries(),
        )
        if not self._names:
            return column
        if self._names.gives_keys:
            return self._with_keys(column, self._names)
        return self._with_vocabulary(column, self._names)

    def _boundaries(self) -> tuple[float, ...]:
        """Returns the edges of the buckets: between all values if they are few, or quantiles."""
        if self._distinct is not None:
            edges = self._distinct[1:] / 2 + self._distinct[:-1] / 2
        else:
            # Quantiles of the distinct values too, or a column of mostly zeros would get none.
            shares = np.linspace(0, 1, _QUANTILES + 1)[1:-1]
            pools = (self._sample, np.unique(self._sample))
            edges = np.concatenate([np.quantile(pool, shares) for pool in pools])
        return tuple(np.unique(edges.astype(np.float32)).tolist())

    def _with_keys(self, column: Column, names: "CategoryStats") -> Column:
        """Makes whole numbers keys too, since they may be ids. Flags and times are not."""
        low, high = self._sample.min(initial=np.inf), self._sample.max(initial=-np.inf)
        if self._distinct is not None and set(self._distinct) <= {0, 1}:
            return dataclasses.replace(column, is_whole=True)
        is_time = any(_TIMES[0] <= low / 1000**n and high / 1000**n < _TIMES[1] for n in range(4))
        if is_time and names.distinct > self.count / 2:
            return column
        is_text = bool(np.abs(self._sample).max(initial=self._largest) >= _LONG_ID)
        return dataclasses.replace(
            column, is_whole=True, is_key=True, is_text=is_text, size=max(names.distinct, 1)
        )

    def _with_vocabulary(self, column: Column, names: "CategoryStats") -> Column:
        """Gives whole numbers a vocabulary too, unless each already has a bucket to itself."""
        known = np.array([] if self._distinct is None else self._distinct, np.float32)
        if len(np.unique(np.searchsorted(column.boundaries, known, "right"))) == names.distinct:
            return dataclasses.replace(column, is_whole=True)
        named = names.result()
        with np.errstate(over="ignore"):
            narrowed = np.array(named.vocabulary, float).astype(np.float32)
        is_text = len(np.unique(narrowed)) < len(narrowed)
        # A few times that happen to repeat are no reason for an export to take text.
        if not named.vocabulary or (is_text and named.rare > _MOSTLY_RARE):
            return column
        return dataclasses.replace(
            column,
            is_whole=True,
            is_text=is_text,
            vocabulary=named.vocabulary,
            hash_buckets=named.hash_buckets,
            rare=named.rare,
        )

    def _measure(self, found: np.ndarray) -> None:
        """Updates the mean, the variance, the distinct values and the sample."""
        total, shift = self.count + len(found), found.mean() - self._mean
        self._squares += found.var() * len(found) + shift**2 * self.count * len(found) / total
        self._mean += shift * len(found) / total
        if self._distinct is not None:
            merged = np.union1d(self._distinct, found)
            self._distinct = merged if len(merged) <= _FEW_VALUES else None
        # Rows are ranked by position, so the sample does not depend on the size of a block.
        ranks = np.append(self._ranks, scramble(np.arange(self.count, total, dtype=np.uint64), 1))
        kept = np.argpartition(ranks, min(_SAMPLE, len(ranks)) - 1)[:_SAMPLE]
        self._ranks, self._sample = ranks[kept], np.append(self._sample, found)[kept]


class CategoryStats:
    """The statistics of a category, or of the values in a list. It counts only the commonest."""

    def __init__(self, column: Column, settings: TableSettings) -> None:
        self.column = column
        self.gives_keys = settings.keys
        self._most = _MOST_SPELLINGS if settings.keys else settings.max_vocabulary
        self._hash_buckets = settings.hash_buckets
        self._squares = 0.0  # of the weights
        self.count = 0
        self._counts = pa.table({"value": pa.array([], "string"), "count": pa.array([], "int64")})
        self._smallest = np.empty(0, np.uint64)  # hashes, from which `distinct` is estimated

    def add(self, block: CellBlock, used: np.ndarray) -> None:
        given = ColumnValues(block, self.column)
        if self.column.type == "list":
            entries = given.entries()
            if self.column.has_weights:
                entries, weights = lists.split_weights(entries, given.missing)
                counted = weights[used[entries.rows] & (abs(weights) < 1e38)]
                self._squares += np.square(counted).sum()
            written = entries.values.filter(used[entries.rows])
        else:
            written = given.scalars().filter(used)
        self.count_words(*cells.distinct_text(written, given.missing))

    def count_words(self, words: pa.Array, codes: np.ndarray) -> None:
        """Counts values that are given as distinct `words`, and an index into those for each."""
        counts = pa.table({"value": words, "count": np.bincount(codes, minlength=len(words))})
        counts = counts.filter(pc.and_(pc.not_equal(words, ""), pc.greater(counts["count"], 0)))
        self.count += pc.sum(counts["count"]).as_py() or 0
        keys = values.fingerprints(counts["value"].combine_chunks()).astype(np.uint64)
        self._smallest = np.union1d(self._smallest, scramble(keys, 1))[:_SKETCH]
        merged = pa.concat_tables([self._counts, counts]).group_by("value", use_threads=False)
        self._counts = merged.aggregate([("count", "sum")]).rename_columns(["value", "count"])
        if len(self._counts) > 4 * max(self._most, _FEW_VALUES):
            self._counts = self._commonest(2 * max(self._most, _FEW_VALUES))

    @property
    def distinct(self) -> int:
        """The number of different values: exact up to a few thousand, and then estimated."""
        if len(self._smallest) < _SKETCH:
            return len(self._smallest)
        return round((_SKETCH - 1) * 2.0**64 / float(self._smallest[-1]))

    def result(self) -> Column:
        """Returns the column with its vocabulary, or as one that gives keys."""
        kept, column = self._commonest(self._most), self.column
        if self._squares:
            column = dataclasses.replace(column, scale=math.sqrt(self._squares / self.count))
        if self.gives_keys:
            spellings = kept["value"].to_pylist() if self.distinct <= _MOST_SPELLINGS else ()
            size = max(self.distinct, 1)
            return dataclasses.replace(column, is_key=True, size=size, spellings=tuple(spellings))
        if self.distinct > _FEW_VALUES:
            # Values seen once train the hash buckets that unseen values will use.
            kept = kept.filter(pc.greater(kept["count"], 1))
        rest = max(self.distinct - len(kept), 0)
        if self.column.type == "number" and len(kept) < self._most:
            # Those that never repeat are no names.
            rest = 1
        return dataclasses.replace(
            column,
            vocabulary=tuple(kept["value"].to_pylist()),
            hash_buckets=self._hash_buckets or min(max(rest, 1), _MOST_HASH_BUCKETS),
            rare=round(1 - (pc.sum(kept["count"]).as_py() or 0) / max(self.count, 1), 4),
        )

    def _commonest(self, count: int) -> pa.Table:
        order = pc.sort_indices(self._counts, [("count", "descending"), ("value", "ascending")])
        return self._counts.take(order[:count])
