"""Reads from a checkpoint's index which of its data files hold a tensor's rows.

The index is an uncompressed LevelDB table. Its keys are tensors' names, and its values are
BundleEntryProtos. A tensor that was saved in slices also has a key for each: a zero byte, the name,
and then the slice's extents, encoded so that the keys sort as those numbers do.
"""

import collections
import hashlib
import io
import math
import struct
from collections.abc import Iterator

from tensorflow.core.framework.tensor_slice_pb2 import TensorSliceProto
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

_FOOTER_BYTES = 48
_END_OF_NAME = b"\x00\x01"


def digest_of(index: bytes) -> int:
    return int(hashlib.blake2b(index, digest_size=7).hexdigest(), 16)


class Index:
    """It does not look for damage. TensorFlow does, as it reads the same bytes."""

    def __init__(self, content: bytes) -> None:
        self.content, self.digest = content, digest_of(content)
        footer = io.BytesIO(content[-_FOOTER_BYTES:])
        _block(content, footer)  # the table's own metadata
        self._entries: dict[bytes, bytes] = {}
        self._slices: dict[bytes, list[bytes]] = collections.defaultdict(list)
        for _, handle in _pairs(_block(content, footer)):
            for key, value in _pairs(_block(content, io.BytesIO(handle))):
                if key.startswith(b"\x00"):
                    self._slices[key[1 : key.index(_END_OF_NAME, 1)]].append(value)
                else:
                    self._entries[key] = value
        self._files = BundleHeaderProto.FromString(self._entries[b""]).num_shards

    def suffixes(self, name: str, rows: range | None) -> set[str]:
        """The ends of the names of the files that hold these rows, or with None all rows."""
        key = name.encode()
        if key not in self._entries:
            return set()
        entry = BundleEntryProto.FromString(self._entries[key])
        found = [] if entry.slices else [entry]
        for extents, value in zip(
            sorted(map(_extents, entry.slices)), self._slices[key], strict=True
        ):
            start, length = extents[0] if extents else (0, -1)
            stop = math.inf if length < 0 else start + length
            if not rows or (start < rows.stop and rows.start < stop):
                found.append(BundleEntryProto.FromString(value))
        return {f".data-{each.shard_id:05d}-of-{self._files:05d}" for each in found}


def _extents(saved: TensorSliceProto) -> list[tuple[int, int]]:
    """The start and the length along each axis. The length of a whole one is -1."""
    return [(each.start, each.length if each.HasField("length") else -1) for each in saved.extent]


def _block(content: bytes, handle: io.BytesIO) -> bytes:
    start, size = _varint(handle), _varint(handle)
    return content[start : start + size]


def _pairs(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A block's keys and values. A key is stored without the start that it shares with the last."""
    (restarts,) = struct.unpack("<I", block[-4:])
    stream, key = io.BytesIO(block), b""
    while stream.tell() < len(block) - 4 * (restarts + 1):
        shared, own, size = _varint(stream), _varint(stream), _varint(stream)
        key = key[:shared] + stream.read(own)
        yield key, stream.read(size)


def _varint(stream: io.BytesIO) -> int:
    value = shift = 0
    while True:
        (byte,) = stream.read(1)
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return value
