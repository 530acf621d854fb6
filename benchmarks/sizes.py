"""Memory and time as the data and the model grow: `python -m benchmarks.sizes`."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import processes, product
from benchmarks.runner import show

CHUNK_ROWS = 500_000
TABLE_WIDTH = 64


def write_sorted_csv(path: Path, rows: int) -> None:
    """Two numbers, two categories and a label, with all of one class before the other."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, CHUNK_ROWS):
            label = np.full(CHUNK_ROWS, int(start >= rows // 2))
            columns = {
                "signal": np.round(random.normal(2 * label), 3),
                "noise": np.round(random.normal(size=CHUNK_ROWS), 3),
                "town": np.char.add("t", random.integers(100, size=CHUNK_ROWS).astype(str)),
                "shop": np.char.add("s", random.integers(9000, size=CHUNK_ROWS).astype(str)),
                "label": label,
            }
            options = pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def measure(folder: Path, command: list[str], lines: list[str]) -> dict[str, float]:
    run, started = folder / "run", time.monotonic()
    command = [sys.executable, "-m", "trainer", *command, *product.write_config(run, lines)]
    figures = processes.run(command, run, {"TRAINER_CACHE_DIR": str(folder / "cache")})
    result = json.loads((run / "result.json").read_text())
    exported = sum(path.stat().st_size for path in run.glob("export/*/variables/*"))
    return {
        **figures,
        "seconds": time.monotonic() - started,
        "steps_per_second": result["examples_per_second"] * result["step"] / result["examples"],
        "export_megabytes": exported / 1e6,
        **{name: value for name, value in result["metrics"].items() if name == "accuracy"},
    }


def file_of(rows: int, folder: Path) -> dict[str, float]:
    write_sorted_csv(folder / "rows.csv", rows)
    lines = ["include 'tabular.gin'", f"TRAIN_DATA = '{folder}/rows.csv'", "Trainer.epochs = 1"]
    return measure(folder, [], [*lines, "Trainer.batch_size = 2048"])


def table_of(rows: int, folder: Path) -> dict[str, float]:
    lines = [
        "import benchmarks.jobs",
        "Trainer.model = @OneTable()",
        "Trainer.train_data = @random_ids()",
        "Trainer.eval_data = @random_ids()",
        f"OneTable.shape = [{rows}, {TABLE_WIDTH}]",
        f"random_ids.limit = {rows}",
        "Trainer.optimizer = @SGD()",
        "SGD.clip_norm = 1",
        "Trainer.batch_size = 512",
        "Trainer.max_steps = 1200",
    ]
    return measure(folder, ["launch", "--workers=2", "--ps=2", "--evaluator"], lines)


def main() -> None:
    cases = [(file_of, 10**6), (file_of, 10**7), (table_of, 10**4), (table_of, 10**7)]
    for case, rows in cases:
        with tempfile.TemporaryDirectory(prefix="trainer-benchmark-") as scratch:
            show(f"{case.__name__.replace('_', ' ')} {rows:,} rows", case(rows, Path(scratch)))


if __name__ == "__main__":
    main()
