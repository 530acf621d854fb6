"""Shows a run's progress and speed, and each task's health."""

import os
import re
import time
from collections.abc import Sequence

from absl import flags as absl_flags

from trainer import storage
from trainer.cli import flags
from trainer.coordination.heartbeat import Beat, TaskState, period_secs, read_beats
from trainer.result import describe_metrics
from trainer.run.directory import RunDir, StateFolder
from trainer.run.failure import Failure
from trainer.run.migrations import open_run
from trainer.run.parts import PartList, Standing
from trainer.run.progress import Progress
from trainer.sources.files import named_folders, some
from trainer.sources.identity import is_unchanged
from trainer.sources.taken import PartFiles

SHARED = (flags.TRAIN_DIR,)
DELETABLE = absl_flags.DEFINE_bool(
    "deletable", False, "Print only the data files that the run no longer needs, one a line."
)


def run() -> None:
    run_dir = open_run(flags.train_dir())
    run_dir.check_format()
    if DELETABLE.value:
        run_dir.require_record()
        for path in _deletable(run_dir):
            print(path)
        return
    earlier = {beat.task: beat for beat in read_beats(run_dir)}
    if not earlier:
        run_dir.require_record()
    # Two looks tell life from death with no common clock.
    if any(beat.code is None for beat in earlier.values()):
        time.sleep(3 * period_secs(run_dir))
    beats = read_beats(run_dir)
    if beats:
        newest = max(beats, key=lambda beat: (beat.is_master, _written(run_dir, beat)))
        beats = [b for b in beats if b.cluster == newest.cluster or b.task.startswith("evaluator")]
    alive = {b.task for b in beats if b.code is None and b != earlier.get(b.task)}
    print(f"{run_dir.path}: {_verdict(run_dir, [b for b in beats if b.task in alive])}")
    progress, parts = Progress.read(run_dir), PartList(run_dir.stored_parts())
    if parts.queue:
        print(f"Queued to be trained again: {some([part.name for part in parts.queue], 20)}")
    if progress:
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
        for part in parts.having(Standing.REJECTED):
            print(f"The gate has rejected {part.name}: {part.objection}")
        if result and result.export_held:
            print(f"The gate has held the export of step {result.step:,}")
        left = result.parts_left if result and run_dir.final_result() else progress.parts_left
        if left:
            print(f"Not yet trained in full: {some(left, 20)}")
        paths = _deletable(run_dir)
        if paths:
            print(f"May be deleted, as --deletable lists them: {some(paths, 20)}")
            print("A rollback needs the files that came after its restore point, to replay them.")
    if beats:
        print(f"\n{'task':<22}{'pid':>8}{'step':>12}{'restarts':>10}  health")
    for beat in sorted(beats, key=lambda beat: (not beat.is_master, len(beat.task), beat.task)):
        name = f"{beat.task} (master)" if beat.is_master else beat.task
        step = "" if beat.step is None else f"{beat.step:,}"
        health = _health(run_dir, beat, beat.task in alive)
        print(f"{name:<22}{beat.pid:>8}{step:>12}{beat.restarts:>10}  {health}")


def _deletable(run_dir: RunDir) -> list[str]:
    """The data files whose training is in a checkpoint, and that are still there."""
    taken, saved, result = PartList(run_dir.stored_parts()), run_dir.saved_step(), run_dir.result()
    parts = taken.line
    begun = [p.number for p in parts if p.first_step is not None and p.first_step < saved]
    done = max(begun, default=0)
    if result:
        last = sum(not part["rejected"] for part in result.parts) - 1
        is_whole = run_dir.final_result() and parts[last].name not in result.parts_left
        done = max(done, last + 1 if is_whole else last)
    files = [PartFiles.of(part.part).files for part in parts]
    # A file that was rewritten may be in a later part as well.
    queued = [PartFiles.of(part.part).files for part in taken.queue]
    needed = {file.path for held in (*files[done:], *queued) for file in held}
    # A folder such as country=NO gets more files, which would look like a rewrite without these.
    newest = {}
    for held in files:
        for file in held:
            folder = os.path.dirname(file.path)
            if "/" in file.digest and _is_open_partition(folder):
                newest[folder] = held
    for folder, held in newest.items():
        needed |= {file.path for file in held if os.path.dirname(file.path) == folder}
    trained = (file for held in files[:done] for file in held)
    return [file.path for file in trained if file.path not in needed and is_unchanged(file)]


def _is_open_partition(folder: str) -> bool:
    """Whether nothing in its NAME=VALUE folders could be a date."""
    return not any(re.search("[0-9]", value) for _, value in named_folders(f"{folder}/file"))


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
