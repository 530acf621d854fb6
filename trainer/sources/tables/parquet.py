"""Parquet files."""

import bisect
import itertools
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from trainer.sources.files import File, Span, no_rows
from trainer.sources.tables.reading import BLOCK_CELLS, LEAST_BLOCK_ROWS, CellBlock, TableFile

HEAD_ROWS = 1 << 15
_TEXTS = (pa.binary(), pa.large_binary(), pa.large_string(), pa.string_view(), pa.null())
_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class ParquetTable(TableFile):
    counts_folders = True

    def __init__(self, file: File, options: Mapping[str, Any]) -> None:
        super().__init__(file, options)
        with self._errors(), file.open() as stream:
            opened = pyarrow.parquet.ParquetFile(stream)
        self._metadata, self._schema = opened.metadata, opened.schema_arrow
        self.rows: int = opened.metadata.num_rows
        if not self.rows:
            raise no_rows(file.path)
        self._groups = [self._metadata.row_group(n) for n in range(self._metadata.num_row_groups)]
        self._edges = list(itertools.accumulate((g.num_rows for g in self._groups), initial=0))
        self.names = ["" if n.startswith("__index_") else n for n in self._schema.names]

    @property
    def types(self) -> list[pa.DataType]:
        return list(self._schema.types)

    def pieces(self, least_bytes: int) -> list[Span]:
        """Runs of row groups. A large group's head is apart, so that training can soon begin."""
        starts, size = [0], 0
        for group, first in zip(self._groups, self._edges, strict=False):
            if size >= least_bytes:
                starts, size = [*starts, first], 0
            if group.num_rows >= 4 * HEAD_ROWS and not size:
                starts.append(first + HEAD_ROWS)
            size += sum(group.column(n).total_compressed_size for n in range(group.num_columns))
        return [Span(*pair) for pair in itertools.pairwise(sorted({*starts, self.rows}))]

    def has_values(self, place: int) -> bool:
        """As far as the footer says."""
        leaves = [c.path.split(".")[0] for c in self._metadata.schema]
        if place >= len(self.names) or self._schema.names[place] not in leaves:
            return True
        column = leaves.index(self._schema.names[place])
        found = ((group.column(column).statistics, group.num_rows) for group in self._groups)
        return not pa.types.is_null(self._schema.types[place]) and not all(
            s and s.has_null_count and s.null_count >= rows for s, rows in found
        )

    def values_of(self, span: Span, places: Collection[int]) -> tuple[Iterable[CellBlock], bool]:
        """Blocks that have only these columns, and whether they have the span's very rows.

        Otherwise they have just the values that its row groups do, known from the footer.
        """
        own = [place for place in places if place < len(self.names)]
        known = {place: self._only_values(span, place) for place in own}
        if None not in known.values():
            return [self._sparse(known, 2, span.start)], False
        return self._reading(span, own), True

    def _reading(self, span: Span, places: Sequence[int]) -> Iterator[CellBlock]:
        row, names = span.start, [self._schema.names[place] for place in places]
        with self._errors():
            for batch in self._batches(span, names):
                found = {p: _simplest(batch.column(n)) for p, n in zip(places, names, strict=True)}
                yield self._sparse(found, len(batch), row)
                row += len(batch)

    def _sparse(self, found: Mapping[int, pa.Array], count: int, row: int) -> CellBlock:
        columns = [found.get(place, pa.nulls(count)) for place in range(len(self.names))]
        return self._block(columns, row + 1, row)

    def _only_values(self, span: Span, place: int) -> pa.Array | None:
        """For a column of whole numbers that has only two neighbours, such as 0 and 1."""
        kind, paths = self._schema.types[place], [c.path for c in self._metadata.schema]
        if not (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            return None
        column = paths.index(self._schema.names[place])
        found = [self._groups[number].column(column).statistics for number in self._within(span)]
        if not all(s and s.has_min_max and s.has_null_count and not s.null_count for s in found):
            return None
        low, high = min(s.min for s in found), max(s.max for s in found)
        return pa.array([low, high], kind) if high - low <= 1 else None

    def _within(self, span: Span) -> range:
        stop = bisect.bisect_left(self._edges, span.stop or self.rows)
        return range(bisect.bisect_right(self._edges, span.start) - 1, stop)

    def _rows_before(self, span: Span) -> int:
        return span.start

    def _columns(self, span: Span) -> Iterator[tuple[int, list[pa.Array]]]:
        for piece in self.pieces(span.piece_bytes) if span.piece_bytes else [span]:
            for batch in self._batches(piece, None):
                self.bytes_read += self.size * len(batch) // self.rows
                yield piece.start, [*map(_simplest, batch.columns)]

    def _batches(self, span: Span, names: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        groups, stop = self._within(span), span.stop or self.rows
        row, size = self._edges[groups[0]], max(BLOCK_CELLS // len(self.names), LEAST_BLOCK_ROWS)
        with self._file.open() as stream:
            table = pyarrow.parquet.ParquetFile(
                stream, metadata=self._metadata, buffer_size=1 << 16, pre_buffer=False
            )
            for batch in table.iter_batches(min(size, stop - row), groups, names):
                if row + len(batch) > span.start:
                    yield batch[max(span.start - row, 0) : stop - row]
                if (row := row + len(batch)) >= stop:
                    break


def _simplest(column: pa.Array) -> pa.Array:
    """The column in the plainest type that holds it: text as strings, and lists as lists."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _simplest(column.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType):
        return _simplest(column.storage)
    if hasattr(kind, "value_type") and not pa.types.is_map(kind):
        lengths = pc.fill_null(pc.list_value_length(column), 0).to_numpy()
        offsets = pa.array(np.append(0, lengths.cumsum()), pa.int32())
        return pa.ListArray.from_arrays(offsets, _simplest(column.flatten()))
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        ticks = column.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
        return pc.divide(ticks.cast(pa.float64(), safe=False), _TICKS_A_SECOND[kind.unit])
    if kind == pa.float16():
        return column.cast(pa.float32())
    if kind == pa.binary(16):
        return _respelled(column, lambda value: str(uuid.UUID(bytes=value)))
    if kind in _TEXTS or pa.types.is_fixed_size_binary(kind):
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:
            return _respelled(column, _spelled)
    return column


def _respelled(column: pa.Array, spell: Callable[[bytes], str]) -> pa.Array:
    encoded = pc.dictionary_encode(column)
    return pa.array(map(spell, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _spelled(value: bytes) -> str:
    """Binary values need not be text. Stored vocabularies have them in this spelling."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("cp1252", errors="replace")
