"""Tells which resource variables an op reads or writes, through any cond, loop or function."""

import itertools

import tensorflow as tf

from trainer.base import tf_private

_READS = {
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("VarIsInitializedOp", "DisableCopyOnRead"),
}
# Each of these gives back, as an output, the input that has the same index.
_PASSES = {"Identity", "IdentityN", "While", "StatelessWhile"}
# The first input of these chooses a branch, and the others are its arguments.
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile", *_BRANCHES}


def origin(handle: tf.Tensor) -> tf.Tensor:
    """The handle as its variable made it, before any op passed it on."""
    while handle.op.type in _PASSES:
        handle = handle.op.inputs[handle.value_index]
    return handle


def handles_of(op: tf.Operation) -> list[tf.Tensor]:
    """The origin of each resource that an op takes."""
    return [origin(given) for given in op.inputs if given.dtype == tf.resource]


def written_by(op: tf.Operation) -> list[tf.Tensor]:
    """The origin of each resource that an op may change."""
    return [
        origin(given)
        for index, given in enumerate(op.inputs)
        if given.dtype == tf.resource and _writes(op, index)
    ]


def _writes(op: tf.Operation, index: int) -> bool:
    if op.type not in _CALLS:
        return op.type not in _READS and op.type not in _PASSES
    for name in itertools.chain(*tf_private.functions_of(op).values()):
        function = tf_private.open_function(op.graph, name)
        argument = function.inputs[index - (op.type in _BRANCHES)]
        written = (handle for inner in function.get_operations() for handle in written_by(inner))
        if any(handle is argument for handle in written):
            return True
    return False


def is_added_to(handle: tf.Tensor) -> bool:
    """Whether every write to a variable adds something to it, or takes something away."""

    def source(tensor: tf.Tensor) -> tf.Operation:
        is_same = tensor.op.type in ("Identity", "Cast")
        return source(tensor.op.inputs[0]) if is_same else tensor.op

    def adds(write: tf.Operation) -> bool:
        if write.type != "AssignVariableOp":
            return write.type in ("AssignAddVariableOp", "AssignSubVariableOp")
        total = source(write.inputs[1])
        terms = map(source, total.inputs) if total.type in ("Add", "AddV2") else ()
        return any(op.type == "ReadVariableOp" and op.inputs[0] is handle for op in terms)

    return all(adds(op) for op in handle.consumers() if any(h is handle for h in written_by(op)))
