"""Lists a folder's checkpoints, without TensorFlow.

A checkpoint's files may appear in any order. It becomes real when its *manifest*, a small JSON file
that names them, is written last. Files without a manifest were never finished.

A folder may also hold *inherited* checkpoints, which another program wrote under the same names.
The file inherited-STEP marks all up to that step as such, and they are never listed or touched. The
run's own checkpoint of that step is named model.start-STEP.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from trainer import storage

MANIFEST_SUFFIX = ".json"
FILE = re.compile(r"model\.(ckpt|delta|start)-(\d+)\.(index|json|meta|data-\d+-of-\d+)")
_INHERITED = "inherited-"


class Stem(NamedTuple):
    """What a checkpoint's files are named after. The greater is the better to resume from."""

    step: int
    is_ordinary: bool = True

    def __str__(self) -> str:
        return f"model.{'ckpt' if self.is_ordinary else 'delta'}-{self.step}"


class Manifests:
    """The checkpoints and deltas in one folder."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._inherited: int | None = None

    def subfolder(self, name: str) -> Self:
        return type(self)(os.path.join(self.folder, name))

    def on_disk(self) -> dict[Stem, list[str]]:
        """The names of the files that each checkpoint has just now, finished or not."""
        found: dict[Stem, list[str]] = {}
        names = storage.listdir(self.folder)
        self._inherited = inherited = _inherited_step(names)
        for match in filter(None, map(FILE.fullmatch, names)):
            stem = Stem(int(match[2]), match[1] != "delta")
            if stem.step >= inherited and match[0].startswith(f"{self.name(stem)}."):
                found.setdefault(stem, []).append(match[0])
        return found

    def finished(self) -> list[Stem]:
        """The checkpoints that have a manifest, oldest first."""
        found = self.on_disk()
        return sorted(stem for stem in found if self.name(stem) + MANIFEST_SUFFIX in found[stem])

    def newest_step(self) -> int:
        """The step of the newest checkpoint or delta, whether or not it is damaged."""
        return max((stem.step for stem in self.finished()), default=0)

    def read(self, stem: Stem) -> list[str] | None:
        """The names of a checkpoint's files. None if it has no manifest."""
        manifest = storage.read_json(self.prefix(stem) + MANIFEST_SUFFIX)
        return manifest.get("files") if isinstance(manifest, dict) else None

    def write(self, stem: Stem, files: Sequence[str]) -> None:
        storage.write_json(self.prefix(stem) + MANIFEST_SUFFIX, {"files": files})

    def prefix(self, stem: Stem) -> str:
        return os.path.join(self.folder, self.name(stem))

    def name(self, stem: Stem) -> str:
        if self._inherited is None:
            self._inherited = _inherited_step(storage.listdir(self.folder))
        return f"model.start-{stem.step}" if stem == Stem(self._inherited) else str(stem)

    def inherit(self, step: int) -> None:
        """Leaves alone every checkpoint up to a step, from now on."""
        storage.write_text(os.path.join(self.folder, f"{_INHERITED}{step}"), "")
        self._inherited = step


def _inherited_step(names: Sequence[str]) -> int:
    steps = (name.removeprefix(_INHERITED) for name in names if name.startswith(_INHERITED))
    return max(map(int, filter(str.isdecimal, steps)), default=-1)
