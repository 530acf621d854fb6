"""Streams the arrays of an .npz file a few rows at a time, and never unpickles."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from trainer.errors import DataError, suggestion
from trainer.schema import LENGTH_SUFFIX, Feature
from trainer.sources.cache.rows import Ragged
from trainer.sources.cached import converted
from trainer.sources.files import File, no_rows

MAX_ROW_BYTES = 256 << 20
_CHUNK_BYTES = 8 << 20
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    SyntaxError,
    ValueError,
    NotImplementedError,
    RuntimeError,
)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    column_major: bool
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@contextlib.contextmanager
def open_archive(file: File) -> Iterator["Archive"]:
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as zipped:
            yield Archive(file.path, zipped)
    except _DAMAGE as error:
        raise DataError(
            f"{file.path} is damaged, or is not an .npz file: {error}. Write it again with "
            "numpy.savez."
        ) from None


class Archive:
    """An array `x` beside an array `x_length` holds padded sequences."""

    def __init__(self, path: str, zipped: zipfile.ZipFile) -> None:
        self._path = path
        self._zipped = zipped
        self._headers = {}
        for member in zipped.namelist():
            if member.endswith(".npy") and not member.startswith("__MACOSX/"):
                with zipped.open(member) as stream:
                    self._headers[member.removesuffix(".npy")] = _read_header(stream)

    def single_values(self) -> list[str]:
        return [name for name, header in self._headers.items() if not header.shape]

    def names_with_rows(self) -> list[str]:
        single = self.single_values()
        lengths = {name + LENGTH_SUFFIX for name in self._headers if self._is_sequence(name)}
        return [name for name in self._headers if name not in lengths and name not in single]

    def rows(self, names: list[str]) -> int:
        counts = {name: self._header(name).shape[0] for name in names}
        if len(set(counts.values())) > 1:
            raise DataError(
                f"The arrays in {self._path} differ in rows: {counts}. Make them equal, or name "
                "the ones to use in NpzSource.features."
            )
        if not any(counts.values()):
            raise no_rows(self._path)
        return counts[names[0]]

    def feature(self, name: str) -> Feature:
        header = self._header(name)
        dtype = "string" if header.dtype.kind in "SU" else header.dtype.name
        shape = (None, *header.shape[2:]) if self._is_sequence(name) else header.shape[1:]
        return Feature(dtype="float32" if dtype == "float64" else dtype, shape=shape)

    def chunks(
        self, columns: Mapping[str, Feature], arrays: Mapping[str, str]
    ) -> Iterator[dict[str, np.ndarray | Ragged]]:
        """Rows of `columns`, each read from the array that `arrays` names, or else its namesake."""
        stored = {name: arrays.get(name, name) for name in columns}
        for name, column in columns.items():
            self._check(stored[name], column)
        lengths = [stored[n] + LENGTH_SUFFIX for n, column in columns.items() if column.is_sequence]
        names = list(dict.fromkeys([*stored.values(), *lengths]))
        self.rows(names)
        step = max(1, _CHUNK_BYTES // sum(self._header(name).row_bytes for name in names))
        for pieces in zip(*(self._pieces(name, step) for name in names), strict=True):
            read = dict(zip(names, pieces, strict=True))
            yield {name: self._column(read, stored[name], columns[name]) for name in columns}

    def _column(
        self, read: Mapping[str, np.ndarray], name: str, column: Feature
    ) -> np.ndarray | Ragged:
        values = converted(read[name], column, f"{name!r} in {self._path}")
        if not column.is_sequence:
            return values
        lengths, width = read[name + LENGTH_SUFFIX], values.shape[1]
        if lengths.dtype.kind not in "iu" or lengths.min() < 0 or lengths.max() > width:
            raise DataError(
                f"{name + LENGTH_SUFFIX!r} in {self._path} must hold the lengths of the rows of "
                f"{name!r}: whole numbers from 0 to {width}. Correct it, or rename it."
            )
        return Ragged(values[np.arange(width) < lengths[:, None]], lengths.astype(np.int64))

    def _check(self, name: str, column: Feature) -> None:
        found = self.feature(name)
        shape = found.shape if column.is_sequence else self._header(name).shape[1:]
        if shape != column.shape or (found.dtype == "string") != (column.dtype == "string"):
            raise DataError(
                f"The rows of {name!r} in {self._path} are {found.dtype}{list(shape)}, where "
                f"{column.dtype}{list(column.shape)} was expected. Save every file alike."
            )

    def _pieces(self, name: str, step: int) -> Iterator[np.ndarray]:
        header = self._headers[name]
        with self._zipped.open(f"{name}.npy") as stream:
            _read_header(stream)
            if header.column_major:
                # No row is contiguous in this order, so the whole array has to be read.
                whole = np.frombuffer(stream.read(), header.dtype).reshape(header.shape, order="F")
                yield from (whole[start : start + step] for start in range(0, len(whole), step))
                return
            for start in range(0, header.shape[0], step):
                rows = min(step, header.shape[0] - start)
                data = stream.read(rows * header.row_bytes)
                yield np.frombuffer(data, header.dtype).reshape(rows, *header.shape[1:])

    def _is_sequence(self, name: str) -> bool:
        lengths = self._headers.get(name + LENGTH_SUFFIX)
        return bool(lengths and len(lengths.shape) == 1 and len(self._headers[name].shape) > 1)

    def _header(self, name: str) -> _Header:
        if name not in self._headers:
            found = ", ".join(f"{key}: {header}" for key, header in self._headers.items())
            raise DataError(
                f"{self._path} lacks the array {name!r}. Found {found or 'no arrays'}. Save it "
                "under that name, or set NpzSource.label and NpzSource.features."
                + suggestion(name, self._headers)
            )
        header = self._headers[name]
        if header.dtype.kind not in "biufSU" or not header.shape or not header.row_bytes:
            pickled = " Objects are never unpickled." if header.dtype.hasobject else ""
            raise DataError(
                f"{name!r} in {self._path} is {header}.{pickled} Save numbers or text with one "
                "entry a row, or leave it out of NpzSource.features."
            )
        if header.row_bytes > MAX_ROW_BYTES:
            raise DataError(
                f"A row of {name!r} in {self._path} takes {header.row_bytes:,} bytes, and the "
                f"limit is {MAX_ROW_BYTES >> 20} MiB. Put the rows along the first axis."
            )
        return header


def _read_header(stream: IO[bytes]) -> _Header:
    version = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    return _Header(*read(stream))
