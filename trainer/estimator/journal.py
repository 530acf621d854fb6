"""What a program has done so far in a model_dir, so that after a kill it can start from its top.

A program may call `train` many times. Until it exits, the journal has each call's goal, and what
`evaluate` and the exports returned in between. A restart is given those, and trains only the rest.
"""

import base64
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Self, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from trainer import storage
from trainer.run.directory import RunDir
from trainer.sources.growing import Json

# A call's `steps` and `max_steps`.
Asked: TypeAlias = Sequence[int | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """One call of `train`. No other call in its model_dir has had its `serial`."""

    asked: Asked
    serial: int
    start: int
    goal: int
    end: int | None = None  # once it has finished


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entries:
    """The journal's contents. `calls` are by their place among all of the program's, in any folder.

    The `recent` and the `lasting` steps are of the checkpoints that programs have asked to keep.
    """

    command: Sequence[str] = ()
    launch: str = ""
    is_open: bool = False
    begun: int = 0
    serial: int = 0
    calls: Mapping[int, Call] = dataclasses.field(default_factory=dict)
    results: Mapping[str, Json] = dataclasses.field(default_factory=dict)
    recent: Sequence[int] = ()
    lasting: Sequence[int] = ()
    lasting_since: float = 0.0

    def call(self, index: int, asked: Asked) -> Call | None:
        found = self.calls.get(index)
        return found if found and list(found.asked) == list(asked) else None

    def is_continued_by(self, command: Sequence[str], launch: str) -> bool:
        """A launcher may restart a master that was killed just as it exited."""
        is_unfinished = self.is_open or bool(launch and launch == self.launch)
        return is_unfinished and list(self.command) == list(command)

    def anew(self, command: Sequence[str], launch: str) -> Self:
        nothing = {"is_open": False, "begun": 0, "calls": {}, "results": {}}
        return dataclasses.replace(self, command=command, launch=launch, **nothing)  # type: ignore[arg-type]


class Journal:
    """One model_dir's journal. Only the master changes `entries`, and writes them."""

    def __init__(self, run_dir: RunDir) -> None:
        self.run_dir = run_dir
        self._file = storage.JsonFile(run_dir.join("state", "program.json"))
        self.entries = self.read()

    @property
    def age(self) -> float:
        return storage.age(self._file.path) if storage.exists(self._file.path) else np.inf

    def read(self) -> Entries:
        saved = self._file.read() or {}
        calls = {int(index): Call(**call) for index, call in saved.get("calls", {}).items()}
        return Entries(**{**saved, "calls": calls})

    def write(self, **changes: object) -> None:
        self.entries = dataclasses.replace(self.entries, **changes)  # type: ignore[arg-type]
        with storage.writing(self.run_dir.path):
            self._file.write(dataclasses.asdict(self.entries))

    def keep(self, step: int, most: int | None, hours: float) -> None:
        """Adds a checkpoint. Besides the newest so many, one stays for each so many `hours`."""
        entries, now = self.entries, time.time()
        recent = [*(each for each in entries.recent if each < step), step]
        lasting, since = [*entries.lasting], entries.lasting_since or now
        if now - since >= hours * 3600:
            lasting, since = [*lasting, step], now
        self.write(recent=recent[-(most or 0) :], lasting=lasting, lasting_since=since)


def encoded(result: object) -> Json:
    """What `evaluate` or an export returns, as JSON."""
    if isinstance(result, Mapping):
        return {"dict": {name: encoded(value) for name, value in result.items()}}
    if isinstance(result, list | tuple):
        return {type(result).__name__: [*map(encoded, result)]}
    if result is None or isinstance(result, str):
        return result
    return {"tensor": base64.b64encode(tf.make_tensor_proto(result).SerializeToString()).decode()}


def decoded(saved: Json) -> object:
    match saved:
        case {"dict": Mapping() as values}:
            return {name: decoded(value) for name, value in values.items()}
        case {"list": list() as values}:
            return [*map(decoded, values)]
        case {"tuple": list() as values}:
            return (*map(decoded, values),)
        case {"tensor": str() as text}:
            return tf.make_ndarray(TensorProto.FromString(base64.b64decode(text)))[()]
    return saved
