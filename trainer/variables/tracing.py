"""Runs a model's Python code with the trainer supplying its variables."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Context
from trainer.pipeline.batches import Batch

v1 = tf.compat.v1
_KEYS = (v1.GraphKeys.UPDATE_OPS, v1.GraphKeys.REGULARIZATION_LOSSES)


@dataclasses.dataclass(frozen=True)
class Trace:
    losses: tf.Tensor  # one an example
    penalty: tf.Tensor | None
    updates: list[Any]
    metrics: dict[str, Any]


def trace(model: Any, batch: Batch, context: Context, supply: Callable[..., Any]) -> Trace:
    """Builds the model on a batch. `supply(name, **arguments)` answers each `get_variable`."""
    graph = v1.get_default_graph()
    collections = [graph.get_collection_ref(key) for key in _KEYS]
    trainable = graph.get_collection_ref(v1.GraphKeys.TRAINABLE_VARIABLES)
    supplied: dict[str, Any] = {}

    def getter(getter: Any, name: str, **arguments: Any) -> Any:
        if name not in supplied:
            supplied[name] = value = supply(name, **arguments)
            if arguments["trainable"] is not False:
                trainable.append(value)
            if arguments["regularizer"] and (term := arguments["regularizer"](value)) is not None:
                collections[1].append(term)
        wanted = arguments["shape"]
        if wanted is not None and not supplied[name].shape.is_compatible_with(_as_shape(wanted)):
            raise ConfigError(
                f"The model asks for variable {name!r} with shape {wanted} and with shape "
                f"{supplied[name].shape}. Give the two different names."
            )
        return supplied[name]

    try:
        with v1.variable_scope(v1.get_variable_scope(), custom_getter=getter):
            outputs = model.forward(dict(batch.features), context)
            if not isinstance(outputs, Mapping):
                raise ConfigError(
                    f"{type(model).__name__}.forward returned a {type(outputs).__name__}. Return "
                    "a dict, such as {'logits': logits}."
                )
            losses = _per_example(model, "loss", model.loss(outputs, batch.labels))
            wants_metrics = not context.training and hasattr(model, "metrics")
            metrics = model.metrics(outputs, batch.labels) if wants_metrics else {}
        updates, penalties = (list(collection) for collection in collections)
    finally:
        for collection in (*collections, trainable):
            collection.clear()
    penalty = sum(tf.cast(p, tf.float32) for p in penalties) if penalties else None
    return Trace(losses, penalty, updates, {n: _metric(model, n, m) for n, m in metrics.items()})


def gathers_of(tensor: tf.Tensor) -> list[tf.Operation] | None:
    """The ops that take rows of `tensor`; None when anything else uses it."""
    gathers = []
    for op in _users(tensor):
        if op.type == "ResourceGather":
            axis = 0
        elif op.type == "GatherV2" and op.inputs[0].dtype == tensor.dtype:
            axis = tf.get_static_value(op.inputs[2])
        else:
            return None
        if axis != 0 or op.get_attr("batch_dims") != 0:
            return None
        gathers.append(op)
    return gathers


def _users(tensor: tf.Tensor) -> Iterator[tf.Operation]:
    # Sorted, because every worker must build its lookups in the same order.
    for op in sorted(tensor.consumers(), key=lambda op: op._id):
        if op.type == "Identity":
            yield from _users(op.outputs[0])
        elif op.type not in ("Shape", "Size", "Rank"):
            yield op


def _as_shape(shape: Any) -> tf.TensorShape:
    return tf.TensorShape([shape] if isinstance(shape, int) else shape)


def _metric(model: Any, name: str, value: Any) -> Any:
    if isinstance(value, Metric):
        return Metric(value.function, *(tf.identity(tensor) for tensor in value.tensors))
    return _per_example(model, f"metrics[{name!r}]", value)


def _per_example(model: Any, what: str, value: Any) -> tf.Tensor:
    value = tf.convert_to_tensor(value)
    if value.shape.rank is not None and (
        value.shape.rank == 0 or value.shape[1:].num_elements() != 1
    ):
        raise ConfigError(
            f"{type(model).__name__}.{what} has shape {value.shape}. Return one value for each "
            "example, with shape [batch]; the trainer takes the mean."
        )
    return tf.reshape(value if value.dtype.is_floating else tf.cast(value, tf.float32), [-1])
