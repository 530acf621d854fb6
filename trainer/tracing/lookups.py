"""Joins a step's lookups into one, and gives each the rows that were fetched for all."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graph_search import POOLS
from trainer.base.graphs import on_host

# A lookup, any identities of its result, and the concat that takes that.
_Path: TypeAlias = list[tf.Operation]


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
        """Replaces the lookups by gathers from `rows`. `places` has each id's index in `rows`."""
        with on_host():
            own = dict(zip(lookups, tf.split(places, self.counts, num=len(lookups)), strict=True))
        joined = _gather_side_by_side(own, rows)
        others = {op: own[op] for op in own if op not in joined}
        if others:
            _gather_together(others, rows)
        # A step that reads one of these only through its concat never runs its gather.
        for op in joined:
            _replace_lookup(op, tf.gather(rows, own[op]), tuple(rows.shape[1:]))


def _gather_together(places: Mapping[tf.Operation, tf.Tensor], rows: tf.Tensor) -> None:
    """Replaces some lookups by one gather, whose result is split among them."""
    with on_host():
        wanted = list(places.values())
        counts, all_places = tf.concat(tf.shape_n(wanted), 0), tf.concat(wanted, 0)
    pieces = tf.split(tf.gather(rows, all_places), counts, num=len(places))
    for lookup, piece in zip(places, pieces, strict=True):
        _replace_lookup(lookup, piece, tuple(rows.shape[1:]))


def _gather_side_by_side(
    places: Mapping[tf.Operation, tf.Tensor], rows: tf.Tensor
) -> list[tf.Operation]:
    """Replaces each concat of lookups by one gather, and returns those lookups.

    That saves copying every row twice on the way forward, and twice on the way back.
    """
    concats: dict[tf.Operation, list[_Path]] = {}
    for lookup in places:
        is_matrix = lookup.type not in POOLS and lookup.inputs[1].shape.rank == 1
        path = _path_to_concat(lookup) if is_matrix and rows.shape.rank == 2 else []
        if path:
            concats.setdefault(path[-1], []).append(path)
    for concat, paths in concats.items():
        waits = _control_inputs(op for path in paths for op in path)
        inputs = _joined_inputs(concat, {path[-2]: places[path[0]] for path in paths}, rows)
        with tf.device(concat.device), tf.control_dependencies(waits):
            whole = tf.concat(inputs, 1)
        whole.set_shape(concat.outputs[0].shape)
        tf_private.redirect(concat.outputs[0], whole)
    return [path[0] for paths in concats.values() for path in paths]


def _path_to_concat(op: tf.Operation) -> _Path:
    """The ops from this one to a concat of columns, or none if its result has any other use."""
    users = [u for u in op.outputs[0].consumers() if any(out.consumers() for out in u.outputs)]
    if len(users) != 1 or tf_private.has_own_gradient(users[0]):
        return []
    if users[0].type == "ConcatV2" and tf.get_static_value(users[0].inputs[-1]) in (1, -1):
        return [op, *users]
    further = _path_to_concat(users[0]) if users[0].type == "Identity" else []
    return [op, *further] if further else []


def _joined_inputs(
    concat: tf.Operation, places: Mapping[tf.Operation, tf.Tensor], rows: tf.Tensor
) -> list[tf.Tensor]:
    """The concat's inputs, with one gather for each run of those that have `places` in `rows`."""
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


def _control_inputs(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """What these ops wait for. TensorFlow may note that on an input, such as an axis."""
    waits: list[tf.Operation] = []
    for op in ops:
        waits += op.control_inputs
        for given in op.inputs:
            waits += given.op.control_inputs
    return list(dict.fromkeys(waits))


def _replace_lookup(lookup: tf.Operation, rows: tf.Tensor, row_shape: tuple[int, ...]) -> None:
    ids = lookup.inputs[1]
    waits = _control_inputs([lookup])
    if waits:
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
