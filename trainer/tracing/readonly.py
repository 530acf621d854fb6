"""What `get_variable` gives a model for a variable that only the trainer may write."""

from collections.abc import Callable
from typing import NoReturn

import tensorflow as tf

from trainer.base import tf_private
from trainer.errors import ConfigError


class _RenamedOp:
    """An op that answers to another name."""

    def __init__(self, name: str, op: tf.Operation) -> None:
        self.name = name
        self._op = op

    def __getattr__(self, name: str) -> object:
        return getattr(self._op, name)


class ReadOnlyVariable(tf.Variable, tf_private.TensorLike):
    """A tensor that passes for a variable, as layers and feature columns require.

    It has the variable's own name however often the model is built, so filters by name hold.
    """

    def __init__(self, name: str, tensor: tf.Tensor, trainable: bool) -> None:
        self._own_name = name
        self._tensor = tensor
        self._is_trainable = trainable

    name = property(lambda self: f"{self._own_name}:0")
    trainable = property(lambda self: self._is_trainable)
    shape = property(lambda self: self._tensor.shape)
    dtype = property(lambda self: self._tensor.dtype)
    device = property(lambda self: self._tensor.device)
    graph = property(lambda self: self._tensor.graph)
    op = property(lambda self: _RenamedOp(self._own_name, self._tensor.op))
    constraint = None

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_tensor"), name)

    def __repr__(self) -> str:
        return f"<variable {self._own_name!r} {self.dtype.name}{self.shape}>"

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self._tensor, dtype)

    def __tf_tracing_type__(self, context: object) -> object:
        """Has a tf.function take it as a tensor."""
        return tf.TensorSpec(self.shape, self.dtype)

    def value(self) -> tf.Tensor:
        return self._tensor

    read_value = initialized_value = _as_graph_element = value

    def set_shape(self, shape: tf.TensorShape) -> None:
        self._tensor.set_shape(shape)

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather(self._tensor, indices, name=name)

    def gather_nd(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(self._tensor, indices, name=name)

    def assign(self, *arguments: object, **keywords: object) -> NoReturn:
        raise ConfigError(
            f"The model writes the variable {self._own_name!r}. It may do that only in training, "
            "and to one that it made with trainable=False. Leave training to Trainer.optimizer."
        )

    assign_add: Callable[..., NoReturn] = assign
    assign_sub = scatter_add = scatter_sub = scatter_update = assign_add
