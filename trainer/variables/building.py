"""The one way to run a model's Python code: for training, for evaluation and for the export.

They differ only in what they supply when the model calls `get_variable`.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, cast

import numpy as np
import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graphs import Node
from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Context, ModelLike
from trainer.models.compiled import CompiledModel
from trainer.optimizers import Constraint
from trainer.pipeline.batches import Batch
from trainer.variables import summaries
from trainer.variables.keyed.access import Access, KeyedTable
from trainer.variables.readonly import ReadOnlyVariable
from trainer.variables.specs import Keying
from trainer.variables.uses import upstream

v1 = tf.compat.v1
_KEYS = v1.GraphKeys
# Collections that serve the whole graph, and not one building of the model.
_GRAPH_WIDE = (_KEYS.TABLE_INITIALIZERS, _KEYS.ASSET_FILEPATHS)
# While a model is built, this collection holds the dict of its variables.
_SUPPLIED = "trainer/supplied"
Initializer: TypeAlias = Callable[..., tf.Tensor] | tf.Tensor | np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of a `get_variable` call or, with a `keying`, those for a keyed table."""

    name: str
    shape: tf.TensorShape
    dtype: tf.DType
    initializer: Initializer
    trainable: bool
    constraint: Constraint | None
    keying: Keying | None = None


Collected: TypeAlias = dict[str, list[Any]]
Supply: TypeAlias = Callable[[Request], tf.Tensor | tf.Variable | KeyedTable]


@dataclasses.dataclass(frozen=True)
class BuiltModel:
    """`ops` are those that the model made, and `collected` what it added to each collection."""

    outputs: list[tf.Tensor]
    losses: tf.Tensor  # one an example, times its weight
    penalty: tf.Tensor | None
    updates: list[Node]
    metrics: dict[str, tf.Tensor | Metric]
    summaries: list[tf.Tensor]
    ops: list[tf.Operation]
    collected: Collected
    variables: Mapping[str, tf.Variable]

    def results(self) -> list[Node]:
        """What every step or evaluation needs, as opposed to summaries and hooks."""
        metrics = (m.tensors if isinstance(m, Metric) else [m] for m in self.metrics.values())
        penalty = [] if self.penalty is None else [self.penalty]
        return [self.losses, *penalty, *self.updates, *itertools.chain(*metrics)]


def _refuse_in_a_model() -> None:
    if v1.get_collection(_SUPPLIED):
        raise ConfigError(
            "The model calls init_from_checkpoint, which would load nothing. Remove the call, and "
            "set Trainer.warm_start, with a WarmStart.name_map if the names differ."
        )


tf_private.on_init_from_checkpoint(_refuse_in_a_model)


def build_outputs(
    model: ModelLike, features: Mapping[str, tf.Tensor], context: Context, supply: Supply
) -> dict[str, tf.Tensor]:
    with _supplying(supply, context):
        return _forward(model, features, context, supply)


def build_model(
    model: ModelLike, batch: Batch, context: Context, supply: Supply, *, summarize: bool
) -> BuiltModel:
    graph = v1.get_default_graph()
    first = len(graph.get_operations())
    with _supplying(supply, context) as collected:
        with summaries.recording(context.step) if summarize else contextlib.nullcontext():
            outputs = _forward(model, batch.features, context, supply)
            losses = _weighted_losses(model, outputs, batch)
            wants_metrics = not context.training and hasattr(model, "metrics")
            metrics = model.metrics(outputs, batch.labels) if wants_metrics else {}  # type: ignore[attr-defined]
        ops = graph.get_operations()[first:]
        made = summaries.collect(ops) if summarize else []
        updates = [getattr(update, "op", update) for update in v1.get_collection(_KEYS.UPDATE_OPS)]
        terms = v1.get_collection(_KEYS.REGULARIZATION_LOSSES)
        # Under Estimator, a model had to add these to its loss itself.
        counted = upstream([losses], control=False) if terms else set()
        penalties = [tf.cast(term, tf.float32) for term in terms if term.op not in counted]
    # A table is initialised before any step, so it must not wait for one, as the model's ops may.
    for op in upstream(v1.get_collection(_KEYS.TABLE_INITIALIZERS), control=False):
        tf_private.remove_control_inputs(op)
    return BuiltModel(
        [output for output in outputs.values() if isinstance(output, tf.Tensor)],
        losses,
        sum(penalties) if penalties else None,
        updates,
        {name: _metric(model, name, value, batch.weights) for name, value in metrics.items()},
        made,
        ops,
        {key: values for key, values in collected.items() if key != _SUPPLIED},
        collected[_SUPPLIED][0],
    )


def unknown_variable(name: str) -> ConfigError:
    return ConfigError(
        f"The model asked for a new variable, {name!r}, when it was built again. Make forward "
        "ask for the same names each time. ExponentialMovingAverage names its variables after "
        "ops, so use v1.layers.batch_normalization, or get_variable with trainable=False."
    )


@contextlib.contextmanager
def _supplying(supply: Supply, context: Context) -> Iterator[Collected]:
    """Answers `get_variable` and `get_global_step`, and gives the model collections of its own.

    The dict that it yields gets their contents, once the block has ended.
    """
    tf_private.enable_v1_layers()
    graph = v1.get_default_graph()
    supplied: dict[str, tf.Variable] = {}

    def getter(getter: object, name: str, **arguments: Any) -> tf.Variable:
        request = _request(name, arguments)
        if name not in supplied:
            value = supply(request)
            if not isinstance(value, tf.Variable):
                value = ReadOnlyVariable(name, value, request.trainable)
            supplied[name] = value
            keys = {_KEYS.GLOBAL_VARIABLES, *(arguments["collections"] or ())}
            if request.trainable:
                keys.add(_KEYS.TRAINABLE_VARIABLES)
            graph.add_to_collections(keys - {_KEYS.LOCAL_VARIABLES, _KEYS.GLOBAL_STEP}, value)
            if arguments["regularizer"] and (term := arguments["regularizer"](value)) is not None:
                graph.add_to_collection(_KEYS.REGULARIZATION_LOSSES, term)
        if not supplied[name].shape.is_compatible_with(request.shape):
            raise ConfigError(
                f"The model asks for variable {name!r} with shape {request.shape} and with shape "
                f"{supplied[name].shape}. Give the two different names."
            )
        return supplied[name]

    def take_collections() -> Collected:
        taken = {key: graph.get_collection(key) for key in graph.get_all_collection_keys()}
        taken = {key: values for key, values in taken.items() if key not in _GRAPH_WIDE}
        for key in taken:
            graph.clear_collection(key)
        return taken

    outer = take_collections()
    collected: Collected = {}
    graph.add_to_collection(_KEYS.GLOBAL_STEP, context.step)
    graph.add_to_collection(_SUPPLIED, supplied)
    try:
        # A tf.function is traced anew under each device function. A trace from another building
        # would read that one's weights.
        with (
            v1.variable_scope(v1.get_variable_scope(), custom_getter=getter),
            graph.device(lambda op: op.device),
        ):
            yield collected
    except (RuntimeError, AttributeError, ValueError) as error:
        _explain(error)
        raise
    finally:
        collected.update(take_collections())
        for key, values in outer.items():
            graph.get_collection_ref(key).extend(values)
    given = set(map(id, supplied.values()))
    if strays := [v for v in collected.get(_KEYS.GLOBAL_VARIABLES, ()) if id(v) not in given]:
        raise ConfigError(
            f"The model makes {strays[0].name!r} with tf.Variable or a Keras layer. Use "
            "tf.compat.v1.get_variable, or wrap a Keras model in trainer.KerasModel."
        )
    if local := [v for v in collected.get(_KEYS.LOCAL_VARIABLES, ()) if id(v) not in given]:
        raise ConfigError(
            f"The model makes the local variable {local[0].name!r}, as v1.metrics do. Have "
            "`metrics` return one value for each example, or a trainer.Metric."
        )


def _explain(error: Exception) -> None:
    if "not available with Keras 3" in str(error):
        raise ConfigError(f"{error} For v1.layers, install tf_keras: the extra `v1`.") from error
    if "capture an EagerTensor" in str(error) or "from the same graph" in str(error):
        raise ConfigError(
            "The model uses a tensor, variable, layer, generator or lookup table that was made "
            "outside forward, and that would be neither trained nor saved. A Model holds settings "
            "only: make it in forward, with get_variable, or keep it as a NumPy array."
        ) from error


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
    constraint = arguments.get("constraint")
    return Request(name, shape, dtype, initializer, trainable is not False, constraint)


def _forward(
    model: ModelLike, features: Mapping[str, tf.Tensor], context: Context, supply: Supply
) -> dict[str, tf.Tensor]:
    def table(name: str, width: int | None, keying: Keying) -> KeyedTable:
        shape = tf.TensorShape([None, width])
        return cast(KeyedTable, supply(Request(name, shape, tf.float32, None, True, None, keying)))

    outputs = model.forward(dict(features), Access(context, table).context)
    if not isinstance(outputs, Mapping):
        raise ConfigError(
            f"{type(model).__name__}.forward returned a {type(outputs).__name__}. Return a dict, "
            "such as {'logits': logits}."
        )
    return {n: v.value() if isinstance(v, tf.Variable) else v for n, v in outputs.items()}


def _weighted_losses(model: ModelLike, outputs: dict[str, tf.Tensor], batch: Batch) -> tf.Tensor:
    if isinstance(model, CompiledModel):
        return _per_example(
            model, "loss", model.weighted_loss(outputs, batch.labels, batch.weights)
        )
    losses = _per_example(model, "loss", model.loss(outputs, batch.labels))
    return losses if batch.weights is None else tf.cast(losses, tf.float32) * batch.weights


def _metric(
    model: ModelLike, name: str, value: tf.Tensor | Metric, weights: tf.Tensor | None
) -> tf.Tensor | Metric:
    if isinstance(value, Metric):
        value = value.weighted(weights)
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
