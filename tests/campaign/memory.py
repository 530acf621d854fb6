"""Kills one task again and again, and watches the others: `python -m tests.campaign.memory`."""

import argparse
import os
import signal
import statistics
import sys
import tempfile

import psutil

from tests.support import harness, jobs
from trainer.run.directory import RunDir

# The allocator's own swings, between the first rounds after warming up and the last.
ALLOWED_MB = 25
_WARM_UP, _WINDOW = 3, 5


def growth(shell, mode, victim, restarts):
    """Each other task's resident megabytes, early and late."""
    flags = jobs.flags(model="@Laden()", Laden__megabytes=20, epochs=10**6, mode=mode)
    flags.append("--gin.Trainer.checkpoint_secs=0.5")
    shell.start("launch", "--workers=2", "--ps=1", *flags)
    shell.wait_for_step(1, "worker-1")
    others = {task: psutil.Process(pid) for task, pid in shell.pids().items() if task != victim}
    run, sizes = RunDir(str(shell.train_dir)), {task: [] for task in others}
    for _ in range(restarts):
        os.kill(pid := shell.pids()[victim], signal.SIGKILL)
        harness.wait_until(lambda pid=pid: shell.beat(victim)["pid"] != pid, explain=shell.logs)
        earlier = shell.beat("worker-1")["trained"]
        harness.wait_until(lambda e=earlier: _all_train(shell, e), explain=shell.logs)
        for task, size in _floors(shell, run, others).items():
            sizes[task].append(size)
    return {
        task: [statistics.median(part) for part in (each[_WARM_UP:][:_WINDOW], each[-_WINDOW:])]
        for task, each in sizes.items()
    }


def _floors(shell, run, processes):
    """Each task's least size over a whole checkpoint's cycle.

    Tensors in transit swing one reading of a ps by 80 MB. What leaks raises the floor too.
    """
    readings, saved = [], set()

    def cycled():
        readings.append({task: each.memory_info().rss / 1e6 for task, each in processes.items()})
        saved.add(run.saved_step())
        return len(saved) > 2

    harness.wait_until(cycled, explain=shell.logs)
    return {task: min(reading[task] for reading in readings) for task in processes}


def _all_train(shell, earlier):
    master, worker = (shell.beat(f"worker-{index}") for index in (0, 1))
    return master["trained"] == master["generation"] == worker["trained"] not in (0, earlier)


def main():
    parser = argparse.ArgumentParser("python -m tests.campaign.memory", description=__doc__)
    parser.add_argument("--restarts", type=int, default=40)
    parser.add_argument("--modes", nargs="+", default=["async", "sync"])
    parser.add_argument("--victims", nargs="+", default=["ps-0", "worker-0", "worker-1"])
    options, worst = parser.parse_args(), 0
    for mode in options.modes:
        for victim in options.victims:
            with tempfile.TemporaryDirectory() as folder, harness.Shell(folder) as shell:
                found = growth(shell, mode, victim, options.restarts)
            said = (f"{task} {early:.0f} to {late:.0f} MB" for task, (early, late) in found.items())
            print(f"{mode}, killing {victim}: {', '.join(said)}", flush=True)
            worst = max(worst, *(late - early for early, late in found.values()))
    sys.exit(worst > ALLOWED_MB)


if __name__ == "__main__":
    main()
