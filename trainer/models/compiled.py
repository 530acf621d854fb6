"""What the trainer asks of a model that says how it is to be trained, as a Keras model does."""

from typing import Protocol, runtime_checkable

import tensorflow as tf

from trainer.model import Labels
from trainer.optimizers import Optimizer


@runtime_checkable
class CompiledModel(Protocol):
    """Evaluation reports the loss that it trains on: the mean over the rows, plus its penalties."""

    def compiled_optimizer(self) -> Optimizer | None:
        """What trains it unless Trainer.optimizer is given. It is asked after `forward`."""

    def weighted_loss(
        self, outputs: dict[str, tf.Tensor], labels: Labels, weights: tf.Tensor | None, /
    ) -> tf.Tensor:
        """One loss for each example, in which any weights have been counted."""
