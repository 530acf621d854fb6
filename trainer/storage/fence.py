"""Stops a process that has been replaced from writing in a run's directory.

A process owns a scratch folder, and its successor takes that away. Files are put in place and
removed by way of that folder, so even a process that froze just before a write cannot finish it.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator

from trainer.storage import file_systems

_standing: list["Fence"] = []


@dataclasses.dataclass(frozen=True)
class Fence:
    """`check` raises once `scratch` is gone. The `near` folders are on the same file system."""

    root: str
    scratch: str
    near: tuple[str, ...]
    check: Callable[[], None]

    @contextlib.contextmanager
    def standing(self) -> Iterator[None]:
        _standing.append(self)
        try:
            yield
        finally:
            _standing.remove(self)


def passage(path: str) -> str | None:
    """Raises unless this process may change `path`. Gives any folder that the change must pass."""
    for fence in reversed(_standing):
        if path.startswith(os.path.join(fence.root, "")):
            fence.check()
            is_near = os.path.dirname(path) in fence.near and file_systems.is_local(path)
            return fence.scratch if is_near else None
    return None
