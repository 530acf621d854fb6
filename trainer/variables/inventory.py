"""Finds a model's variables, and how it uses each, by building it in a scratch graph."""

import functools
import re
from collections.abc import Sequence

import tensorflow as tf

from trainer.base.graphs import scratch_variable
from trainer.checkpoints import contents
from trainer.errors import ConfigError, suggestion
from trainer.model import Context, ModelLike
from trainer.optimizers import Constraint
from trainer.pipeline.batches import Batch
from trainer.schema import Schema
from trainer.variables import summaries
from trainer.variables.accounting import check_state_is_held
from trainer.variables.building import (
    BuiltModel,
    Initializer,
    Request,
    build_model,
    unknown_variable,
)
from trainer.variables.draws import check_can_repeat, is_random
from trainer.variables.keyed.access import KeyedTable
from trainer.variables.specs import LARGE_BYTES, Kind, VariableSpec
from trainer.variables.uses import gathers_by, upstream, uses_of, with_inner_ops

v1 = tf.compat.v1
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_ADDS = {"AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatterAdd", "ResourceScatterSub"}


class Inventory:
    """A model's variables in the order it made them, their initializers, and its metrics' names.

    `warnings` are about things that will work, though not as their author may expect.
    """

    def __init__(
        self, model: ModelLike, schema: Schema, seed: int, freeze: Sequence[re.Pattern[str]] = ()
    ) -> None:
        self.graph = tf.Graph()
        self.graph.seed = seed
        self.initializers: dict[str, Initializer] = {}
        self.warnings: list[str] = []
        self._freeze = freeze
        self._stand_ins: dict[str, tf.Tensor | tf.Variable] = {}
        self._constraints: dict[str, Constraint | None] = {}
        self._keyed: dict[str, Request] = {}
        # The ops with which a variable comes, as opposed to those that the model adds.
        self._own_ops: set[tf.Operation] = set()
        with self.graph.as_default():
            batch = Batch.placeholder(schema, weighted=False)
            self._features = batch.features
            self._data = {column.op for column in batch.columns.values()}

            def build(training: bool) -> BuiltModel:
                context = Context(
                    training=training, step=batch.stamp.step, schema=schema, run_seed=seed
                )
                built = build_model(model, batch, context, self._supply, summarize=True)
                states = [
                    each for each in self._stand_ins.values() if isinstance(each, tf.Variable)
                ]
                ops = list(with_inner_ops(upstream([*built.outputs, *built.results()])))
                check_state_is_held(ops, {state.op for state in states})
                for op in filter(is_random, ops):
                    check_can_repeat(op)
                return built

            built = build(training=True)
            self.has_summaries = bool(built.summaries)
            self.has_lookup_tables = bool(v1.get_collection(v1.GraphKeys.TABLE_INITIALIZERS))
            if count := summaries.count_nested(self.graph):
                self.warnings.append(
                    f"{count} of the model's summaries are inside a cond, a loop, a tf.function or "
                    "record_if, and will not be written. Make them outside it."
                )
            # Only what a step needs counts: a summary or an evaluation may read anything whole.
            self.step_results = built.results()
            needed = upstream(self.step_results)
            specs = {name: self._classify(name, needed) for name in self._stand_ins}
            built = build(training=False)
            self.metric_names, needed = ["loss", *built.metrics], upstream(built.results())
            if later := {n: self._classify(n, needed) for n in self._stand_ins if n not in specs}:
                specs |= later
                # Those that are named after ops would be new each time.
                for name in build(training=False).variables.keys() - specs.keys():
                    raise unknown_variable(name)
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

    def indexed_by(self, feature: str) -> set[str] | None:
        """The variables whose rows a feature's ids pick, or None if it has any other use."""
        lookups = gathers_by(self._features[feature])
        owners = [self._owners.get(op) for op in lookups or ()]
        return None if lookups is None or None in owners else set(filter(None, owners))

    @functools.cached_property
    def _owners(self) -> dict[tf.Operation, str]:
        """The lookups in each variable that nothing reads but by one feature's ids."""
        owners: dict[tf.Operation, str] = {}
        reached = [set(gathers_by(ids) or ()) for ids in self._features.values()]
        place = {op: index for index, ops in enumerate(reached) for op in ops}
        for name, stand_in in self._stand_ins.items():
            lookups = uses_of(getattr(stand_in, "handle", stand_in)).lookups
            if len({place.get(op) for op in lookups}) == 1:
                owners.update(dict.fromkeys(lookups, name))
        return owners

    def _supply(self, request: Request) -> tf.Tensor | tf.Variable | KeyedTable:
        name = request.name
        if name in self._stand_ins and bool(request.keying) != (name in self._keyed):
            raise ConfigError(f"{name!r} names a variable and a keyed table. Rename one of them.")
        if request.keying:
            return self._keyed_table(request)
        if name not in self._stand_ins:
            _check(request)
            self.initializers[name] = request.initializer
            self._constraints[name] = request.constraint
            if request.trainable:
                with tf.init_scope():
                    self._stand_ins[name] = v1.placeholder(request.dtype, request.shape)
            else:
                state = scratch_variable(request.shape, request.dtype, "state")
                self._stand_ins[name] = state
                self._own_ops.update(state.handle.consumers())
        return self._stand_ins[name]

    def _keyed_table(self, request: Request) -> KeyedTable:
        name, is_lookup = request.name, request.shape[1] is not None
        if not (is_lookup or name in self._keyed):
            raise ConfigError(
                f"embedding_rows asks for {name!r}, and context.embedding has made only "
                f"{list(self._keyed)}." + suggestion(name, self._keyed)
            )
        first = self._keyed.setdefault(name, request)
        if is_lookup and (first.shape[1], first.keying) != (request.shape[1], request.keying):
            raise ConfigError(
                f"The model asks for the table {name!r} with two widths or settings. Give each "
                "call the same, or give the tables different names."
            )
        if name not in self._stand_ins:
            _check_name(name)
            self._stand_ins[name] = v1.placeholder(request.dtype, request.shape)
        return KeyedTable.stand_in(self._stand_ins[name])

    def _classify(self, name: str, needed: set[tf.Operation]) -> VariableSpec:
        stand_in = self._stand_ins[name]
        frozen = any(pattern.search(name) for pattern in self._freeze)
        table, slash, last = name.rpartition("/")
        if table in self._keyed and slash + last in (*contents.KEYED_COLUMNS, contents.INDEX):
            raise ConfigError(f"A checkpoint needs the name {name!r} for a keyed table. Rename it.")
        if request := self._keyed.get(name):
            kind, shape = Kind.FROZEN if frozen else Kind.TRAINED, (0, request.shape[1])
            return VariableSpec(name, shape, request.dtype, kind, True, request.keying)
        if isinstance(stand_in, tf.Variable):
            tensor, kind = stand_in.handle, self._written_kind(stand_in.handle, frozen)
        else:
            trained = stand_in.dtype.is_floating and not frozen
            tensor, kind = stand_in, Kind.TRAINED if trained else Kind.FROZEN
        lookups, others = ([op for op in ops if op in needed] for ops in uses_of(tensor))
        constraint = self._constraints[name] if kind is Kind.TRAINED else None
        readers = [f"{op.name} (a {op.type} op)" for op in others]
        if constraint:
            readers.append("its constraint")
        is_embedding = bool(lookups) and not readers and kind in (Kind.TRAINED, Kind.FROZEN)
        shape = tuple(stand_in.shape)
        spec = VariableSpec(name, shape, stand_in.dtype, kind, is_embedding, constraint=constraint)
        if lookups and readers and spec.bytes >= LARGE_BYTES:
            self.warnings.append(
                f"The variable {name!r} is gathered from, but {readers[0]} reads it whole, so each "
                f"step moves and updates all {spec.bytes / 1e6:,.0f} MB of it. To shard it, apply "
                "that to the rows."
            )
        return spec

    def _written_kind(self, handle: tf.Tensor, frozen: bool) -> Kind:
        users = set(handle.consumers()) - self._own_ops
        writes = [op for op in users if op.type not in _READS]
        if not writes or frozen:
            return Kind.HELD if writes else Kind.FROZEN
        # Control inputs only order the ops, and say nothing of what is written.
        sources = upstream((tensor for op in writes for tensor in op.inputs[1:]), control=False)
        if any(op.type not in _ADDS for op in writes) or handle.op in sources:
            return Kind.AVERAGED
        return Kind.SUMMED if sources & self._data else Kind.TICKED


def _check_name(name: str) -> None:
    if name == "global_step" or name.startswith("trainer/"):
        raise ConfigError(f"The name {name!r} is the trainer's. Use context.step, or rename it.")


def _check(request: Request) -> None:
    name, dtype = request.name, request.dtype
    _check_name(name)
    if not request.shape.is_fully_defined():
        raise ConfigError(f"Variable {name!r} has shape {request.shape}. Give it every size.")
    if not (dtype.is_floating or dtype in (tf.int32, tf.int64)):
        raise ConfigError(f"Variable {name!r} is {dtype.name}. Use a float, int32 or int64.")
    if request.constraint:
        _check_constraint(request, request.constraint)


def _check_constraint(request: Request, constraint: Constraint) -> None:
    """It runs beside the variable, where nothing of the model's graph can be read."""
    problem = f"The constraint of {request.name!r}"
    if not (request.trainable and request.dtype.is_floating):
        raise ConfigError(f"{problem} follows each update, and nothing trains it. Remove it.")
    remedy = "Compute it from the variable, numbers and NumPy arrays alone."
    with tf.Graph().as_default() as graph:
        given = v1.placeholder(request.dtype, request.shape)
        try:
            result = tf.convert_to_tensor(constraint(given))
        except (RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(f"{problem} fails: {error} {remedy}") from error
    if result.graph is not graph or not tf.TensorSpec.from_tensor(given).is_compatible_with(result):
        raise ConfigError(f"{problem} gives {result}. Keep the type and the shape. {remedy}")
