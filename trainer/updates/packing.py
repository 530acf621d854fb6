"""Packs what a worker sends a ps, so that it takes one call."""

from collections.abc import Sequence

import tensorflow as tf

from trainer.base.packed import PackedTensors
from trainer.variables.store import Changes


class PackedChanges:
    """One ps task's part of a contribution, and a few numbers, as a single tensor.

    With `values_only`, the ps reuses the row numbers that this step's lookups have sent it.
    """

    def __init__(self, changes: Changes, notes: Sequence[tf.Tensor], *, values_only: bool) -> None:
        # Changes of a fixed size go first, where the ps can use them without a copy.
        self._changes = dict(sorted(changes.items(), key=lambda item: len(item[1].columns())))
        self._sent = {g: c.unsent if values_only else None for g, c in changes.items()}
        tensors = [
            tensor
            for group, change in self._changes.items()
            for tensor in change.with_values(group.narrowed(change.values)).tensors()[
                : self._sent[group]
            ]
        ]
        self._packed = PackedTensors([*tensors, *(tf.ensure_shape(note, []) for note in notes)])
        self.data = self._packed.data

    def unpack(self, data: tf.Tensor) -> tuple[Changes, list[tf.Tensor]]:
        """The changes and the notes in `data`."""
        received = iter(self._packed.unpack(tf.identity(data)))
        changes: Changes = {}
        for group, change in self._changes.items():
            tensors = change.tensors()
            tensors[: self._sent[group]] = [
                tf.cast(next(received), t.dtype) for t in tensors[: self._sent[group]]
            ]
            changes[group] = change.with_tensors(tensors)
        return changes, list(received)
