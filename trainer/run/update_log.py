"""The updates that follow one export, in updates/VERSION/. Reading the log needs no TensorFlow.

An *update* has what a server needs to go from one step to a later one: the dense weights, and the
rows of tables that have changed. Its files are those of a delta with no optimizer state. It becomes
real when its manifest, NUMBER.json, is written. The numbers count from 1 with no gap, so a server
finds the next without listing the folder.
"""

import contextlib
import dataclasses
import os
import re
import uuid
from collections.abc import Sequence

from trainer import storage
from trainer.errors import ConfigError
from trainer.run.directory import RunDir

FOLDER = "updates"
_MANIFEST = re.compile(r"(\d+)\.json")
_END = "end.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update:
    """An update's manifest.

    `digest` is of its own files, and `checkpoint` of the checkpoint or delta of its step. `parent`
    is the `digest` of the update before it, or for the first that of the export's checkpoint.
    """

    number: int
    step: int
    digest: int
    parent: int | None
    checkpoint: int
    files: Sequence[str]
    bytes_so_far: int  # in it and all before it


class UpdateLog:
    """The updates that follow the export with this `version`."""

    def __init__(self, run_dir: RunDir, version: int) -> None:
        self.version = version
        self.folder = run_dir.join(FOLDER, str(version))

    def manifest(self, number: int) -> str:
        return os.path.join(self.folder, f"{number}.json")

    def new_prefix(self, step: int) -> str:
        """For an update's tensors. A writer that was given up on cannot overwrite another's."""
        return os.path.join(self.folder, f"step-{step}-{uuid.uuid4().hex[:8]}")

    def prefix(self, update: Update) -> str:
        return os.path.join(self.folder, update.files[0].partition(".")[0])

    def read(self, number: int) -> Update | None:
        """Gives None if there is no such update. A manifest that is damaged raises ConfigError."""
        path = self.manifest(number)
        if not storage.exists(path):
            return None
        try:
            saved = storage.read_json(path, patient=False)
            return Update(**{field.name: saved[field.name] for field in dataclasses.fields(Update)})
        except (TypeError, KeyError):
            raise ConfigError(f"{path} is damaged.") from None

    def has(self, update: Update) -> bool:
        with contextlib.suppress(ConfigError):
            return self.read(update.number) == update
        return False

    def numbers(self) -> list[int]:
        found = map(_MANIFEST.fullmatch, storage.listdir(self.folder))
        return sorted(int(match[1]) for match in found if match)

    def newest(self) -> Update | None:
        """Raises ConfigError if a server could not reach it."""
        numbers = self.numbers()
        if numbers != list(range(1, len(numbers) + 1)):
            raise ConfigError(f"{self.folder} has lost an update.")
        return self.read(len(numbers))

    def add(self, update: Update) -> None:
        storage.write_json(self.manifest(update.number), dataclasses.asdict(update))

    def end(self, step: int) -> None:
        """Lets no update follow: a gate has held this step, or the run has gone back to it."""
        if not self.has_ended:
            storage.write_json(os.path.join(self.folder, _END), step)

    @property
    def has_ended(self) -> bool:
        return storage.exists(os.path.join(self.folder, _END))

    def files_after(self, step: int) -> list[str]:
        """The paths of all that is later than a step. The manifests come first, and in order."""
        manifests: list[str] = []
        tensors: list[str] = []
        for number in self.numbers():
            saved = storage.read_json(self.manifest(number), patient=False)
            if manifests or not saved or saved["step"] > step:
                manifests.append(f"{number}.json")
                tensors += saved["files"] if saved else []
        if (storage.read_json(os.path.join(self.folder, _END)) or 0) > step:
            manifests.append(_END)
        return [os.path.join(self.folder, name) for name in (*manifests, *tensors)]


def logs(run_dir: RunDir) -> dict[int, UpdateLog]:
    """By the version of the export that each follows."""
    versions = map(int, filter(str.isdecimal, storage.listdir(run_dir.join(FOLDER))))
    return {version: UpdateLog(run_dir, version) for version in versions}


def prune(run_dir: RunDir, oldest: int) -> None:
    """Removes the updates of the versions before the `oldest`."""
    for version, log in logs(run_dir).items():
        if version < oldest:
            storage.remove(log.folder)
