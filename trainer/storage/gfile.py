"""gs://, and any other scheme that TensorFlow's file layer knows."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from types import ModuleType
from typing import BinaryIO

from trainer.base.quiet import import_tensorflow
from trainer.storage.file_systems import Files, Status, as_os_error, walk_by_folders, walk_matches

_READ_BYTES = 1 << 20
# The schemes whose stores are known to rename a whole folder in one step.
_RENAMES_FOLDERS = ("file://",)


@contextlib.contextmanager
def file_layer() -> Iterator[ModuleType]:
    """Gives `tf.io.gfile`, and turns its errors into OSErrors."""
    # On the command line, a URL may be the first thing to need TensorFlow.
    import_tensorflow()
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.FailedPreconditionError as error:
        # Here it is a file taken for a folder, or the reverse. From an op, it may be a lost mount.
        raise OSError(errno.EINVAL, error.message) from error
    except tf.errors.OpError as error:
        raise as_os_error(error) from error


def schemes() -> list[str]:
    with file_layer() as gfile:
        return [os.fsdecode(scheme) for scheme in gfile.get_registered_schemes()]


class GFileSystem:
    def status(self, path: str) -> Status:
        with file_layer() as gfile:
            found = gfile.stat(path)
        return Status(found.is_directory, found.length, found.mtime_nsec / 1e9, found.mtime_nsec)

    def listdir(self, path: str) -> list[str]:
        try:
            with file_layer() as gfile:
                return [name.rstrip("/") for name in gfile.listdir(path)]
        except FileNotFoundError as error:
            # TensorFlow also says so whenever it fails to look the folder up.
            if self.status(path).is_folder:
                raise OSError(errno.EIO, error.strerror) from error
            raise

    def walk(self, folder: str) -> Files:
        return walk_by_folders(self, folder)

    def glob(self, pattern: str) -> dict[str, Files]:
        with file_layer() as gfile:
            matches = gfile.glob(pattern)
        return walk_matches(self, pattern, matches)

    def read(self, path: str, start: int, size: int, version: int | str | None = None) -> bytes:
        with file_layer() as gfile, gfile.GFile(path, "rb") as file:
            if start:
                file.seek(start)
            if size >= 0:
                return bytes(file.read(size))
            # A plain read() stops at the length that it is told first, which may be a cached one.
            return b"".join(iter(lambda: file.read(_READ_BYTES), b""))

    def makedirs(self, path: str) -> None:
        with file_layer() as gfile:
            gfile.makedirs(path)

    def write(self, path: str, data: bytes, scratch: str, durable: bool) -> None:
        # An object shows only once its upload is complete, so it needs no draft.
        with file_layer() as gfile, gfile.GFile(path, "wb") as file:
            file.write(data)

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[BinaryIO]:
        # A GFile uploads whatever it has been given when it is flushed or closed.
        draft = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.tmp")
        try:
            with file_layer() as gfile, gfile.GFile(draft, "wb") as file:
                file.write(b"")  # It is opened only by its first write.
                yield file
            self.rename(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(draft)
            raise

    def append(self, path: str, data: bytes) -> None:
        with file_layer() as gfile, gfile.GFile(path, "ab") as file:
            file.write(data)

    def sync(self, path: str) -> None:
        pass

    def rename(self, source: str, target: str) -> None:
        """In a bucket, a folder moves one file at a time: its subfolders first, then its own."""
        if source.startswith(_RENAMES_FOLDERS) or not self.status(source).is_folder:
            with file_layer() as gfile:
                gfile.rename(source, target, overwrite=True)
            return
        self.makedirs(target)
        is_file = {
            name: not self.status(os.path.join(source, name)).is_folder
            for name in self.listdir(source)
        }
        for name in sorted(is_file, key=is_file.__getitem__):
            self.rename(os.path.join(source, name), os.path.join(target, name))
        self.remove(source)

    def copy(self, source: str, target: str) -> None:
        with file_layer() as gfile:
            gfile.copy(source, target, overwrite=True)

    def remove(self, path: str) -> None:
        with file_layer() as gfile:
            if gfile.isdir(path):
                gfile.rmtree(path)
            else:
                gfile.remove(path)
