"""Notices a part that scores far worse than those before it."""

import math
import statistics
from collections.abc import Mapping, Sequence

from trainer.result import without_slices

# A score is far worse if it is beyond all of three margins. One is in deviations of the earlier
# scores. The others are a least change and an allowance for chance, which shrinks with the rows.
_DEVIATIONS = 6.0
_LOSS_SHARE, _LOSS_CHANCE = 0.12, 3.0
_AUC_FALL, _AUC_CHANCE = 0.1, 2.0
# A normal distribution's deviation, over its median absolute deviation.
_PER_MEDIAN_DEVIATION = 1.48


def far_worse(metrics: Mapping[str, float], earlier: Sequence[Mapping[str, float]]) -> str:
    """Describes a loss or an AUC that is far worse than the `earlier` ones, if any is."""
    chance = 1 / math.sqrt(metrics["examples"])
    for name, value in without_slices(metrics).items():
        known = [each[name] for each in earlier if math.isfinite(each.get(name, math.nan))]
        if not known:
            continue
        usual = statistics.median(known)
        if name == "loss":
            worsening = value - usual if math.isfinite(value) else math.inf
            margin = abs(usual) * (_LOSS_SHARE + _LOSS_CHANCE * chance)
        elif name.rpartition("/")[2] == "auc":
            worsening, margin = usual - value, _AUC_FALL + _AUC_CHANCE * chance
        else:
            continue
        deviation = _PER_MEDIAN_DEVIATION * statistics.median(abs(k - usual) for k in known)
        if worsening > max(margin, _DEVIATIONS * deviation):
            return f"its {name} is {value:.4f}, where {usual:.4f} is usual"
    return ""
