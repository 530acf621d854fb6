"""Parquet files."""

import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from trainer.sources.files import File
from trainer.sources.tables.reading import BATCH_CELLS, TableFile, simplest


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
            for batch in table.iter_batches(max(BATCH_CELLS // len(self.names), 256)):
                self.bytes_read += self.size * len(batch) // table.metadata.num_rows
                constants = [pa.repeat(value, len(batch)) for value in self._constants.values()]
                yield [*constants, *map(simplest, batch.columns)]
