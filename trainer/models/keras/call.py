"""Calls a Keras model on the trainer's variables.

In a graph, Keras would silently leave batch statistics as they are and repeat one dropout mask.
Called statelessly, it hands back every change, and takes its seeds from the trainer.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from trainer.base.graphs import scratch_variable
from trainer.errors import ConfigError
from trainer.model import L2, Context, Labels
from trainer.models.keras import private
from trainer.models.keras.build import BuiltKerasModel, Weight

v1 = tf.compat.v1
SEED_STATE = "seed_generator_state"


class ModelCall:
    """One call of a model: its `outputs`, and the losses and changes that come with them."""

    def __init__(
        self, built: BuiltKerasModel, features: dict[str, tf.Tensor], context: Context
    ) -> None:
        self._built, self._training = built, context.training
        self._variables = [get_variable(each, each.variable.trainable) for each in built.weights]
        pairs = zip(built.weights, self._variables, strict=True)
        self._values = [(weight, _value(weight, variable, context)) for weight, variable in pairs]
        state = [(weight.variable, value) for weight, value in self._values]
        seeds = [v for v in built.model.variables if v.name == SEED_STATE]
        for index, seed in enumerate([*seeds, built.global_seeds.state]):
            state.append((seed, seed_for(context, index)))
        self._scope = _Scope(state)
        self._inputs = keras.tree.map_structure(features.__getitem__, built.inputs)
        with self._running():
            self.outputs = built.model(self._inputs, training=context.training)

    @property
    def adds_loss(self) -> bool:
        """Whether a layer has added a loss that is not its activity regularizer's."""
        layers = private.all_layers(self._built.model)
        regularized = [layer for layer in layers if layer.activity_regularizer is not None]
        return len(self._scope.losses) > len(regularized)

    def compute_loss(
        self, compiled: private.CompileArguments, labels: Labels, weights: tf.Tensor | None
    ) -> tuple[tf.Tensor, bool]:
        """The batch's loss by the model's own method, and whether that used the `compiled` one."""
        arguments = (self._inputs, labels, self.outputs, weights)
        with self._running():
            loss, is_used = private.compute_loss(
                self._built.model, compiled, arguments, self._training
            )
        if not tf.is_tensor(loss) or loss.shape.rank:
            raise ConfigError(
                f"The Keras model's compute_loss returned {loss!r}. Return one number for the "
                "batch, such as the mean over its rows."
            )
        return tf.cast(loss, tf.float32), is_used

    def add_penalties(self) -> None:
        """Hands the trainer the losses that layers have added, and the regularizers'."""
        with self._running():
            losses = self._scope.losses + [
                weight.variable.regularizer(value)
                for weight, value in self._values
                if weight.variable.trainable and weight.variable.regularizer is not None
            ]
        for loss in losses:
            total = tf.reduce_sum(tf.cast(loss, tf.float32))
            v1.add_to_collection(v1.GraphKeys.REGULARIZATION_LOSSES, total)

    def add_updates(self) -> None:
        """Hands the trainer what the model has assigned to its weights."""
        for (weight, value), variable in zip(self._values, self._variables, strict=True):
            latest = self._scope.get_current_value(weight.variable)
            if not self._training or latest is value:
                continue
            if weight.variable.trainable:
                raise ConfigError(
                    f"The Keras model assigns to {weight.name!r}, which the optimizer trains. Give "
                    "that weight a constraint instead, or make it with trainable=False."
                )
            if latest.graph is not v1.get_default_graph():
                raise ConfigError(
                    f"The Keras model assigns to {weight.name!r} inside a cond, a loop or a "
                    "tf.function, where the change would be lost. Assign to it outside."
                )
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, variable.assign(latest, read_value=False))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with _in_graph(self._built), private.global_seeds(self._built.global_seeds), self._scope:
            yield


class _Scope(keras.StatelessScope):
    """Gives the model the trainer's values, and never the values that its own variables hold."""

    def __init__(self, state: Sequence[tuple[keras.Variable, tf.Tensor]]) -> None:
        super().__init__(state, collect_losses=True, initialize_variables=False)
        self._graph = v1.get_default_graph()

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor:
        if self._is_loose_seed(variable):
            # The trainer seeds this op, anew for each call and each turn of a loop.
            return tf.cast(tf.random.uniform([2], 0, 2**30, tf.int64), variable.dtype)
        value = super().get_current_value(variable)
        if value is not None:
            return value
        # The trainer refuses a model whose results need this. A metric's may be updated unread.
        name = re.sub(r"[^A-Za-z0-9_/]", "_", f"keras/{variable.path}")
        return scratch_variable(variable.shape, variable.dtype, name).read_value()

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        if not self._is_loose_seed(update[0]):
            super().add_update(update)

    def _is_loose_seed(self, variable: keras.Variable) -> bool:
        """Whether it is a seed that the model does not list, or that is used in an inner graph."""
        is_listed = super().get_current_value(variable) is not None
        is_outermost = v1.get_default_graph() is self._graph
        return variable.name == SEED_STATE and not (is_listed and is_outermost)


def seed_for(context: Context, index: int, dtype: tf.DType = tf.int64) -> tf.Tensor:
    """The state of one of a model's seed generators, for this batch."""
    # Keras adds 1 for each draw, which without this hash would be the next batch's seed.
    return tf.random.stateless_uniform([2], context.seed(f"keras/{index}"), 0, 2**30, dtype)


def get_variable(weight: Weight, trainable: bool, l2: L2 | None = None) -> tf.Tensor | tf.Variable:
    variable = weight.variable
    return v1.get_variable(
        weight.name,
        shape=variable.shape.as_list() if callable(weight.initial) else None,
        dtype=tf.as_dtype(variable.dtype),
        initializer=weight.initial,
        trainable=trainable,
        regularizer=l2,
        constraint=variable.constraint if trainable else None,
    )


def _value(weight: Weight, variable: tf.Tensor | tf.Variable, context: Context) -> tf.Tensor:
    """The value that the model gets for a weight."""
    value = tf.convert_to_tensor(variable)
    if not weight.is_projected:
        return value
    # A checkpoint may be from before constraints were applied to the stored weights. For any other,
    # this changes nothing. First values are used as they are, as in `fit`.
    projected = tf.where(context.step > 0, weight.variable.constraint(value), value)
    return tf.stop_gradient(projected) + (value - tf.stop_gradient(value))


@contextlib.contextmanager
def _in_graph(built: BuiltKerasModel) -> Iterator[None]:
    """Replaces, for one call, the eager state that a graph cannot read."""
    originals = [vars(holder)[attribute] for holder, attribute, _ in built.captured]
    try:
        for holder, attribute, make in built.captured:
            vars(holder)[attribute] = make()
        yield
    except RuntimeError as error:
        if "EagerTensor" not in str(error):
            raise
        raise ConfigError(
            "The Keras model holds an eager tensor, a tf.Variable or a table that the training "
            "graph cannot read. Make a variable with add_weight. Keep a constant as a NumPy array, "
            f"or as a direct attribute of its layer. {error}"
        ) from error
    finally:
        for (holder, attribute, _), original in zip(built.captured, originals, strict=True):
            vars(holder)[attribute] = original
