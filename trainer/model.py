"""The interface between a model and the trainer."""

import dataclasses
import hashlib
from typing import Any

import tensorflow as tf

from trainer.schema import Schema


def stable_seed(seed: int, name: str) -> int:
    """A 31-bit seed for `name` that is the same in every process."""
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What `Model.forward` may know besides its features. `step` is an int64 scalar tensor."""

    training: bool
    step: tf.Tensor
    schema: Schema
    _run_seed: int = 0
    _position: Any = 0

    def seed(self, name: str) -> tf.Tensor:
        """A seed for `tf.random.stateless_*`: new for each batch, and the same after a restart."""
        return tf.stack(
            [
                tf.constant(stable_seed(self._run_seed, name), tf.int64),
                tf.cast(self._position, tf.int64),
            ]
        )


class Model:
    """Settings and arithmetic only. The trainer owns variables, gradients and placement."""

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        """Named outputs for a batch, using variables from `tf.compat.v1.get_variable`."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(features, context).")

    def loss(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None) -> tf.Tensor:
        """One loss for each example."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(outputs, labels).")

    def metrics(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None) -> dict[str, Any]:
        """By name: one value for each example, to be averaged, or a `Metric`."""
        return {}
