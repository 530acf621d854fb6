"""Restore points: what a run was at some moments, kept so that a rollback can return to one.

Each is a folder in restore_points/, laid out like a run. It has one checkpoint, any best one, the
newest export, and the small files that describe them. Where it can, it links the run's files.
"""

import dataclasses
import os
import time
from typing import TYPE_CHECKING

from trainer import storage
from trainer.run.directory import RunDir, StateFile

if TYPE_CHECKING:
    from trainer.checkpoints.checkpoint import Chain

FOLDER = "restore_points"
# The last file to be written. A folder without it is no restore point.
_MARKER = "point.json"
_STATE = (StateFile.RUN, StateFile.FOLDERS, StateFile.PROGRESS, StateFile.STOPPING)
_COPIED = ("result.json", "config.gin", "best", *(file.relative_path for file in _STATE))
_FOLLOWING_SECS = 3600.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RestorePoint:
    """`part` is the number of the last part that it has any training of, or 0."""

    folder: str
    step: int
    part: int
    time: float

    @property
    def run_dir(self) -> RunDir:
        return RunDir(self.folder)


def restore_points(run_dir: RunDir) -> list[RestorePoint]:
    """A run's restore points, oldest first."""
    points = []
    for name in storage.listdir(run_dir.join(FOLDER)):
        folder = run_dir.join(FOLDER, name)
        saved = storage.read_json(os.path.join(folder, _MARKER))
        if saved:
            points.append(RestorePoint(folder=folder, **saved))
    return sorted(points, key=lambda point: point.step)


def is_due(run_dir: RunDir) -> bool:
    """Whether a job that follows its data should keep another, now that it has trained it all."""
    newest = [point for point in restore_points(run_dir) if point.step][-1:]
    return all(storage.age(os.path.join(p.folder, _MARKER)) >= _FOLLOWING_SECS for p in newest)


def keep(run_dir: RunDir, chain: "Chain", most: int) -> None:
    """Makes the run as it is a restore point, unless its step has one. Keeps the `most` newest."""
    from trainer.checkpoints.catalog import Catalog

    if most and all(point.step != chain.step for point in restore_points(run_dir)):
        target = RunDir(run_dir.join(FOLDER, str(chain.step)))
        storage.remove(target.path)
        Catalog(target.manifests()).keep_only(chain)
        copy_description(run_dir, target)
        facts = {"step": chain.step, "part": chain.position.part, "time": time.time()}
        storage.write_json(target.join(_MARKER), facts)
    kept = [point.folder for point in restore_points(run_dir)[-most:]] if most else []
    for name in storage.listdir(run_dir.join(FOLDER)):
        if run_dir.join(FOLDER, name) not in kept:
            storage.remove(run_dir.join(FOLDER, name, _MARKER))
            storage.remove(run_dir.join(FOLDER, name))


def copy_description(source: RunDir, target: RunDir) -> None:
    """Copies all that a restore point has besides its checkpoint."""
    exports = [os.path.relpath(folder, source.path) for folder in source.exports()[-1:]]
    for name in (*_COPIED, *exports):
        storage.copy_tree(source.join(name), target.join(name))
