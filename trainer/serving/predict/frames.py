"""Reads rows that are in memory as an export's inputs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import tensorflow as tf

from trainer.errors import DataError
from trainer.serving.predict import inputs, json_lines
from trainer.serving.predict.signature import Signature
from trainer.sources.chunks import Chunk
from trainer.sources.files import File, Span
from trainer.sources.findings import Findings
from trainer.sources.tables.json_lines import as_cells
from trainer.sources.tables.parquet import flat_columns
from trainer.sources.tables.table_file import LEAST_BLOCK_ROWS, ColumnBlocks, Hints, TableFile

Column: TypeAlias = Sequence[object] | np.ndarray | pa.Array
# A DataFrame also gives its columns' names, and each column by its name.
Rows: TypeAlias = Mapping[str, Column] | pa.Table | pa.RecordBatch
_SOURCE = File("The input", 0, ("", 0, 0))


class _ArrowTable(TableFile):
    """Columns in memory, which are read as Parquet's would be."""

    def __init__(self, table: pa.Table, hints: Hints) -> None:
        super().__init__(_SOURCE, hints)
        self._batches = table.to_batches(16 * LEAST_BLOCK_ROWS)
        self.names = [name for name, _ in flat_columns(self._batches[0].slice(0, 0))]

    def _columns(self, span: Span, findings: Findings, keep_empty: bool) -> ColumnBlocks:
        return ((0, 0.0, [cells for _, cells in flat_columns(each)]) for each in self._batches)


def chunks(rows: Rows, signature: Signature) -> Iterator[Chunk]:
    schema, columns = signature.schema, _columns(rows)
    if not len(next(iter(columns.values()))):
        return
    if not schema.table and columns.keys() & schema.features.keys():
        yield _arrays(columns, signature)
        return
    hints = Hints.of(schema.table) if schema.table else Hints({}, list(schema.features))
    used = schema.input_columns
    table = pa.table({name: _as_arrow(column, name in used) for name, column in columns.items()})
    for request in inputs.table_requests(_ArrowTable(table, hints), schema, []):
        yield request.inputs


def _columns(rows: Rows) -> dict[str, Column]:
    # A DataFrame's index is a column, if it has a name.
    if hasattr(rows, "reset_index") and {*rows.index.names} - {None, *rows.keys()}:  # type: ignore[union-attr]
        rows = rows.reset_index()
    try:
        names = getattr(rows, "column_names", None) or list(rows.keys())
        if len({*map(str, names)}) < len(names):
            raise DataError("Two columns of the input have one name. Rename or drop one.")
        # A tensor gives its array.
        columns = {str(n): rows[n].numpy() if tf.is_tensor(rows[n]) else rows[n] for n in names}  # type: ignore[union-attr]
        lengths = {-1 if isinstance(c, str | bytes | Mapping) else len(c) for c in columns.values()}
    except (AttributeError, TypeError):
        lengths = set()
    if len(lengths) != 1 or -1 in lengths:
        raise DataError(
            "Give the rows as a DataFrame, an Arrow table, or a dict of lists that have one "
            "length, like {'age': [39, 50], 'town': ['Oslo', 'Rome']}."
        )
    return columns


def _as_arrow(column: Column, is_whole: bool) -> pa.Array | pa.ChunkedArray:
    """One that `is_whole` is a column of the run's, so its dicts are no struct of columns."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    with contextlib.suppress(pa.ArrowException, OverflowError):
        found = pa.array(
            list(column) if getattr(column, "ndim", 1) > 1 else column, from_pandas=True
        )
        is_period = "pandas" in getattr(found.type, "extension_name", "")
        if not (is_period or (is_whole and pa.types.is_struct(found.type))):
            return found
    return as_cells([*map(_plain, column)])


def _plain(value: object) -> object:
    """One of a column's values of several types, as JSON could have it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or (not isinstance(value, str) and str(value) in ("nan", "NaT", "<NA>")):
        return None
    return value if isinstance(value, str | bytes | int | float | list | dict) else str(value)


def _arrays(columns: Mapping[str, Column], signature: Signature) -> Chunk:
    """For a model that was not trained on a table: each feature's arrays, by its name."""
    listed = {
        name: column.to_pylist() if isinstance(column, pa.Array | pa.ChunkedArray) else column
        for name, column in columns.items()
    }
    rows = [dict(zip(listed, row, strict=True)) for row in zip(*listed.values(), strict=True)]
    try:
        return json_lines.request_of(rows, signature.schema, []).inputs
    except ValueError as error:
        raise DataError(f"The input cannot be used: {error}.") from None
