"""Any Keras 3 model as a trainer.Model."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.errors import ConfigError
from trainer.model import Context, Model


class KerasModel(Model):
    """Trains `model`: a Keras model, or a function that builds one and may take `schema`.

    `loss` is a Keras loss, a dict of them by output, or None when the layers add their own.
    `features` names the features to feed, in the order of the model's inputs.
    """

    def __init__(
        self,
        model: Any,
        *,
        loss: Any,
        metrics: Sequence[Any] | None = None,
        features: Sequence[str] | None = None,
    ) -> None:
        # Keras loads only for those who use it.
        from trainer.models.keras_scores import Scorer

        if not callable(model):
            raise ConfigError(
                f"KerasModel.model is {model!r}. Give a Keras model, or a function that builds "
                "one: in gin, @build_model with no parentheses."
            )
        self._model = model
        self._features = [features] if isinstance(features, str) else features
        self._scorer = Scorer(loss, metrics)
        self._built: tuple[Any, Any] = (None, None)

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        from trainer.models.keras_build import build
        from trainer.models.keras_call import call

        run = (context._run_seed, context.schema)
        if self._built[0] != run:
            self._built = (run, build(self._model, self._features, context.schema, run[0]))
        built = self._built[1]
        outputs = call(built, features, context)
        if isinstance(outputs, list | tuple) and len(outputs) == 1:
            outputs = outputs[0]
        if isinstance(outputs, list | tuple):
            outputs = dict(zip(built.output_names(len(outputs)), outputs, strict=True))
        elif not isinstance(outputs, Mapping):
            outputs = {self._scorer.single_output_name(): outputs}
        return dict(outputs)

    def loss(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None) -> tf.Tensor:
        return self._scorer.loss(outputs, labels)

    def metrics(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None) -> dict[str, Any]:
        return self._scorer.metrics(outputs, labels)
