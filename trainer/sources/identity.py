"""Knows a data file by its contents, and reads them only when the file may have changed."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from trainer.base import storage
from trainer.sources.cache import entries
from trainer.sources.files import File

_READERS = 4


@dataclasses.dataclass(frozen=True)
class KnownFile:
    """`digest` is the SHA-256 of what the file at `path` held while it had this `stamp`."""

    path: str
    digest: str
    stamp: str


def identify(files: Sequence[File], known: Iterable[KnownFile]) -> list[KnownFile]:
    digests = {file.stamp: file.digest for file in known}

    def identified(file: File) -> KnownFile:
        path = os.path.abspath(file.path) if storage.is_local(file.path) else file.path
        return KnownFile(path, digests.get(file.stamp) or _digest(file), file.stamp)

    with ThreadPoolExecutor(_READERS, "digest") as pool:
        return list(pool.map(identified, files))


def _digest(file: File) -> str:
    """Each host remembers its own, since it may have a copy of the data with other stamps."""
    note = entries.note(file.stamp)
    if not (digest := storage.read_json(note, patient=False)):
        with file.open() as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
        with contextlib.suppress(OSError):
            storage.write_json(note, digest, durable=False)
    return str(digest)
