"""Takes a run back to a restore point, and queues the later parts to be trained again."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainer import storage
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain, Damaged
from trainer.errors import ConfigError
from trainer.pipeline.plan import Position
from trainer.run import events, migrations, restore_points, switch, update_log
from trainer.run.directory import RunDir, StateFile, StateFolder
from trainer.run.exports import ExportNote, version_of
from trainer.run.leaving_out import Chosen, choose, leave_out
from trainer.run.parts import PartList, PartRecord, Standing, in_order
from trainer.run.progress import Progress
from trainer.sources.files import some
from trainer.sources.identity import is_in_place
from trainer.sources.taken import PartFiles


class _Target(NamedTuple):
    """What a run goes back to: a restore `point`, another of its checkpoints, or its beginning."""

    chain: Chain | None = None
    point: RunDir | None = None

    @property
    def position(self) -> Position:
        return self.chain.position if self.chain else Position()


def roll_back(run_dir: RunDir, to: int | None, without: Sequence[str]) -> list[str]:
    """Goes back to a step, or to before some files or parts. Returns lines that tell what it did.

    Nothing changes unless all of it can be done. The caller must keep every other process out.
    """
    run_dir.require_record()
    parts = PartList(run_dir.stored_parts())
    if run_dir.check_format() == 1:
        raise ConfigError(
            f"{run_dir.path} is from a release that did not record its files. Run its training "
            "command once first."
        )
    chosen = choose(parts, without)
    trained = [part for part in parts.line if part.place in chosen]
    if to is None and not trained:
        left_out = leave_out(parts, chosen)
        _upgrade(run_dir)
        if left_out:
            switch.stage(run_dir).write_parts(parts.records, [])
            switch.commit(run_dir, [], run_dir.unused_previous())
        return [*_about(left_out, parts), "The weights have no training that needs undoing."]
    obstacles = []
    for target in _targets(run_dir, to, trained[0] if trained else None):
        after = PartList(parts.records)
        left_out = _requeue(after, target, chosen)
        missing = _missing_files(parts, after, target.position)
        if not missing:
            _upgrade(run_dir)
            return [*_switch_to(run_dir, target, after), *_about(left_out, after)]
        obstacles.append(
            f"The replay from step {target.position.step:,} needs files that are changed or gone: "
            f"{some(missing)}. Put them back, or leave them out as well with --without."
        )
    raise ConfigError(f"{obstacles[0]} Nothing was changed.")


def _upgrade(run_dir: RunDir) -> None:
    record = run_dir.require_record()
    if migrations.write_upgrades(run_dir):
        run_dir.write_record(record)


def _targets(run_dir: RunDir, to: int | None, first: PartRecord | None) -> Iterator[_Target]:
    """Yields at least one target before the `first` part to be left out, the likeliest first."""
    points = restore_points.restore_points(run_dir)
    if to is not None:
        steps = ", ".join(str(point.step) for point in points) or "none"
        points = [point for point in points if point.step == to]
        if not points:
            raise ConfigError(f"--to is {to}, which is no restore point. The run has: {steps}.")
        if first and to and points[0].part >= first.number:
            raise ConfigError(f"Step {to:,} has trained on {first.name}. Give an earlier one.")
    if first and not first.number:
        yield _Target()
        return
    found = _newest_before([(point.run_dir, point.step) for point in points], first)
    if found:
        yield _Target(found, RunDir(os.path.dirname(found.base.prefix)))
    # A checkpoint that happens to be there may need fewer files, or be all that is left.
    steps_here = [stem.step for stem in run_dir.manifests().finished()] if to is None else []
    other = _newest_before([(run_dir, step) for step in steps_here], first)
    if other:
        yield _Target(other)
    if to is not None and not found:
        raise ConfigError(f"The restore point of step {to:,} is damaged. Give another.")
    if first and not (found or other):
        raise ConfigError(
            f"No restore point from before {first.name} is left. Raise "
            "Trainer.keep_restore_points to be able to go further back. To do without that part "
            "now, begin a new run and leave it out with the source's exclude."
        )


def _newest_before(saved: Sequence[tuple[RunDir, int]], part: PartRecord | None) -> Chain | None:
    """The last of these checkpoints that reads whole, and has no training of a part."""
    for folder, step in reversed(saved):
        catalog = Catalog(folder.manifests())
        try:
            if part is None or catalog.open(step).position.part < part.number:
                return catalog.open(step, verify=True)
        except Damaged:
            continue
    return None


def _requeue(parts: PartList, target: _Target, chosen: Chosen) -> list[str]:
    """Queues the parts that came after a target, except those chosen, whose names it returns."""
    position = target.position
    kept = position.part + 1 if target.chain else 0
    # A later model judged these, and the replay may make another of it.
    rejected = [p for p in parts.having(Standing.REJECTED) if (p.scored_step or 0) > position.step]
    later = [*in_order([*parts.line[kept:], *rejected]), *parts.queue]
    parts.cut(kept)
    for number, part in enumerate(later, kept):
        is_needed = part.is_needed or (bool(chosen) and part.standing is Standing.IN_LINE)
        parts.put(dataclasses.replace(part.requeued(), number=number, is_needed=is_needed))
    if kept and not position.frontier:
        parts.put(dataclasses.replace(parts.line[-1], metrics={}, scored_step=None))
    left_out = leave_out(parts, chosen)
    if not position.step:
        _mark_first(parts)
    return left_out


def _mark_first(parts: PartList) -> None:
    """Has a replay train its first part alone, if a job finished before the second had come."""
    turns = [*parts.line, *parts.queue]
    if turns:
        # The second may have been taken first, if a gate rejected it then.
        between = [turns[0], *parts.records[turns[0].place : turns[1].place if turns[1:] else None]]
        parts.put(dataclasses.replace(turns[0], is_alone=any(p.ended_job for p in between)))


def _missing_files(before: PartList, parts: PartList, position: Position) -> list[str]:
    """The trained files that the replay would train again, and that are no longer as they were."""
    trained = {part.place for part in before.line}
    needed = [part for part in parts.queue if part.is_needed or part.place in trained]
    for part in parts.line[-1:]:
        if position.gaps or position.frontier < part.rows or position.frontier % part.rows:
            needed.insert(0, part)
    files = (file for part in needed for file in PartFiles.of(part.part).files)
    return [file.path for file in files if not is_in_place(file)]


def _switch_to(run_dir: RunDir, target: _Target, parts: PartList) -> list[str]:
    step, staged = target.position.step, switch.stage(run_dir)
    if target.chain:
        Catalog(staged.manifests()).keep_only(target.chain)
        Progress(step=step, last_step=step, examples=target.position.examples).write(staged)
        for folder in ("", "eval"):
            events.copy_until(run_dir.join(folder), staged.join(folder), step)
    else:
        staged.state(StateFile.BEGINNING).write({"again": True})
    if target.point:
        restore_points.copy_description(target.point, staged)
    staged.write_parts(parts.records, [])
    result = staged.result()
    if result:
        told = parts.results(target.position.part)
        left = [*dict.fromkeys(part.name for part in parts.queue)]
        staged.result_file.write(dataclasses.replace(result, parts=told, parts_left=left).to_json())
    withdrawn = _later_exports(run_dir, target)
    updates = _later_updates(run_dir, step, withdrawn)
    for folder in staged.exports():
        if storage.exists(run_dir.join("export", os.path.basename(folder))):
            storage.remove(folder)
    aside = run_dir.unused_previous()
    switch.commit(run_dir, [*updates, *withdrawn, *_undone(run_dir, target)], aside)
    reached = f"step {step:,}" if target.chain else "before the run's first part"
    return [
        f"Went back to {reached}, and withdrew {len(withdrawn):,} of the exports.",
        f"What was undone is in {run_dir.join(aside)}.",
    ]


def _later_exports(run_dir: RunDir, target: _Target) -> list[str]:
    """Names the exports that were made after a target, newest first."""

    def is_later(export: str) -> bool:
        if target.point:
            return version_of(export) > max(map(version_of, target.point.exports()), default=0)
        if not target.chain:
            return True
        note = ExportNote.read(export)
        saved = storage.require_status(f"{target.chain.tip.prefix}.index").modified
        return note.step > target.chain.step if note else version_of(export) >= int(saved)

    later = filter(is_later, reversed(run_dir.exports()))
    return [os.path.relpath(export, run_dir.path) for export in later]


def _later_updates(run_dir: RunDir, step: int, withdrawn: Sequence[str]) -> list[str]:
    """Names the updates after a step, and all those of the exports that are `withdrawn`."""
    paths, versions = [], set(map(version_of, withdrawn))
    for version, log in update_log.logs(run_dir).items():
        paths += [log.folder] if version in versions else log.files_after(step)
    return [os.path.relpath(path, run_dir.path) for path in paths]


def _undone(run_dir: RunDir, target: _Target) -> list[str]:
    """Names all else that tells of the time after a target."""
    last = target.position.step if target.chain else -1
    points = [p.folder for p in restore_points.restore_points(run_dir) if p.step > last]
    evaluations = [step for step in run_dir.keys(StateFolder.EVALUATIONS) if int(step) > last]
    entries = [run_dir.entry(StateFolder.EVALUATIONS, step) for step in evaluations]
    entries += [run_dir.entry(StateFolder.TASKS, task) for task in run_dir.keys(StateFolder.TASKS)]
    entries += map(run_dir.state, (StateFile.PROGRESS, StateFile.STOPPING, StateFile.ALERTS))
    paths = [*points, *(entry.path for entry in entries)]
    for folder in (run_dir.path, run_dir.join("eval")):
        paths += [os.path.join(folder, name) for name in events.event_files(folder)]
    return [*switch.weights_of(run_dir), *(os.path.relpath(p, run_dir.path) for p in paths)]


def _about(left_out: Sequence[str], parts: PartList) -> list[str]:
    lines = [f"Left out: {some(left_out, 20)}."] if left_out else []
    if parts.queue:
        names = some([part.name for part in parts.queue], 20)
        lines.append(f"Run the training command again, to replay {names}.")
    return lines
