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
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import google_crc32c
import numpy as np

from trainer import storage
from trainer.schema import LENGTH_SUFFIX, Feature, without_lengths
from trainer.sources.base import Locality
from trainer.sources.cache import directory
from trainer.sources.chunks import Chunk, Notes, Ragged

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
_READERS = 4
_PARALLEL_BYTES = 1 << 20
_BUFFERS_A_CALL = 512

# A byte offset, and the buffers to fill from there on.
_Request = tuple[int, list[np.ndarray]]


def open_row_cache(
    identity: object,
    columns: Mapping[str, Feature],
    decode: Callable[[Notes], Iterable[Chunk]],
    share: float = 1.0,
) -> "RowCache":
    """Opens this host's cache for `identity`, building it from `decode`'s chunks if need be.

    `identity` is a JSON value that holds everything the rows depend on. `decode` receives a dict in
    which it may leave JSON values, to be found again in `RowCache.notes`. The length of a sequence
    needs no column of its own. The cache takes `share` of a reader's memory.
    """
    columns = without_lengths(columns)
    key = [_FORMAT, identity, [(name, c.dtype, c.shape) for name, c in columns.items()]]
    entry = directory.location() / directory.entry_name(key)
    with directory.locked(entry):
        if not _is_whole(entry):
            _build(entry, columns, decode)
        return RowCache(entry, columns, share)


def measure(
    columns: Mapping[str, Feature], chunk: Chunk, longest: dict[str, int]
) -> tuple[int, int]:
    """Returns a chunk's rows and the bytes that they take. It updates each sequence's `longest`."""
    columns = without_lengths(columns)
    first = chunk[next(iter(columns))]
    rows = len(first.lengths if isinstance(first, Ragged) else first)
    size = 0
    for name, column in columns.items():
        values = chunk[name]
        if isinstance(values, Ragged):
            longest[name] = int(values.lengths.max(initial=longest.get(name, 0)))
            size, values = size + rows * _SPAN.itemsize, values.values
        if column.dtype == "string":
            size += values.size * _SPAN.itemsize + sum(map(len, values.ravel().tolist()))
        else:
            size += values.size * np.dtype(column.dtype).itemsize
    return rows, size


def block_locality(row_bytes: float, share: float = 1.0) -> Locality:
    """Returns the order in which a RowCache reads each of its bytes once."""
    return Locality(max(int(_BLOCK_BYTES / row_bytes), 1), max(int(_WINDOW_BLOCKS * share), 1))


class RowCache:
    """Decoded rows. One thread at a time may read."""

    def __init__(self, entry: Path, columns: Mapping[str, Feature], share: float) -> None:
        weakref.finalize(self, os.close, directory.mark_in_use(entry))
        manifest = json.loads((entry / directory.MANIFEST).read_bytes())
        self.notes: Notes = manifest["notes"]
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
            self._files[name] = _PagedFile(entry / name, item, page_items, cached)

    def __len__(self) -> int:
        return self._rows

    def locality(self) -> Locality | None:
        """Returns None if any order will do: the rows fit in memory, or each fills a block."""
        if self._in_memory or self._block_rows == 1:
            return None
        return Locality(self._block_rows, _WINDOW_BLOCKS)

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Returns every column of these rows. Sequences come padded, beside their lengths."""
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


def _positions(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns every position inside the spans, one span after another."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def _element(column: Feature) -> np.dtype:
    """Returns the stored type of a fixed-shape column's row, or of one step of a sequence."""
    if column.dtype == "string":
        return np.dtype((np.int64, (*column.step_shape, 2)))
    return np.dtype((column.dtype, column.step_shape))


def _item_types(columns: Mapping[str, Feature]) -> dict[str, np.dtype]:
    """Returns the files of an entry, and the type of each one's items."""
    fields, types = [], {}
    for number, column in enumerate(columns.values()):
        fields.append((str(number), _SPAN if column.is_sequence else _element(column)))
        if column.is_sequence:
            types[f"{number}.items"] = _element(column)
        if column.dtype == "string":
            types[f"{number}.bytes"] = np.dtype(np.uint8)
    return {"rows": np.dtype(fields), **types}


def _is_whole(entry: Path) -> bool:
    """Verifies the checksums: a crash can leave a file of the right size with other bytes in it."""
    manifest = storage.read_json(str(entry / directory.MANIFEST), patient=False)
    try:
        return all(_checksum(entry / name) == n for name, n in manifest["checksums"].items())
    except (FileNotFoundError, TypeError, KeyError):
        return False


def _checksum(path: Path) -> int:
    total = 0
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(_CHECKED_BYTES), b""):
            total = google_crc32c.extend(total, block)
    return total


def _build(
    entry: Path, columns: Mapping[str, Feature], decode: Callable[[Notes], Iterable[Chunk]]
) -> None:
    folder = directory.build_folder(entry)
    files: dict[str, BinaryIO] = {}
    notes: Notes = {}
    types, rows, size = _item_types(columns), 0, 0
    longest: dict[str, int] = {}
    try:
        with directory.writing(entry.parent):
            storage.remove(str(entry))
            storage.remove(str(folder))
            folder.mkdir(0o700)
            for name in types:
                files[name] = open(folder / name, "wb")  # noqa: SIM115
        for chunk in decode(notes):
            count, more = measure(columns, chunk, longest)
            rows, size = rows + count, size + more
            with directory.writing(entry.parent):
                directory.reserve(entry, size)
                _append(files, np.empty(count, types["rows"]), columns, chunk)
        with directory.writing(entry.parent):
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            sizes = {name: file.tell() for name, file in files.items()}
            manifest = {"rows": rows, "sizes": sizes, "longest": longest, "notes": notes}
            manifest["checksums"] = {name: _checksum(folder / name) for name in files}
            storage.write_json(str(folder / directory.MANIFEST), manifest)
            folder.rename(entry)
    finally:
        for file in files.values():
            with contextlib.suppress(OSError):
                file.close()
        shutil.rmtree(folder, ignore_errors=True)


def _append(
    files: Mapping[str, BinaryIO], records: np.ndarray, columns: Mapping[str, Feature], chunk: Chunk
) -> None:
    """Writes a chunk to an entry's files. `records` is room for its rows."""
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
            values = _write_spans(
                files[f"{number}.items"], items.data, given.lengths, item.itemsize
            )
        records[str(number)] = values
    files["rows"].write(records.view(np.uint8).data)


def _write_spans(
    file: BinaryIO, data: bytes | memoryview, lengths: np.ndarray, item_bytes: int
) -> np.ndarray:
    """Appends data to a file, and returns the (start, length) of each span in it."""
    starts = file.tell() // item_bytes + np.cumsum(lengths, dtype=np.int64) - lengths
    file.write(data)
    return np.stack([starts, lengths], axis=1)


class _PagedFile:
    """A file of equal items, of which the `cached_pages` pages used last stay in memory.

    A memory map would be simpler, but its pages count towards a task's resident memory.
    """

    def __init__(self, path: Path, item: np.dtype, page_items: int, cached_pages: int) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._item = item
        self._size = os.fstat(self._descriptor).st_size
        self._page_items = page_items
        self._page_bytes = page_items * item.itemsize
        pages = -(-self._size // self._page_bytes)
        slots = min(pages, cached_pages)
        self._memory = np.empty((slots * page_items, item.itemsize), np.uint8)
        self._slot_of_page = np.full(pages, -1, np.int32)
        self._page_in_slot = np.full(slots, -1, np.int64)
        self._last_use = np.zeros(slots, np.int64)
        self._clock = 0

    def take(self, items: np.ndarray) -> np.ndarray:
        """Returns the items at these positions, in this order."""
        return np.frombuffer(self._take_bytes(items), self._item)

    def read_into(self, starts: np.ndarray, targets: Sequence[np.ndarray]) -> None:
        """Fills each target with the items from its start on, bypassing the cache."""
        requests = [
            (int(start) * self._item.itemsize, [target.reshape(-1).view(np.uint8)])
            for start, target in zip(starts, targets, strict=True)
            if target.size
        ]
        self._read_all(requests)

    def _take_bytes(self, items: np.ndarray) -> np.ndarray:
        pages, within = np.divmod(items, self._page_items)
        slots = self._slot_of_page[pages]
        self._clock += 1
        self._last_use[slots[slots >= 0]] = self._clock
        if (slots < 0).any():
            needed = np.unique(pages)
            if len(needed) > len(self._page_in_slot):
                # They do not all fit at once, so take them by halves.
                taken = np.empty((len(items), self._item.itemsize), np.uint8)
                low = pages < needed[len(needed) // 2]
                taken[low] = self._take_bytes(items[low])
                taken[~low] = self._take_bytes(items[~low])
                return taken
            self._load(needed[self._slot_of_page[needed] < 0])
            slots = self._slot_of_page[pages]
        return self._memory.take(slots.astype(np.int64) * self._page_items + within, axis=0)

    def _load(self, pages: np.ndarray) -> None:
        """Reads pages into the slots that were used longest ago. Neighbours share one call."""
        slots = np.argsort(self._last_use, kind="stable")[: len(pages)]
        evicted = self._page_in_slot[slots]
        self._slot_of_page[evicted[evicted >= 0]] = -1
        self._page_in_slot[slots] = -1
        memory = self._memory.reshape(-1, self._page_bytes)
        requests: list[_Request] = []
        previous = -2
        for page, slot in zip(pages.tolist(), slots.tolist(), strict=True):
            offset = page * self._page_bytes
            if page != previous + 1 or len(requests[-1][1]) == _BUFFERS_A_CALL:
                requests.append((offset, []))
            requests[-1][1].append(memory[slot, : self._size - offset])
            previous = page
        self._read_all(requests)
        self._slot_of_page[pages] = slots
        self._page_in_slot[slots] = pages
        self._last_use[slots] = self._clock

    def _read_all(self, requests: list[_Request]) -> None:
        if sum(len(b) for _, buffers in requests for b in buffers) < _PARALLEL_BYTES:
            self._read(requests)
            return
        with ThreadPoolExecutor(_READERS, "page-reader") as pool:
            list(pool.map(self._read, [requests[i::_READERS] for i in range(_READERS)]))

    def _read(self, requests: list[_Request]) -> None:
        for offset, buffers in requests:
            if os.preadv(self._descriptor, buffers, offset) != sum(map(len, buffers)):  # type: ignore[arg-type]
                raise OSError(f"the cache file {self._path} was cut short")
