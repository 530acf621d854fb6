"""Any Keras model as a trainer.Model."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Context, Gradients, Labels, Model
from trainer.schema import Schema

if TYPE_CHECKING:
    import keras

    from trainer.models.keras.scores import Loss, Metrics


class KerasModel(Model):
    """Trains `model`: a Keras model, or a function that builds one and may take `schema`.

    `loss` is a Keras loss, or a dict of them by output. `metrics` is a list, or a dict of lists by
    output. What is not given comes from the model's `compile`. `features` names the features to
    feed, in the order of the model's inputs.
    """

    def __init__(
        self,
        model: "keras.Layer | Callable[..., keras.Layer]",
        *,
        loss: "Loss | Mapping[str, Loss] | None" = None,
        metrics: "Metrics | None" = None,
        loss_weights: Mapping[str, float] | None = None,
        features: Sequence[str] | None = None,
    ) -> None:
        # Keras loads only for those who use it.
        from trainer.models.keras.private import CompileArguments
        from trainer.models.keras.scores import KerasScores

        if not callable(model):
            raise ConfigError(
                f"KerasModel.model is {model!r}. Give a Keras model, or a function that builds "
                "one: in gin, @build_model with no parentheses."
            )
        if not isinstance(loss_weights, Mapping | None):
            raise ConfigError(
                f"KerasModel.loss_weights is {loss_weights!r}. Give a dict by output."
            )
        # This refuses wrong settings now, before the model is built.
        KerasScores(loss, metrics, loss_weights)
        self._model = model
        self._features = [features] if isinstance(features, str) else features
        self._given = CompileArguments(loss, loss_weights, weighted_metrics=metrics)
        self._run: tuple[int, Schema] | None = None

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        from trainer.models.keras.build import build
        from trainer.models.keras.objective import Objective
        from trainer.models.keras.traced import TracedObjective

        run = (context.run_seed, context.schema)
        if self._run != run:
            built = build(
                self._model, self._features, context.schema, context.run_seed, self._given
            )
            if built.steps and type(self).loss is not KerasModel.loss:
                raise ConfigError(
                    f"{type(self).__name__} has a loss of its own, and the Keras model's "
                    "train_step would not use it. Compute it in the Keras model's compute_loss."
                )
            self._objective = (TracedObjective if built.steps else Objective)(built, self._given)
            self._built, self._run = built, run
        return self._objective.outputs(features, context)

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels) -> tf.Tensor:
        return self._objective.loss(outputs, labels, None)

    def weighted_loss(
        self, outputs: dict[str, tf.Tensor], labels: Labels, weights: tf.Tensor | None
    ) -> tf.Tensor:
        if self._objective.computes_loss and weights is not None:
            return self._objective.loss(outputs, labels, weights)
        # By way of `loss`, which a subclass may have replaced.
        losses = tf.cast(self.loss(outputs, labels), tf.float32)
        return losses if weights is None else losses * weights

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: Labels
    ) -> dict[str, tf.Tensor | Metric]:
        return self._objective.metrics(outputs, labels)

    def gradients(self) -> Gradients | None:
        return self._objective.gradients()

    def compiled_optimizer(self) -> object:
        return getattr(self._built.model, "optimizer", None)
