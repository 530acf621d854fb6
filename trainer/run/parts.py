"""What a run records about each part of its training data. The list of them only grows."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.errors import DataError
from trainer.result import metrics_from_json, metrics_to_json
from trainer.sources.growing import Json, Part


class PlaceLost(DataError):
    """A part's rows are not those that the run counted, so no position in them holds."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartRecord:
    """A part that the run has taken. A position in it means nothing without these facts."""

    number: int
    name: str
    contents: Json = None
    # Of the contents as they first were. It tells this part from another that had its number.
    digest: str = ""
    rows: int = 0
    locality: Mapping[str, Any] | None = None
    # Where it is read in shards, in place of a locality: its Index and its Lanes.
    index: Mapping[str, Any] | None = None
    lanes: Sequence[int] | None = None
    # For a DatasetSource: a hash of its first rows, by which a later process knows its stream.
    stream_digest: str | None = None
    # Whether a source that is split keeps some of its rows for evaluation.
    holds_out: bool = True
    first_step: int | None = None  # the step after which its training began
    # Training stopped improving in it, or a hook ended a job in it, so that one pass will do.
    was_stopped: bool = False
    # Its rows are not those that were counted, so its data has become a later part.
    is_abandoned: bool = False
    # From just before it was trained, at `scored_step`.
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    scored_step: int | None = None

    @property
    def part(self) -> Part:
        return Part(self.name, self.contents)

    @property
    def identity(self) -> tuple[int | str, ...]:
        """The same for two records just if they have the same rows in the same order."""
        return (self.number, self.digest, *(self.lanes or ()))

    def to_json(self) -> dict[str, object]:
        return {**vars(self), "metrics": metrics_to_json(self.metrics)}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "PartRecord":
        return cls(**{**value, "metrics": metrics_from_json(value.get("metrics", {}))})
