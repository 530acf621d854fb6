"""Turns a peer's running count of examples into its figures."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.order import WARM_UP_SECONDS, Order


class Meter:
    """Evaluates until the target accuracy, warms up, then times a window with no evaluations."""

    def __init__(
        self,
        order: Order,
        accuracy: Callable[[], float] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._order = order
        self._accuracy = accuracy if order.target else None
        self._clock = clock
        self._evaluations = 0
        self._warm_at: float | None = None
        self._start: tuple[float, int] | None = None
        self._figures: dict[str, float] = {}

    def finished(self, examples: int) -> bool:
        """Takes the whole cluster's count so far. Writes result.json when the window closes."""
        now = self._clock()
        if self._accuracy:
            self._evaluate_if_due(self._accuracy, examples)
        elif self._warm_at is None:
            self._warm_at = now + WARM_UP_SECONDS
        elif self._start is None:
            if now >= self._warm_at:
                self._start = (now, examples)
        elif (elapsed := now - self._start[0]) >= self._order.seconds:
            self._figures["examples_per_second"] = (examples - self._start[1]) / elapsed
            Path(self._order.folder, "result.json").write_text(json.dumps(self._figures))
            return True
        return False

    def _evaluate_if_due(self, accuracy: Callable[[], float], examples: int) -> None:
        target = self._order.target
        assert target
        if examples // target.every == self._evaluations:
            return
        self._evaluations = examples // target.every
        if accuracy() >= target.score:
            self._figures["examples_to_accuracy"] = examples
            self._accuracy = None
        elif examples >= target.most:
            self._accuracy = None
