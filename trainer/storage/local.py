"""Disks and mounts. They need no TensorFlow, so `status` and the launcher start quickly."""

import contextlib
import errno
import glob
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from trainer.storage.file_systems import Files, Status, walk_by_folders, walk_matches


class LocalFileSystem:
    def status(self, path: str) -> Status:
        found = os.stat(path)
        times = found.st_mtime, found.st_mtime_ns, found.st_ctime_ns
        is_special = not stat.S_ISREG(found.st_mode)
        return Status(stat.S_ISDIR(found.st_mode), found.st_size, *times, is_special)

    def listdir(self, path: str) -> list[str]:
        return os.listdir(path)

    def walk(self, folder: str) -> Files:
        return walk_by_folders(self, folder)

    def glob(self, pattern: str) -> dict[str, Files]:
        # The folders that exist are literal, whatever brackets their names hold.
        folder = os.path.dirname(pattern)
        while folder and not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        escaped = glob.escape(folder) + pattern.removeprefix(folder)
        return walk_matches(self, pattern, glob.glob(escaped, recursive=True))

    def read(self, path: str, start: int, size: int, version: int | str | None = None) -> bytes:
        with open(path, "rb") as file:
            # A pipe cannot seek.
            if start:
                file.seek(start)
            return file.read(size)

    def makedirs(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def write(self, path: str, data: bytes, scratch: str, durable: bool) -> None:
        with self._draft(path, scratch, durable) as file:
            file.write(data)

    def writer(self, path: str) -> contextlib.AbstractContextManager[BinaryIO]:
        if os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device, such as /dev/null, must not be replaced.
            return open(path, "wb")
        return self._draft(path, os.path.dirname(path), durable=True)

    def append(self, path: str, data: bytes) -> None:
        with open(path, "ab") as file:
            file.write(data)

    def sync(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems cannot sync a folder, and have no need to.
            if error.errno != errno.EINVAL:
                raise
        finally:
            os.close(descriptor)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def copy(self, source: str, target: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(target)
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)
            self.sync(target)

    def remove(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.remove(path)

    @contextlib.contextmanager
    def _draft(self, path: str, folder: str, durable: bool) -> Iterator[BinaryIO]:
        """A hidden file in `folder`, which is renamed to `path` if the block ends well."""
        draft = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
        try:
            with open(draft, "wb") as file:
                yield file
            if durable:
                self.sync(draft)
            os.replace(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.remove(draft)
            raise
        if durable:
            self.sync(os.path.dirname(path) or ".")
