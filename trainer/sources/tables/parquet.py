"""Parquet files."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from trainer.sources.files import File, no_rows
from trainer.sources.tables.reading import BLOCK_CELLS, LEAST_BLOCK_ROWS, TableFile

_TEXTS = (pa.binary(), pa.large_binary(), pa.large_string(), pa.string_view(), pa.null())
_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class ParquetTable(TableFile):
    counts_folders = True

    def __init__(self, file: File, options: Mapping[str, Any]) -> None:
        super().__init__(file, options)
        with self._errors(), file.open() as stream:
            opened = pyarrow.parquet.ParquetFile(stream)
        if not opened.metadata.num_rows:
            raise no_rows(file.path)
        self.names = ["" if n.startswith("__index_") else n for n in opened.schema_arrow.names]

    def _columns(self) -> Iterator[list[pa.Array]]:
        with self._file.open() as stream:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            for block in table.iter_batches(max(BLOCK_CELLS // len(self.names), LEAST_BLOCK_ROWS)):
                self.bytes_read += self.size * len(block) // table.metadata.num_rows
                yield [*map(_simplest, block.columns)]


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
