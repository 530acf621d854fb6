"""Warnings about a result: a metric that is undefined, or one that a constant would match."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from trainer.diagnostics.data import UnseenValues, sample_rows
from trainer.model import ModelLike
from trainer.models.wide_and_deep import WideAndDeep
from trainer.result import without_slices
from trainer.schema import output_name
from trainer.sources.bound import BoundSource

_ROWS = 50_000
# A score within this many standard errors of a constant's may be luck, but not one far from it.
_LUCK, _MOST_LUCK = 2.5, 0.1


def result_warnings(
    metrics: Mapping[str, float], source: BoundSource, model: ModelLike
) -> Iterator[str]:
    """Yields what looks wrong with a model's metrics on these evaluation rows."""
    for name in [name for name, value in without_slices(metrics).items() if math.isnan(value)]:
        needs_both = name.endswith(("auc", "calibration", "normalized_entropy"))
        cause = "all of one class" if needs_both else "too few, or have no weight"
        yield (
            f"The metric {name} is undefined, as when the evaluation rows are {cause}. It cannot "
            "choose a best checkpoint."
        )
    schema, table = source.schema, source.schema.table
    if not table:
        return
    unseen, blocks = UnseenValues(schema), []
    for rows in sample_rows(source, _ROWS):
        unseen.add(rows.features)
        blocks.append((rows.labels, rows.weights))
    yield from unseen.warnings("the evaluation data")
    weights = np.concatenate([w for _, w in blocks]) if source.is_weighted else None  # type: ignore[misc]
    if weights is not None and not weights.any():
        return
    matched, loss = [], 0.0
    for column, (key, label) in zip(table.labels, schema.all_labels.items(), strict=True):
        truth = np.concatenate([labels[key] for labels, _ in blocks])
        if label.classes:
            counts = np.bincount(truth, weights)
            shares = counts[counts > 0] / counts.sum()
            constant_loss, commonest = -float(shares @ np.log(shares)), shares.max()
        else:
            constant_loss, commonest = float(np.cov(truth, aweights=weights, ddof=0)), 1.0
        loss += constant_loss / column.scale**2
        matched += _matched(metrics, key, constant_loss, commonest, source.rows)
    # What another model's loss means is not known.
    if type(model) is WideAndDeep and not matched and metrics["loss"] >= loss > 0:
        matched = [f"loss {metrics['loss']:.4f} against {loss:.4f}"]
    if matched:
        yield (
            f"The result is no better than a constant answer: {', '.join(matched)}. Check the "
            "label and the columns' types. If the loss was lower earlier, train for less."
        )


def _matched(
    metrics: Mapping[str, float], label: str | None, loss: float, commonest: float, rows: int
) -> list[str]:
    """Describes a label's most telling metric, unless it beats the best constant answer.

    That answer has this `loss`, and `commonest` is the share of the rows that have its class.
    """
    auc, accuracy, rmse = (output_name(label, name) for name in ("auc", "accuracy", "rmse"))
    spread = max(commonest * (1 - commonest), 1e-9)
    errors = {auc: (12 * spread * rows) ** -0.5, accuracy: (spread / rows) ** 0.5}
    for name, own in {auc: 0.5, accuracy: commonest, rmse: loss**0.5}.items():
        if name not in metrics:
            continue
        if name == rmse:
            is_matched = metrics[name] > 0.99 * own
        else:
            is_matched = metrics[name] < own + min(_LUCK * errors[name], _MOST_LUCK)
        return [f"{name} {metrics[name]:.4f} against {own:.4f}"] if is_matched else []
    return []
