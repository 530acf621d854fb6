"""Variables that a step reads whole: flattened, laid end to end, and cut evenly."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Node, Session
from trainer.checkpoints import bundle
from trainer.checkpoints.bundle import ALIGNMENT, Entry, Slice
from trainer.checkpoints.deltas import Chain
from trainer.variables.changes import Change
from trainer.variables.group import Binding, Group, Home, Pull, Share, round_up
from trainer.variables.row_files import SliceReader, changes_in
from trainer.variables.saving import Saved, in_checkpoint
from trainer.variables.specs import Optimization, VariableSpec


class DenseGroup(Group):
    """It passes through this task on its way to and from a checkpoint."""

    def __init__(
        self, members: Sequence[VariableSpec], home: Home, optimization: Optimization | None
    ) -> None:
        shards = len(home.devices)
        self._sizes = [math.prod(member.shape) for member in members]
        padded = [round_up(size, ALIGNMENT) for size in self._sizes]
        self._offsets = list(itertools.accumulate(padded, initial=0))
        self._offsets[-1] = round_up(self._offsets[-1], ALIGNMENT * shards)
        super().__init__(members, home, optimization, (self._offsets[-1] // shards,))

    def read(self, pull: Pull) -> tf.Tensor:
        parts = []
        for shard, state in enumerate(self._live):
            with self.home.on(shard, pull.after):
                value = tf.raw_ops.ReadVariableOp(resource=state[0].handle, dtype=self.dtype)
                parts.append(self.narrowed(value))
        with self.beside_model():
            return self.widened(pull.arrived(tf.concat(parts, 0) if len(parts) > 1 else parts[0]))

    def bind(self, pull: Pull) -> Binding:
        return _Weights(self, pull.values[self])

    def split(self, change: Change) -> list[Change]:
        return [Change(part) for part in self._cut(change.values)]

    def apply(self, shard: int, change: Change, step: tf.Tensor) -> tf.Operation:
        return self._optimize(shard, change.values, None, step)

    def restore(self, saved: Saved, after: Sequence[Node]) -> list[Node]:
        done: list[list[Node]] = [[] for _ in self.shards]
        origins = [saved.whole_in(member) for member in self.members]
        if any(origin is not saved.tip for origin in origins):
            saved.loaders.append(_RowCatcher(self, saved).load)
        for index, slot in enumerate(self.parts):
            found: dict[Slice, tf.Tensor] = {}
            parts = [in_checkpoint(member.whole(), slot) for member in self.members]
            for origin in {id(each): each for each in origins}.values():
                present = [
                    part
                    for part, own in zip(parts, origins, strict=True)
                    if own is origin and (not slot.name or part.tensor.name in origin.names)
                ]
                found.update(zip(present, bundle.restore(origin.prefix, present), strict=True))
            values = [found[p] if p in found else self._filled(p.shape, slot.first) for p in parts]
            for shard, value in enumerate(self._cut(self.pack(values, slot.first))):
                # The value comes from this task, which may be replaced while it is on its way.
                with self.home.on(shard, after), tf.control_dependencies([tf.identity(value)]):
                    permitted = saved.permit(shard)
                with self.home.on(shard), tf.control_dependencies([permitted]):
                    done[shard].append(self._live[shard][index].assign(value, read_value=False))
        return [tf.group(ops) for ops in done]

    def scatter(
        self, part: int, places: tf.Tensor, values: tf.Tensor, saved: Saved
    ) -> tf.Operation:
        """Overwrites some entries of the weights or of a slot, by their places when packed."""
        (size,), done = self._shard_shape, []
        for shard, state in enumerate(self._live):
            is_own = tf.equal(places // size, shard)
            own = tf.IndexedSlices(values[is_own], places[is_own] % size)
            with self.home.on(shard), tf.control_dependencies([saved.permit(shard)]):
                done.append(state[part].scatter_update(own).op)
        return tf.group(done)

    def places(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Where each entry of these rows of a member is, when packed."""
        index = [member.name for member in self.members].index(name)
        width = math.prod(self.members[index].shape[1:])
        return (self._offsets[index] + rows[:, None] * width + np.arange(width)).ravel()

    def pack(self, values: Sequence[tf.Tensor], filler: float = 0) -> tf.Tensor:
        parts = []
        for index, (value, size) in enumerate(zip(values, self._sizes, strict=True)):
            parts.append(tf.reshape(value, [size]))
            if gap := self._offsets[index + 1] - self._offsets[index] - size:
                parts.append(tf.constant(np.full(gap, filler, self.dtype.as_numpy_dtype)))
        return tf.concat(parts, 0)

    def unpack(self, packed: tf.Tensor) -> dict[VariableSpec, tf.Tensor]:
        return {
            member: tf.reshape(tf.slice(packed, [offset], [size]), member.shape)
            for member, offset, size in zip(self.members, self._offsets, self._sizes, strict=False)
        }

    def _entries(self, shards: Sequence[tf.Tensor]) -> Iterator[tuple[str | None, Entry]]:
        for member, value in self.unpack(tf.concat(shards, 0)).items():
            yield None, (member.whole(), value)

    def _cut(self, packed: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.split(packed, len(self.shards))) if len(self.shards) > 1 else [packed]

    def _filled(self, shape: tuple[int, ...], value: float) -> tf.Tensor:
        return tf.fill(tf.constant(shape, tf.int64), np.array(value, self.dtype.as_numpy_dtype))


class ConstrainedGroup(DenseGroup):
    """Variables that have constraints. A constraint needs all of its own, so there is one shard."""

    def __init__(
        self, members: Sequence[VariableSpec], home: Home, optimization: Optimization | None
    ) -> None:
        super().__init__(members, dataclasses.replace(home, devices=home.devices[:1]), optimization)

    def apply(self, shard: int, change: Change, step: tf.Tensor) -> tf.Operation:
        return self._optimize(shard, change.values, None, step, constraint=self._constrained)

    def _constrained(self, packed: tf.Tensor) -> tf.Tensor:
        values = self.unpack(packed).items()
        return self.pack([spec.constraint(value) for spec, value in values if spec.constraint])


class _RowCatcher:
    """Loads the rows that deltas have of members that were tables when those were written."""

    def __init__(self, group: DenseGroup, saved: Saved) -> None:
        self._group = group
        self._ids, self._rows = SliceReader(tf.int64), SliceReader(group.dtype)
        self._places = tf.compat.v1.placeholder(tf.int64, [None])
        self._values = tf.compat.v1.placeholder(group.dtype, [None])
        self._scatters = [
            group.scatter(part, self._places, self._values, saved)
            for part in range(len(group.parts))
        ]

    def load(self, session: Session, chain: Chain) -> None:
        names = [member.name for member in self._group.members]
        for delta in chain.deltas:
            for piece, tables in changes_in(session, self._ids, delta, names):
                for slot, scatter in zip(self._group.parts, self._scatters, strict=True):
                    part = in_checkpoint(piece, slot)
                    if part.tensor.name not in delta.tensors:
                        continue
                    rows = self._rows.read(session, delta, part)
                    for name, (own, ids) in tables.items():
                        places = self._group.places(name, ids)
                        session.run(
                            scatter, {self._places: places, self._values: rows[own].ravel()}
                        )


class _Weights(Binding):
    def __init__(self, group: DenseGroup, packed: tf.Tensor) -> None:
        self._group = group
        with group.beside_model():
            self._values = group.unpack(packed)

    def value(self, spec: VariableSpec) -> tf.Tensor:
        return self._values[spec]

    def sources(self) -> list[tf.Tensor]:
        return list(self._values.values()) if self._group.optimizer else []

    def change(self, gradients: Sequence[tf.Tensor | None], share: Share) -> Change | None:
        pairs = zip(gradients, self.sources(), strict=True)
        filled = [
            tf.zeros_like(value) if gradient is None else gradient for gradient, value in pairs
        ]
        return Change(self._group.pack(filled)) if filled else None
