"""Embeddings that know which rows have changed, so a checkpoint needs no copy of them."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.calls import Call
from trainer.base.graphs import Node, exclusively, scatter, scratch_variable
from trainer.checkpoints.groups import GroupSnapshot, Rows, RowWriter
from trainer.tracing.specs import Optimization, VariableSpec
from trainer.variables.changes import RowChange
from trainer.variables.embeddings import EmbeddingGroup
from trainer.variables.group import Home
from trainer.variables.rows import chosen
from trainer.variables.undo import UndoLog

# Steps past this are noted as this, so that a delta then has too many rows and never too few.
_LAST_STEP = 2**31 - 1
_SEARCHED_ROWS = 1 << 20


class _Tracker:
    """Records the changes to one shard. A row's stamp is the step that last changed it."""

    def __init__(self, name: str, state: Sequence[tf.Variable], row_dtype: tf.DType) -> None:
        self.undo = UndoLog(name, state, row_dtype)
        self.mutex = tf.raw_ops.MutexV2(shared_name=f"{name}/lock")
        with tf.name_scope(f"{name}/"):
            self.stamps = scratch_variable(state[0].shape[:1], tf.int32, "stamps")

    def begin(self) -> tf.Operation:
        return exclusively(self.mutex, lambda: [self.undo.begin(0, self.stamps.shape[0])])

    def end(self) -> tf.Operation:
        return exclusively(self.mutex, lambda: [self.undo.end()])


class TrackedEmbeddings(EmbeddingGroup):
    """Tables of a fixed size that can be saved as deltas."""

    def __init__(
        self, members: Sequence[VariableSpec], home: Home, optimization: Optimization | None
    ) -> None:
        super().__init__(members, home, optimization)
        self.trackers = []
        for shard, state in enumerate(self.live):
            with home.on(shard):
                name = f"{home.name}/tracker/{shard}"
                self.trackers.append(_Tracker(name, state, self.row_dtype))

    def apply(self, shard: int, change: RowChange, step: tf.Tensor) -> tf.Operation:  # type: ignore[override]
        tracker, optimize = self.trackers[shard], super().apply

        def update() -> list[Node]:
            # The kernel is several times slower when given one value for all.
            stamped = scatter(tracker.stamps, rows, tf.fill(tf.shape(rows), _stamp(step + 1)))
            with tf.control_dependencies([tracker.undo.keep(rows)]):
                return [stamped, optimize(shard, change, step)]

        with self.home.on(shard):
            rows = tf.cast(change.keys, self.row_dtype)
            if self.optimizer and (self.members[0].l2 or not self.optimizer.lazy):
                rows = tf.range(tracker.stamps.shape[0], dtype=self.row_dtype)
            with tf.control_dependencies([change.values, rows, step]):
                return exclusively(tracker.mutex, update)

    def reset(self, shard: int, step: tf.Tensor) -> list[Node]:
        tracker = self.trackers[shard]
        stamps = tf.fill(tf.constant(tracker.stamps.shape.as_list(), tf.int64), _stamp(step))
        with tf.control_dependencies([tracker.undo.end()]):
            return [tracker.stamps.assign(stamps, read_value=False), *super().reset(shard, step)]

    def note_loaded(self, shard: int, rows: tf.Tensor, step: tf.Tensor) -> list[Node]:
        return [scatter(self.trackers[shard].stamps, rows, tf.fill(tf.shape(rows), _stamp(step)))]

    def snapshot(self) -> GroupSnapshot:
        return _Snapshot(self)


class _Snapshot(GroupSnapshot):
    def __init__(self, group: TrackedEmbeddings) -> None:
        super().__init__(group.members, group.slots, may_diverge=group.may_diverge)
        self._group = group
        self._find_changed = []
        start, stop = (tf.compat.v1.placeholder(group.row_dtype, []) for _ in range(2))
        since = tf.compat.v1.placeholder(tf.int32, [])
        for shard, tracker in enumerate(group.trackers):
            with group.home.permitted(shard):
                self.take.append(tracker.begin())
                self.release.append(tracker.end())
            undo = tracker.undo
            self.writers.append(
                group.row_writer(shard, group.row_dtype, undo.read, undo.drop_through)
            )
            with group.home.on(shard):
                rows = tf.range(start, stop)
                changed = tf.gather(rows, chosen(tracker.stamps.sparse_read(rows) > since))
            self._find_changed.append(Call([changed], [start, stop, since]))

    def weight_writers(self) -> list[RowWriter]:
        group, writers = self._group, []
        for shard, tracker in enumerate(group.trackers):
            with group.home.on(shard):
                writers.append(
                    RowWriter(self.slots[:1], group.row_dtype, tracker.undo.read_weights)
                )
        return writers

    def rows(self, shard: int, step: int, since: int | None) -> Iterator[Rows]:
        """A row that has changed since the snapshot may be in a delta too, as it was then."""
        for run, offset in self._group.runs(shard):
            name, stop = run.tensor.name, offset + len(run.rows)
            if since is None:
                yield Rows(name, range(offset, stop))
                continue
            found = []
            for start in range(offset, stop, _SEARCHED_ROWS):
                end = min(start + _SEARCHED_ROWS, stop)
                found += self._find_changed[shard](start, end, min(since, _LAST_STEP - 1))
            rows = np.concatenate(found)
            yield Rows(name, rows, rows + np.int64(run.rows.start - offset))


def _stamp(step: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.minimum(step, _LAST_STEP), tf.int32)
