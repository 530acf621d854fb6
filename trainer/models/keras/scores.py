"""Keras's losses and metrics, as one value for each example or as a whole-set Metric.

They equal those of the model's own `evaluate`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError, suggestion
from trainer.metrics import Metric
from trainer.model import Labels
from trainer.models.keras import private
from trainer.models.keras.build import distinct_names, eagerly

Loss: TypeAlias = str | keras.Loss | Callable[..., tf.Tensor]
KerasMetric: TypeAlias = str | keras.Metric | Callable[..., tf.Tensor]
Metrics: TypeAlias = Sequence[KerasMetric] | Mapping[str, Sequence[KerasMetric]]
_CHUNK_ROWS = 8192


@dataclasses.dataclass(frozen=True)
class _Head:
    """An output beside its label, as floats with the last axis that Keras's functions reduce."""

    name: str
    loss: keras.Loss | None
    truth: tf.Tensor
    predicted: tf.Tensor
    mask: tf.Tensor | None


class KerasScores:
    """Computes Keras losses and metrics on a model's outputs.

    `metrics` count the rows' weights. `loss_weights` may also be one number for every output.
    """

    def __init__(
        self,
        loss: Loss | Mapping[str, Loss] | None,
        metrics: Metrics | None,
        loss_weights: Mapping[str, float] | float | None,
        unweighted_metrics: Metrics | None = None,
    ) -> None:
        # By output. A loss under None is for any output.
        self._losses: dict[str | None, keras.Loss] = {}
        if isinstance(loss, Mapping):
            self._losses = {output: _get_loss(each) for output, each in loss.items()}
        elif loss is not None:
            self._losses = {None: _get_loss(loss)}
        self._metrics, self._unweighted = metrics, unweighted_metrics
        self._loss_weights, self._common_weight = {}, 1.0
        if isinstance(loss_weights, Mapping):
            self._loss_weights = {
                name: checks.number(f"KerasModel.loss_weights[{name!r}]", weight)
                for name, weight in loss_weights.items()
            }
        elif loss_weights is not None:
            self._common_weight = loss_weights

    def single_output_name(self) -> str:
        """A name for a model's only output, from what its loss takes it to be."""
        named = [output for output in self._losses if output is not None]
        if len(named) == 1:
            return str(named[0])
        first = next(iter(self._losses.values()), None)
        if not _classifies(first):
            return "predictions"
        return "logits" if _from_logits(first) else "probabilities"

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels) -> tf.Tensor:
        total = tf.zeros(tf.shape(next(iter(outputs.values())))[:1])
        heads = self._heads(outputs, labels) if self._losses else []
        _check_names("loss_weights", self._loss_weights, [head.name for head in heads])
        for head in heads:
            total += _losses(head) * self._loss_weights.get(head.name, self._common_weight)
        return total

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: Labels
    ) -> dict[str, tf.Tensor | Metric]:
        is_wanted = self._losses or self._metrics or self._unweighted
        heads = self._heads(outputs, labels) if is_wanted else []
        both = [each for each in (self._unweighted, self._metrics) if isinstance(each, Mapping)]
        for each in both:
            _check_names("metrics", each, [head.name for head in heads])
        # With one label, a plain list judges the first output, under the metrics' own names.
        is_named = len(outputs) > 1 and (bool(both) or isinstance(labels, Mapping))
        found: list[tuple[str, tf.Tensor | Metric]] = []
        for index, head in enumerate(heads):
            if len(heads) > 1:
                loss = Metric(_mean_product, _losses(head), weighted=True)
                found.append((f"{head.name}_loss", loss))
            if is_named or index == 0:
                prefix = f"{head.name}_" if is_named else ""
                found += [(prefix + name, value) for name, value in self._metrics_of(head)]
        names = distinct_names([name for name, _ in found])
        return {name: value for name, (_, value) in zip(names, found, strict=True)}

    def _metrics_of(self, head: _Head) -> Iterator[tuple[str, tf.Tensor | Metric]]:
        weighted = self._metrics
        if weighted is None and self._unweighted is None and _classifies(head.loss):
            weighted = ["accuracy"]
        taken = set()
        for given in _listed_for(head, self._unweighted):
            name, value = _metric(given, head)
            taken.add(name)
            metric = value if isinstance(value, Metric) else Metric(_average, value)
            metric.weighted = False
            yield name, metric
        for given in _listed_for(head, weighted):
            name, value = _metric(given, head)
            yield f"weighted_{name}" if name in taken else name, value

    def _heads(self, outputs: dict[str, tf.Tensor], labels: Labels) -> list[_Head]:
        if labels is None:
            raise ConfigError(
                "KerasModel has a loss or metrics, but the data has no labels. Give it labels, or "
                "set KerasModel.loss = None and use add_loss in the model."
            )
        losses = dict(self._losses or {None: None})
        if None in losses and (len(outputs) == 1 or isinstance(labels, Mapping)):
            losses = dict.fromkeys(outputs, losses[None])
        heads = []
        for name, loss in losses.items():
            if name is None or name not in outputs:
                raise ConfigError(
                    f"The Keras model's outputs are {list(outputs)}. Say which of them the label "
                    f"is for: KerasModel.loss = {{{next(iter(outputs))!r}: ...}}."
                )
            truth, predicted = _label_of(name, labels, len(losses)), outputs[name]
            mask = private.mask_of(predicted)
            if predicted.dtype != tf.float32:
                predicted = tf.cast(predicted, tf.float32)
            if predicted.shape.rank == 1:
                predicted = predicted[:, None]
            if truth.shape.rank == predicted.shape.rank - 1 and predicted.shape[-1] == 1:
                truth = truth[..., None]
            heads.append(_Head(name, loss, tf.cast(truth, tf.float32), predicted, mask))
        return heads


def _listed_for(head: _Head, given: Metrics | None) -> Sequence[KerasMetric]:
    own = given.get(head.name) if isinstance(given, Mapping) else given
    if own is None:
        return []
    return own if isinstance(own, list | tuple) else [own]


def _label_of(output: str, labels: Labels, heads: int) -> tf.Tensor:
    if not isinstance(labels, Mapping):
        return labels
    if output not in labels and not len(labels) == heads == 1:
        raise ConfigError(
            f"The Keras model's output {output!r} is none of the labels, {list(labels)}. Name each "
            "output after its label, or list only those with one in KerasModel.loss."
        )
    return labels.get(output, next(iter(labels.values())))


def _losses(head: _Head) -> tf.Tensor:
    """A loss for each row. Their mean is Keras's: that over the batch's unmasked entries."""
    function = head.loss.call if isinstance(head.loss, keras.Loss) else head.loss
    assert function
    values = function(head.truth, head.predicted)
    masks = [m for m in (head.mask, private.mask_of(values)) if m is not None]
    values = tf.cast(values, tf.float32)
    if values.shape.rank == 0:
        return tf.fill(tf.shape(head.predicted)[:1], values)
    masks = [
        _broadcast_mask(mask, values) for mask in masks if mask.shape.rank <= values.shape.rank
    ]
    if masks:
        kept = functools.reduce(tf.logical_and, masks)
        share = tf.reduce_mean(tf.cast(kept, tf.float32))
        values = tf.math.divide_no_nan(tf.where(kept, values, 0.0), share)
    return tf.reduce_mean(values, list(range(1, values.shape.rank)))


def _metric(given: KerasMetric, head: _Head) -> tuple[str, tf.Tensor | Metric]:
    truth, predicted, mask = head.truth, head.predicted, head.mask
    if given in ("accuracy", "acc"):
        return "accuracy", _averaged(_correct(head), head)
    if given in ("auc", "AUC"):
        if predicted.shape[-1] == 2 and truth.shape[-1] != 2:
            predicted = (tf.nn.softmax(predicted) if _from_logits(head.loss) else predicted)[..., 1]
        elif truth.shape.rank != predicted.shape.rank:
            raise ConfigError(
                "The 'auc' metric needs labels of 0 and 1. Remove it from the metrics."
            )
        return "auc", Metric.auc(truth, predicted).masked(mask)
    metric = _get_metric(given)
    if not hasattr(metric, "update_state"):
        return metric.__name__, _averaged(metric(truth, predicted), head)
    whole_set = Metric(functools.partial(_whole_set, metric), truth, predicted, weighted=True)
    return given if isinstance(given, str) else metric.name, whole_set.masked(mask)


def _averaged(values: tf.Tensor, head: _Head) -> tf.Tensor | Metric:
    values = tf.cast(values, tf.float32)
    if values.shape.rank == 0:
        return tf.fill(tf.shape(head.predicted)[:1], values)
    if head.mask is None or head.mask.shape.rank > values.shape.rank:
        return tf.reduce_mean(values, list(range(1, values.shape.rank)))
    return Metric(_average, values, weighted=True).masked(_broadcast_mask(head.mask, values))


def _correct(head: _Head) -> tf.Tensor:
    truth, predicted = head.truth, head.predicted
    if predicted.shape[-1] == 1 or "binary" in _name(head.loss):
        return tf.equal(predicted > (0.0 if _from_logits(head.loss) else 0.5), truth > 0.5)
    if truth.shape.rank < predicted.shape.rank:
        truth = truth[..., None]
    wanted = truth[..., 0] if truth.shape[-1] == 1 else tf.argmax(truth, -1)
    return tf.equal(tf.argmax(predicted, -1), tf.cast(wanted, tf.int64))


def _broadcast_mask(mask: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    mask = tf.cast(mask, tf.bool)[(..., *[None] * (values.shape.rank - mask.shape.rank))]
    return tf.broadcast_to(mask, tf.shape(values))


def _name(loss: keras.Loss | None) -> str:
    return str(getattr(loss, "__name__", type(loss).__name__)).lower()


def _classifies(loss: keras.Loss | None) -> bool:
    return "crossentropy" in _name(loss)


def _from_logits(loss: keras.Loss | None) -> bool:
    config: dict[str, object] = getattr(loss, "get_config", dict)()
    return bool(getattr(loss, "from_logits", None) or config.get("from_logits"))


def _check_names(setting: str, given: Mapping[str, object], known: Sequence[str]) -> None:
    for name in given.keys() - set(known):
        raise ConfigError(
            f"KerasModel.{setting} names {name!r}, but the outputs that have a loss are {known}."
            + suggestion(name, known)
        )


def _get_loss(given: Loss) -> keras.Loss:
    try:
        if isinstance(given, type) or given is None:
            raise ValueError
        loss = keras.losses.get(given)
    except (TypeError, ValueError):
        raise ConfigError(
            f"KerasModel.loss is {given!r}. Give a Keras loss's name, such as 'mse', a loss "
            "object, or a function of (labels, predictions)."
            + suggestion(str(given), dir(keras.losses))
        ) from None
    reduction = getattr(loss, "reduction", None)
    if reduction in ("sum", "mean_with_sample_weight"):
        raise ConfigError(
            f"KerasModel.loss has reduction={reduction!r}, but the trainer takes the mean over a "
            "batch's rows, however they are shared out. Use the default reduction."
        )
    if isinstance(loss, keras.Loss) and type(loss).__call__ is not keras.Loss.__call__:
        raise ConfigError(
            f"The Keras loss {type(loss).__name__} has its own __call__, which the trainer would "
            "not run. Compute it in `call`, or in the model's compute_loss."
        )
    return loss


def _get_metric(metric: KerasMetric) -> keras.Metric:
    try:
        return eagerly(lambda: keras.metrics.get(metric))
    except (TypeError, ValueError):
        raise ConfigError(
            f"KerasModel.metrics has {metric!r}. Give a Keras metric's name, such as 'accuracy', "
            "a metric object, or a function of (labels, predictions)."
            + suggestion(str(metric), dir(keras.metrics))
        ) from None


def _average(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    weights = np.ones(len(values)) if weights is None else weights.astype(np.float64)
    return float(weights @ values / weights.sum()) if weights.any() else np.nan


def _mean_product(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.mean(values * weights, dtype=np.float64))


def _whole_set(
    metric: keras.Metric,
    labels: np.ndarray,
    predictions: np.ndarray,
    weights: np.ndarray | None = None,
) -> float:
    # A metric of the user's own may take no weights, where the data has none.
    weights = None if weights is None or (weights == 1).all() else weights.astype(np.float32)

    def compute() -> float:
        metric.reset_state()
        for start in range(0, len(labels), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            weighted = {} if weights is None else {"sample_weight": weights[rows]}
            metric.update_state(labels[rows], predictions[rows], **weighted)
        return float(np.mean(metric.result()))

    return eagerly(compute)
