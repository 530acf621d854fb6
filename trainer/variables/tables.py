"""Turns a model's gathers from its tables into a few fused lookups in the store.

The model is built on stand-ins that have a table's shape and no contents. Its gathers are then
cut out of the graph, so a model written with plain `embedding_lookup` gets sharding, sparse
updates and one call a ps, and no worker holds a table.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.variables.inventory import VariableSpec
from trainer.variables.layout import TableGroup
from trainer.variables.store import Store
from trainer.variables.tracing import gathers_of


@dataclasses.dataclass(frozen=True)
class Lookup:
    """The unique keys that a batch needs from one group, and their rows."""

    group: TableGroup
    keys: tf.Tensor
    rows: tf.Tensor


def stand_in(table: VariableSpec) -> tf.Tensor:
    return tf.broadcast_to(tf.zeros([], table.dtype), tf.constant(table.shape, tf.int64))


def connect(store: Store, stand_ins: Mapping[str, tf.Tensor], after: Sequence[Any]) -> list[Lookup]:
    """Makes every use of the stand-ins read from the store."""
    pending: dict[tf.Operation, tuple[TableGroup, VariableSpec]] = {}
    for group in store.groups:
        if not isinstance(group, TableGroup):
            continue
        for table in group.members:
            if table.name not in stand_ins:
                continue
            gathers = gathers_of(stand_ins[table.name])
            if gathers is None:
                # Only an evaluation graph gets here, such as a full softmax over a sampled one.
                keys = _keys(group, [table], [tf.range(table.shape[0], dtype=tf.int64)])[0]
                _replace(stand_ins[table.name], store.gather(group, keys, after))
            pending.update({op: (group, table) for op in gathers or ()})
    lookups = []
    while pending:
        # Ids that come out of another table must wait for a later round.
        later = _downstream(list(pending))
        rounds: dict[TableGroup, dict[tf.Operation, VariableSpec]] = {}
        for op in [op for op in pending if op not in later]:
            group, table = pending.pop(op)
            rounds.setdefault(group, {})[op] = table
        lookups += [_fuse(store, group, gathers, after) for group, gathers in rounds.items()]
    return lookups


def _fuse(
    store: Store,
    group: TableGroup,
    gathers: Mapping[tf.Operation, VariableSpec],
    after: Sequence[Any],
) -> Lookup:
    ids = [op.inputs[1] for op in gathers]
    all_keys, counts = _keys(group, list(gathers.values()), ids)
    keys, places = tf.unique(all_keys)
    rows = tf.identity(store.gather(group, keys, after))
    parts = tf.split(tf.gather(rows, places), counts, num=len(ids))
    for op, wanted, part in zip(gathers, ids, parts, strict=True):
        if wanted.shape.rank != 1:
            row_shape = tf.constant(group.row_shape, tf.int32)
            part = tf.reshape(part, tf.concat([tf.shape(wanted), row_shape], 0))
        part.set_shape(op.outputs[0].shape)
        _replace(op.outputs[0], part)
    return Lookup(group, keys, rows)


def _keys(
    group: TableGroup, tables: Sequence[VariableSpec], ids: Sequence[tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor]:
    """The keys of all the ids, end to end, and how many came from each tensor."""
    dtype = ids[0].dtype if len({i.dtype for i in ids}) == 1 else tf.int64
    flat = [tf.cast(i if i.shape.rank == 1 else tf.reshape(i, [-1]), dtype) for i in ids]
    counts = tf.concat(tf.shape_n(flat), 0)
    joined = tf.cast(tf.concat(flat, 0), tf.int64)
    source = tf.searchsorted(tf.cumsum(counts), tf.range(tf.size(joined)), side="right")

    def of_table(values: Sequence[int]) -> tf.Tensor:
        if len(set(values)) == 1:
            return tf.constant(values[0], tf.int64)
        return tf.gather(tf.constant(values, tf.int64), source)

    # Unchecked, an id past the end of one table would silently read the next.
    outside = (joined < 0) | (joined >= of_table([table.shape[0] for table in tables]))
    names = [f"{table.name}, whose ids run from 0 to {table.shape[0] - 1}" for table in tables]

    def complain() -> tf.Operation:
        first = tf.argmax(outside)
        culprit = tf.gather(tf.constant(names), source[first])
        words = ["Id", tf.as_string(joined[first]), "is outside table", culprit]
        return tf.Assert(False, [tf.strings.join(words, " ")])

    with tf.control_dependencies([tf.cond(tf.reduce_any(outside), complain, tf.no_op)]):
        keys = joined + of_table([group.offsets[table.name] for table in tables])
    if group.shards > 1:
        run = of_table([group.run_rows[table.name] for table in tables])
        keys += joined // run * (group.shard_rows - run)
    return tf.cast(keys, group.key_dtype), counts


def _downstream(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    found: set[tf.Operation] = set()
    stack = list(ops)
    while stack:
        for user in (user for output in stack.pop().outputs for user in output.consumers()):
            if user not in found:
                found.add(user)
                stack.append(user)
    return found


def _replace(old: tf.Tensor, new: tf.Tensor) -> None:
    for op in old.consumers():
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                op._update_input(index, new)
