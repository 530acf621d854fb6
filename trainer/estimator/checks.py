"""Refuses the constructs whose result a checkpoint could not hold, or a restart not repeat."""

from collections.abc import Collection, Iterable

import tensorflow as tf

from trainer.base.graph_search import with_inner_ops
from trainer.base.variable_access import written_by
from trainer.errors import ConfigError
from trainer.estimator import private
from trainer.estimator.batches import Input
from trainer.estimator.private import EstimatorSpec
from trainer.estimator.refusal import here, place_of, refusal
from trainer.tracing.inventory import makes_state
from trainer.tracing.random_ops import is_random, replacement_for

v1 = tf.compat.v1


def check_step_ops(
    ops: Collection[tf.Operation],
    variables: Collection[tf.Operation],
    local_variables: Iterable[tf.Variable],
    for_weights: Collection[tf.Operation],
) -> None:
    """`variables` are the ops of the global ones, and the weights depend on those `for_weights`."""
    local = {each.op for each in local_variables}
    written = {handle.op for op in ops for handle in written_by(op)}
    for op in sorted(local & written & {*for_weights}, key=str):
        raise refusal(
            place_of(op),
            f"weights that depend on the local variable {op.name!r}, which no checkpoint has",
            "Make it a global variable.",
        )
    for outer in ops:
        for op in with_inner_ops([outer]):
            if makes_state(op) and op not in variables and op not in local:
                raise refusal(
                    place_of(outer),
                    f"{op.name!r} (a {op.type} op), whose contents it could not save",
                    "Keep what changes in global variables. For a table that grows, see "
                    "context.embedding.",
                )
            if is_random(op):
                _check_can_repeat(op, outer)


def _check_can_repeat(op: tf.Operation, outer: tf.Operation) -> None:
    try:
        replacement_for(op)
    except ConfigError as error:
        raise ConfigError(f"{place_of(outer)}: {error}") from None


def saver_of(spec: EstimatorSpec) -> tf.compat.v1.train.Saver | None:
    """The program's own Saver, if it has one. It must save the variables under their own names."""
    names = [private.partition_of(variable)[0] for variable in v1.global_variables()]
    saver = spec.scaffold.saver or next(iter(v1.get_collection(v1.GraphKeys.SAVERS)), None)
    is_plain = isinstance(saver, v1.train.Saver)
    if saver and not (is_plain and {*private.names_in(saver)} <= {*names}):
        raise refusal(
            here(),
            "a Scaffold whose saver renames the variables, or saves anything else",
            "Give it a tf.compat.v1.train.Saver of variables under their own names, or none.",
        )
    return saver


def check_input(source: Input, variables: Collection[tf.Variable]) -> None:
    """Refuses an input that could not be read ahead, apart from the training."""
    for variable in (each for each in variables if each.op in source.ops):
        raise refusal(
            place_of(next(op for op in variable.handle.consumers() if op in source.ops)),
            f"an input_fn that reads the variable {variable.op.name!r}",
            "Use it in the model_fn.",
        )
    runners = source.graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS)
    for op in (op for op in source.ops if op.type.startswith("QueueDequeue") and not runners):
        raise refusal(
            place_of(op), "a queue that has no QueueRunner", "Add one, or read with tf.data."
        )
