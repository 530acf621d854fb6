"""Parquet files."""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.parquet

from trainer.sources.files import File, Span, no_rows
from trainer.sources.tables.nested import flattened
from trainer.sources.tables.reading import (
    BLOCK_CELLS,
    LEAST_BLOCK_ROWS,
    CellBlock,
    Hints,
    TableFile,
    Tally,
)

HEAD_ROWS = 1 << 15


class ParquetTable(TableFile):
    counts_folders = True

    def __init__(self, file: File, hints: Hints) -> None:
        super().__init__(file, hints)
        with self._errors(), file.open() as stream:
            opened = pyarrow.parquet.ParquetFile(stream)
            self._metadata, schema = opened.metadata, opened.schema_arrow
            columns = [
                (field, name)
                for field in schema
                for name, _ in flattened(field.name, pa.nulls(0, field.type))
            ]
        self.rows: int = opened.metadata.num_rows
        if not self.rows:
            raise no_rows(file.path)
        self._groups = [self._metadata.row_group(n) for n in range(self._metadata.num_row_groups)]
        self._edges = list(itertools.accumulate((g.num_rows for g in self._groups), initial=0))
        # For each column, the stored one that it comes from.
        self._fields = [field for field, _ in columns]
        self._names = [name for _, name in columns]
        self.names = ["" if name.startswith("__index_level_") else name for name in self._names]
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        self.index = [n for n, name in enumerate(self._names) if name in index or not self.names[n]]

    @property
    def types(self) -> list[pa.DataType]:
        return [field.type for field in self._fields]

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
        paths = [column.path for column in self._metadata.schema]
        if place >= len(self.names) or self._names[place] not in paths:
            return True
        column = paths.index(self._names[place])
        found = ((group.column(column).statistics, group.num_rows) for group in self._groups)
        return not pa.types.is_null(self.types[place]) and not all(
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
        return self.columns_of(span, own), True

    def columns_of(self, span: Span, places: Collection[int]) -> Iterator[CellBlock]:
        """The span's rows, as blocks that have only these columns."""
        places = [place for place in places if place < len(self.names)]
        row, names = span.start, list({self._fields[place].name for place in places})
        with self._errors():
            for batch in self._batches(span, names):
                by_name = dict(_flat(batch))
                found = {place: by_name[self._names[place]] for place in places}
                yield self._sparse(found, len(batch), row)
                row += len(batch)

    def _sparse(self, found: Mapping[int, pa.Array], count: int, row: int) -> CellBlock:
        columns = [found.get(place, pa.nulls(count)) for place in range(len(self.names))]
        return self._block(columns, row + 1, row)

    def _only_values(self, span: Span, place: int) -> pa.Array | None:
        """For a column of whole numbers that has only two neighbours, such as 0 and 1."""
        kind, paths = self.types[place], [c.path for c in self._metadata.schema]
        if not (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            return None
        column = paths.index(self._names[place])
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

    def _columns(
        self, span: Span, tally: Tally, keep_empty: bool
    ) -> Iterator[tuple[int, list[pa.Array]]]:
        for piece in self.pieces(span.piece_bytes) if span.piece_bytes else [span]:
            for batch in self._batches(piece, None):
                tally.bytes_read += self.size * len(batch) // self.rows
                yield piece.start, [column for _, column in _flat(batch)]

    def _batches(self, span: Span, names: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        groups, stop = self._within(span), span.stop or self.rows
        row, size = self._edges[groups[0]], max(BLOCK_CELLS // len(self.names), LEAST_BLOCK_ROWS)
        with self.source.open() as stream:
            table = pyarrow.parquet.ParquetFile(
                stream, metadata=self._metadata, buffer_size=1 << 16, pre_buffer=False
            )
            for batch in table.iter_batches(min(size, stop - row), groups, names):
                if row + len(batch) > span.start:
                    yield batch[max(span.start - row, 0) : stop - row]
                if (row := row + len(batch)) >= stop:
                    break


def _flat(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        yield from flattened(name, column)
