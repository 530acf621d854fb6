"""Reads and writes TensorFlow checkpoint files a slice at a time."""

import contextlib
import dataclasses
import itertools
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.base.graphs import ConfigProto, Session, without_gpus
from trainer.errors import ConfigError, StorageOutage
from trainer.storage import file_systems, links

v1 = tf.compat.v1
DRAFT_PREFIX = ".saving-"
SLICE_BYTES = 64 << 20
# A slice that starts on a multiple of this shares memory with the tensor that it is cut from.
ALIGNMENT = 32
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: tf.DType

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.size)

    def describe(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    def slices(self, rows: range | None = None) -> list["Slice"]:
        """Cuts it, or some of its rows, into parts that are small enough to hold in memory."""
        if rows is None:
            rows = range(self.shape[0] if self.shape else 0)
            if self.bytes <= SLICE_BYTES:
                return [Slice(self, rows)]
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
        """As SaveV2 and RestoreV2 write it."""
        if self.is_whole:
            return ""
        shape = self.tensor.shape
        rest = ":-" * (len(shape) - 1)
        return f"{' '.join(map(str, shape))} {self.rows.start},{len(self.rows)}{rest}"

    def named(self, name: str) -> "Slice":
        return Slice(TensorInfo(name, self.tensor.shape, self.tensor.dtype), self.rows)


Entry = tuple[Slice, tf.Tensor | np.ndarray]


def number(name: str, value: int | Sequence[int]) -> Entry:
    array = np.array(value, np.int64)
    return TensorInfo(name, array.shape, tf.int64).whole(), array


class Reader:
    """Any checkpoint, TensorFlow 1's included. Reading a tensor checks its checksum."""

    def __init__(self, prefix: str, config: ConfigProto) -> None:
        self.prefix = prefix
        self._config = config
        self._reader = v1.train.NewCheckpointReader(links.plain_prefix(prefix))
        dtypes = self._reader.get_variable_to_dtype_map()
        self.tensors = {
            name: TensorInfo(name, tuple(shape), dtypes[name])
            for name, shape in self._reader.get_variable_to_shape_map().items()
        }

    def get(self, name: str) -> np.ndarray:
        return np.asarray(self._reader.get_tensor(name))

    def verify(self) -> None:
        """Reads every number, so that any damage raises."""
        for tensor in self.tensors.values():
            for rows in tensor.slices() if tensor.dtype.is_numeric else ():
                self.read(rows)

    def read(self, part: Slice) -> np.ndarray:
        if part.is_whole:
            return self.get(part.tensor.name)
        with _side_session(self._config) as session:
            return np.asarray(session.run(restore(links.plain_prefix(self.prefix), [part])[0]))


def on_files(folder: str, action: Callable[[], T]) -> T:
    """Runs ops that open files in a folder as `storage` would: errors are retried, or OSErrors."""

    def attempt() -> T:
        try:
            return action()
        except tf.errors.OpError as error:
            cause = file_systems.as_os_error(error)
            if not any(name in str(cause.strerror) for name in (folder, links.FOLDER)):
                raise
            raise cause from None

    return storage.retried(folder, attempt, is_there=True)


def restore(prefix: tf.Tensor | str, parts: Sequence[Slice]) -> list[tf.Tensor]:
    if not parts:
        return []
    dtypes = [part.tensor.dtype for part in parts]
    return list(tf.raw_ops.RestoreV2(prefix=prefix, dtypes=dtypes, **addresses(parts)))


def save(prefix: tf.Tensor | str, entries: Sequence[Entry]) -> tf.Operation:
    parts, values = zip(*entries, strict=True)
    return tf.raw_ops.SaveV2(prefix=prefix, tensors=list(values), **addresses(parts))


class Draft:
    """A hidden folder in `parent` for the parts of one checkpoint."""

    def __init__(self, parent: str) -> None:
        self.parent = parent
        # TensorFlow makes a file's folder, and no more. So two deep, a draft that a successor has
        # cleared away cannot come back.
        self._name = os.path.join(DRAFT_PREFIX + uuid.uuid4().hex[:8], "parts")
        self.folder = os.path.join(parent, self._name)
        # Listing the folder would not do: what a ps has written may not show here yet.
        self._parts: list[str] = []
        self.names: set[str] = set()

    def __len__(self) -> int:
        return len(self._parts)

    def new_part(self, parts: Iterable[Slice]) -> str:
        """A prefix to save these at."""
        self.names.update(part.tensor.name for part in parts)
        self._parts.append(f"part-{len(self._parts):05d}")
        return self._prefixes()[-1]

    def write(self, entries: Iterable[Entry], config: ConfigProto) -> None:
        """Writes arrays, holding few of them at a time."""
        held: list[Entry] = []
        for entry in entries:
            held.append(entry)
            if sum(value.nbytes for _, value in held) > SLICE_BYTES // 2:
                self._write_part(held, config)
                held = []
        if held:
            self._write_part(held, config)

    def merge(self, stem: str, config: ConfigProto) -> None:
        """Joins the parts in `parent`. The index, which makes a checkpoint real, appears last."""
        for part, suffix in itertools.product(self._parts, (".index", ".data-00000-of-00001")):
            storage.sync(os.path.join(self.folder, part + suffix))
        merged = os.path.join(links.plain(self.parent), self._name, stem)
        with _side_session(config) as session:
            merge = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=self._prefixes(),
                destination_prefix=merged,
                delete_old_dirs=False,
            )
            try:
                on_files(self.parent, lambda: session.run(merge))
            except FileNotFoundError:
                # It renames the parts, so one that was cut short cannot be repeated.
                raise StorageOutage(
                    f"{self.parent} failed while a checkpoint was completed. Restart this task."
                ) from None
        storage.sync(os.path.join(self.folder, f"{stem}.index"))
        for name in storage.listdir(self.folder):
            if name.startswith(stem):
                storage.rename(os.path.join(self.folder, name), os.path.join(self.parent, name))

    def _prefixes(self) -> list[str]:
        return [os.path.join(links.plain(self.parent), self._name, part) for part in self._parts]

    def _write_part(self, held: Sequence[Entry], config: ConfigProto) -> None:
        with _side_session(config) as session:
            feed = {v1.placeholder(part.tensor.dtype): value for part, value in held}
            parts = [part for part, _ in held]
            saving = save(self.new_part(parts), list(zip(parts, feed, strict=True)))
            on_files(self.parent, lambda: session.run(saving, feed))


@contextlib.contextmanager
def draft(parent: str) -> Iterator[Draft]:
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


def addresses(parts: Sequence[Slice]) -> dict[str, list[str]]:
    return {
        "tensor_names": [part.tensor.name for part in parts],
        "shape_and_slices": [part.spec for part in parts],
    }


@contextlib.contextmanager
def _side_session(config: ConfigProto) -> Iterator[Session]:
    """A session for a few ops, whose empty graph is the default."""
    with tf.Graph().as_default(), v1.Session(config=without_gpus(config)) as session:
        yield session
