"""The note in each export that says which weights it has, and how they scored."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from trainer import storage
from trainer.result import metrics_from_json, metrics_to_json

_FILE = os.path.join("assets.extra", "origin.json")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportNote:
    step: int
    # The digests of its checkpoint, of the run's record, and of the files that it was scored on.
    weights: int | None = None
    record: str
    evaluated: str | None = None
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # The digest of its graph, if updates may follow it.
    graph: str | None = None
    # The version of an earlier export, and how many of its updates lead to these same weights.
    follows: Sequence[int] | None = None
    # For a model that recommends: the feature that is a query's id, and the one that is an item's.
    ids: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, export: str) -> "ExportNote | None":
        saved = storage.read_json(os.path.join(export, _FILE))
        if not saved:
            return None
        known = {f.name: saved[f.name] for f in dataclasses.fields(cls) if f.name in saved}
        known["metrics"] = metrics_from_json(saved["metrics"])
        return cls(**known)

    @staticmethod
    def is_in(export: str) -> bool:
        """Whether an export has a note, even one that cannot be read."""
        return storage.exists(os.path.join(export, _FILE))

    def is_of_same_model(self, other: "ExportNote") -> bool:
        return (self.weights, self.record) == (other.weights, other.record)

    def write(self, export: str) -> None:
        note = vars(self) | {"metrics": metrics_to_json(self.metrics)}
        storage.write_json(os.path.join(export, _FILE), note)


def version_of(export: str) -> int:
    """An export's number, which is also about the time at which it was made."""
    return int(os.path.basename(export))
