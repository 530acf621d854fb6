"""The files that a run has taken, by which it knows rows that come a second time."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence

from trainer import storage
from trainer.sources.files import some
from trainer.sources.growing import Json, Part
from trainer.sources.identity import KnownFile

# How many files back a merged file's rows are looked for.
_MOST_MERGED = 2_000
_KEY = "known_files"


@dataclasses.dataclass(frozen=True)
class PartFiles:
    """The contents of a part that is made of files."""

    files: Sequence[KnownFile]  # in the order of their rows
    # Files that were skipped after it, since they hold a taken file's rows.
    copies: Sequence[KnownFile] = ()
    # From its Findings: the highest exponent of each kind of value, and the columns left unused.
    greatest: Mapping[str, int] = dataclasses.field(default_factory=dict)
    unused: Sequence[str] = ()

    @classmethod
    def of(cls, part: Part) -> "PartFiles":
        """Reads a part's contents. Any other kind of part has no files."""
        if not (isinstance(part.contents, Mapping) and _KEY in part.contents):
            return cls([])
        return cls._from_json(part.contents)

    def only(self, files: Sequence[KnownFile]) -> "PartFiles":
        """The same part with just some of its files, whose greatest values are not known."""
        return dataclasses.replace(self, files=files, greatest={})

    @property
    def name(self) -> str:
        """What a part is called that was made of all the files found at one time."""
        return some([os.path.basename(file.path) for file in self.files], 1)

    def to_json(self) -> Json:
        files, copies = ([vars(file) for file in each] for each in (self.files, self.copies))
        return {_KEY: files, "copies": copies, "greatest": self.greatest, "unused": [*self.unused]}

    @classmethod
    def _from_json(cls, saved: Mapping) -> "PartFiles":  # type: ignore[type-arg]
        files, copies = ([KnownFile(**file) for file in saved[key]] for key in (_KEY, "copies"))
        return cls(files, copies, saved["greatest"], saved["unused"])


class TakenFiles:
    """An index of the files in a run's parts, by path, by folder and by contents."""

    def __init__(self) -> None:
        self.parts = 0
        self.greatest: dict[str, int] = {}
        self.paths: set[str] = set()
        self._by_contents: dict[str | int, list[KnownFile]] = collections.defaultdict(list)
        # For each folder, its files in the latest part that had any.
        self._latest: dict[str, list[KnownFile]] = {}
        # The trained files in their order, and the sum of the row digests before each.
        self._trained: list[KnownFile] = []
        self._sums = [0]
        self._counts = {0: 0}  # by each of those sums, its place

    def __bool__(self) -> bool:
        return bool(self.paths)

    def add_part(self, files: Sequence[KnownFile], greatest: Mapping[str, int]) -> None:
        self.parts += 1
        for what, exponent in greatest.items():
            self.greatest[what] = max(exponent, self.greatest.get(what, exponent))
        self._index(files)
        for file in files:
            self.paths.add(file.path)
            if file.row_digest is not None:
                self._trained.append(file)
                self._sums.append((self._sums[-1] + file.row_digest) % 2**64)
                self._counts[self._sums[-1]] = len(self._trained)

    def add_copies(self, files: Sequence[KnownFile]) -> None:
        """Adds skipped copies. One whose original is gone takes its place."""
        for file in files:
            if not any(storage.exists(equal.path) for equal in self.equals(file)):
                self.paths.add(file.path)
        self._index(files)

    def equals(self, file: KnownFile) -> list[KnownFile]:
        """Returns the files with the same bytes or the same rows, oldest first."""
        return [equal for key in file.contents for equal in self._by_contents.get(key, ())]

    def merged_into(self, files: Sequence[KnownFile]) -> list[KnownFile]:
        """Consecutive trained files whose rows together are just those of these `files`."""
        total = sum(file.row_digest or 0 for file in files)
        for start in range(max(len(self._trained) - _MOST_MERGED, 0), len(self._trained)):
            stop = self._counts.get((self._sums[start] + total) % 2**64, 0)
            if stop > start:
                return self._trained[start:stop]
        return []

    def gone_beside(self, file: KnownFile) -> KnownFile | None:
        """Finds a file that was among the last taken from this one's folder, and is gone."""
        siblings = self._latest.get(os.path.dirname(file.path), ())
        return next((each for each in siblings if not storage.exists(each.path)), None)

    def _index(self, files: Sequence[KnownFile]) -> None:
        folders = collections.defaultdict(list)
        for file in files:
            folders[os.path.dirname(file.path)].append(file)
            for contents in file.contents:
                self._by_contents[contents].append(file)
        self._latest.update(folders)
