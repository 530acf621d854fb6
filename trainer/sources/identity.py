"""Knows a data file by its contents, and reads them only when the file may have changed."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from trainer import storage
from trainer.errors import DataError
from trainer.sources.cache import directory
from trainer.sources.files import File, absolute, find, is_matched

_READERS = 4
REMEDY = (
    "Restore it, or use another --train_dir or --start_new_model. Trainer.warm_start can carry "
    "the weights into a new run."
)


@dataclasses.dataclass(frozen=True)
class KnownFile:
    """A file and its contents. `digest` is their SHA-256 while it had this `stamp`.

    Any folders that give its rows a column follow that, each after a slash. `row_digest` is the
    same for the same rows in any format and order. Only a file that was decoded whole has one.
    """

    path: str
    digest: str
    stamp: str
    row_digest: int | None = None

    @property
    def bytes_digest(self) -> str:
        return self.digest.partition("/")[0]

    @property
    def contents(self) -> list[str | int]:
        """Its digests. A file that shares either is a copy of it."""
        return [self.digest] if self.row_digest is None else [self.digest, self.row_digest]

    def is_matched(self, globs: Sequence[str]) -> bool:
        """Whether a glob, or a name as it is, matches it or any folder above it."""
        return is_matched(File(self.path, 0, (self.path,), name=self.path), globs)


class Gone(DataError):
    """No file has the contents that a run took."""


def identify(files: Sequence[File]) -> list[KnownFile]:
    def identified(file: File) -> KnownFile:
        parts = [_digest(file), *map("=".join, file.folders)]
        return KnownFile(file.target, "/".join(parts), file.stamp)

    with ThreadPoolExecutor(_READERS, "digest") as pool:
        return list(pool.map(identified, files))


class FileLocator:
    """Finds the files that a run has taken. It lists them again only when one is not in place."""

    def __init__(self) -> None:
        self._found: dict[str, File] = {}  # by stamp

    def remember(self, files: Sequence[File]) -> None:
        self._found = {file.stamp: file for file in files}

    def find(self, known: Sequence[KnownFile], list_files: Callable[..., list[File]]) -> list[File]:
        if all(file.stamp in self._found for file in known):
            return [self._found[file.stamp] for file in known]
        found = list_files(required=False)
        self.remember(found)
        return _locate(known, found)


def _locate(known: Sequence[KnownFile], found: Sequence[File]) -> list[File]:
    """The file among those `found` that holds each one's contents, wherever it has moved."""
    stamps, digests = {file.stamp: file for file in found}, {file.digest for file in known}
    places = {file.digest: stamps[file.stamp] for file in known if file.stamp in stamps}
    paths = {file.path for file in known if file.digest not in places}
    names = set(map(os.path.basename, paths))
    here = [file for file in found if paths and {file.target, absolute(file.path)} & paths]
    if any(file.target != absolute(file.path) for file in found if paths):
        # A link may have been pointed elsewhere, and its earlier target still be there.
        here += find(sorted(paths - {file.target for file in here}), required=False)
    alike = [file for file in found if names and os.path.basename(file.path) in names]
    for likely in (here, alike, found):
        if digests - places.keys():
            pairs = zip(identify(likely), likely, strict=True)
            places = {own.digest: file for own, file in pairs if own.digest in digests} | places
    for lost in (file for file in known if file.digest not in places):
        paths = {absolute(file.path) for file in alike if file not in places.values()}
        name = os.path.basename(lost.path)
        # Its folder may have been moved too.
        moved = [path for path in paths if os.path.basename(path) == name]
        if lost.path in paths or len(moved) == 1:
            path = lost.path if lost.path in paths else moved[0]
            raise Gone(f"{path} has changed since the run took it, and is still needed. {REMEDY}")
        raise Gone(f"{lost.path} has left the training data, which still needs it. {REMEDY}")
    return [stamps.get(file.stamp) or places[file.digest] for file in known]


def is_unchanged(file: KnownFile) -> bool:
    """Whether it is still in its place, as the run took it."""
    return any(found.stamp == file.stamp for found in find([file.path], required=False))


def is_in_place(file: KnownFile) -> bool:
    """Whether its path still has its contents."""
    found = find([file.path], required=False)
    return any(f.stamp == file.stamp or _digest(f) == file.bytes_digest for f in found)


def _digest(file: File) -> str:
    """Hashes a file. Each host remembers its own, since its copy has another stamp."""
    note = directory.note_path(file.stamp)
    digest = storage.read_json(note, patient=False)
    if not digest:
        with file.open() as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
        with contextlib.suppress(OSError):
            storage.write_json(note, digest, durable=False)
    return str(digest)
