"""Reads a Delta Lake table's commits, and works out which of their files hold untrained rows."""

import dataclasses
import itertools
import json
import os
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from trainer import storage
from trainer.sources.files import DELTA_LOG


class Commit(NamedTuple):
    """The files that a version adds and removes. A compaction `changes_rows` in none of them.

    One that `restores` an earlier version adds files that the table has had before.
    """

    added: list[str]
    removed: list[str]
    changes_rows: bool
    restores: bool

    @classmethod
    def read(cls, folder: str, version: int) -> "Commit":
        """It raises FileNotFoundError if the log no longer has that version."""
        path = os.path.join(folder, DELTA_LOG, f"{version:020d}.json")
        actions = [json.loads(line) for line in storage.read_bytes(path).splitlines() if line]
        adds, removes, notes = (
            [each[kind] for each in actions if each.get(kind)]
            for kind in ("add", "remove", "commitInfo")
        )
        added, removed = (
            [urllib.parse.unquote(each["path"]) for each in own] for own in (adds, removes)
        )
        restores = any(each.get("operation") == "RESTORE" for each in notes)
        changes_rows = restores or any(each["dataChange"] for each in (*adds, *removes))
        return cls(added, removed, changes_rows, restores)

    def replacements(self) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
        """Pairs new files with those that they replace. A compaction keeps to each partition."""
        if self.changes_rows:
            yield self.added, self.removed
            return
        ordered = sorted(self.added, key=os.path.dirname)
        for folder, new in itertools.groupby(ordered, os.path.dirname):
            yield list(new), [name for name in self.removed if os.path.dirname(name) == folder]


@dataclasses.dataclass(frozen=True)
class Untrained:
    """A file of a `version`. Its rows came with the version `origin`, or with later ones.

    If it `is_rewrite`, it may also have rows that are trained already, or are left out.
    """

    version: int
    origin: int
    is_rewrite: bool


def untrained_files(
    commits: Mapping[int, Commit],
    is_settled: Callable[[int, str], bool],
    is_gone: Callable[[str], bool],
) -> dict[str, Untrained]:
    """Replays some versions. Files that are rewritten before their turn give way to the new ones.

    A version's file `is_settled` if the run has taken it or leaves it out. So are all files from
    before these versions. Compacted files keep their turn unless they are gone or out of date.
    """
    outdated, waiting = _changed_later(commits), dict[str, Untrained]()
    for version, commit in commits.items():
        for new, old in commit.replacements():
            replaced = [waiting[name] for name in old if name in waiting]
            is_clean = len(replaced) == len(old) and not any(each.is_rewrite for each in replaced)
            if not commit.changes_rows and not (
                is_clean and any(name in outdated or is_gone(name) for name in old)
            ):
                continue
            is_clean &= not commit.restores
            for name in old if is_clean or not new else ():
                waiting.pop(name, None)
            origin = min((each.origin for each in replaced), default=version)
            for name in (name for name in new if not is_settled(version, name)):
                waiting.setdefault(name, Untrained(version, origin, not is_clean))
    return waiting


def _changed_later(commits: Mapping[int, Commit]) -> set[str]:
    """The files whose rows some version changes, there or where compactions have moved them."""
    changed: set[str] = set()
    for commit in reversed(list(commits.values())):
        for new, old in commit.replacements():
            if commit.changes_rows or not changed.isdisjoint(new):
                changed.update(old)
    return changed
