"""Rows decoded once into local binary files, then read by position in bounded memory.

Each row is one fixed-size record in the file "rows". A sequence or a string is a (start, length)
span in that record, which points into a file of that column's items or bytes.
"""

import contextlib
import json
import math
import os
import shutil
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
import numpy as np

from trainer import storage
from trainer.schema import LENGTH_SUFFIX, Feature
from trainer.sources.base import Locality
from trainer.sources.cache import entries, room
from trainer.sources.cache.pages import PagedFile

_FORMAT = 3
_IN_MEMORY_BYTES = 64 << 20
_BLOCK_BYTES = 64 << 10
_CHECKED_BYTES = 1 << 20
_WINDOW_BLOCKS = 384
# A read may straddle two windows, so the cache holds both and a little more.
_CACHED_WINDOWS = 2.25
# Spans this long are worth a system call each.
_LONG_SPAN_BYTES = 16 << 10
_SPAN = np.dtype((np.int64, (2,)))


class Ragged(NamedTuple):
    """Sequences laid end to end in `values`, and the length of each."""

    values: np.ndarray
    lengths: np.ndarray

    def part(self, start: int, stop: int) -> "Ragged":
        first, last = (int(self.lengths[:edge].sum()) for edge in (start, stop))
        return Ragged(self.values[first:last], self.lengths[start:stop])

    def padded(self, filler: object = 0) -> np.ndarray:
        shape = (len(self.lengths), self.lengths.max(initial=0), *self.values.shape[1:])
        padded = np.full(shape, filler, self.values.dtype)
        padded[np.arange(shape[1]) < self.lengths[:, None]] = self.values
        return padded


Chunk = Mapping[str, np.ndarray | Ragged]


def open_row_cache(
    identity: object,
    columns: Mapping[str, Feature],
    decode: Callable[[dict[str, Any]], Iterable[Chunk]],
    share: float = 1.0,
) -> "RowCache":
    """This host's cache for `identity`, built from `decode`'s chunks unless it already exists.

    `identity` is a JSON value that holds everything the rows depend on. `decode` receives a dict
    in which it may leave JSON values, to be found again in `RowCache.notes`. The length of a
    sequence needs no column of its own. It takes that `share` of a reader's memory.
    """
    columns = _stored(columns)
    key = [_FORMAT, identity, [(name, c.dtype, c.shape) for name, c in columns.items()]]
    entry = entries.location() / entries.named(key)
    with entries.locked(entry):
        if not _is_whole(entry):
            _build(entry, columns, decode)
        return RowCache(entry, columns, share)


def measure(
    columns: Mapping[str, Feature], chunk: Chunk, longest: dict[str, int]
) -> tuple[int, int]:
    """A chunk's rows, and the bytes that they take. It raises `longest` for each sequence."""
    columns = _stored(columns)
    first = chunk[next(iter(columns))]
    rows = len(first.lengths if isinstance(first, Ragged) else first)
    size = 0
    for name, column in columns.items():
        values = chunk[name]
        if isinstance(values, Ragged):
            longest[name] = int(values.lengths.max(initial=longest.get(name, 0)))
            size, values = size + rows * _SPAN.itemsize, values.values
        size += (
            values.size * (_SPAN if column.dtype == "string" else np.dtype(column.dtype)).itemsize
        )
        if column.dtype == "string":
            size += sum(map(len, values.ravel().tolist()))
    return rows, size


def blocks_of(row_bytes: float, share: float = 1.0) -> Locality:
    """The order in which a RowCache reads each of its bytes once."""
    return Locality(max(int(_BLOCK_BYTES / row_bytes), 1), max(int(_WINDOW_BLOCKS * share), 1))


class RowCache:
    """Decoded rows. One thread at a time may read."""

    def __init__(self, entry: Path, columns: Mapping[str, Feature], share: float) -> None:
        weakref.finalize(self, os.close, entries.mark_in_use(entry))
        manifest = json.loads((entry / entries.MANIFEST).read_bytes())
        self.notes: dict[str, Any] = manifest["notes"]
        self.longest: dict[str, int] = manifest["longest"]  # of each sequence
        self._rows: int = manifest["rows"]
        self._columns = columns
        sizes: dict[str, int] = manifest["sizes"]
        total, rows = sum(sizes.values()), max(self._rows, 1)
        self._in_memory = total <= _IN_MEMORY_BYTES * share
        self._block_rows = max(1, _BLOCK_BYTES * rows // max(total, 1))
        self._files, window = {}, math.ceil(_WINDOW_BLOCKS * share)
        for name, item in _item_types(columns).items():
            if name == "rows":
                page_items, pages_a_block = self._block_rows, 1.0
            else:
                # Blocks of spans do not start on pages; small pages keep the overlap small.
                block_items = sizes[name] / item.itemsize * self._block_rows / rows
                page_items = max(1, int(block_items / 4), 512 // item.itemsize)
                pages_a_block = block_items / page_items + 1
            cached = int(pages_a_block * window * _CACHED_WINDOWS)
            if self._in_memory:
                cached = sizes[name]
            elif self._block_rows == 1:
                cached = max(1, _BLOCK_BYTES * window // (page_items * item.itemsize))
                cached = min(cached, window)
            self._files[name] = PagedFile(entry / name, item, page_items, cached)

    def __len__(self) -> int:
        return self._rows

    def locality(self) -> Locality | None:
        """None when the rows fit in memory, or are so large that each is a block of its own."""
        if self._in_memory or self._block_rows == 1:
            return None
        return Locality(self._block_rows, _WINDOW_BLOCKS)

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Every column of these rows. Sequences come padded, beside their lengths."""
        indices = np.asarray(indices, np.int64)
        if len(indices) and not 0 <= indices.min() <= indices.max() < self._rows:
            raise IndexError(f"there are only {self._rows} rows")
        records = self._files["rows"].take(indices)
        found = {}
        for number, (name, column) in enumerate(self._columns.items()):
            values = records[str(number)]
            if column.is_sequence:
                found[name + LENGTH_SUFFIX] = values[:, 1].astype(np.int32)
                values = self._sequences(f"{number}.items", values, _element(column))
            if column.dtype == "string":
                values = self._strings(f"{number}.bytes", values)
            found[name] = np.ascontiguousarray(values)
        return found

    def _sequences(self, file: str, spans: np.ndarray, item: np.dtype) -> np.ndarray:
        starts, lengths = spans.T
        if lengths.sum() * item.itemsize <= _LONG_SPAN_BYTES * len(spans):
            return Ragged(self._files[file].take(_positions(starts, lengths)), lengths).padded()
        padded = np.zeros((len(spans), lengths.max()), item)
        self._files[file].read_into(starts, [r[:n] for r, n in zip(padded, lengths, strict=True)])
        return padded

    def _strings(self, file: str, spans: np.ndarray) -> np.ndarray:
        starts, lengths = spans.reshape(-1, 2).T
        ends = np.cumsum(lengths)
        if lengths.sum() <= 512 * len(lengths):
            joined = self._files[file].take(_positions(starts, lengths))
        else:
            joined = np.empty(ends[-1], np.uint8)
            self._files[file].read_into(starts, np.split(joined, ends[:-1]))
        data = joined.tobytes()
        pieces = map(slice, (ends - lengths).tolist(), ends.tolist())
        strings = np.fromiter(map(data.__getitem__, pieces), object, len(ends))
        return strings.reshape(spans.shape[:-1])


def _stored(columns: Mapping[str, Feature]) -> dict[str, Feature]:
    lengths = {name + LENGTH_SUFFIX for name, column in columns.items() if column.is_sequence}
    return {name: column for name, column in columns.items() if name not in lengths}


def _positions(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Every position inside the spans, one span after another."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def _element(column: Feature) -> np.dtype:
    """The stored type of a fixed-shape column's row, or of one step of a sequence."""
    shape: Any = column.shape[1:] if column.is_sequence else column.shape
    if column.dtype == "string":
        return np.dtype((np.int64, (*shape, 2)))
    return np.dtype((column.dtype, shape))


def _item_types(columns: Mapping[str, Feature]) -> dict[str, np.dtype]:
    """The files of an entry, and the type of each one's items."""
    fields, types = [], {}
    for number, column in enumerate(columns.values()):
        fields.append((str(number), _SPAN if column.is_sequence else _element(column)))
        if column.is_sequence:
            types[f"{number}.items"] = _element(column)
        if column.dtype == "string":
            types[f"{number}.bytes"] = np.dtype(np.uint8)
    return {"rows": np.dtype(fields), **types}


def _is_whole(entry: Path) -> bool:
    """A crash or a bad disk can leave a file of the right size with other bytes in it."""
    manifest = storage.read_json(str(entry / entries.MANIFEST), patient=False)
    try:
        return all(_checksum(entry / name) == n for name, n in manifest["checksums"].items())
    except (FileNotFoundError, TypeError, KeyError):
        return False


def _checksum(path: Path) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(_CHECKED_BYTES):
            total = google_crc32c.extend(total, block)
    return total


def _build(
    entry: Path, columns: Mapping[str, Feature], decode: Callable[[dict[str, Any]], Iterable[Chunk]]
) -> None:
    folder = entries.partial(entry)
    files: dict[str, BinaryIO] = {}
    notes: dict[str, Any] = {}
    types, rows, size = _item_types(columns), 0, 0
    longest: dict[str, int] = {}
    try:
        with entries.writing(entry.parent):
            storage.remove(str(entry))
            storage.remove(str(folder))
            folder.mkdir(0o700)
            for name in types:
                files[name] = open(folder / name, "wb")  # noqa: SIM115
        for chunk in decode(notes):
            count, more = measure(columns, chunk, longest)
            rows, size = rows + count, size + more
            with entries.writing(entry.parent):
                room.reserve(entry, size)
                _append(files, np.empty(count, types["rows"]), columns, chunk)
        with entries.writing(entry.parent):
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            sizes = {name: file.tell() for name, file in files.items()}
            manifest = {"rows": rows, "sizes": sizes, "longest": longest, "notes": notes}
            manifest["checksums"] = {name: _checksum(folder / name) for name in files}
            storage.write_json(str(folder / entries.MANIFEST), manifest)
            folder.rename(entry)
    finally:
        for file in files.values():
            with contextlib.suppress(OSError):
                file.close()
        shutil.rmtree(folder, ignore_errors=True)


def _append(
    files: Mapping[str, BinaryIO], records: np.ndarray, columns: Mapping[str, Feature], chunk: Chunk
) -> None:
    for number, (name, column) in enumerate(columns.items()):
        given = chunk[name]
        values = given.values if isinstance(given, Ragged) else given
        if column.dtype == "string":
            strings = [s.encode() if isinstance(s, str) else s for s in values.ravel().tolist()]
            sizes = np.fromiter(map(len, strings), np.int64, len(strings))
            spans = _write_spans(files[f"{number}.bytes"], b"".join(strings), sizes, 1)
            values = spans.reshape(*values.shape, 2)
        if isinstance(given, Ragged):
            item = _element(column)
            items = np.ascontiguousarray(values, item.base).reshape(-1).view(np.uint8)
            if len(items) != given.lengths.sum() * item.itemsize:
                raise ValueError(f"{name}'s values do not match its lengths and shape")
            values = _write_spans(files[f"{number}.items"], items, given.lengths, item.itemsize)
        records[str(number)] = values
    files["rows"].write(records.view(np.uint8).data)


def _write_spans(file: BinaryIO, data: Any, lengths: np.ndarray, item_bytes: int) -> np.ndarray:
    starts = file.tell() // item_bytes + np.cumsum(lengths, dtype=np.int64) - lengths
    file.write(data)
    return np.stack([starts, lengths], axis=1)
