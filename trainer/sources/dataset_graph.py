"""Inspects a tf.data.Dataset's graph, and makes copies of it that repeat exactly.

TensorFlow's order depends on how many iterators a process has made, or on no seed at all. A copy
whose seeds come from the epoch's number gives the same rows in every process.
"""

import contextlib
import itertools
import uuid
import weakref
from collections.abc import Iterator, MutableSequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from trainer.base import tf_private
from trainer.base.hashing import stable_seed

# These can end a dataset that repeats for ever.
_ENDERS = {"TakeDataset", "TakeWhileDataset", "ZipDataset"}
# Ops with which a Keras layer or a tf.random.Generator moves on to its next seed.
_SEED_STEPS = {"AssignVariableOp", "RngReadAndSkip"}
# Arrays of this size are kept out of the graph, which is copied for each epoch.
_LARGE_BYTES = 1 << 16
# TensorFlow writes a graph as one message, of at most 2 GB.
_MOST_BYTES = 1500 << 20


class DatasetGraph:
    """A dataset's graph. It `is_known` unless TensorFlow cannot write it out, as at 2 GB."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        # The copies share its caches and call its Python functions, so it must stay alive.
        self._dataset = dataset
        graph = _graph_of(dataset)
        self.is_known = bool(graph.node)
        nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
        ops = [node.op for node in nodes]
        batchings = sum("BatchDataset" in op or "GroupByWindow" in op for op in ops)
        self.has_batching = batchings > ops.count("UnbatchDataset")
        repeats = any(
            node.op == "RepeatDataset" and (_constant(graph.node, node.input[1]) or 0) < 0
            for node in graph.node
        )
        cardinality = int(dataset.cardinality())
        self.is_endless = cardinality == tf.data.INFINITE_CARDINALITY or (
            cardinality < 0 and repeats and _ENDERS.isdisjoint(ops)
        )
        self.may_be_endless = self.is_endless or (
            cardinality < 0 and ("GeneratorDataset" in ops or not self.is_known)
        )
        self.is_random = any(map(_varies, nodes))
        self._written = self._without_arrays(graph) if self.is_random else None

    def of_epoch(self, seed: int, epoch: int, keeps_seeds: bool) -> tf.data.Dataset:
        """Returns the dataset as it is in one epoch of a run.

        Seeds of its own are unchanged in the first epoch, and in all if it `keeps_seeds`.
        """
        if self._written is None:
            return self._dataset
        graph = tf.compat.v1.GraphDef.FromString(self._written)
        _Seeder(graph, seed, epoch, keeps_seeds or not epoch).seed_all()
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        return tf.data.experimental.from_variant(variant, self._dataset.element_spec)

    def _without_arrays(self, graph: tf.compat.v1.GraphDef) -> bytes:
        """Serializes the graph, with each large constant read from a variable instead."""
        for node in [node for node in graph.node if node.op == "Const"]:
            if node.attr["value"].ByteSize() < _LARGE_BYTES:
                continue
            written, name = node.attr["value"].tensor, uuid.uuid4().hex
            value = tf.io.parse_tensor(written.SerializeToString(), written.dtype)
            handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=name)
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            weakref.finalize(self, _destroy, handle).atexit = False
            variable = graph.node.add(name=f"{node.name}/variable", op="VarHandleOp")
            variable.attr["dtype"].type = value.dtype.as_datatype_enum
            variable.attr["shape"].shape.CopyFrom(value.shape.as_proto())
            variable.attr["shared_name"].s = name.encode()
            node.op = "ReadVariableOp"
            node.input.append(variable.name)
            del node.attr["value"]
        return bytes(graph.SerializeToString())


def _destroy(handle: tf.Tensor) -> None:
    with tf.__internal__.eager_context.eager_mode():
        tf.raw_ops.DestroyResourceOp(resource=handle)


def _graph_of(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef:
    """Returns a dataset's graph, or an empty one if it cannot be written out."""
    graph = tf.compat.v1.GraphDef()
    if tf_private.bytes_in(dataset) < _MOST_BYTES:
        with contextlib.suppress(tf.errors.OpError):
            variant = tf.data.experimental.to_variant(dataset)
            written = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
            graph.ParseFromString(written.numpy())
    return graph


class _Seeder:
    """Gives each random op of a dataset's graph the seeds of one epoch, in place."""

    def __init__(
        self, graph: tf.compat.v1.GraphDef, seed: int, epoch: int, keeps_seeds: bool
    ) -> None:
        self._nodes = graph.node
        self._functions = {each.signature.name: each for each in graph.library.function}
        self._seed, self._epoch, self._keeps_seeds = seed, epoch, keeps_seeds
        self._draws = itertools.count()
        self._seeded: set[str] = set()

    def seed_all(self) -> None:
        # A cache keeps whichever epoch filled it, so what comes before one never changes.
        cached: set[str] = set()
        for node in reversed(self._nodes):
            if node.op.startswith("CacheDataset") or node.name in cached:
                cached.update(node.input)
        for node in list(self._nodes):
            self._seed_node(node, self._nodes, is_fixed=node.name in cached)

    def _seed_node(self, node: NodeDef, nodes: MutableSequence[NodeDef], *, is_fixed: bool) -> None:
        inputs = tf_private.input_names(node.op)
        for flag in ("reshuffle_each_iteration", "rerandomize_each_iteration"):
            is_fixed |= flag in node.attr and not node.attr[flag].b
        if "seed2" in inputs:
            first, second = inputs.index("seed"), inputs.index("seed2")
            given = _constant(nodes, node.input[first])
            if given is not None:
                # TensorFlow computes the second seed only where there is a seed.
                is_seeded = bool(given) or _constant(nodes, node.input[second]) != 0
                seed = self._seed_for(given if is_seeded else None, is_fixed)
                self._feed(node, first, nodes, "Const", seed)
            if "seed_generator" in inputs:
                self._feed(node, inputs.index("seed_generator"), nodes, "DummySeedGenerator")
        elif is_random(node):
            is_seeded = bool(_attribute(node, "seed") or _attribute(node, "seed2"))
            given = _attribute(node, "seed") if is_seeded else None
            node.attr["seed"].i = self._seed_for(given, is_fixed)
        if is_sloppy(node):
            node.attr["deterministic"].s = b"true"
        called = list(self._called_by(node))
        for function in called:
            if function.signature.name not in self._seeded:
                self._seeded.add(function.signature.name)
                for inner in list(function.node_def):
                    self._seed_node(inner, function.node_def, is_fixed=is_fixed)
        # Calls that run side by side would take their draws in any order.
        if "num_parallel_calls" in inputs and any(map(self._draws_in_turn, called)):
            after = len(inputs) - inputs.index("num_parallel_calls")
            self._feed(node, len(node.input) - after, nodes, "Const", 1)

    def _seed_for(self, given: int | None, is_fixed: bool) -> int:
        """Returns an op's seed in this epoch. Ops that were given one seed keep drawing alike."""
        if given is not None:
            return given if is_fixed or self._keeps_seeds else stable_seed(given, str(self._epoch))
        if is_fixed:
            # Training and evaluation may cut the same shuffle in two, and must agree on it.
            return 1
        return 1 + stable_seed(self._seed, f"epoch {self._epoch} draw {next(self._draws)}")

    def _feed(
        self,
        node: NodeDef,
        index: int,
        nodes: MutableSequence[NodeDef],
        op: str,
        value: int | None = None,
    ) -> None:
        """Replaces one of a node's inputs with a new op, which is a constant if it has a value."""
        source = NodeDef(name=f"{node.name}/input_{index}", op=op)
        if value is not None:
            source.attr["dtype"].type = tf.int64.as_datatype_enum
            source.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
        nodes.append(source)
        output = "handle" if value is None else "output"
        node.input[index] = source.name if nodes is self._nodes else f"{source.name}:{output}:0"

    def _called_by(self, node: NodeDef) -> Iterator[FunctionDef]:
        for key in sorted(node.attr):
            for function in (node.attr[key].func, *node.attr[key].list.func):
                if function.name in self._functions:
                    yield self._functions[function.name]

    def _draws_in_turn(self, function: FunctionDef) -> bool:
        """Returns whether a function's result depends on how often it has been called."""
        return any(
            is_random(node)
            or node.op in _SEED_STEPS
            or any(map(self._draws_in_turn, self._called_by(node)))
            for node in function.node_def
        )


def _varies(node: NodeDef) -> bool:
    """Returns whether two passes over a dataset that has this node may differ."""
    is_shuffle = "seed2" in tf_private.input_names(node.op)
    return is_shuffle or is_random(node) or is_sloppy(node) or node.op in _SEED_STEPS


def is_random(node: NodeDef) -> bool:
    return tf_private.has_attribute(node.op, "seed2")


def is_sloppy(node: NodeDef) -> bool:
    return "deterministic" in node.attr and node.attr["deterministic"].s == b"false"


def _attribute(node: NodeDef, name: str) -> int:
    return node.attr[name].i if name in node.attr else 0


def _constant(nodes: MutableSequence[NodeDef], reference: str) -> int | None:
    """Returns the value of an integer input, or None if it is computed."""
    name = reference.partition(":")[0]
    found = (node for node in nodes if node.name == name and node.op == "Const")
    return next((int(tf.make_ndarray(node.attr["value"].tensor)) for node in found), None)
