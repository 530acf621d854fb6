"""Divides the input of `predict` among shards, so that each row is in one, and in order.

The files are laid end to end, and each shard gets an equal run of their bytes. A file that shards
share is cut between rows. Where no place to cut it can be found without reading it, each of those
shards reads it from the top, and keeps the rows that come at its share of the way through.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from trainer.errors import ConfigError
from trainer.sources.files import File, Span, is_packed
from trainer.sources.tables.delimited import DelimitedTable
from trainer.sources.tables.parquet import ParquetTable
from trainer.sources.tables.quoting import MAX_ROW_BYTES
from trainer.sources.tables.table_file import TableFile

_MOST_SHARDS = 100_000
# Text is cut only if it has no quote, no sign of a wide encoding, and no line that begins with a
# byte order mark: in a window at its top, in one after the cut, and in the longest row before it.
_WINDOW_BYTES = 64 << 10
_UNSAFE = (b'"', b"\\", b"\0", b"\n\xef\xbb\xbf")
# Whether empty rows are answered depends on what follows them, so a cut follows a row of values.
_ROW_OF_VALUES = re.compile(rb"\n(?![#/])[^\n]*?[0-9][^\n]*\n")
# A span of text is held in memory.
_SPAN_BYTES = 32 << 20


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text, re.ASCII)
        if not match or not int(match[1]) < int(match[2]) <= _MOST_SHARDS:
            raise ConfigError(
                f"--shard is {text!r}. Give I/N, such as 0/8, where I counts from 0 and is less "
                f"than N, and N is at most {_MOST_SHARDS:,}."
            )
        return cls(int(match[1]), int(match[2]))


@dataclasses.dataclass(frozen=True)
class Share:
    """One shard's share of a file. The shards meet at the `cuts`, which are offsets in it.

    It has the bytes from `start` to `stop`, each of which is a cut or an end of the file.
    """

    file: File
    start: int
    stop: int
    cuts: Sequence[int] = ()

    @classmethod
    def whole(cls, file: File) -> "Share":
        return cls(file, 0, file.size)

    def spans(self, table: TableFile) -> list[Span] | None:
        """What to read of a table to get just these rows, if that can be told at once."""
        if isinstance(table, ParquetTable) and self.cuts:
            start, stop = (-(-table.rows * at // self.file.size) for at in (self.start, self.stop))
            return [Span(start, stop)] if table.rows > 2 * self._most_sharers else None
        if not (isinstance(table, DelimitedTable) and self.cuts) or is_packed(self.file):
            return None
        # All the shards must choose the same way.
        lines = self._rows_after(self.cuts)
        if len(lines) < len(self.cuts) or not _is_plain(self.file.head(_WINDOW_BYTES)):
            return None
        start, stop = (lines.get(at, at) for at in (self.start, self.stop))
        inner = self._rows_after(range(start + _SPAN_BYTES, stop - _WINDOW_BYTES, _SPAN_BYTES))
        return [Span(*pair) for pair in itertools.pairwise([start, *inner.values(), stop])]

    def kept(self, rows: int, before: float, after: float) -> slice:
        """Which rows of a block to keep by the share of the file read `before` and `after` it."""

        def first_from(offset: int) -> int:
            place = Fraction(offset, self.file.size)
            if place == 1 or place > after:
                return rows
            if place <= before:
                return 0
            return math.ceil(
                rows * (place - Fraction(before)) / (Fraction(after) - Fraction(before))
            )

        return slice(first_from(self.start), first_from(self.stop))

    def is_passed(self, progress: float) -> bool:
        return self.stop < self.file.size and Fraction(self.stop, self.file.size) <= progress

    @property
    def _most_sharers(self) -> int:
        """So many rows give each shard at least one."""
        edges = itertools.pairwise([0, *self.cuts, self.file.size])
        return max(self.file.size // (stop - start) for start, stop in edges)

    def _rows_after(self, offsets: Sequence[int]) -> dict[int, int]:
        """Where a row surely begins soon after each of some sorted offsets, if that can be told."""
        found, plain_until = {}, 0
        with self.file.open() as stream:
            for offset in offsets:
                if not _WINDOW_BYTES < offset < self.file.size - _WINDOW_BYTES:
                    continue
                start = stream.seek(max(offset - MAX_ROW_BYTES, min(plain_until, offset)))
                text = stream.read(offset + _WINDOW_BYTES - start)
                row = _ROW_OF_VALUES.search(text, offset - start)
                if row and _is_plain(text):
                    found[offset], plain_until = start + row.end(), offset
        return found


def _is_plain(text: bytes) -> bool:
    return not any(mark in text for mark in _UNSAFE)


def shares(files: Sequence[File], shard: Shard) -> Iterator[Share]:
    size, first = sum(file.size for file in files), 0
    edges = [size * number // shard.total for number in range(shard.total + 1)]
    for file in files:
        start, stop = (min(max(edges[shard.number + n] - first, 0), file.size) for n in (0, 1))
        if start < stop:
            cuts = sorted({edge - first for edge in edges if 0 < edge - first < file.size})
            yield Share(file, start, stop, cuts)
        first += file.size
