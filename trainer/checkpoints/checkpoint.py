"""A checkpoint that has been opened, a chain of them, and whether their files can be trusted."""

import dataclasses
import errno
import itertools
import os
from collections.abc import Container, Mapping, Sequence

import tensorflow as tf

from trainer import storage
from trainer.checkpoints import bundle, contents
from trainer.checkpoints.bundle import TensorInfo
from trainer.errors import ConfigError, TrainerError
from trainer.pipeline.plan import Position

_NO_DAMAGE = (TrainerError, MemoryError, tf.errors.ResourceExhaustedError)
_MOST_DELTAS = 100
_LEAST_ROOM_FOR_DELTAS = 64 << 20


class Damaged(ConfigError):
    """A checkpoint's files could be read, and were found wrong or incomplete."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An ordinary checkpoint or a delta.

    `numbers` are the trainer's own scalars. The `digest` is of the index, which has every checksum.
    """

    prefix: str
    position: Position
    tensors: Mapping[str, TensorInfo]
    numbers: Mapping[str, int] = dataclasses.field(default_factory=dict)
    digest: int = 0
    files: Sequence[str] = ()  # as its manifest names them

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors.values())


@dataclasses.dataclass(frozen=True)
class Chain:
    """All that one step has saved: an ordinary checkpoint, and any deltas that follow it."""

    base: Checkpoint
    deltas: tuple[Checkpoint, ...] = ()

    @property
    def tip(self) -> Checkpoint:
        """The newest, which has the position and the dense variables."""
        return self.deltas[-1] if self.deltas else self.base

    @property
    def position(self) -> Position:
        return self.tip.position

    @property
    def step(self) -> int:
        return self.tip.position.step

    @property
    def slots_began(self) -> dict[str, int]:
        """For each variable whose optimizer slots began on trained weights: at which step."""
        return {
            name.removeprefix(contents.SLOTS_BEGAN): step
            for name, step in self.tip.numbers.items()
            if name.startswith(contents.SLOTS_BEGAN)
        }

    def is_scattered(self, name: str) -> bool:
        """Whether a tensor's rows are spread over the chain. Otherwise the tip has them all."""
        return bool(self.deltas) and name in self.tip.tensors and not self.tip.tensors[name].bytes

    def followed_by(self, delta: Checkpoint) -> "Chain":
        return Chain(self.base, (*self.deltas, delta))

    def may_grow(self, layout_hash: int | None) -> bool:
        """Whether another delta may follow. Restoring deltas must not take longer than the base."""
        if layout_hash is None or self.tip.numbers.get(contents.LAYOUT_HASH) != layout_hash:
            return False
        room = max(self.base.bytes, _LEAST_ROOM_FOR_DELTAS)
        return sum(delta.bytes for delta in self.deltas) < room

    def parent_of_next(self) -> "Chain":
        """What the next delta follows: the whole chain, or its start once it has grown too long.

        That delta then takes the place of the rest. It spares those that are much larger than all
        after them, so a row is written again only a few times, however many deltas there are.
        """
        if len(self.deltas) < _MOST_DELTAS:
            return self
        kept = _MOST_DELTAS // 2
        later = sum(delta.bytes for delta in self.deltas[kept:])
        while kept and self.deltas[kept - 1].bytes <= 2 * later:
            kept -= 1
            later += self.deltas[kept].bytes
        return Chain(self.base, self.deltas[:kept])

    def variables(self, known: Container[str]) -> dict[str, TensorInfo]:
        """Its tensors that are a model's variables. A `known` name is one, and no slot."""
        tensors = self.base.tensors

        def is_variable(name: str) -> bool:
            is_slot = name.rpartition("/")[0] in tensors
            is_sure = name in known or contents.is_keyed(name, tensors)
            return is_sure or not (is_slot or contents.is_own(name))

        return {name: tensor for name, tensor in tensors.items() if is_variable(name)}

    def describe(self, name: str) -> str:
        """A variable's kind and shape, as a model's own would describe itself."""
        tensor = self.base.tensors[name]
        is_keyed = contents.is_keyed(name, self.base.tensors)
        return contents.describe_keyed(tensor) if is_keyed else tensor.describe()

    def differences(self, variables: Sequence[TensorInfo]) -> list[str]:
        """Describes each variable that it lacks, has besides these, or has in another shape."""
        wanted = {variable.name: variable.describe() for variable in variables}
        saved = {name: self.describe(name) for name in self.variables(wanted)}
        return [
            f"{name} is {saved.get(name, 'absent')} in the checkpoint and "
            f"{wanted.get(name, 'absent')} in the model"
            for name in sorted(saved.keys() | wanted.keys())
            if saved.get(name) != wanted.get(name)
        ]

    def check_fits(self, variables: Sequence[TensorInfo]) -> None:
        differences = self.differences(variables)
        if differences:
            raise ConfigError(
                f"The model differs from the one in {self.base.prefix}: {'; '.join(differences)}. "
                "Restore the model's settings, or first train with Trainer.accept_changes = True."
            )


def read(
    prefix: str, step: int, files: Sequence[str], *, verify: bool, patient: bool = True
) -> Checkpoint:
    """Opens a checkpoint, or raises Damaged. To `verify` is to read every value.

    Storage that fails is no damage, so it must be told apart from contents that are wrong. A
    `patient` read also gives a cache its time to show the whole files.
    """
    folder = os.path.dirname(prefix)

    def attempt() -> Checkpoint:
        try:
            return dataclasses.replace(_parse(bundle.Reader(prefix), step, verify), files=files)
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
    for _ in storage.pauses(storage.STALE_SECS if patient else 0):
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
    position = contents.read_position(reader)
    if position.step != step:
        raise ValueError("its index does not match its contents")
    if verify:
        reader.verify()
    numbers = {
        name: int(reader.get(name))
        for name, tensor in reader.tensors.items()
        if contents.is_own(name) and not tensor.shape
    }
    return Checkpoint(reader.prefix, position, reader.tensors, numbers, reader.digest)
