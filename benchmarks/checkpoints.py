"""What saving and faults cost with 1 GB on a ps: `python -m benchmarks.checkpoints [PART ...]`.

The parts are checkpoints, deltas and goodput. With "keyed" among them, the tables are keyed.
"""

import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import data, processes, product
from benchmarks.runner import show
from trainer.run.directory import RunDir
from trainer.run.progress import Progress

IDS = 300_000
SHARE_MEGABYTES = len(data.COLUMNS) * IDS * data.TABLE_WIDTH * 4 * 2 / 1e6
# By then every id has a row.
FULL_STEP = IDS // data.CLICK_BATCH + 200
WINDOW_SECS, KILL_SECS, KILLS = 65, 60, 10
# Keyed tables start empty, and have deltas once their first checkpoint has found them large.
GROWING_SECS = 90


def train(
    keyed: bool, bindings: list[str], meanwhile: Callable[[Path], None], ids: int = IDS
) -> tuple[np.ndarray, dict[str, float]]:
    """The diary's columns, and figures. The job ends, and exports, when `meanwhile` has."""
    with tempfile.TemporaryDirectory(prefix="trainer-benchmark-") as scratch:
        run, model = Path(scratch, "run"), "KeyedClickModel" if keyed else "ClickModel"
        lines = [
            "import benchmarks.jobs",
            "import benchmarks.checkpoint_jobs",
            f"Trainer.model = @{model}()",
            f"{model}.rows = {ids}",
            "Trainer.train_data = @ZipfClicks()",
            f"ZipfClicks.ids = {ids}",
            f"ZipfClicks.fill = {keyed}",
            "Trainer.hooks = [@Diary()]",
            f"Diary.train_dir = {str(run)!r}",
            "Trainer.optimizer = @Adagrad()",
            f"Trainer.batch_size = {data.CLICK_BATCH}",
            "Trainer.keep_checkpoints = 2",
            *bindings,
        ]

        def accompany() -> None:
            while not run.with_suffix(".steps").exists():
                time.sleep(0.1)
            meanwhile(run)
            run.with_suffix(".stop").touch()

        threading.Thread(target=accompany, daemon=True).start()
        command = [sys.executable, "-m", "trainer", "launch", "--workers=2", "--ps=1"]
        peaks = processes.run([*command, *product.write_config(run, lines)], run, {}, 1200)
        logged = run.with_suffix(".steps").read_text().splitlines()
        result = json.loads((run / "result.json").read_text())
    figures = {name: result[name] for name in ("goodput", "restarts", "steps_redone")}
    return np.array([json.loads(line) for line in logged]).T, figures | peaks


def writes(keyed: bool, bindings: list[str], base: float) -> dict[str, float]:
    """Speeds are over that between the writes of the same run."""
    lead = keyed * GROWING_SECS
    diary, figures = train(keyed, bindings, lambda _: time.sleep(lead + WINDOW_SECS))
    steps, times, flags = diary[:, (diary[0] > FULL_STEP) & (diary[1] > diary[1, 0] + lead)]
    steps, secs, is_writing = np.diff(steps), np.diff(times), flags[1:] + flags[:-1] > 0
    between = steps[~is_writing].sum() / secs[~is_writing].sum()
    return {
        "steps_per_second": between,
        "while_writing": steps[is_writing].sum() / secs[is_writing].sum() / between,
        "in_all": steps.sum() / secs.sum() / between,
        "seconds_a_write": secs[is_writing].sum() / (np.diff(flags) > 0).sum(),
        "longest_gap": secs.max(),
        "ps_over_its_share": (figures["ps_megabytes"] - base) / SHARE_MEGABYTES,
        "worker_megabytes": figures["worker_megabytes"],
    }


def kill_in_turn(run: Path) -> None:
    """Each task once in every three minutes, in a random order and at a random moment."""
    choose, began = random.Random(0), time.monotonic()
    before = Progress.read(RunDir(str(run))) or Progress()
    victims = [victim for _ in range(KILLS) for victim in choose.sample(range(3), 3)]
    for minute, victim in enumerate(victims[:KILLS]):
        time.sleep(
            max(began + (minute + choose.uniform(0.3, 0.7)) * KILL_SECS - time.monotonic(), 0)
        )
        os.kill(list(processes.listed_tasks(run))[victim], signal.SIGKILL)
    time.sleep(max(began + KILLS * KILL_SECS - time.monotonic(), 0))
    after = Progress.read(RunDir(str(run))) or Progress()
    goodput = (after.kept_secs - before.kept_secs) / (time.monotonic() - began)
    show("in the minutes of the kills", {"goodput_percent": 100 * goodput})


def main() -> None:
    keyed = "keyed" in sys.argv
    parts = set(sys.argv[1:]) - {"keyed"} or {"checkpoints", "deltas", "goodput"}
    base = train(keyed, [], lambda _: None, 100)[1]["ps_megabytes"]
    if "checkpoints" in parts:
        bindings = ["Trainer.delta_secs = None", "Trainer.checkpoint_secs = 25"]
        show("checkpoints", writes(keyed, bindings, base))
    if "deltas" in parts:
        show("deltas", writes(keyed, [], base))
    if "goodput" in parts:
        figures = train(keyed, [], kill_in_turn)[1]
        figures["ps_over_its_share"] = (figures["ps_megabytes"] - base) / SHARE_MEGABYTES
        show("with the job's start and export", figures)


if __name__ == "__main__":
    main()
