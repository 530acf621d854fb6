"""Lets TensorFlow's ops save and restore on S3, by way of the disk of the task that runs them.

A bundle is uploaded as soon as it is written, and only the files that hold the wanted rows are
downloaded. So a task needs room for a few pieces, however large its tables are.
"""

import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.base import tf_private
from trainer.base.calls import Call
from trainer.checkpoints.index import Index
from trainer.errors import ConfigError, StorageOutage, TrainerError
from trainer.storage import links, staging

# A tensor's name, and the start and the stop of some of its rows.
Wanted: TypeAlias = tuple[str, int, int]
_STEM = "bundle"
_KEPT_BYTES = 256 << 20
_ABANDONED_SECS = 3600.0


class RemoteBundle:
    """A checkpoint on S3, as it was when this was made."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.index = Index(storage.read_bytes(f"{prefix}.index"))

    def fetch(self, wanted: Sequence[Wanted], folder: str) -> str:
        """Returns the prefix of a copy in a staging folder, from which these rows can be read."""
        prefix = os.path.join(folder, _STEM)
        staging.write(f"{prefix}.index", self.index.content)
        needs = (self.index.suffixes(name, range(start, stop)) for name, start, stop in wanted)
        for suffix in set().union(*needs):
            _downloads.link(self._prefix + suffix, self.index.digest, prefix + suffix)
        return prefix


class _Downloads:
    """The data files that were fetched last. A reader has links, so any may go at any time."""

    def __init__(self) -> None:
        self._paths: dict[tuple[str, int], str] = {}
        self._lock = threading.Lock()

    def link(self, url: str, digest: int, target: str) -> None:
        with self._lock:
            if (url, digest) in self._paths:
                self._paths[url, digest] = path = self._paths.pop((url, digest))
                os.link(path, target)
                return
        staging.download(url, target)
        with self._lock:
            if (url, digest) not in self._paths:
                self._paths[url, digest] = os.path.join(staging.new_folder(), _STEM)
                os.link(target, self._paths[url, digest])
            # Small files count for something too, so that they are few.
            sizes = [max(os.path.getsize(path), 1 << 20) for path in self._paths.values()]
            while sum(sizes) > _KEPT_BYTES and len(sizes) > 1:
                staging.discard(os.path.dirname(self._paths.pop(next(iter(self._paths)))))
                del sizes[0]


_downloads = _Downloads()


def merge(
    folder: str, bundles: Sequence[str], target: str, run: Callable[[list[str], str], None]
) -> list[str]:
    """Makes a folder's bundles one checkpoint at the prefix `target`, and returns its files' names.

    `run` merges local bundles. It only renames their data files, so here each is a stand-in that
    holds the real one's URL.
    """
    parent, stem = os.path.split(target)
    with staging.folder() as local:

        def stand_in(name: str) -> str:
            prefix, data = os.path.join(local, name), ".data-00000-of-00001"
            staging.download(f"{folder}/{name}.index", f"{prefix}.index")
            staging.write(prefix + data, f"{folder}/{name}{data}".encode())
            return prefix

        def copy(name: str) -> None:
            storage.copy(storage.read_bytes(os.path.join(local, name)).decode(), f"{parent}/{name}")

        run(storage.for_each(folder, stand_in, bundles), os.path.join(local, stem))
        *data, index = [name for name in storage.listdir(local) if name.startswith(stem)]
        storage.for_each(folder, copy, data)
        storage.write_bytes(f"{parent}/{index}", storage.read_bytes(os.path.join(local, index)))
    return [*data, index]


class TaskFiles:
    """Gives one task's ops prefixes that they can open, wherever a checkpoint is.

    The task is this one, or the ps on whose device it is built if that `is_remote`.
    """

    def __init__(self, *, is_remote: bool = False) -> None:
        self._call: Call | None = None
        if is_remote:
            order = tf.compat.v1.placeholder(tf.string, [])
            self._call = Call([_carry_out_there(order)], [order])

    @contextlib.contextmanager
    def writing(self, prefix: str) -> Iterator[str]:
        if not storage.is_on_s3(prefix):
            yield prefix
            return
        parent, name = os.path.split(prefix)
        folder = self._order("begin")
        yield os.path.join(folder, name)
        self._order("upload", folder, parent)

    @contextlib.contextmanager
    def reading(self, prefix: str, digest: int, wanted: Sequence[Wanted]) -> Iterator[str]:
        if not storage.is_on_s3(prefix):
            yield links.plain_prefix(prefix)
            return
        local = self._order("fetch", prefix, digest, wanted)
        yield local
        self._order("discard", os.path.dirname(local))

    def _order(self, *order: object) -> str:
        text = json.dumps(order).encode()
        match json.loads(bytes(self._call(text)[0]) if self._call else _carry_out(text)):
            case {"errno": number, "cause": cause}:
                raise OSError(number, cause)
            case {"exit_code": code, "cause": cause}:
                raise (StorageOutage if code == StorageOutage.exit_code else ConfigError)(cause)
            case answer:
                return str(answer)


# When each folder was begun that is yet to be discarded. A master may die before it says so.
_begun: dict[str, float] = {}


def _carry_out(order: bytes | np.ndarray) -> bytes:
    """Does what a TaskFiles asks. An error is in the answer, since an op would lose its class."""
    answer: object = ""
    try:
        match json.loads(np.asarray(order, object).item()):
            case ["begin"]:
                answer = _begin()
            case ["fetch", prefix, digest, wanted]:
                answer = _remote_bundle(prefix, digest).fetch(wanted, _begin())
            case ["upload", folder, url]:
                staging.upload_tree(folder, url)
                _discard(folder)
            case ["discard", folder]:
                _discard(folder)
    except OSError as error:
        answer = {"errno": error.errno, "cause": error.strerror}
    except TrainerError as error:
        answer = {"exit_code": error.exit_code, "cause": str(error)}
    return json.dumps(answer).encode()


_carry_out_there = tf_private.function_of_every_task("trainer_task_files", _carry_out)


def _begin() -> str:
    for folder, began in list(_begun.items()):
        if time.monotonic() > began + _ABANDONED_SECS:
            _discard(folder)
    folder = staging.new_folder()
    _begun[folder] = time.monotonic()
    return folder


def _discard(folder: str) -> None:
    if _begun.pop(folder, None):
        staging.discard(folder)


@functools.lru_cache(4)
def _remote_bundle(prefix: str, digest: int) -> RemoteBundle:
    """A checkpoint that has been written again under one name has another `digest`."""
    return RemoteBundle(prefix)
