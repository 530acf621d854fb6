"""Copies some of one graph's ops into other graphs, where they get other inputs and variables.

Code that made its own variables can then be run on the trainer's, without being called again.
"""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

import tensorflow as tf

from trainer.base import tf_private
from trainer.base.digest import NodeDef, definition_digest
from trainer.base.graph_search import upstream
from trainer.base.graphs import Node
from trainer.base.variable_access import handles_of, written_by

v1 = tf.compat.v1
_GATE = "^replay/gate"
# The op that does to a tensor what each of these does to a variable.
_ON_VALUES = {
    "ReadVariableOp": "Identity",
    "ResourceGather": "GatherV2",
    "ResourceGatherNd": "GatherNd",
}


def needed_by(nodes: Iterable[Node], inputs: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The ops that compute these nodes from some `inputs`, whatever else they wait for."""
    given = {tensor.name for tensor in inputs}
    stack = [n if isinstance(n, tf.Operation) else n.op for n in nodes if n.name not in given]
    found: set[tf.Operation] = set()
    while stack:
        op = stack.pop()
        if op not in found:
            found.add(op)
            stack += [tensor.op for tensor in op.inputs if tensor.name not in given]
    return found


class Replay:
    """A copy of some `ops`, in which anything that is not among them comes from the `inputs`.

    An input may be a variable's handle. If its name is in `by_value`, `add` takes a tensor for it,
    and the ops' writes to it are forgotten. The ops keep the order that they had, also where it
    came by way of other ops, unless those are `unordered`.
    """

    def __init__(
        self,
        ops: Collection[tf.Operation],
        inputs: Mapping[str, tf.Tensor],
        by_value: Container[str] = (),
        unordered: Container[tf.Operation] = (),
    ) -> None:
        self._ops, self._unordered = ops, unordered
        self._sources = {name: f"replay/input_{index}" for index, name in enumerate(inputs)}
        self._renamed = {tensor.name: self._sources[name] for name, tensor in inputs.items()}
        self._earlier: dict[tf.Operation, frozenset[str]] = {}
        self._definition = v1.GraphDef()
        # What an input had waited for still comes before whatever takes it.
        self._before_inputs = upstream(inputs.values())
        early = self._before_inputs.intersection(ops)
        self._first = frozenset(op.name for op in early if written_by(op))
        in_order = sorted(ops, key=tf_private.creation_order)
        nodes = {op: self._copy(op) for op in in_order}
        users: dict[str, list[tf.Operation]] = {}
        for op in in_order:
            for handle in handles_of(op):
                users.setdefault(handle.name, []).append(op)
        for name, handle in inputs.items():
            if name in by_value:
                self._take_value(handle, {op: nodes[op] for op in users.get(handle.name, ())})
        if in_order:
            graph = in_order[0].graph
            self._definition.versions.CopyFrom(graph.graph_def_versions)
            self._definition.library.function.extend(tf_private.called(graph, nodes.values()))
        self._used = {given for node in self._definition.node for given in node.input}

    def edit(self, op: tf.Operation, change: Callable[[tf.Operation, NodeDef], None]) -> None:
        """Changes the copy of an op."""
        change(op, next(node for node in self._definition.node if node.name == op.name))

    def uses(self, name: str) -> bool:
        """Whether any of the ops takes this input."""
        return self._sources[name] in self._used

    def has(self, node: Node) -> bool:
        return node.name in self._renamed or getattr(node, "op", node) in self._ops

    def digest(self, results: Sequence[Node]) -> str:
        """The same for two replays that compute alike from inputs in the same order."""
        names = [self._renamed.get(node.name, node.name) for node in results]
        inputs = [_GATE.removeprefix("^"), *self._sources.values()]
        return definition_digest(self._definition, names, inputs, is_exact=True)

    def add(self, values: Mapping[str, tf.Tensor], name: str) -> "Replayed":
        """Adds the ops to the default graph, given a value for each input that it `uses`."""
        graph = v1.get_default_graph()
        given = {self._sources[key]: value for key, value in values.items()}
        if graph.building_function:
            given = {source: graph.capture(value) for source, value in given.items()}
        # An import ignores the control dependencies that are in force, and this constant does not.
        mapped = {**given, _GATE: tf.constant(True)}
        scope = f"{graph.unique_name(name)}/"
        if self._definition.node:
            used = {source: mapped[source] for source in mapped.keys() & self._used}
            tf.graph_util.import_graph_def(self._definition, used, name=scope)
        return Replayed(graph, scope, {n: given.get(s) for n, s in self._renamed.items()})

    def _copy(self, op: tf.Operation) -> NodeDef:
        node = self._definition.node.add()
        node.CopyFrom(op.node_def)
        node.ClearField("device")
        node.attr.pop("_class", None)
        if op.type == "HashTableV2":
            # A server would keep a table that has a name, and refuse other contents for it later.
            node.attr["shared_name"].s, node.attr["use_node_name_sharing"].b = b"", False
        del node.input[:]
        node.input.extend(self._renamed.get(given.name, given.name) for given in op.inputs)
        awaited = frozenset().union(*map(self._last_kept, op.control_inputs))
        values = (given for given in op.inputs if given.dtype != tf.resource)
        if op not in self._before_inputs and any(given.name in self._renamed for given in values):
            awaited |= self._first
        node.input.extend(f"^{name}" for name in sorted(awaited))
        if handles_of(op):
            node.input.append(_GATE)
        return node

    def _last_kept(self, start: tf.Operation) -> frozenset[str]:
        """The names of the kept ops that stand for one that may have been left out."""
        known, stack = self._earlier, [start]
        while stack:
            op = stack[-1]
            if op in self._ops or op in self._unordered or op.type == "NextIteration":
                known[op] = frozenset([op.name] if op in self._ops else [])
            elif op not in known:
                before = [*(given.op for given in op.inputs), *op.control_inputs]
                if pending := [each for each in before if each not in known]:
                    stack += pending
                    continue
                known[op] = frozenset().union(*(known[each] for each in before))
            stack.pop()
        return known[start]

    def _take_value(self, handle: tf.Tensor, users: Mapping[tf.Operation, NodeDef]) -> None:
        """Has the users of a variable read a tensor, or else a new variable that holds it."""
        source = self._renamed[handle.name]
        is_written = any(each is handle for op in users for each in written_by(op))
        on_variable = []
        for op, node in users.items():
            if op.type == "VariableShape":
                _make_constant(
                    node, tf_private.spec_of(handle).shape.as_list(), op.outputs[0].dtype
                )
            elif op.type in _ON_VALUES and not is_written:
                node.input[0] = source
                self._read_value(op, node, tf_private.spec_of(handle).dtype)
            else:
                on_variable.append(node)
        if on_variable:
            holder = self._hold(source, tf_private.spec_of(handle).dtype)
            for node in on_variable:
                node.input[:] = [holder if given == source else given for given in node.input]
                node.input.append(f"^{holder}/assign")

    def _read_value(self, op: tf.Operation, node: NodeDef, dtype: tf.DType) -> None:
        node.op = _ON_VALUES[op.type]
        node.input.remove(_GATE)
        for name in ("dtype", "validate_indices"):
            node.attr.pop(name, None)
        node.attr["Tparams" if "Gather" in op.type else "T"].type = dtype.as_datatype_enum
        if op.type == "ResourceGather":
            axis = self._definition.node.add(name=f"{op.name}/replay/axis")
            _make_constant(axis, op.get_attr("batch_dims"), tf.int32)
            node.attr["Taxis"].type = tf.int32.as_datatype_enum
            node.input.insert(2, axis.name)

    def _hold(self, source: str, dtype: tf.DType) -> str:
        """Adds a variable that is new in each run, and has a tensor's value. Returns its name."""
        nodes, name = self._definition.node, f"{source}/variable"
        holder = nodes.add(name=name, op="VarHandleOp", input=[_GATE])
        holder.attr["shared_name"].s = tf_private.ANONYMOUS_NAME
        holder.attr["shape"].shape.unknown_rank = True
        assign = nodes.add(name=f"{name}/assign", op="AssignVariableOp", input=[name, source])
        holder.attr["dtype"].type = assign.attr["dtype"].type = dtype.as_datatype_enum
        return name


def _make_constant(node: NodeDef, value: int | list[int], dtype: tf.DType) -> None:
    node.op = "Const"
    node.ClearField("input")
    node.ClearField("attr")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
    node.attr["dtype"].type = dtype.as_datatype_enum


class Replayed:
    """One copy of a Replay's ops. Indexing it by a node of the original gives that node's copy."""

    def __init__(self, graph: tf.Graph, scope: str, given: Mapping[str, tf.Tensor | None]) -> None:
        self._graph, self._scope, self._given = graph, scope, given

    def __getitem__(self, node: Node) -> Node:
        if node.name in self._given:
            return self._given[node.name]
        return self._graph.as_graph_element(self._scope + node.name)

    def done(self, ops: Iterable[tf.Operation]) -> tf.Operation:
        """Builds an op that waits for some. A branch or a loop runs only what its outputs need."""
        copies = [self[op] for op in ops]
        inner = [op for op in copies if tf_private.functions_of(op)]
        return tf.group(copies, [tf.identity(output) for op in inner for output in op.outputs])
