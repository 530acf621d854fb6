"""Lists a folder's checkpoints, without TensorFlow.

A checkpoint's files may appear in any order. It becomes real when its *manifest*, a small JSON file
that names them, is written last. Files without a manifest were never finished.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from trainer import storage

MANIFEST_SUFFIX = ".json"
FILE = re.compile(r"model\.(ckpt|delta)-(\d+)\.(index|json|data-\d+-of-\d+)")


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

    def subfolder(self, name: str) -> Self:
        return type(self)(os.path.join(self.folder, name))

    def on_disk(self) -> dict[Stem, list[str]]:
        """The names of the files that each checkpoint has just now, finished or not."""
        found: dict[Stem, list[str]] = {}
        for match in filter(None, map(FILE.fullmatch, storage.listdir(self.folder))):
            found.setdefault(Stem(int(match[2]), match[1] == "ckpt"), []).append(match[0])
        return found

    def finished(self) -> list[Stem]:
        """The checkpoints that have a manifest, oldest first."""
        found = self.on_disk()
        return sorted(stem for stem in found if f"{stem}{MANIFEST_SUFFIX}" in found[stem])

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
        return os.path.join(self.folder, str(stem))
