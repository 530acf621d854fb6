"""Turns files, folders, globs and lists of them into a list of files, local or remote."""

import contextlib
import dataclasses
import functools
import glob
import gzip
import hashlib
import io
import itertools
import logging
import lzma
import os
import re
import urllib.parse
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import xopen
from isal import isal_zlib

from trainer import storage
from trainer.errors import ConfigError, DataError, suggestion

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_log = logging.getLogger(__name__)

_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
DELTA_LOG = "_delta_log"
# What marks a folder as a table whose log says which of its files, and which rows, are live.
_LOGS = {
    DELTA_LOG: "a Delta Lake",
    ".hoodie": "a Hudi",
    "metadata/*.metadata.json": "an Iceberg",
    "snapshot/snapshot-*": "a Paimon",
}
BAD_PACKING = (
    *(EOFError, gzip.BadGzipFile, isal_zlib.error, lzma.LZMAError, zlib.error),
    xopen.zstd.ZstdError,
)


class Span(NamedTuple):
    """What to read of a file, in its reader's own unit. A Piece's span has its `position`.

    With `piece_bytes`, a reader marks a place to begin again about that often.
    """

    start: int = 0
    stop: int | None = None
    position: int | None = None
    piece_bytes: int | None = None

    def of(self, stream: BinaryIO) -> BinaryIO:
        """Cuts a stream down to this span of bytes."""
        stream.seek(self.start)
        return stream if self.stop is None else io.BytesIO(stream.read(self.stop - self.start))


WHOLE = Span()


@dataclasses.dataclass(frozen=True)
class File:
    """A data file. `identity` changes whenever the file does.

    `name` is its path below the one that the user gave, and `folders` has each NAME=VALUE in that.
    `dialect` has what an earlier reading of all of it has settled of how it is written.
    """

    path: str
    size: int
    identity: tuple[str | int, ...]
    folders: tuple[tuple[str, str], ...] = ()
    name: str = ""
    span: Span = WHOLE
    dialect: tuple[tuple[str, str], ...] = ()

    @property
    def target(self) -> str:
        """Its absolute path, once every link has been followed."""
        return str(self.identity[0])

    @property
    def is_link(self) -> bool:
        return storage.is_local(self.path) and os.path.islink(self.path)

    @property
    def modified(self) -> int:
        return 0 if isinstance(self.identity[2], str) else self.identity[2]  # S3 gives an ETag

    @functools.cached_property
    def stamp(self) -> str:
        return hashlib.blake2b(ascii(self.identity).encode(), digest_size=12).hexdigest()

    def head(self, size: int = 16) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """A seekable stream of the file's bytes. A failure to read it is a DataError."""
        try:
            if storage.is_local(self.path):
                # By descriptor, so that the stream has no name for `unpacked` to be misled by.
                with open(os.open(self.path, os.O_RDONLY), "rb") as stream:
                    yield stream
            else:
                with storage.open_remote(self.path, self.size, self.identity[2]) as stream:
                    yield stream
            # All but the time of a change of owner, mode or links.
            if (
                _file(self.path, storage.require_status(self.path)).identity[:3]
                != self.identity[:3]
            ):
                raise DataError(
                    f"{self.path} changed while it was in use. Run again once it is complete."
                )
        except OSError as error:
            raise DataError(
                f"Cannot read {self.path}: {error.strerror or error}. Check that the file is "
                "whole and that this user may read it."
            ) from None


def unpacked(stream: BinaryIO) -> BinaryIO:
    """The stream without any compression that its first bytes show. It may raise BAD_PACKING."""
    return xopen.xopen(stream, "rb", threads=0)


def is_packed(file: File) -> bool:
    with file.open() as stream, contextlib.suppress(*BAD_PACKING):
        head = stream.read(8)
        stream.seek(0)
        return unpacked(stream).read(8) != head
    return True


def patterns(name: str, value: Paths) -> tuple[str, ...]:
    """Validates a constructor's path argument, and opens nothing."""
    values: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(v, str | os.PathLike) and os.fspath(v) for v in values):
        raise ConfigError(f"{name} is {value!r}. Give a file, a folder, a glob or a list of them.")
    return tuple(os.fspath(v) for v in values)


def find(
    paths: Sequence[str],
    suffixes: Sequence[str] = (),
    *,
    required: bool = True,
    exclude: Sequence[str] = (),
) -> list[File]:
    """The files that `paths` name, each once, sorted by name within a folder or a glob.

    A folder gives every file below it except names that start with "." or "_". When some of
    those end in one of `suffixes`, compressed or not, it gives only these. Empty files are
    left out, and so are those that a glob in `exclude` matches. Unless they are `required`, files
    may come and go, and there may be none.
    """
    found: dict[tuple[str | int, ...], File] = {}
    for pattern in paths:
        try:
            files = _expand(pattern, suffixes, required)
        except OSError as error:
            raise DataError(
                f"Cannot read {error.filename or pattern}: {error.strerror or error}. Check the "
                "path and its permissions."
            ) from None
        if required and not any(file.size for file in files):
            raise no_rows(files[0].path)
        for file in files:
            earlier = found.get(file.identity)
            if file.size and (earlier is None or (earlier.is_link and not file.is_link)):
                found.pop(file.identity, None)
                found[file.identity] = file
    roots = [_parts(os.path.expanduser(pattern)) for pattern in paths]
    levels = zip(*roots, *(_parts(file.path)[:-1] for file in found.values()), strict=False)
    top = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    named = (
        dataclasses.replace(
            f, folders=named_folders(f.path, top), name="/".join(_parts(f.path)[top:])
        )
        for f in found.values()
    )
    kept = [file for file in named if not is_matched(file, exclude)]
    if required and not kept:
        raise DataError(f"The setting exclude, {list(exclude)}, leaves no data file. Narrow it.")
    return kept


def at(folder: str, name: str) -> File:
    """The file with this very name below a folder. It raises OSError."""
    path = os.path.join(folder, name)
    folders = named_folders(path, len(_parts(folder)))
    return dataclasses.replace(
        _file(path, storage.require_status(path)), name=name, folders=folders
    )


def is_matched(file: File, globs: Sequence[str]) -> bool:
    """Whether a glob, or a name as it is, matches a file or a folder of it below the given path."""
    if not globs:
        return False
    path = PurePosixPath(absolute(file.path))
    # A link to a file that is left out must not bring it back.
    places = [path, PurePosixPath(file.target), *path.parents[: file.name.count("/")]]
    for given in globs:
        whole = absolute(given) if given.startswith(("./", "../")) else given
        forms = (whole, glob.escape(whole))
        if any(place.match(form) for place in places for form in forms):
            return True
    return False


def refuse_logged_tables(files: Sequence[File]) -> None:
    """Refuses the files of a Delta Lake or similar table, which also hold deleted rows."""
    paths = (path for file in files for path in (file.path, file.target))
    binary = (path for path in paths if path.lower().endswith((".parquet", ".orc", ".avro")))
    seen: set[str] = set()
    for folder in {os.path.dirname(absolute(path)) for path in binary}:
        while folder not in seen and folder.strip("/") and not folder.endswith(":"):
            seen.add(folder)
            for log, kind in _LOGS.items():
                if _has_any(folder, log):
                    remedy = "Write its live rows to Parquet files of their own."
                    if log == DELTA_LOG:
                        remedy = "Give TableSource just that folder, to read its live rows."
                    raise DataError(
                        f"{folder} is {kind} table, whose files also hold rows that have been "
                        f"deleted or replaced. {remedy}"
                    )
            folder = os.path.dirname(folder)


def _has_any(folder: str, pattern: str) -> bool:
    # The folders above a table's own may be forbidden.
    with contextlib.suppress(OSError):
        return bool(storage.find(f"{folder}/{pattern}"))
    return False


def has_suffix(path: str, suffixes: Sequence[str]) -> bool:
    return path.lower().endswith(
        tuple(s + packed for s in suffixes for packed in ("", *_COMPRESSED))
    )


def some(names: Sequence[str], shown: int = 5) -> str:
    """The first few names, and how many others there are."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def natural(name: str) -> list[str | int]:
    """A key that sorts day-9 before day-10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def absolute(path: str) -> str:
    return os.path.abspath(path) if storage.is_local(path) else path.rstrip("/")


def named_folders(path: str, depth: int = 0) -> tuple[tuple[str, str], ...]:
    """Spark and Hive keep a column that the files are split by in the folders' names."""
    matches = (re.fullmatch(r"(\w+)=(.*)", name) for name in _parts(path)[depth:-1])
    return tuple((match[1], urllib.parse.unquote(match[2])) for match in matches if match)


class NoRows(DataError):
    """A file has no rows. It is skipped if there are others."""


def no_rows(path: str) -> NoRows:
    return NoRows(f"{path} has no rows. Write it again, or leave it out of the data's path.")


def _parts(path: str) -> list[str]:
    return absolute(path).split("/")


def _expand(pattern: str, suffixes: Sequence[str], required: bool) -> list[File]:
    pattern = os.path.expanduser(pattern)
    parts = [part.strip() for part in pattern.split(",") if part.strip()]
    is_list = "," in pattern and bool(parts)
    # A name that exists is literal, whatever commas it holds. A store may refuse a list as a name.
    matches = {}
    with contextlib.suppress(OSError) if is_list else contextlib.nullcontext():
        matches = storage.find(pattern)
    if is_list and not matches:
        return [file for part in parts for file in _expand(part, suffixes, required)]
    files = []
    for found in matches.values():
        for path in _preferred(list(found), suffixes):
            status = found[path]
            if status or required:
                files.append(_file(path, status or storage.require_status(path)))
    if required and not files:
        folder, name = os.path.split(pattern)
        is_misspelt = not matches and storage.is_local(pattern)
        nearest = suggestion(name, storage.listdir(folder or ".")) if is_misspelt else ""
        raise DataError(
            f"No data file matches {pattern!r}. Give a file, a folder or a glob that every "
            f"task can read.{nearest}"
        )
    return files


def _preferred(paths: list[str], suffixes: Sequence[str]) -> list[str]:
    wanted = [path for path in paths if has_suffix(path, suffixes)] or paths
    if len(wanted) < len(paths):
        _name_left_out(tuple(path for path in paths if not has_suffix(path, suffixes)))
    return wanted


@functools.lru_cache(16)
def _name_left_out(paths: tuple[str, ...]) -> None:
    """Logs them once, though a job that follows a folder looks again and again."""
    _log.info("Not taken for data, by their suffix: %s.", some(paths))


def _file(path: str, status: storage.Status) -> File:
    if status.is_special:
        raise DataError(f"{path} is a pipe or a device. Save the data to a file and give that.")
    if not storage.is_local(path):
        return File(path, status.size, (path, status.size, status.version))
    identity = (os.path.realpath(path), status.size, status.version, status.changed)
    return File(path, status.size, identity)
