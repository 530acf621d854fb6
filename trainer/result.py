"""What a finished job reports."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from trainer.base.criterion import SLICE


class PartResult(TypedDict):
    """One part of the data, with any `metrics` from just before its turn.

    One that a gate has `rejected` was not trained.
    """

    name: str
    rows: int
    metrics: Mapping[str, float]
    rejected: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """The contents of result.json. `goodput` is time in kept steps over elapsed time.

    With a `chosen_step`, the metrics and the export are that step's, and the same rows chose it.
    `parts_left` names the parts and files that have rows which were never trained.
    With `export_held`, a gate has kept these weights from being exported.
    """

    step: int
    examples: int
    metrics: Mapping[str, float]
    examples_per_second: float = 0.0
    restarts: int = 0
    steps_redone: int = 0
    goodput: float = 0.0
    limited_by: str = ""
    chosen_step: int | None = None
    parts: Sequence[PartResult] = ()
    parts_left: Sequence[str] = dataclasses.field(default_factory=list)
    export_held: bool = False

    def to_json(self) -> dict[str, object]:
        parts = [{**part, "metrics": metrics_to_json(part["metrics"])} for part in self.parts]
        return {**vars(self), "metrics": metrics_to_json(self.metrics), "parts": parts}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Result":
        known = {f.name: value[f.name] for f in dataclasses.fields(cls) if f.name in value}
        parts = [
            {"rejected": False, **part, "metrics": metrics_from_json(part["metrics"])}
            for part in value.get("parts", ())
        ]
        return cls(**{**known, "parts": parts, "metrics": metrics_from_json(value["metrics"])})


def metrics_to_json(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, so a score that is not finite is written as null."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def metrics_from_json(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in metrics.items()}


def slice_name(metric: str, column: str, value: str) -> str:
    """The name of a metric on the rows that have one value in a column."""
    return f"{metric}/{column}={value}"


def without_slices(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if not SLICE.search(name)}


def curves_of(metrics: Mapping[str, float], prefix: str = "") -> dict[str, float]:
    """The scores that TensorBoard shows: all but the counts of rows."""
    return {prefix + n: v for n, v in metrics.items() if SLICE.sub("", n) != "examples"}


def describe_metrics(metrics: Mapping[str, float]) -> str:
    shown = curves_of(without_slices(metrics))
    scores = ", ".join(f"{name} {value:.4f}" for name, value in shown.items())
    return f"{scores} on {metrics['examples']:,} examples"
