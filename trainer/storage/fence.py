"""Stops a process that has been replaced from writing in a run's directory.

A process owns a scratch folder, and its successor takes that away. Files are put in place and
removed by way of that folder, so even a process that froze just before a write cannot finish it.
S3 cannot rename, so there a write names the version that it replaces: see `S3FileSystem.write`.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator

from trainer.storage.file_systems import is_local

_standing: list["Fence"] = []


@dataclasses.dataclass(frozen=True)
class Fence:
    """Guards all below `root` for one process. Its `check` raises once `scratch` is gone.

    Files can be renamed between `scratch` and the `near` folders, which share its file system.
    """

    root: str
    scratch: str
    near: tuple[str, ...]
    check: Callable[[], None]

    @contextlib.contextmanager
    def standing(self) -> Iterator[None]:
        """Applies the fence to every change that this process makes during the block."""
        _standing.append(self)
        try:
            yield
        finally:
            _standing.remove(self)


def guards(path: str) -> bool:
    return any(path.startswith(os.path.join(fence.root, "")) for fence in _standing)


def check(path: str) -> None:
    """Raises if this process may no longer change `path`."""
    scratch_for(path)


def scratch_for(path: str) -> str | None:
    """Checks likewise, and returns the folder by way of which to change `path`, if it has one."""
    for fence in reversed(_standing):
        if path.startswith(os.path.join(fence.root, "")):
            fence.check()
            is_near = os.path.dirname(path) in fence.near and is_local(path)
            return fence.scratch if is_near else None
    return None
