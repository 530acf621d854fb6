"""Lists a run's parts, restore points and exports, with their scores."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from trainer.cli import flags
from trainer.coordination.exclusion import settle
from trainer.result import describe_metrics, metrics_to_json
from trainer.run.directory import RunDir
from trainer.run.exports import ExportNote, version_of
from trainer.run.migrations import open_run
from trainer.run.parts import PartList, PartRecord, Standing, in_order
from trainer.run.restore_points import restore_points
from trainer.sources.taken import PartFiles

SHARED = (flags.TRAIN_DIR, flags.JSON)
# An entry's facts, and its scores.
_Entry: TypeAlias = tuple[dict[str, object], Mapping[str, float]]
_SHOWN = {
    "parts": ("name", "rows", "first_step", "state"),
    "restore_points": ("step", "time", "after"),
    "exports": ("version", "time", "step"),
}


def run() -> None:
    run_dir = open_run(flags.train_dir())
    run_dir.require_record()
    settle(run_dir)
    parts, result = PartList(run_dir.stored_parts()), run_dir.result()
    lists = {
        "parts": _parts(parts, run_dir.saved_step()),
        "restore_points": _restore_points(run_dir, parts.line),
        "exports": _exports(run_dir),
    }
    is_held = bool(result and result.export_held)
    if flags.JSON.value:
        plain = {
            name: [facts | {"metrics": metrics_to_json(metrics)} for facts, metrics in entries]
            for name, entries in lists.items()
        }
        print(json.dumps({**plain, "export_held": is_held}))
        return
    print("\n\n".join(_table(name, entries) for name, entries in lists.items()))
    if result and is_held:
        print(f"\nA gate has held the export of step {result.step:,}.")


def _parts(parts: PartList, saved_step: int) -> list[_Entry]:
    def state(part: PartRecord) -> str:
        if part.standing is not Standing.IN_LINE:
            return part.standing
        is_trained = part.first_step is not None and part.first_step < saved_step
        return "trained" if is_trained else Standing.QUEUED

    set_aside = parts.having(Standing.REJECTED, Standing.ROLLED_BACK)
    entries: list[_Entry] = []
    for part in in_order([*parts.line, *set_aside, *parts.queue]):
        facts: dict[str, object] = {
            "name": part.name,
            "rows": part.rows or None,
            "first_step": part.first_step,
            "state": state(part),
            "rejected": part.standing is Standing.REJECTED,
            "objection": part.objection,
            "columns_changed_after": part.changed_after,
            "files": [file.path for file in PartFiles.of(part.part).files],
        }
        entries.append((facts, part.metrics or part.sample_metrics))
    return entries


def _restore_points(run_dir: RunDir, line: Sequence[PartRecord]) -> list[_Entry]:
    entries: list[_Entry] = []
    for point in restore_points(run_dir):
        result = point.run_dir.result()
        after = line[point.part].name if point.step else None
        facts: dict[str, object] = {"step": point.step, "time": _time(point.time), "after": after}
        entries.append((facts, result.metrics if result else {}))
    return entries


def _exports(run_dir: RunDir) -> list[_Entry]:
    entries: list[_Entry] = []
    for folder in run_dir.exports():
        note, version = ExportNote.read(folder), version_of(folder)
        facts: dict[str, object] = {"version": str(version), "time": _time(version), "path": folder}
        facts["step"] = note.step if note else None
        entries.append((facts, note.metrics if note else {}))
    return entries


def _time(secs: float) -> str:
    return datetime.datetime.fromtimestamp(secs, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _table(name: str, entries: Sequence[_Entry]) -> str:
    title, keys = name.replace("_", " ").capitalize(), _SHOWN[name]
    if not entries:
        return f"{title}: none."
    rows = [[*(key.replace("_", " ") for key in keys), "scores"]]
    for facts, metrics in entries:
        remarks = [describe_metrics(metrics)] if metrics else []
        if facts.get("objection"):
            remarks.append(f"{facts['objection']}")
        cells = ["" if facts[key] is None else str(facts[key]) for key in keys]
        rows.append([*cells, "; ".join(remarks)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n  ".join([f"{title}:", *lines])
