"""Speed and memory of keyed tables: `python -m benchmarks.keyed [PART ...]`.

The parts are growth, turnover, clicks and start.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import data, environments, processes, product, runner
from benchmarks.order import Order
from benchmarks.product import Product

IDS_A_STEP = data.CLICK_BATCH * 8
ROW_BYTES = 2 * 32 * 4  # a vector and its Adagrad slot
PS = 2
SMALL, LARGE = 10**4, 10**7
STEADY_STEPS = 1500
ROUNDS = 3


def train(ids: int, steps: int, idle: int | None = None) -> tuple[np.ndarray, dict[str, float]]:
    """The log's columns, and the tasks' peak memory. The last checkpoint counts towards that."""
    with tempfile.TemporaryDirectory(prefix="trainer-benchmark-") as scratch:
        run = Path(scratch, "run")
        lines = [
            "import benchmarks.keyed_jobs",
            "Trainer.model = @OneKeyedTable()",
            f"OneKeyedTable.max_idle_steps = {idle}",
            "Trainer.train_data = @Ids()",
            f"Ids.count = {ids}",
            "Trainer.hooks = [@Log()]",
            f"Log.train_dir = {str(run)!r}",
            "Trainer.optimizer = @Adagrad()",
            f"Trainer.batch_size = {data.CLICK_BATCH}",
            f"Trainer.max_steps = {steps}",
            "Trainer.checkpoint_secs = None",
        ]
        command = [sys.executable, "-m", "trainer", "launch", "--workers=2", f"--ps={PS}"]
        peaks = processes.run([*command, *product.write_config(run, lines)], run, {})
        logged = run.with_suffix(".steps").read_text().splitlines()
    return np.array([json.loads(line) for line in logged]).T, peaks


def growth() -> None:
    rates: dict[int, list[float]] = {SMALL: [], LARGE: []}
    base = 0.0
    for ids in [SMALL, LARGE] * ROUNDS:
        grown = max(ids // IDS_A_STEP, 500) + 100
        (steps, times, _), peaks = train(ids, grown + STEADY_STEPS)
        first = np.searchsorted(steps, grown)
        rates[ids].append((steps[-1] - steps[first]) / (times[-1] - times[first]))
        # The first calls also prepare the graph.
        figures = {"steps_per_second": rates[ids][-1], "longest_gap": np.diff(times[5:]).max()}
        if ids == SMALL:
            base = peaks["ps_megabytes"]
        else:
            figures["times_its_rows"] = (peaks["ps_megabytes"] - base) * 1e6 * PS / ids / ROW_BYTES
        runner.show(f"{ids:,} ids", figures | peaks)
    ratio = statistics.median(rates[LARGE]) / statistics.median(rates[SMALL])
    runner.show("large over small", {"speed": ratio})


def turnover() -> None:
    (steps, times, megabytes), _ = train(10**12, 4000, idle=250)
    at = {f"megabytes_at_{s}": np.interp(s, steps, megabytes) for s in (250, 1000, 2000, 4000)}
    runner.show("every id new", {**at, "longest_gap": np.diff(times[5:]).max()})


def clicks() -> None:
    home = environments.default_home()
    order = Order(fashion_dir="", seconds=12, clicks_dir=str(environments.clicks_dir(home)))
    for mode in (None, "async"):
        rates: dict[str, list[float]] = {"ClickModel": [], "KeyedClickModel": []}
        for model in [*rates] * ROUNDS:
            job = Product(model, "memory", 50_000, mode, (f"Trainer.model = @{model}()",))
            rates[model].append(runner.measure(job, order, home)["examples_per_second"])
        fixed, keyed = map(statistics.median, rates.values())
        runner.show(mode or "one process", {"fixed": fixed, "keyed": keyed, "share": keyed / fixed})


def start() -> None:
    """A job of 500 rows from start to end, beside importing TensorFlow with and without Keras."""
    with tempfile.TemporaryDirectory(prefix="trainer-benchmark-") as scratch:
        run, table = Path(scratch, "run"), Path(scratch, "table.csv")
        pairs = np.random.default_rng(0).integers(50, size=(500, 2))
        np.savetxt(table, pairs, "c%d,p%d", header="customer,product", comments="")
        lines = [
            "include 'retrieval.gin'",
            f"TRAIN_DATA = {str(table)!r}",
            "QUERY = 'customer'",
            "ITEM = 'product'",
            "Trainer.epochs = 1",
            "Trainer.export = False",
        ]
        commands = {
            "job": ["-m", "trainer", "--start_new_model", *product.write_config(run, lines)],
            "import": ["-c", "import tensorflow"],
            "without_keras": ["-c", "from trainer.base import quiet; quiet.import_tensorflow()"],
        }
        secs: dict[str, list[float]] = {name: [] for name in commands}
        for number, name in enumerate([*commands] * 5):
            began, cache = time.monotonic(), {"TRAINER_CACHE_DIR": f"{run}-cache-{number}"}
            processes.run([sys.executable, *commands[name]], run, cache)
            secs[name].append(time.monotonic() - began)
    runner.show("seconds", {name: statistics.median(each) for name, each in secs.items()})


def main() -> None:
    parts = {part.__name__: part for part in (growth, turnover, clicks, start)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
