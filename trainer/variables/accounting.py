"""Refuses a model whose graph reads any state that the trainer does not hold."""

from collections.abc import Collection, Iterable

import tensorflow as tf

from trainer.errors import ConfigError

# These resources keep nothing from one step to the next. A static table is filled in each session.
_STATELESS = ("HashTable", "AnonymousHashTable", "TensorArray", "Stack", "Mutex", "SummaryWriter")
_VARIABLE_REMEDY = (
    "Make it with tf.compat.v1.get_variable. In a Keras model, make it with add_weight, in a layer "
    "that is an attribute of the model or of one of its layers, and not in a metric."
)
_OTHER_REMEDY = (
    "Keep what changes in a variable from get_variable or in a table from context.embedding, and "
    "take all data from the features."
)


def check_state_is_held(ops: Iterable[tf.Operation], held: Collection[tf.Operation]) -> None:
    """`held` has the ops that make the trainer's own variables."""
    for op in ops:
        if _makes_state(op) and op not in held:
            remedy = _VARIABLE_REMEDY if op.type.startswith("Var") else _OTHER_REMEDY
            raise ConfigError(
                f"The model reads {op.name!r} (a {op.type} op), which the trainer does not hold, "
                f"so it would be neither trained nor saved. {remedy}"
            )


def _makes_state(op: tf.Operation) -> bool:
    """Whether a resource begins at this op, as opposed to passing through it."""
    is_argument = op.type == "Placeholder" and op.graph.building_function
    return (
        any(map(_is_handle, op.outputs))
        and not any(map(_is_handle, op.inputs))
        and not (is_argument or op.type.startswith(_STATELESS))
    )


def _is_handle(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype
