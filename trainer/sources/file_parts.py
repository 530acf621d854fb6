"""A file source as data that grows: new files become parts, once they are complete.

A file is known by its contents, so the same rows are never trained twice under another name.
"""

import copy
import dataclasses
import itertools
import logging
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from trainer import storage
from trainer.errors import ConfigError, DataError
from trainer.sources import files as data_files
from trainer.sources.files import File, NoRows, absolute, has_suffix, natural
from trainer.sources.findings import Findings
from trainer.sources.from_files import FileSource
from trainer.sources.growing import Decoded, GrowingSource, Json, Part, digest_of
from trainer.sources.identity import FileLocator, KnownFile, identify
from trainer.sources.taken import PartFiles, TakenFiles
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

# A file must stay unchanged this long. A following job asks for follow_secs, within these bounds.
_SETTLE_SECS = 3.0
_LEAST_FOLLOW_SETTLE_SECS, _MOST_FOLLOW_SETTLE_SECS = 3.0, 60.0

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


class FileParts(GrowingSource):
    """Lists a source's new files as parts. The contents of a taken part are its `PartFiles`.

    The files of `evaluation` are never trained on. `accepted` names parts or files to train, though
    they would be refused.
    """

    def __init__(
        self,
        source: FileSource,
        evaluation: FileSource | None = None,
        accepted: Sequence[str] = (),
        follow_secs: float | None = None,
    ) -> None:
        self.source = source
        self.evaluation = evaluation
        self._accepted = accepted
        self._follows = bool(follow_secs)
        self._settle_secs = _SETTLE_SECS
        if follow_secs:
            longest = _MOST_FOLLOW_SETTLE_SECS
            self._settle_secs = min(max(follow_secs, _LEAST_FOLLOW_SETTLE_SECS), longest)
        self._locator = FileLocator()
        self._taken = TakenFiles()
        self._waiting: dict[str, list[Unit]] = {}  # by the part's name
        self._unsettled: list[File] = []
        self._first_seen: dict[str, float] = {}
        # For the run to record: each taken digest that is in a new place, and other skipped files.
        self._moved: dict[str, KnownFile] = {}
        self._copies: list[KnownFile] = []
        # Stamps of the files that need no other look, and of those that the log has named.
        self._handled: set[str] = set()
        self._named: set[str] = set()
        self._named_columns: set[str] = set()
        self._has_suffixes = True
        self._has_looked = False

    def new_parts(self, taken: Sequence[Part]) -> list[Part]:
        """Lists the new, complete files. Until it is admitted, a part has only their stamps."""
        self._note(taken)
        source, now = self.source, time.monotonic()
        found = source.find_files(required=not (self._taken or self._follows))
        if not self._has_looked:
            self._has_looked = True
            self._warn_of_paths(found)
        units = self._without_evaluation(source.units(found))
        new = self._only_data([u for u in units if not all(f.stamp in self._handled for f in u)])
        files = [file for unit in new for file in unit]
        self._first_seen = {file.stamp: self._first_seen.get(file.stamp, now) for file in files}
        self._unsettled = [file for file in files if not self._is_complete(file, now)]
        self._waiting = {self._part_name(group): group for group in self._ready_groups(new)}
        return [
            Part(name, [file.stamp for unit in group for file in unit])
            for name, group in self._waiting.items()
        ]

    def open_part(self, part: Part) -> FileSource:
        return self.source.only(
            self._locator.find(PartFiles.of(part).files, self.source.find_files)
        )

    def unfinished(self) -> list[str]:
        return [file.name for file in self._unsettled]

    def admit(
        self, part: Part, taken: Sequence[Part], decode: Callable[[Part], Decoded]
    ) -> Part | None:
        """Leaves out copies, and refuses files that would harm the model."""
        self._note(taken)
        while self._waiting[part.name]:
            units = self._waiting[part.name]
            files = [file for unit in units for file in unit]
            arrival = Arrival(self._part_name(units), units, identify(files))
            self._waiting[part.name] = self._without_copies(arrival)
            if self._waiting[part.name] != units:
                continue
            findings, evaluated_rows = self._decode(arrival, decode)
            # Now that the files are decoded, their rows can be told from the taken ones.
            digests = findings.row_digests
            known = [dataclasses.replace(f, row_digest=digests.get(f.stamp)) for f in arrival.known]
            arrival = arrival._replace(known=known)
            self._waiting[part.name] = self._without_copies(arrival, evaluated_rows)
            if self._waiting[part.name] == units:
                self._check_is_new(arrival)
                self._check_values(arrival, findings)
                self._warn_of_columns(arrival.name, findings.unused)
                if self._taken:
                    self._name(units, "New files: %s.", logging.INFO)
                admitted = PartFiles(
                    known, greatest=findings.largest_exponents(), unused=findings.unused
                )
                return Part(arrival.name, admitted.to_json())
        return None

    def updated(self, taken: Sequence[Part]) -> Mapping[int, Json]:
        """Records where files have moved to, and adds skipped copies to the last part."""

        def as_found(file: KnownFile) -> KnownFile:
            found = self._moved.get(file.digest, file)
            return dataclasses.replace(found, row_digest=file.row_digest)

        self._note(taken)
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

    def listing(self) -> str | None:
        """A digest of the files. None if there are none, since only this host may lack them."""
        stamps = [file.stamp for file in self.source.find_files(required=False)]
        patterns = () if self.evaluation is None else self.evaluation.patterns
        return digest_of([*stamps, *patterns, *self._accepted]) if stamps else None

    def _note(self, taken: Sequence[Part]) -> None:
        """Takes in the parts that the run has taken since the last call."""
        for part in taken[self._taken.parts :]:
            held = PartFiles.of(part)
            copies = [file for file in held.copies if not self._is_wanted_again(file.path)]
            self._taken.add_part(held.files, held.greatest)
            self._taken.add_copies(copies)
            self._handled.update(file.stamp for file in (*held.files, *copies))
            self._named_columns.update(held.unused)
            self._has_suffixes &= all(has_suffix(f.path, self.source.suffixes) for f in held.files)

    def _ready_groups(self, new: list[Unit]) -> list[list[Unit]]:
        """Groups new files into parts. No part passes one that is still being written."""
        busy = set(self._unsettled)

        def is_ready(units: Sequence[Unit]) -> bool:
            return not any(file in busy for unit in units for file in unit)

        if not self.source.parts:
            ready = [unit for unit in new if is_ready([unit])]
            return [ready] if ready else []
        new = sorted(new, key=lambda unit: (natural(self._name_of(unit)), self._name_of(unit)))
        groups = (list(group) for _, group in itertools.groupby(new, self._name_of))
        return list(itertools.takewhile(is_ready, groups))

    def _decode(self, arrival: Arrival, decode: Callable[[Part], Decoded]) -> Decoded:
        self._locator.remember(arrival.files)
        try:
            return decode(Part(arrival.name, PartFiles(arrival.known).to_json()))
        except NoRows:
            # They come again if they change.
            self._handled.update(file.stamp for file in arrival.known)
            raise

    def _without_copies(self, arrival: Arrival, evaluated: Collection[int] = ()) -> list[Unit]:
        """The units whose rows are new. `evaluated` has the row digests of the evaluation files."""
        known, fresh = dict(zip(arrival.files, arrival.known, strict=True)), []
        beside = TakenFiles()
        for unit in arrival.units:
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
                beside.add_part(own, {})
        return fresh

    def _check_values(self, arrival: Arrival, findings: Findings) -> None:
        """Refuses a value that is absurdly large, unless the user has accepted its file."""
        absurd = findings.find_outlier(self._taken.greatest)
        if not absurd:
            return
        files = [f for f in arrival.files if absurd.startswith(f"{f.path},")] or arrival.files
        if not self._accepts(arrival, files):
            raise self._refusal(
                f"{absurd} One such value can undo what the model has learnt, so correct it.",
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
            is_partition = file.folders or (folder and self.source.parts == "folder")
            if known.path in self._taken.paths or _own_path(file) in self._taken.paths:
                raise self._refusal(f"{file.path} has changed since the run took it.", file.name)
            gone = self._taken.gone_beside(known) if is_partition else None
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
            merged = self._taken.merged_into([known for _, known in pairs])
            if merged:
                first, last = (os.path.basename(each.path) for each in (merged[0], merged[-1]))
                files = [file for file, _ in pairs]
                raise self._refusal(
                    f"The run has trained just the rows of {names_of(files)} already, in "
                    + (f"{first} to {last}." if merged[1:] else f"{first}."),
                    *(file.name for file in files),
                )

    def _refusal(self, cause: str, *names: str) -> DataError:
        setting = f"{type(self.source).__name__}.exclude"
        return DataError(
            f"{cause} To leave it out, set {setting} = {list(names)}. To train all of it anyway, "
            f"set Trainer.accept_parts = {list(names)}."
        )

    def _accepts(self, arrival: Arrival, files: Iterable[File]) -> bool:
        return arrival.name in self._accepted or all(
            data_files.is_matched(file, self._accepted) for file in files
        )

    def _warn_of_paths(self, found: Sequence[File]) -> None:
        """Names a path that has no file, and an `exclude` that matches none, as if misspelt."""
        whole = copy.copy(self.source)
        whole.exclude = []
        files = whole.find_files(required=False) if self.source.exclude else []
        for glob in self.source.exclude:
            if not any(data_files.is_matched(file, [glob]) for file in files):
                _log.warning("The setting exclude has %r, which matches no file.", glob)
        if not found:
            _log.warning("The training data's path has no file. Check it, if some should be there.")

    def _warn_of_columns(self, part: str, unused: Sequence[str]) -> None:
        names = [repr(name) for name in unused if name not in self._named_columns]
        self._named_columns.update(unused)
        if names:
            _log.warning(
                "%s has values in %s, which the run does not train on, because its first files "
                "had none. To use that, begin a new run in another --train_dir, with "
                "Trainer.warm_start set to this one.",
                *(part, data_files.some(names, 20)),
            )

    def _skip(self, file: File, unit: Sequence[KnownFile], original: KnownFile) -> None:
        self._handled.update(each.stamp for each in unit)
        self._taken.add_copies(unit)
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
            for equal in self._taken.equals(known)
        )

    def _without_evaluation(self, units: list[Unit]) -> list[Unit]:
        if self.evaluation is None:
            return units
        evaluated = self.evaluation.find_files(required=False)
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
        if not (kept or self._taken or self._follows or self.source.parts):
            return units
        ignored = [unit for unit in units if any(map(self._is_no_data, unit))]
        self._name(ignored, "Not taken for data, by name: %s.", logging.INFO)
        return kept

    def _name(self, units: Sequence[Unit], message: str, level: int = logging.WARNING) -> None:
        files = self._unnamed(units)
        if files:
            _log.log(level, message, names_of(files))

    def _unnamed(self, units: Sequence[Unit]) -> list[File]:
        """Returns the files that the log has yet to name, and counts them as named."""
        files = [file for unit in units for file in unit if file.stamp not in self._named]
        self._named.update(file.stamp for file in files)
        return files

    def _part_name(self, units: Sequence[Unit]) -> str:
        if self.source.parts:
            return self._name_of(units[0])
        return names_of([file for unit in units for file in unit], 1)

    def _name_of(self, unit: Unit) -> str:
        if self.source.parts == "file":
            return unit[0].name
        folder = os.path.dirname(unit[0].name)
        return folder or os.path.basename(os.path.dirname(absolute(unit[0].path)))

    def _is_no_data(self, file: File) -> bool:
        """A folder's other files would be taken for data once those with a suffix are deleted."""
        suffixes = self.source.suffixes
        is_odd = self._has_suffixes and self._taken and not has_suffix(file.path, suffixes)
        return bool(is_odd or _TEMPORARY.search(file.name)) and not self._is_named(file)

    def _is_named(self, file: File) -> bool:
        return file.path in self.source.patterns

    def _is_complete(self, file: File, now: float) -> bool:
        rested, is_local = now - self._first_seen[file.stamp], storage.is_local(file.path)
        if not self._follows:
            # An object store shows no file before it is whole.
            rested = max(rested, time.time() - file.modified / 1e9) if is_local else math.inf
        if rested < self._settle_secs:
            return False
        # Spark and Hadoop move a folder's files out of this one by one.
        staging = os.path.join(os.path.dirname(file.path), "_temporary")
        if self.source.parts == "folder" and storage.exists(staging):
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
