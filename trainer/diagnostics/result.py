"""Warnings about a result: a metric that is undefined, or one that a constant would match."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from trainer.diagnostics.data import UnseenValues, sample_rows
from trainer.model import ModelLike
from trainer.models.wide_and_deep import WideAndDeep
from trainer.schema import Label, output_name
from trainer.sources.bound import BoundSource

_ROWS = 50_000
# A score within this many standard errors of a constant's may be luck, but not one far from it.
_LUCK, _MOST_LUCK = 2.5, 0.1


def result_warnings(
    metrics: Mapping[str, float], source: BoundSource, model: ModelLike
) -> Iterator[str]:
    """Yields what looks wrong with a model's metrics on these evaluation rows."""
    for name in [name for name, value in metrics.items() if math.isnan(value)]:
        cause = "all of one class" if name.endswith("auc") else "too few, or have no weight"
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
        constant = _Constant(label, truth, weights, source.rows)
        loss += constant.loss / column.scale**2
        matched += constant.matches(metrics, key)
    # What another model's loss means is not known.
    if type(model) is WideAndDeep and not matched and metrics["loss"] >= loss > 0:
        matched = [f"loss {metrics['loss']:.4f} against {loss:.4f}"]
    if matched:
        yield (
            f"The result is no better than a constant answer: {', '.join(matched)}. Check the "
            "label and the columns' types. If the loss was lower earlier, train for less."
        )


class _Constant:
    """The best answer that ignores every column."""

    def __init__(
        self, label: Label, truth: np.ndarray, weights: np.ndarray | None, rows: int
    ) -> None:
        self._rows, self._shares = rows, np.ones(1)
        if label.classes:
            counts = np.bincount(truth, weights)
            self._shares = counts[counts > 0] / counts.sum()
            self.loss = -float(self._shares @ np.log(self._shares))
        else:
            self.loss = float(np.cov(truth, aweights=weights, ddof=0))

    def matches(self, metrics: Mapping[str, float], label: str | None) -> list[str]:
        """Describes the label's most telling metric, unless it beats this constant."""
        auc, accuracy, rmse = (output_name(label, name) for name in ("auc", "accuracy", "rmse"))
        most = self._shares.max()
        spread = max(most * (1 - most), 1e-9)
        if auc in metrics:
            name, own, error = auc, 0.5, (12 * spread * self._rows) ** -0.5
        elif accuracy in metrics:
            name, own, error = accuracy, most, (spread / self._rows) ** 0.5
        elif rmse in metrics:
            name, own, error = rmse, self.loss**0.5, 0.0
        else:
            return []
        if name == rmse:
            is_matched = metrics[name] > 0.99 * own
        else:
            is_matched = metrics[name] < own + min(_LUCK * error, _MOST_LUCK)
        return [f"{name} {metrics[name]:.4f} against {own:.4f}"] if is_matched else []
