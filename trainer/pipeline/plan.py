"""How far training has come through the data, and the numbered batches that remain."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

Span = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Position:
    """After `step` updates, every position before `frontier` is trained, except the `gaps`.

    Only asynchronous training leaves gaps. Positions count rows, not batches, so a run can resume
    with any batch size, cluster or mode.
    """

    step: int = 0
    frontier: int = 0
    gaps: tuple[Span, ...] = ()

    @property
    def examples(self) -> int:
        return self.frontier - sum(stop - start for start, stop in self.gaps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Goal:
    """When training ends: at whichever target is reached first."""

    max_steps: int | None
    epochs: int | None


class Plan:
    """The batches from `origin` to the goal, numbered from 0. A batch's number is its ticket."""

    def __init__(self, origin: Position, rows: int, batch_size: int, goal: Goal) -> None:
        self.origin = origin
        self.rows = rows
        self.batch_size = batch_size
        self.goal = goal
        # Gaps and the rest of the current epoch come first; whole epochs follow.
        self._first_epoch = -(-origin.frontier // rows)
        self._pieces = [
            (max(start, epoch * rows), min(stop, (epoch + 1) * rows))
            for start, stop in (*origin.gaps, (origin.frontier, self._first_epoch * rows))
            if start < stop
            for epoch in range(start // rows, -(-stop // rows))
        ]
        counts = (-(-(stop - start) // batch_size) for start, stop in self._pieces)
        self._first_tickets = list(itertools.accumulate(counts, initial=0))
        self._epoch_batches = -(-rows // batch_size)
        limits = []
        if goal.max_steps is not None:
            limits.append(max(goal.max_steps - origin.step, 0))
        if goal.epochs is not None:
            pieces = sum(start < goal.epochs * rows for start, _ in self._pieces)
            epochs = max(goal.epochs - self._first_epoch, 0)
            limits.append(self._first_tickets[pieces] + epochs * self._epoch_batches)
        self.tickets = min(limits)
        self.last_step = origin.step + self.tickets

    def span(self, ticket: int) -> Span:
        """The positions of a batch. No batch crosses the end of an epoch."""
        if ticket < self._first_tickets[-1]:
            piece = bisect.bisect_right(self._first_tickets, ticket) - 1
            (start, stop), batch = self._pieces[piece], ticket - self._first_tickets[piece]
        else:
            epoch, batch = divmod(ticket - self._first_tickets[-1], self._epoch_batches)
            start = (self._first_epoch + epoch) * self.rows
            stop = start + self.rows
        start += batch * self.batch_size
        return start, min(start + self.batch_size, stop)

    def position(self, reached: int, skipped: Iterable[int] = ()) -> Position:
        """The position once every ticket below `reached` is trained, except those `skipped`."""
        gaps = [self.span(ticket) for ticket in sorted(skipped)]
        step = self.origin.step + reached - len(gaps)
        after = self.span(reached)[0]
        gaps += [(max(start, after), stop) for start, stop in self.origin.gaps if stop > after]
        return Position(step, max(after, self.origin.frontier), tuple(gaps))

    def to_json(self) -> dict[str, object]:
        return {
            "origin": dataclasses.asdict(self.origin),
            "rows": self.rows,
            "batch_size": self.batch_size,
            "goal": dataclasses.asdict(self.goal),
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Plan":
        origin = value["origin"]
        gaps = tuple((start, stop) for start, stop in origin["gaps"])
        position = Position(origin["step"], origin["frontier"], gaps)
        return cls(position, value["rows"], value["batch_size"], Goal(**value["goal"]))


def share(count: int, index: int, parts: int) -> tuple[int, int]:
    """Part `index` of `count` rows cut into near-equal parts. The first part is never empty."""
    return (count * index + parts - 1) // parts, (count * (index + 1) + parts - 1) // parts
