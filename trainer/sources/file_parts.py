"""A file source as data that grows: new files become parts, once they are complete."""

import copy
import dataclasses
import itertools
import logging
import math
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence

from trainer import storage
from trainer.errors import ConfigError
from trainer.sources import files as data_files
from trainer.sources.admission import WITHHELD, Admission, Arrival, Unit, names_of
from trainer.sources.files import File, NoRows, absolute, has_suffix, natural
from trainer.sources.from_files import FileSource
from trainer.sources.growing import Decoded, GrowingSource, Json, Part, digest_of
from trainer.sources.identity import FileLocator, Gone, KnownFile, identify
from trainer.sources.taken import PartFiles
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

# A file must stay unchanged this long. A following job asks for follow_secs, within these bounds.
_SETTLE_SECS = 3.0
_LEAST_FOLLOW_SETTLE_SECS, _MOST_FOLLOW_SETTLE_SECS = 3.0, 60.0
_LEAST_HURRIED_SETTLE_SECS = 1.0


class FileParts(GrowingSource):
    """Lists a source's new files as parts. The contents of a taken part are its `PartFiles`.

    The files of `evaluation` are never trained on. `accepted` names parts or files to train, though
    they would be refused. A job that `is_hurried`, to serve what it learns, waits less for a file.
    """

    def __init__(
        self,
        source: FileSource,
        evaluation: FileSource | None = None,
        accepted: Sequence[str] = (),
        follow_secs: float | None = None,
        is_hurried: bool = False,
    ) -> None:
        self.source = source
        self.evaluation = evaluation
        self._accepted = accepted
        self._follows = bool(follow_secs)
        self.may_hold_out = not (follow_secs or source.parts)
        # A folder's files come one by one, so there it takes a pause to show that all have.
        self._is_hurried = is_hurried and source.parts != "folder"
        self._settle_secs = _SETTLE_SECS
        if follow_secs:
            least = _LEAST_HURRIED_SETTLE_SECS if self._is_hurried else _LEAST_FOLLOW_SETTLE_SECS
            self._settle_secs = min(max(follow_secs, least), _MOST_FOLLOW_SETTLE_SECS)
        self._locator = FileLocator()
        self._admission = Admission(source, accepted)
        self._waiting: dict[str, list[Unit]] = {}  # by the part's name
        self._unsettled: list[File] = []
        self._first_seen: dict[str, float] = {}
        self._has_looked = False

    def new_parts(self, taken: Sequence[Part]) -> list[Part]:
        """Lists the new, complete files. Until it is admitted, a part has only their stamps."""
        self._admission.note(taken)
        source, now = self.source, time.monotonic()
        found = source.find_files(required=not (self._admission.taken or self._follows))
        if not self._has_looked:
            self._has_looked = True
            self._warn_of_paths(found)
        units = self._without_evaluation(source.units(found))
        new = self._only_data(
            [u for u in units if not all(f.stamp in self._admission.handled for f in u)]
        )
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

    def missing(self, part: Part) -> list[KnownFile]:
        """The files of a taken part that have since been changed, removed or excluded."""
        lost = []
        for file in PartFiles.of(part).files:
            try:
                self._locator.find([file], self.source.find_files)
            except Gone:
                lost.append(file)
        return lost

    def unfinished(self) -> list[str]:
        return [file.name for file in self._unsettled]

    def admit(
        self, part: Part, taken: Sequence[Part], decode: Callable[[Part], Decoded]
    ) -> Part | None:
        """Leaves out copies, and refuses files that would harm the model."""
        self._admission.note(taken)
        while self._waiting[part.name]:
            units = self._waiting[part.name]
            files = [file for unit in units for file in unit]
            arrival = Arrival(self._part_name(units), units, identify(files))
            self._waiting[part.name] = self._admission.without_copies(arrival)
            if self._waiting[part.name] != units:
                continue
            findings, evaluated_rows = self._decode(arrival, decode)
            # Now that the files are decoded, their rows can be told from the taken ones.
            digests = findings.row_digests
            known = [dataclasses.replace(f, row_digest=digests.get(f.stamp)) for f in arrival.known]
            arrival = arrival._replace(known=known)
            self._waiting[part.name] = self._admission.without_copies(arrival, evaluated_rows)
            if self._waiting[part.name] == units:
                self._admission.check(arrival, findings)
                if self._admission.taken:
                    self._admission.name(units, "New files: %s.", logging.INFO)
                admitted = PartFiles(
                    known, greatest=findings.largest_exponents(), unused=findings.unused
                )
                return Part(arrival.name, admitted.to_json())
        return None

    def updated(self, taken: Sequence[Part]) -> Mapping[int, Json]:
        self._admission.note(taken)
        return self._admission.updated(taken)

    def reconsider(self) -> None:
        self._admission.start_again()

    def listing(self) -> str | None:
        """A digest of the files. None if there are none, since only this host may lack them."""
        stamps = [file.stamp for file in self.source.find_files(required=False)]
        patterns = () if self.evaluation is None else self.evaluation.patterns
        return digest_of([*stamps, *patterns, *self._accepted]) if stamps else None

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
            self._admission.handled.update(file.stamp for file in arrival.known)
            raise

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
        if (
            withheld
            and len(withheld) == len(units)
            and not (self._admission.taken or self._follows)
        ):
            raise ConfigError(
                f"Every training file is also an evaluation file, such as {units[0][0].path}. "
                "Narrow the evaluation data's path."
            )
        trained = [unit for unit in withheld if unit[0].target in self._admission.taken.paths]
        self._admission.name(
            trained, "The run has trained on evaluation data, so it scores too well: %s."
        )
        self._admission.name(withheld, WITHHELD, logging.INFO)
        return [unit for unit in units if unit not in withheld]

    def _only_data(self, units: list[Unit]) -> list[Unit]:
        kept = [unit for unit in units if not any(map(self._is_no_data, unit))]
        # Where all of a run's first files are named so, that is their name.
        if not (kept or self._admission.taken or self._follows or self.source.parts):
            return units
        ignored = [unit for unit in units if any(map(self._is_no_data, unit))]
        self._admission.name(ignored, "Not taken for data, by name: %s.", logging.INFO)
        return kept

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
        is_odd = (
            self._admission.has_suffixes
            and self._admission.taken
            and not has_suffix(file.path, suffixes)
        )
        return bool(is_odd or _TEMPORARY.search(file.name)) and not self._is_named(file)

    def _is_named(self, file: File) -> bool:
        return file.path in self.source.patterns

    def _is_complete(self, file: File, now: float) -> bool:
        rested, is_local = now - self._first_seen[file.stamp], storage.is_local(file.path)
        if not self._follows:
            # An object store shows no file before it is whole.
            rested = max(rested, time.time() - file.modified / 1e9) if is_local else math.inf
        if rested < self._settle_secs and not (self._is_hurried and _came_whole(file)):
            return False
        # Spark and Hadoop move a folder's files out of this one by one.
        staging = os.path.join(os.path.dirname(file.path), "_temporary")
        if self.source.parts == "folder" and storage.exists(staging):
            return False
        if not (is_local and mounts.is_open_for_writing(file.path)):
            return True
        # A program may write a temporary file, keep it open, and train on it.
        return self._is_named(file) and mounts.is_open_here(file.target)


def _came_whole(file: File) -> bool:
    """Whether a file is an object in a store, or was renamed into place after its last write.

    A rename stamps the file's status and its folder, and leaves the time of its contents alone.
    """
    if not storage.is_local(file.path):
        return True
    own, folder = map(storage.status, (file.target, os.path.dirname(file.target)))
    if not (own and folder and own.version == file.modified):
        return False
    return file.modified < own.changed <= folder.changed
