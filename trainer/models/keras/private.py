"""Every use of Keras's private parts. Check these when its version bound is raised."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    return list(model._flatten_layers())


def child_layers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._layers)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def functional(model: keras.Layer) -> keras.Layer:
    """The Functional model inside a Sequential one, or else the model itself."""
    return getattr(model, "_functional", None) or model


def pending_initializer(variable: keras.Variable) -> object:
    """What will give a variable its value, if it has none yet."""
    return variable._initializer


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    return get_keras_mask(tensor)


@contextlib.contextmanager
def global_seeds(generator: keras.random.SeedGenerator) -> Iterator[None]:
    """Replaces the generator that random ops use when they are given no seed."""
    original = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, generator)
    try:
        yield
    finally:
        global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, original)
