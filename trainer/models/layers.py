"""The few layers that the built-in models share."""

import tensorflow as tf

from trainer.model import Context

get_variable = tf.compat.v1.get_variable


def dense(values: tf.Tensor, width: int, name: str) -> tf.Tensor:
    kernel = get_variable(f"{name}/kernel", [values.shape[-1], width])
    return tf.nn.bias_add(values @ kernel, bias(name, width))


def bias(name: str, width: int) -> tf.Tensor:
    return get_variable(f"{name}/bias", [width], initializer=tf.compat.v1.zeros_initializer())


def dropout(values: tf.Tensor, rate: float, name: str, context: Context) -> tf.Tensor:
    if not (context.training and rate):
        return values
    kept = tf.random.stateless_uniform(tf.shape(values), context.seed(name), alg="philox") >= rate
    return values * (tf.cast(kept, values.dtype) * (1 / (1 - rate)))
