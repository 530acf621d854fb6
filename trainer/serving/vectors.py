"""Writes the vectors that a keyed table has for the keys in a file."""

import logging
import tempfile
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from trainer.base import mixing
from trainer.checkpoints import contents
from trainer.checkpoints.checkpoint import Chain
from trainer.checkpoints.reading import ChainReader
from trainer.errors import ConfigError, suggestion
from trainer.run.directory import RunRecord
from trainer.schema import KeyForm
from trainer.serving.predict import outputs
from trainer.sources.files import File
from trainer.sources.tables.keys import keys_of, read_columns

_log = logging.getLogger(__name__)
_WRITTEN_BYTES = 32 << 20


def write_vectors(
    chain: Chain, record: RunRecord, table: str, files: Sequence[File], column: str, output: str
) -> None:
    """Writes Parquet with a `key` and a `vector` for each row. An unknown key's vector is null."""
    reader = ChainReader(chain)
    keyed = sorted(name for name in reader.tensors if contents.is_keyed(name, reader.tensors))
    if table not in keyed:
        raise ConfigError(
            f"--table is {table!r}, but the run's keyed tables are {keyed}."
            + suggestion(table, keyed)
        )
    cells, keys = [], []
    for block, (written,) in read_columns(files, [column]):
        cells.append(written)
        keys.append(keys_of(block, written, _form_of(record, table, written.type)))
    if len({each.type for each in cells}) != 1:
        cells = [each.cast(pa.string()) for each in cells]
    given = pa.chunked_array(cells, None if cells else pa.string())
    rows = _rows_of(reader, table, np.concatenate([np.empty(0, np.int64), *keys]))
    width = reader.tensors[table].shape[1]
    schema = pa.schema({"key": given.type, "vector": pa.list_(pa.float32())})
    with tempfile.TemporaryFile() as spool, outputs.opened(output, files) as stream:
        vectors = np.memmap(spool, np.float32, "w+", shape=(max(len(rows), 1), width))
        for piece in reader.tensors[table].slices():
            inside = (rows >= piece.rows.start) & (rows < piece.rows.stop)
            if inside.any():
                vectors[np.flatnonzero(inside)] = reader.read(piece)[
                    rows[inside] - piece.rows.start
                ]
        with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
            count = max(_WRITTEN_BYTES // vectors[0].nbytes, 1)
            for start in range(0, len(rows), count):
                is_known = rows[start : start + count] >= 0
                lists = _as_lists(vectors[start : start + len(is_known)], is_known)
                writer.write_table(pa.table([given.slice(start, count), lists], schema=schema))
    _log.info(
        "Wrote %s: %s keys, of which %s has %s at step %s.",
        *(output, f"{len(rows):,}", table, f"{(rows >= 0).sum():,}", f"{chain.step:,}"),
    )


def _form_of(record: RunRecord, table: str, written: pa.DataType) -> KeyForm:
    """How a table's keys were made. A run that has not recorded that is judged by its schema."""
    if record.key_forms and table in record.key_forms:
        return record.key_forms[table]
    if record.schema.table:
        return KeyForm("cell", record.schema.revision)
    return KeyForm("integer" if pa.types.is_integer(written) else "string", record.schema.revision)


def _rows_of(reader: ChainReader, table: str, keys: np.ndarray) -> np.ndarray:
    """Each key's row in a table, or -1."""
    known, wanted = mixing.mix(reader.get(table + contents.KEYS)), mixing.mix(keys)
    if not len(known):
        return np.full(len(keys), -1)
    rows = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
    return np.where(known[rows] == wanted, rows, -1)


def _as_lists(vectors: np.ndarray, is_known: np.ndarray) -> pa.Array:
    offsets = np.cumsum([0, *(is_known * vectors.shape[1])], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, vectors[is_known].ravel(), mask=pa.array(~is_known))
