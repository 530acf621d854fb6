"""What the trainer needs of a file system, and the errors that one may raise.

local.py, gfile.py and s3.py implement it. Other packages use the functions of `trainer.storage`,
which choose one by the path, retry it and obey the fence.

Every failure is an OSError, of the class and number that a local file would give.
"""

import errno
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    import tensorflow as tf

T = TypeVar("T")
R = TypeVar("R")
REQUESTS_AT_ONCE = 16
# The errors which mean that the storage is away, so that the call is worth repeating.
TRANSIENT = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN),
    *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTDOWN),
    *(errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}


class Status(NamedTuple):
    """A file's or a folder's metadata. A folder in a bucket has no time."""

    is_folder: bool
    size: int = 0
    modified: float = 0.0  # in seconds, by the storage's clock
    version: int | str = 0  # the ETag on S3, and elsewhere that time in nanoseconds
    # Only on a disk: when its contents or attributes last changed, and whether it is no plain file.
    changed: int = 0
    is_special: bool = False


# Files by their paths, in order. One that is listed but cannot be found has no status.
Files = dict[str, Status | None]


class FileSystem(Protocol):
    """Files and folders, by their whole paths. Any call but `append` may safely be repeated."""

    def status(self, path: str) -> Status: ...

    def listdir(self, path: str) -> list[str]: ...

    def walk(self, folder: str) -> Files:
        """Every file below a folder, leaving out hidden files and folders."""

    def glob(self, pattern: str) -> dict[str, Files]:
        """Each match of a pattern, in order, with the file that it is or the files below it."""

    def read(self, path: str, start: int, size: int, version: int | str | None = None) -> bytes:
        """Reads `size` bytes, or to the end for -1.

        A store that can tell raises FileExistsError if the file is no longer of this `version`.
        """

    def makedirs(self, path: str) -> None: ...

    def write(self, path: str, data: bytes, scratch: str, durable: bool) -> None:
        """Makes a file appear whole or not at all. A draft may be made in the folder `scratch`."""

    def writer(self, path: str) -> AbstractContextManager[BinaryIO]:
        """A stream for a file of any size, which appears only if the block ends well."""

    def append(self, path: str, data: bytes) -> None:
        """Adds to a file. A bucket uploads all of it again."""

    def sync(self, path: str) -> None: ...

    def rename(self, source: str, target: str) -> None: ...

    def copy(self, source: str, target: str) -> None: ...

    def remove(self, path: str) -> None:
        """Removes a file or a whole folder."""


def is_local(path: str) -> bool:
    return "://" not in path


def is_on_s3(path: str) -> bool:
    return path.startswith("s3://")


def for_each(place: str, action: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Does something at a place for each item. At a URL, which is slow to answer, all at once."""
    if is_local(place) or len(items) < 2:
        return [action(item) for item in items]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "storage") as pool:
        return list(pool.map(action, items))


def is_hidden(name: str) -> bool:
    """Whether a name is like those that programs give their own files, such as _SUCCESS."""
    return name.startswith((".", "_"))


def walk_by_folders(files: FileSystem, folder: str) -> Files:
    """`walk`, for a file system that lists one folder at a time."""
    try:
        names = sorted(files.listdir(folder))
    except FileNotFoundError:
        return {}
    found: Files = {}
    for name in names:
        if not is_hidden(name):
            found |= _files_at(files, os.path.join(folder, name))
    return found


def walk_matches(files: FileSystem, pattern: str, matches: Iterable[str]) -> dict[str, Files]:
    """`glob`, for a file system whose own gives only paths. Only `_*` matches `_x`."""
    if not is_hidden(os.path.basename(pattern)):
        matches = [path for path in matches if not is_hidden(os.path.basename(path))]
    return {path: _files_at(files, path) for path in sorted(matches)}


def _files_at(files: FileSystem, path: str) -> Files:
    try:
        status = files.status(path)
    except FileNotFoundError:
        return {path: None}
    return walk_by_folders(files, path) if status.is_folder else {path: status}


def as_os_error(error: "tf.errors.OpError") -> OSError:
    """Translates TensorFlow's error about a file, by its class. Any class not named here is EIO."""
    import tensorflow as tf

    numbers = {
        tf.errors.NotFoundError: errno.ENOENT,
        tf.errors.AlreadyExistsError: errno.EEXIST,
        tf.errors.PermissionDeniedError: errno.EACCES,
        tf.errors.UnauthenticatedError: errno.EACCES,
        tf.errors.ResourceExhaustedError: errno.ENOSPC,
        tf.errors.DataLossError: errno.EBADMSG,
        tf.errors.OutOfRangeError: errno.EBADMSG,
        tf.errors.InvalidArgumentError: errno.EINVAL,
        tf.errors.UnimplementedError: errno.ENOSYS,
    }
    # An op's message has a traceback before the cause, and the op's name after it.
    cause = error.message.split("[[")[0].strip().rpartition("\n")[2]
    return OSError(numbers.get(type(error), errno.EIO), cause)
