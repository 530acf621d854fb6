"""The parts of a run's training data: a list that only grows."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.result import metrics_from_json, metrics_to_json
from trainer.sources.identity import KnownFile


@dataclasses.dataclass(frozen=True, kw_only=True)
class Part:
    """Rows that are shuffled together. A position in it means nothing without these facts."""

    number: int
    name: str
    rows: int
    locality: Mapping[str, Any] | None
    # Where it is read in shards, in place of a locality: its Index and its Lanes.
    index: Mapping[str, Any] | None = None
    lanes: Sequence[int] | None = None
    # In the order of their rows. None for a source without files, or a run that has yet to learn.
    files: Sequence[KnownFile] | None
    # For a DatasetSource: a hash of its first rows, by which a later process knows its stream.
    stream_digest: str | None = None
    # Files that were skipped after it, since they hold a taken file's rows.
    copies: Sequence[KnownFile] = ()
    # Whether a source that is split keeps some of its rows for evaluation.
    holds_out: bool = True
    # From its Findings: the highest exponent of each kind of value, and the columns left unused.
    greatest: Mapping[str, int] = dataclasses.field(default_factory=dict)
    unused: Sequence[str] = ()
    first_step: int | None = None  # the step after which its training began
    # Training stopped improving in it, or a hook ended a job in it, so that one pass will do.
    was_stopped: bool = False
    # An earlier release misread its files, which have become a later part.
    is_abandoned: bool = False
    # From just before it was trained, at `scored_step`.
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    scored_step: int | None = None

    @property
    def identity(self) -> tuple[int | str, ...]:
        return (self.number, *(self.lanes or ()), *(file.digest for file in self.files or ()))

    def to_json(self) -> dict[str, object]:
        files = None if self.files is None else [vars(file) for file in self.files]
        nested = {"files": files, "copies": [vars(file) for file in self.copies]}
        return {**vars(self), **nested, "metrics": metrics_to_json(self.metrics)}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Part":
        files = value["files"] and [KnownFile(**file) for file in value["files"]]
        nested = {
            "files": files,
            "copies": tuple(KnownFile(**file) for file in value.get("copies", ())),
            "unused": tuple(value.get("unused", ())),
            "metrics": metrics_from_json(value.get("metrics", {})),
        }
        return cls(**{**value, **nested})
