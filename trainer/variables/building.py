"""The one way to run a model's Python code: for training, for evaluation and for the export.

They differ only in what they supply when the model calls `get_variable`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Node
from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Context, ModelLike

v1 = tf.compat.v1
_KEYS = v1.GraphKeys
Initializer: TypeAlias = Callable[..., tf.Tensor] | tf.Tensor | np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of a `get_variable` call."""

    name: str
    shape: tf.TensorShape
    dtype: tf.DType
    initializer: Initializer
    trainable: bool
    has_constraint: bool


Supply: TypeAlias = Callable[[Request], tf.Tensor | tf.Variable]


@dataclasses.dataclass(frozen=True)
class BuiltModel:
    losses: tf.Tensor  # one an example
    penalty: tf.Tensor | None
    updates: list[Node]
    metrics: dict[str, tf.Tensor | Metric]


def build_outputs(
    model: ModelLike, features: Mapping[str, tf.Tensor], context: Context, supply: Supply
) -> dict[str, tf.Tensor]:
    with _supplying(supply):
        return _forward(model, features, context)


def build_model(
    model: ModelLike,
    features: Mapping[str, tf.Tensor],
    labels: tf.Tensor | None,
    context: Context,
    supply: Supply,
) -> BuiltModel:
    with _supplying(supply):
        outputs = _forward(model, features, context)
        losses = _per_example(model, "loss", model.loss(outputs, labels))
        wants_metrics = not context.training and hasattr(model, "metrics")
        metrics = model.metrics(outputs, labels) if wants_metrics else {}  # type: ignore[attr-defined]
        updates = v1.get_collection(_KEYS.UPDATE_OPS)
        penalties = v1.get_collection(_KEYS.REGULARIZATION_LOSSES)
    return BuiltModel(
        losses,
        sum(tf.cast(term, tf.float32) for term in penalties) if penalties else None,
        updates,
        {name: _metric(model, name, value) for name, value in metrics.items()},
    )


def unknown_variable(name: str) -> ConfigError:
    return ConfigError(
        f"The model asked for a new variable, {name!r}, when it was built again. Make forward "
        "ask for the same names each time."
    )


@contextlib.contextmanager
def _supplying(supply: Supply) -> Iterator[None]:
    """Answers `get_variable`, and afterwards empties the collections that belong to one build."""
    graph = v1.get_default_graph()
    trainable, penalties, updates = map(
        graph.get_collection_ref,
        (_KEYS.TRAINABLE_VARIABLES, _KEYS.REGULARIZATION_LOSSES, _KEYS.UPDATE_OPS),
    )
    supplied: dict[str, tf.Tensor | tf.Variable] = {}

    def getter(getter: object, name: str, **arguments: Any) -> tf.Tensor | tf.Variable:
        request = _request(name, arguments)
        if name not in supplied:
            supplied[name] = value = supply(request)
            if request.trainable:
                trainable.append(value)
            if arguments["regularizer"] and (term := arguments["regularizer"](value)) is not None:
                penalties.append(term)
        if not supplied[name].shape.is_compatible_with(request.shape):
            raise ConfigError(
                f"The model asks for variable {name!r} with shape {request.shape} and with shape "
                f"{supplied[name].shape}. Give the two different names."
            )
        return supplied[name]

    try:
        with v1.variable_scope(v1.get_variable_scope(), custom_getter=getter):
            yield
    finally:
        for collection in (trainable, penalties, updates):
            collection.clear()


def _request(name: str, arguments: Mapping[str, Any]) -> Request:
    shape, initializer = arguments["shape"], arguments["initializer"]
    dtype, trainable = tf.as_dtype(arguments["dtype"] or tf.float32), arguments["trainable"]
    if initializer is not None and not callable(initializer):
        if tf.is_tensor(initializer):
            dtype = initializer.dtype
        else:
            initializer = np.asarray(initializer)
            if initializer.dtype.kind != "f" and trainable is False and dtype == tf.float32:
                dtype = tf.as_dtype(initializer.dtype)
        shape = initializer.shape if shape is None else shape
    shape = tf.TensorShape([shape] if isinstance(shape, int) else shape)
    has_constraint = bool(arguments.get("constraint"))
    return Request(name, shape, dtype, initializer, trainable is not False, has_constraint)


def _forward(
    model: ModelLike, features: Mapping[str, tf.Tensor], context: Context
) -> dict[str, tf.Tensor]:
    outputs = model.forward(dict(features), context)
    if not isinstance(outputs, Mapping):
        raise ConfigError(
            f"{type(model).__name__}.forward returned a {type(outputs).__name__}. Return a dict, "
            "such as {'logits': logits}."
        )
    return outputs  # type: ignore[return-value]


def _metric(model: ModelLike, name: str, value: tf.Tensor | Metric) -> tf.Tensor | Metric:
    if isinstance(value, Metric):
        return Metric(value.function, *(tf.identity(tensor) for tensor in value.tensors))
    return _per_example(model, f"metrics[{name!r}]", value)


def _per_example(model: ModelLike, what: str, value: tf.Tensor) -> tf.Tensor:
    value = tf.convert_to_tensor(value)
    if value.shape.rank is not None and (
        value.shape.rank == 0 or value.shape[1:].num_elements() != 1
    ):
        raise ConfigError(
            f"{type(model).__name__}.{what} has shape {value.shape}. Return one value for each "
            "example, with shape [batch]; the trainer takes the mean."
        )
    return tf.reshape(value if value.dtype.is_floating else tf.cast(value, tf.float32), [-1])
