"""What one measurement is asked to do. The trainer and its peers get the same."""

import dataclasses
import json
import sys
from typing import Any

TARGET_ACCURACY = 0.85
EXAMPLES_BETWEEN_EVALUATIONS = 6_400
MOST_EXAMPLES_TO_ACCURACY = 384_000
WARM_UP_SECONDS = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Order:
    """`seconds` is the steady-state window. `folder` is this measurement's own."""

    fashion_dir: str
    seconds: float
    clicks_dir: str = ""
    folder: str = ""
    seed: int = 0
    to_accuracy: bool = False
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def to_argument(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_command_line(cls) -> "Order":
        return cls(**json.loads(sys.argv[1]))
