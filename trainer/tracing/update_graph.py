"""Takes apart the ops with which TensorFlow's or Keras's optimizers update their variables.

A variable's update usually treats each entry, or each row, by itself. It then becomes a *rule*: an
Optimizer like any other, under which the variable can be packed with its like and sharded. All the
*rest* runs as it was built, on one shard. That is the counters, and updates that need a whole
variable, such as LAMB's.
"""

import dataclasses
import functools
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from trainer.base import tf_private
from trainer.base.digest import NodeDef
from trainer.base.graphs import scatter
from trainer.base.replay import Replay, needed_by
from trainer.base.variable_access import handles_of, written_by
from trainer.checkpoints.bundle import Slice
from trainer.optimizers import Constraint, Optimizer, Slot
from trainer.tracing.specs import VariableSpec

STEP = "step"
_BY_ENTRY = {
    *("Abs", "Add", "AddN", "AddV2", "Cast", "ClipByValue", "DivNoNan", "Equal", "Exp", "Greater"),
    *("GreaterEqual", "Identity", "Less", "LessEqual", "Log", "Log1p", "LogicalAnd", "LogicalNot"),
    *("LogicalOr", "Maximum", "Minimum", "Mul", "Neg", "NotEqual", "OnesLike", "Pow", "RealDiv"),
    *("Reciprocal", "Relu", "Rsqrt", "SelectV2", "Sign", "Sqrt", "Square", "SquaredDifference"),
    *("StopGradient", "Sub", "Tanh", "ZerosLike", "Unique", "UnsortedSegmentSum"),
    *("ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"),
}
_SPARSE_KERNEL = "ResourceSparseApply"
_ON_GIVEN_ROWS = ("ResourceGather", "ResourceScatter", _SPARSE_KERNEL)


@dataclasses.dataclass(frozen=True, eq=False)
class GraphVariable:
    """A variable in a graph that other code has built. One that is partitioned has several.

    `first` is the value of all its entries, if a checkpoint lacks it.
    """

    name: str
    handle: Tensor
    saved_as: Slice
    first: float = 0.0


class Gradient(NamedTuple):
    """Where an update takes a variable's gradient. A sparse one has `indices` and a `shape`."""

    name: str
    variable: GraphVariable
    values: Tensor
    indices: Tensor | None = None
    shape: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.values, self.indices, self.shape) if each is not None]


class UpdateGraph:
    """The ops that `writes` need, from the `gradients`, the `variables` and the `step`'s handle.

    Any other input is one of the `given` scalars. `rules` has one for each of the `specs` that can
    have one. `variables` and `gradients` are then those of the rest. Every rule gets the `scalars`
    that it reads from the workers, since only one shard holds them.
    """

    def __init__(
        self,
        *,
        writes: Collection[tf.Operation],
        gradients: Sequence[Gradient],
        variables: Sequence[GraphVariable],
        step: Tensor,
        specs: Sequence[VariableSpec],
        given: Sequence[Tensor] = (),
        unordered: Container[tf.Operation] = (),
    ) -> None:
        self.step, self.given, self.unordered = step, {t.name: t for t in given}, unordered
        self._by_handle = {variable.handle.name: variable for variable in variables}
        handles = [variable.handle for variable in variables]
        self.inputs = [step, *given, *handles, *(t for each in gradients for t in each.tensors)]
        _skip_identities(needed_by(writes, self.inputs))
        self.writes = {
            op: self._taken_by(op) for op in sorted(writes, key=tf_private.creation_order)
        }
        self._written = {
            op: set(filter(None, map(self.variable_of, written_by(op)))) for op in writes
        }
        families = self._families(gradients)
        self._in_families = {v for family in families.values() for v in family}
        self.rules: dict[str, Rule] = {}
        self._alike: dict[object, Rule] = {}
        ruled: set[GraphVariable] = set()
        for spec in specs:
            parts = [v for v in variables if v.saved_as.tensor.name == spec.name]
            own = [each for each in gradients if each.variable in parts]
            rules = {self._rule(each, families, spec) for each in own}
            rule = rules.pop() if len(own) == len(parts) and len(rules) == 1 else None
            if rule:
                self.rules[spec.name] = rule
                ruled.update(*(families[each.name] for each in own))
        self.variables = [variable for variable in variables if variable not in ruled]
        self.gradients = [each for each in gradients if each.variable not in ruled]
        self.scalars = sorted({name for rule in self.rules.values() for name in rule.scalars})
        self._rest_writes = [op for op in self.writes if ruled.isdisjoint(self._written[op])]
        # The values of the scalars on the shard whose update is being built.
        self.arrived: Mapping[str, Tensor] = {}

    @functools.cached_property
    def digest(self) -> str:
        """The same for two updates that compute alike."""
        rules = [rule.digest for rule in self.rules.values()]
        return " ".join([self._rest.digest(self._rest_writes), *rules])

    def apply_rest(self, values: Mapping[str, Tensor]) -> tf.Operation:
        """Adds the rest, given each variable's handle and each other tensor, by their names."""
        return self._rest.add(values, "update").done(self._rest_writes)

    def variable_of(self, handle: Tensor) -> GraphVariable | None:
        return self._by_handle.get(handle.name)

    @functools.cached_property
    def _rest(self) -> Replay:
        inputs = {STEP: self.step, **self.given}
        inputs |= {variable.name: variable.handle for variable in self.variables}
        inputs |= {tensor.name: tensor for each in self.gradients for tensor in each.tensors}
        return Replay(needed_by(self._rest_writes, self.inputs), inputs, [STEP], self.unordered)

    def _taken_by(self, write: tf.Operation) -> set[str]:
        """The names of the tensors from which a write follows."""
        return {given.name for op in needed_by([write], self.inputs) for given in op.inputs}

    def _changed_by(self, writes: Iterable[tf.Operation]) -> set[GraphVariable]:
        return {variable for op in writes for variable in self._written[op]}

    def _families(self, gradients: Sequence[Gradient]) -> dict[str, set[GraphVariable]]:
        """For each gradient: the variables that it changes, or that follow from those."""
        takers: dict[str, list[tf.Operation]] = {}
        for write, names in self.writes.items():
            for name in names:
                takers.setdefault(name, []).append(write)
        families = {}
        for gradient in gradients:
            family, pending = set(), {gradient.variable}
            pending |= self._changed_by(takers.get(gradient.values.name, ()))
            while pending:
                family |= pending
                readers = (op for each in pending for op in takers.get(each.handle.name, ()))
                pending = self._changed_by(readers) - family
            families[gradient.name] = family
        return families

    def _rule(
        self, gradient: Gradient, families: Mapping[str, set[GraphVariable]], spec: VariableSpec
    ) -> "Rule | None":
        family, weights = families[gradient.name], gradient.variable
        is_apart = sum(not family.isdisjoint(other) for other in families.values()) == 1
        slots = [v for v in self._by_handle.values() if v in family and v is not weights]
        like = (weights.saved_as.shape, weights.saved_as.tensor.dtype)
        is_alike = all((v.saved_as.shape, v.saved_as.tensor.dtype) == like for v in slots)
        is_usable = (
            spec.shape and spec.dtype.is_floating and all(_slot(weights, v).name for v in slots)
        )
        if not (is_apart and is_alike and is_usable):
            return None
        if gradient.indices is not None and not spec.is_embedding:
            return None
        writes = [op for op in self.writes if not family.isdisjoint(self._written[op])]
        ops = needed_by(writes, self.inputs)
        if not _is_separable(ops, gradient, [variable.handle for variable in family]):
            return None
        if gradient.indices is not None and not _only_sums(gradient.values, ops):
            return None
        ops |= needed_by(self._earlier_writes(ops), self.inputs)
        taken = {given.name for op in ops for given in op.inputs}
        others = [v for v in self._by_handle.values() if v.handle.name in taken and v not in family]
        scalars = {v.name: v.handle for v in others}
        scalars |= {name: tensor for name, tensor in self.given.items() if name in taken}
        own = {tensor.name for tensor in (self.step, *gradient.tensors, *scalars.values())}
        own |= {variable.handle.name for variable in family}
        is_closed = all(tensor.name in own for tensor in self.inputs if tensor.name in taken)
        if not is_closed or any(v.saved_as.shape or v in self._in_families for v in others):
            return None
        rule = Rule(self, gradient, slots, ops, scalars)
        return self._alike.setdefault((rule.digest, *rule.slots_for(is_embedding=False)), rule)

    def _earlier_writes(self, ops: Iterable[tf.Operation]) -> list[tf.Operation]:
        """The writes to counters that some ops wait for."""
        seen, stack = set(), list(ops)
        while stack:
            op = stack.pop()
            if op not in seen and op not in self.unordered:
                seen.add(op)
                stack += [*(given.op for given in op.inputs), *op.control_inputs]
        writes = seen & self.writes.keys()
        return [op for op in writes if self._in_families.isdisjoint(self._written[op])]


class Rule(Optimizer):
    """One variable's update, for any variables that are updated alike. `scalars` are by name."""

    def __init__(
        self,
        update: UpdateGraph,
        gradient: Gradient,
        slots: Sequence[GraphVariable],
        ops: Collection[tf.Operation],
        scalars: Mapping[str, Tensor],
    ) -> None:
        super().__init__()
        self._update, self.scalars = update, list(scalars)
        self._takes_rows = gradient.indices is not None
        self._slots = [_slot(gradient.variable, variable) for variable in slots]
        state = [variable.handle for variable in (gradient.variable, *slots)]
        users = [op for op in ops if any(h is own for h in handles_of(op) for own in state)]
        self._writes = sorted(filter(written_by, users), key=tf_private.creation_order)
        self.lazy = self._takes_rows and all(op.type.startswith(_ON_GIVEN_ROWS) for op in users)
        inputs = {f"gradient {n}": tensor for n, tensor in enumerate(gradient.tensors)}
        inputs |= {f"state {n}": handle for n, handle in enumerate(state)}
        inputs |= {STEP: update.step, **scalars}
        by_value = [STEP, *(name for name in scalars if name not in update.given)]
        self._replay = Replay(ops, inputs, by_value, update.unordered)
        self._is_one_kernel = len(users) == 1 and users[0].type.startswith(_SPARSE_KERNEL)
        if self._is_one_kernel:
            self._replay.edit(users[0], _make_dense)
        self.digest = f"{self._replay.digest(self._writes)} {self.scalars}"

    def slots_for(self, *, is_embedding: bool) -> list[Slot]:
        return self._slots

    def apply(
        self,
        state: Sequence[tf.Variable],
        gradient: Tensor,
        rows: Tensor | None,
        step: Tensor,
        first_step: int | None,
        known: Sequence[Tensor] = (),
        constraint: Constraint | None = None,
    ) -> tf.Operation:
        tensors = [gradient]
        if self._takes_rows:
            shape = tf.raw_ops.VariableShape(input=state[0].handle, out_type=tf.int64)
            tensors += [tf.cast(rows, tf.int64), shape]
        elif rows is not None:
            tensors = [self.for_every_row(state[0], gradient, rows)]
        values = {f"gradient {n}": tensor for n, tensor in enumerate(tensors)}
        handles = [variable.handle for variable in state]
        if self._is_one_kernel:
            with tf.control_dependencies(tensors):
                handles = [_holding(each) for each in known or [v.sparse_read(rows) for v in state]]
        values |= {f"state {n}": handle for n, handle in enumerate(handles)}
        values |= {STEP: step, **{name: self._update.arrived[name] for name in self.scalars}}
        with tf.control_dependencies(tensors):
            copies = self._replay.add(values, "update")
        done = copies.done(self._writes)
        if not self._is_one_kernel:
            return done
        with tf.control_dependencies([done]):
            new = [tf.raw_ops.ReadVariableOp(resource=h, dtype=gradient.dtype) for h in handles]
        return tf.group([scatter(v, rows, each) for v, each in zip(state, new, strict=True)])


def _make_dense(op: tf.Operation, node: NodeDef) -> None:
    """A sparse kernel goes row by row. Its dense twin is quicker on a copy of the same rows."""
    del node.input[[argument.name for argument in op.op_def.input_arg].index("indices")]
    del node.attr["Tindices"]
    node.op = op.type.replace("Sparse", "")


def _holding(values: Tensor) -> Tensor:
    """The handle of a variable that is new in each run, and has these values."""
    handle = tf.raw_ops.VarHandleOp(
        dtype=values.dtype, shape=values.shape, shared_name=tf_private.ANONYMOUS_NAME
    )
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=values)]):
        return tf.identity(handle)


def _skip_identities(ops: Iterable[tf.Operation]) -> None:
    """Keras passes all the gradients through one op, by which each would seem to need all."""
    for op in ops:
        if op.type == "IdentityN" and not op.control_inputs:
            for given, output in zip(list(op.inputs), op.outputs, strict=True):
                tf_private.redirect(output, given)


def _slot(weights: GraphVariable, variable: GraphVariable) -> Slot:
    """The slot that a variable is, if its name has the weights' in it. Otherwise it has no name."""
    prefix, _, name = variable.saved_as.tensor.name.partition(f"{weights.saved_as.tensor.name}/")
    return Slot(name, variable.first, prefix=prefix)


def _only_sums(values: Tensor, ops: Container[tf.Operation]) -> bool:
    """Whether rows that a sparse gradient has twice count as their sum, which a rule is given."""
    for op in (op for op in values.consumers() if op in ops):
        others = [given for given in op.inputs if given is not values]
        is_scaled = op.type == "Mul" and len(others) == 1 and others[0].shape.rank == 0
        if is_scaled or op.type in ("Neg", "Identity", "Cast"):
            if not _only_sums(op.outputs[0], ops):
                return False
        elif op.type not in ("UnsortedSegmentSum", "ResourceScatterAdd", "ResourceScatterSub"):
            return False
    return True


def _is_separable(
    ops: Collection[tf.Operation], gradient: Gradient, handles: Sequence[Tensor]
) -> bool:
    """Whether no entry's update depends on another row or, if it is dense, on another entry."""
    # The tensors that have a value for each entry or row, and those that count the rows.
    varying = {tensor.name for tensor in (*gradient.tensors[:2], *handles)}
    sizes = {tensor.name for tensor in gradient.tensors[2:]}
    for op in sorted(ops, key=tf_private.creation_order):
        given, results = list(op.inputs), {output.name for output in op.outputs}
        is_sum = op.type == "UnsortedSegmentSum" and given[0].name in varying
        if is_sum and given.pop().name not in sizes:
            return False
        names = {tensor.name for tensor in given}
        if (op.type == "Shape" and names & varying) or (
            names & sizes and op.type in ("Cast", "Identity", "StridedSlice")
        ):
            sizes |= results
        elif names & (varying | sizes):
            is_known = op.type in _BY_ENTRY or op.type.startswith(
                ("ResourceApply", *_ON_GIVEN_ROWS)
            )
            if op.type == "GatherV2":
                is_known = given[1].name in varying and tf.get_static_value(given[2]) == 0
            if op.type.startswith(("ResourceGather", "ResourceScatter")):
                is_known = given[1].name in varying
            others = [tensor for tensor in given if tensor.name not in varying]
            if not is_known or names & sizes or any(t.shape.rank != 0 for t in others):
                return False
            varying |= results
    return True


class TracedOptimizer(Optimizer):
    """An optimizer whose update is a graph that other code has built."""

    def trace(self, specs: Sequence[VariableSpec]) -> UpdateGraph:
        """Gives the update of these variables."""
        raise NotImplementedError
