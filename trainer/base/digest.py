"""A digest of what a graph computes, which is the same in every process that builds it.

It covers ops, their attributes, constants and wiring. It leaves out names, devices, the seeds of
stateful ops, the texts of assertions, and the order of a sum's terms, which may be that of a set.
It cannot see into a Python callback. An *exact* digest also covers every order that could change a
result, at the price of sometimes differing for two builds that compute the same.
"""

import graphlib
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from trainer.base.graphs import Node

NodeDef: TypeAlias = tf.compat.v1.NodeDef
AttrValue: TypeAlias = tf.compat.v1.AttrValue
# Attributes that hold a name, or a number that counts the graph's earlier ops.
_INCIDENTAL = {
    *("container", "debug_name", "frame_name", "message", "shared_name", "token"),
    *("seed", "seed2"),
}
# Ops whose inputs only say something to the user.
_MESSAGES = {"Assert", "Print", "PrintV2"}
_ASSOCIATIVE = {"Add", "AddN", "AddV2", "LogicalAnd", "LogicalOr", "Maximum", "Minimum", "Mul"}


def graph_digest(graph: tf.Graph, results: Iterable[Node], *, is_exact: bool = False) -> str:
    """A digest of everything that these results need."""
    definition = graph.as_graph_def()
    # A placeholder's name may have a layer's in it, so its place among the others stands for it.
    placeholders = [node.name for node in definition.node if node.op == "Placeholder"]
    names = [node.name for node in results]
    return definition_digest(definition, names, placeholders, is_exact=is_exact)


def definition_digest(
    definition: tf.compat.v1.GraphDef, results: list[str], inputs: Sequence[str], *, is_exact: bool
) -> str:
    """The same for nodes by name, in a graph that has these `inputs`."""
    known = {name: _hash("Placeholder", place) for place, name in enumerate(inputs)}
    return f"{_Digester(definition, is_exact).of(definition.node, results, known):016x}"


class _Digester:
    """Digests a graph's nodes, and each function that they call."""

    def __init__(self, definition: tf.compat.v1.GraphDef, is_exact: bool) -> None:
        self._is_exact = is_exact
        # Variables and lookup tables that are alike differ only in their places.
        handles = [node.name for node in definition.node if not node.input and node.op != "Const"]
        self._places = {name: place for place, name in enumerate(handles) if is_exact}
        self._functions = {each.signature.name: each for each in definition.library.function}
        self._function_digests: dict[str, int] = {}

    def of(self, nodes: Sequence[NodeDef], results: list[str], known: Mapping[str, int]) -> int:
        """The digest of `results`. `known` has the digests of the inputs, by name."""
        by_name = {node.name: node for node in nodes}
        # The edge that closes an old-style loop is cut, and its body counts as a result.
        loop_ends = [node.name for node in nodes if node.op == "NextIteration"]
        results = [*results, *loop_ends]
        inputs: dict[str, list[str]] = {}
        pending = [_producer(result) for result in results]
        while pending:
            name = pending.pop()
            if name not in inputs and name not in known:
                given = () if by_name[name].op in _MESSAGES else by_name[name].input
                inputs[name] = [each for each in given if _producer(each) not in loop_ends]
                pending += map(_producer, inputs[name])
        digests = dict(known)
        producers = {name: map(_producer, given) for name, given in inputs.items()}
        for name in graphlib.TopologicalSorter(producers).static_order():
            if name not in known:
                digests[name] = self._node(by_name[name], inputs[name], digests, by_name)
        edges = [_edge(result, digests) for result in results]
        return _hash(edges if self._is_exact else sorted(edges))

    def _node(
        self,
        node: NodeDef,
        inputs: Sequence[str],
        digests: Mapping[str, int],
        by_name: Mapping[str, NodeDef],
    ) -> int:
        if node.op in _ASSOCIATIVE:
            # Adding digests makes (a + b) + c the same as a + (c + b).
            total = 0
            for given in inputs:
                producer = by_name.get(_producer(given))
                if producer is not None and producer.op == node.op:
                    total += digests[producer.name]
                else:
                    total += _hash(node.op, _edge(given, digests))
            return total % 2**64
        data = [_edge(given, digests) for given in inputs if not given.startswith("^")]
        control = sorted(_edge(given, digests) for given in inputs if given.startswith("^"))
        # A function takes the tensors that it captures in the order that it met them.
        is_call = any(value.HasField("func") for value in node.attr.values())
        if (node.op == "Pack" or is_call) and not self._is_exact:
            data.sort()
        attributes = [
            (name, self._attribute(value))
            for name, value in sorted(node.attr.items())
            if name not in _INCIDENTAL and not name.startswith("_")
        ]
        kind = self._function(node.op) if node.op in self._functions else node.op
        return _hash(kind, attributes, data, control, self._places.get(node.name))

    def _attribute(self, value: AttrValue) -> object:
        if value.HasField("func"):
            return self._function(value.func.name)
        if value.list.func:
            return [self._function(each.name) for each in value.list.func]
        if value.list.type or value.list.shape:
            # These repeat what the inputs say, in the inputs' order.
            return None
        return hashlib.blake2b(value.SerializeToString(deterministic=True)).digest()

    def _function(self, name: str) -> int:
        if name not in self._function_digests:
            function = self._functions[name]
            given, made = function.signature.input_arg, function.signature.output_arg
            arguments = {each.name: n if self._is_exact else 0 for n, each in enumerate(given)}
            results = [function.ret[each.name] for each in made]
            results += sorted(function.control_ret.values())
            self._function_digests[name] = self.of(function.node_def, results, arguments)
        return self._function_digests[name]


def _producer(reference: str) -> str:
    """The node in an input such as `name`, `name:1`, `name:output:1` or `^name`."""
    return reference.removeprefix("^").partition(":")[0]


def _edge(reference: str, digests: Mapping[str, int]) -> int:
    return _hash(digests[_producer(reference)], reference.partition(":")[2] or "0")


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())
