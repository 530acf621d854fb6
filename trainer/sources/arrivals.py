"""Finds the files that a run has not yet taken, once they are complete, and groups them."""

import collections
import hashlib
import itertools
import os
import re
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainer.base import mounts, storage
from trainer.sources import files as data_files
from trainer.sources.files import File, absolute, has_suffix, natural
from trainer.sources.from_files import FileSource
from trainer.sources.identity import KnownFile, changed, identify

# What writers and copiers call a file until it is complete. The last is the AWS CLI's way.
_TEMPORARY = re.compile(
    r"(^|/)_te?mp[^/]*/|~$|\.(te?mp|partial|(file)?part|(cr)?download|inprogress|swp|lock|crc)$"
    r"|_\.gstmp$|\._COPYING_$|\.[a-z]+\.(?![0-9]+$)[0-9a-f]{8}$",
    re.IGNORECASE,
)

Unit = list[File]


class Arrival(NamedTuple):
    """New files that would be one part."""

    name: str
    files: list[File]
    known: list[KnownFile]


class Arrivals:
    """A file counts as complete once nobody here writes to it and it has rested `settle_secs`.

    `unsettled` names one that has not. `moved` has each known digest that was found in a new place.
    """

    def __init__(self, source: FileSource, known: Iterable[KnownFile], settle_secs: float) -> None:
        self.listing: str | None = None
        self.ignored: list[File] = []
        self.unsettled: str | None = None
        self.moved: dict[str, KnownFile] = {}
        self._source = source
        self._settle_secs = settle_secs
        self._groups: collections.deque[list[Unit]] = collections.deque()
        self._first_seen: dict[str, float] = {}
        self._present: set[str] = set()
        self._handled: set[str] = set()  # stamps
        self._paths: set[str] = set()
        self._known: dict[str, KnownFile] = {}  # by digest
        self._has_suffixes = True
        self._note(known)

    def __len__(self) -> int:
        """How many parts may still come of the last look."""
        return len(self._groups)

    @property
    def has_more(self) -> bool:
        """Whether the run has any other data than the first arrival."""
        return bool(self._known) or len(self) > 1

    def look(self) -> None:
        source, now = self._source, time.monotonic()
        # A plain job begins with all that its paths name.
        is_plain = not (self._known or self._settle_secs or source._parts)
        found = source._find(required=not (self._known or self._settle_secs))
        self.listing, self._present = listing_of(found), {file.stamp for file in found}
        new = [u for u in source._units(found) if not all(f.stamp in self._handled for f in u)]
        self.ignored = [] if is_plain else [f for unit in new for f in unit if self._is_no_data(f)]
        new = [unit for unit in new if is_plain or not any(map(self._is_no_data, unit))]
        stamps = (file.stamp for unit in new for file in unit)
        self._first_seen = {stamp: self._first_seen.get(stamp, now) for stamp in stamps}
        busy = {f.path for unit in new for f in unit if not (is_plain or self._is_complete(f, now))}
        self.unsettled = min(busy, default=None)

        def is_ready(units: Sequence[Unit]) -> bool:
            return not any(file.path in busy for unit in units for file in unit)

        if source._parts:
            new.sort(key=lambda unit: (natural(self._name_of(unit)), self._name_of(unit)))
            groups = (list(group) for _, group in itertools.groupby(new, self._name_of))
            self._groups = collections.deque(itertools.takewhile(is_ready, groups))
        else:
            self._groups = collections.deque(filter(None, [[u for u in new if is_ready([u])]]))

    def first(self) -> Arrival | None:
        """It stays the first until it is dismissed."""
        while self._groups:
            files = [file for unit in self._groups[0] for file in unit]
            contents = dict(zip(files, identify(files), strict=True))
            fresh: list[Unit] = []
            digests: set[str] = set()
            for unit in self._groups[0]:
                own = [contents[file] for file in unit]
                unknown = [file for file in own if file.digest not in self._known]
                for rewritten in (file for file in unknown if file.path in self._paths):
                    raise changed(rewritten.path)
                # A run's first files count as they are listed, equal or not.
                if any(not self._known or file.digest not in digests for file in unknown):
                    fresh.append(unit)
                    digests.update(file.digest for file in unknown)
                else:
                    self._note_copies(own)
            if fresh:
                self._groups[0], files = fresh, [file for unit in fresh for file in unit]
                name = self._name_of(fresh[0]) if self._source._parts else names_of(files, 1)
                return Arrival(name, files, [contents[file] for file in files])
            self._groups.popleft()
        return None

    def dismiss(self, arrival: Arrival, *, taken: bool) -> None:
        """One that is not `taken` comes again if it changes."""
        self._groups.popleft()
        self._handled.update(file.stamp for file in arrival.known)
        if taken:
            self._note(arrival.known)

    def _note(self, files: Iterable[KnownFile]) -> None:
        for file in files:
            self._known[file.digest] = file
            self._handled.add(file.stamp)
            self._paths.add(file.path)
            self._has_suffixes &= has_suffix(file.path, self._source._suffixes)

    def _note_copies(self, files: Sequence[KnownFile]) -> None:
        self._handled.update(file.stamp for file in files)
        for file in files:
            if (earlier := self._known.get(file.digest)) and earlier.stamp not in self._present:
                self.moved[file.digest] = file
                self._note([file])

    def _name_of(self, unit: Unit) -> str:
        if self._source._parts == "file":
            return unit[0].name
        folder = os.path.dirname(unit[0].name)
        return folder or os.path.basename(os.path.dirname(absolute(unit[0].path)))

    def _is_no_data(self, file: File) -> bool:
        """A folder's other files would be taken for data once those with a suffix are deleted."""
        suffixes = self._source._suffixes
        is_odd = self._has_suffixes and self._paths and not has_suffix(file.path, suffixes)
        return (
            bool(is_odd or _TEMPORARY.search(file.name)) and file.path not in self._source._patterns
        )

    def _is_complete(self, file: File, now: float) -> bool:
        if now - self._first_seen[file.stamp] < self._settle_secs:
            return False
        # Spark and Hadoop move a folder's files out of this one by one.
        staging = os.path.join(os.path.dirname(file.path), "_temporary")
        if self._source._parts == "folder" and data_files.exists(staging):
            return False
        return not (storage.is_local(file.path) and mounts.is_open_for_writing(file.path))


def listing_of(files: Sequence[File]) -> str | None:
    """Changes whenever they do. No files may only mean that this host cannot see them."""
    text = " ".join(file.stamp for file in files)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest() if files else None


def names_of(files: Sequence[File], shown: int = 5) -> str:
    more = f" and {len(files) - shown:,} more" * (len(files) > shown)
    return ", ".join(file.name for file in files[:shown]) + more
