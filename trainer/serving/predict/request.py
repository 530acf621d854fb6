"""Some rows on their way through `predict`."""

import dataclasses
from collections.abc import Mapping, Sequence

from trainer.sources.chunks import Chunk


@dataclasses.dataclass(frozen=True)
class Request:
    """`keys` has the columns to copy, and `progress` the share of the file that has been read."""

    inputs: Chunk
    keys: Mapping[str, Sequence[object]] = dataclasses.field(default_factory=dict)
    progress: float = 0.0
