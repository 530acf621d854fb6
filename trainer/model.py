"""The interface between a model and the trainer."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import tensorflow as tf

from trainer.base.hashing import stable_seed
from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.schema import Schema

Labels: TypeAlias = tf.Tensor | dict[str, tf.Tensor] | None
# By the name of each variable.
Gradients: TypeAlias = Mapping[str, tf.Tensor | tf.IndexedSlices]


class _KeyedTables(Protocol):
    def look_up(
        self,
        name: str,
        keys: tf.Tensor,
        width: int,
        stddev: float,
        min_count: int,
        max_idle_steps: int | None,
    ) -> tf.Tensor: ...

    def rows(self, name: str) -> tuple[tf.Tensor, tf.Tensor]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What `Model.forward` may know besides its features. `step` is an int64 scalar tensor.

    `run_seed` is Trainer.seed, and `position` the place of the batch's first row in the data.
    In training, `epoch` counts the earlier passes over the batch's part of the data.
    """

    training: bool
    step: tf.Tensor
    schema: Schema
    run_seed: int = 0
    position: tf.Tensor | int = 0
    epoch: tf.Tensor | int = 0
    _keyed: _KeyedTables | None = dataclasses.field(default=None, repr=False, compare=False)

    def seed(self, name: str) -> tf.Tensor:
        """A seed for `tf.random.stateless_*`: new for each batch, and the same after a restart."""
        fixed = tf.constant(stable_seed(self.run_seed, name), tf.int64)
        return tf.stack([fixed, tf.cast(self.position, tf.int64)])

    def embedding(
        self,
        name: str,
        keys: tf.Tensor,
        width: int,
        *,
        stddev: float = 0.05,
        min_count: int = 1,
        max_idle_steps: int | None = None,
    ) -> tf.Tensor:
        """A vector for each integer or string in `keys`, from a table with no fixed size.

        A key reads as zeros until it has been in `min_count` training rows, and is forgotten once
        no step has trained or counted it for `max_idle_steps`.
        """
        return self._tables().look_up(name, keys, width, stddev, min_count, max_idle_steps)

    def embedding_rows(self, name: str) -> tuple[tf.Tensor, tf.Tensor]:
        """All of such a table's keys, as int64, and their vectors. It is not for training."""
        return self._tables().rows(name)

    def _tables(self) -> _KeyedTables:
        if self._keyed is None:
            raise ConfigError("Only a Context that the trainer gives to forward has tables.")
        return self._keyed


class ModelLike(Protocol):
    """The least that the trainer needs of a model, which need not derive from Model."""

    def forward(
        self, features: dict[str, tf.Tensor], context: Context, /
    ) -> Mapping[str, tf.Tensor]: ...

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels, /) -> tf.Tensor: ...


@runtime_checkable
class CompiledModel(Protocol):
    """A model that also says how it is to be trained, as a Keras model does.

    Evaluation reports the loss that it trains on: the mean over the rows, plus its penalties.
    """

    def compiled_optimizer(self) -> object:
        """What trains it unless Trainer.optimizer is given. It is asked after `forward`."""

    def weighted_loss(
        self, outputs: dict[str, tf.Tensor], labels: Labels, weights: tf.Tensor | None, /
    ) -> tf.Tensor:
        """One loss for each example, in which any weights have been counted."""


@runtime_checkable
class GradientModel(Protocol):
    """A model whose own code differentiates its loss, and may then clip or scale the result."""

    def gradients(self) -> Gradients | None:
        """Those of the batch's mean loss, in this thread's latest call of `loss` in training.

        None leaves it to the trainer. A table's must be IndexedSlices, or it is updated whole.
        """


class L2(NamedTuple):
    """A regularizer for `get_variable`: `factor` times the sum of the squares.

    Its gradient is added where the variable is, so a table stays sharded. It is in no loss.
    """

    factor: float


class Block(NamedTuple):
    """Consecutive rows of a variable that stand for one thing, such as the values of a column.

    A keyed table is one block, of no rows. When a run changes, a block keeps the rows of the one
    that had its `meaning`. Any others get their first values, unless it `starts_at_zero`. A row
    that `ends_in_bias` keeps that entry last, whatever its new width.
    """

    meaning: str
    rows: int
    starts_at_zero: bool = False
    ends_in_bias: bool = False


Blocks: TypeAlias = Mapping[str, Sequence[Block]]


@runtime_checkable
class ColumnModel(Protocol):
    """A built-in model, whose weights follow their columns when a run changes."""

    def row_blocks(
        self, schema: Schema, shapes: Mapping[str, tuple[int, ...]], earlier: Container[str], /
    ) -> Blocks:
        """By name, the blocks of the variables that have these `shapes` with a schema.

        `earlier` has the meanings of the blocks that the run has had until now.
        """


class Model:
    """The base class of models. Define `forward`, `loss` and any `metrics`.

    A model holds settings and arithmetic only. The trainer owns variables, gradients and placement.

    `signatures` gives the export further signatures: each one's name, and its outputs' names.
    """

    signatures: Mapping[str, Sequence[str]] | None = None

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        """Named outputs for a batch, using variables from `tf.compat.v1.get_variable`."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(features, context).")

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels) -> tf.Tensor:
        """One loss for each example."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(outputs, labels).")

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: Labels
    ) -> dict[str, tf.Tensor | Metric]:
        """By name: one value for each example, to be averaged, or a `Metric`."""
        return {}
