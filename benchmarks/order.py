"""What one measurement is asked to do. The trainer and its peers get the same."""

import dataclasses
import json
import sys
from typing import Any, NamedTuple

WARM_UP_SECONDS = 1.0


class Target(NamedTuple):
    """A held-out score to reach. It is looked at `every` so many examples, up to the `most`."""

    metric: str
    score: float
    every: int
    most: int


ACCURACY = Target("accuracy", 0.85, 6_400, 384_000)
AUC = Target("auc", 0.74, 25_600, 1_024_000)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Order:
    """`seconds` is the steady-state window. `folder` is this measurement's own."""

    fashion_dir: str
    seconds: float
    clicks_dir: str = ""
    folder: str = ""
    seed: int = 0
    target: Target | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def to_argument(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_command_line(cls) -> "Order":
        given = json.loads(sys.argv[1])
        return cls(**given | {"target": given["target"] and Target(*given["target"])})
