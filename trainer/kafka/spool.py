"""Keeps a few stretches of a topic as local files of JSON lines, which a table can read."""

import dataclasses
import os
import threading
from collections.abc import Collection, Sequence
from typing import TypeAlias

from trainer.kafka.topic import Offsets, Topic
from trainer.sources import files as data_files
from trainer.sources.files import File
from trainer.sources.tables import json_lines
from trainer.sources.tables.quoting import MAX_ROW_BYTES
from trainer.storage import staging

# A message's partition and offset.
Place: TypeAlias = tuple[int, int]
_KEPT_FILES = 4


@dataclasses.dataclass(frozen=True)
class Messages:
    """The JSON objects in a stretch, each as a line, and why each other message is none."""

    lines: dict[Place, bytes]
    malformed: dict[Place, str]

    @classmethod
    def fetch(cls, topic: Topic, offsets: Offsets, labels: Sequence[str]) -> "Messages":
        found = cls({}, {})
        for partition, offset, value in topic.messages(offsets):
            # One with no value is a tombstone, which tells compaction to drop its key.
            if value is not None:
                try:
                    found.lines[partition, offset] = _as_line(value, labels)
                except ValueError as error:
                    found.malformed[partition, offset] = str(error).partition(". ")[0]
        return found


def _as_line(value: bytes, labels: Sequence[str]) -> bytes:
    if len(value) > MAX_ROW_BYTES // 2:
        raise ValueError(f"it has over {MAX_ROW_BYTES // 2:,} bytes")
    row = json_lines.parse(value.decode("utf-8-sig"))
    # A dot may lead into an object.
    if labels and all(row.get(name, row.get(name.split(".")[0])) is None for name in labels):
        raise ValueError(f"it has no {labels[0]!r}")
    # In JSON, a line can end only between values.
    return value.removeprefix(b"\xef\xbb\xbf").replace(b"\n", b" ").replace(b"\r", b" ")


class Spool:
    """The files that were used last, each by a `key` for its messages."""

    def __init__(self) -> None:
        self._files: dict[str, File] = {}
        self._lock = threading.Lock()

    def get(self, key: str) -> File | None:
        with self._lock:
            if key in self._files:
                self._files[key] = self._files.pop(key)
            return self._files.get(key)

    def put(self, key: str, name: str, lines: Collection[bytes]) -> File:
        folder, name = staging.new_folder(), f"{name[-200:]}.jsonl"
        staging.write(os.path.join(folder, name), b"\n".join([*lines, b""]))
        with self._lock:
            file = self._files[key] = data_files.at(folder, name)
            while len(self._files) > _KEPT_FILES:
                staging.discard(os.path.dirname(self._files.pop(next(iter(self._files))).path))
        return file
