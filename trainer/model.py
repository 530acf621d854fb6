"""The interface between a model and the trainer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

import tensorflow as tf

from trainer.base.hashing import stable_seed
from trainer.metrics import Metric
from trainer.schema import Schema

Labels: TypeAlias = tf.Tensor | dict[str, tf.Tensor] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What `Model.forward` may know besides its features. `step` is an int64 scalar tensor.

    `run_seed` is Trainer.seed, and `position` the place of the batch's first row in the data.
    """

    training: bool
    step: tf.Tensor
    schema: Schema
    run_seed: int = 0
    position: tf.Tensor | int = 0

    def seed(self, name: str) -> tf.Tensor:
        """A seed for `tf.random.stateless_*`: new for each batch, and the same after a restart."""
        fixed = tf.constant(stable_seed(self.run_seed, name), tf.int64)
        return tf.stack([fixed, tf.cast(self.position, tf.int64)])


class ModelLike(Protocol):
    """A model need not derive from Model."""

    def forward(
        self, features: dict[str, tf.Tensor], context: Context, /
    ) -> Mapping[str, tf.Tensor]: ...

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels, /) -> tf.Tensor: ...


class Model:
    """Settings and arithmetic only. The trainer owns variables, gradients and placement.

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
