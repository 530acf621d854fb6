"""Shows a run's progress and speed, and each task's health."""

import json
import os
import re

from absl import flags as absl_flags

from trainer import storage
from trainer.cli import flags
from trainer.coordination.heartbeat import Beat
from trainer.monitoring.overview import Overview
from trainer.result import describe_metrics, metrics_to_json
from trainer.run.directory import RunDir, StateFolder
from trainer.run.migrations import open_run
from trainer.run.parts import PartList, Standing
from trainer.sources.files import named_folders, some
from trainer.sources.identity import is_unchanged
from trainer.sources.taken import PartFiles

SHARED = (flags.TRAIN_DIR, flags.JSON)
DELETABLE = absl_flags.DEFINE_bool(
    "deletable", False, "Print only the data files that the run no longer needs, one a line."
)


def run() -> None:
    run_dir = open_run(flags.train_dir())
    run_dir.check_format()
    if DELETABLE.value and not flags.JSON.value:
        run_dir.require_record()
        for path in _deletable(run_dir):
            print(path)
        return
    overview = Overview.of(run_dir)
    beats, progress = overview.tasks, overview.progress
    if not beats:
        run_dir.require_record()
    if flags.JSON.value:
        print(json.dumps(_as_json(run_dir, overview), indent=2))
        return
    print(f"{run_dir.path}: {_verdict(overview)}")
    parts = PartList(run_dir.stored_parts())
    if parts.queue:
        print(f"Queued to be trained again: {some([part.name for part in parts.queue], 20)}")
    if progress:
        result, speed = run_dir.result(), ""
        if result and result.step == progress.step:
            progress.steps_per_second = 0
            speed = f", {result.examples_per_second:,.0f} examples/s"
        print(progress.line() + speed)
        print(
            f"{overview.restarts} restarts, "
            f"{progress.steps_redone:,} steps redone, goodput {progress.goodput:.0%}"
        )
        if overview.state == "running" and (progress.lag_parts or progress.part):
            rows, secs = progress.lag_rows, progress.lag_secs
            print(f"Behind its data by at least {rows:,} rows, for {secs:,.0f} s")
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
    for beat in beats:
        name = f"{beat.task} (master)" if beat.is_master else beat.task
        step = "" if beat.step is None else f"{beat.step:,}"
        health = _health(run_dir, beat, beat.task in overview.alive)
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


def _as_json(run_dir: RunDir, overview: Overview) -> dict[str, object]:
    parts, result = PartList(run_dir.stored_parts()), run_dir.result()
    left = overview.progress.parts_left if overview.progress else []
    return {
        "train_dir": run_dir.path,
        **overview.to_json(),
        "metrics": metrics_to_json(result.metrics if result else {}),
        "rejected": {part.name: part.objection for part in parts.having(Standing.REJECTED)},
        "queued": [part.name for part in parts.queue],
        "parts_left": result.parts_left if result and overview.state == "finished" else left,
        "deletable": _deletable(run_dir),
    }


def _verdict(overview: Overview) -> str:
    if overview.state == "waiting":
        return f"waiting for data. {overview.cause}".removesuffix(". ")
    return f"failed in {overview.cause}" if overview.state == "failed" else overview.state


def _health(run_dir: RunDir, beat: Beat, is_alive: bool) -> str:
    if beat.code is not None:
        return f"exited with {beat.code}"
    if is_alive:
        return beat.state
    try:
        return f"silent for {storage.age(run_dir.entry(StateFolder.TASKS, beat.task).path):,.0f} s"
    except OSError:
        return "silent"
