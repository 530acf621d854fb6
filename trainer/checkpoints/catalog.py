"""Which checkpoints a folder has, and which of them can be trusted."""

import dataclasses
import errno
import itertools
import logging
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from trainer.base import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints import bundle
from trainer.checkpoints.bundle import TensorInfo
from trainer.checkpoints.keyed import describe_keyed, is_keyed
from trainer.errors import ConfigError, TrainerError
from trainer.pipeline.plan import Position

_log = logging.getLogger(__name__)
_FILE = re.compile(r"model\.ckpt-(\d+)\.(.+)")
_STEP, _POSITION, _PART, _COUNT = BOOKKEEPING = (
    "global_step",
    "trainer/position",  # the frontier, and then each gap's start and stop
    "trainer/part",  # its number, and the examples before it. Format 1 lacks this
    "trainer/tensors",  # how many, because a reader silently skips a damaged block of the index
)
# Followed by a variable's name: the step at which its slots began, on weights trained before.
SLOTS_BEGAN = "trainer/slots_began/"
_NO_DAMAGE = (TrainerError, MemoryError, tf.errors.ResourceExhaustedError)


class Damaged(ConfigError):
    """A checkpoint's files could be read, and were found wrong or incomplete."""


def bookkeeping(position: Position, variables: int) -> list[bundle.Entry]:
    """The trainer's own entries in a checkpoint that has `variables` other tensors."""
    places = [position.frontier, *(edge for gap in position.gaps for edge in gap)]
    part, count = [position.part, position.earlier], variables + len(BOOKKEEPING)
    values: tuple[int | list[int], ...] = (position.step, places, part, count)
    return list(map(bundle.number, BOOKKEEPING, values))


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    prefix: str
    position: Position
    tensors: Mapping[str, TensorInfo]
    slots_began: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def check_fits(self, specs: Sequence[TensorInfo]) -> None:
        wanted = {spec.name: spec.describe() for spec in specs}
        saved = {
            name: describe_keyed(tensor) if is_keyed(name, self.tensors) else tensor.describe()
            for name, tensor in self.tensors.items()
            if name in wanted or not self._is_state(name)
        }
        differences = [
            f"{name} is {saved.get(name, 'absent')} in the checkpoint and "
            f"{wanted.get(name, 'absent')} in the model"
            for name in sorted(saved.keys() | wanted.keys())
            if saved.get(name) != wanted.get(name)
        ]
        if differences:
            raise ConfigError(
                f"The model differs from the one in {self.prefix}: {'; '.join(differences)}. "
                "Restore the model's settings, or use another --train_dir or --start_new_model. "
                "Trainer.warm_start can carry the variables that match into a new run."
            )

    def _is_state(self, name: str) -> bool:
        """Whether a tensor is the trainer's own, or an optimizer's slot."""
        is_own = name == _STEP or name.startswith("trainer/")
        return is_own or name.rpartition("/")[0] in self.tensors


class Catalog:
    """The files are the truth. The `checkpoint` file is written for other tools, and never read."""

    def __init__(self, folder: str, config: ConfigProto) -> None:
        self.folder = folder
        self.config = config
        self._verified: dict[int, Checkpoint] = {}
        self._damaged: dict[int, Damaged] = {}
        self._warned: set[int] = set()

    def prefix(self, step: int) -> str:
        return os.path.join(self.folder, f"model.ckpt-{step}")

    def steps(self) -> list[int]:
        """The steps of the checkpoints that were completed, oldest first."""
        return sorted(step for step, kind, _ in self._files() if kind == "index")

    def age(self, step: int) -> float:
        """The seconds since the first of a checkpoint's files was written."""
        paths = [os.path.join(self.folder, name) for name in self.files(step)]
        return storage.age(*paths) if paths else math.inf

    def files(self, step: int) -> list[str]:
        """The names of a checkpoint's files, the index last."""
        return [name for found, _, name in self._files() if found == step]

    def open(self, step: int, *, verify: bool = True) -> Checkpoint:
        if step in self._verified:
            return self._verified[step]
        try:
            return self._read(step, verify)
        except _NO_DAMAGE:
            raise
        except Exception:  # Whatever the cause, TensorFlow's reader may raise anything.
            self._read_plainly(step)
        # The files can be read, so an error that comes again and again is in their contents.
        for _ in storage.pauses(storage.STALE_SECS):
            try:
                return storage.retried(self.folder, lambda: self._read(step, verify))
            except _NO_DAMAGE:
                raise
            except Exception as error:
                cause = str(getattr(error, "message", error)).splitlines() or [repr(error)]
        raise Damaged(f"{self.prefix(step)} is damaged or incomplete ({cause[0]}).")

    def _read_plainly(self, step: int) -> None:
        for path in (os.path.join(self.folder, name) for name in self.files(step)):
            try:
                for start in itertools.count(0, bundle.SLICE_BYTES):
                    if not storage.read_bytes(path, start, bundle.SLICE_BYTES):
                        break
            except FileNotFoundError:
                pass
            except OSError as error:
                raise ConfigError(
                    f"Cannot read {path}: {error.strerror or error}. Let this user read it."
                ) from None

    def _read(self, step: int, verify: bool) -> Checkpoint:
        try:
            return self._parse(step, verify)
        except tf.errors.OpError as error:
            if any(words in error.message for words in storage.PASSING_WORDS):
                raise OSError(errno.EIO, error.message) from None
            raise

    def _parse(self, step: int, verify: bool) -> Checkpoint:
        reader = bundle.Reader(self.prefix(step), self.config)
        if reader.get(_COUNT) != len(reader.tensors) or reader.get(_STEP) != step:
            raise ValueError("its index does not match its contents")
        frontier, *edges = reader.get(_POSITION).tolist()
        gaps = tuple(zip(edges[::2], edges[1::2], strict=True))
        began = {
            name.removeprefix(SLOTS_BEGAN): int(reader.get(name))
            for name in reader.tensors
            if name.startswith(SLOTS_BEGAN)
        }
        part = reader.get(_PART).tolist() if _PART in reader.tensors else ()
        position = Position(step, frontier, gaps, *part)
        checkpoint = Checkpoint(reader.prefix, position, reader.tensors, began)
        if verify:
            for tensor in reader.tensors.values():
                for rows in tensor.slices():
                    reader.read(rows)
            self._verified = {step: checkpoint}
        return checkpoint

    def require_newest(self) -> Checkpoint:
        """The newest checkpoint that reads whole."""
        for step in sorted({step for step, _, _ in self._files()}, reverse=True):
            if step in self._damaged:
                continue
            try:
                checkpoint = self.open(step)
            except Damaged as error:
                self._damaged[step] = error
                continue
            if not step and max(self.steps()):
                # Going back from a completed checkpoint to the first values is a fresh start.
                break
            for later in self._damaged.keys() - self._warned:
                _log.warning("%s Using the checkpoint of step %d.", self._damaged[later], step)
            self._warned.update(self._damaged)
            return checkpoint
        problems = " ".join(map(str, self._damaged.values())) or "All are gone."
        raise ConfigError(
            f"{self.folder} has no usable checkpoint. {problems} "
            "Restore the files from a backup, or start over with --start_new_model."
        )

    def choose(self, which: str | int) -> Checkpoint:
        """The checkpoint that a user names: "latest", "best" or a step."""
        if which == "latest":
            return self.require_newest()
        catalog = self
        if which == "best":
            catalog = Catalog(os.path.join(self.folder, "best"), self.config)
            best = storage.read_json(os.path.join(catalog.folder, "metrics.json"))
            if not best:
                raise ConfigError(f"{self.folder} has no best checkpoint. Set Trainer.keep_best.")
            which = best["step"]
        if not str(which).isdecimal() or int(which) not in catalog.steps():
            raise ConfigError(
                f"The checkpoint is {which!r}. Give latest, best, or one of the steps "
                f"{catalog.steps()}."
            )
        try:
            return catalog.open(int(which))
        except Damaged as error:
            raise ConfigError(f"{error} Use another.") from None

    def tidy(self) -> None:
        """Sets aside the checkpoints that were found damaged, and clears abandoned drafts."""
        for found, _, name in self._files():
            if found in self._damaged:
                storage.makedirs(os.path.join(self.folder, "damaged"))
                storage.rename(
                    os.path.join(self.folder, name), os.path.join(self.folder, "damaged", name)
                )
        self._damaged, self._warned = {}, set()
        for name in storage.listdir(self.folder):
            if name.startswith(bundle.DRAFT_PREFIX):
                storage.remove(os.path.join(self.folder, name))
        self.announce(self.steps())

    def publish(
        self, draft: bundle.Draft, step: int, keep: int, spare: Collection[int] = ()
    ) -> None:
        """Makes a draft the newest checkpoint, then prunes all but `keep` and those to `spare`."""
        draft.merge(os.path.basename(self.prefix(step)), self.config)
        steps = [found for found in self.steps() if found or not step]
        self.prune([found for found in steps if found in (*steps[-keep:], *spare, step)])

    def prune(self, kept: Sequence[int]) -> None:
        self.announce(kept)
        self.remove_files(lambda step: step not in kept)

    def remove_files(self, is_doomed: Callable[[int], bool]) -> None:
        for step, _, name in reversed(self._files()):
            if is_doomed(step):
                storage.remove(os.path.join(self.folder, name))

    def announce(self, steps: Iterable[int]) -> None:
        # Relative names let the folder be moved or copied.
        names = [os.path.basename(self.prefix(step)) for step in steps]
        lines = [f'model_checkpoint_path: "{names[-1]}"']
        lines += [f'all_model_checkpoint_paths: "{name}"' for name in names]
        storage.write_text(os.path.join(self.folder, "checkpoint"), "\n".join(lines) + "\n")

    def _files(self) -> list[tuple[int, str, str]]:
        matches = (_FILE.fullmatch(name) for name in storage.listdir(self.folder))
        return [(int(match[1]), match[2], match[0]) for match in matches if match]
