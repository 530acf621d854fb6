"""Finds a model's variables, and how it uses each, by building it in a scratch graph."""

import functools
import re
from collections.abc import Sequence, Set
from typing import Protocol, runtime_checkable

import tensorflow as tf

from trainer.base.graph_search import gathers_by, upstream, uses_of, with_inner_ops
from trainer.base.graphs import scratch_variable
from trainer.base.tf_private import ANONYMOUS_NAME
from trainer.checkpoints import contents
from trainer.errors import ConfigError, suggestion
from trainer.metrics import Metric
from trainer.model import Context, ModelLike
from trainer.optimizers import Constraint
from trainer.pipeline.batches import Batch
from trainer.schema import KeyForm, Schema
from trainer.tracing.building import BuiltModel, build_model, unknown_variable
from trainer.tracing.keyed_tables import KeyedTable
from trainer.tracing.random_ops import is_random, replacement_for
from trainer.tracing.specs import LARGE_BYTES, Initializer, Kind, Request, VariableSpec

v1 = tf.compat.v1
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_ADDS = {"AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatterAdd", "ResourceScatterSub"}
# These resources keep nothing from one step to the next. A static table is filled in each session.
_STATELESS = ("HashTable", "AnonymousHashTable", "TensorArray", "Stack", "Mutex", "SummaryWriter")
_VARIABLE_REMEDY = (
    "Make it with tf.compat.v1.get_variable. In a Keras model, make it with add_weight, in a layer "
    "that is an attribute of the model or of one of its layers, and not in a metric."
)
_OTHER_STATE_REMEDY = (
    "Keep what changes in a variable from get_variable or in a table from context.embedding, and "
    "take all data from the features."
)


class Inventory:
    """A model's variables in the order it made them, their initializers, and its metrics' names.

    Making one refuses a model that could not be trained, saved or resumed exactly.
    `warnings` are about things that will work, though not as their author may expect.
    """

    # Whether the model has given one itself. It then also answers for what checkpoints hold.
    is_declared = False

    def __init__(
        self, model: ModelLike, schema: Schema, seed: int, freeze: Sequence[re.Pattern[str]] = ()
    ) -> None:
        self.graph = tf.Graph()
        self.graph.seed = seed
        self.initializers: dict[str, Initializer] = {}
        self.warnings: list[str] = []
        self.tables: set[str] = set()  # the variables that are looked up, however they are updated
        self._schema = schema
        self._freeze = freeze
        self._stand_ins: dict[str, tf.Tensor | tf.Variable] = {}
        self._requests: dict[str, Request] = {}
        self._keyed: dict[str, Request] = {}
        # The ops with which a variable comes, as opposed to those that the model adds.
        self._own_ops: set[tf.Operation] = set()
        with self.graph.as_default():
            batch = Batch.placeholder(schema)
            self._features = batch.features
            self._data = {column.op for column in batch.columns.values()}

            def build(training: bool) -> BuiltModel:
                step = batch.stamp.step
                context = Context(training=training, step=step, schema=schema, run_seed=seed)
                built = build_model(model, batch, context, self._supply, summarize=True)
                self._check_can_resume(built)
                return built

            training = build(training=True)
            self.has_summaries = bool(training.summaries)
            # A lookup table cannot be filled in a loop.
            self.steps_alone = bool(v1.get_collection(v1.GraphKeys.TABLE_INITIALIZERS))
            self._warn_of_nested_summaries()
            # Only what a step needs counts: a summary or an evaluation may read anything whole.
            self.step_results = training.results()
            needed = upstream(self.step_results)
            given = (training.gradients or {}).items()
            self._has_dense_gradient = {n for n, each in given if isinstance(each, tf.Tensor)}
            specs = {name: self._classify(name, needed) for name in self._stand_ins}

            evaluation = build(training=False)
            self.metric_names = ["loss", *evaluation.metrics]
            whole = [each for each in evaluation.metrics.values() if isinstance(each, Metric)]
            self.metric_columns = [column for each in whole for column in each.columns]
            needed = upstream(evaluation.results())
            only_evaluated = [name for name in self._stand_ins if name not in specs]
            specs |= {name: self._classify(name, needed) for name in only_evaluated}
            if only_evaluated:
                # A variable that is named after an op gets a new name in each build.
                for name in build(training=False).variables:
                    if name not in specs:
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
        if lookups is None or not all(op in self._variable_of_lookup for op in lookups):
            return None
        return {self._variable_of_lookup[op] for op in lookups}

    @functools.cached_property
    def key_forms(self) -> dict[str, KeyForm]:
        """For each keyed table, what the model made the keys of its first lookup from."""
        columns = self._schema.table.inputs if self._schema.table else ()
        keyed = {
            self._features[c.value_name].ref(): c for c in columns if c.is_key and c.value_name
        }
        forms = {}
        for name, request in self._keyed.items():
            assert request.keys is not None
            kind = "string" if request.keys.dtype == tf.string else "integer"
            forms[name] = KeyForm(kind, self._schema.revision)
            inputs = (
                given for op in upstream([request.keys], control=False) for given in op.inputs
            )
            for column in filter(None, (keyed.get(t.ref()) for t in (request.keys, *inputs))):
                is_number = column.type == "number" and not column.is_text
                forms[name] = KeyForm("number" if is_number else "cell", column.revision)
        return forms

    @functools.cached_property
    def _variable_of_lookup(self) -> dict[tf.Operation, str]:
        """Covers only the variables whose lookups all take the ids of the same feature."""
        feature_of_lookup: dict[tf.Operation, str] = {}
        for feature, ids in self._features.items():
            feature_of_lookup.update(dict.fromkeys(gathers_by(ids) or (), feature))
        variables: dict[tf.Operation, str] = {}
        for name, stand_in in self._stand_ins.items():
            lookups = uses_of(getattr(stand_in, "handle", stand_in)).lookups
            if len({feature_of_lookup.get(op) for op in lookups}) == 1:
                variables.update(dict.fromkeys(lookups, name))
        return variables

    def _check_can_resume(self, built: BuiltModel) -> None:
        """Refuses state that no checkpoint would hold, and random ops that could not repeat."""
        held = {each.op for each in self._stand_ins.values() if isinstance(each, tf.Variable)}
        ops = list(with_inner_ops(upstream([*built.outputs, *built.results()])))
        for op in ops:
            if makes_state(op) and op not in held:
                remedy = _VARIABLE_REMEDY if op.type.startswith("Var") else _OTHER_STATE_REMEDY
                raise ConfigError(
                    f"The model reads {op.name!r} (a {op.type} op), which the trainer does not "
                    f"hold, so it would be neither trained nor saved. {remedy}"
                )
        for op in filter(is_random, ops):
            replacement_for(op)

    def _warn_of_nested_summaries(self) -> None:
        """No tensor can be fetched from inside a cond, a loop or a function."""
        count = 0
        for function in self.graph.as_graph_def().library.function:
            count += sum(node.op.endswith(("Summary", "SummaryV2")) for node in function.node_def)
        if count:
            self.warnings.append(
                f"{count} of the model's summaries are inside a cond, a loop, a tf.function or "
                "record_if, and will not be written. Make them outside it."
            )

    def _supply(self, request: Request) -> tf.Tensor | tf.Variable | KeyedTable:
        name = request.name
        if name in self._stand_ins and bool(request.keying) != (name in self._keyed):
            raise ConfigError(f"{name!r} names a variable and a keyed table. Rename one of them.")
        if request.keying:
            return self._keyed_table(request)
        if name not in self._stand_ins:
            _check_request(request)
            self.initializers[name] = request.initializer
            self._requests[name] = request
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
        """Tells from the `needed` ops how a variable is read and written."""
        stand_in = self._stand_ins[name]
        frozen = any(pattern.search(name) for pattern in self._freeze)
        suffixes = (*contents.KEYED_COLUMNS, contents.INDEX, contents.INDEX_ROWS)
        if any(name.endswith(s) and name.removesuffix(s) in self._keyed for s in suffixes):
            raise ConfigError(f"A checkpoint needs the name {name!r} for a keyed table. Rename it.")
        if name in self._keyed:
            self.tables.add(name)
            request = self._keyed[name]
            kind = Kind.FROZEN if frozen else Kind.TRAINED
            return VariableSpec(
                name, (0, request.shape[1]), request.dtype, kind, True, request.keying
            )
        if isinstance(stand_in, tf.Variable):
            tensor, kind = stand_in.handle, self._written_kind(stand_in.handle, frozen)
        else:
            trained = stand_in.dtype.is_floating and not frozen
            tensor, kind = stand_in, Kind.TRAINED if trained else Kind.FROZEN
        uses = uses_of(tensor)
        lookups = [op for op in uses.lookups if op in needed]
        if lookups:
            self.tables.add(name)
        request = self._requests[name]
        constraint = request.constraint if kind is Kind.TRAINED else None
        readers = [f"{op.name} (a {op.type} op)" for op in uses.others if op in needed]
        if constraint:
            readers.append("its constraint")
        if name in self._has_dense_gradient:
            readers.append("its gradient")
        is_embedding = bool(lookups) and not readers and kind in (Kind.TRAINED, Kind.FROZEN)
        shape = tuple(stand_in.shape)
        spec = VariableSpec(
            name, shape, stand_in.dtype, kind, is_embedding, None, constraint, request.l2
        )
        if lookups and readers and spec.bytes >= LARGE_BYTES:
            self.warnings.append(
                f"The variable {name!r} is gathered from, but {readers[0]} reads it whole, so each "
                f"step moves and updates all {spec.bytes / 1e6:,.0f} MB of it. To shard it, apply "
                "that to the rows."
            )
        return spec

    def _written_kind(self, handle: tf.Tensor, frozen: bool) -> Kind:
        """The kind of a variable that is not trainable, from the ops that write it."""
        users = set(handle.consumers()) - self._own_ops
        writes = [op for op in users if op.type not in _READS]
        if not writes:
            return Kind.FROZEN
        if frozen:
            return Kind.HELD
        return written_kind(handle, writes, self._data)


class DeclaredInventory(Inventory):
    """That of a model which was a graph already. The tasks' graphs may differ but for these."""

    is_declared = True

    def __init__(self, specs: Sequence[VariableSpec], *, steps_alone: bool) -> None:
        self.specs, self.step_results, self.graph = list(specs), [], tf.Graph()
        self.warnings, self.metric_names, self.metric_columns = [], [], []
        self.has_summaries, self.steps_alone = False, steps_alone
        self.key_forms = {}


@runtime_checkable
class DeclaringModel(Protocol):
    inventory: DeclaredInventory


def written_kind(
    handle: tf.Tensor, writes: Sequence[tf.Operation], data: Set[tf.Operation]
) -> Kind:
    """The kind of a variable that these ops write, given those that the batch comes from."""
    # Control inputs only order the ops, and say nothing of what is written.
    sources = upstream((tensor for op in writes for tensor in op.inputs[1:]), control=False)
    if any(op.type not in _ADDS for op in writes) or handle.op in sources:
        return Kind.AVERAGED
    return Kind.SUMMED if sources & data else Kind.TICKED


def makes_state(op: tf.Operation) -> bool:
    """Whether a resource begins at this op, as opposed to passing through it."""
    is_argument = op.type == "Placeholder" and op.graph.building_function
    return (
        any(map(_is_handle, op.outputs))
        and not (op.type == "VarHandleOp" and op.get_attr("shared_name") == ANONYMOUS_NAME)
        and not any(map(_is_handle, op.inputs))
        and not (is_argument or op.type.startswith(_STATELESS))
    )


def _is_handle(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype


def _check_name(name: str) -> None:
    if name == "global_step" or name.startswith("trainer/"):
        raise ConfigError(f"The name {name!r} is the trainer's. Use context.step, or rename it.")


def _check_request(request: Request) -> None:
    name, dtype = request.name, request.dtype
    _check_name(name)
    if not request.shape.is_fully_defined():
        raise ConfigError(f"Variable {name!r} has shape {request.shape}. Give it every size.")
    if not (dtype.is_floating or dtype in (tf.int32, tf.int64)):
        raise ConfigError(f"Variable {name!r} is {dtype.name}. Use a float, int32 or int64.")
    if request.constraint:
        _check_constraint(request, request.constraint)


def _check_constraint(request: Request, constraint: Constraint) -> None:
    """Refuses a constraint that could not run beside the variable, outside the model's graph."""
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
