"""Reads and writes TensorFlow's checkpoint files, which it calls bundles, a slice at a time."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.base.graphs import ConfigProto, Session, without_gpus
from trainer.checkpoints import on_s3
from trainer.checkpoints.index import digest_of
from trainer.errors import ConfigError, StorageOutage
from trainer.storage import file_systems, links, staging

v1 = tf.compat.v1
DRAFT_PREFIX = ".saving-"
SLICE_BYTES = 64 << 20
# A slice that starts on a multiple of this shares memory with the tensor that it is cut from.
ALIGNMENT = 32
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    """A tensor's name, shape and type, without its values."""

    name: str
    shape: tuple[int, ...]
    dtype: tf.DType

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.size)

    def describe(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    def slices(self, rows: range | None = None) -> list["Slice"]:
        """Cuts the tensor, or some of its rows, into slices that are small enough for memory."""
        if rows is None:
            if self.bytes <= SLICE_BYTES:
                return [self.whole()]
            rows = self.whole().rows
        row_bytes = max(math.prod(self.shape[1:]) * self.dtype.size, 1)
        count = max((SLICE_BYTES // row_bytes - 1) // ALIGNMENT, 1) * ALIGNMENT
        return [Slice(self, rows[start : start + count]) for start in range(0, len(rows), count)]

    def with_rows(self, count: int) -> "TensorInfo":
        return TensorInfo(self.name, (count, *self.shape[1:]), self.dtype)

    def whole(self) -> "Slice":
        return Slice(self, range(self.shape[0] if self.shape else 0))


class Slice(NamedTuple):
    """Consecutive rows of a tensor. A scalar has none, and its one slice is all of it."""

    tensor: TensorInfo
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.tensor.shape[1:]) if self.tensor.shape else ()

    @property
    def is_whole(self) -> bool:
        return self.shape == self.tensor.shape

    @property
    def spec(self) -> str:
        """The rows, in the notation of SaveV2 and RestoreV2."""
        if self.is_whole:
            return ""
        shape = self.tensor.shape
        rest = ":-" * (len(shape) - 1)
        return f"{' '.join(map(str, shape))} {self.rows.start},{len(self.rows)}{rest}"

    @property
    def wanted(self) -> on_s3.Wanted:
        return self.tensor.name, self.rows.start, self.rows.stop

    def named(self, name: str) -> "Slice":
        return Slice(TensorInfo(name, self.tensor.shape, self.tensor.dtype), self.rows)


# A slice and its values.
Entry: TypeAlias = tuple[Slice, np.ndarray]


def integers(name: str, values: int | Sequence[int] | np.ndarray) -> Entry:
    """An entry for a whole tensor of int64."""
    array = np.asarray(values, np.int64)
    return TensorInfo(name, array.shape, tf.int64).whole(), array


def addresses(slices: Sequence[Slice]) -> tuple[list[str], list[str]]:
    """The `tensor_names` and the `shape_and_slices` that SaveV2 and RestoreV2 take."""
    return [each.tensor.name for each in slices], [each.spec for each in slices]


class Reader:
    """Reads any checkpoint, TensorFlow 1's included. Reading a tensor checks its checksum."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self._remote = on_s3.RemoteBundle(prefix) if storage.is_on_s3(prefix) else None
        with self._opened() as local:
            self._reader = v1.train.NewCheckpointReader(local)

    @property
    def digest(self) -> int:
        """Of the index, which has every checksum."""
        remote = self._remote
        return (
            remote.index.digest if remote else digest_of(storage.read_bytes(f"{self.prefix}.index"))
        )

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        dtypes = self._reader.get_variable_to_dtype_map()
        shapes = self._reader.get_variable_to_shape_map()
        return {name: TensorInfo(name, tuple(shapes[name]), dtypes[name]) for name in shapes}

    def get(self, name: str) -> np.ndarray:
        if not self._remote:
            return np.asarray(self._reader.get_tensor(name))
        # A reader keeps its files open, and so on the disk.
        with self._opened((name, 0, 0)) as local:
            return np.asarray(v1.train.NewCheckpointReader(local).get_tensor(name))

    def read(self, wanted: Slice) -> np.ndarray:
        """Reads a slice, and outlasts a passing failure of the storage."""
        return on_files(os.path.dirname(self.prefix), lambda: self._read(wanted))

    def verify(self) -> None:
        """Reads every number, so that any damage raises."""
        for tensor in self.tensors.values():
            if tensor.dtype.is_numeric:
                for rows in tensor.slices():
                    self._read(rows)

    def _read(self, wanted: Slice) -> np.ndarray:
        if wanted.is_whole:
            return self.get(wanted.tensor.name)
        names, specs = addresses([wanted])
        with self._opened(wanted.wanted) as local, _file_session() as session:
            (values,) = tf.raw_ops.RestoreV2(
                prefix=local,
                tensor_names=names,
                shape_and_slices=specs,
                dtypes=[wanted.tensor.dtype],
            )
            return np.asarray(session.run(values))

    @contextlib.contextmanager
    def _opened(self, *wanted: on_s3.Wanted) -> Iterator[str]:
        """Gives a prefix from which TensorFlow can read these rows."""
        if self._remote:
            with staging.folder() as folder:
                yield self._remote.fetch(wanted, folder)
        else:
            yield links.plain_prefix(self.prefix)


class Draft:
    """A checkpoint that is being written: small bundles in a hidden folder, merged at the end."""

    def __init__(self, parent: str) -> None:
        self.parent = parent
        # TensorFlow makes a file's folder, and no more. So two deep, a draft that a successor has
        # cleared away cannot come back.
        self._name = os.path.join(DRAFT_PREFIX + uuid.uuid4().hex[:8], "bundles")
        self.folder = os.path.join(parent, self._name)
        self.tensor_names: set[str] = set()
        # Listing the folder would not do: what a ps has written may not show here yet.
        self._bundles: list[str] = []
        self._unwritten: list[Entry] = []
        self._unwritten_bytes = 0

    def add(self, entries: Iterable[Entry]) -> None:
        """Adds values that this task has in memory. Only a few are held at a time."""
        for rows, values in entries:
            self.tensor_names.add(rows.tensor.name)
            self._unwritten.append((rows, values))
            self._unwritten_bytes += values.nbytes
            if self._unwritten_bytes > SLICE_BYTES // 2:
                self._flush()

    def new_bundle(self, slices: Iterable[Slice]) -> str:
        """Returns the prefix at which any task may save these slices."""
        self.tensor_names.update(each.tensor.name for each in slices)
        self._bundles.append(f"{len(self._bundles):05d}")
        return self._prefix(self._bundles[-1])

    def merge(self, stem: str) -> list[str]:
        """Makes the bundles one checkpoint in `parent`, and returns the names of its files."""
        self._flush()
        if storage.is_on_s3(self.parent):
            target = os.path.join(self.parent, stem)
            return on_s3.merge(self.folder, self._bundles, target, self._merge)
        for name, suffix in itertools.product(self._bundles, (".index", ".data-00000-of-00001")):
            storage.sync(os.path.join(self.folder, name + suffix))
        self._merge([self._prefix(name) for name in self._bundles], self._prefix(stem))
        storage.sync(os.path.join(self.folder, f"{stem}.index"))
        # In this order the index comes last, and TensorFlow sees no checkpoint before it.
        names = [name for name in storage.listdir(self.folder) if name.startswith(stem)]
        for name in names:
            storage.rename(os.path.join(self.folder, name), os.path.join(self.parent, name))
        return names

    def _merge(self, prefixes: list[str], target: str) -> None:
        with _file_session() as session:
            merge = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=prefixes, destination_prefix=target, delete_old_dirs=False
            )
            try:
                on_files(self.parent, lambda: session.run(merge))
            except FileNotFoundError:
                # A merge renames the files, so one that was cut short cannot be repeated.
                raise StorageOutage(
                    f"{self.parent} failed while a checkpoint was completed. Restart this task."
                ) from None

    def _prefix(self, name: str) -> str:
        return os.path.join(links.plain(self.parent), self._name, name)

    def _flush(self) -> None:
        if not self._unwritten:
            return
        slices = [rows for rows, _ in self._unwritten]
        names, specs = addresses(slices)
        with (
            on_s3.TaskFiles().writing(self.new_bundle(slices)) as prefix,
            _file_session() as session,
        ):
            feed = {v1.placeholder(rows.tensor.dtype): values for rows, values in self._unwritten}
            save = tf.raw_ops.SaveV2(
                prefix=prefix,
                tensor_names=names,
                shape_and_slices=specs,
                tensors=list(feed),
            )
            on_files(self.parent, lambda: session.run(save, feed))
        self._unwritten, self._unwritten_bytes = [], 0


@contextlib.contextmanager
def draft(parent: str) -> Iterator[Draft]:
    """Gives a Draft in a folder, and clears away whatever is left of it afterwards."""
    made = Draft(parent)
    try:
        storage.makedirs(made.folder)
        yield made
    except OSError as error:
        raise ConfigError(
            f"A checkpoint could not be written in {parent}: {error.strerror or error}. "
            "Free some space or fix the permissions, then run again to resume from the last one."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            storage.remove(os.path.dirname(made.folder))


def on_files(folder: str, action: Callable[[], T]) -> T:
    """Runs ops that open files in a folder as `storage` would: errors are retried, or OSErrors."""

    def attempt() -> T:
        try:
            return action()
        except tf.errors.OpError as error:
            cause = file_systems.as_os_error(error)
            if not any(
                name in str(cause.strerror) for name in (folder, links.FOLDER, staging.PREFIX)
            ):
                raise
            raise cause from None

    return storage.retried(folder, attempt, is_there=True)


@contextlib.contextmanager
def _file_session() -> Iterator[Session]:
    """A session that only moves tensors between files and memory. Its graph is the default."""
    with tf.Graph().as_default(), v1.Session(config=without_gpus(ConfigProto())) as session:
        yield session
