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
            return _length(_unpacked(raw).read(_HEADER_BYTES)) is not None
        except BAD_PACKING:
            return False


def is_plain(file: File) -> bool:
    """Returns whether a file holds records, and is not compressed."""
    return _length(file.head(_HEADER_BYTES)) is not None


def blocks(file: File, corrupt: CorruptRecords) -> Iterator[RecordBlock]:
    """Yields the sound records, a few megabytes at a time. Offsets count uncompressed bytes."""
    with file.open() as raw:
        stream = _unpacked(raw) if not file.span.start else raw
        can_cut, start, offset = stream is raw, 0, 0
        size = min(file.span.piece_bytes or _READ_BYTES, _READ_BYTES)
        scanned = _scan(file.path, file.span.of(raw) if can_cut else stream, size, corrupt)
        try:
            for records, offsets, stop in scanned:
                offset = stop
                if records:
                    if can_cut and offsets[0] - start >= (file.span.piece_bytes or 0) * 0.9:
                        start = offsets[0]
                    yield RecordBlock(file.path, records, offsets, raw.tell() / file.size, start)
        except BAD_PACKING as error:
            raise DataError(
                f"The compression of {file.path} is corrupt after byte offset {offset}: "
                f"{error}. Nothing past that can be read, so copy or write the file again."
            ) from None


def _scan(
    path: str, stream: BinaryIO, size: int, corrupt: CorruptRecords
) -> Iterator[tuple[list[bytes], list[int], int]]:
    """Yields the sound records that each read completes, their offsets, and where they stop."""
    # Most files repeat a few lengths, whose headers then need no second checksum.
    lengths: dict[bytes, int] = {}
    buffer, offset, lacking, is_searching = b"", 0, 0, False
    while more := stream.read(max(size, lacking)):
        buffer += more
        start, lacking, filled, starts, records = 0, 0, len(buffer), [], []
        while start + _HEADER_BYTES <= filled:
            data = start + _HEADER_BYTES
            header = buffer[start:data]
            length = lengths.get(header)
            if length is None:
                length = _checked_length(path, header, offset + start)
                if length is None:
                    if not is_searching:
                        corrupt.add(path, offset + start, "its length does not match its checksum")
                    found, is_searching = _POSSIBLE_HEADER.search(buffer, start + 1), True
                    start = found.start() if found else filled - _HEADER_BYTES + 1
                    continue
                if len(lengths) < 1 << 16:
                    lengths[header] = length
            end, is_searching = data + length, False
            if end + _FOOTER_BYTES > filled:
                lacking = end + _FOOTER_BYTES - filled
                break
            starts.append(start)
            records.append(buffer[data:end])
            start = end + _FOOTER_BYTES
        offsets = (np.array(starts, np.int64) + offset).tolist()
        bad = _failed_checksums(buffer, starts, records)
        for index in bad:
            corrupt.add(path, offsets[index], "its data does not match its checksum")
        for index in reversed(bad):
            del records[index], offsets[index]
        buffer, offset = buffer[start:], offset + start
        yield records, offsets, offset
    if offset == 0 and len(buffer) < _HEADER_BYTES:
        raise _not_records(path) if buffer else no_rows(path)
    if buffer and not is_searching:
        corrupt.add(path, offset, "the file ends inside it")


def _checked_length(path: str, header: bytes, offset: int) -> int | None:
    """Like `_length`, but refuses a file of another format, and a record that is too long."""
    length = _length(header)
    # The first length of a real file is small, even if a bit of it has flipped.
    if length is None and offset == 0 and header[:8].count(0) < 3:
        raise _not_records(path)
    if length and length > MAX_RECORD_BYTES:
        raise DataError(
            f"{path} has a record of {length:,} bytes at byte offset {offset}, and the "
            f"limit is {MAX_RECORD_BYTES >> 20} MiB. Write one example to each record."
        )
    return length


def _not_records(path: str) -> DataError:
    return DataError(
        f"{path} is not a TFRecord file: it has no record at byte offset 0, plain or "
        "compressed. Leave it out of the data's path, or use the source for its format."
    )


def _masked(checksum: int | np.ndarray) -> int | np.ndarray:
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes) -> int | None:
    """Returns the length that a header gives, or None if it is no sound header."""
    if len(header) < _HEADER_BYTES:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if _masked(google_crc32c.value(header[:8])) == checksum else None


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
    if _length(head) is not None:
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
