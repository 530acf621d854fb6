"""Publishes exports as numbered folders, of which a model server loads the highest.

An export is written in a hidden draft, which is then renamed. A bucket cannot rename a folder, so
there the files of the finished draft move one by one, saved_model.pb last. A server that looks in
between fails to load the version, and tries again later. A move that is cut short is completed by
the next export.
"""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Iterator

from trainer import storage

# The first file to be written.
SCHEMA_FILE = os.path.join("assets.extra", "schema.json")
_DRAFT_PREFIX = ".draft-"
_DRAFT = re.compile(r"\.draft-(\d+)-\w+")
_ABANDONED_SECS = 3600


@contextlib.contextmanager
def new_version(root: str) -> Iterator[tuple[str, str]]:
    """The folder to write in, and the folder that the export has once the block has ended."""
    names = storage.listdir(root)
    # Each draft that has a number, and that number.
    drafts = {match[0]: match[1] for match in map(_DRAFT.fullmatch, names) if match}
    for name in (name for name in names if name.startswith(_DRAFT_PREFIX)):
        earlier = os.path.join(root, name)
        if name in drafts and _is_partial(os.path.join(root, drafts[name])):
            storage.rename(earlier, os.path.join(root, drafts[name]))
        elif _age(earlier) > _ABANDONED_SECS:
            storage.remove(earlier)
    taken = [*filter(str.isdecimal, names), *drafts.values()]
    # The clock keeps numbers rising for a server even after the run has been started over.
    number = max([int(time.time()), *(int(each) + 1 for each in taken)])
    version = os.path.join(root, str(number))
    draft = os.path.join(root, f"{_DRAFT_PREFIX}{number}-{uuid.uuid4().hex[:8]}")
    try:
        storage.makedirs(root)
        yield draft, version
        for folder, _, files in os.walk(draft):
            for name in [*files, "."]:
                storage.sync(os.path.join(folder, name))
        storage.rename(draft, version)
    except BaseException:
        if _is_partial(version):
            storage.remove(version)
        storage.remove(draft)
        raise


def _is_partial(version: str) -> bool:
    """Whether a move into this folder was cut short."""
    return storage.exists(version) and "saved_model.pb" not in storage.listdir(version)


def _age(draft: str) -> float:
    """Seconds since a draft was begun. In a bucket, only its files have a time."""
    schema = os.path.join(draft, SCHEMA_FILE)
    return storage.age(schema if storage.exists(schema) else draft, beside=draft)
