"""Data larger than a host: `python -m benchmarks.large_data [start] [cache] [hosts]`."""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks import data, hosts, processes, product
from benchmarks.runner import show

FILES, ROUNDS = 8, 3
CLICK_ROWS, GROUP_ROWS = 2_048_000, 16_000


def write_events(folder: Path, rows: int) -> None:
    """With pyarrow's default row groups, of a million rows."""
    random, count = np.random.default_rng(0), min(rows, 5 * 10**6)
    folder.mkdir()
    for number in range(rows // count):
        ids = {name: random.zipf(1.1, count) % 10**7 for name in ("user_id", "item_id", "shop_id")}
        table = pa.table({**ids, "price": random.random(count), "label": ids["item_id"] % 2})
        pyarrow.parquet.write_table(table, folder / f"{number}.parquet")


def write_clicks(folder: Path, kind: str) -> list[str]:
    """The click workload's columns, sorted by label. Gives the config that trains on them."""
    random, count = np.random.default_rng(0), CLICK_ROWS // FILES
    folder.mkdir()
    for number in range(FILES):
        ids = {name: random.zipf(1.05, count) % data.TABLE_ROWS for name in data.COLUMNS}
        table = pa.table({**ids, "label": np.full(count, 2 * number // FILES)})
        if kind == "csv":
            pyarrow.csv.write_csv(table, folder / f"{number}.csv")
        else:
            pyarrow.parquet.write_table(table, folder / f"{number}.parquet", GROUP_ROWS)
    keyed = kind == "parquet"
    return [
        "import benchmarks.jobs",
        f"Trainer.model = @{'KeyedClickModel' if keyed else 'ClickModel'}()",
        "Trainer.train_data = @TableSource()",
        f"TableSource.files = {str(folder)!r}",
        f"TableSource.keys = {keyed}",
        f"TableSource.types = {dict.fromkeys(data.COLUMNS, 'category' if keyed else 'id')}",
        "Trainer.optimizer = @Adagrad()",
        f"Trainer.batch_size = {data.CLICK_BATCH}",
        "Trainer.export = False",
    ]


def train(run: Path, lines: list[str], **env: str) -> float:
    processes.run([sys.executable, "-m", "trainer", *product.write_config(run, lines)], run, env)
    return json.loads((run / "result.json").read_text())["examples_per_second"]


def size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                size += os.stat(Path(parent, name)).st_size
    return size


def start(folder: Path) -> None:
    times: dict[int, list[float]] = {10**6: [], 5 * 10**7: []}
    for rows in times:
        write_events(folder / str(rows), rows)
    for number, rows in enumerate([*times] * ROUNDS):
        run = folder / f"run-{number}"
        lines = [
            "include 'tabular.gin'",
            "import benchmarks.checkpoint_jobs",
            f"TRAIN_DATA = {str(folder / str(rows))!r}",
            "TableSource.keys = True",
            "Trainer.hooks = [@Diary()]",
            f"Diary.train_dir = {str(run)!r}",
        ]
        command = [sys.executable, "-m", "trainer", *product.write_config(run, lines)]
        env, began = {"TRAINER_CACHE_DIR": f"{run}-cache"}, time.monotonic()
        with processes.started(command, log := run.with_suffix(".log"), env) as process:
            while not run.with_suffix(".steps").exists():
                if process.poll() is not None or time.monotonic() > began + 300:
                    raise processes.failure("No step was taken", log)
                time.sleep(0.05)
            times[rows].append(time.monotonic() - began)
    show("seconds to step 8", {f"{rows:,} rows": statistics.median(t) for rows, t in times.items()})


def cache(folder: Path) -> None:
    for kind in ("csv", "parquet"):
        lines, whole, small = (
            write_clicks(folder / kind, kind),
            folder / f"{kind}-all",
            folder / f"{kind}-fifth",
        )
        figures = {"decoding": train(folder / f"{kind}-0", lines, TRAINER_CACHE_DIR=str(whole))}
        figures["cached"] = train(folder / f"{kind}-1", lines, TRAINER_CACHE_DIR=str(whole))
        limit, sizes, done = size_of(whole) / 5, [0], threading.Event()
        threading.Thread(target=_watch, args=(small, sizes, done), daemon=True).start()
        env = {"TRAINER_CACHE_DIR": str(small), "TRAINER_CACHE_GB": str(limit / 1e9)}
        figures["in_a_fifth"] = train(folder / f"{kind}-2", lines, **env)
        done.set()
        share = figures["in_a_fifth"] / figures["cached"]
        show(kind, {**figures, "of_cached": share, "of_the_limit": max(sizes) / limit})


def _watch(folder: Path, sizes: list[int], done: threading.Event) -> None:
    while not done.wait(0.25):
        sizes.append(size_of(folder))


def four_hosts(folder: Path) -> None:
    """Each worker's share of the files' bytes, and of the decoded ones, by the end of an epoch."""
    hosts.preload()
    for kind, modes in (("parquet", ("async", "sync")), ("csv", ("async",))):
        lines = write_clicks(folder / kind, kind)
        for mode in modes:
            (own := folder / f"{kind}-{mode}").mkdir()
            os.environ["BENCHMARK_FOLDER"] = str(own)
            more = ["import benchmarks.metered_host", f"Trainer.mode = {mode!r}"]
            more += [
                "Trainer.batch_size = 2048",
                "Trainer.devices = @Devices()",
                "Devices.intra_op_threads = 1",
            ]
            flags = product.write_config(own / "run", [*lines, *more])
            with hosts.cluster(4, 1, 1e11, flags, own) as cluster:
                cluster.wait_until((own / "run/result.json").exists)
            (part,) = json.loads((own / "run/state/parts/0.json").read_text())
            decoded = part["rows"] * part["index"]["row_bytes"]
            for host in (own / f"worker{rank}" for rank in range(4)):
                read = sum(map(int, host.with_suffix(".read").read_text().split()))
                shares = {"read": read / size_of(folder / kind), "kept": size_of(host) / decoded}
                show(f"{kind}, {mode}, {host.name}", shares)


def main() -> None:
    parts = {"start": start, "cache": cache, "hosts": four_hosts}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory(prefix="trainer-benchmark-") as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
