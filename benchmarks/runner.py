"""Runs the contenders of each workload in turn, round after round."""

import dataclasses
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.order import Order
from benchmarks.peer import Peer
from benchmarks.processes import BenchmarkError
from benchmarks.product import Product
from benchmarks.results import Figures, Results
from benchmarks.workloads import Workload


def measure(contender: Product | Peer, order: Order, home: Path) -> Figures:
    with tempfile.TemporaryDirectory(prefix="trainer-benchmark-") as scratch:
        return contender.measure(dataclasses.replace(order, folder=f"{scratch}/run"), home)


def show(label: str, figures: Figures) -> None:
    listed = (f"{name} {value:,.{0 if value > 99 else 2}f}" for name, value in figures.items())
    print(f"{label}: {', '.join(listed)}", flush=True)


def run(
    workloads: Sequence[Workload], order: Order, home: Path, rounds: int, results: Results
) -> None:
    """Saves after every measurement. A contender that fails does not stop the others."""
    failed = []
    for workload in workloads:
        samples: dict[str, list[Figures]] = {c.name: [] for c in workload.contenders}
        for number in range(rounds):
            # Reversed in turn, so that a machine that drifts favours nobody.
            for contender in workload.contenders[:: -1 if number % 2 else 1]:
                label = f"{workload.name}, round {number + 1}, {contender.name}"
                target = workload.target if contender.name in workload.to_accuracy else None
                secs = order.seconds * workload.windows
                this = dataclasses.replace(order, seed=number, target=target, seconds=secs)
                try:
                    figures = measure(contender, this, home)
                except BenchmarkError as error:
                    print(f"{label}: {error}", file=sys.stderr, flush=True)
                    failed.append(label)
                    continue
                show(label, figures)
                samples[contender.name].append(figures)
                results.record(workload.name, contender.name, samples[contender.name])
    if failed:
        raise BenchmarkError(f"These measurements failed: {'; '.join(failed)}.")


def tune(workloads: Sequence[Workload], order: Order, home: Path, rounds: int) -> None:
    """Prints each peer's speed with its settings and with each alternative, fastest first."""
    for workload in workloads:
        for peer in workload.contenders:
            if not (isinstance(peer, Peer) and peer.alternatives):
                continue
            trials: list[tuple[dict, list[float]]] = [(c, []) for c in ({}, *peer.alternatives)]
            for _ in range(rounds):
                for changes, rates in trials:
                    rates.append(measure(peer.changed(changes), order, home)["examples_per_second"])
            print(f"{workload.name}, {peer.name}, now {peer.settings}")
            for changes, rates in sorted(trials, key=lambda trial: -statistics.median(trial[1])):
                print(f"{statistics.median(rates):10,.0f}  {changes or 'as it is'}", flush=True)
