"""Reads from a graph how a model uses a variable."""

from collections.abc import Iterable, Iterator

import tensorflow as tf

from trainer.base import tf_private


def gathers_of(tensor: tf.Tensor) -> list[tf.Operation] | None:
    """The ops that take rows of `tensor`; None when anything else uses it."""
    gathers = []
    for op in _users(tensor):
        if op.type == "ResourceGather":
            axis = 0
        elif op.type == "GatherV2" and op.inputs[0].dtype == tensor.dtype:
            axis = tf.get_static_value(op.inputs[2])
        else:
            return None
        if axis != 0 or op.get_attr("batch_dims") != 0:
            return None
        gathers.append(op)
    return gathers


def downstream(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """Every op that needs a result of one of these."""
    found: set[tf.Operation] = set()
    stack = list(ops)
    while stack:
        for user in (user for output in stack.pop().outputs for user in output.consumers()):
            if user not in found:
                found.add(user)
                stack.append(user)
    return found


def _users(tensor: tf.Tensor) -> Iterator[tf.Operation]:
    # Sorted, because every worker must build its lookups in the same order.
    for op in sorted(tensor.consumers(), key=tf_private.creation_order):
        if op.type == "Identity":
            yield from _users(op.outputs[0])
        elif op.type not in ("Shape", "Size", "Rank"):
            yield op
