"""Splits a TFRecord file into checked records.

TensorFlow's reader cannot step over a damaged record, and allocates whatever a header asks for.
A record is: its length (8 bytes), that length's checksum (4), the data, the data's checksum (4).
"""

import dataclasses
import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c
import numpy as np

from trainer.errors import DataError
from trainer.sources.files import BAD_PACKING, File, no_rows, unpacked

MAX_RECORD_BYTES = 256 << 20
SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec", ".record")

_READ_BYTES = 2 << 20
_HEADER = struct.Struct("<QI")
_HEADER_BYTES = 12
_FOOTER_BYTES = 4
# Any length under the limit ends in four zeros, and a run of zeros is no checksum.
_POSSIBLE_HEADER = re.compile(rb".{4}\0{4}(?!\0{4}).{4}", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class RecordBlock:
    """Some records of one file, and the byte offset of each.

    `progress` is the share of the file read so far. `start` is where the block's piece begins.
    """

    path: str
    records: list[bytes]
    offsets: list[int]
    progress: float
    start: int = 0

    def place(self, index: int) -> str:
        return f"{self.path}, the record at byte offset {self.offsets[index]},"


class CorruptRecords:
    """Counts corrupt records over any number of files, and refuses more than `limit`."""

    def __init__(self, limit: int, remedy: str) -> None:
        self._limit = limit
        self._remedy = remedy
        self.places: list[str] = []

    def add(self, path: str, offset: int, cause: str) -> None:
        self.places.append(f"{path} at byte offset {offset}")
        if len(self.places) > self._limit:
            beyond = f" That is more than the {self._limit} allowed." if self._limit else ""
            raise DataError(f"Corrupt record in {self.places[-1]}: {cause}.{beyond} {self._remedy}")


def is_tfrecord(file: File) -> bool:
    with file.open() as raw:
        try:
            return _is_header(_unpacked(raw).read(_HEADER_BYTES))
        except BAD_PACKING:
            return False


def is_plain(file: File) -> bool:
    """Returns whether a file holds records, and is not compressed."""
    return _is_header(file.head(_HEADER_BYTES))


def blocks(file: File, corrupt: CorruptRecords) -> Iterator[RecordBlock]:
    """Yields the sound records, a few megabytes at a time. Offsets count uncompressed bytes."""
    with file.open() as raw:
        stream = _unpacked(raw) if not file.span.start else raw
        can_cut, start = stream is raw, 0
        scanner = _Scanner(file.path, file.span.of(raw) if can_cut else stream, corrupt)
        try:
            while scanner.fill(min(file.span.piece_bytes or _READ_BYTES, _READ_BYTES)):
                records, offsets = scanner.take()
                if records:
                    if can_cut and offsets[0] - start >= (file.span.piece_bytes or 0) * 0.9:
                        start = offsets[0]
                    yield RecordBlock(file.path, records, offsets, raw.tell() / file.size, start)
        except BAD_PACKING as error:
            raise DataError(
                f"The compression of {file.path} is corrupt after byte offset {scanner.offset}: "
                f"{error}. Nothing past that can be read, so copy or write the file again."
            ) from None
        if scanner.offset == 0:
            raise no_rows(file.path)


class _Scanner:
    """Finds records in a stream: `fill` reads more, and `take` removes those that are whole."""

    def __init__(self, path: str, stream: BinaryIO, corrupt: CorruptRecords) -> None:
        self._path = path
        self._stream = stream
        self._corrupt = corrupt
        self._buffer = b""
        self._wanted = 0
        self._searching = False
        # Most files repeat a few lengths, whose headers then need no second checksum.
        self._lengths: dict[bytes, int] = {}
        self.offset = 0

    def fill(self, size: int) -> bool:
        """Reads at least `size` more bytes, and returns False at the end of the file."""
        more = self._stream.read(max(size, self._wanted - len(self._buffer)))
        self._buffer += more
        if not more and self._buffer:
            if self.offset == 0 and not _is_header(self._buffer[:_HEADER_BYTES]):
                raise self._not_records()
            if not self._searching:
                self._corrupt.add(self._path, self.offset, "the file ends inside it")
            self.offset += len(self._buffer)
        return bool(more)

    def take(self) -> tuple[list[bytes], list[int]]:
        """Removes the whole records from the buffer, and returns the sound ones."""
        buffer, lengths, starts, records = self._buffer, self._lengths, [], []
        size, self._wanted = len(buffer), 0
        start = self._next_header(0) if self._searching else 0
        while start + _HEADER_BYTES <= size:
            data = start + _HEADER_BYTES
            length = lengths.get(buffer[start:data])
            if length is None:
                length = self._new_length(start)
            if length is None:
                start = self._next_header(start + 1)
                continue
            end = data + length
            if end + _FOOTER_BYTES > size:
                self._wanted = end + _FOOTER_BYTES - start
                break
            starts.append(start)
            records.append(buffer[data:end])
            start = end + _FOOTER_BYTES
        offsets = (np.array(starts, np.int64) + self.offset).tolist()
        bad = _failed_checksums(buffer, starts, records)
        for index in bad:
            self._corrupt.add(self._path, offsets[index], "its data does not match its checksum")
        for index in reversed(bad):
            del records[index], offsets[index]
        self._buffer, self.offset = buffer[start:], self.offset + start
        return records, offsets

    def _new_length(self, start: int) -> int | None:
        """Checks a header that has not been seen before. Returns its length, or None if corrupt."""
        header, offset = self._buffer[start : start + _HEADER_BYTES], self.offset + start
        if not _is_header(header):
            # The first length of a real file is small, even if a bit of it has flipped.
            if offset == 0 and header[:8].count(0) < 3:
                raise self._not_records()
            self._corrupt.add(self._path, offset, "its length does not match its checksum")
            return None
        length: int = _HEADER.unpack(header)[0]
        if length > MAX_RECORD_BYTES:
            raise DataError(
                f"{self._path} has a record of {length:,} bytes at byte offset {offset}, and the "
                f"limit is {MAX_RECORD_BYTES >> 20} MiB. Write one example to each record."
            )
        if len(self._lengths) < 1 << 16:
            self._lengths[header] = length
        return length

    def _next_header(self, start: int) -> int:
        """Returns where the next sound header is, or where to search on after a `fill`."""
        buffer, last = self._buffer, len(self._buffer) - _HEADER_BYTES
        found = _POSSIBLE_HEADER.search(buffer, start)
        while found:
            if _is_header(found.group()):
                self._searching = False
                return found.start()
            start = found.start() + 1
            found = _POSSIBLE_HEADER.search(buffer, start)
        self._searching = True
        return max(start, last + 1)

    def _not_records(self) -> DataError:
        return DataError(
            f"{self._path} is not a TFRecord file: it has no record at byte offset 0, plain or "
            "compressed. Leave it out of the data's path, or use the source for its format."
        )


def _masked(checksum: int | np.ndarray) -> int | np.ndarray:
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    return (
        len(header) == _HEADER_BYTES
        and _masked(google_crc32c.value(header[:8])) == _HEADER.unpack(header)[1]
    )


def _failed_checksums(buffer: bytes, starts: list[int], records: list[bytes]) -> list[int]:
    actual = np.fromiter(map(google_crc32c.value, records), np.int64, len(records))
    sizes = np.fromiter(map(len, records), np.int64, len(records))
    footers = np.array(starts, np.int64) + _HEADER_BYTES + sizes
    stored = np.frombuffer(buffer, np.uint8)[footers[:, None] + np.arange(_FOOTER_BYTES)]
    return np.flatnonzero(_masked(actual) != stored.view("<u4").ravel()).tolist()


def _unpacked(raw: BinaryIO) -> BinaryIO:
    """Returns the stream without its compression, which its first bytes show."""
    head = raw.read(_HEADER_BYTES)
    raw.seek(0)
    if _is_header(head):
        return raw
    if head[:2] in (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda") and any(head[4:8]):
        return _ZlibStream(raw)  # type: ignore[return-value]
    return unpacked(raw)


class _ZlibStream:
    """TensorFlow's other compression, for which Python has no file class."""

    def __init__(self, raw: BinaryIO) -> None:
        self._raw = raw
        self._inflater = zlib.decompressobj()

    def read(self, size: int) -> bytes:
        pieces = []
        while size and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._raw.read(1 << 16)
            pieces.append(self._inflater.decompress(packed, size))
            if not packed and not pieces[-1]:
                raise EOFError("the file ends early")
            size -= len(pieces[-1])
        return b"".join(pieces)
