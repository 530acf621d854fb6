"""Calls a Keras model on the trainer's variables.

In a graph, Keras would silently leave batch statistics as they are and repeat one dropout mask.
Called statelessly, it hands back every change, and takes its seeds from the trainer.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.errors import ConfigError
from trainer.model import Context
from trainer.models.keras import private
from trainer.models.keras.build import Built, Vocabulary, Weight

v1 = tf.compat.v1


def call(built: Built, features: dict[str, tf.Tensor], context: Context) -> Any:
    variables = [_get_variable(weight) for weight in built.weights]
    values = [_value(*pair) for pair in zip(built.weights, variables, strict=True)]
    state = [(weight.variable, value) for weight, value in zip(built.weights, values, strict=True)]
    state += [(v, tf.zeros(v.shape, v.dtype)) for v in built.model.metrics_variables]
    seeds = [v for v in built.model.variables if v.name == "seed_generator_state"]
    for index, seed in enumerate([*seeds, built.global_seeds.state]):
        # Keras adds 1 for each draw, which without this hash would be the next batch's seed.
        hashed = tf.random.stateless_uniform(
            [2], context.seed(f"keras/{index}"), 0, 2**30, tf.int64
        )
        state.append((seed, hashed))

    scope = keras.StatelessScope(state, collect_losses=True, initialize_variables=False)
    with _in_graph(built), private.global_seeds(built.global_seeds), scope:
        inputs = keras.tree.map_structure(features.__getitem__, built.inputs)
        outputs = built.model(inputs, training=context.training)
        losses = scope.losses + [
            variable.regularizer(value)
            for variable, value in state[: len(values)]
            if variable.trainable and variable.regularizer is not None
        ]

    for weight, variable, value in zip(built.weights, variables, values, strict=True):
        latest = scope.get_current_value(weight.variable)
        if context.training and not weight.variable.trainable and latest is not value:
            update = variable.assign(latest, read_value=False)
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update)
    for loss in losses:
        total = tf.reduce_sum(tf.cast(loss, tf.float32))
        v1.add_to_collection(v1.GraphKeys.REGULARIZATION_LOSSES, total)
    return outputs


def _get_variable(weight: Weight) -> tf.Tensor | tf.Variable:
    variable = weight.variable
    return v1.get_variable(
        weight.name,
        shape=variable.shape.as_list() if callable(weight.initial) else None,
        dtype=tf.as_dtype(variable.dtype),
        initializer=weight.initial,
        trainable=variable.trainable,
    )


def _value(weight: Weight, variable: tf.Tensor | tf.Variable) -> tf.Tensor:
    value = tf.convert_to_tensor(variable)
    if weight.variable.constraint is None or not weight.variable.trainable:
        return value
    # Only the optimizer may write a weight, so the constraint applies as it is read.
    return tf.stop_gradient(weight.variable.constraint(value)) + (value - tf.stop_gradient(value))


@contextlib.contextmanager
def _in_graph(built: Built) -> Iterator[None]:
    """Replaces, for one call, the eager state that a graph cannot read."""
    originals = [vars(holder)[attribute] for holder, attribute, _ in built.captured]
    try:
        for holder, attribute, value in built.captured:
            vars(holder)[attribute] = (
                _table(value) if isinstance(value, Vocabulary) else tf.constant(value)
            )
        yield
    except RuntimeError as error:
        if "EagerTensor" not in str(error):
            raise
        raise ConfigError(
            "The Keras model holds an eager tensor that the training graph cannot read. Keep it "
            f"as a NumPy array, a weight, or a direct attribute of its layer. {error}"
        ) from error
    finally:
        for (holder, attribute, _), original in zip(built.captured, originals, strict=True):
            vars(holder)[attribute] = original


def _table(vocabulary: Vocabulary) -> tf.lookup.StaticHashTable:
    with tf.init_scope():
        contents = tf.lookup.KeyValueTensorInitializer(vocabulary.keys, vocabulary.values)
        table = tf.lookup.StaticHashTable(contents, vocabulary.default)
    # Lookup layers compare the size in Python.
    table.size = lambda: len(vocabulary.keys)
    return table
