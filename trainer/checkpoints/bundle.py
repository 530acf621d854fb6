"""Reads and writes TensorFlow checkpoint files a slice at a time."""

import contextlib
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.devices import without_gpus
from trainer.errors import ConfigError
from trainer.variables.inventory import Rule, VariableSpec
from trainer.variables.layout import SLICE_BYTES, row_ranges

v1 = tf.compat.v1
DRAFT_PREFIX = ".saving-"
# A full disk, a file past its size limit, and no permission.
_STORAGE_ERRORS = (
    OSError,
    tf.errors.ResourceExhaustedError,
    tf.errors.OutOfRangeError,
    tf.errors.PermissionDeniedError,
)
# A tensor's name, its slice spec (empty for all of it), and the value.
Entry = tuple[str, str, Any]


def slice_spec(shape: Sequence[int], start: int, stop: int) -> str:
    if not shape or (start, stop) == (0, shape[0]):
        return ""
    return f"{' '.join(map(str, shape))} {start},{stop - start}" + ":-" * (len(shape) - 1)


def ranges(variable: VariableSpec) -> list[tuple[int, int]]:
    """The row ranges in which to handle a variable. One range is the whole of it."""
    rows = variable.shape[0] if variable.shape else 0
    if math.prod(variable.shape) * variable.dtype.size <= SLICE_BYTES:
        return [(0, rows)]
    return list(row_ranges(variable, 0, rows))


def run_once(config: Any, build: Any) -> Any:
    """Builds a few ops in a graph of their own, and runs them. `build` returns (fetches, feeds)."""
    with tf.Graph().as_default(), v1.Session(config=without_gpus(config)) as session:
        return session.run(*build())


class Reader:
    """Any checkpoint, TensorFlow 1's included. Reading a tensor checks its checksum."""

    def __init__(self, prefix: str, config: Any) -> None:
        self.prefix = prefix
        self._config = config
        self._reader = v1.train.NewCheckpointReader(prefix)
        dtypes = self._reader.get_variable_to_dtype_map()
        self.tensors = {
            name: VariableSpec(name, tuple(shape), dtypes[name], Rule.FROZEN, False)
            for name, shape in self._reader.get_variable_to_shape_map().items()
        }

    def read(self, name: str, rows: tuple[int, int] | None = None) -> np.ndarray:
        tensor = self.tensors[name]
        spec = slice_spec(tensor.shape, *rows) if rows else ""
        if not spec:
            return np.asarray(self._reader.get_tensor(name))
        return np.asarray(
            run_once(
                self._config, lambda: (restore(self.prefix, [(name, spec, tensor.dtype)]), {})
            )[0]
        )


def restore(prefix: Any, entries: Sequence[Entry]) -> list[tf.Tensor]:
    """Ops that read tensors. Each entry's value is the dtype."""
    if not entries:
        return []
    names, specs, dtypes = map(list, zip(*entries, strict=True))
    return list(
        tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=names, shape_and_slices=specs, dtypes=dtypes
        )
    )


def save(prefix: Any, entries: Sequence[Entry]) -> tf.Operation:
    names, specs, tensors = map(list, zip(*entries, strict=True))
    return tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=names, shape_and_slices=specs, tensors=tensors
    )


@contextlib.contextmanager
def draft(train_dir: str) -> Iterator[str]:
    """A hidden folder for the parts of one checkpoint."""
    folder = os.path.join(train_dir, DRAFT_PREFIX + uuid.uuid4().hex[:8])
    try:
        storage.makedirs(folder)
        yield folder
    except _STORAGE_ERRORS as error:
        cause = getattr(error, "message", str(error)).split("[[")[0].strip().splitlines()[-1]
        raise ConfigError(
            f"A checkpoint could not be written in {train_dir}: {cause}. "
            "Free some space or fix the permissions, then run again to resume from the last one."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            storage.remove(folder)


def write_parts(folder: str, entries: Iterable[Entry], config: Any) -> None:
    """Writes arrays into a draft, holding few of them at a time."""

    def write(batch: Sequence[Entry]) -> None:
        def build() -> tuple[Any, Any]:
            fed = [(name, spec, v1.placeholder(value.dtype)) for name, spec, value in batch]
            part = os.path.join(folder, f"part-{len(storage.listdir(folder)):05d}")
            return save(part, fed), {f[2]: b[2] for f, b in zip(fed, batch, strict=True)}

        run_once(config, build)

    batch: list[Entry] = []
    for entry in entries:
        batch.append(entry)
        if sum(value.nbytes for _, _, value in batch) > SLICE_BYTES // 2:
            write(batch)
            batch = []
    if batch:
        write(batch)


def merge(folder: str, prefix: str, config: Any) -> None:
    """Joins a draft's parts. The index, which makes a checkpoint real, appears last."""
    names = storage.listdir(folder)
    for name in names:
        storage.sync(os.path.join(folder, name))
    parts = [os.path.join(folder, n.removesuffix(".index")) for n in names if n.endswith(".index")]

    def build() -> tuple[Any, Any]:
        merged = tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
        )
        return merged, {}

    run_once(config, build)
    storage.sync(prefix + ".index")
