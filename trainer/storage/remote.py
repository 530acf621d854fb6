"""A remote file with the interface that gzip and pyarrow expect."""

import functools
import io
import os
from typing import BinaryIO

from trainer import storage
from trainer.storage import s3

_LEAST_BYTES, _MOST_BYTES = 16 << 10, 8 << 20


def open_remote(path: str, size: int) -> BinaryIO:
    return io.BufferedReader(_RemoteStream(path, size))


class _RemoteStream(io.RawIOBase):
    """The longer it has been read in order, the further it reads ahead."""

    def __init__(self, path: str, size: int) -> None:
        is_s3 = path.startswith(s3.SCHEME)
        self._read = s3.reader(path) if is_s3 else functools.partial(storage.read_bytes, path)
        self._size = size
        self._position = self._in_order = 0
        self._ahead = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position != self._position:
            self._position, self._in_order, self._ahead = position, 0, memoryview(b"")
        return position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if not self._ahead and self._position < self._size:
            wanted = max(len(buffer), min(max(self._in_order // 4, _LEAST_BYTES), _MOST_BYTES))
            self._ahead = memoryview(
                self._read(self._position, min(wanted, self._size - self._position))
            )
        count = min(len(buffer), len(self._ahead))
        buffer[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        self._position += count
        self._in_order += count
        return count
