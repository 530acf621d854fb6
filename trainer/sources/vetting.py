"""What a run remembers of the values in its parts, so that it can tell a harmful new one."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Self, cast

from trainer.sources.files import some
from trainer.sources.findings import Findings
from trainer.sources.growing import Json, Part

_log = logging.getLogger(__name__)
ABSURD = "One such value can undo what the model has learnt"


@dataclasses.dataclass(frozen=True)
class Seen:
    """The highest exponent of each kind of value so far, and the columns that were left unused.

    A source keeps it in each part's contents, under the key "seen".
    """

    greatest: Mapping[str, int] = dataclasses.field(default_factory=dict)
    unused: Sequence[str] = ()

    @classmethod
    def of(cls, taken: Sequence[Part]) -> Self:
        last = next((part for part in reversed(taken) if not part.is_set_aside), None)
        if not last:
            return cls()
        seen = cast(Mapping[str, Json], last.contents)["seen"]
        return cls(**seen)  # type: ignore[arg-type]

    def with_part(self, name: str, findings: Findings) -> Json:
        """Names any columns that are new in a part, and returns what to keep in its contents."""
        warn_of_columns(name, [column for column in findings.unused if column not in self.unused])
        greatest = dict(self.greatest)
        for what, exponent in findings.largest_exponents().items():
            greatest[what] = max(exponent, greatest.get(what, exponent))
        return {"greatest": greatest, "unused": sorted({*self.unused, *findings.unused})}


def warn_of_columns(part: str, names: Sequence[str]) -> None:
    if names:
        _log.warning(
            "%s has values in %s, which the run does not train on, because its first files "
            "had none. To use that, name it in the source's types or features, and set "
            "Trainer.accept_changes = True.",
            *(part, some([*map(repr, names)], 20)),
        )
