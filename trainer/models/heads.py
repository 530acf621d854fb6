"""Turns scores into a label's outputs, loss and metrics: two classes, several, or a quantity."""

import numpy as np
import tensorflow as tf

from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Labels
from trainer.schema import Schema, output_name

Outputs = dict[str, tf.Tensor]


def widths(schema: Schema, model: str) -> list[int]:
    """How many scores each label needs."""
    labels = list(schema.all_labels.values())
    if not labels or any(label.task is None for label in labels):
        raise ConfigError(
            f"{model} needs a label that is one class or one number, and the data has "
            f"{[label.feature for label in labels] or None}. Read it with TableSource, or write "
            "a Model."
        )
    return [len(label.classes or ()) if label.task == "multiclass" else 1 for label in labels]


def outputs_of(scores: list[tf.Tensor], schema: Schema) -> Outputs:
    """Each label's logits or prediction, from its scores."""
    labels = schema.table.labels if schema.table else ()
    # A lone label has no name.
    columns = {column.name if schema.labels else None: column for column in labels}
    outputs = {}
    for own, (name, label) in zip(scores, schema.all_labels.items(), strict=True):
        if label.classes:
            outputs[output_name(name, "logits")] = own
            continue
        # Learning in units of the label's deviation lets one learning rate suit any label.
        mean, scale = (columns[name].mean, columns[name].scale) if columns else (0, 1)
        outputs[output_name(name, "prediction")] = mean + scale * own[:, 0]
        outputs[f"_{output_name(name, 'scale')}"] = tf.constant(float(scale))
    return outputs


def loss(outputs: Outputs, labels: Labels) -> tf.Tensor:
    """Each row's loss, summed over the labels."""
    terms = []
    for name, truth in _by_name(labels).items():
        logits = outputs.get(output_name(name, "logits"))
        if logits is None:
            errors = outputs[output_name(name, "prediction")] - truth
            terms.append(tf.square(errors / outputs[f"_{output_name(name, 'scale')}"]))
        elif logits.shape[1] == 1:
            truth = tf.cast(truth, tf.float32)
            terms.append(tf.nn.sigmoid_cross_entropy_with_logits(truth, logits[:, 0]))
        else:
            truth = tf.cast(truth, tf.int64)
            terms.append(tf.nn.sparse_softmax_cross_entropy_with_logits(truth, logits))
    return sum(terms[1:], terms[0])


def metrics(
    outputs: Outputs, labels: Labels, group: str | None = None
) -> dict[str, tf.Tensor | Metric]:
    """Each label's metrics. `group` names the column within whose values rows are ranked."""
    found: dict[str, tf.Tensor | Metric] = {}
    for name, truth in _by_name(labels).items():
        logits = outputs.get(output_name(name, "logits"))
        if logits is None:
            errors = outputs[output_name(name, "prediction")] - truth
            own = {"rmse": Metric(_root_mean_square, errors, weighted=True), "mae": tf.abs(errors)}
        elif logits.shape[1] == 1:
            own = _binary_metrics(tf.cast(truth, tf.int64), logits[:, 0], group)
        else:
            own = {"accuracy": tf.equal(tf.argmax(logits, 1), tf.cast(truth, tf.int64))}
        found |= {output_name(name, metric): value for metric, value in own.items()}
    return found


def _binary_metrics(
    truth: tf.Tensor, logits: tf.Tensor, group: str | None
) -> dict[str, tf.Tensor | Metric]:
    probabilities = tf.sigmoid(logits)
    return {
        "accuracy": tf.equal(tf.cast(logits > 0, tf.int64), truth),
        "auc": Metric.auc(truth, logits),
        **({"gauc": Metric.gauc(truth, logits, group)} if group else {}),
        "calibration": Metric.calibration(truth, probabilities),
        "normalized_entropy": Metric.normalized_entropy(truth, probabilities),
    }


def _by_name(labels: Labels) -> dict[str | None, tf.Tensor]:
    return {**labels} if isinstance(labels, dict) else {None: labels}  # type: ignore[dict-item]


def _root_mean_square(errors: np.ndarray, weights: np.ndarray) -> float:
    if not weights.any():
        return np.nan
    return float(np.sqrt(np.average(np.square(errors, dtype=np.float64), weights=weights)))
