"""Embeddings that know which rows have changed, so a checkpoint needs no copy of them."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Node, exclusively, scratch_variable
from trainer.checkpoints.bundle import Entry
from trainer.variables.changes import RowChange
from trainer.variables.embeddings import EmbeddingGroup
from trainer.variables.group import Home
from trainer.variables.row_files import Changed, RowSaver, without_rows
from trainer.variables.rows import chosen, scatter
from trainer.variables.saving import SAMPLED, Copy, Saved, Writing
from trainer.variables.specs import Optimization, VariableSpec
from trainer.variables.undo import UndoLog

# Steps past this are noted as this, so that a delta then has too many rows and never too few.
_LAST_STEP = 2**31 - 1
_SEARCHED_ROWS = 1 << 20


class _Tracker:
    """One shard's. A row's stamp is the step that last changed or restored it."""

    def __init__(self, name: str, state: Sequence[tf.Variable]) -> None:
        self.undo = UndoLog(name, state)
        self.mutex = tf.raw_ops.MutexV2(shared_name=f"{name}/lock")
        with tf.name_scope(f"{name}/"):
            self.stamps = scratch_variable(state[0].shape[:1], tf.int32, "stamps")

    def begin(self) -> tf.Operation:
        return exclusively(self.mutex, lambda: [self.undo.begin(0, self.stamps.shape[0])])

    def end(self) -> tf.Operation:
        return exclusively(self.mutex, lambda: [self.undo.end()])


class TrackedEmbeddings(EmbeddingGroup):
    def __init__(
        self, members: Sequence[VariableSpec], home: Home, optimization: Optimization | None
    ) -> None:
        super().__init__(members, home, optimization)
        self._trackers = []
        for shard, state in enumerate(self._live):
            with home.on(shard):
                self._trackers.append(_Tracker(f"{home.name}/tracker/{shard}", state))

    def apply(self, shard: int, change: RowChange, step: tf.Tensor) -> tf.Operation:  # type: ignore[override]
        tracker, optimize = self._trackers[shard], super().apply

        def update() -> list[Node]:
            with tf.control_dependencies([tracker.undo.keep(rows)]):
                return [optimize(shard, change, step)]

        with self.home.on(shard):
            rows = tf.cast(change.keys, tf.int32)
            # The kernel is several times slower when given one value for all.
            stamped = scatter(tracker.stamps, rows, tf.fill(tf.shape(rows), _stamp(step + 1)))
            with tf.control_dependencies([change.values, stamped]):
                return exclusively(tracker.mutex, update)

    def restore(self, saved: Saved, after: Sequence[Node]) -> list[Node]:
        ready = list(after)
        for shard, tracker in enumerate(self._trackers):
            with self.home.on(shard, after):
                stamps = tf.fill([self._shard_rows], _stamp(saved.step))
                ready[shard] = tf.group(
                    tracker.undo.end(), tracker.stamps.assign(stamps, read_value=False)
                )
        return super().restore(saved, ready)

    def snapshot(self, copy: Copy) -> None:
        savers, changed = [], []
        search = tf.compat.v1.placeholder(tf.int32, [3])
        for shard, tracker in enumerate(self._trackers):
            with self.home.on(shard, copy.after):
                copy.take.append(tracker.begin())
                copy.release.append(tracker.end())
            with self.home.on(shard):
                savers.append(RowSaver(self, tracker.undo, in_order=True))
                start, stop, since = tf.unstack(search)
                stamps = tracker.stamps.sparse_read(tf.range(start, stop))
                changed.append(chosen(stamps > since) + start)
        most = max(SAMPLED // math.prod(self.row_shape), 1)
        for run, offset in self._runs(0):
            with self.home.on(0):
                rows = tf.range(offset, offset + min(len(run.rows), most))
                copy.samples[run.tensor.name] = tf.reshape(self._live[0][0].sparse_read(rows), [-1])
        copy.writers.append(functools.partial(self._write, savers, search, changed))

    def _write(
        self,
        savers: Sequence[RowSaver],
        search: tf.Tensor,
        changed: Sequence[tf.Tensor],
        writing: Writing,
    ) -> Iterator[Entry]:
        """A row that has changed since the snapshot may be in a delta too, as it was then."""
        for shard, saver in enumerate(savers):
            changes = []
            for run, offset in self._runs(shard):
                stop = offset + len(run.rows)
                if writing.since is None:
                    saver.save(writing, run, np.arange(offset, stop, dtype=np.int32))
                    continue
                since = min(writing.since, _LAST_STEP - 1)
                spans = (
                    [start, min(start + _SEARCHED_ROWS, stop), since]
                    for start in range(offset, stop, _SEARCHED_ROWS)
                )
                found = [writing.session.run(changed[shard], {search: span}) for span in spans]
                rows = np.concatenate(found)
                changes.append(
                    Changed(run.tensor.name, rows, rows + np.int64(run.rows.start - offset))
                )
            yield from saver.save_changes(writing, changes)
        for member in self.members if writing.since is not None else ():
            yield from without_rows(self, member)


def _stamp(step: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.minimum(step, _LAST_STEP), tf.int32)
