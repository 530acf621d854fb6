"""The updates that follow one export, in updates/VERSION/. Reading the log needs no TensorFlow.

An *update* has what a server needs to go from one step to a later one: the dense weights, and the
rows of tables that have changed. Its files are those of a delta with no optimizer state. It becomes
real when its manifest, NUMBER.json, is written. The numbers count from 1 with no gap, so a server
finds the next without listing the folder.
"""

import dataclasses
import os
import re
from collections.abc import Sequence

from trainer import storage
from trainer.errors import ConfigError
from trainer.run.directory import RunDir

FOLDER = "updates"
_MANIFEST = re.compile(r"(\d+)\.json")
# There once a gate has held a later export.
_HELD = "held.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update:
    """An update's manifest.

    `digest` is of its own files, and `checkpoint` of the checkpoint or delta of its step. `parent`
    is the `digest` of the update before it, or for the first that of the export's checkpoint.
    """

    number: int
    step: int
    digest: int
    parent: int
    checkpoint: int
    files: Sequence[str]


class UpdateLog:
    def __init__(self, run_dir: RunDir, version: int | str) -> None:
        self.folder = run_dir.join(FOLDER, str(version))

    def prefix(self, number: int) -> str:
        """Of an update's tensors."""
        return os.path.join(self.folder, str(number))

    def read(self, number: int) -> Update | None:
        """Gives None if there is no such update. A manifest that is damaged raises ConfigError."""
        path = f"{self.prefix(number)}.json"
        if not storage.exists(path):
            return None
        try:
            return Update(**storage.read_json(path, patient=False))
        except TypeError:
            raise ConfigError(f"{path} is damaged.") from None

    def newest(self) -> Update | None:
        """Raises ConfigError if a server could not reach it."""
        numbers = self._numbers()
        if numbers != list(range(1, len(numbers) + 1)):
            raise ConfigError(f"{self.folder} has lost an update.")
        return self.read(len(numbers))

    def add(self, update: Update) -> None:
        storage.write_json(f"{self.prefix(update.number)}.json", dataclasses.asdict(update))

    def hold(self, step: int) -> None:
        """Ends the log, because a gate has held the export of this step."""
        if not self.is_held:
            storage.write_json(os.path.join(self.folder, _HELD), step)

    @property
    def is_held(self) -> bool:
        return storage.exists(os.path.join(self.folder, _HELD))

    def files_after(self, step: int) -> list[str]:
        """The paths of all that is later than a step. The manifests come first, and in order."""
        manifests: list[str] = []
        tensors: list[str] = []
        for number in self._numbers():
            saved = storage.read_json(f"{self.prefix(number)}.json", patient=False)
            if manifests or not saved or saved["step"] > step:
                manifests.append(f"{number}.json")
                tensors += saved["files"] if saved else []
        if (storage.read_json(os.path.join(self.folder, _HELD)) or 0) > step:
            manifests.append(_HELD)
        return [os.path.join(self.folder, name) for name in (*manifests, *tensors)]

    def _numbers(self) -> list[int]:
        found = map(_MANIFEST.fullmatch, storage.listdir(self.folder))
        return sorted(int(match[1]) for match in found if match)


def logs(run_dir: RunDir) -> dict[int, UpdateLog]:
    """By the version of the export that each follows."""
    versions = filter(str.isdecimal, storage.listdir(run_dir.join(FOLDER)))
    return {int(version): UpdateLog(run_dir, version) for version in versions}


def prune(run_dir: RunDir, kept: Sequence[int]) -> None:
    """Removes the updates of all but these versions."""
    for version, log in logs(run_dir).items():
        if version not in kept:
            storage.remove(log.folder)
