"""A delta is a checkpoint that has, of its tables, only the rows that changed since its parent.

Under its own name a table has no rows. They are in pieces, each of which has some tables' rows end
to end, in the order of their names, beside each table's ids. A keyed table's id is a key and its
last step. So one call writes or reads a piece, however many tables there are.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainer.checkpoints.bundle import TensorInfo
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.pipeline.plan import Position

PARENT_STEP, PARENT_DIGEST = "trainer/parent/step", "trainer/parent/digest"
# Stands for the variables, their slots and their rules. A delta has the same as its parent.
KINSHIP = "trainer/kinship"
# Followed by a keyed table's name: a key whose last step is earlier has been forgotten.
OLDEST = "trainer/oldest/"
_IDS = re.compile(r"trainer/changes/(\d+)/ids/(.+)")
_MOST_DELTAS = 100
_LEAST_OUTGROWN_BYTES = 64 << 20


def values_name(piece: int) -> str:
    """Slots follow it, as they follow a variable's."""
    return f"trainer/changes/{piece}/values"


def ids_name(piece: int, table: str) -> str:
    return f"trainer/changes/{piece}/ids/{table}"


class Piece(NamedTuple):
    values: TensorInfo
    # For each table: its ids, and the first of its rows in `values`.
    tables: dict[str, tuple[TensorInfo, int]]


def pieces(delta: Checkpoint) -> Iterator[Piece]:
    found: dict[int, Piece] = {}
    rows: dict[int, int] = {}
    for match in filter(None, map(_IDS.fullmatch, sorted(delta.tensors))):
        number, ids = int(match[1]), delta.tensors[match[0]]
        piece = found.setdefault(number, Piece(delta.tensors[values_name(number)], {}))
        piece.tables[match[2]] = ids, rows.get(number, 0)
        rows[number] = rows.get(number, 0) + ids.shape[0]
    return iter(found.values())


@dataclasses.dataclass(frozen=True)
class Chain:
    """An ordinary checkpoint, and the deltas that follow it. The `tip` has the dense variables."""

    base: Checkpoint
    deltas: tuple[Checkpoint, ...] = ()

    @property
    def tip(self) -> Checkpoint:
        return self.deltas[-1] if self.deltas else self.base

    @property
    def position(self) -> Position:
        return self.tip.position

    def followed_by(self, delta: Checkpoint) -> "Chain":
        return Chain(self.base, (*self.deltas, delta))

    def may_grow(self, kinship: int | None) -> bool:
        """Not once its deltas would take longer to restore than its base."""
        room = max(self.base.bytes, _LEAST_OUTGROWN_BYTES) - sum(d.bytes for d in self.deltas)
        is_kin = kinship is not None and self.tip.numbers.get(KINSHIP) == kinship
        return is_kin and room > 0 and len(self.deltas) < _MOST_DELTAS
