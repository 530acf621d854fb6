"""Knows a data file by its contents, and reads them only when the file may have changed."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from trainer.base import storage
from trainer.errors import DataError
from trainer.sources.cache import entries
from trainer.sources.files import File

_READERS = 4
REMEDY = (
    "Restore it, or use another --train_dir or --start_new_model. Trainer.warm_start can carry "
    "the weights into a new run."
)


@dataclasses.dataclass(frozen=True)
class KnownFile:
    """`digest` is the SHA-256 of what the file at `path` held while it had this `stamp`.

    Any folders that give its rows a column follow that, each after a slash.
    """

    path: str
    digest: str
    stamp: str


def identify(files: Sequence[File], known: Iterable[KnownFile]) -> list[KnownFile]:
    digests = {file.stamp: file.digest.partition("/")[0] for file in known}

    def identified(file: File) -> KnownFile:
        path = os.path.abspath(file.path) if storage.is_local(file.path) else file.path
        parts = [digests.get(file.stamp) or _digest(file), *map("=".join, file.folders)]
        return KnownFile(path, "/".join(parts), file.stamp)

    with ThreadPoolExecutor(_READERS, "digest") as pool:
        return list(pool.map(identified, files))


def same_files(
    found: list[File] | None, known: Sequence[KnownFile] | None
) -> tuple[list[File] | None, list[KnownFile] | None]:
    """The files found and what they hold, in the order of any that are `known`, by contents."""
    if found is None:
        return None, None
    present = identify(found, known or ())
    if known is None:
        return found, present
    places = {file.digest: index for index, file in enumerate(present)}
    digests = {file.digest for file in known}
    new = [file for file in present if file.digest not in digests]
    for lost in (file for file in known if file.digest not in places):
        # A folder may have been moved too.
        alike = [f.path for f in new if os.path.basename(f.path) == os.path.basename(lost.path)]
        path = lost.path if lost.path in alike or not alike else alike[0]
        raise DataError(
            f"{path} {'has changed' if alike else 'has left the training data'} since the run "
            f"began, so its place in the rows is lost. {REMEDY}"
        )
    if new:
        raise DataError(f"{new[0].path} was not among the files that the run began with. {REMEDY}")
    order = [places[file.digest] for file in known]
    return [found[index] for index in order], [present[index] for index in order]


def _digest(file: File) -> str:
    """Each host remembers its own, since it may have a copy of the data with other stamps."""
    note = entries.note(file.stamp)
    if not (digest := storage.read_json(note, patient=False)):
        with file.open() as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
        with contextlib.suppress(OSError):
            storage.write_json(note, digest, durable=False)
    return str(digest)
