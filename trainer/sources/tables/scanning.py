"""Goes through a table's files, or spans of them, as blocks in which each column has its place."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainer.base.hashing import scramble
from trainer.schema import Column, Table
from trainer.sources.files import WHOLE, File, NoRows, Span, no_rows
from trainer.sources.tables import values
from trainer.sources.tables.formats import open_table
from trainer.sources.tables.parquet import ParquetTable
from trainer.sources.tables.reading import CellBlock, Hints, TableFile, Tally

_HELD_OUT = 5
_KEPT_OPEN = 64


@dataclasses.dataclass(frozen=True)
class Split:
    """One row of each five in a row is held out, so a sorted file is split evenly."""

    name: str | None

    def used(self, position: int, count: int) -> np.ndarray:
        if self.name is None:
            return np.ones(count, bool)
        group, place = np.divmod(np.arange(position, position + count, dtype=np.uint64), _HELD_OUT)
        return np.asarray((scramble(group, 1) % _HELD_OUT == place) == (self.name == "eval"))

    def count(self, position: int, count: int) -> int:
        """Any five rows from a multiple of five count alike."""
        fives = max(count // _HELD_OUT - 1, 0)
        head = min(-position % _HELD_OUT, count)
        after = head + fives * _HELD_OUT
        parts = (self.used(position, head), self.used(position + after, count - after))
        return int(sum(map(np.sum, parts)) + fives * self.used(0, _HELD_OUT).sum())


class Scanned(NamedTuple):
    """`position` counts the rows of all files before the block."""

    block: CellBlock
    places: Mapping[str, int]
    position: int


class ParquetPiece(NamedTuple):
    """Its file has its span."""

    file: File
    opened: ParquetTable
    places: Mapping[str, int]
    position: int
    rows: int


class Scanner:
    """Each file must have the `needed` columns."""

    def __init__(self, table: Table, needed: Sequence[Column]) -> None:
        self._open: Callable[[File], tuple[TableFile, dict[str, int]] | None]
        # Working out how a file is written takes longer than reading a piece of it.
        self._open = functools.lru_cache(_KEPT_OPEN)(functools.partial(_open, table, needed))

    def blocks(self, files: Sequence[File], tally: Tally | None = None) -> Iterator[Scanned]:
        position = 0
        for file, opened, places in self._tables(files):
            position = position if file.span.position is None else file.span.position
            for block in opened.blocks(file.span, tally):
                yield Scanned(block, places, position)
                position += len(block)

    def parquet_pieces(self, files: Sequence[File]) -> Iterator[ParquetPiece]:
        """From the footers alone."""
        before = 0
        for file, opened, places in self._tables(files):
            assert isinstance(opened, ParquetTable)
            for start, stop, *_ in opened.pieces(file.span.piece_bytes or 1):
                piece = dataclasses.replace(file, span=Span(start, stop, before + start))
                yield ParquetPiece(piece, opened, places, before + start, (stop or 0) - start)
            before += opened.rows

    def _tables(self, files: Sequence[File]) -> Iterator[tuple[File, TableFile, dict[str, int]]]:
        is_empty = True
        for file in files:
            if found := self._open(dataclasses.replace(file, span=WHOLE)):
                is_empty = False
                yield file, *found
        if is_empty:
            raise no_rows(files[0].path)


def _open(
    table: Table, needed: Sequence[Column], file: File
) -> tuple[TableFile, dict[str, int]] | None:
    with contextlib.suppress(NoRows):
        opened = open_table(file, Hints.of(table))
        return opened, values.locate(opened, table, needed)
    return None
