"""Parquet files, with Arrow's many types turned into text, numbers, times and lists."""

import bisect
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from trainer.sources.files import File, Span, no_rows
from trainer.sources.findings import Findings
from trainer.sources.tables import lists
from trainer.sources.tables.table_file import (
    BLOCK_CELLS,
    LEAST_BLOCK_ROWS,
    CellBlock,
    ColumnBlocks,
    Hints,
    TableFile,
)

HEAD_ROWS = 1 << 15
_TEXTS = (
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
    *(pa.large_string(), pa.string_view(), pa.null()),
)
_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class ParquetTable(TableFile):
    """A Parquet file. `types` has the stored type that each column comes from."""

    counts_folders = True
    spans_rows = True

    def __init__(self, file: File, hints: Hints) -> None:
        super().__init__(file, hints)
        with self._errors(), file.open() as stream:
            opened = pyarrow.parquet.ParquetFile(stream)
            self._metadata, schema = opened.metadata, opened.schema_arrow
            # Each column's name, and the stored field that it comes from.
            self._names, self._fields = [], []
            for field in schema:
                for name, _ in _flattened(field.name, pa.nulls(0, field.type)):
                    self._names.append(name)
                    self._fields.append(field)
        self.rows: int = opened.metadata.num_rows
        if not self.rows:
            raise no_rows(file.path)
        self._groups = [self._metadata.row_group(n) for n in range(self._metadata.num_row_groups)]
        self._edges = list(itertools.accumulate((g.num_rows for g in self._groups), initial=0))
        self.names = ["" if name.startswith("__index_level_") else name for name in self._names]
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        self.frame_index = [
            n for n, name in enumerate(self._names) if name in index or not self.names[n]
        ]
        self.types = [field.type for field in self._fields]
        self._paths = [column.path for column in self._metadata.schema]

    def pieces(self, least_bytes: int) -> list[Span]:
        """Cuts the file between row groups, into pieces of at least this size.

        The head of a large group is a piece of its own, so that training can begin soon.
        """
        starts, size = [0], 0
        for group, first in zip(self._groups, self._edges, strict=False):
            if size >= least_bytes:
                starts, size = [*starts, first], 0
            if group.num_rows >= 4 * HEAD_ROWS and not size:
                starts.append(first + HEAD_ROWS)
            size += sum(group.column(n).total_compressed_size for n in range(group.num_columns))
        return [Span(*pair) for pair in itertools.pairwise(sorted({*starts, self.rows}))]

    def has_values(self, name: str) -> bool:
        """Returns False if the footer shows that a column is all null."""
        index = self.indices[name]
        if index >= len(self.names) or self._names[index] not in self._paths:
            return True
        column = self._paths.index(self._names[index])
        for group in self._groups:
            stats = group.column(column).statistics
            if not (stats and stats.has_null_count and stats.null_count >= group.num_rows):
                return not pa.types.is_null(self.types[index])
        return False

    def footer_values(self, span: Span, names: Iterable[str]) -> CellBlock | None:
        """Returns a block with every value of these columns in a span, if the footer tells."""
        found = {index: self._two_values(span, index) for index in self._stored(names)}
        if any(values is None for values in found.values()):
            return None
        return self._block_of(found, 2, span, 0)

    def read_columns(self, span: Span, names: Iterable[str]) -> Iterator[CellBlock]:
        """Yields a span's rows, as blocks in which all other columns are null."""
        before, indices = 0, self._stored(names)
        with self._errors():
            for batch in self._batches(span, list({self._fields[n].name for n in indices})):
                by_name = dict(flat_columns(batch))
                found = {index: by_name[self._names[index]] for index in indices}
                yield self._block_of(found, len(batch), span, before)
                before += len(batch)

    def _stored(self, names: Iterable[str]) -> list[int]:
        indices = (self.indices[name] for name in names if name in self.indices)
        return [index for index in indices if index < len(self.names)]

    def _block_of(
        self, found: Mapping[int, pa.Array], count: int, span: Span, before: int
    ) -> CellBlock:
        """Returns `count` rows, which have `before` others ahead of them in their span."""
        columns = [found.get(index, pa.nulls(count)) for index in range(len(self.names))]
        row, position = span.start + before + 1, (span.position or 0) + before
        return CellBlock(self, self._completed(columns), row, position, span.start)

    def _two_values(self, span: Span, index: int) -> pa.Array | None:
        """Returns a column's values if the footer shows only two neighbours, like 0 and 1."""
        kind = self.types[index]
        if not (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            return None
        column = self._paths.index(self._names[index])
        found = [self._groups[number].column(column).statistics for number in self._groups_in(span)]
        if not all(s and s.has_min_max and s.has_null_count and not s.null_count for s in found):
            return None
        low, high = min(s.min for s in found), max(s.max for s in found)
        return pa.array([low, high], kind) if high - low <= 1 else None

    def _groups_in(self, span: Span) -> range:
        stop = bisect.bisect_left(self._edges, span.stop or self.rows)
        return range(bisect.bisect_right(self._edges, span.start) - 1, stop)

    def _columns(self, span: Span, findings: Findings, keep_empty: bool) -> ColumnBlocks:
        row = span.start
        for piece in self.pieces(span.piece_bytes) if span.piece_bytes else [span]:
            for batch in self._batches(piece, None):
                row += len(batch)
                yield piece.start, row / self.rows, [column for _, column in flat_columns(batch)]

    def _batches(self, span: Span, names: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        groups, stop = self._groups_in(span), span.stop or self.rows
        row, size = self._edges[groups[0]], max(BLOCK_CELLS // len(self.names), LEAST_BLOCK_ROWS)
        with self.source.open() as stream:
            table = pyarrow.parquet.ParquetFile(
                stream, metadata=self._metadata, buffer_size=1 << 16, pre_buffer=False
            )
            for batch in table.iter_batches(min(size, stop - row), groups, names):
                if row + len(batch) > span.start:
                    yield batch[max(span.start - row, 0) : stop - row]
                row += len(batch)
                if row >= stop:
                    break


def flat_columns(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        yield from _flattened(name, column)


def _flattened(name: str, column: pa.Array) -> list[tuple[str, pa.Array]]:
    """Returns the named columns that a stored one gives: for a struct, each NAME.FIELD."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _flattened(name, column.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType):
        return _flattened(name, column.storage)
    if pa.types.is_struct(kind):
        fields = dict(zip((field.name for field in kind), column.flatten(), strict=True))
        if fields.keys() == lists.SPARK_VECTOR_FIELDS:
            return [(name, _spark_vectors(fields))]
        return [
            each for key, field in fields.items() for each in _flattened(f"{name}.{key}", field)
        ]
    if pa.types.is_map(kind):
        column = column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    if not hasattr(column.type, "value_type"):
        return [(name, _simplest(column))]
    lengths = pc.fill_null(pc.list_value_length(column), 0).to_numpy()
    offsets = pa.array(np.append(0, lengths.cumsum()), pa.int32())
    inner = _flattened(name, column.flatten())
    if len(inner) == 2 and (pa.types.is_map(kind) or _is_weighted(*(each for _, each in inner))):
        keys, values = (_as_text(each) for _, each in inner)
        inner = [(name, pc.binary_join_element_wise(keys, values, ":", null_handling="skip"))]
    return [(own, _list_of(offsets, values)) for own, values in inner]


def _is_weighted(keys: pa.Array, weights: pa.Array) -> bool:
    is_key = pa.types.is_string(keys.type) or pa.types.is_integer(keys.type)
    return bool(is_key and pa.types.is_floating(weights.type))


def _list_of(offsets: pa.Array, values: pa.Array) -> pa.Array:
    """Makes a column of lists. A list of lists becomes one list."""
    if pa.types.is_list(values.type):
        return pa.ListArray.from_arrays(values.offsets.take(offsets), values.values)
    return pa.ListArray.from_arrays(offsets, values)


def _as_text(column: pa.Array) -> pa.Array:
    """Prints a column. A float always has its point, which tells a weight from part of a name."""
    if pa.types.is_list(column.type):
        return pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    text = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        return pc.replace_substring_regex(text, "^(-?[0-9]+)$", r"\1.0")
    return text


def _spark_vectors(fields: dict[str, pa.Array]) -> pa.Array:
    """Returns lists of numbers or, if any vector is sparse, text as Spark prints them."""
    ((_, values),) = _flattened("", fields["values"])
    is_sparse = pc.fill_null(pc.equal(fields["type"], 0), False)
    if not pc.any(is_sparse).as_py():
        return values
    ((_, indices),) = _flattened("", fields["indices"])
    size, indices, numbers = (_as_text(each) for each in (fields["size"], indices, values))
    sparse = pc.binary_join_element_wise("(", size, ",[", indices, "],[", numbers, "])", "")
    return pc.if_else(is_sparse, sparse, numbers)


def _simplest(column: pa.Array) -> pa.Array:
    """Returns a column of single values as text, numbers or times."""
    kind = column.type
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
            return _respelled(column.cast(pa.binary()), _bytes_as_text)
    return column


def _respelled(column: pa.Array, spell: Callable[[bytes], str]) -> pa.Array:
    encoded = pc.dictionary_encode(column)
    return pa.array(map(spell, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _bytes_as_text(value: bytes) -> str:
    """Decodes bytes that need not be text. Stored vocabularies depend on this spelling."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("cp1252", errors="replace")
