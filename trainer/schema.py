"""What the rows of a data set look like. Computed once a run and stored with it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

LENGTH_SUFFIX = "_length"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Feature:
    """One row's worth of a feature or label, as the model receives it.

    `dtype` is a NumPy name, or "string". A `shape` that starts with None is a variable-length
    sequence: it comes padded with zeros, beside an int32 feature named `<name>_length`.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()

    @property
    def is_sequence(self) -> bool:
        return self.shape[:1] == (None,)

    @classmethod
    def _from_json(cls, value: Mapping[str, Any]) -> "Feature":
        return cls(**{**value, "shape": tuple(value["shape"])})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schema:
    """The features and label of a source. `classes` names the classes of an integer label."""

    features: Mapping[str, Feature]
    label: Feature | None = None
    classes: tuple[str, ...] | None = None

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Schema":
        return cls(
            features={name: Feature._from_json(f) for name, f in value["features"].items()},
            label=value["label"] and Feature._from_json(value["label"]),
            classes=value["classes"] and tuple(value["classes"]),
        )
