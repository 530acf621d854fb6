"""A Keras model with batch statistics, randomness and an embedding."""

import gin
import keras


@gin.configurable
def build(schema):
    x = keras.Input(schema.features["x"].shape, name="x")
    row = keras.Input((), dtype="int64", name="row")
    hidden = keras.layers.BatchNormalization(momentum=0.9, name="norm")(x * 2 + 5)
    hidden = keras.layers.Dense(8)(hidden) + keras.layers.Embedding(256, 8, name="rows")(row)
    return keras.Model(
        {"x": x, "row": row}, keras.layers.Dense(1)(keras.layers.Dropout(0.1)(hidden))
    )
