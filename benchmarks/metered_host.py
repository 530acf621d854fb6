"""For a config to import: the task gets a cache of its host's own, and notes what it reads."""

import contextlib
import io
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trainer.sources.files import File

_FOLDER = Path(os.environ["BENCHMARK_FOLDER"], socket.gethostname())
_open = File.open


class _Counting(io.RawIOBase):
    def __init__(self, stream: BinaryIO) -> None:
        self.count, self._stream, self.seek = 0, stream, stream.seek

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:
        count = self._stream.readinto(buffer)
        self.count += count
        return count


@contextlib.contextmanager
def _metered(file: File) -> Iterator[BinaryIO]:
    with _open(file) as stream:
        counting = _Counting(stream)
        try:
            yield io.BufferedReader(counting)
        finally:
            with _FOLDER.with_suffix(".read").open("a") as log:
                print(counting.count, file=log)


os.environ["TRAINER_CACHE_DIR"] = str(_FOLDER)
File.open = _metered
