"""Searches a graph: for what an op needs, what needs it, and how a variable is read."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graphs import Node

# These take a variable and row numbers, as a gather does, and then pool the rows.
POOLS = {
    f"SparseSegment{kind}{ending}"
    for kind in ("Sum", "Mean", "SqrtN")
    for ending in ("", "WithNumSegments")
}
_SHAPES = ("Shape", "Size", "Rank", "VariableShape")
# These only select and rearrange the values of their first input.
_MOVES = {"Cast", "ExpandDims", "GatherNd", "GatherV2", "Reshape", "Squeeze", "StridedSlice"}


class Uses(NamedTuple):
    """The ops that take some of a tensor's rows, and those that need all of it."""

    lookups: list[tf.Operation]
    others: list[tf.Operation]


def uses_of(tensor: tf.Tensor) -> Uses:
    """Sorts the ops that read a tensor's values into lookups and others."""
    uses = Uses([], [])
    for source, op in _users(tensor):
        if _is_lookup(source, op):
            uses.lookups.append(op)
        else:
            uses.others.append(op)
    return uses


def gathers_by(ids: tf.Tensor) -> list[tf.Operation] | None:
    """The lookups that these ids reach, or None if the model also computes with them."""
    found: list[tf.Operation] = []
    for source, op in _users(ids):
        if op.type in _MOVES and all(tensor is not source for tensor in op.inputs[1:]):
            further = gathers_by(op.outputs[0])
            if further is None:
                return None
            found += further
        elif _is_lookup(op.inputs[0], op) and op.inputs[1] is source:
            found.append(op)
        elif op.type != "Identity":
            return None
    return found


def upstream(nodes: Iterable[Node], *, control: bool = True, since: int = 0) -> set[tf.Operation]:
    """Every op that must run for these to, their own included.

    With `since`, a version of the graph, it has only the ops that were made after that.
    """

    def is_new(op: tf.Operation) -> bool:
        return tf_private.creation_order(op) > since

    def before(op: tf.Operation) -> list[tf.Operation]:
        waits = op.control_inputs if control else []
        return list(filter(is_new, [*(given.op for given in op.inputs), *waits]))

    ops = [node if isinstance(node, tf.Operation) else node.op for node in nodes]
    return {*filter(is_new, ops), *_reached(ops, before)}


def with_inner_ops(ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """These ops in the order that they were made, and those in their conds, loops and functions."""
    for op in sorted(ops, key=tf_private.creation_order):
        yield op
        for name in itertools.chain(*tf_private.functions_of(op).values()):
            yield from with_inner_ops(tf_private.open_function(op.graph, name).get_operations())


def downstream(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """Every op that needs a result of one of these."""
    return _reached(ops, lambda op: [user for out in op.outputs for user in out.consumers()])


def _reached(
    ops: Iterable[tf.Operation], following: Callable[[tf.Operation], list[tf.Operation]]
) -> set[tf.Operation]:
    found: set[tf.Operation] = set()
    stack = list(ops)
    while stack:
        fresh = set(following(stack.pop())) - found
        found |= fresh
        stack += fresh
    return found


def _is_lookup(source: tf.Tensor, op: tf.Operation) -> bool:
    if op.inputs[0] is not source:
        return False
    if op.type == "GatherV2":
        return tf.get_static_value(op.inputs[2]) == 0 and not op.get_attr("batch_dims")
    return op.type in POOLS or (op.type == "ResourceGather" and not op.get_attr("batch_dims"))


def _users(tensor: tf.Tensor) -> Iterator[tuple[tf.Tensor, tf.Operation]]:
    """Each op that reads a tensor's values, past any identities, and the input that it reads."""
    # Sorted, because every worker must build its lookups in the same order.
    for op in sorted(tensor.consumers(), key=tf_private.creation_order):
        if op.type in ("Identity", "ReadVariableOp") and op.outputs[0].consumers():
            yield from _users(op.outputs[0])
        elif op.type not in _SHAPES:
            yield tensor, op
