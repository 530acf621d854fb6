"""Notices a part that scores far worse than those before it."""

import math
import statistics
from collections.abc import Mapping, Sequence

from trainer.result import without_slices

# A loss or an AUC is far worse if it is beyond two margins. One is in deviations of the earlier
# scores. The other is a least change, plus an allowance for chance that shrinks with the rows.
_DEVIATIONS = 6.0
_LOSS_SHARE, _LOSS_CHANCE = 0.12, 3.0
_AUC_FALL, _AUC_CHANCE = 0.1, 2.0
# A normal distribution's deviation, over its median absolute deviation.
_PER_MEDIAN_DEVIATION = 1.48
# A recall varies by much of itself. It must fall to this share, with so many hits expected.
_RECALL_SHARE, _LEAST_HITS = 0.15, 20


def far_worse(metrics: Mapping[str, float], earlier: Sequence[Mapping[str, float]]) -> str:
    """Describes a loss, an AUC or a recall that is far worse than the `earlier` ones, if any is."""
    for name, value in without_slices(metrics).items():
        known = [each[name] for each in earlier if math.isfinite(each.get(name, math.nan))]
        if known and _is_far_worse(name.rpartition("/")[2], value, known, metrics["examples"]):
            return f"its {name} is {value:.4f}, where {statistics.median(known):.4f} is usual"
    return ""


def _is_far_worse(name: str, value: float, known: Sequence[float], rows: float) -> bool:
    usual, chance = statistics.median(known), 1 / math.sqrt(rows)
    spread = _DEVIATIONS * _PER_MEDIAN_DEVIATION * statistics.median(abs(k - usual) for k in known)
    if name == "loss":
        margin = abs(usual) * (_LOSS_SHARE + _LOSS_CHANCE * chance)
        return not math.isfinite(value) or value - usual > max(margin, spread)
    if name == "auc":
        return usual - value > max(_AUC_FALL + _AUC_CHANCE * chance, spread)
    is_recall = name.startswith("recall")
    return is_recall and usual * rows >= _LEAST_HITS and value < _RECALL_SHARE * usual
