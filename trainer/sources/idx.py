"""Arrays in the IDX format of MNIST and Fashion-MNIST, gzipped or not."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from trainer.base import checks
from trainer.errors import ConfigError, DataError
from trainer.schema import Feature
from trainer.sources import files as data_files
from trainer.sources.chunks import LocatedChunk
from trainer.sources.files import File
from trainer.sources.findings import Findings
from trainer.sources.tensor_files import TensorFileSource

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PREFIXES = {"train": ("train",), "eval": ("t10k", "test")}
_KIND = re.compile(r"images?|labels?|idx\d|\.gz$", re.IGNORECASE)
_CHUNK_BYTES = 8 << 20
_MAX_ROW_BYTES = 256 << 20


class IdxSource(TensorFileSource):
    """Images as the feature `pixels`, and their labels.

    Give a `folder` that has MNIST's file names and the `split`, or else `images` and `labels`.
    Several files of images are paired with those of labels whose paths differ only in those words.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        split: str = "train",
        *,
        images: str | os.PathLike[str] | None = None,
        labels: str | os.PathLike[str] | None = None,
        parts: str | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        if (folder is None) == (images is None):
            raise ConfigError("IdxSource needs a folder, or else images and labels. Give one.")
        self._prefixes = _PREFIXES[checks.choice("IdxSource.split", split, list(_PREFIXES))]
        self._folder = None if folder is None else checks.path("IdxSource.folder", folder)
        given = [path for path in (self._folder, images, labels) if path is not None]
        super().__init__(given, parts, exclude, "label" if self._folder or labels else None, None)
        self._files_a_unit = 1 + len(self._labels)

    def find_files(self, *, required: bool = True) -> list[File]:
        if self._folder is None:
            kinds = [data_files.find([pattern], required=required) for pattern in self.patterns]
        else:
            kinds = [self._in_folder(self._folder, k, required) for k in ("images", "labels")]
        paired = kinds[0] if len(kinds) == 1 else self._paired(*kinds)
        if required and len(paired) < sum(map(len, kinds)):
            raise DataError("IdxSource needs a file of labels for each of images. Name them alike.")
        kept = []
        for unit in self.units(paired):
            if not any(data_files.is_matched(file, self.exclude) for file in unit):
                kept += unit
        return kept

    def _paired(self, images: list[File], labels: list[File]) -> list[File]:
        """Returns each file of images followed by its labels, leaving out any with no partner."""
        numbers = {re.sub(r"\D", "", _KIND.sub("", file.path)) for file in (*images, *labels)}
        is_named = [file.path for file in (*images, *labels)] == list(self.patterns)
        if len(images) == len(labels) == 1 and (is_named or len(numbers) == 1):
            return [*images, *labels]
        partners = {_KIND.sub("", file.path): file for file in labels}
        paired = []
        for file in images:
            if _KIND.sub("", file.path) in partners:
                paired += [file, partners[_KIND.sub("", file.path)]]
        return paired

    def _in_folder(self, folder: str, kind: str, required: bool) -> list[File]:
        """Finds the split's files of images or of labels. With `parts`, it looks in subfolders."""
        marks = [f"{prefix}-{kind}" for prefix in self._prefixes]
        found = [
            file
            for file in data_files.find([folder], required=False)
            if any(mark in os.path.basename(file.name).lower() for mark in marks)
        ]
        if not self.parts:
            # A file that has been unpacked may still be there packed too.
            top = (file for file in reversed(found) if "/" not in file.name)
            found = [*{re.sub(r"\W|gz$", "", file.name): file for file in top}.values()][::-1]
        if required and not found:
            raise DataError(
                f"{folder} has no file named like {marks[0]}-idx*-ubyte. Give the folder that "
                "holds the four IDX files; Debian's dataset-fashion-mnist puts them in "
                "/usr/share/datasets/fashion-mnist."
            )
        return found

    def _infer(self, files: list[File], *, targets_only: bool = False) -> dict[str, Feature]:
        columns = {}
        for name, file in zip(("pixels", *self._labels.values()), files, strict=False):
            header = read_header(file)
            dtype = "int64" if name == "label" else header.dtype.name
            if header.dtype.kind == "f":
                dtype = "float32"
            columns[name] = Feature(dtype=dtype, shape=header.row_shape)
        return columns

    def _decode(
        self, files: Sequence[File], columns: Mapping[str, Feature], findings: Findings
    ) -> Iterator[LocatedChunk]:
        for unit in self.units(files):
            found, path = self._infer(unit), unit[0].path
            for name, feature in columns.items():
                if name not in found or found[name].shape != feature.shape:
                    raise DataError(
                        f"{path} does not give {name} of shape {feature.shape}, as the run "
                        "needs. Give data that is shaped like the training data."
                    )
            rows = max(_CHUNK_BYTES // math.prod(found["pixels"].step_shape), 1)
            counts = [read_header(file).rows for file in unit]
            if len(set(counts)) > 1:
                raise DataError(
                    f"{path} has {counts[0]:,} rows, but {unit[1].path} has {counts[1]:,}. "
                    "Give the labels that belong to these images."
                )
            for arrays in zip(*(read_rows(file, rows) for file in unit), strict=True):
                yield LocatedChunk(dict(zip(found, arrays, strict=True)), path)


class Header(NamedTuple):
    dtype: np.dtype
    rows: int
    row_shape: tuple[int, ...]


def read_header(file: File) -> Header:
    with _opened(file) as (_, header):
        return header


@contextlib.contextmanager
def _opened(file: File) -> Iterator[tuple[BinaryIO, Header]]:
    """Opens a file, and reads its header."""
    with file.open() as raw:
        stream = data_files.unpacked(raw)
        try:
            magic = stream.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not magic[3]:
                raise DataError(f"{file.path} is not an IDX file. Download it again.")
            shape = tuple(np.frombuffer(_exactly(stream, 4 * magic[3]), ">u4").tolist())
            dtype = np.dtype(_TYPES[magic[2]])
            if not 0 < math.prod(shape[1:]) * dtype.itemsize <= _MAX_ROW_BYTES:
                raise DataError(
                    f"{file.path} has rows of shape {shape[1:]}, and a row may hold from 1 byte "
                    f"to {_MAX_ROW_BYTES >> 20} MiB. Check that the file is whole."
                )
            yield stream, Header(dtype, shape[0], shape[1:])
        except data_files.BAD_PACKING as error:
            raise DataError(
                f"{file.path} is cut short or damaged ({error}). Download it again."
            ) from None


def read_rows(file: File, rows: int) -> Iterator[np.ndarray]:
    """Yields a file's array, `rows` at a time."""
    with _opened(file) as (stream, (dtype, count, shape)):
        for start in range(0, count, rows):
            data = _exactly(stream, min(rows, count - start) * math.prod(shape) * dtype.itemsize)
            yield np.frombuffer(data, dtype).reshape(-1, *shape)
        # Reaching the end is what makes gzip check its checksum.
        if stream.read(1):
            raise DataError(
                f"{file.path} holds more than its header's {count:,} rows. Write it again."
            )


def _exactly(stream: BinaryIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError("it ends before its header says")
    return data
