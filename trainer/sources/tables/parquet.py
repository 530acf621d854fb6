"""Parquet files."""

import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from trainer.sources.files import File
from trainer.sources.tables.reading import BLOCK_CELLS, TableFile


class ParquetTable(TableFile):
    def __init__(self, file: File, options: Mapping[str, Any]) -> None:
        super().__init__(file, options)
        with self._errors(), file.open() as stream:
            stored = pyarrow.parquet.ParquetFile(stream).schema_arrow.names
        # Spark and Hive keep a column that the files are split by in the folders' names.
        found = dict(re.findall(r"(?<=/)(\w+)=([^/]*)(?=/)", file.path))
        self._constants = {n: urllib.parse.unquote(v) for n, v in found.items() if n not in stored}
        self.names = [*self._constants, *("" if n.startswith("__index_") else n for n in stored)]

    def _columns(self) -> Iterator[list[pa.Array]]:
        with self._file.open() as stream:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            for block in table.iter_batches(max(BLOCK_CELLS // len(self.names), 256)):
                self.bytes_read += self.size * len(block) // table.metadata.num_rows
                constants = [pa.repeat(value, len(block)) for value in self._constants.values()]
                yield [*constants, *map(_simplest, block.columns)]


def _simplest(column: pa.Array) -> pa.Array:
    """The column in the plainest type that holds it: text as strings, and lists as lists."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _simplest(column.dictionary_decode())
    if pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return column.cast(pa.list_(kind.value_type))
    if kind in (pa.binary(), pa.large_binary(), pa.large_string(), pa.string_view(), pa.null()):
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:
            encoded = pc.dictionary_encode(column)
            return pa.array(map(_spelled, encoded.dictionary.to_pylist())).take(encoded.indices)
    return column


def _spelled(value: bytes) -> str:
    """Binary values need not be text. Stored vocabularies have them in this spelling."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("cp1252", errors="replace")
