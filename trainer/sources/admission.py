"""Decides whether new files may be trained: it leaves out copies, and refuses what would harm.

A file is known by its contents, so the same rows are never trained twice under another name.
"""

import dataclasses
import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from trainer.errors import DataError
from trainer.sources import files as data_files
from trainer.sources.files import File, absolute
from trainer.sources.findings import Findings
from trainer.sources.from_files import FileSource
from trainer.sources.growing import Json, Part
from trainer.sources.identity import KnownFile
from trainer.sources.taken import PartFiles, TakenFiles
from trainer.sources.vetting import ABSURD, warn_of_columns

_log = logging.getLogger(__name__)

WITHHELD = "Not trained on, because they are evaluation data: %s."
_SET_ASIDE = "Skipped, because they are as they were when they were rejected or rolled back: %s."

# Consecutive files that hold the same rows, such as images and their labels. Usually there is one.
Unit = list[File]


class Arrival(NamedTuple):
    """New files that would be one part."""

    name: str
    units: list[Unit]
    known: list[KnownFile]

    @property
    def files(self) -> list[File]:
        return [file for unit in self.units for file in unit]


class Admission:
    """Judges arrivals against the files that a run has `taken`.

    `accepted` names parts or files to train, though they would be refused.
    """

    def __init__(self, source: FileSource, accepted: Sequence[str]) -> None:
        self._source = source
        self._accepted = accepted
        # For the run to record: each taken digest that is in a new place, and other skipped files.
        self._moved: dict[str, KnownFile] = {}
        self._copies: list[KnownFile] = []
        self._named: set[str] = set()  # the stamps of the files that the log has named
        self._named_columns: set[str] = set()
        self.start_again()

    def start_again(self) -> None:
        """Has the next `note` take in every part anew."""
        self.taken, self._set_aside = TakenFiles(), TakenFiles()
        self.handled: set[str] = set()  # the stamps of the files that need no other look
        self.has_suffixes = True

    def note(self, taken: Sequence[Part]) -> None:
        """Takes in the parts that the run has taken since the last call."""
        for part in taken[self.taken.parts + self._set_aside.parts :]:
            held = PartFiles.of(part)
            copies = [file for file in held.copies if not self._is_wanted_again(file.path)]
            index = self._set_aside if part.is_set_aside else self.taken
            index.add_part(held.files, held.greatest)
            self.taken.add_copies(copies)
            self.handled.update(file.stamp for file in (*held.files, *copies))
            self._named_columns.update(held.unused)
            suffixes = self._source.suffixes
            self.has_suffixes &= all(data_files.has_suffix(f.path, suffixes) for f in held.files)

    def updated(self, taken: Sequence[Part]) -> Mapping[int, Json]:
        """Records where files have moved to, and adds skipped copies to the last part."""

        def as_found(file: KnownFile) -> KnownFile:
            found = self._moved.get(file.digest, file)
            return dataclasses.replace(found, row_digest=file.row_digest)

        if not (self._moved or self._copies):
            return {}
        numbers, changed = range(len(taken)), {}
        for number in numbers if self._moved else numbers[-1:]:
            held = PartFiles.of(taken[number])
            copies = [*held.copies, *(self._copies if number == numbers[-1] else ())]
            files, copies = [*map(as_found, held.files)], [*map(as_found, copies)]
            changed[number] = dataclasses.replace(held, files=files, copies=copies).to_json()
        self._moved, self._copies = {}, []
        return changed

    def without_copies(self, arrival: Arrival, evaluated: Collection[int] = ()) -> list[Unit]:
        """The units whose rows are new. `evaluated` has the row digests of the evaluation files."""
        known, fresh = dict(zip(arrival.files, arrival.known, strict=True)), []
        beside = TakenFiles()
        for unit in arrival.units:
            own = [known[file] for file in unit]
            original, twin = _original(own, self.taken), _original(own, beside)
            is_wanted = self._is_trained_again(arrival, unit[0], own[0])
            if any(file.row_digest in evaluated for file in own):
                self.handled.update(file.stamp for file in own)
                self.name([unit], WITHHELD, logging.INFO)
            elif original and not is_wanted:
                self._skip(unit[0], own, original)
            elif _original(own, self._set_aside):
                self.handled.update(file.stamp for file in own)
                self.name([unit], _SET_ASIDE, logging.INFO)
            elif twin and not is_wanted and (self.taken or twin.digest != own[0].digest):
                # It is recorded only once its twin is taken, which may never be.
                self._tell_of_copy(unit[0], twin)
            else:
                # Among a run's first files, equal bytes count as often as they are listed.
                if twin and not is_wanted and self._unnamed([unit]):
                    _log.warning("%s has the same rows as %s.", unit[0].path, twin.path)
                fresh.append(unit)
                beside.add_part(own, {})
        return fresh

    def check(self, arrival: Arrival, findings: Findings) -> None:
        """Raises DataError for files that would harm the model, once they have been decoded."""
        self._check_is_new(arrival)
        self._check_values(arrival, findings)
        self._warn_of_columns(arrival.name, findings.unused)

    def name(self, units: Sequence[Unit], message: str, level: int = logging.WARNING) -> None:
        """Logs a message about the files that the log has yet to name."""
        files = self._unnamed(units)
        if files:
            _log.log(level, message, names_of(files))

    def _check_values(self, arrival: Arrival, findings: Findings) -> None:
        """Refuses a value that is absurdly large, unless the user has accepted its file."""
        absurd = findings.find_outlier(self.taken.greatest)
        if not absurd:
            return
        files = [f for f in arrival.files if absurd.startswith(f"{f.path},")] or arrival.files
        if not self._accepts(arrival, files):
            raise self._refusal(
                f"{absurd} {ABSURD}, so correct it.",
                *(file.name for file in files),
            )

    def _check_is_new(self, arrival: Arrival) -> None:
        """Refuses files that may hold trained rows among others."""
        unaccepted = [
            (file, known)
            for file, known in zip(arrival.files, arrival.known, strict=True)
            if not self._accepts(arrival, [file])
        ]
        for file, known in unaccepted:
            folder = os.path.dirname(file.name)
            is_partition = file.folders or (folder and self._source.parts == "folder")
            if known.path in self.taken.paths or _own_path(file) in self.taken.paths:
                raise self._refusal(f"{file.path} has changed since the run took it.", file.name)
            gone = self.taken.gone_beside(known) if is_partition else None
            if gone:
                raise self._refusal(
                    f"The files of {folder} have been replaced since the run trained it: "
                    f"{os.path.basename(gone.path)} is gone, and {file.path} is new.",
                    folder,
                )
        total = sum(known.row_digest or 0 for known in arrival.known)
        for file, known in unaccepted if arrival.known[2:] else ():
            if known.row_digest and (total - 2 * known.row_digest) % 2**64 == 0:
                cause = f"{file.path} holds just the rows of the other new files."
                raise self._refusal(cause, file.name)
        for pairs in [*([pair] for pair in unaccepted), unaccepted]:
            merged = self.taken.merged_into([known for _, known in pairs])
            if merged:
                first, last = (os.path.basename(each.path) for each in (merged[0], merged[-1]))
                files = [file for file, _ in pairs]
                raise self._refusal(
                    f"The run has trained just the rows of {names_of(files)} already, in "
                    + (f"{first} to {last}." if merged[1:] else f"{first}."),
                    *(file.name for file in files),
                )

    def _refusal(self, cause: str, *names: str) -> DataError:
        setting = f"{type(self._source).__name__}.exclude"
        return DataError(
            f"{cause} To leave it out, set {setting} = {list(names)}. To train all of it anyway, "
            f"set Trainer.accept_parts = {list(names)}."
        )

    def _accepts(self, arrival: Arrival, files: Iterable[File]) -> bool:
        return arrival.name in self._accepted or all(
            data_files.is_matched(file, self._accepted) for file in files
        )

    def _warn_of_columns(self, part: str, unused: Sequence[str]) -> None:
        warn_of_columns(part, [name for name in unused if name not in self._named_columns])
        self._named_columns.update(unused)

    def _skip(self, file: File, unit: Sequence[KnownFile], original: KnownFile) -> None:
        self.handled.update(each.stamp for each in unit)
        self.taken.add_copies(unit)
        has_its_bytes = original.digest in (each.digest for each in unit)
        if has_its_bytes and original.path.endswith(f"/{file.name}"):
            self._moved.update({each.digest: each for each in unit})
            if original.path != file.target:
                _log.info("Skipped %s, which the run took as %s.", file.path, original.path)
        else:
            self._copies += unit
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
        return any(f"/{path}".endswith(f"/{name}") for name in self._accepted)

    def _is_trained_again(self, arrival: Arrival, file: File, known: KnownFile) -> bool:
        is_asked = arrival.name in self._accepted or self._is_wanted_again(file.path)
        return is_asked and not any(
            equal.digest == known.digest and equal.path.endswith(f"/{file.name}")
            for equal in self.taken.equals(known)
        )

    def _unnamed(self, units: Sequence[Unit]) -> list[File]:
        """Returns the files that the log has yet to name, and counts them as named."""
        files = [file for unit in units for file in unit if file.stamp not in self._named]
        self._named.update(file.stamp for file in files)
        return files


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
