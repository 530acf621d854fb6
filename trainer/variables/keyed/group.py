"""Keyed tables of one width and the same rules, which share one index and one lookup a step."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import tensorflow as tf

from trainer.base import mixing
from trainer.base.graphs import on_host
from trainer.checkpoints.groups import GroupLoader, GroupSnapshot
from trainer.features.encoding import MISSING_KEY
from trainer.tracing.keyed_tables import KeyedTable
from trainer.tracing.lookups import JoinedIds
from trainer.tracing.specs import Keying, Optimization, VariableSpec
from trainer.variables.changes import Change, RowChange, combine, for_each_row, sum_rows
from trainer.variables.group import Binding, Group, Home, Pull, Share, TableStats
from trainer.variables.keyed.register import FIRST, TABLES
from trainer.variables.keyed.shard import KeyedShard
from trainer.variables.keyed.transfer import KeyedLoader, KeyedSnapshot
from trainer.variables.routing import Router
from trainer.variables.rows import chosen


@dataclasses.dataclass(frozen=True)
class KeyChange(RowChange):
    """A change to a keyed group. Its `keys` are a matrix, as KeyedShard takes them."""

    def combined(self, summands: Sequence[tf.Tensor], columns: Sequence[tf.Tensor]) -> Self:
        values, keys = columns
        with on_host():
            codes, places = tf.unique(keys[:, 0])
            count = tf.size(codes)
            tables = tf.math.unsorted_segment_max(keys[:, 1:2], places, count)
            counts = tf.math.unsorted_segment_sum(keys[:, 2:], places, count)
            merged = tf.concat([codes[:, None], tables, counts], 1)
        return type(self)(sum_rows(values, places, count), merged)


class KeyedGroup(Group):
    def __init__(
        self, members: Sequence[VariableSpec], home: Home, optimization: Optimization | None
    ) -> None:
        (self.width,) = members[0].shape[1:]
        super().__init__(members, home, optimization, (None, self.width))
        keyings = [member.keying or Keying() for member in members]
        # Where nothing trains them, tables stay as they are.
        self.keying = keyings[0] if optimization else Keying()
        slots, deviations = [s.first for s in self.slots[1:]], [each.stddev for each in keyings]
        self._shards = []
        for shard, state in enumerate(self.live):
            with home.on(shard):
                name = f"{home.name}/keyed/{shard}"
                self._shards.append(
                    KeyedShard(
                        name, state, slots, self.keying, deviations, is_shared=home.is_shared
                    )
                )
        count = len(self.shards)
        self._router = Router(count, lambda keys: (mixing.owners(keys[:, 0], count), keys))

    def bind(self, pull: Pull) -> Binding:
        return _Lookups(self, pull)

    def look_up(
        self, keys: tf.Tensor, pull: Pull, *, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        fetched, masks = [], []
        for shard, own in enumerate(self._router.keys(keys)):
            with pull.on(self.home, shard):
                vectors, is_trained = self._shards[shard].look_up(own, training=training)
                fetched.append(self.narrowed(vectors))
                masks.append(is_trained)
        vectors = self.widened(pull.arrived(self._router.collect(fetched, keys)))
        return tf.ensure_shape(vectors, [None, self.width]), self._router.collect(masks, keys)

    def rows(self, member: VariableSpec) -> tuple[tf.Tensor, tf.Tensor]:
        codes, vectors = [], []
        for index, shard in enumerate(self._shards):
            with self.home.on(index):
                all_codes, stamps = tf.unstack(shard.admitted.entries(), axis=1)
                is_own = tf.equal(stamps % TABLES, self.members.index(member) + 1)
                own = chosen(is_own & (stamps >= shard.oldest()))
                codes.append(tf.gather(all_codes, own))
                vectors.append(shard.state[0].sparse_read(own + FIRST))
        with on_host():
            mixed = tf.concat(codes, 0) ^ tf.constant(mixing.salt(member.name), tf.int64)
            # In an order that owes nothing to restarts.
            order = tf.math.top_k(tf.bitwise.invert(mixed), tf.size(mixed)).indices
            return mixing.unmix(tf.gather(mixed, order)), tf.gather(tf.concat(vectors, 0), order)

    def split(self, change: KeyChange) -> list[KeyChange]:  # type: ignore[override]
        values, keys = change.values, change.keys
        return list(map(KeyChange, self._router.deal(values, keys), self._router.keys(keys)))

    def apply(self, shard: int, change: KeyChange, step: tf.Tensor) -> tf.Operation:  # type: ignore[override]
        def optimize(rows: tf.Tensor, known: Sequence[tf.Tensor]) -> tf.Operation:
            return self._optimize(shard, change.values, rows, step, known)

        with self.home.on(shard), tf.control_dependencies([change.values]):
            return self._shards[shard].apply(change.keys, step, optimize)

    def loader(self) -> GroupLoader:
        return KeyedLoader(self, self._shards)

    def snapshot(self) -> GroupSnapshot:
        return KeyedSnapshot(self, self._shards, self.keying)

    def table_stats(self) -> dict[str, TableStats]:
        rows, added = [], []
        for index, shard in enumerate(self._shards):
            with self.home.on(index):
                rows.append(shard.count_rows())
                added.append(shard.added.sparse_read(tf.range(len(self.members)) + 1))
        with on_host():
            totals = (tf.unstack(tf.add_n(each), len(self.members)) for each in (rows, added))
            return {
                m.name: TableStats(*each) for m, *each in zip(self.members, *totals, strict=True)
            }

    def free(self) -> list[tf.Operation]:
        ops = []
        for index, shard in enumerate(self._shards):
            with self.home.on(index):
                ops += shard.free()
        return ops


class _Lookups(Binding):
    """Lets the model gather from stand-ins, and then replaces those ops."""

    def __init__(self, group: KeyedGroup, pull: Pull) -> None:
        self._group = group
        self._pull = pull
        self._members: dict[tf.Operation, VariableSpec] = {}
        self._fetched: list[tuple[KeyChange, tf.Tensor]] = []
        self._is_training = False

    def value(self, spec: VariableSpec) -> KeyedTable:
        def look_up(keys: tf.Tensor, training: bool) -> tf.Tensor:
            self._is_training = training and bool(self._group.optimizer)
            stand_in = tf.gather(tf.zeros([1, self._group.width]), keys)
            self._members[stand_in.op] = spec
            return tf.identity(stand_in)

        return KeyedTable(look_up, lambda: self._group.rows(spec))

    def lookups(self) -> list[tf.Operation]:
        return list(self._members)

    def answer(self, lookups: Sequence[tf.Operation]) -> None:
        group, members = self._group, [self._members[op] for op in lookups]
        given = [op.inputs[1] for op in lookups]
        with on_host():
            ids = JoinedIds(given)
            salts = ids.of_lookup([mixing.salt(member.name) for member in members])
            codes, places = tf.unique(mixing.mix(ids.ids) ^ salts)
            tables = ids.of_lookup([group.members.index(member) + 1 for member in members])
            tables = tf.where(tf.equal(ids.ids, MISSING_KEY), tf.constant(0, tf.int64), tables)
            columns = [codes, tf.math.unsorted_segment_max(tables, places, tf.size(codes))]
            if self._is_training and group.keying.min_count > 1:
                columns.append(_rows_of_each(given, places, tf.size(codes)))
            keys = tf.stack(columns, 1)
        vectors, is_trained = group.look_up(keys, self._pull, training=self._is_training)
        rows = tf.identity(vectors)
        ids.answer(lookups, tf.ensure_shape(rows, [None, group.width]), places)
        self._fetched.append((KeyChange(rows, keys), is_trained))

    def sources(self) -> list[tf.Tensor]:
        return [fetched.values for fetched, _ in self._fetched] if self._group.optimizer else []

    def change(self, gradients: Sequence[tf.Tensor | None], share: Share) -> Change | None:
        changes, optimizer = [], self._group.optimizer
        for (fetched, is_trained), gradient in zip(self._fetched, gradients, strict=False):
            if gradient is None:
                continue
            gradient, keys = for_each_row(gradient, fetched.values), fetched.keys
            if optimizer and optimizer.clip_norm:
                gradient = tf.where(is_trained[:, None], gradient, 0.0)
            if self._group.keying.min_count > 1:
                # A share with no rows holds a stand-in row, which must not count.
                with on_host():
                    keys *= tf.stack([1, 1, tf.cast(share.fraction > 0, tf.int64)])
            changes.append(KeyChange(gradient, keys))
        return combine(changes) if changes else None


def _rows_of_each(given: Sequence[tf.Tensor], places: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """In how many rows each distinct key is. The first axis of a lookup's keys is the rows."""
    rows = []
    for keys in given:
        size, height = tf.size(keys), tf.concat([tf.shape(keys), [1]], 0)[0]
        rows.append(tf.range(size) // tf.maximum(size // tf.maximum(height, 1), 1))
    pairs, _ = tf.unique(tf.cast(places, tf.int64) * 2**32 + tf.cast(tf.concat(rows, 0), tf.int64))
    return tf.math.unsorted_segment_sum(tf.ones_like(pairs), pairs // 2**32, count)
