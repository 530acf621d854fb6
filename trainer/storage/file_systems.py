"""The calls that storage.py makes, on a disk or mount and behind TensorFlow's file layer.

Each raises the OSError that a local file would. Local paths do not import TensorFlow, so `status`
and the launcher stay quick.
"""

import contextlib
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from types import ModuleType
from typing import BinaryIO, NamedTuple, Protocol

from trainer.base.quiet import import_tensorflow

_READ_BYTES = 1 << 20
# The schemes whose stores are known to rename a whole folder in one step.
_RENAMES_FOLDERS = ("file://",)


class Status(NamedTuple):
    is_folder: bool
    modified: float  # by the storage's clock


class FileSystem(Protocol):
    def status(self, path: str) -> Status: ...

    def listdir(self, path: str) -> list[str]: ...

    def makedirs(self, path: str) -> None: ...

    def read(self, path: str, start: int, size: int) -> bytes:
        """To the end, if `size` is -1."""

    def writer(self, path: str) -> contextlib.AbstractContextManager[BinaryIO]: ...

    def write(self, path: str, data: bytes, scratch: str, durable: bool) -> None:
        """The file appears whole or not at all. A draft of it may be made in `scratch`."""

    def sync(self, path: str) -> None: ...

    def rename(self, source: str, target: str) -> None: ...

    def copy(self, source: str, target: str) -> None: ...

    def remove(self, path: str) -> None: ...


class Mounted:
    def status(self, path: str) -> Status:
        found = os.stat(path)
        return Status(stat.S_ISDIR(found.st_mode), found.st_mtime)

    def listdir(self, path: str) -> list[str]:
        return os.listdir(path)

    def makedirs(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def read(self, path: str, start: int, size: int) -> bytes:
        with open(path, "rb") as file:
            if start:
                file.seek(start)
            return file.read(size)

    def writer(self, path: str) -> BinaryIO:
        return open(path, "wb")

    def write(self, path: str, data: bytes, scratch: str, durable: bool) -> None:
        draft = os.path.join(scratch, f".{os.path.basename(path)}.{uuid.uuid4().hex[:8]}.tmp")
        try:
            with open(draft, "wb") as file:
                file.write(data)
            if durable:
                self.sync(draft)
            os.replace(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.remove(draft)
            raise
        if durable:
            self.sync(os.path.dirname(path) or ".")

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
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        (shutil.rmtree if is_folder else os.remove)(path)


class ObjectStore:
    def status(self, path: str) -> Status:
        with file_layer() as gfile:
            found = gfile.stat(path)
        return Status(found.is_directory, found.mtime_nsec / 1e9)

    def listdir(self, path: str) -> list[str]:
        with file_layer() as gfile:
            return [name.rstrip("/") for name in gfile.listdir(path)]

    def makedirs(self, path: str) -> None:
        with file_layer() as gfile:
            gfile.makedirs(path)

    def read(self, path: str, start: int, size: int) -> bytes:
        with file_layer() as gfile, gfile.GFile(path, "rb") as file:
            if start:
                file.seek(start)
            if size >= 0:
                return bytes(file.read(size))
            # A plain read() stops at the length that it is told first, which may be a cached one.
            return b"".join(iter(lambda: file.read(_READ_BYTES), b""))

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[BinaryIO]:
        with file_layer() as gfile, gfile.GFile(path, "wb") as file:
            yield file

    def write(self, path: str, data: bytes, scratch: str, durable: bool) -> None:
        """An object shows only once its upload is complete."""
        with self.writer(path) as file:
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
            (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)


# A disk that is full or forbidden, a file that is absent or wrong, and a call that makes no sense.
_LASTING = {
    "NotFoundError": errno.ENOENT,
    "PermissionDeniedError": errno.EACCES,
    "UnauthenticatedError": errno.EACCES,
    "ResourceExhaustedError": errno.ENOSPC,
    "DataLossError": errno.EBADMSG,
    "OutOfRangeError": errno.EBADMSG,
    "InvalidArgumentError": errno.EINVAL,
    "UnimplementedError": errno.ENOSYS,
}
_NUMBERS = {os.strerror(number): number for number in errno.errorcode}


def as_os_error(error: Exception) -> OSError:
    """What TensorFlow met when it raised this OpError. Its message often ends in the C error."""
    text = str(getattr(error, "message", error)).split("[[")[0].strip().rpartition("\n")[2]
    named = _NUMBERS.get(text.rpartition("; ")[2])
    return OSError(named or _LASTING.get(type(error).__name__, errno.EIO), text)


@contextlib.contextmanager
def file_layer() -> Iterator[ModuleType]:
    """TensorFlow's file layer, raising the errors that local files would."""
    # On the command line, a URL may be the first thing to need TensorFlow.
    import_tensorflow()
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        raise as_os_error(error) from error


def is_local(path: str) -> bool:
    return "://" not in path


def of(path: str) -> FileSystem:
    return Mounted() if is_local(path) else ObjectStore()
