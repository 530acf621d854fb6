"""Finds a model's variables, and how it uses each, by building it once in a scratch graph."""

import dataclasses
import enum
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.errors import ConfigError, suggestion
from trainer.model import Context
from trainer.pipeline.batches import Batch, Stamp, spec_of
from trainer.schema import Schema
from trainer.variables.tracing import gathers_of, trace

v1 = tf.compat.v1
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_ADDS = {"AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatterAdd", "ResourceScatterSub"}


class Rule(enum.Enum):
    """How a step changes a variable."""

    GRADIENT = "gradient"
    FROZEN = "frozen"
    ADDED = "added"  # the model adds to it: every replica's change counts
    ASSIGNED = "assigned"  # the model assigns it: replicas' values are averaged


@dataclasses.dataclass(frozen=True)
class VariableSpec:
    name: str
    shape: tuple[int, ...]
    dtype: tf.DType
    rule: Rule
    is_table: bool


class Inventory:
    """A model's variables in the order it made them, their initializers, and its metrics' names."""

    def __init__(
        self, model: Any, schema: Schema, seed: int, freeze: Sequence[re.Pattern[str]] = ()
    ) -> None:
        self.graph = tf.Graph()
        self.graph.seed = seed
        self.initializers: dict[str, Any] = {}
        self._stand_ins: dict[str, Any] = {}
        with self.graph.as_default():
            batch = _placeholder_batch(schema)

            def build(training: bool) -> Any:
                context = Context(training=training, step=batch.stamp.step, schema=schema)
                return trace(model, batch, context, self._supply)

            build(training=True)
            # Uses are judged on the training graph alone: a table may be read whole to evaluate.
            specs = {name: self._classify(name, freeze) for name in self._stand_ins}
            self.metric_names = ["loss", *build(training=False).metrics]
            for name in self._stand_ins:
                specs.setdefault(name, self._classify(name, freeze))
            if strays := v1.global_variables():
                raise ConfigError(
                    f"The model makes {strays[0].name!r} with tf.Variable or a Keras layer. Use "
                    "tf.compat.v1.get_variable, or wrap a Keras model in trainer.KerasModel."
                )
        self.specs = list(specs.values())
        for pattern in freeze:
            if not any(pattern.search(name) for name in specs):
                raise ConfigError(
                    f"Trainer.freeze has {pattern.pattern!r}, which matches none of the "
                    f"variables {list(specs)}." + suggestion(pattern.pattern, specs)
                )
        if not any(spec.rule is Rule.GRADIENT for spec in self.specs):
            raise ConfigError(
                "The model has no variable to train. Make one with tf.compat.v1.get_variable, "
                "and do not freeze them all."
            )

    def _supply(
        self, name: str, *, shape: Any, dtype: Any, initializer: Any, trainable: Any, **rest: Any
    ) -> Any:
        if name in self._stand_ins:
            return self._stand_ins[name]
        if name == "global_step" or name.startswith("trainer/"):
            raise ConfigError(
                f"The name {name!r} is the trainer's. Use context.step, or rename it."
            )
        if rest.get("constraint"):
            raise ConfigError(
                f"Variable {name!r} has a constraint, which is not supported. Apply it to the "
                "value in forward instead."
            )
        dtype = tf.as_dtype(dtype or tf.float32)
        if initializer is not None and not callable(initializer):
            if tf.is_tensor(initializer):
                dtype = initializer.dtype
            else:
                initializer = np.asarray(initializer)
                if initializer.dtype.kind != "f" and trainable is False and dtype == tf.float32:
                    dtype = tf.as_dtype(initializer.dtype)
            shape = initializer.shape if shape is None else shape
        shape = tf.TensorShape([shape] if isinstance(shape, int) else shape)
        if not shape.is_fully_defined():
            raise ConfigError(f"Variable {name!r} has shape {shape}. Give it every size.")
        if not (dtype.is_floating or dtype in (tf.int32, tf.int64)):
            raise ConfigError(f"Variable {name!r} is {dtype.name}. Use a float, int32 or int64.")
        self.initializers[name] = initializer
        if trainable is False:
            self._stand_ins[name] = scratch_variable(shape, dtype, "state")
        else:
            self._stand_ins[name] = v1.placeholder(dtype, shape)
        return self._stand_ins[name]

    def _classify(self, name: str, freeze: Sequence[re.Pattern[str]]) -> VariableSpec:
        stand_in = self._stand_ins[name]
        if isinstance(stand_in, tf.Variable):
            own = (stand_in.initializer, stand_in._graph_element.op, stand_in._is_initialized_op.op)
            uses = {op.type for op in stand_in.handle.consumers() if op not in own}
            writes = uses - _READS
            rule = Rule.FROZEN if not writes else Rule.ADDED if writes <= _ADDS else Rule.ASSIGNED
            is_table = uses == {"ResourceGather"}
        else:
            frozen = any(pattern.search(name) for pattern in freeze)
            rule = Rule.GRADIENT if stand_in.dtype.is_floating and not frozen else Rule.FROZEN
            is_table = bool(gathers_of(stand_in))
        return VariableSpec(name, tuple(stand_in.shape), stand_in.dtype, rule, is_table)


def scratch_variable(shape: Any, dtype: tf.DType, name: str) -> tf.Variable:
    """A variable in no collection, whose initializer nobody runs: it is assigned before use."""
    with tf.init_scope():
        return v1.Variable(
            lambda: tf.zeros(shape, dtype),
            name=name,
            dtype=dtype,
            trainable=False,
            collections=[],
            use_resource=True,
        )


def _placeholder_batch(schema: Schema) -> Batch:
    def placeholder(spec: tf.TensorSpec) -> tf.Tensor:
        return v1.placeholder(spec.dtype, spec.shape)

    return Batch(
        {name: placeholder(spec_of(feature)) for name, feature in schema.features.items()},
        placeholder(spec_of(schema.label)) if schema.label else None,
        Stamp(*tf.unstack(v1.placeholder(tf.int64, [5]))),
    )
