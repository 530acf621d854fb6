"""Builds an export's graph and its signatures: the inputs and outputs that a client names."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from trainer.base import checks
from trainer.base.graph_search import upstream
from trainer.errors import ConfigError
from trainer.features.tensors import encode_tensors
from trainer.model import Context, ModelLike
from trainer.schema import Label, Schema, output_name
from trainer.serving import input_names, warmup
from trainer.sources.records import examples
from trainer.tracing.building import build_outputs
from trainer.tracing.keyed_tables import Supply

v1 = tf.compat.v1

RAW_SIGNATURE = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
EXAMPLES_SIGNATURE = "examples"
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Signatures:
    """A model's signatures by name, and what is needed to call them."""

    # These two have all the outputs of `forward`, for raw features and for Examples.
    general: dict[str, SignatureDef]
    # For TensorFlow Serving's `classify` and `regress` calls.
    for_labels: dict[str, SignatureDef]
    # Those of `Model.signatures`.
    named: dict[str, SignatureDef]
    renamed_inputs: dict[str, str]
    # A made-up value for each placeholder, by its name in the graph.
    blank_row: dict[str, np.ndarray]


def build_signatures(
    model: ModelLike, schema: Schema, seed: int, step: tf.Tensor, supply: Supply
) -> Signatures:
    """Adds the model to the default graph, as it is after `step` updates."""
    context = Context(training=False, step=step, schema=schema, run_seed=seed)
    features = schema.raw_features()
    # Under a scope, so that a feature cannot take the name that a variable needs.
    with tf.name_scope("serving_inputs"):
        raw = {
            name: v1.placeholder(feature.dtype, (None, *feature.shape), f"feature_{index}")
            for index, (name, feature) in enumerate(features.items())
        }
        serialized = v1.placeholder(tf.string, [None], "examples")
        parsed = examples.parse_padded(serialized, schema)
    renamed = input_names.choose(features)
    inputs = {renamed.get(name, name): tensor for name, tensor in raw.items()}
    encoded = _encoded(schema, raw)
    outputs = _outputs(model, encoded, context, supply)
    parsed_outputs = _outputs(model, _encoded(schema, parsed), context, supply)
    named = {}
    for name, wanted in _named_signatures(model, outputs).items():
        own, needed = outputs, upstream(outputs[output] for output in wanted)
        if schema.table:
            # Columns are encoded together, so those that it needs are encoded again on their own.
            used = {feature for feature, tensor in encoded.items() if tensor.op in needed}
            columns = {c.name for c in schema.table.inputs if used & c.features().keys()}
            own = _outputs(model, encoded | _encoded(schema.taking(columns), raw), context, supply)
            needed = upstream(own[output] for output in wanted)
        taken = {key: tensor for key, tensor in inputs.items() if tensor.op in needed}
        named[name] = _signature(taken, {output: own[output] for output in wanted})
    _refuse_python(model)
    blank = {raw[name].name: value for name, value in warmup.blank_row(schema).items()}
    return Signatures(
        general={
            RAW_SIGNATURE: _signature(inputs, outputs),
            EXAMPLES_SIGNATURE: _signature({"examples": serialized}, parsed_outputs),
        },
        for_labels=_label_signatures(schema, serialized, parsed_outputs),
        named=named,
        renamed_inputs=renamed,
        blank_row=blank | {serialized.name: warmup.blank_example(schema)},
    )


def _named_signatures(model: ModelLike, outputs: Collection[str]) -> dict[str, list[str]]:
    """`model.signatures`, checked: each one's name, and the names of its outputs."""
    setting, given = f"{type(model).__name__}.signatures", getattr(model, "signatures", None) or {}
    if not isinstance(given, Mapping) or {RAW_SIGNATURE, EXAMPLES_SIGNATURE} & given.keys():
        raise ConfigError(
            f"{setting} is {given!r}. Give a dict such as {{'query': ['vector']}}, with other "
            f"names than {RAW_SIGNATURE} and {EXAMPLES_SIGNATURE}."
        )
    named = {}
    for name, wanted in given.items():
        named[name] = [wanted] if isinstance(wanted, str) else checks.listed(setting, wanted)
        for output in named[name]:
            checks.choice(f"An output of {setting}[{name!r}]", output, list(outputs))
    return named


def _encoded(schema: Schema, raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    with tf.name_scope("serving_encoding"):
        # An op for each, to tell which of them an output needs.
        return {name: tf.identity(value) for name, value in encode_tensors(schema, raw).items()}


def _outputs(
    model: ModelLike, features: dict[str, tf.Tensor], context: Context, supply: Supply
) -> dict[str, tf.Tensor]:
    """The outputs to serve: the model's public ones, and a classifier's class and probabilities."""
    outputs = build_outputs(model, features, context, supply)
    labels = context.schema.all_labels
    # A label's name may start with "_" too.
    public = tuple(output_name(name, "") for name in labels if name)
    with tf.name_scope("serving_outputs"):
        # Other values, and names that start with "_", are for the model's own loss.
        served = {
            name: value
            for name, value in outputs.items()
            if isinstance(value, tf.Tensor) and (name.startswith(public) or name[:1] != "_")
        }
        for name, label in labels.items():
            derived = _classification(_outputs_for(name, served), label)
            served = {output_name(name, key): value for key, value in derived.items()} | served
        return {name: tf.identity(value) for name, value in served.items()}


def _outputs_for(label: str | None, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """One label's outputs, without its name before theirs."""
    prefix = output_name(label, "")
    return {n.removeprefix(prefix): value for n, value in outputs.items() if n.startswith(prefix)}


def _label_signatures(
    schema: Schema, serialized: tf.Tensor, outputs: Mapping[str, tf.Tensor]
) -> dict[str, SignatureDef]:
    """For each label that is one class or one number, a signature of the form that is required."""
    signatures = {}
    with tf.name_scope("serving_labels"):
        for name, label in schema.all_labels.items():
            own = _outputs_for(name, outputs)
            if name and name in outputs and label.task == "regression":
                # Keras names an output after its label.
                own.setdefault("prediction", outputs[name])
            classification = _classification(own, label)
            if classification:
                scores = tf.cast(classification["probabilities"], tf.float32)
                classes = tf.broadcast_to(_class_names(label, scores), tf.shape(scores))
                signatures[output_name(name, "classification")] = _signature(
                    {"inputs": serialized},
                    {"classes": classes, "scores": scores},
                    tf.saved_model.CLASSIFY_METHOD_NAME,
                )
                continue
            value = _regression(own, label)
            if value is not None:
                signatures[output_name(name, "regression")] = _signature(
                    {"inputs": serialized}, {"outputs": value}, tf.saved_model.REGRESS_METHOD_NAME
                )
    return signatures


def _class_names(label: Label, scores: tf.Tensor) -> tf.Tensor:
    if label.classes and len(label.classes) == scores.shape[1]:
        return tf.constant(label.classes)
    return tf.as_string(tf.range(tf.shape(scores)[1]))


def _regression(outputs: Mapping[str, tf.Tensor], label: Label) -> tf.Tensor | None:
    """The estimate of a label that is one number: `prediction`, or the only number for each row."""
    if label.classes or label.feature.shape not in ((), (1,)):
        return None
    numbers = {
        name: value
        for name, value in outputs.items()
        if value.dtype.is_floating
        and value.shape.rank is not None
        and value.shape.as_list() in ([None], [None, 1])
    }
    chosen = [numbers["prediction"]] if "prediction" in numbers else list(numbers.values())
    return tf.cast(chosen[0], tf.float32) if len(chosen) == 1 else None


def _classification(outputs: dict[str, tf.Tensor], described: Label) -> dict[str, tf.Tensor]:
    """Probabilities and the likeliest class, from the outputs that score an integer label."""
    label, classes = described.feature, described.classes
    if label.shape not in ((), (1,)):
        return {}
    if not (classes or label.dtype == "bool" or tf.as_dtype(label.dtype).is_integer):
        return {}
    scores = outputs.get("probabilities", outputs.get("logits"))
    if scores is None or scores.shape.rank not in (1, 2):
        return {}
    binary = scores.shape.rank == 1 or scores.shape[1] == 1
    if "probabilities" not in outputs:
        scores = tf.cast(scores, tf.float32)
        scores = tf.sigmoid(scores) if binary else tf.nn.softmax(scores)
    if binary:
        positive = tf.reshape(scores, [-1])
        scores = tf.stack([1 - positive, positive], axis=1)
    best = tf.argmax(scores, axis=1)
    if classes and len(classes) == scores.shape[1]:
        best = tf.gather(tf.constant(classes), best)
    return {"probabilities": scores, "class": best}


def _signature(
    inputs: Mapping[str, tf.Tensor],
    outputs: Mapping[str, tf.Tensor],
    method: str = tf.saved_model.PREDICT_METHOD_NAME,
) -> SignatureDef:
    described = tf.nest.map_structure(v1.saved_model.build_tensor_info, (inputs, outputs))
    return v1.saved_model.build_signature_def(*described, method)


def _refuse_python(model: ModelLike) -> None:
    graph = v1.get_default_graph().as_graph_def()
    for node in itertools.chain(graph.node, *(each.node_def for each in graph.library.function)):
        if node.op in _PYTHON_OPS:
            raise ConfigError(
                f"{type(model).__name__} cannot be exported: {node.name} calls Python "
                "(tf.py_function or tf.numpy_function), which a SavedModel cannot hold. Use "
                "TensorFlow's ops when context.training is false, or set Trainer.export = False."
            )
