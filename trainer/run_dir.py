"""The layout of a run's directory, and its format version."""

import dataclasses
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from trainer import storage
from trainer.errors import ConfigError
from trainer.result import Result
from trainer.schema import Schema

FORMAT = 1
_OWN_FILES = re.compile(
    r"checkpoint|model\.ckpt-\d+\.(index|data-\d+-of-\d+)|events\.out\.tfevents\..*\.trainer"
    r"|config\.gin|result\.json|eval|export|best|damaged|timelines|\.saving-.*"
)
_FOREIGN_CHECKPOINT = re.compile(r"checkpoint|model\.ckpt-[1-9]\d*\.index")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """What a run fixes when it begins. Its data position means nothing without these."""

    schema: Schema
    rows: int
    seed: int
    locality: Mapping[str, Any] | None


class RunDir:
    def __init__(self, path: str) -> None:
        # Parameter servers open this path too, from working directories of their own.
        self.path = os.path.abspath(path) if storage.is_local(path) else path.rstrip("/")

    def join(self, *parts: str) -> str:
        return os.path.join(self.path, *parts)

    def read(self, name: str) -> Any:
        """The value of a file in state/, or None."""
        return storage.read_json(self.join("state", name + ".json"))

    def write(self, name: str, value: Any, *, durable: bool = True) -> None:
        storage.write_json(self.join("state", name + ".json"), value, durable=durable)

    def remove(self, name: str) -> None:
        storage.remove(self.join("state", name + ".json"))

    def record(self) -> Record | None:
        """None for a directory in which no run has begun."""
        saved = self.read("run")
        if saved is None:
            self._check_unused()
            return None
        self.check_format()
        schema = Schema.from_json(saved["schema"])
        return Record(schema=schema, **{key: saved[key] for key in ("rows", "seed", "locality")})

    def check_format(self) -> None:
        if (found := (self.read("run") or {}).get("format", FORMAT)) != FORMAT:
            raise ConfigError(
                f"{self.path} has format {found}, and this trainer reads format {FORMAT}. "
                "Upgrade the trainer."
            )

    def begin(self, record: Record) -> None:
        self.write("run", {"format": FORMAT, **vars(record), "schema": record.schema.to_json()})

    def require_record(self) -> Record:
        storage.check_scheme(self.path)
        if record := self.record():
            return record
        raise ConfigError(f"{self.path} holds no run. Give the --train_dir of one that has begun.")

    def result(self) -> Result | None:
        saved = storage.read_json(self.join("result.json"))
        return Result._from_json(saved) if saved else None

    def exports(self) -> list[str]:
        """The complete exports, oldest first."""
        numbers = sorted(
            (n for n in storage.listdir(self.join("export")) if n.isdecimal()), key=int
        )
        folders = (self.join("export", number) for number in numbers)
        return [f for f in folders if storage.exists(os.path.join(f, "saved_model.pb"))]

    def set_aside(self) -> str | None:
        """Moves what a run wrote into a new folder, which it returns. Live tasks' files stay."""
        state = [name for name in storage.listdir(self.join("state")) if name != "tasks"]
        if not {"run.json", "generation.json"} & set(state):
            self._check_unused()
            return None
        names = [name for name in storage.listdir(self.path) if _OWN_FILES.fullmatch(name)]
        stamp = time.strftime("%Y%m%d-%H%M%S")
        earlier = [name for name in storage.listdir(self.join("previous")) if stamp in name]
        target = self.join("previous", f"{stamp}-{len(earlier)}" if earlier else stamp)
        storage.makedirs(os.path.join(target, "state"))
        # The record goes last, so a move that is cut short leaves a run that is still known.
        state.sort(key=lambda name: name == "run.json")
        for name in [*names, *(os.path.join("state", name) for name in state)]:
            storage.rename(self.join(name), os.path.join(target, name))
        return target

    def _check_unused(self) -> None:
        names = storage.listdir(self.path)
        state = storage.listdir(self.join("state"))
        if "run.json" in state or "generation.json" in state:
            raise ConfigError(
                f"{self.join('state', 'run.json')} is damaged or missing. Restore it from a "
                "backup, or use another --train_dir with Trainer.warm_start set to this one."
            )
        # A run that was killed while it began leaves only the checkpoint of step 0.
        foreign = [name for name in names if _FOREIGN_CHECKPOINT.fullmatch(name)]
        if foreign and not (foreign == ["checkpoint"] and "beginning.json" in state):
            raise ConfigError(
                f"{self.path} holds checkpoints that this trainer did not write. Use another "
                "--train_dir, with Trainer.warm_start set to this one to start from them."
            )
