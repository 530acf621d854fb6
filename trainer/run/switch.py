"""Replaces many of a run's files as one, for a change of its model or a rollback.

The new files are first *staged* in a folder that is laid out like a run. Writing one small journal
then decides the matter. Until then the run is the old one. From then on, whoever opens it first
completes the switch, every step of which can be repeated.
"""

import os
from collections.abc import Sequence

from trainer import storage
from trainer.checkpoints import manifests
from trainer.run.directory import RunDir, StateFile

_STAGE = os.path.join("state", "staged")
# Staged files join those that are in these folders. Any other folder is replaced whole.
_MERGED = ("state", os.path.join("state", "parts"), "eval", "export")


def stage(run_dir: RunDir) -> RunDir:
    """Gives an empty place for the new files."""
    staged = RunDir(run_dir.join(_STAGE))
    storage.remove(staged.path)
    storage.makedirs(staged.path)
    return staged


def weights_of(run_dir: RunDir) -> list[str]:
    """Names a run's checkpoints, and the files that speak of just those weights."""
    found = [name for name in storage.listdir(run_dir.path) if manifests.FILE.fullmatch(name)]
    state = (StateFile.GENERATION, StateFile.FAILURE)
    return [*found, "checkpoint", "best", "result.json", *(f.relative_path for f in state)]


def commit(run_dir: RunDir, displaced: Sequence[str], aside: str | None = None) -> None:
    """Puts the staged files in place of those `displaced`, and of any that have their names.

    The old ones move to the folder `aside`, or are deleted. All names are relative to the run.
    """
    # The other tasks of a job would leave at once on reading it.
    run_dir.state(StateFile.FINISHED).remove()
    journal = {"displaced": displaced, "staged": _names(run_dir.join(_STAGE)), "aside": aside}
    run_dir.state(StateFile.SWITCH).write(journal)
    complete(run_dir)


def is_under_way(run_dir: RunDir) -> bool:
    return storage.exists(run_dir.state(StateFile.SWITCH).path)


def complete(run_dir: RunDir) -> None:
    """Completes any switch that was decided. Only a process that keeps all others out may."""
    file = run_dir.state(StateFile.SWITCH)
    journal = file.read()
    if not journal:
        return
    aside = journal["aside"]
    if "displaced" in journal:
        for name in journal["displaced"]:
            if aside:
                _move(run_dir.join(name), run_dir.join(aside, name))
            else:
                storage.remove(run_dir.join(name))
        for name in journal["staged"] if aside else ():
            storage.copy_tree(run_dir.join(name), run_dir.join(aside, name))
        # From here on, a displaced name may be that of a new file.
        file.write({"staged": journal["staged"], "aside": aside})
    for name in journal["staged"]:
        _move(run_dir.join(_STAGE, name), run_dir.join(name))
    storage.remove(run_dir.join(_STAGE))
    file.remove()


def _move(source: str, target: str) -> None:
    if storage.exists(source):
        storage.makedirs(os.path.dirname(target))
        storage.rename(source, target)


def _names(staged: str, folder: str = "") -> list[str]:
    names = []
    for name in storage.listdir(os.path.join(staged, folder)):
        path = os.path.join(folder, name)
        names += _names(staged, path) if path in _MERGED else [path]
    return names
