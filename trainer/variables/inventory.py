"""Finds a model's variables, and how it uses each, by building it in a scratch graph."""

import re
from collections.abc import Sequence

import tensorflow as tf

from trainer.base.graphs import scratch_variable
from trainer.errors import ConfigError, suggestion
from trainer.model import Context, ModelLike
from trainer.pipeline.batches import Batch
from trainer.schema import Schema
from trainer.variables.building import BuiltModel, Initializer, Request, build_model
from trainer.variables.specs import Kind, VariableSpec
from trainer.variables.uses import gathers_of

v1 = tf.compat.v1
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_ADDS = {"AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatterAdd", "ResourceScatterSub"}


class Inventory:
    """A model's variables in the order it made them, their initializers, and its metrics' names."""

    def __init__(
        self, model: ModelLike, schema: Schema, seed: int, freeze: Sequence[re.Pattern[str]] = ()
    ) -> None:
        self.graph = tf.Graph()
        self.graph.seed = seed
        self.initializers: dict[str, Initializer] = {}
        self._stand_ins: dict[str, tf.Tensor | tf.Variable] = {}
        # The ops with which a variable comes, as opposed to those that the model adds.
        self._own_ops: set[tf.Operation] = set()
        with self.graph.as_default():
            batch = Batch.placeholder(schema)

            def build(training: bool) -> BuiltModel:
                context = Context(
                    training=training, step=batch.stamp.step, schema=schema, run_seed=seed
                )
                return build_model(model, batch.features, batch.labels, context, self._supply)

            build(training=True)
            # Uses are judged on the training graph alone: evaluation may read an embedding whole.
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
        if not any(spec.kind is Kind.TRAINED for spec in self.specs):
            raise ConfigError(
                "The model has no variable to train. Make one with tf.compat.v1.get_variable, "
                "and do not freeze them all."
            )

    def _supply(self, request: Request) -> tf.Tensor | tf.Variable:
        name = request.name
        if name not in self._stand_ins:
            _check(request)
            self.initializers[name] = request.initializer
            if request.trainable:
                self._stand_ins[name] = v1.placeholder(request.dtype, request.shape)
            else:
                self._stand_ins[name] = state = scratch_variable(
                    request.shape, request.dtype, "state"
                )
                self._own_ops.update(state.handle.consumers())
        return self._stand_ins[name]

    def _classify(self, name: str, freeze: Sequence[re.Pattern[str]]) -> VariableSpec:
        stand_in = self._stand_ins[name]
        if isinstance(stand_in, tf.Variable):
            uses = {op.type for op in stand_in.handle.consumers() if op not in self._own_ops}
            writes = uses - _READS
            kind = Kind.FROZEN if not writes else Kind.ADDED if writes <= _ADDS else Kind.ASSIGNED
            is_embedding = uses == {"ResourceGather"}
        else:
            frozen = any(pattern.search(name) for pattern in freeze)
            kind = Kind.TRAINED if stand_in.dtype.is_floating and not frozen else Kind.FROZEN
            is_embedding = bool(gathers_of(stand_in))
        return VariableSpec(name, tuple(stand_in.shape), stand_in.dtype, kind, is_embedding)


def _check(request: Request) -> None:
    name, dtype = request.name, request.dtype
    if name == "global_step" or name.startswith("trainer/"):
        raise ConfigError(f"The name {name!r} is the trainer's. Use context.step, or rename it.")
    if request.has_constraint:
        raise ConfigError(
            f"Variable {name!r} has a constraint, which is not supported. Apply it to the value "
            "in forward instead."
        )
    if not request.shape.is_fully_defined():
        raise ConfigError(f"Variable {name!r} has shape {request.shape}. Give it every size.")
    if not (dtype.is_floating or dtype in (tf.int32, tf.int64)):
        raise ConfigError(f"Variable {name!r} is {dtype.name}. Use a float, int32 or int64.")
