"""Writes predictions as CSV, JSON lines or Parquet."""

import contextlib
import csv
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, TypeAlias, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from trainer import storage
from trainer.errors import ConfigError, DataError
from trainer.schema import Schema, output_name
from trainer.serving.predict import json_lines
from trainer.sources.files import File
from trainer.sources.tables.json_lines import as_cells

Cells: TypeAlias = Sequence[object] | pa.Array
# Columns that are copied from the input.
Keys: TypeAlias = Mapping[str, Cells]
# A spreadsheet would run a cell that starts like this.
_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d.]+([eE][-+]?\d+)?$).", re.DOTALL)
_ROW_GROUP_BYTES = 32 << 20


class Writer:
    """Writes rows to a stream. `schema` names the classes. Each format is a subclass."""

    def __init__(self, stream: IO[bytes], schema: Schema) -> None:
        self._stream = stream
        self._classes = {
            output_name(name, "probabilities"): label.classes
            for name, label in schema.all_labels.items()
        }
        self.rows = 0

    def write(self, outputs: Mapping[str, np.ndarray | pa.Array], keys: Keys) -> None:
        """Writes the `keys`, and then the `outputs`. One that is an Arrow array is like a key."""
        columns = {}
        for name, values in outputs.items():
            if isinstance(values, pa.Array):
                columns[name] = self._copy(values)
                continue
            classes = self._classes.get(name) or ()
            is_named = math.prod(values.shape[1:]) == len(classes)
            columns |= self._columns(name, values, classes if is_named else ())
        copies = {
            f"input_{name}" if name in columns else name: self._copy(cells)
            for name, cells in keys.items()
        }
        self._write(copies | columns)
        self.rows += len(next(iter(outputs.values())))

    def close(self) -> None:
        return

    def _columns(self, name: str, values: np.ndarray, classes: Sequence[str]) -> dict[str, Cells]:
        """The columns of one output. Unless a format has better, there is one for each entry."""
        if values.ndim == 1:
            return {name: self._cells(values)}
        flat = values.reshape(len(values), math.prod(values.shape[1:]))
        stem = re.sub("(^|/)probabilities$", r"\1probability", name)
        parts = classes or range(flat.shape[1])
        return {f"{stem}_{part}": self._cells(flat[:, n]) for n, part in enumerate(parts)}

    def _cells(self, values: np.ndarray) -> Sequence[object]:
        return _listed(values)

    def _copy(self, cells: Cells) -> Sequence[object]:
        if isinstance(cells, pa.Array):
            return [cell.strip() if isinstance(cell, str) else cell for cell in cells.to_pylist()]
        return [_plain(cell) for cell in cells]

    def _write(self, columns: Mapping[str, Sequence[object]]) -> None:
        raise NotImplementedError


class JsonWriter(Writer):
    def _columns(self, name: str, values: np.ndarray, classes: Sequence[str]) -> dict[str, Cells]:
        if classes and values.ndim > 1:
            rows = cast(list[list[object]], _listed(values))
            return {name: [dict(zip(classes, row, strict=True)) for row in rows]}
        return {name: _listed(values)}

    def _write(self, columns: Mapping[str, Sequence[object]]) -> None:
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        self._stream.write("".join(json.dumps(row, default=str) + "\n" for row in rows).encode())
        self._stream.flush()


class _CsvWriter(Writer):
    _has_header = False

    def _write(self, columns: Mapping[str, Sequence[object]]) -> None:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if not self._has_header:
            self._has_header = True
            writer.writerow(map(_as_text, columns))
        guarded = (
            c if c and isinstance(c[0], float) else map(_as_text, c) for c in columns.values()
        )
        writer.writerows(zip(*guarded, strict=True))
        self._stream.write(text.getvalue().encode())
        self._stream.flush()


class _ParquetWriter(Writer):
    """A vector is one column of lists, and a key keeps its type and its spaces."""

    def __init__(self, stream: IO[bytes], schema: Schema) -> None:
        super().__init__(stream, schema)
        self._writer: pyarrow.parquet.ParquetWriter | None = None
        self._unwritten: list[pa.Table] = []
        self._unwritten_bytes = 0

    def close(self) -> None:
        self._flush()
        (self._writer or pyarrow.parquet.ParquetWriter(self._stream, pa.schema([]))).close()

    def _columns(self, name: str, values: np.ndarray, classes: Sequence[str]) -> dict[str, Cells]:
        return super()._columns(name, values, classes) if classes else {name: self._cells(values)}

    def _cells(self, values: np.ndarray) -> pa.Array:
        if values.ndim > 1:
            inner = self._cells(values.reshape(len(values) * values.shape[1], *values.shape[2:]))
            return pa.ListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], inner)
        return (
            pa.array(_listed(values), pa.string()) if values.dtype == object else pa.array(values)
        )

    def _copy(self, cells: Cells) -> pa.Array:
        if isinstance(cells, pa.Array):
            return cells
        plain = [_plain(cell) for cell in cells]
        if len({type(cell) for cell in plain if cell is not None}) == 1:
            with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
                return pa.array(plain)
        return pa.array(as_cells(plain).to_pylist(), pa.string(), mask=[c is None for c in plain])

    def _write(self, columns: Mapping[str, pa.Array]) -> None:
        table = pa.table(dict(columns))
        if not self._writer:
            self._writer = pyarrow.parquet.ParquetWriter(self._stream, table.schema)
        for first, own in zip(self._writer.schema, table.columns, strict=True):
            if first.type not in (own.type, pa.string()) and own.null_count < len(own):
                raise DataError(
                    f"{first.name!r} is {first.type} in the first rows of the input, and "
                    f"{own.type} later. Give it one type, or write CSV or JSON lines."
                )
        self._unwritten.append(table.cast(self._writer.schema))
        self._unwritten_bytes += table.nbytes
        if self._unwritten_bytes > _ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._writer and self._unwritten:
            self._writer.write_table(pa.concat_tables(self._unwritten))
        self._unwritten, self._unwritten_bytes = [], 0


@contextlib.contextmanager
def writer_for(path: str | None, inputs: Sequence[File], schema: Schema) -> Iterator[Writer]:
    """A writer of the format that a file's name gives. The default is CSV."""
    name = (path or "").lower()
    kinds = {json_lines.SUFFIXES: JsonWriter, (".parquet",): _ParquetWriter}
    chosen = next((kinds[suffixes] for suffixes in kinds if name.endswith(suffixes)), _CsvWriter)
    with opened(path, inputs) as stream, contextlib.closing(chosen(stream, schema)) as writer:
        yield writer


@contextlib.contextmanager
def opened(path: str | None, inputs: Sequence[File] = ()) -> Iterator[IO[bytes]]:
    """Standard output, or a file that appears only once it is complete, and is none of `inputs`."""
    if path is None:
        yield sys.stdout.buffer
        return
    if os.path.realpath(path) in (os.path.realpath(file.path) for file in inputs):
        raise ConfigError(f"--output, {path}, is also the input. Give another name.")
    try:
        with storage.writer(path) as stream:
            yield stream
    except OSError as error:
        raise ConfigError(
            f"Cannot write {path}: {error.strerror or error}. Give an --output that is a file in "
            "a writable folder with free space."
        ) from None


def _as_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    # The csv module quotes a carriage return only where lines end in one.
    return ("'" + cell if _FORMULA.match(cell) else cell).replace("\r\n", "\n").replace("\r", "\n")


def _plain(value: object) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _listed(values: np.ndarray) -> list[object]:
    if values.dtype == np.float32:
        # By way of text, or 0.1 would be written as 0.10000000149011612.
        values = values.astype(str).astype(np.float64)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        values = np.where(np.isfinite(values), values, None)  # type: ignore[call-overload]
    listed: list[object] = (
        np.frompyfunc(_plain, 1, 1)(values) if values.dtype == object else values
    ).tolist()
    return listed
