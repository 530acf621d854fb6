"""Embeddings of one width, of which a step reads and updates only the rows that it uses.

The model is built on stand-ins that have an embedding's shape and no contents. Its gathers are
then cut out of the graph and fused, so a model written with plain `embedding_lookup` gets
sharding, sparse updates and one call a ps, and no worker holds an embedding.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graphs import Node, Session, host_of, on_host
from trainer.checkpoints import bundle
from trainer.checkpoints.bundle import ALIGNMENT, Entry, Slice
from trainer.checkpoints.deltas import Chain
from trainer.variables.changes import Change, RowChange, combine
from trainer.variables.group import Binding, Group, Home, Pull, Share, round_up
from trainer.variables.lookups import JoinedIds
from trainer.variables.routing import Router
from trainer.variables.row_files import RowLoader, SliceReader, changes_in
from trainer.variables.saving import Saved, in_checkpoint
from trainer.variables.specs import Optimization, VariableSpec
from trainer.variables.uses import uses_of


class EmbeddingGroup(Group):
    """Each shard holds a run of consecutive rows from every member, and saves its own.

    A row's key is its place in the shards laid end to end. Runs, unlike rows dealt out in turn,
    are slices that a checkpoint can hold, so the number of shards can change between runs.
    """

    def __init__(
        self, members: Sequence[VariableSpec], home: Home, optimization: Optimization | None
    ) -> None:
        shards = len(home.devices)
        self._run_rows = {member: -(-member.shape[0] // shards) for member in members}
        padded = (round_up(rows, ALIGNMENT) for rows in self._run_rows.values())
        *offsets, self._shard_rows = itertools.accumulate(padded, initial=0)
        self._offsets = dict(zip(members, offsets, strict=True))
        self._key_dtype = tf.int32 if self._shard_rows * shards < 2**31 else tf.int64
        self._router = Router(shards, lambda k: (k // self._shard_rows, k % self._shard_rows))
        # An update of the rows that were looked up need not wait to read them and their slots.
        self._known: dict[object, list[tf.Tensor]] = {}
        self.row_shape = members[0].shape[1:]
        super().__init__(members, home, optimization, (self._shard_rows, *self.row_shape))

    def bind(self, pull: Pull) -> Binding:
        return _Lookups(self, pull)

    def keys(self, members: Sequence[VariableSpec], ids: JoinedIds) -> tf.Tensor:
        """The keys of each member's ids."""
        joined, of_member = ids.ids, ids.of_lookup
        # Unchecked, an id past the end of one member would silently read the next.
        outside = (joined < 0) | (joined >= of_member([member.shape[0] for member in members]))
        names = [f"{m.name}, whose ids run from 0 to {m.shape[0] - 1}" for m in members]

        def complain() -> tf.Operation:
            first = tf.argmax(outside)
            culprit = tf.gather(tf.constant(names), ids.source[first])
            words = ["Id", tf.as_string(joined[first]), "is outside table", culprit]
            return tf.Assert(False, [tf.strings.join(words, " ")])

        with tf.control_dependencies([tf.cond(tf.reduce_any(outside), complain, tf.no_op)]):
            keys = joined + of_member([self._offsets[member] for member in members])
        if len(self.shards) > 1:
            run = of_member([self._run_rows[member] for member in members])
            keys += joined // run * (self._shard_rows - run)
        return tf.cast(keys, self._key_dtype)

    def gather(self, keys: tf.Tensor, pull: Pull) -> tf.Tensor:
        """The rows with these keys, fetched in one call to each shard."""
        parts = []
        for shard, rows in enumerate(self._router.keys(keys)):
            with self.home.on(shard, pull.after):
                state = self._live[shard][: 1 if self.home.is_shared else None]
                values = [variable.sparse_read(rows) for variable in state]
                parts.append(self.narrowed(values[0]))
            if not self.home.is_shared:
                self._known[rows.ref()] = values
        return self.widened(pull.arrived(self._router.collect(parts, keys)))

    def split(self, change: RowChange) -> list[RowChange]:  # type: ignore[override]
        values, keys = change.values, change.keys
        return list(map(RowChange, self._router.deal(values, keys), self._router.keys(keys)))

    def apply(self, shard: int, change: RowChange, step: tf.Tensor) -> tf.Operation:  # type: ignore[override]
        known = self._known.get(change.keys.ref(), ())
        return self._optimize(shard, change.values, change.keys, step, known)

    def restore(self, saved: Saved, after: Sequence[Node]) -> list[Node]:
        """The weights and each slot side by side, and of each only one slice at a time."""
        last = list(after)
        for shard in self.shards:
            with self.home.on(shard, last):
                last[shard] = tf.group(
                    [self._fill(saved, shard, i) for i in range(len(self.parts))]
                )
        if saved.has_deltas:
            loaders = []
            for shard in self.shards:
                with self.home.on(shard), on_host(), tf.control_dependencies([saved.permit(shard)]):
                    loaders.append(RowLoader(self, self._live[shard]))
            saved.loaders.append(functools.partial(self._catch_up, SliceReader(tf.int64), loaders))
        return last

    def _catch_up(
        self, reader: SliceReader, loaders: Sequence[RowLoader], session: Session, chain: Chain
    ) -> None:
        members = {member.name: member for member in self.members}
        for delta in chain.deltas:
            for values, tables in changes_in(session, reader, delta, members):
                columns = []
                for name, (places, ids) in tables.items():
                    owners, rows = np.divmod(ids, self._run_rows[members[name]])
                    columns.append((places, owners, rows + self._offsets[members[name]]))
                places, owners, rows = map(np.concatenate, zip(*columns, strict=True))
                for shard, loader in enumerate(loaders):
                    if (own := owners == shard).any():
                        loader.load(session, delta, values, places[own], rows[own])

    def _fill(self, saved: Saved, shard: int, index: int) -> tf.Operation:
        variable, slot = self._live[shard][index], self.parts[index]
        freed = tf.raw_ops.DestroyResourceOp(resource=variable.handle, ignore_lookup_error=True)
        with tf.control_dependencies([freed]):
            # Graph optimisers would compute a constant one too, only to find it too large to keep.
            with on_host():
                shape = tf.constant(self._shape(slot), tf.int64) + saved.zero
            first = np.array(slot.first, self.dtype.as_numpy_dtype)
            done = variable.assign(tf.fill(shape, first), read_value=False)
        for weights, offset in self._slices(shard):
            part, origin = in_checkpoint(weights, slot), saved.whole_in(weights.tensor)
            if not slot.name or part.tensor.name in origin.names:
                with on_host(), tf.control_dependencies([done]):
                    (rows,) = bundle.restore(origin.prefix, [part])
                    places = tf.range(tf.shape(rows, self._key_dtype)[0]) + offset
                done = tf.raw_ops.ResourceScatterUpdate(
                    resource=variable.handle, indices=places, updates=rows
                )
        return done

    def _entries(self, shards: Sequence[tf.Tensor]) -> Iterator[tuple[str | None, Entry]]:
        for shard, packed in enumerate(shards):
            with tf.device(packed.device):
                entries = [(p, packed[at : at + len(p.rows)]) for p, at in self._slices(shard)]
            yield from ((host_of(self.home.devices[shard]), entry) for entry in entries)

    def _slices(self, shard: int) -> Iterator[tuple[Slice, int]]:
        """The members' rows that a shard holds, and where each slice starts in it."""
        for run, offset in self._runs(shard):
            for part in run.tensor.slices(run.rows):
                yield part, offset + part.rows.start - run.rows.start

    def _runs(self, shard: int) -> Iterator[tuple[Slice, int]]:
        for member, count in self._run_rows.items():
            if run := range(member.shape[0])[shard * count : (shard + 1) * count]:
                yield Slice(member, run), self._offsets[member]


class _Lookups(Binding):
    def __init__(self, group: EmbeddingGroup, pull: Pull) -> None:
        self._group = group
        self._pull = pull
        self._graph = tf.compat.v1.get_default_graph()
        self._stand_ins: dict[VariableSpec, tf.Tensor] = {}
        self._members: dict[tf.Operation, VariableSpec] = {}
        self._fetched: list[RowChange] = []

    def value(self, spec: VariableSpec) -> tf.Tensor:
        # `forward` may ask from inside a cond or a loop of its own.
        with self._graph.as_default():
            shape = tf.constant(spec.shape, tf.int64)
            self._stand_ins[spec] = tf.broadcast_to(tf.zeros([], spec.dtype), shape)
        return self._stand_ins[spec]

    def lookups(self) -> list[tf.Operation]:
        for member in (member for member in self._group.members if member in self._stand_ins):
            self._members.update(dict.fromkeys(uses_of(self._stand_ins[member]).lookups, member))
        return list(self._members)

    def answer(self, lookups: Sequence[tf.Operation]) -> None:
        group = self._group
        with on_host():
            ids = JoinedIds([op.inputs[1] for op in lookups])
            keys, places = tf.unique(group.keys([self._members[op] for op in lookups], ids))
        with group.beside_model():
            rows = tf.identity(group.gather(keys, self._pull))
            ids.answer(lookups, tf.ensure_shape(rows, [None, *group.row_shape]), places)
        self._fetched.append(RowChange(rows, keys))

    def finish(self) -> None:
        """A summary, a hook or an evaluation may read a member whole."""
        for member, stand_in in self._stand_ins.items():
            if uses_of(stand_in).others:
                with on_host():
                    every = JoinedIds([tf.range(member.shape[0], dtype=tf.int64)])
                    keys = self._group.keys([member], every)
                    tf_private.redirect(stand_in, self._group.gather(keys, self._pull))

    def sources(self) -> list[tf.Tensor]:
        return [fetched.values for fetched in self._fetched] if self._group.optimizer else []

    def change(self, gradients: Sequence[tf.Tensor | None], share: Share) -> Change | None:
        shape = [None, *self._group.row_shape]
        changes = [
            fetched.with_values(tf.ensure_shape(gradient, shape))
            for fetched, gradient in zip(self._fetched, gradients, strict=False)
            if gradient is not None
        ]
        return combine(changes) if changes else None
