"""Joins a step's lookups into one, and gives each the rows that were fetched for all."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graphs import on_host
from trainer.variables.uses import POOLS

# A lookup, any identities of its result, and the concat that takes that.
_Way: TypeAlias = list[tf.Operation]


class JoinedIds:
    """The `ids` of several lookups end to end, as int64, and the `counts` that came from each."""

    def __init__(self, ids: Sequence[tf.Tensor]) -> None:
        dtype = ids[0].dtype if len({i.dtype for i in ids}) == 1 else tf.int64
        flat = [tf.cast(i if i.shape.rank == 1 else tf.reshape(i, [-1]), dtype) for i in ids]
        self.counts = tf.concat(tf.shape_n(flat), 0)
        self.ids = tf.cast(tf.concat(flat, 0), tf.int64)
        places = tf.range(tf.size(self.ids))
        self.source = tf.searchsorted(tf.cumsum(self.counts), places, side="right")

    def of_lookup(self, values: Sequence[int]) -> tf.Tensor:
        """For each id, the value of the lookup that it came from."""
        if len(set(values)) == 1:
            return tf.constant(values[0], tf.int64)
        return tf.gather(tf.constant(values, tf.int64), self.source)

    def answer(self, lookups: Sequence[tf.Operation], rows: tf.Tensor, places: tf.Tensor) -> None:
        """Puts `rows` in the place of the lookups. Each id has the place of its own among them."""
        with on_host():
            own = dict(zip(lookups, tf.split(places, self.counts, num=len(lookups)), strict=True))
        joined = _gather_side_by_side(own, rows)
        # A step that reads one of these only through its concat never runs its gather.
        for alike in [[op for op in own if op not in joined], *([op] for op in joined)]:
            if alike:
                with on_host():
                    wanted = [own[op] for op in alike]
                    counts, some = tf.concat(tf.shape_n(wanted), 0), tf.concat(wanted, 0)
                parts = tf.split(tf.gather(rows, some), counts, num=len(alike))
                for op, part in zip(alike, parts, strict=True):
                    _give_rows(op, part, tuple(rows.shape[1:]))


def _gather_side_by_side(
    places: Mapping[tf.Operation, tf.Tensor], rows: tf.Tensor
) -> list[tf.Operation]:
    """Has one gather do for lookups that a concat only lays side by side, and returns those.

    That saves copying every row twice on the way forward, and twice on the way back.
    """
    concats: dict[tf.Operation, list[_Way]] = {}
    for lookup in places:
        is_matrix = lookup.type not in POOLS and lookup.inputs[1].shape.rank == 1
        if is_matrix and rows.shape.rank == 2 and (way := _way_to_concat(lookup)):
            concats.setdefault(way[-1], []).append(way)
    for concat, ways in concats.items():
        waits = _awaited(op for way in ways for op in way)
        inputs = _inputs_of(concat, {way[-2]: places[way[0]] for way in ways}, rows)
        with tf.device(concat.device), tf.control_dependencies(waits):
            whole = tf.concat(inputs, 1)
        whole.set_shape(concat.outputs[0].shape)
        tf_private.redirect(concat.outputs[0], whole)
    return [way[0] for ways in concats.values() for way in ways]


def _way_to_concat(op: tf.Operation) -> _Way:
    """Empty unless a concat of columns is all that comes of the op's result."""
    users = [u for u in op.outputs[0].consumers() if any(out.consumers() for out in u.outputs)]
    if len(users) != 1 or tf_private.has_own_gradient(users[0]):
        return []
    if users[0].type == "ConcatV2" and tf.get_static_value(users[0].inputs[-1]) in (1, -1):
        return [op, *users]
    further = _way_to_concat(users[0]) if users[0].type == "Identity" else []
    return further and [op, *further]


def _inputs_of(
    concat: tf.Operation, places: Mapping[tf.Operation, tf.Tensor], rows: tf.Tensor
) -> list[tf.Tensor]:
    """With one in the place of each run of those that have `places` among the `rows`."""
    inputs: list[tf.Tensor] = []
    for is_ours, run in itertools.groupby(concat.inputs[:-1], lambda given: given.op in places):
        if not is_ours:
            inputs += run
            continue
        columns = [places[given.op] for given in run]
        with on_host():
            across = tf.reshape(tf.stack(columns, 1), [-1])
        inputs.append(tf.reshape(tf.gather(rows, across), [-1, len(columns) * rows.shape[1]]))
    return inputs


def _awaited(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """What the model has these wait for. TensorFlow may note that on an input, such as an axis."""
    noted = (each for op in ops for each in (op, *(given.op for given in op.inputs)))
    return list(dict.fromkeys(first for op in noted for first in op.control_inputs))


def _give_rows(lookup: tf.Operation, rows: tf.Tensor, row_shape: tuple[int, ...]) -> None:
    ids = lookup.inputs[1]
    if waits := _awaited([lookup]):
        with tf.control_dependencies(waits):
            rows = tf.identity(rows)
    if lookup.type in POOLS:
        tf_private.set_input(lookup, 1, tf.range(tf.size(ids, ids.dtype)))
        tf_private.set_input(lookup, 0, rows)
        return
    if ids.shape.rank != 1:
        rows = tf.reshape(rows, tf.concat([tf.shape(ids), tf.constant(row_shape, tf.int32)], 0))
    rows.set_shape(lookup.outputs[0].shape)
    tf_private.redirect(lookup.outputs[0], rows)
