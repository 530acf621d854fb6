"""Embeddings of one width, of which a step reads and updates only the rows that it uses.

The model is built on stand-ins that have an embedding's shape and no contents. Its gathers are
then cut out of the graph and fused, so a model written with plain `embedding_lookup` gets
sharding, sparse updates and one call a ps, and no worker holds an embedding.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.base import tf_private
from trainer.base.calls import Call
from trainer.base.graph_search import uses_of
from trainer.base.graphs import Node, on_host
from trainer.checkpoints.bundle import ALIGNMENT, Slice
from trainer.checkpoints.groups import GroupLoader, RowReader
from trainer.checkpoints.reading import ChainReader, Piece
from trainer.model import Gradients
from trainer.tracing.lookups import JoinedIds
from trainer.tracing.specs import Optimization, VariableSpec
from trainer.variables.changes import Change, RowChange, combine, for_each_row, sum_rows
from trainer.variables.group import Binding, Group, Home, Pull, Share, round_up
from trainer.variables.routing import Router
from trainer.variables.rows import MOST_ROWS, destroy


class EmbeddingGroup(Group):
    """Tables of a fixed size. Each shard holds a run of consecutive rows from every member.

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
        self.row_dtype = tf.int32 if self._shard_rows < MOST_ROWS else tf.int64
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
        fetched = []
        for shard, rows in enumerate(self._router.keys(keys)):
            with pull.on(self.home, shard):
                state = self.live[shard][: 1 if self.home.is_shared else None]
                values = [variable.sparse_read(rows) for variable in state]
                fetched.append(self.narrowed(values[0]))
            if not self.home.is_shared:
                self._known[rows.ref()] = values
        return self.widened(pull.arrived(self._router.collect(fetched, keys)))

    def split(self, change: RowChange) -> list[RowChange]:  # type: ignore[override]
        values, keys = change.values, change.keys
        return list(map(RowChange, self._router.deal(values, keys), self._router.keys(keys)))

    def apply(self, shard: int, change: RowChange, step: tf.Tensor) -> tf.Operation:  # type: ignore[override]
        known = self._known.get(change.keys.ref(), ())
        return self._optimize(shard, change.values, change.keys, step, known)

    def loader(self) -> GroupLoader:
        return _Loader(self)

    def reset(self, shard: int, step: tf.Tensor) -> list[Node]:
        """Builds the ops that make a shard ready to be filled with the rows of a step."""
        ops = []
        for slot, variable in zip(self.slots, self.live[shard], strict=True):
            with tf.control_dependencies([destroy(variable)]):
                # A constant shape would have the tensor computed while the graph is prepared.
                with on_host():
                    shape = tf.constant(self.shape_of(slot), tf.int64) + tf.minimum(step, 0)
                first = np.array(slot.first, self.dtype.as_numpy_dtype)
                ops.append(variable.assign(tf.fill(shape, first), read_value=False))
        return ops

    def note_loaded(self, shard: int, rows: tf.Tensor, step: tf.Tensor) -> list[Node]:
        """Builds the ops that follow when some rows have been filled from a step's delta."""
        return []

    def members_in(self, shards: Sequence[np.ndarray]) -> Iterator[tuple[VariableSpec, np.ndarray]]:
        for member, count in self._run_rows.items():
            start = self._offsets[member]
            runs = [shard[start : start + count] for shard in shards]
            yield member, np.concatenate(runs)[: member.shape[0]]

    def runs(self, shard: int) -> Iterator[tuple[Slice, int]]:
        """The rows of each member that a shard holds, and where they start in it."""
        for member, count in self._run_rows.items():
            rows = range(member.shape[0])[shard * count : (shard + 1) * count]
            if rows:
                yield Slice(member, rows), self._offsets[member]


class _Loader(GroupLoader):
    def __init__(self, group: EmbeddingGroup) -> None:
        self.tables, self.shards = [member.name for member in group.members], len(group.shards)
        self._group = group
        self._readers = []
        self._notes: dict[int, Call] = {}
        step, resets = tf.compat.v1.placeholder(tf.int64, []), []
        rows = tf.compat.v1.placeholder(group.row_dtype, [None])
        for shard, state in enumerate(group.live):
            with group.home.permitted(shard):
                resets += group.reset(shard, step)
                if noted := group.note_loaded(shard, rows, step):
                    self._notes[shard] = Call(noted, [rows, step])
                self._readers.append(
                    RowReader(group.slots, group.row_dtype, state, is_prefilled=True)
                )
        self._reset = Call(resets, [step])

    def begin(self, reader: ChainReader) -> None:
        self._first_step = reader.chain.base.position.step
        self._reset(self._first_step)

    def load(self, piece: Piece) -> None:
        for shard, reader in enumerate(self._readers):
            places, rows = [], []
            for run, offset in self._group.runs(shard):
                saved = piece.tables.get(run.tensor.name)
                if saved:
                    own = slice(*np.searchsorted(saved.ids, [run.rows.start, run.rows.stop]))
                    places.append(saved.places[own])
                    rows.append(saved.ids[own] + (offset - run.rows.start))
            if any(map(len, rows)):
                reader.read(piece, np.concatenate(places), np.concatenate(rows))
                step = piece.checkpoint.position.step
                if shard in self._notes and step > self._first_step:
                    self._notes[shard](np.concatenate(rows), step)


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
            rows = tf.ensure_shape(group.gather(keys, self._pull), [None, *group.row_shape])
            ids.answer(lookups, rows, places)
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
        changes = [
            fetched.with_values(for_each_row(gradient, fetched.values))
            for fetched, gradient in zip(self._fetched, gradients, strict=False)
            if gradient is not None
        ]
        return combine(changes) if changes else None

    def given_change(self, gradients: Gradients, share: Share) -> Change | None:
        group = self._group
        given = {m: gradients[m.name] for m in group.members if m.name in gradients}
        if not (given and group.optimizer):
            return None
        with on_host():
            ids = JoinedIds([each.indices for each in given.values()])
            keys, places = tf.unique(group.keys(list(given), ids))
        with group.beside_model():
            values = tf.concat([each.values for each in given.values()], 0)
            sums = sum_rows(values, places, tf.size(keys))
            return RowChange(tf.ensure_shape(share.of(sums), [None, *group.row_shape]), keys)
