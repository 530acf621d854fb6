"""Finds the files that a run has not yet taken, once they are complete, and groups them."""

import collections
import copy
import dataclasses
import hashlib
import itertools
import logging
import math
import os
import re
import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from trainer import storage
from trainer.errors import ConfigError, DataError
from trainer.sources import files as data_files
from trainer.sources.files import File, absolute, has_suffix, natural
from trainer.sources.from_files import FileSource
from trainer.sources.identity import KnownFile, identify
from trainer.sources.taken import TakenFiles
from trainer.storage import mounts

_log = logging.getLogger(__name__)

# What writers and copiers call a file until it is complete. The last is the AWS CLI's way.
# Dask's finished files are 0.part and so on.
_TEMPORARY = re.compile(
    r"(^|/)_te?mp[^/]*/|~$|\.(te?mp|partial|filepart|(cr)?download|inprogress|swp|lock|crc)$"
    r"|[^/0-9][0-9]*\.part$"
    r"|_\.gstmp$|\._COPYING_$|\.[a-z]+\.(?![0-9]+$)[0-9a-f]{8}$",
    re.IGNORECASE,
)

_WITHHELD = "Not trained on, because they are evaluation data: %s."

Unit = list[File]


class Arrival(NamedTuple):
    """New files that would be one part."""

    name: str
    files: list[File]
    known: list[KnownFile]


@dataclasses.dataclass(frozen=True)
class Selection:
    """A job's settings that say which files it trains on."""

    source: FileSource
    evaluation: FileSource | None = None  # whose files are never trained on
    accepted: Sequence[str] = ()  # parts to train, though they would be refused

    @property
    def has_parts(self) -> bool:
        """Whether each file or folder is a part of its own."""
        return bool(self.source.parts)

    def listing(self, files: Sequence[File]) -> str | None:
        """Changes with the files, and these settings. No files may mean that a host sees none."""
        patterns = () if self.evaluation is None else self.evaluation.patterns
        text = " ".join([*(file.stamp for file in files), *patterns, *self.accepted])
        digest = hashlib.blake2b(os.fsencode(text), digest_size=8)
        return digest.hexdigest() if files else None

    def idle_excludes(self) -> list[str]:
        """The globs in the source's `exclude` that match no file, as a misspelt one does not."""
        whole = copy.copy(self.source)
        whole.exclude = []
        files = whole.find_files(required=False) if self.source.exclude else []
        return [
            glob
            for glob in self.source.exclude
            if not any(data_files.is_matched(file, [glob]) for file in files)
        ]

    def accepts(self, arrival: Arrival, files: Iterable[File]) -> bool:
        return arrival.name in self.accepted or all(
            data_files.is_matched(file, self.accepted) for file in files
        )


class Arrivals:
    """A file counts as complete once nobody here writes to it and it has rested `settle_secs`.

    `unsettled` has those that are not. `moved` has each taken digest that was found in a new place.
    `copies` has the other files that were skipped. Both are for the run to record.
    """

    def __init__(self, selection: Selection, settle_secs: float, *, follows: bool) -> None:
        self.listing: str | None = None
        self.unsettled: list[File] = []
        self.moved: dict[str, KnownFile] = {}
        self.copies: list[KnownFile] = []
        self._selection, self._source = selection, selection.source
        self._settle_secs, self._follows = settle_secs, follows
        self._taken = TakenFiles()
        self._groups: collections.deque[list[Unit]] = collections.deque()
        self._first_seen: dict[str, float] = {}
        # Stamps of the files that need no other look, and of those that the log has named.
        self._handled: set[str] = set()
        self._named: set[str] = set()
        self._has_suffixes = True

    def __len__(self) -> int:
        """How many parts may still come of the last look."""
        return len(self._groups)

    @property
    def has_more(self) -> bool:
        """Whether the run has any other data than the first arrival."""
        return bool(self._taken) or len(self) > 1

    def names(self) -> list[str]:
        """Of the parts that may still come, and of the files that are not complete."""
        return [*map(self._part_name, self._groups), *(file.name for file in self.unsettled)]

    def note(self, files: Sequence[KnownFile], copies: Sequence[KnownFile] = ()) -> None:
        """Takes in a part of the run, and the copies that were skipped after it."""
        copies = [file for file in copies if not self._is_wanted_again(file.path)]
        self._taken.add_part(files)
        self._taken.add_copies(copies)
        self._handled.update(file.stamp for file in (*files, *copies))
        self._has_suffixes &= all(has_suffix(file.path, self._source.suffixes) for file in files)

    def look(self) -> None:
        source, now = self._source, time.monotonic()
        found = source.find_files(required=not (self._taken or self._follows))
        self.listing = self._selection.listing(found)
        units = self._without_evaluation(source.units(found))
        new = self._only_data([u for u in units if not all(f.stamp in self._handled for f in u)])
        files = [file for unit in new for file in unit]
        self._first_seen = {file.stamp: self._first_seen.get(file.stamp, now) for file in files}
        self.unsettled = [file for file in files if not self._is_complete(file, now)]
        busy = set(self.unsettled)

        def is_ready(units: Sequence[Unit]) -> bool:
            return not any(file in busy for unit in units for file in unit)

        if source.parts:
            new.sort(key=lambda unit: (natural(self._name_of(unit)), self._name_of(unit)))
            groups = (list(group) for _, group in itertools.groupby(new, self._name_of))
            self._groups = collections.deque(itertools.takewhile(is_ready, groups))
        else:
            self._groups = collections.deque(filter(None, [[u for u in new if is_ready([u])]]))

    def first(self) -> Arrival | None:
        """It stays the first until it is dismissed."""
        while self._groups:
            files = [file for unit in self._groups[0] for file in unit]
            arrival = Arrival(self._part_name(self._groups[0]), files, identify(files))
            if not self.skip_copies(arrival):
                return arrival
        return None

    def skip_copies(self, arrival: Arrival, evaluated: Collection[int] = ()) -> bool:
        """Takes any copies out of the first arrival, and returns whether there were some.

        `evaluated` has the row digests of the evaluation files.
        """
        known, fresh = dict(zip(arrival.files, arrival.known, strict=True)), []
        beside = TakenFiles()
        for unit in self._groups[0]:
            own = [known[file] for file in unit]
            original, twin = _original(own, self._taken), _original(own, beside)
            is_wanted = self._is_trained_again(arrival, unit[0], own[0])
            if any(file.row_digest in evaluated for file in own):
                self._handled.update(file.stamp for file in own)
                self._name([unit], _WITHHELD, logging.INFO)
            elif original and not is_wanted:
                self._skip(unit[0], own, original)
            elif twin and not is_wanted and (self._taken or twin.digest != own[0].digest):
                # It is recorded only once its twin is taken, which may never be.
                self._tell_of_copy(unit[0], twin)
            else:
                # Among a run's first files, equal bytes count as often as they are listed.
                if twin and not is_wanted and self._unnamed([unit]):
                    _log.warning("%s has the same rows as %s.", unit[0].path, twin.path)
                fresh.append(unit)
                beside.add_part(own)
        if len(fresh) == len(self._groups[0]):
            return False
        self._groups.popleft()
        self._groups.extendleft(filter(None, [fresh]))
        return True

    def check_is_new(self, arrival: Arrival) -> None:
        """Refuses files that may hold trained rows among others."""
        unaccepted = [
            (file, known)
            for file, known in zip(arrival.files, arrival.known, strict=True)
            if not self._selection.accepts(arrival, [file])
        ]
        for file, known in unaccepted:
            folder = os.path.dirname(file.name)
            is_partition = file.folders or (folder and self._source.parts == "folder")
            if known.path in self._taken.paths or _own_path(file) in self._taken.paths:
                raise self.refusal(f"{file.path} has changed since the run took it.", file.name)
            if is_partition and (gone := self._taken.gone_beside(known)):
                raise self.refusal(
                    f"The files of {folder} have been replaced since the run trained it: "
                    f"{os.path.basename(gone.path)} is gone, and {file.path} is new.",
                    folder,
                )
        total = sum(known.row_digest or 0 for known in arrival.known)
        for file, known in unaccepted if arrival.known[2:] else ():
            if known.row_digest and (total - 2 * known.row_digest) % 2**64 == 0:
                cause = f"{file.path} holds just the rows of the other new files."
                raise self.refusal(cause, file.name)
        for pairs in [*([pair] for pair in unaccepted), unaccepted]:
            if merged := self._taken.merged_into([known for _, known in pairs]):
                first, last = (os.path.basename(each.path) for each in (merged[0], merged[-1]))
                files = [file for file, _ in pairs]
                raise self.refusal(
                    f"The run has trained just the rows of {names_of(files)} already, in "
                    + (f"{first} to {last}." if merged[1:] else f"{first}."),
                    *(file.name for file in files),
                )

    def refusal(self, cause: str, *names: str) -> DataError:
        setting = f"{type(self._source).__name__}.exclude"
        return DataError(
            f"{cause} To leave it out, set {setting} = {list(names)}. To train all of it anyway, "
            f"set Trainer.accept_parts = {list(names)}."
        )

    def dismiss(self, arrival: Arrival, *, taken: bool) -> None:
        """One that is not `taken` comes again if it changes."""
        self._groups.popleft()
        self._handled.update(file.stamp for file in arrival.known)
        if taken:
            self.note(arrival.known)

    def _skip(self, file: File, unit: Sequence[KnownFile], original: KnownFile) -> None:
        self._handled.update(each.stamp for each in unit)
        self._taken.add_copies(unit)
        has_its_bytes = original.digest in (each.digest for each in unit)
        if has_its_bytes and original.path.endswith(f"/{file.name}"):
            self.moved.update({each.digest: each for each in unit})
            if original.path != file.target:
                _log.info("Skipped %s, which the run took as %s.", file.path, original.path)
        else:
            self.copies += unit
            self._tell_of_copy(file, original)

    def _tell_of_copy(self, file: File, original: KnownFile) -> None:
        if self._unnamed([[file]]):
            _log.warning(
                "Skipped %s, which has the same rows as %s. To train it anyway, set "
                "Trainer.accept_parts = %r.",
                *(file.path, original.path, [file.name]),
            )

    def _is_wanted_again(self, path: str) -> bool:
        """A glob will not do, since it would also match every file that is merely moved."""
        return any(f"/{path}".endswith(f"/{name}") for name in self._selection.accepted)

    def _is_trained_again(self, arrival: Arrival, file: File, known: KnownFile) -> bool:
        is_asked = arrival.name in self._selection.accepted or self._is_wanted_again(file.path)
        return is_asked and not any(
            equal.digest == known.digest and equal.path.endswith(f"/{file.name}")
            for equal in self._taken.equals(known)
        )

    def _without_evaluation(self, units: list[Unit]) -> list[Unit]:
        if self._selection.evaluation is None:
            return units
        evaluated = self._selection.evaluation.find_files(required=False)
        sizes = {file.size for unit in units for file in unit} & {file.size for file in evaluated}
        digests = {k.bytes_digest for k in identify([f for f in evaluated if f.size in sizes])}

        def is_evaluated(unit: Unit) -> bool:
            return all(file.size in sizes for file in unit) and all(
                known.bytes_digest in digests for known in identify(unit)
            )

        withheld = [unit for unit in units if is_evaluated(unit)]
        if withheld and len(withheld) == len(units) and not (self._taken or self._follows):
            raise ConfigError(
                f"Every training file is also an evaluation file, such as {units[0][0].path}. "
                "Narrow the evaluation data's path."
            )
        trained = [unit for unit in withheld if unit[0].target in self._taken.paths]
        self._name(trained, "The run has trained on evaluation data, so it scores too well: %s.")
        self._name(withheld, _WITHHELD, logging.INFO)
        return [unit for unit in units if unit not in withheld]

    def _only_data(self, units: list[Unit]) -> list[Unit]:
        kept = [unit for unit in units if not any(map(self._is_no_data, unit))]
        # Where all of a run's first files are named so, that is their name.
        if not (kept or self._taken or self._follows or self._source.parts):
            return units
        ignored = [unit for unit in units if any(map(self._is_no_data, unit))]
        self._name(ignored, "Not taken for data, by name: %s.", logging.INFO)
        return kept

    def _name(self, units: Sequence[Unit], message: str, level: int = logging.WARNING) -> None:
        if files := self._unnamed(units):
            _log.log(level, message, names_of(files))

    def _unnamed(self, units: Sequence[Unit]) -> list[File]:
        """Those for the log to name: each file once, however often it is found."""
        files = [file for unit in units for file in unit if file.stamp not in self._named]
        self._named.update(file.stamp for file in files)
        return files

    def _part_name(self, units: Sequence[Unit]) -> str:
        if self._source.parts:
            return self._name_of(units[0])
        return names_of([file for unit in units for file in unit], 1)

    def _name_of(self, unit: Unit) -> str:
        if self._source.parts == "file":
            return unit[0].name
        folder = os.path.dirname(unit[0].name)
        return folder or os.path.basename(os.path.dirname(absolute(unit[0].path)))

    def _is_no_data(self, file: File) -> bool:
        """A folder's other files would be taken for data once those with a suffix are deleted."""
        suffixes = self._source.suffixes
        is_odd = self._has_suffixes and self._taken and not has_suffix(file.path, suffixes)
        return bool(is_odd or _TEMPORARY.search(file.name)) and not self._is_named(file)

    def _is_named(self, file: File) -> bool:
        return file.path in self._source.patterns

    def _is_complete(self, file: File, now: float) -> bool:
        rested, is_local = now - self._first_seen[file.stamp], storage.is_local(file.path)
        if not self._follows:
            # An object store shows no file before it is whole.
            rested = max(rested, time.time() - file.modified / 1e9) if is_local else math.inf
        if rested < self._settle_secs:
            return False
        # Spark and Hadoop move a folder's files out of this one by one.
        staging = os.path.join(os.path.dirname(file.path), "_temporary")
        if self._source.parts == "folder" and data_files.exists(staging):
            return False
        if not (is_local and mounts.is_open_for_writing(file.path)):
            return True
        # A program may write a temporary file, keep it open, and train on it.
        return self._is_named(file) and mounts.is_open_here(file.target)


def _original(unit: Sequence[KnownFile], taken: TakenFiles) -> KnownFile | None:
    """The file that these are a copy of. One file of a unit has the digest of its rows."""
    telling = [file for file in unit if file.row_digest is not None] or unit
    equals = [taken.equals(file) for file in telling]
    return equals[0][0] if all(equals) else None


def _own_path(file: File) -> str:
    """A link is its target, whatever had its name before."""
    return file.target if file.is_link else absolute(file.path)


def names_of(files: Sequence[File], shown: int = 5) -> str:
    return data_files.some([file.name for file in files], shown)
