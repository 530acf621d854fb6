"""Samples, their medians and spread, and the JSON file that keeps them."""

import dataclasses
import json
import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Figures = Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float


def summarize(rounds: Sequence[Figures]) -> dict[str, Any]:
    """Each figure's samples, median and range.

    A figure that any round lacks is left out: a median of only the rounds that reached the
    accuracy would flatter.
    """
    rounds = [_with_seconds_to_accuracy(figures) for figures in rounds]
    summary = {}
    for name in sorted(set.intersection(*map(set, rounds))):
        samples = [round(figures[name], 4) for figures in rounds]
        spread = Spread(statistics.median(samples), min(samples), max(samples))
        summary[name] = {**dataclasses.asdict(spread), "samples": samples}
    return summary


def _with_seconds_to_accuracy(figures: Figures) -> Figures:
    """Timed at the steady rate, which leaves start-up and evaluation out for every contender."""
    if "examples_to_accuracy" not in figures:
        return figures
    seconds = figures["examples_to_accuracy"] / figures["examples_per_second"]
    return {**figures, "seconds_to_accuracy": seconds}


class Results:
    """Figures by workload and contender. Recording one contender leaves the others as they are."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_text()) if self.path.exists() else {"workloads": {}}

    def record(self, workload: str, contender: str, rounds: Sequence[Figures]) -> None:
        content = self.read()
        content.setdefault("machines", {})[workload] = machine()
        content["workloads"].setdefault(workload, {})[contender] = summarize(rounds)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".partial")
        draft.write_text(json.dumps(content, indent=1) + "\n")
        draft.replace(self.path)

    def spread(self, workload: str, contender: str, figure: str) -> Spread | None:
        found = self.read()["workloads"].get(workload, {}).get(contender, {}).get(figure)
        return Spread(found["median"], found["low"], found["high"]) if found else None

    def ratio(self, workload: str, ours: str, others: Sequence[str], figure: str) -> Spread | None:
        """Our median over the largest of the others' medians, or None if any is unmeasured.

        The range is the widest that the samples allow.
        """
        top = self.spread(workload, ours, figure)
        rivals = [found for other in others if (found := self.spread(workload, other, figure))]
        if top is None or len(rivals) < len(others):
            return None
        best = max(rivals, key=lambda rival: rival.median)
        return Spread(top.median / best.median, top.low / best.high, top.high / best.low)


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, Python {platform.python_version()}"
    )
