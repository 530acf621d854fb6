"""One checkpoint: what the trainer notes in it, and whether its files can be trusted."""

import dataclasses
import errno
import hashlib
import itertools
import os
from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from trainer import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints import bundle
from trainer.checkpoints.bundle import TensorInfo
from trainer.checkpoints.keyed import describe_keyed, is_keyed
from trainer.errors import ConfigError, TrainerError
from trainer.pipeline.plan import Position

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


def bookkeeping(position: Position, names: Collection[str]) -> list[bundle.Entry]:
    """The trainer's own entries in a checkpoint that has tensors of these names."""
    places = [position.frontier, *(edge for gap in position.gaps for edge in gap)]
    part, count = [position.part, position.earlier], len({*names, *BOOKKEEPING})
    values: tuple[int | list[int], ...] = (position.step, places, part, count)
    return list(map(bundle.number, BOOKKEEPING, values))


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`numbers` are the trainer's own. The `digest` is of its index, which has every checksum."""

    prefix: str
    position: Position
    tensors: Mapping[str, TensorInfo]
    numbers: Mapping[str, int] = dataclasses.field(default_factory=dict)
    digest: int = 0

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors.values())

    @property
    def slots_began(self) -> dict[str, int]:
        began = (name for name in self.numbers if name.startswith(SLOTS_BEGAN))
        return {name.removeprefix(SLOTS_BEGAN): self.numbers[name] for name in began}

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


def read(
    prefix: str, step: int, files: Sequence[str], config: ConfigProto, *, verify: bool
) -> Checkpoint:
    """`files` are its files' names. To `verify` is to read every value."""
    folder = os.path.dirname(prefix)

    def attempt() -> Checkpoint:
        try:
            return _parse(bundle.Reader(prefix, config), step, verify)
        except tf.errors.OpError as error:
            if any(words in error.message for words in storage.PASSING_WORDS):
                raise OSError(errno.EIO, error.message) from None
            raise

    try:
        return attempt()
    except _NO_DAMAGE:
        raise
    except Exception:  # Whatever the cause, TensorFlow's reader may raise anything.
        for name in files:
            _read_plainly(os.path.join(folder, name))
    # The files can be read, so an error that comes again and again is in their contents.
    for _ in storage.pauses(storage.STALE_SECS):
        try:
            return storage.retried(folder, attempt)
        except _NO_DAMAGE:
            raise
        except Exception as error:
            cause = str(getattr(error, "message", error)).splitlines() or [repr(error)]
    raise Damaged(f"{prefix} is damaged or incomplete ({cause[0]}).")


def _read_plainly(path: str) -> None:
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


def _parse(reader: bundle.Reader, step: int, verify: bool) -> Checkpoint:
    if reader.get(_COUNT) != len(reader.tensors) or reader.get(_STEP) != step:
        raise ValueError("its index does not match its contents")
    frontier, *edges = reader.get(_POSITION).tolist()
    gaps = tuple(zip(edges[::2], edges[1::2], strict=True))
    part = reader.get(_PART).tolist() if _PART in reader.tensors else ()
    if verify:
        reader.verify()
    numbers = {
        name: int(reader.get(name))
        for name, tensor in reader.tensors.items()
        if name.startswith("trainer/") and not tensor.shape
    }
    index = hashlib.blake2b(storage.read_bytes(f"{reader.prefix}.index"), digest_size=7)
    position = Position(step, frontier, gaps, *part)
    return Checkpoint(reader.prefix, position, reader.tensors, numbers, int(index.hexdigest(), 16))
