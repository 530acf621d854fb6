"""Rows from NumPy .npz files, streamed a few at a time. Nothing is ever unpickled."""

import contextlib
import logging
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from trainer.errors import ConfigError, DataError, suggestion
from trainer.schema import LENGTH_SUFFIX, Feature
from trainer.sources.chunks import LocatedChunk, Ragged, converted
from trainer.sources.files import File, NoRows, Paths, no_rows
from trainer.sources.findings import Findings
from trainer.sources.tensor_files import TensorFileSource

_log = logging.getLogger(__name__)
_MAX_ROW_BYTES = 256 << 20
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


class NpzSource(TensorFileSource):
    """Reads arrays that have one entry a row. `label` is an array's name or a list of them.

    `weight` names the rows' weights.
    `features` is a list of arrays, or a dict of feature name to array name; by default all.
    """

    suffixes = (".npz",)

    def __init__(
        self,
        files: Paths,
        *,
        label: str | Sequence[str] | None = "label",
        weight: str | None = None,
        features: Sequence[str] | Mapping[str, str] | None = None,
        parts: str | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        super().__init__(files, parts, exclude, label, weight)
        arrays: object = features
        if isinstance(features, list | tuple):
            arrays = dict(zip(map(str, features), features, strict=True))
        if arrays is not None and not (
            isinstance(arrays, Mapping) and all(isinstance(n, str) for n in arrays.values())
        ):
            raise ConfigError(
                f"NpzSource.features is {features!r}. Give a list of array names, or a dict such "
                "as {'pixels': 'x_train'}."
            )
        self._arrays: dict[str, str] = dict(arrays or {})
        if arrays is not None:
            self._chosen_features, self._cache_settings = dict.fromkeys(arrays), self._arrays

    def _infer(self, files: list[File], *, targets_only: bool = False) -> dict[str, Feature]:
        with open_archive(files[0]) as archive:
            targets = {name: archive.feature(name) for name in self._targets}
            if targets_only:
                return targets
            if self._arrays:
                chosen = {name: archive.feature(array) for name, array in self._arrays.items()}
                return chosen | targets
            if archive.single:
                message = "Skipping %s in %s: one value, and not one a row."
                _log.info(message, archive.single, files[0].path)
        # An array that only some files have is then an error, whichever of them comes first.
        features: dict[str, Feature] = {}
        for file in files:
            with open_archive(file) as archive:
                fresh = (name for name in archive.names_with_rows() if name not in features)
                features |= {name: archive.feature(name) for name in fresh}
        return features | targets

    def _decode(
        self, files: Sequence[File], columns: Mapping[str, Feature], findings: Findings
    ) -> Iterator[LocatedChunk]:
        for file in files:
            with contextlib.suppress(NoRows), open_archive(file) as archive:
                findings.add_unused(n for n in archive.names_with_rows() if n not in columns)
                for chunk in archive.chunks(columns, self._arrays):
                    yield LocatedChunk(chunk, file.path)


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
    """An open .npz file. An array `x` beside an array `x_length` holds padded sequences."""

    def __init__(self, path: str, zipped: zipfile.ZipFile) -> None:
        self._path = path
        self._zipped = zipped
        self._headers = {}
        for member in zipped.namelist():
            if member.endswith(".npy") and not member.startswith("__MACOSX/"):
                with zipped.open(member) as stream:
                    self._headers[member.removesuffix(".npy")] = _read_header(stream)
        # The arrays that hold one value, and not one a row.
        self.single = [name for name, header in self._headers.items() if not header.shape]

    def names_with_rows(self) -> list[str]:
        lengths = {name + LENGTH_SUFFIX for name in self._headers if self._is_sequence(name)}
        return [name for name in self._headers if name not in lengths and name not in self.single]

    def rows(self, names: list[str]) -> int:
        """Returns the number of rows, which must be the same in all these arrays."""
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
        """Yields the rows. A column comes from the array that `arrays` names, or its namesake."""
        stored = {name: arrays.get(name, name) for name in columns}
        for name, column in columns.items():
            self._check(stored[name], column)
        lengths = [stored[n] + LENGTH_SUFFIX for n, column in columns.items() if column.is_sequence]
        names = list(dict.fromkeys([*stored.values(), *lengths]))
        self.rows(names)
        step = max(1, _CHUNK_BYTES // sum(self._header(name).row_bytes for name in names))
        for pieces in zip(*(self._read_rows(name, step) for name in names), strict=True):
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

    def _read_rows(self, name: str, step: int) -> Iterator[np.ndarray]:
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
        """Returns an array's header, refusing one that cannot be read as rows."""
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
        if header.row_bytes > _MAX_ROW_BYTES:
            raise DataError(
                f"A row of {name!r} in {self._path} takes {header.row_bytes:,} bytes, and the "
                f"limit is {_MAX_ROW_BYTES >> 20} MiB. Put the rows along the first axis."
            )
        return header


def _read_header(stream: IO[bytes]) -> _Header:
    version = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    return _Header(*read(stream))
