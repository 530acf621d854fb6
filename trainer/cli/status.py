"""Shows a run's progress and speed, and each task's health."""

import time
from collections.abc import Sequence

from trainer.base import storage
from trainer.cli import flags
from trainer.coordination.heartbeat import Beat, TaskState, period_secs, read_beats
from trainer.errors import ConfigError
from trainer.result import describe_metrics
from trainer.run.directory import RunDir, StateFolder
from trainer.run.failure import Failure
from trainer.run.progress import Progress

SHARED = (flags.TRAIN_DIR,)


def run() -> None:
    run_dir = RunDir(flags.train_dir())
    run_dir.check_format()
    earlier = {beat.task: beat for beat in read_beats(run_dir)}
    if not earlier:
        run_dir.require_record()
    # Two looks tell life from death with no common clock.
    if any(beat.code is None for beat in earlier.values()):
        time.sleep(3 * period_secs(run_dir))
    beats = read_beats(run_dir)
    if not beats:
        raise ConfigError(f"{run_dir.path} has no record of any task. Run the job first.")
    newest = max(beats, key=lambda beat: (beat.is_master, _written(run_dir, beat)))
    beats = [b for b in beats if b.cluster == newest.cluster or b.task.startswith("evaluator")]
    alive = {b.task for b in beats if b.code is None and b != earlier.get(b.task)}
    print(f"{run_dir.path}: {_verdict(run_dir, [b for b in beats if b.task in alive])}")
    if progress := Progress.read(run_dir):
        result, speed = run_dir.result(), ""
        if result and result.step == progress.step:
            progress.steps_per_second = 0
            speed = f", {result.examples_per_second:,.0f} examples/s"
        print(progress.line() + speed)
        print(
            f"{sum(beat.restarts for beat in read_beats(run_dir))} restarts, "
            f"{progress.steps_redone:,} steps redone, goodput {progress.goodput:.0%}"
        )
        if result and result.metrics:
            print(describe_metrics(result.metrics))
        for name, counts in progress.tables.items():
            print(f"table {name}: " + ", ".join(f"{n:,} {what}" for what, n in counts.items()))
    print(f"\n{'task':<22}{'pid':>8}{'step':>12}{'restarts':>10}  health")
    for beat in sorted(beats, key=lambda beat: (not beat.is_master, len(beat.task), beat.task)):
        name = beat.task + " (master)" * beat.is_master
        step = "" if beat.step is None else f"{beat.step:,}"
        health = _health(run_dir, beat, beat.task in alive)
        print(f"{name:<22}{beat.pid:>8}{step:>12}{beat.restarts:>10}  {health}")


def _verdict(run_dir: RunDir, alive: Sequence[Beat]) -> str:
    if run_dir.final_result():
        return "finished"
    for master in (beat for beat in alive if beat.is_master and beat.state == TaskState.IDLE):
        return f"waiting for data. {master.awaits}".removesuffix(". ")
    if alive:
        return "running"
    failure = Failure.read(run_dir)
    return f"failed in {failure.task}: {failure.message}" if failure else "stopped"


def _written(run_dir: RunDir, beat: Beat) -> float:
    found = storage.status(run_dir.entry(StateFolder.TASKS, beat.task).path)
    return found.modified if found else 0.0


def _health(run_dir: RunDir, beat: Beat, is_alive: bool) -> str:
    if beat.code is not None:
        return f"exited with {beat.code}"
    if is_alive:
        return beat.state
    try:
        return f"silent for {storage.age(run_dir.entry(StateFolder.TASKS, beat.task).path):,.0f} s"
    except OSError:
        return "silent"
