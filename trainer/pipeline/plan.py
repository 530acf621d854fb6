"""How far training has come through the data, and the numbered batches that remain."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

Span = tuple[int, int]
# The `max_steps` of a job that only a request to stop will end.
ENDLESS = 2**53


@dataclasses.dataclass(frozen=True)
class Position:
    """How far training has come in `step` updates: to the `frontier`, except for the `gaps`.

    Only asynchronous training leaves gaps. Positions count rows, not batches, so a run can resume
    with any batch size, cluster or mode. They start anew in each `part` of the data, before which
    `earlier` examples were trained.
    """

    step: int = 0
    frontier: int = 0
    gaps: tuple[Span, ...] = ()
    part: int = 0
    earlier: int = 0

    @property
    def examples(self) -> int:
        return self.earlier + self.frontier - sum(stop - start for start, stop in self.gaps)

    def in_next_part(self) -> "Position":
        return Position(self.step, part=self.part + 1, earlier=self.examples)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Goal:
    """When training ends: at whichever target is reached first."""

    max_steps: int | None
    epochs: int | None


class Plan:
    """One part's batches from `origin` to the goal. A batch's number is its ticket.

    A generation's tickets run on through its plans, so they begin at `first`.
    """

    def __init__(
        self, origin: Position, rows: int, batch_size: int, goal: Goal, first: int = 0
    ) -> None:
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
        self._first_tickets = list(itertools.accumulate(counts, initial=first))
        self._epoch_batches = -(-rows // batch_size)
        limits = []
        if goal.max_steps is not None:
            limits.append(max(goal.max_steps - origin.step, 0))
        if goal.epochs is not None:
            pieces = sum(start < goal.epochs * rows for start, _ in self._pieces)
            epochs = max(goal.epochs - self._first_epoch, 0)
            limits.append(self._first_tickets[pieces] - first + epochs * self._epoch_batches)
        self.tickets = range(first, first + min(limits))
        self.last_step = self.step_of(self.tickets.stop)

    def step_of(self, ticket: int) -> int:
        return self.origin.step + ticket - self.tickets.start

    def follows(self, other: "Plan") -> bool:
        """Whether it comes after another plan of its generation. Only the first may be empty."""
        return self.tickets.stop > other.tickets.stop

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
        step = self.step_of(reached) - len(gaps)
        after = self.span(reached)[0]
        gaps += [(max(start, after), stop) for start, stop in self.origin.gaps if stop > after]
        frontier = max(after, self.origin.frontier)
        return dataclasses.replace(self.origin, step=step, frontier=frontier, gaps=tuple(gaps))

    def position_at(self, step: int) -> Position:
        """The position after `step` updates, if batches are taken in their order."""
        return self.position(self.tickets.start + max(step - self.origin.step, 0))

    def to_json(self) -> dict[str, object]:
        return {
            "origin": dataclasses.asdict(self.origin),
            "rows": self.rows,
            "batch_size": self.batch_size,
            "goal": dataclasses.asdict(self.goal),
            "first": self.tickets.start,
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Plan":
        origin = value["origin"]
        gaps = tuple((start, stop) for start, stop in origin["gaps"])
        position, goal = Position(**{**origin, "gaps": gaps}), Goal(**value["goal"])
        return cls(position, value["rows"], value["batch_size"], goal, value["first"])


def share(count: int, index: int, parts: int) -> tuple[int, int]:
    """The bounds of one of `parts` near-equal slices of `count` rows. The first is never empty."""
    return (count * index + parts - 1) // parts, (count * (index + 1) + parts - 1) // parts
