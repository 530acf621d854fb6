"""Any Keras 3 model as a trainer.Model."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Context, Labels, Model
from trainer.schema import Schema

if TYPE_CHECKING:
    import keras

    from trainer.models.keras.scores import Loss, Metrics


class KerasModel(Model):
    """Trains `model`: a Keras model, or a function that builds one and may take `schema`.

    `loss` is a Keras loss, a dict of them by output, or None when the layers add their own.
    `metrics` is a list, or a dict of lists by output. `features` names the features to feed, in the
    order of the model's inputs.
    """

    # As in Keras's own `evaluate`.
    reports_penalty = True

    def __init__(
        self,
        model: "keras.Layer | Callable[..., keras.Layer]",
        *,
        loss: "Loss | Mapping[str, Loss] | None",
        metrics: "Metrics | None" = None,
        loss_weights: Mapping[str, float] | None = None,
        features: Sequence[str] | None = None,
    ) -> None:
        # Keras loads only for those who use it.
        from trainer.models.keras.scores import KerasScores

        if not callable(model):
            raise ConfigError(
                f"KerasModel.model is {model!r}. Give a Keras model, or a function that builds "
                "one: in gin, @build_model with no parentheses."
            )
        self._model = model
        self._features = [features] if isinstance(features, str) else features
        self._scores = KerasScores(loss, metrics, loss_weights)
        self._run: tuple[int, Schema] | None = None

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        from trainer.models.keras.build import build
        from trainer.models.keras.call import call

        run = (context.run_seed, context.schema)
        if self._run != run:
            self._built = build(self._model, self._features, context.schema, context.run_seed)
            self._run = run
        built = self._built
        outputs = call(built, features, context)
        if isinstance(outputs, list | tuple) and len(outputs) == 1:
            outputs = outputs[0]
        if isinstance(outputs, list | tuple):
            outputs = dict(zip(built.output_names(len(outputs)), outputs, strict=True))
        elif not isinstance(outputs, Mapping):
            outputs = {self._scores.single_output_name(): outputs}
        return dict(outputs)

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels) -> tf.Tensor:
        return self._scores.loss(outputs, labels)

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: Labels
    ) -> dict[str, tf.Tensor | Metric]:
        return self._scores.metrics(outputs, labels)
