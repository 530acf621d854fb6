"""Reads a remote file as a seekable stream, in few requests.

A request costs far more than the bytes that it brings, and readers ask for little at a time. They
also open one file many times, and a Parquet reader goes through all of its columns at once. So a
stream reads whole blocks and reads ahead, and the streams of a process share their latest blocks.
"""

import collections
import errno
import io
import itertools
import os
import threading
from collections.abc import Callable, Hashable

_BLOCK_BYTES = 256 << 10
_REQUEST_BLOCKS = 32
_CACHE_BLOCKS = 256


class _BlockCache:
    """The blocks that were used last, each by its file's identity and its number."""

    def __init__(self) -> None:
        self._blocks: collections.OrderedDict[Hashable, bytes] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, identity: Hashable, number: int) -> bytes | None:
        with self._lock:
            block = self._blocks.get((identity, number))
            if block is not None:
                self._blocks.move_to_end((identity, number))
            return block

    def put(self, identity: Hashable, number: int, block: bytes) -> None:
        with self._lock:
            self._blocks[identity, number] = block
            if len(self._blocks) > _CACHE_BLOCKS:
                self._blocks.popitem(last=False)


_cache = _BlockCache()


class RemoteStream(io.RawIOBase):
    """`read` takes a start and a size. `identity` must change whenever the file does."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, identity: Hashable) -> None:
        self._read = read
        self._size = size
        self._identity = identity
        self._position = 0
        self._visited: collections.deque[int] = collections.deque(maxlen=_CACHE_BLOCKS)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if self._position >= self._size:
            return 0
        number, offset = divmod(self._position, _BLOCK_BYTES)
        if number not in self._visited:
            self._visited.append(number)
        block = _cache.get(self._identity, number) or self._fetch(number, offset + len(buffer))
        piece = memoryview(block)[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _fetch(self, first: int, wanted_bytes: int) -> bytes:
        """Returns one block, and caches it with some that follow."""
        # The latest blocks form unbroken runs, and one that has been read far will go on. But what
        # is read ahead for each run must stay cached until that run's next turn.
        visited = set(self._visited)
        runs = sum(number - 1 not in visited for number in visited)
        behind = len(list(itertools.takewhile(visited.__contains__, range(first)[::-1][:8])))
        ahead = min(4 * behind, _CACHE_BLOCKS // (3 * runs))
        most = min(max(ahead, -(-wanted_bytes // _BLOCK_BYTES)), _REQUEST_BLOCKS)
        count = 1
        while count < most and not _cache.get(self._identity, first + count):
            count += 1
        start = first * _BLOCK_BYTES
        size = min(count * _BLOCK_BYTES, self._size - start)
        data = self._read(start, size)
        if len(data) != size:
            raise OSError(errno.EBADMSG, "its size has changed")
        for number, offset in enumerate(range(0, size, _BLOCK_BYTES), first):
            _cache.put(self._identity, number, data[offset : offset + _BLOCK_BYTES])
        return data[:_BLOCK_BYTES]
