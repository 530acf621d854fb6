"""Data files on S3 and stores like it, through pyarrow and the usual AWS_* variables."""

import errno
import fnmatch
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from trainer import storage

if TYPE_CHECKING:
    from pyarrow import fs

T = TypeVar("T")
SCHEME = "s3://"
_PASSING = re.compile("NETWORK_CONNECTION|SLOW_DOWN|INTERNAL_FAILURE|UNAVAILABLE|REQUEST_TIMEOUT")


class Object(NamedTuple):
    """`below` is its path below the folder that a pattern matched, and empty if it matched."""

    path: str
    size: int
    modified: int  # nanoseconds, cut to whole seconds since only a listing has more
    below: str = ""


def status(path: str) -> Object:
    info = _retried(path, lambda: _client().get_file_info(_key(path)))
    if not info.is_file:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return _described(info)


def matches(pattern: str) -> list[Object]:
    """What a name or a glob matches, and all below it, from one listing."""
    from pyarrow import fs

    key = _key(pattern)
    info = _retried(pattern, lambda: _client().get_file_info(key))
    if info.is_file:
        return [_described(info)]
    names = key.split("/")
    wild = (i for i, name in enumerate(names) if i and re.search(r"[*?[]", name))
    depth = len(names) if info.type == fs.FileType.Directory else next(wild, len(names))
    selector = fs.FileSelector("/".join(names[:depth]), allow_not_found=True, recursive=True)
    found = []
    for each in _retried(pattern, lambda: _client().get_file_info(selector)):
        below = _below(each.path.split("/")[depth:], names[depth:]) if each.is_file else None
        if below is not None:
            found.append(_described(each)._replace(below="/".join(below)))
    return sorted(found, key=lambda each: each.path.split("/"))


def reader(path: str) -> Callable[[int, int], bytes]:
    """It reads so many bytes from a place."""
    file = _retried(path, lambda: _client().open_input_file(_key(path)))
    return lambda start, size: _retried(path, lambda: bytes(file.read_at(size, start)))


def _below(names: Sequence[str], globs: Sequence[str]) -> Sequence[str] | None:
    """The names that are left once the globs have matched. Only "_*" matches "_x"."""
    if not (globs and names):
        return None if globs else names
    is_hidden = names[0].startswith(("_", ".")) and not globs[0].startswith(("_", "."))
    if globs[0] == "**":
        rest = _below(names, globs[1:])
        return _below(names[1:], globs) if rest is None and not is_hidden else rest
    is_match = fnmatch.fnmatchcase(names[0], globs[0]) and not is_hidden
    return _below(names[1:], globs[1:]) if is_match else None


def _key(path: str) -> str:
    return path.removeprefix(SCHEME).rstrip("/")


def _described(info: "fs.FileInfo") -> Object:
    return Object(SCHEME + info.path, info.size, info.mtime_ns // 10**9 * 10**9)


def _client() -> "fs.S3FileSystem":
    get = os.environ.get
    endpoint = get("AWS_ENDPOINT_URL_S3") or get("AWS_ENDPOINT_URL")
    return _connect(endpoint, get("AWS_REGION") or get("AWS_DEFAULT_REGION"))


@functools.cache
def _connect(endpoint: str | None, region: str | None) -> "fs.S3FileSystem":
    from pyarrow import fs

    return fs.S3FileSystem(
        endpoint_override=endpoint, region=region, connect_timeout=10, request_timeout=30
    )


def _retried(path: str, action: Callable[[], T]) -> T:
    def attempt() -> T:
        try:
            return action()
        except FileNotFoundError:
            raise
        except (OSError, ValueError) as error:
            number = errno.EIO if _PASSING.search(str(error)) else errno.EACCES
            advice = "See also AWS_ACCESS_KEY_ID, AWS_REGION and AWS_ENDPOINT_URL"
            raise OSError(number, f"{str(error).rstrip('. ')}. {advice}") from None

    return storage.retried(path, attempt)
