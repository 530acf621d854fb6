"""Reads the runs that earlier releases wrote. No other module knows their formats.

`open_run` shows such a run as if it had the current format, and changes nothing on disk. So every
command that only reads can use it as it is. The master rewrites it before training goes on.

Format 1 has one part, which run.json describes, and does not know the files of that part.
Format 2 has a list of parts, each with its files.
Format 3 gives each checkpoint a manifest, and leaves a part's contents to its source.
"""

import bisect
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from trainer import storage
from trainer.checkpoints.manifests import MANIFEST_SUFFIX, Manifests, Stem
from trainer.errors import DataError
from trainer.pipeline.plan import Position
from trainer.run.directory import FORMAT, RunDir, StateFile, StateFolder
from trainer.run.parts import PartRecord, PlaceLost
from trainer.sources.admission import names_of
from trainer.sources.file_parts import FileParts
from trainer.sources.growing import Json, digest_of
from trainer.sources.identity import KnownFile, identify
from trainer.sources.taken import PartFiles

if TYPE_CHECKING:
    from trainer.run.data import RunData

_log = logging.getLogger(__name__)


def open_run(path: str) -> RunDir:
    """Opens a run's directory of any format, or one in which no run has begun."""
    run_dir = RunDir(path)
    saved = run_dir.state(StateFile.RUN).read() or {}
    return _OldRun(path) if saved.get("format") in range(1, FORMAT) else run_dir


def write_upgrades(run_dir: RunDir) -> bool:
    """Writes what an old run lacks. Returns whether its record must now be written, to finish.

    Until then the run keeps its old format, so this may be cut short and done again.
    """
    if run_dir.check_format() == FORMAT:
        return False
    for manifests in (run_dir.manifests(), run_dir.manifests().subfolder("best")):
        for stem in manifests.finished():
            manifests.write(stem, manifests.read(stem) or [])
    run_dir.write_parts(run_dir.stored_parts(), written=[])
    run_dir.state(StateFile.GENERATION).remove()
    return True


def parts_to_resume(
    run_dir: RunDir, data: "RunData", parts: list[PartRecord], position: Position
) -> list[PartRecord]:
    """Completes a run's parts with what only their files can tell."""
    if not isinstance(data.source, FileParts):
        return parts
    if parts[0].contents is None:
        return [_with_files(data, data.source, parts[0])]
    return _without_misread(data, parts, position) if run_dir.check_format() == 2 else parts


class _OldRun(RunDir):
    """A run of an earlier format. It reads correctly during and after the upgrade too."""

    def manifests(self) -> Manifests:
        return _IndexAsManifest(self.path)

    def state(self, file: StateFile) -> storage.JsonFile:
        plain = super().state(file)
        return _Converted(plain.path, _generation) if file is StateFile.GENERATION else plain

    def entry(self, folder: StateFolder, key: object) -> storage.JsonFile:
        plain = super().entry(folder, key)
        return _Converted(plain.path, _page_of_parts) if folder is StateFolder.PARTS else plain

    def stored_parts(self, at_least: int = 0) -> list[PartRecord]:
        saved = self.state(StateFile.RUN).read()
        if not (saved and saved["format"] == 1):
            return super().stored_parts(at_least)
        return [PartRecord(number=0, name="", rows=saved["rows"], locality=saved["locality"])]


class _IndexAsManifest(Manifests):
    """Checkpoints with no manifests. Their index was the last file to appear."""

    def finished(self) -> list[Stem]:
        return sorted(stem for stem, names in self.on_disk().items() if f"{stem}.index" in names)

    def read(self, stem: Stem) -> list[str] | None:
        names = [n for n in self.on_disk().get(stem, ()) if not n.endswith(MANIFEST_SUFFIX)]
        return names if f"{stem}.index" in names else None


@dataclasses.dataclass(frozen=True)
class _Converted(storage.JsonFile):
    convert: Callable[..., Json]

    def read(self, *, patient: bool = True) -> Json:
        saved = super().read(patient=patient)
        return None if saved is None else self.convert(saved)


def _generation(saved: Mapping[str, Mapping[str, Json]]) -> Json:
    """Weights that an earlier release left on the ps tasks are not taken over."""
    return saved if "contents" in saved.get("part", {}) else None


def _page_of_parts(page: list[dict]) -> Json:  # type: ignore[type-arg]
    for part in page:
        if "files" in part:
            files = part.pop("files")
            part["contents"] = files and PartFiles([KnownFile(**f) for f in files]).to_json()
            part["digest"] = digest_of(part["contents"])
    return page


def _without_misread(
    data: "RunData", parts: list[PartRecord], position: Position
) -> list[PartRecord]:
    """Drops the parts whose rows format 2 counted wrongly, so that they are taken anew."""
    for part in parts[position.part :]:
        try:
            data.open(part)
        except PlaceLost:
            _log.warning(
                "An earlier release read other rows from %s than it holds, so all of it is trained "
                "again as a new part.",
                part.name,
            )
            if part.number > position.part:
                return parts[: part.number]
            abandoned = dataclasses.replace(part, holds_out=False, is_abandoned=True)
            return [*parts[: part.number], _holding(abandoned, [])]
        except DataError:
            pass  # It is refused in its turn, if it is still needed.
    return parts


def _with_files(data: "RunData", source: FileParts, part: PartRecord) -> PartRecord:
    """Finds a part's files from its count of rows. New files must be last, by name and by age."""
    found = source.source.find_files()

    def first(count: int) -> PartRecord:
        named = dataclasses.replace(part, name=names_of(found[:count], 1))
        return _holding(named, identify(found[:count]))

    def rows(count: int) -> int:
        return data.count_rows(first(count))

    count = len(found)
    if rows(count) > part.rows:
        times = [file.modified for file in found]
        counts = [n for n in range(1, len(found)) if max(times[:n]) < min(times[n:])]
        place = bisect.bisect_left(counts, part.rows, key=rows)
        if place < len(counts) and rows(counts[place]) == part.rows:
            count = counts[place]
    digests = data.open(first(count)).source.findings.row_digests
    known = PartFiles.of(first(count).part).files
    return _holding(
        first(count), [dataclasses.replace(f, row_digest=digests.get(f.stamp)) for f in known]
    )


def _holding(part: PartRecord, files: Sequence[KnownFile]) -> PartRecord:
    contents = PartFiles(files).to_json()
    return dataclasses.replace(part, contents=contents, digest=digest_of(contents))
