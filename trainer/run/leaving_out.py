"""Finds the parts and files that `rollback --without` names, and sets them aside."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from trainer.errors import ConfigError, suggestion
from trainer.run.parts import PartList, PartRecord, Standing
from trainer.sources.files import absolute, some
from trainer.sources.identity import KnownFile
from trainer.sources.taken import PartFiles

# By a part's place: the paths of its files that are to go. A part that has no files goes whole.
Chosen: TypeAlias = Mapping[int | None, set[str]]


def choose(parts: PartList, names: Sequence[str]) -> Chosen:
    """Finds what each name stands for: a part, a file, or a folder of files."""
    known = [part for part in parts.records if part.standing is not Standing.FORGOTTEN]
    files = {part.place: PartFiles.of(part.part).files for part in known}
    chosen: dict[int | None, set[str]] = {}
    for name in names:
        found = {p.place: {file.path for file in files[p.place]} for p in known if p.name == name}
        if not found:
            every = [file for each in files.values() for file in each]
            paths = _paths_named(name, every, [part.name for part in known])
            found = {place: paths & {f.path for f in each} for place, each in files.items()}
            found = {place: paths for place, paths in found.items() if paths}
        _check_is_one(name, [part for part in known if part.place in found], found)
        for place, paths in found.items():
            chosen.setdefault(place, set()).update(paths)
    return chosen


def leave_out(parts: PartList, chosen: Chosen) -> list[str]:
    """Sets aside what was chosen, which must be out of line. Returns the names of what it moved."""
    names = []
    for part in parts.having(Standing.QUEUED, Standing.REJECTED):
        if part.place not in chosen:
            continue
        part = parts.records[part.place or 0]
        held = PartFiles.of(part.part)
        rest = [file for file in held.files if file.path not in chosen[part.place]]
        gone = dataclasses.replace(part, standing=Standing.ROLLED_BACK, changed_after=())
        if rest:
            parts.put(with_only(part, rest))
            own = PartFiles([file for file in held.files if file not in rest])
            gone = dataclasses.replace(gone, name=own.name, contents=own.to_json(), rows=0)
            gone = dataclasses.replace(gone, place=None)
        else:
            _pass_changes_back(parts, part)
        names.append(parts.put(gone).name)
    return names


def with_only(part: PartRecord, files: Sequence[KnownFile]) -> PartRecord:
    """A part that is out of line, with just some of its files. Its rows are yet to be counted."""
    held = PartFiles.of(part.part)
    fewer = held.only(files)
    name = fewer.name if part.name.endswith(held.name) else part.name
    return dataclasses.replace(part, name=name, contents=fewer.to_json(), rows=0)


def _pass_changes_back(parts: PartList, part: PartRecord) -> None:
    """Has the columns that changed after a part change after the one before it in the queue."""
    for earlier in [each for each in parts.queue if each.number < part.number][-1:]:
        changed = tuple(dict.fromkeys([*earlier.changed_after, *part.changed_after]))
        parts.put(dataclasses.replace(earlier, changed_after=changed))


def _paths_named(name: str, files: Sequence[KnownFile], part_names: Sequence[str]) -> set[str]:
    """The paths at or below the one that `name` is, or else the only one that ends in it."""
    paths = {file.path for file in files}
    given = name.rstrip("/")
    wholes = {absolute(given), os.path.realpath(given)} if given else set()
    places = {whole for whole in wholes if any(_is_below(path, whole) for path in paths)}
    if not places:
        ending = f"/{os.path.normpath(given)}/"
        found = (f"{path}/".rpartition(ending) for path in paths)
        places = {before + ending[:-1] for before, is_there, _ in found if is_there}
        if len(places) > 1:
            raise ConfigError(
                f"--without is {name!r}, which could be any of {some(sorted(places))}. Give more "
                "of the path."
            )
    if not places:
        raise ConfigError(
            f"--without is {name!r}, which is no part or file that the run has taken. `history` "
            "lists the parts." + suggestion(os.path.basename(given), part_names)
        )
    return {path for path in paths if any(_is_below(path, place) for place in places)}


def _is_below(path: str, place: str) -> bool:
    return f"{path}/".startswith(f"{place}/")


def _check_is_one(name: str, found: Sequence[PartRecord], paths: Chosen) -> None:
    """Refuses a name that several parts have, each with files of its own."""
    namesakes = [p for p in found if p.name == name and p.standing is not Standing.ROLLED_BACK]
    if len({frozenset(paths[part.place]) for part in namesakes}) > 1:
        files = sorted(set().union(*(paths[part.place] for part in namesakes)))
        raise ConfigError(
            f"--without is {name!r}, and {len(namesakes)} parts have that name. Give the paths of "
            f"the files, out of {some(files)}."
        )
