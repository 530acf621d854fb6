"""What limits a cluster beyond one machine: traffic, calls, the ps's CPU, and slow links.

Two cores cannot compute for eight workers, so each step's compute is a timed wait.
"""

import dataclasses
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import data, hosts, product
from benchmarks.order import WARM_UP_SECONDS, Order
from benchmarks.processes import BenchmarkError
from benchmarks.results import Figures, Results
from benchmarks.runner import show
from tests.support import netns

# Each one's steps in flight. They train the MLP, or with TABLES the click model.
TABLES = "-tables"
MODES = {"async": 1, "async+": 2, "sync": 1, "allreduce": 1}
MODES |= {mode + TABLES: 1 for mode in ("sync", "allreduce", "hybrid")}
LINKS = {"loopback": None, "1 Gbit/s": 1e9}
SIZES = (1, 4, 8)
WAIT_SECONDS = 0.1

SLOW_LINKS = "slow_links"
SLOW_LINK_EXAMPLES = 180_000
# By name: the type on the wire, and the batches that a worker adds up before it pushes.
SLOW_LINK_OPTIONS = {
    "float32": (None, 1),
    "bfloat16": ("bfloat16", 1),
    "float32, 4 batches a push": (None, 4),
    "bfloat16, 4 batches a push": ("bfloat16", 4),
}

# Tasks on hosts of their own would each take every core of the one real machine.
ONE_THREAD = ["Trainer.devices = @Devices()", "Devices.intra_op_threads = 1"]


def case_name(link: str, workers: int) -> str:
    return f"{link}, {workers}"


def waiting_steps(order: Order, mode: str, link: str, workers: int, folder: Path) -> Figures:
    """Figures for a step of one worker, over a window that opens once all have joined."""
    in_flight, has_tables = MODES[mode], mode.endswith(TABLES)
    mode = mode.removesuffix(TABLES).rstrip("+")
    if has_tables:
        model, batch = "ClickModel", data.CLICK_BATCH
        job = product.click_config("memory", dataclasses.replace(order, folder=str(folder)))
    else:
        model, batch = "ImageModel", data.IMAGE_BATCH
        job = product.image_config("mlp", order.fashion_dir)
    lines = [
        *job,
        *ONE_THREAD,
        f"Trainer.steps_in_flight = {in_flight}",
        "Trainer.model = @WaitingModel()",
        f"WaitingModel.model = @{model}()",
        f"WaitingModel.seconds = {WAIT_SECONDS}",
        f"WaitingModel.folder = {str(folder)!r}",
        f"Trainer.batch_size = {batch * (1 if mode == 'async' else workers)}",
        f"Trainer.mode = {mode!r}",
        "Trainer.max_steps = 1000000",
        "Trainer.export = False",
    ]
    flags = product.write_config(folder / "run", lines)
    ps = int(mode != "allreduce")
    with hosts.cluster(workers, ps, LINKS[link], flags, folder) as cluster:
        cluster.wait_until(lambda: sum(len(ends) >= 5 for ends in _waits(folder)) == workers)
        warm = time.monotonic() + WARM_UP_SECONDS
        cluster.wait_until(lambda: time.monotonic() > warm)
        start = cluster.counters()
        cluster.wait_until(lambda: time.monotonic() > start.seconds + order.seconds)
        end = cluster.counters()
        cluster.wait_until(lambda: all(ends[-1] > end.seconds for ends in _waits(folder)))
    steps = sum(steps_between(ends, start.seconds, end.seconds) for ends in _waits(folder))
    figures = {
        "steps_per_second": steps / (end.seconds - start.seconds),
        "bytes_per_step": (end.bytes - start.bytes) / steps,
        "calls_per_step": (end.calls - start.calls) / steps,
    }
    if ps:
        figures["ps_cpu_ms_per_step"] = (end.ps_cpu_seconds - start.ps_cpu_seconds) * 1e3 / steps
    return figures


def _waits(folder: Path) -> list[list[float]]:
    return [list(map(float, path.read_text().split())) for path in folder.glob("*.waits")]


def steps_between(ends: Sequence[float], start: float, stop: float) -> float:
    """The steps done in a window, counting those at its edges by the part that lies inside."""
    first, last = np.interp([start, stop], ends, range(len(ends)))
    return float(last - first)


def slow_link(order: Order, option: str, seed: int, folder: Path) -> Figures:
    """The real MLP for a fixed number of examples: async, 1 ps and 2 workers, at 1 Gbit/s."""
    dtype, batches = SLOW_LINK_OPTIONS[option]
    lines = [
        *product.image_config("mlp", order.fashion_dir),
        *ONE_THREAD,
        f"Trainer.batch_size = {data.IMAGE_BATCH * batches}",
        f"Trainer.accumulation_steps = {batches}",
        f"Trainer.max_steps = {SLOW_LINK_EXAMPLES // (data.IMAGE_BATCH * batches)}",
        f"Trainer.seed = {seed}",
        *([f"Trainer.transfer_dtype = {dtype!r}"] if dtype else []),
    ]
    path = folder / "run" / "result.json"
    flags = product.write_config(path.parent, lines)
    with hosts.cluster(2, 1, LINKS["1 Gbit/s"], flags, folder) as cluster:
        cluster.wait_until(path.exists)
        sent = cluster.bytes_sent()
    result = json.loads(path.read_text())
    return {
        "examples_per_second": result["examples_per_second"],
        "bytes_per_example": sent / result["examples"],
        "accuracy": result["metrics"]["accuracy"],
    }


def run(parts: Sequence[str], order: Order, rounds: int, results: Results) -> None:
    """`parts` are modes, and SLOW_LINKS."""
    if reason := netns.available():
        raise BenchmarkError(f"Cannot measure scaling: {reason}.")
    hosts.preload()
    for part in parts:
        places = {case_name(link, size): (link, size) for link in LINKS for size in SIZES}
        samples: dict[str, list[Figures]] = {
            case: [] for case in (SLOW_LINK_OPTIONS if part == SLOW_LINKS else places)
        }
        for number in range(rounds):
            for case, found in samples.items():
                with tempfile.TemporaryDirectory(prefix="trainer-benchmark-") as scratch:
                    if part == SLOW_LINKS:
                        found.append(slow_link(order, case, number, Path(scratch)))
                    else:
                        found.append(waiting_steps(order, part, *places[case], Path(scratch)))
                show(f"{part}, round {number + 1}, {case}", found[-1])
                results.record(f"scaling/{part}", case, found)
