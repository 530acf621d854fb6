"""Runs a model's Python code to add its ops to the default graph.

Training, evaluation and the export all build the model here. They differ only in what they supply
when the model calls `get_variable`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graph_search import upstream
from trainer.base.graphs import Node
from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import L2, CompiledModel, Context, GradientModel, Gradients, ModelLike
from trainer.optimizers import Constraint
from trainer.pipeline.batches import Batch
from trainer.tracing.keyed_tables import KeyedTables, Supply
from trainer.tracing.readonly import ReadOnlyVariable
from trainer.tracing.specs import Initializer, Request

v1 = tf.compat.v1
_KEYS = v1.GraphKeys
# Collections that serve the whole graph, and not one build of the model.
_GRAPH_WIDE = (_KEYS.TABLE_INITIALIZERS, _KEYS.ASSET_FILEPATHS)
# This collection is empty except while a model is built.
_BUILDING = "trainer/building"
_PRODUCTS = {
    "MatMul",
    "BatchMatMulV2",
    "Einsum",
    "Conv2D",
    "Conv2DBackpropInput",
    "Conv3D",
    "DepthwiseConv2dNative",
}
# What a model added to each of the graph's collections.
Collected: TypeAlias = dict[str, list[object]]


@dataclasses.dataclass(frozen=True)
class BuiltModel:
    """The tensors of one build of a model, with all the `ops` and `variables` that it made."""

    outputs: list[tf.Tensor]
    losses: tf.Tensor  # one an example, times its weight
    penalty: tf.Tensor | None
    gradients: Gradients | None  # where the model gives its own
    updates: list[Node]
    metrics: dict[str, tf.Tensor | Metric]
    summaries: list[tf.Tensor]
    ops: list[tf.Operation]
    collected: Collected
    variables: Mapping[str, tf.Variable]

    def results(self) -> list[Node]:
        """What every step or evaluation needs, as opposed to summaries and hooks."""
        results = [self.losses]
        if self.penalty is not None:
            results.append(self.penalty)
        results += self.updates
        results += tf.nest.flatten(dict(self.gradients or {}), expand_composites=True)
        for metric in self.metrics.values():
            results += metric.tensors if isinstance(metric, Metric) else [metric]
        return results


def _refuse_init_from_checkpoint() -> None:
    if v1.get_collection(_BUILDING):
        raise ConfigError(
            "The model calls init_from_checkpoint, which would load nothing. Remove the call, and "
            "set Trainer.warm_start, with a WarmStart.name_map if the names differ."
        )


tf_private.on_init_from_checkpoint(_refuse_init_from_checkpoint)


def build_outputs(
    model: ModelLike, features: Mapping[str, tf.Tensor], context: Context, supply: Supply
) -> dict[str, tf.Tensor]:
    """Builds `forward` alone, as the export needs."""
    with _supplying(supply, context):
        return _forward(model, features, context, supply)


def build_model(
    model: ModelLike, batch: Batch, context: Context, supply: Supply, *, summarize: bool
) -> BuiltModel:
    """Builds `forward` and the loss, and outside training the metrics too."""
    graph = v1.get_default_graph()
    first = len(graph.get_operations())
    with _supplying(supply, context) as (variables, collected):
        with contextlib.ExitStack() as stack:
            if summarize:
                # `tf.summary` builds its ops only if it has a writer. This one is never created.
                writer = tf.summary.create_file_writer("unused")
                stack.enter_context(writer.as_default(context.step))
                stack.enter_context(tf.summary.record_if(True))
            outputs = _forward(model, batch.features, context, supply)
            losses = _weighted_losses(model, outputs, batch)
            gradients = _own_gradients(model) if context.training else None
            wants_metrics = not context.training and hasattr(model, "metrics")
            metrics = model.metrics(outputs, batch.labels) if wants_metrics else {}  # type: ignore[attr-defined]
        ops = graph.get_operations()[first:]
        summaries = _summaries_among(ops) if summarize else []
        updates = [getattr(update, "op", update) for update in v1.get_collection(_KEYS.UPDATE_OPS)]
        terms = v1.get_collection(_KEYS.REGULARIZATION_LOSSES)
        # Under Estimator, a model had to add these to its loss itself.
        counted = upstream([losses], control=False) if terms else set()
        penalties = [tf.cast(term, tf.float32) for term in terms if term.op not in counted]
    # A table is initialised before any step, so it must not wait for one, as the model's ops may.
    for op in upstream(v1.get_collection(_KEYS.TABLE_INITIALIZERS), control=False):
        tf_private.remove_control_inputs(op)
    return BuiltModel(
        outputs=[output for output in outputs.values() if isinstance(output, tf.Tensor)],
        losses=losses,
        penalty=sum(penalties) if penalties else None,
        gradients=gradients,
        updates=updates,
        metrics={name: _metric(model, name, each) for name, each in metrics.items()},
        summaries=summaries,
        ops=ops,
        collected=collected,
        variables=variables,
    )


def lower_precision(ops: Iterable[tf.Operation], dtype: tf.DType) -> None:
    """Rewrites the matrix products and convolutions among `ops` to compute in `dtype`.

    Their inputs and results stay float32, so no other op changes. Gradients follow suit.
    """
    graph = v1.get_default_graph()
    for op in ops:
        if op.type in _PRODUCTS and op.outputs[0].dtype == tf.float32:
            attributes = dict(op.node_def.attr)
            attributes["T"] = v1.AttrValue(type=dtype.as_datatype_enum)
            with tf.device(op.device):
                inputs = [tf.cast(t, dtype) if t.dtype == tf.float32 else t for t in op.inputs]
                narrow = graph.create_op(op.type, inputs, [dtype], attrs=attributes)
                tf_private.redirect(op.outputs[0], tf.cast(narrow.outputs[0], tf.float32))


def unknown_variable(name: str) -> ConfigError:
    return ConfigError(
        f"The model asked for a new variable, {name!r}, when it was built again. Make forward "
        "ask for the same names each time. ExponentialMovingAverage names its variables after "
        "ops, so use v1.layers.batch_normalization, or get_variable with trainable=False."
    )


@contextlib.contextmanager
def _supplying(
    supply: Supply, context: Context
) -> Iterator[tuple[dict[str, tf.Variable], Collected]]:
    """Answers `get_variable` and `get_global_step`, and gives the model collections of its own.

    Yields the model's variables and its collections. Both are complete once the block has ended.
    """
    tf_private.enable_v1_layers()
    graph = v1.get_default_graph()
    variables: dict[str, tf.Variable] = {}

    def getter(
        getter: object,
        name: str,
        *,
        shape: int | Sequence[int] | None,
        dtype: tf.DType | None,
        initializer: Initializer,
        trainable: bool | None,
        regularizer: Callable[[tf.Variable], tf.Tensor | None] | L2 | None,
        collections: Sequence[str] | None,
        constraint: Constraint | None = None,
        **others: object,
    ) -> tf.Variable:
        request = _request(name, shape, dtype, initializer, trainable is not False, constraint)
        if isinstance(regularizer, L2):
            request, regularizer = dataclasses.replace(request, l2=regularizer.factor), None
        if name not in variables:
            value = supply(request)
            if not isinstance(value, tf.Variable):
                value = ReadOnlyVariable(name, value, request.trainable)
            variables[name] = value
            keys = {_KEYS.GLOBAL_VARIABLES, *(collections or ())}
            if request.trainable:
                keys.add(_KEYS.TRAINABLE_VARIABLES)
            graph.add_to_collections(keys - {_KEYS.LOCAL_VARIABLES, _KEYS.GLOBAL_STEP}, value)
            penalty = regularizer(value) if regularizer else None
            if penalty is not None:
                graph.add_to_collection(_KEYS.REGULARIZATION_LOSSES, penalty)
        if not variables[name].shape.is_compatible_with(request.shape):
            raise ConfigError(
                f"The model asks for variable {name!r} with shape {request.shape} and with shape "
                f"{variables[name].shape}. Give the two different names."
            )
        return variables[name]

    outer = _take_collections(graph)
    collected: Collected = {}
    graph.add_to_collection(_KEYS.GLOBAL_STEP, context.step)
    graph.add_to_collection(_BUILDING, True)
    try:
        # A tf.function is traced anew under each device function. A trace from another build
        # would read that one's weights.
        with (
            v1.variable_scope(v1.get_variable_scope(), custom_getter=getter),
            graph.device(lambda op: op.device),
        ):
            yield variables, collected
    except (RuntimeError, AttributeError, ValueError) as error:
        _explain(error)
        raise
    finally:
        graph.clear_collection(_BUILDING)
        collected.update(_take_collections(graph))
        for key, values in outer.items():
            graph.get_collection_ref(key).extend(values)
    _check_no_other_variables(collected, variables.values())


def _take_collections(graph: tf.Graph) -> Collected:
    """Empties the graph's collections, and returns what they held."""
    taken = {}
    for key in graph.get_all_collection_keys():
        if key not in _GRAPH_WIDE:
            taken[key] = graph.get_collection(key)
            graph.clear_collection(key)
    return taken


def _check_no_other_variables(
    collected: Mapping[str, Sequence[tf.Variable]], supplied: Iterable[tf.Variable]
) -> None:
    known = set(map(id, supplied))
    for variable in collected.get(_KEYS.GLOBAL_VARIABLES, ()):
        if id(variable) not in known:
            raise ConfigError(
                f"The model makes {variable.name!r} with tf.Variable or a Keras layer. Use "
                "tf.compat.v1.get_variable, or wrap a Keras model in trainer.KerasModel."
            )
    for variable in collected.get(_KEYS.LOCAL_VARIABLES, ()):
        if id(variable) not in known:
            raise ConfigError(
                f"The model makes the local variable {variable.name!r}, as v1.metrics do. Have "
                "`metrics` return one value for each example, or a trainer.Metric."
            )


def _explain(error: Exception) -> None:
    """Adds a remedy to two of TensorFlow's errors, which have no types of their own."""
    if "not available with Keras 3" in str(error):
        raise ConfigError(f"{error} For v1.layers, install tf_keras: the extra `v1`.") from error
    if "capture an EagerTensor" in str(error) or "from the same graph" in str(error):
        raise ConfigError(
            "The model uses a tensor, variable, layer, generator or lookup table that was made "
            "outside forward, and that would be neither trained nor saved. A Model holds settings "
            "only: make it in forward, with get_variable, or keep it as a NumPy array."
        ) from error


def _request(
    name: str,
    shape: int | Sequence[int] | None,
    dtype: tf.DType | None,
    initializer: Initializer,
    trainable: bool,
    constraint: Constraint | None,
) -> Request:
    """Fills in the shape and type that `get_variable` takes from a first value."""
    dtype = tf.as_dtype(dtype or tf.float32)
    if initializer is not None and not callable(initializer):
        if tf.is_tensor(initializer):
            dtype = initializer.dtype
        else:
            initializer = np.asarray(initializer)
            if initializer.dtype.kind != "f" and not trainable and dtype == tf.float32:
                dtype = tf.as_dtype(initializer.dtype)
        if shape is None:
            shape = initializer.shape
    sizes = tf.TensorShape([shape] if isinstance(shape, int) else shape)
    return Request(name, sizes, dtype, initializer, trainable, constraint)


def _forward(
    model: ModelLike, features: Mapping[str, tf.Tensor], context: Context, supply: Supply
) -> dict[str, tf.Tensor]:
    outputs = model.forward(dict(features), KeyedTables(context, supply).context)
    if not isinstance(outputs, Mapping):
        raise ConfigError(
            f"{type(model).__name__}.forward returned a {type(outputs).__name__}. Return a dict, "
            "such as {'logits': logits}."
        )
    return {n: v.value() if isinstance(v, tf.Variable) else v for n, v in outputs.items()}


def _weighted_losses(model: ModelLike, outputs: dict[str, tf.Tensor], batch: Batch) -> tf.Tensor:
    if isinstance(model, CompiledModel):
        weighted = model.weighted_loss(outputs, batch.labels, batch.weights)
        return _per_example(model, "loss", weighted)
    losses = _per_example(model, "loss", model.loss(outputs, batch.labels))
    return losses if batch.weights is None else tf.cast(losses, tf.float32) * batch.weights


def _own_gradients(model: ModelLike) -> Gradients | None:
    """Each is behind an identity, whose input can be replaced if it is a lookup's result."""
    given = model.gradients() if isinstance(model, GradientModel) else None
    if given is None:
        return None
    return {
        name: tf.IndexedSlices(tf.identity(each.values), tf.identity(each.indices))
        if isinstance(each, tf.IndexedSlices)
        else tf.identity(each)
        for name, each in given.items()
    }


def _metric(model: ModelLike, name: str, value: tf.Tensor | Metric) -> tf.Tensor | Metric:
    if isinstance(value, Metric):
        return value.mapped(tf.identity)
    return _per_example(model, f"metrics[{name!r}]", value)


def _per_example(model: ModelLike, what: str, value: tf.Tensor) -> tf.Tensor:
    """Checks that `value` has one number for each example, and returns it as a vector of floats."""
    value = tf.convert_to_tensor(value)
    rank = value.shape.rank
    if rank is not None and (rank == 0 or value.shape[1:].num_elements() != 1):
        raise ConfigError(
            f"{type(model).__name__}.{what} has shape {value.shape}. Return one value for each "
            "example, with shape [batch]; the trainer takes the mean."
        )
    return tf.reshape(value if value.dtype.is_floating else tf.cast(value, tf.float32), [-1])


def _summaries_among(ops: Sequence[tf.Operation]) -> list[tf.Tensor]:
    """A serialized Summary for each that the model made, with either of TensorFlow's APIs."""
    graph = v1.get_default_graph()
    found = [summary for summary in v1.get_collection(_KEYS.SUMMARIES) if summary.graph is graph]
    for op in ops:
        if op.type == "WriteSummary":
            _, _, tensor, tag, metadata = op.inputs
            with tf.device(op.device):
                summary = tf.raw_ops.TensorSummaryV2(
                    tag=tag, tensor=tensor, serialized_summary_metadata=metadata
                )
            found.append(summary)
        elif op.type == "WriteRawProtoSummary":
            found.append(op.inputs[2])
    return found
