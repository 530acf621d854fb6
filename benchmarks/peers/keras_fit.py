"""Keras `fit` in one process: with every default, or tuned."""

from typing import Any

import keras
import numpy as np

from benchmarks import data
from benchmarks.order import Order
from benchmarks.peers import tf_parts
from benchmarks.peers.meter import Meter

FOR_EVER = 1_000_000


def build(name: str) -> keras.Model:
    layers = keras.layers
    if name == "mlp":
        hidden = [layers.Dense(width, "relu") for width in data.MLP_WIDTHS[1:-1]]
        body = [layers.Flatten(), *hidden]
    else:
        body = [
            layers.Reshape((28, 28, 1)),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPool2D(),
            layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.MaxPool2D(),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(128, "relu"),
            layers.Dropout(0.25),
        ]
    pixels = keras.Input((28, 28), dtype="uint8")
    return keras.Sequential([pixels, layers.Rescaling(1 / 255), *body, layers.Dense(10)])


class EachEpoch(keras.callbacks.Callback):
    """Looks only between epochs, because a callback on every batch would slow `fit`."""

    def __init__(self, meter: Meter, rows: int) -> None:
        super().__init__()
        self._meter, self._rows = meter, rows

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training = self._meter.finished((epoch + 1) * self._rows)


class EachExecution(keras.callbacks.Callback):
    def __init__(self, meter: Meter) -> None:
        super().__init__()
        self._meter = meter

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps = int(self.model.optimizer.iterations)
        self.model.stop_training = self._meter.finished(steps * data.IMAGE_BATCH)


def main(order: Order) -> None:
    tf_parts.set_threads(order)
    keras.utils.set_random_seed(order.seed)
    model = build(order.settings["model"])
    train = data.fashion(order.fashion_dir, "train")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if "steps" not in order.settings:
        model.compile("adam", loss)
        callback = EachEpoch(Meter(order), len(train[0]))
        model.fit(*train, batch_size=data.IMAGE_BATCH, epochs=FOR_EVER, callbacks=[callback])
        return

    images, labels = data.fashion(order.fashion_dir, "t10k")

    def accuracy() -> float:
        logits = [model.predict_on_batch(part) for part in np.split(images, 80)]
        return float(np.mean(np.concatenate(logits).argmax(axis=1) == labels))

    model.compile(
        keras.optimizers.Adam(data.ADAM_RATE),
        loss,
        steps_per_execution=order.settings["steps"],
        jit_compile=order.settings["xla"],
    )
    model.fit(
        tf_parts.batches(train, data.IMAGE_BATCH, order.seed),
        steps_per_epoch=FOR_EVER,
        shuffle=False,
        verbose=0,
        callbacks=[EachExecution(Meter(order, accuracy))],
    )


if __name__ == "__main__":
    main(Order.from_command_line())
