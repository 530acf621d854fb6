"""The layout of a run's directory, and its format version."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import itertools
import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence

from trainer import storage
from trainer.checkpoints import manifests
from trainer.errors import ConfigError
from trainer.result import Result
from trainer.run.parts import PartList, PartRecord, Standing
from trainer.schema import KeyForm, Schema
from trainer.storage import JsonFile

FORMAT = 3
_PAGE_PARTS = 64
_OWN_FILES = re.compile(
    f"checkpoint|{manifests.FILE.pattern}"
    r"|events\.out\.tfevents\..*\.trainer"
    r"|config\.gin|result\.json|eval|export|updates|best|released|restore_points|damaged"
    r"|timelines|\.saving-.*"
)
_FOREIGN_CHECKPOINT = re.compile(r"checkpoint|model\.ckpt-[1-9]\d*\.index")


class StateFile(enum.Enum):
    """The JSON files in state/."""

    RUN = "run"  # the RunRecord
    BEGINNING = "beginning"  # there while the checkpoint of step 0 is written
    DATA_START = "data-start"  # where the source begins, until the run has a part
    FOLDERS = "folders"  # where the config's modules and relative paths were found
    GENERATION = "generation"
    OPENING = "opening"  # the generation that the master last began to build
    PROGRESS = "progress"
    ORIGIN = "origin"  # the command that last started the run over
    FINISHED = "finished"
    STOPPING = "stopping"
    FAILURE = "failure"
    ALERTS = "alerts"  # what gates have done, until a job has exited with 3 for it
    SWITCH = "switch"  # there while a change or a rollback is carried out

    @property
    def file_name(self) -> str:
        return f"{self.value}.json"

    @property
    def relative_path(self) -> str:
        return os.path.join("state", self.file_name)


class StateFolder(enum.Enum):
    """The folders in state/, each of which has a JSON file for each key."""

    TASKS = "tasks"  # heartbeats, by task
    EVALUATIONS = "evaluations"  # by step
    PARTS = "parts"  # by page, so that a new part rewrites little of a long history


# Either of these shows that a run has begun.
_SIGNS_OF_A_RUN = {StateFile.RUN.file_name, StateFile.GENERATION.file_name}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What a run fixes when it begins, and keeps until its user accepts a change."""

    schema: Schema
    seed: int
    # What its first values came from, in each of the ways to say so. None if that is not known.
    warm_start: Sequence[str] | None = None
    # What the rows of a built-in model's variables stand for, and what each keyed table's keys are
    # made of. None if that is not known.
    blocks: Mapping[str, Sequence[tuple[str, int]]] | None = None
    key_forms: Mapping[str, KeyForm] | None = None

    @functools.cached_property
    def digest(self) -> str:
        facts = [self.schema.to_json(), self.seed]
        return hashlib.blake2b(json.dumps(facts).encode(), digest_size=8).hexdigest()


class RunDir:
    """The files of a run in the current format. Open one with `migrations.open_run`."""

    def __init__(self, path: str) -> None:
        # Parameter servers open this path too, from working directories of their own.
        self.path = os.path.abspath(path) if storage.is_local(path) else path.rstrip("/")
        self.result_file = JsonFile(self.join("result.json"))
        self.config_path = self.join("config.gin")
        self.export_root = self.join("export")

    def join(self, *parts: str) -> str:
        return os.path.join(self.path, *parts)

    def state(self, file: StateFile) -> JsonFile:
        return JsonFile(self.join(file.relative_path))

    def entry(self, folder: StateFolder, key: object) -> JsonFile:
        return JsonFile(self.join("state", folder.value, f"{key}.json"))

    def keys(self, folder: StateFolder) -> list[str]:
        names = storage.listdir(self.join("state", folder.value))
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def task_path(self, *name: str) -> str:
        """A path in state/tasks/, where tasks keep their heartbeats, locks and scratch folders."""
        return self.join("state", StateFolder.TASKS.value, *name)

    def manifests(self) -> manifests.Manifests:
        return manifests.Manifests(self.path)

    def record(self) -> RunRecord | None:
        """Reads what the run fixed when it began. Returns None if no run has begun here."""
        saved = self.state(StateFile.RUN).read()
        if saved is None:
            self._check_unused()
            return None
        self.check_format()
        blocks, forms = saved.get("blocks"), saved.get("key_forms")
        return RunRecord(
            schema=Schema.from_json(saved["schema"]),
            seed=saved["seed"],
            warm_start=saved.get("warm_start"),
            blocks=blocks and {name: [*map(tuple, pairs)] for name, pairs in blocks.items()},
            key_forms=forms and {name: KeyForm(*form) for name, form in forms.items()},
        )

    def parts(self, at_least: int = 1) -> list[PartRecord]:
        """Reads the parts that are in line, and waits for a cache that shows too few."""
        return PartList(self.stored_parts(at_least)).line

    def stored_parts(self, at_least: int = 0) -> list[PartRecord]:
        """Reads every part's record, once `at_least` so many are in line."""
        for _ in storage.pauses(storage.STALE_SECS):
            parts: list[PartRecord] = []
            for page in itertools.count():
                parts += map(PartRecord.from_json, self.entry(StateFolder.PARTS, page).read() or ())
                if len(parts) < (page + 1) * _PAGE_PARTS:
                    break
            in_line = sum(part.standing is Standing.IN_LINE for part in parts)
            if in_line >= at_least and str(page + 1) not in self.keys(StateFolder.PARTS):
                return parts
        raise self._damaged(self.entry(StateFolder.PARTS, page))

    def must_begin_again(self) -> bool:
        """Whether a rollback has undone the run's first part, from which its schema came."""
        return bool((self.state(StateFile.BEGINNING).read() or {}).get("again"))

    def check_format(self) -> int:
        found = (self.state(StateFile.RUN).read() or {}).get("format", FORMAT)
        if found not in range(1, FORMAT + 1):
            raise ConfigError(
                f"{self.path} has format {found}, and this trainer reads formats up to {FORMAT}. "
                "Upgrade the trainer."
            )
        return int(found)

    def write_record(self, record: RunRecord) -> None:
        """Writes the file that makes a run, or upgrades its format. Write the parts first."""
        facts = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        facts["schema"] = record.schema.to_json()
        self.state(StateFile.RUN).write({"format": FORMAT, **facts})

    def write_parts(self, parts: Sequence[PartRecord], written: Sequence[PartRecord]) -> None:
        """Writes the pages that differ from those `written`. Any that are dropped go first."""
        starts = range(0, max(len(parts), len(written)), _PAGE_PARTS)
        for start in reversed(starts) if len(parts) < len(written) else starts:
            file = self.entry(StateFolder.PARTS, start // _PAGE_PARTS)
            page = parts[start : start + _PAGE_PARTS]
            if not page:
                file.remove()
            elif page != written[start : start + _PAGE_PARTS]:
                file.write([part.to_json() for part in page])

    def saved_step(self) -> int:
        """The step of the newest checkpoint or delta, whether or not it is damaged."""
        return self.manifests().newest_step()

    def require_record(self) -> RunRecord:
        storage.check_scheme(self.path)
        record = self.record()
        if record:
            return record
        raise ConfigError(f"{self.path} holds no run. Give the --train_dir of one that has begun.")

    def result(self) -> Result | None:
        saved = self.result_file.read()
        return Result.from_json(saved) if saved else None

    def chosen(self) -> str:
        """Names the checkpoint that the run's result and export are about."""
        result = self.result()
        return "best" if result and result.chosen_step is not None else "latest"

    def final_result(self) -> Result | None:
        """A job that follows its data also has a result while it runs."""
        return self.result() if self.state(StateFile.FINISHED).read() else None

    def prune_exports(self, keep: int | None) -> None:
        for folder in self.exports()[:-keep] if keep else ():
            # Without this file it is no export, whenever the rest goes.
            storage.remove(os.path.join(folder, "saved_model.pb"))
            storage.remove(folder)

    def exports(self) -> list[str]:
        """The complete exports, oldest first."""
        return list(self.newest_exports())[::-1]

    def newest_export(self) -> str | None:
        return next(self.newest_exports(), None)

    def newest_exports(self) -> Iterator[str]:
        """Yields the complete exports, newest first. One that is forbidden is not passed over."""
        try:
            numbers = filter(str.isdecimal, storage.listdir(self.export_root))
            for folder in (
                os.path.join(self.export_root, n) for n in sorted(numbers, key=int)[::-1]
            ):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    storage.require_status(os.path.join(folder, "saved_model.pb"))
                    yield folder
        except PermissionError as error:
            raise ConfigError(
                f"Cannot read {error.filename or self.export_root}. Let this user read the run."
            ) from None

    def set_aside(self) -> str | None:
        """Moves what a run wrote into a new folder, which it returns. Live tasks' files stay."""
        state = [
            name for name in storage.listdir(self.join("state")) if name != StateFolder.TASKS.value
        ]
        if not _SIGNS_OF_A_RUN & set(state):
            self._check_unused()
            return None
        names = [name for name in storage.listdir(self.path) if _OWN_FILES.fullmatch(name)]
        target = self.join(self.unused_previous())
        storage.makedirs(os.path.join(target, "state"))
        # The record goes last, so a move that is cut short leaves a run that is still known.
        state.sort(key=lambda name: name == StateFile.RUN.file_name)
        for name in [*names, *(os.path.join("state", name) for name in state)]:
            storage.rename(self.join(name), os.path.join(target, name))
        return target

    def unused_previous(self) -> str:
        """Names a new folder in previous/, relative to the run's."""
        stamp = time.strftime("%Y%m%d-%H%M%S")
        earlier = [name for name in storage.listdir(self.join("previous")) if stamp in name]
        return os.path.join("previous", f"{stamp}-{len(earlier)}" if earlier else stamp)

    def _damaged(self, file: JsonFile) -> ConfigError:
        return ConfigError(
            f"{file.path} is damaged or missing. Restore it from a backup, or use "
            "another --train_dir with Trainer.warm_start set to this one."
        )

    def _check_unused(self) -> None:
        names = storage.listdir(self.path)
        state = storage.listdir(self.join("state"))
        if _SIGNS_OF_A_RUN & set(state):
            raise self._damaged(self.state(StateFile.RUN))
        # A run that was killed while it began leaves only the checkpoint of step 0.
        foreign = [name for name in names if _FOREIGN_CHECKPOINT.fullmatch(name)]
        if foreign and not (foreign == ["checkpoint"] and StateFile.BEGINNING.file_name in state):
            raise ConfigError(
                f"{self.path} holds checkpoints that this trainer did not write. Use another "
                "--train_dir, with Trainer.warm_start set to this one to start from them."
            )
