"""Packs variables that are alike into groups, and cuts each group into equal shards.

A step then moves and updates one tensor for each group and shard, however many variables the
model has, and every ps task holds the same amount.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

from trainer.variables.inventory import Rule, VariableSpec

# Slices that start and end on a multiple of this share memory with the packed tensor.
_ALIGNMENT = 32


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of a table, which sit at `offset` in a shard."""

    table: VariableSpec
    start: int
    stop: int
    offset: int


class Group:
    """Variables of one dtype and rule, stored as `shards` tensors of shape `shard_shape`."""

    shard_shape: tuple[int, ...]

    def __init__(self, members: Sequence[VariableSpec], shards: int) -> None:
        self.members = list(members)
        self.shards = shards
        self.dtype = members[0].dtype
        self.rule = members[0].rule


class DenseGroup(Group):
    """Variables that a step reads whole: flattened, laid end to end, and cut evenly."""

    def __init__(self, members: Sequence[VariableSpec], shards: int) -> None:
        super().__init__(members, shards)
        self._sizes = [math.prod(member.shape) for member in members]
        padded = [_round_up(size, _ALIGNMENT) for size in self._sizes]
        self._offsets = list(itertools.accumulate(padded, initial=0))
        self.size = self._offsets[-1] = _round_up(self._offsets[-1], _ALIGNMENT * shards)
        self.shard_shape = (self.size // shards,)

    def pack(self, values: Sequence[tf.Tensor], filler: float = 0) -> tf.Tensor:
        parts = []
        for index, (value, size) in enumerate(zip(values, self._sizes, strict=True)):
            parts.append(tf.reshape(value, [size]))
            if gap := self._offsets[index + 1] - self._offsets[index] - size:
                parts.append(tf.constant(filler, self.dtype, [gap]))
        return tf.concat(parts, 0)

    def unpack(self, packed: tf.Tensor) -> list[tf.Tensor]:
        return [
            tf.reshape(tf.slice(packed, [offset], [size]), member.shape)
            for member, offset, size in zip(self.members, self._offsets, self._sizes, strict=False)
        ]

    def split(self, packed: tf.Tensor) -> list[tf.Tensor]:
        return [packed] if self.shards == 1 else list(tf.split(packed, self.shards))


class TableGroup(Group):
    """Tables of one width. Each shard holds a run of consecutive rows from every table.

    A row's key is its place in the shards laid end to end. Runs, unlike rows dealt out in turn,
    are slices that a checkpoint can hold, so the number of shards can change between runs.
    """

    def __init__(self, members: Sequence[VariableSpec], shards: int) -> None:
        super().__init__(members, shards)
        self.run_rows = {m.name: -(-m.shape[0] // shards) for m in members}
        padded = (_round_up(rows, _ALIGNMENT) for rows in self.run_rows.values())
        *offsets, self.shard_rows = itertools.accumulate(padded, initial=0)
        self.offsets = dict(zip(self.run_rows, offsets, strict=True))
        self.row_shape = members[0].shape[1:]
        self.shard_shape = (self.shard_rows, *self.row_shape)
        self.key_dtype = tf.int32 if self.shard_rows * shards < 2**31 else tf.int64

    def pieces(self, shard: int) -> Iterator[Piece]:
        for table in self.members:
            rows = self.run_rows[table.name]
            start, stop = shard * rows, min((shard + 1) * rows, table.shape[0])
            for first, last in row_ranges(table, start, stop):
                yield Piece(table, first, last, self.offsets[table.name] + first - start)


SLICE_BYTES = 64 << 20


def row_ranges(variable: VariableSpec, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cuts rows into ranges small enough to read, check and copy without holding a whole table."""
    row_bytes = max(math.prod(variable.shape[1:]) * variable.dtype.size, 1)
    rows = _round_up(max(SLICE_BYTES // row_bytes - _ALIGNMENT, 1), _ALIGNMENT)
    for first in range(start, stop, rows):
        yield first, min(first + rows, stop)


def make_groups(specs: Sequence[VariableSpec], shards: int) -> list[Group]:
    alike: dict[object, list[VariableSpec]] = {}
    for spec in specs:
        key = (spec.rule, spec.dtype, spec.shape[1:] if spec.is_table else None)
        alike.setdefault(key, []).append(spec)
    groups: list[Group] = []
    for members in alike.values():
        if members[0].is_table:
            groups.append(TableGroup(members, shards))
        else:
            # Statistics are small, and not worth a call to every ps.
            spread = members[0].rule in (Rule.GRADIENT, Rule.FROZEN)
            groups.append(DenseGroup(members, shards if spread else 1))
    return groups
