"""What a Keras model is trained on and judged by: KerasModel's settings, or else its `compile`."""

import threading
from collections.abc import Mapping

import keras
import tensorflow as tf

from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Context, Gradients, Labels
from trainer.models.keras import private
from trainer.models.keras.build import BuiltKerasModel
from trainer.models.keras.call import ModelCall
from trainer.models.keras.private import CompileArguments
from trainer.models.keras.scores import KerasScores
from trainer.models.keras.steps import overrides


class Objective:
    """The loss and the metrics of one built model. `given` holds KerasModel's own settings."""

    def __init__(self, built: BuiltKerasModel, given: CompileArguments) -> None:
        _check_methods(built, given)
        self._built, self._given = built, given
        self.computes_loss = overrides(built.model, "compute_loss")
        found = private.compiled(built.model)
        if given.loss is not None:
            found = found._replace(loss=given.loss)
        if given.loss_weights is not None:
            found = found._replace(loss_weights=given.loss_weights)
        if given.weighted_metrics is not None:
            found = found._replace(metrics=None, weighted_metrics=given.weighted_metrics)
        self._compiled = found
        # The graphs for training and for an export may be built side by side.
        self._latest = threading.local()

    def outputs(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        """Calls the model. The other methods are about this thread's latest call."""
        self._latest.call = call = ModelCall(self._built, features, context)
        # A model that computes its own loss chooses its penalties, and may assign weights there.
        if not self.computes_loss:
            call.add_penalties()
            call.add_updates()
        return self.named(call.outputs)

    def named(self, outputs: object) -> dict[str, tf.Tensor]:
        if isinstance(outputs, Mapping):
            # Keras matches a list of losses to a dict of outputs in this order.
            names = {str(name): name for name in keras.tree.flatten({n: n for n in outputs})}
            self._scores = self._scores_for(names)
            return dict(outputs)
        outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        names = self._built.output_names(len(outputs))
        self._scores = self._scores_for(names)
        if len(outputs) == 1:
            return {self._scores.single_output_name(): outputs[0]}
        return dict(zip(names.values(), outputs, strict=True))

    def loss(
        self, outputs: dict[str, tf.Tensor], labels: Labels, weights: tf.Tensor | None
    ) -> tf.Tensor:
        """Each row's loss. `weights` are only for a model that `computes_loss` itself."""
        call = self._latest.call
        if not self.computes_loss:
            if self._compiled.loss is None and not call.adds_loss:
                raise ConfigError(
                    "The Keras model has no loss, apart from any regularizers. Set "
                    "KerasModel.loss, compile the model with one, or call add_loss in a layer."
                )
            return self._scores.loss(outputs, labels)
        loss, is_used = call.compute_loss(self._compiled, labels, weights)
        if not is_used and (self._given.loss, self._given.loss_weights) != (None, None):
            raise ConfigError(
                "The Keras model's own compute_loss does not use KerasModel.loss or "
                "KerasModel.loss_weights. Remove them, or have it call super().compute_loss."
            )
        call.add_updates()
        return tf.fill(tf.shape(next(iter(outputs.values())))[:1], loss)

    def gradients(self) -> Gradients | None:
        return None

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: Labels
    ) -> dict[str, tf.Tensor | Metric]:
        # An overridden compute_loss may give its labels any meaning.
        has_metrics = self._compiled.metrics or self._compiled.weighted_metrics
        if self.computes_loss and not has_metrics:
            return {}
        return self._scores.metrics(outputs, labels)

    def _scores_for(self, names: Mapping[str, str]) -> KerasScores:
        """The losses and metrics by output. `names` has the trainer's names, under Keras's own."""
        given, found = self._given, self._compiled
        loss, loss_weights, metrics, weighted = found
        if given.loss is None:
            loss = _by_output("loss", loss, names)
        if given.loss_weights is None:
            loss_weights = _by_output("loss_weights", loss_weights, names)
        if given.weighted_metrics is None:
            metrics = _metrics_by_output("metrics", metrics, names)
            weighted = _metrics_by_output("weighted_metrics", weighted, names)
        if given.loss is None and not self.computes_loss:
            _check_reductions(loss)
        # Keras's own structures have become one value, or a dict by output.
        return KerasScores(loss, weighted, loss_weights, metrics)  # type: ignore[arg-type]


def _by_output(argument: str, value: object, names: Mapping[str, str]) -> object:
    """An argument of `compile` as one value for all outputs, or a dict by the trainer's names."""
    if isinstance(value, Mapping):
        pairs = [(names.get(name, name), each) for name, each in value.items()]
    elif isinstance(value, list | tuple):
        if len(value) != len(names):
            raise ConfigError(
                f"The Keras model is compiled with {len(value)} entries in {argument}, and has the "
                f"outputs {list(names)}. Give one for each, or a dict by output."
            )
        if len(names) == 1:
            return value[0]
        pairs = list(zip(names.values(), value, strict=True))
    else:
        return value
    return {name: each for name, each in pairs if each is not None}


def _metrics_by_output(argument: str, value: object, names: Mapping[str, str]) -> object:
    if not value:
        return None
    return keras.tree.flatten(value) if len(names) == 1 else _by_output(argument, value, names)


def _check_reductions(losses: object) -> None:
    for loss in keras.tree.flatten(losses):
        if getattr(loss, "reduction", "") in (None, "none"):
            raise ConfigError(
                f"The Keras model is compiled with a loss that has reduction={loss.reduction!r}, "
                "which `fit` sums, and the trainer takes the mean. Use the default reduction."
            )


def _check_methods(built: BuiltKerasModel, given: CompileArguments) -> None:
    """Refuses a model whose `fit` or `evaluate` runs code that the trainer would not."""
    remedies = {"make_train_function": "Remove it, and do its work in train_step."}
    if given.weighted_metrics is None and not built.steps:
        remedies["compute_metrics"] = "Remove it, or set KerasModel.metrics, which takes its place."
    model = built.model
    for method, remedy in remedies.items():
        if overrides(model, method):
            raise ConfigError(
                f"The Keras model, a {type(model).__name__}, has its own {method}, which the "
                f"trainer would not run. {remedy}"
            )
