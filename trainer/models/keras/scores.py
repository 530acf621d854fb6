"""Keras's losses and metrics, as one value for each example or as a whole-set Metric."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from trainer.errors import ConfigError, suggestion
from trainer.metrics import Metric
from trainer.models.keras import private
from trainer.models.keras.build import eagerly

Loss: TypeAlias = str | keras.Loss | Callable[..., tf.Tensor]
KerasMetric: TypeAlias = str | keras.Metric | Callable[..., tf.Tensor]


class KerasScores:
    """Applies losses to a model's outputs. Metrics judge the first output that has a loss."""

    def __init__(
        self, loss: Loss | Mapping[str, Loss] | None, metrics: Sequence[KerasMetric] | None
    ) -> None:
        given = loss if isinstance(loss, Mapping) else {} if loss is None else {None: loss}
        self._losses = {output: _get_loss(each) for output, each in given.items()}
        first = next(iter(self._losses.values()), None)
        names = (type(first).__name__, getattr(first, "__name__", ""))
        self._classifies = any("crossentropy" in name.lower() for name in names)
        self._from_logits = isinstance(first, keras.Loss) and bool(
            getattr(first, "from_logits", None) or first.get_config().get("from_logits")
        )
        if metrics is None:
            metrics = ["accuracy"] if self._classifies else []
        self._metrics = list(metrics) if isinstance(metrics, list | tuple) else [metrics]

    def single_output_name(self) -> str:
        named = [output for output in self._losses if output is not None]
        if len(named) == 1:
            return str(named[0])
        if not self._classifies:
            return "predictions"
        return "logits" if self._from_logits else "probabilities"

    def loss(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None) -> tf.Tensor:
        total = tf.zeros(tf.shape(next(iter(outputs.values())))[:1])
        for name, loss in self._losses.items():
            output = _output(outputs, name)
            function = loss.call if isinstance(loss, keras.Loss) else loss
            total += _per_example(function(*_aligned(labels, output)), output)
        return total

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None
    ) -> dict[str, tf.Tensor | Metric]:
        if not self._metrics:
            return {}
        output = _output(outputs, next(iter(self._losses), None))
        truth, predicted = _aligned(labels, output)
        results: dict[str, tf.Tensor | Metric] = {}
        for given in self._metrics:
            if given in ("accuracy", "acc"):
                results["accuracy"] = _per_example(self._correct(truth, predicted), output)
            elif given in ("auc", "AUC"):
                results["auc"] = _auc(truth, predicted, self._from_logits)
            elif isinstance(metric := _get_metric(given), keras.Metric):
                name = given if isinstance(given, str) else metric.name
                results[name] = Metric(functools.partial(_whole_set, metric), truth, predicted)
            else:
                results[metric.__name__] = _per_example(metric(truth, predicted), output)
        return results

    def _correct(self, truth: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
        loss = next(iter(self._losses.values()), None)
        name = getattr(loss, "__name__", type(loss).__name__)
        if predicted.shape[-1] == 1 or "binary" in name.lower():
            threshold = 0.0 if self._from_logits else 0.5
            return tf.equal(predicted > threshold, truth > 0.5)
        if truth.shape.rank < predicted.shape.rank:
            truth = truth[..., None]
        wanted = truth[..., 0] if truth.shape[-1] == 1 else tf.argmax(truth, -1)
        return tf.equal(tf.argmax(predicted, -1), tf.cast(wanted, tf.int64))


def _get_loss(loss: Loss) -> keras.Loss:
    try:
        if isinstance(loss, type) or loss is None:
            raise ValueError
        return keras.losses.get(loss)
    except (TypeError, ValueError):
        raise ConfigError(
            f"KerasModel.loss is {loss!r}. Give a Keras loss's name, such as 'mse', a loss object, "
            f"or a function of (labels, predictions).{suggestion(str(loss), dir(keras.losses))}"
        ) from None


def _get_metric(metric: KerasMetric) -> keras.Metric:
    try:
        return eagerly(lambda: keras.metrics.get(metric))
    except (TypeError, ValueError):
        raise ConfigError(
            f"KerasModel.metrics has {metric!r}. Give a Keras metric's name, such as 'accuracy', "
            "a metric object, or a function of (labels, predictions)."
            + suggestion(str(metric), dir(keras.metrics))
        ) from None


def _output(outputs: dict[str, tf.Tensor], name: str | None) -> tf.Tensor:
    if name is None and len(outputs) == 1:
        return next(iter(outputs.values()))
    if name is None or name not in outputs:
        raise ConfigError(
            f"The Keras model's outputs are {list(outputs)}. Say which of them the label is for: "
            f"KerasModel.loss = {{{next(iter(outputs))!r}: ...}}."
        )
    return outputs[name]


def _aligned(labels: tf.Tensor | None, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Both as floats with a last axis, which Keras's functions reduce."""
    if labels is None:
        raise ConfigError(
            "KerasModel has a loss or metrics, but the data has no labels. Give it labels, or "
            "set KerasModel.loss = None and use add_loss in the model."
        )
    if output.dtype != tf.float32:
        output = tf.cast(output, tf.float32)
    if output.shape.rank == 1:
        output = output[:, None]
    if labels.shape.rank == output.shape.rank - 1 and output.shape[-1] == 1:
        labels = labels[..., None]
    return tf.cast(labels, tf.float32), output


def _per_example(values: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    values = tf.cast(values, tf.float32)
    if values.shape.rank == 0:
        return tf.fill(tf.shape(output)[:1], values)
    axes = list(range(1, values.shape.rank))
    mask = private.mask_of(output)
    if mask is None or mask.shape.rank > values.shape.rank:
        return tf.reduce_mean(values, axes)
    mask = tf.cast(mask, tf.float32)[(..., *[None] * (values.shape.rank - mask.shape.rank))]
    mask = tf.broadcast_to(mask, tf.shape(values))
    return tf.math.divide_no_nan(tf.reduce_sum(values * mask, axes), tf.reduce_sum(mask, axes))


def _auc(truth: tf.Tensor, predicted: tf.Tensor, from_logits: bool) -> Metric:
    if predicted.shape[-1] == 2 and truth.shape[1:] != [2]:
        predicted = (tf.nn.softmax(predicted) if from_logits else predicted)[:, 1]
    elif truth.shape.rank != predicted.shape.rank:
        raise ConfigError("The 'auc' metric needs labels of 0 and 1. Remove it from the metrics.")
    return Metric.auc(truth, predicted)


def _whole_set(metric: keras.Metric, labels: np.ndarray, predictions: np.ndarray) -> float:
    def compute() -> float:
        metric.reset_state()
        for start in range(0, len(labels), 8192):
            metric.update_state(labels[start : start + 8192], predictions[start : start + 8192])
        return float(np.mean(metric.result()))

    return eagerly(compute)
