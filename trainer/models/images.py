"""Two small classifiers, for images and other arrays of numbers."""

import math
from collections.abc import Sequence

import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Context, Model
from trainer.models import layers


class _Classifier(Model):
    """What MLP and CNN share: dense layers on top, and a softmax over the classes."""

    def __init__(self, hidden: Sequence[int], classes: int | None, dropout: float) -> None:
        name = type(self).__name__
        self._hidden = checks.sizes(f"{name}.hidden", hidden)
        self._classes = checks.optional_whole(f"{name}.classes", classes, 2)
        self._dropout = checks.number(f"{name}.dropout", dropout, below=1)

    def loss(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(_ids(labels), outputs["logits"])

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None
    ) -> dict[str, tf.Tensor | Metric]:
        return {"accuracy": tf.equal(tf.argmax(outputs["logits"], 1), _ids(labels))}

    def _inputs(self, features: dict[str, tf.Tensor]) -> list[tf.Tensor]:
        """Each feature as floats. Bytes are taken for pixels, and scaled to at most 1."""
        inputs = []
        for name, values in sorted(features.items()):
            if values.dtype == tf.string or not values.shape[1:].is_fully_defined():
                raise ConfigError(
                    f"{type(self).__name__} takes numbers of a fixed shape, and {name!r} is not. "
                    "Use WideAndDeep for a table, or write a Model."
                )
            floats = tf.cast(values, tf.float32)
            inputs.append(floats * (1 / 255) if values.dtype == tf.uint8 else floats)
        return inputs

    def _head(self, values: tf.Tensor, context: Context) -> dict[str, tf.Tensor]:
        label, name = context.schema.label, type(self).__name__
        if (
            label is None
            or label.shape not in ((), (1,))
            or label.dtype.startswith(("float", "string"))
        ):
            raise ConfigError(
                f"{name} needs one whole-number label a row, and the data has {label}."
            )
        classes = self._classes or len(context.schema.classes or ())
        if not classes:
            raise ConfigError(f"The data does not say how many classes it has. Set {name}.classes.")
        for index, width in enumerate(self._hidden):
            values = tf.nn.relu(layers.dense(values, width, f"dense{index}"))
            values = layers.dropout(values, self._dropout, f"dense{index}", context)
        return {"logits": layers.dense(values, classes, "logits")}


class MLP(_Classifier):
    """Dense ReLU layers over all the features, flattened. `classes` defaults to the data's."""

    def __init__(
        self, hidden: Sequence[int] = (128,), *, classes: int | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__(hidden, classes, dropout)
        if self._dropout and not self._hidden:
            raise ConfigError(
                "MLP.dropout follows each hidden layer, and there is none. Remove it."
            )

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        return self._head(tf.concat([_flat(v) for v in self._inputs(features)], 1), context)


class CNN(_Classifier):
    """For each of `filters`, a 3 by 3 convolution and a 2 by 2 pool; then dense layers."""

    def __init__(
        self,
        filters: Sequence[int] = (32, 64),
        hidden: Sequence[int] = (128,),
        *,
        classes: int | None = None,
        dropout: float = 0.25,
    ) -> None:
        super().__init__(hidden, classes, dropout)
        self._filters = checks.sizes("CNN.filters", filters)

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        inputs = self._inputs(features)
        if len(inputs) != 1 or inputs[0].shape.rank not in (3, 4):
            shapes = {name: tuple(values.shape[1:]) for name, values in features.items()}
            raise ConfigError(
                f"CNN takes one feature of height, width and any channels, but the data has "
                f"{shapes}. Reshape it, or use MLP."
            )
        images = inputs[0] if inputs[0].shape.rank == 4 else inputs[0][..., None]
        for index, count in enumerate(self._filters):
            kernel = layers.get_variable(f"conv{index}/kernel", [3, 3, images.shape[-1], count])
            images = tf.nn.conv2d(images, kernel, 1, "SAME")
            images = tf.nn.relu(tf.nn.bias_add(images, layers.bias(f"conv{index}", count)))
            images = tf.nn.max_pool2d(images, 2, 2, "SAME")
        return self._head(layers.dropout(_flat(images), self._dropout, "conv", context), context)


def _flat(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, math.prod(values.shape[1:])])


def _ids(labels: tf.Tensor | None) -> tf.Tensor:
    return tf.reshape(tf.cast(labels, tf.int64), [-1])
