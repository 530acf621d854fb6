"""Reads and writes TensorFlow checkpoint files a slice at a time."""

import contextlib
import dataclasses
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import storage
from trainer.base.graphs import ConfigProto, Session, without_gpus
from trainer.errors import ConfigError

v1 = tf.compat.v1
DRAFT_PREFIX = ".saving-"
SLICE_BYTES = 64 << 20
# A slice that starts on a multiple of this shares memory with the tensor that it is cut from.
ALIGNMENT = 32
# A full disk, a file past its size limit, and no permission.
_STORAGE_ERRORS = (
    OSError,
    tf.errors.ResourceExhaustedError,
    tf.errors.OutOfRangeError,
    tf.errors.PermissionDeniedError,
)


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


class Reader:
    """Any checkpoint, TensorFlow 1's included. Reading a tensor checks its checksum."""

    def __init__(self, prefix: str, config: ConfigProto) -> None:
        self.prefix = prefix
        self._config = config
        self._reader = v1.train.NewCheckpointReader(prefix)
        dtypes = self._reader.get_variable_to_dtype_map()
        self.tensors = {
            name: TensorInfo(name, tuple(shape), dtypes[name])
            for name, shape in self._reader.get_variable_to_shape_map().items()
        }

    def get(self, name: str) -> np.ndarray:
        return np.asarray(self._reader.get_tensor(name))

    def read(self, part: Slice) -> np.ndarray:
        if part.is_whole:
            return self.get(part.tensor.name)
        with _side_session(self._config) as session:
            return np.asarray(session.run(restore(self.prefix, [part])[0]))


def restore(prefix: tf.Tensor | str, parts: Sequence[Slice]) -> list[tf.Tensor]:
    if not parts:
        return []
    dtypes = [part.tensor.dtype for part in parts]
    return list(tf.raw_ops.RestoreV2(prefix=prefix, dtypes=dtypes, **_addresses(parts)))


def save(prefix: tf.Tensor | str, entries: Sequence[Entry]) -> tf.Operation:
    parts, values = zip(*entries, strict=True)
    return tf.raw_ops.SaveV2(prefix=prefix, tensors=list(values), **_addresses(parts))


@contextlib.contextmanager
def draft(parent: str) -> Iterator[str]:
    """A hidden folder for the parts of one checkpoint."""
    folder = os.path.join(parent, DRAFT_PREFIX + uuid.uuid4().hex[:8])
    try:
        storage.makedirs(folder)
        yield folder
    except _STORAGE_ERRORS as error:
        cause = getattr(error, "message", str(error)).split("[[")[0].strip().splitlines()[-1]
        raise ConfigError(
            f"A checkpoint could not be written in {parent}: {cause}. "
            "Free some space or fix the permissions, then run again to resume from the last one."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            storage.remove(folder)


def write_parts(folder: str, entries: Iterable[Entry], config: ConfigProto) -> None:
    """Writes arrays into a draft, holding few of them at a time."""

    def write(held: Sequence[Entry]) -> None:
        prefix = os.path.join(folder, f"part-{len(storage.listdir(folder)):05d}")
        with _side_session(config) as session:
            feed = {v1.placeholder(part.tensor.dtype): value for part, value in held}
            parts = (part for part, _ in held)
            session.run(save(prefix, list(zip(parts, feed, strict=True))), feed)

    held: list[Entry] = []
    for entry in entries:
        held.append(entry)
        if sum(value.nbytes for _, value in held) > SLICE_BYTES // 2:
            write(held)
            held = []
    if held:
        write(held)


def merge(folder: str, prefix: str, config: ConfigProto) -> None:
    """Joins a draft's parts. The index, which makes a checkpoint real, appears last."""
    names = storage.listdir(folder)
    for name in names:
        storage.sync(os.path.join(folder, name))
    parts = [os.path.join(folder, n.removesuffix(".index")) for n in names if n.endswith(".index")]
    with _side_session(config) as session:
        session.run(
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
            )
        )
    storage.sync(prefix + ".index")


def _addresses(parts: Sequence[Slice]) -> dict[str, list[str]]:
    return {
        "tensor_names": [part.tensor.name for part in parts],
        "shape_and_slices": [part.spec for part in parts],
    }


@contextlib.contextmanager
def _side_session(config: ConfigProto) -> Iterator[Session]:
    """A session for a few ops, whose empty graph is the default."""
    with tf.Graph().as_default(), v1.Session(config=without_gpus(config)) as session:
        yield session
