"""What a group of variables does for a checkpoint: it hands over its rows, and takes rows back.

Dense variables and small tables pass through the master whole. The rows of a large table never
leave the task that holds them: the master only says which rows go into which file.
"""

import abc
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from trainer.base.calls import Call
from trainer.base.graphs import Node, on_host, scatter
from trainer.checkpoints import bundle, contents
from trainer.checkpoints.bundle import Draft, Entry, Slice, TensorInfo
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.checkpoints.on_s3 import TaskFiles
from trainer.checkpoints.reading import ChainReader, Piece
from trainer.optimizers import Slot

v1 = tf.compat.v1
SAMPLED = 1 << 16  # values of each variable, for its histogram
# Saves some rows. Returns whether they are finite, and a sample.
RowWrite: TypeAlias = Callable[[], tuple[bool, np.ndarray]]


class Rows(NamedTuple):
    """Some of a table's rows: where a shard has them, and their ids, as SavedRows describes.

    A fixed table needs no ids in an ordinary checkpoint, which has all its rows in order. They
    are then a range, which takes no memory while it waits to be written.
    """

    table: str
    rows: np.ndarray | range
    ids: np.ndarray | None = None


class RowWriter:
    """Writes any rows of one shard to a file. Build it on that shard's device.

    `read` gives the rows of the weights and of each slot, and `after` gives an op to follow the
    write. The rows and the names are fed, so these few ops serve any table and any delta.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        row_dtype: tf.DType,
        read: Callable[[tf.Tensor], list[tf.Tensor]],
        after: Callable[[tf.Tensor], Node] | None = None,
    ) -> None:
        self._slots = slots
        rows, prefix = v1.placeholder(row_dtype, [None]), v1.placeholder(tf.string, [])
        names, specs = (v1.placeholder(tf.string, [len(slots)]) for _ in range(2))
        values = read(rows)
        self.row_bytes = sum(each.shape[1:].num_elements() * each.dtype.size for each in values)
        done = tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=specs, tensors=values
        )
        if after:
            with tf.control_dependencies([done]):
                done = after(rows)
        weights = tf.reshape(values[0], [-1])
        is_finite = tf.math.is_finite(weights) if weights.dtype.is_floating else True
        fetches = [tf.reduce_all(is_finite), weights[:SAMPLED], done]
        self._write = Call(fetches, [rows, prefix, names, specs])
        self._files = _files_beside(prefix)

    def prepare(self, draft: Draft, weights: Slice, rows: np.ndarray | range) -> RowWrite:
        """Makes room in a draft for these rows, as that slice. Any thread may then write them."""
        slices = [contents.slot_of(weights, slot) for slot in self._slots]
        target = draft.new_bundle(slices)

        def write() -> tuple[bool, np.ndarray]:
            fed = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
            with self._files.writing(target) as prefix:
                is_finite, sample = bundle.on_files(
                    draft.parent, lambda: self._write(fed, prefix, *bundle.addresses(slices))
                )
            return bool(is_finite), sample

        return write


class RowReader:
    """Fills any rows of one shard from a file. Build it on that shard's device.

    `state` has a variable for each of the `slots`. Where the file lacks a slot, the rows get its
    first value, unless the shard `is_prefilled` with that.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        row_dtype: tf.DType,
        state: Sequence[tf.Variable],
        *,
        is_prefilled: bool,
    ) -> None:
        self._slots = slots
        with on_host():
            rows, places = v1.placeholder(row_dtype, [None]), v1.placeholder(tf.int32, [None])
            prefix, is_saved = v1.placeholder(tf.string, []), v1.placeholder(tf.bool, [len(slots)])
            names, specs = (v1.placeholder(tf.string, [len(slots)]) for _ in range(2))
        fills = []
        for index, (slot, variable) in enumerate(zip(slots, state, strict=True)):
            with on_host():
                # Only the ops that follow one of a Switch's two outputs run.
                absent, present = tf.raw_ops.Switch(data=rows, pred=is_saved[index])
                with tf.control_dependencies([tf.identity(present)]):
                    (values,) = tf.raw_ops.RestoreV2(
                        prefix=prefix,
                        tensor_names=names[index : index + 1],
                        shape_and_slices=specs[index : index + 1],
                        dtypes=[variable.dtype],
                    )
                values = tf.gather(values, places)
            fills.append(scatter(variable, present, values))
            if not is_prefilled:
                fills.append(
                    scatter(variable, absent, np.array(slot.first, variable.dtype.as_numpy_dtype))
                )
        self._read = Call(fills, [rows, places, prefix, is_saved, names, specs])
        self._files = _files_beside(prefix)

    def read(self, piece: Piece, places: np.ndarray, rows: np.ndarray) -> None:
        """Gives the shard's `rows` what is at those `places` of a piece."""
        checkpoint, weights, _ = piece
        first, last = int(places.min()), int(places.max())
        needed = Slice(weights.tensor, weights.rows[first : last + 1])
        slices = [contents.slot_of(needed, slot) for slot in self._slots]
        is_saved = [each.tensor.name in checkpoint.tensors for each in slices]
        wanted = [each.wanted for each in slices]
        with self._files.reading(checkpoint.prefix, checkpoint.digest, wanted) as prefix:
            bundle.on_files(
                os.path.dirname(checkpoint.prefix),
                lambda: self._read(
                    rows, places - first, prefix, is_saved, *bundle.addresses(slices)
                ),
            )


def _files_beside(prefix: tf.Tensor) -> TaskFiles:
    return TaskFiles(is_remote=tf.DeviceSpec.from_string(prefix.device).job == "ps")


class GroupSnapshot:
    """A group as it was at one moment, while training goes on.

    Running the ops in `take` fixes that moment, and running those in `release` frees its memory.
    `since` is None for an ordinary checkpoint. For a delta, it is the parent's step.
    """

    def __init__(
        self, members: Sequence[TensorInfo], slots: Sequence[Slot], *, may_diverge: bool
    ) -> None:
        self.members = members
        self.slots = slots
        self.may_diverge = may_diverge
        self.take: list[Node] = []
        self.release: list[Node] = []
        # One for each shard, in a group that hands over rows.
        self.writers: list[RowWriter] = []

    def weight_writers(self) -> list[RowWriter]:
        """Builds the same for the weights alone. What they write can be written again."""
        return []

    def entries(self, step: int, since: int | None) -> Iterable[Entry]:
        """What passes through the master."""
        return ()

    def weight_entries(self, step: int) -> Iterable[Entry]:
        """As much of that as a server needs."""
        return ()

    def count_rows(self) -> Mapping[str, int]:
        """How many rows each table has."""
        return {member.name: member.shape[0] for member in self.members}

    def rows(self, shard: int, step: int, since: int | None) -> Iterable[Rows]:
        """For each table in turn: the rows that one shard is to write, in a checkpoint's order."""
        return ()


class GroupLoader(abc.ABC):
    """Fills a group from a chain. It names any `tables` whose rows it takes back piece by piece."""

    tables: Sequence[str] = ()
    shards = 1

    @abc.abstractmethod
    def begin(self, reader: ChainReader) -> None:
        """Loads whatever passes through this task whole, and empties any tables."""

    def load(self, piece: Piece) -> None:
        """Has each shard read its rows of a piece. Several threads may call this at once."""
        raise NotImplementedError

    def finish(self, reader: ChainReader, checkpoint: Checkpoint) -> None:
        """Called once the rows of each of the chain's checkpoints are in."""
        return
