"""Where a large data set can be cut, so that a host decodes only the rows that it reads."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trainer.base.hashing import spread


class Piece(NamedTuple):
    """Rows that can be decoded alone, from `start` in a unit of files up to the next piece.

    `position` counts the rows of all files before it, used or not.
    """

    unit: int
    start: int
    position: int
    rows: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Index:
    """It is stored with a run, and fixes how the rows are numbered: shard after shard.

    A shard is neighbouring pieces, which are decoded and cached together. Shards are in the files'
    order, or if it `is_spread` in one of which any stretch is from all over. `longest` and `notes`
    are as a RowCache's. One that `is_sampled` was made without decoding every row. `dialects` has,
    by unit, what the reader of a piece could not tell without reading the whole file.
    """

    listed: str  # each piece's numbers
    row_bytes: float
    shard_rows: int
    longest: Mapping[str, int]
    notes: Mapping[str, object]
    is_sampled: bool
    is_spread: bool = False
    dialects: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        numbers = np.array(self.listed.split(), np.int64).reshape(-1, len(Piece._fields))
        return [Piece(*each) for each in numbers.tolist()]

    @functools.cached_property
    def shards(self) -> list[list[int]]:
        """The numbers of each one's pieces."""
        shards: list[list[int]] = []
        left = 0
        for number, (*_, rows) in enumerate(self.pieces):
            if rows:
                if rows > left:
                    shards.append([])
                    left = self.shard_rows
                shards[-1].append(number)
                left -= rows
        return [shards[n] for n in spread(len(shards))] if self.is_spread else shards

    @functools.cached_property
    def edges(self) -> np.ndarray:
        """Each shard's first row, and then the number of rows."""
        return np.cumsum([0, *(sum(self.pieces[n].rows for n in each) for each in self.shards)])

    def stop(self, number: int) -> int | None:
        """Where a piece ends, unless that is its file's end."""
        piece, *later = self.pieces[number : number + 2]
        return later[0].start if later and later[0].unit == piece.unit else None

    def to_json(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
