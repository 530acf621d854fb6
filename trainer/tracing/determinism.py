"""Rewrites the ops whose results would differ after a restart, in any cond, loop or function too.

A random op would start again in each session, and alike on every worker, so it is replaced by a
stateless one. An op that calls functions is replaced by one that hands them a seed. That form has
no gradient, so rewriting comes after any gradients have been built.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graph_search import upstream
from trainer.base.graphs import Node, on_host
from trainer.errors import ConfigError
from trainer.tracing.random_ops import is_random, replacement_for

v1 = tf.compat.v1
_LOOPS = ("While", "StatelessWhile")
# These pass the inputs that `Tin` lists on to their functions.
_CALLS = (
    "PartitionedCall",
    "StatefulPartitionedCall",
    "If",
    "StatelessIf",
    "Case",
    "StatelessCase",
)


def ordered_sum(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    """A sum that repeats bit for bit. AddN reorders its inputs to reuse a buffer that is free."""
    return functools.reduce(tf.add, terms)


class DeterminismPass:
    """Makes repeatable the ops that the default graph gets between its creation and `apply`.

    Meanwhile the graph has no seed, so that only a seed which an op was given shows on it.
    """

    def __init__(self) -> None:
        self._graph = v1.get_default_graph()
        self._first = self._graph.version
        self._seed, self._graph.seed = self._graph.seed, None
        self._varying: dict[str, bool] = {}

    def apply(self, results: Iterable[Node], seed: Callable[[str], tf.Tensor]) -> None:
        """Rewrites the ops that the `results` need. `seed` gives a seed for any name."""
        self._graph.seed = self._seed
        ops = sorted(upstream(results, since=self._first), key=tf_private.creation_order)
        self._rewrite(ops, lambda number: seed(f"trainer/draw {number}"))

    def _rewrite(
        self, ops: Iterable[tf.Operation], seed_of: Callable[[int], tf.Tensor]
    ) -> list[tf.Operation]:
        """Replaces those of `ops` that vary, and returns them."""
        numbers: dict[object, int] = {}
        # Calls are numbered apart, so that the other draws do not depend on them.
        calls = itertools.count(2**20)
        varying = [op for op in ops if self._varies(op)]
        for op in varying:
            with tf.device(op.device), tf.control_dependencies(op.control_inputs):
                if _is_unordered(op):
                    outputs: Sequence[tf.Tensor] = [ordered_sum(op.inputs)]
                    done = outputs[0].op
                elif is_random(op):
                    # Ops that were given the same seed draw alike, as they do in TensorFlow.
                    given = (op.get_attr("seed"), op.get_attr("seed2"))
                    number = numbers.setdefault(given if any(given) else op, len(numbers))
                    with on_host():
                        seed = seed_of(number)
                    draw = replacement_for(op)
                    outputs = draw(op, seed)
                    done = outputs[0].op
                else:
                    with on_host():
                        seed = _fold_in(seed_of(next(calls)), 0)
                    done = self._seeded_call(op, seed)
                    outputs = done.outputs
            tf_private.redirect_control(op, done)
            for old, new in zip(op.outputs, outputs, strict=False):
                new.set_shape(old.shape)
                tf_private.redirect(old, new)
        return varying

    def _varies(self, op: tf.Operation) -> bool:
        names = itertools.chain(*tf_private.functions_of(op).values())
        return (
            is_random(op)
            or _is_unordered(op)
            or any(self._function_varies(op.graph, n) for n in names)
        )

    def _function_varies(self, graph: tf.Graph, function: str) -> bool:
        if function not in self._varying:
            ops = tf_private.open_function(graph, function).get_operations()
            self._varying[function] = any(map(self._varies, ops))
        return self._varying[function]

    def _seeded_call(self, op: tf.Operation, seed: tf.Tensor) -> tf.Operation:
        """A copy of an op that calls functions, with the seed as their last argument."""
        is_loop = op.type in _LOOPS
        if not (is_loop or op.type in _CALLS):
            raise ConfigError(
                f"{op.name!r} (a {op.type} op) calls a function that the trainer cannot make "
                "repeat after a restart. Use tf.function, tf.cond or tf.while_loop in its place."
            )
        attributes = dict(op.node_def.attr)
        attributes.pop("_output_shapes", None)
        for key, names in tf_private.functions_of(op).items():
            functions = attributes[key].list.func or [attributes[key].func]
            for function, name in zip(functions, names, strict=True):
                function.name = self._seeded_function(op.graph, name, returns_seed=key == "body")
        attributes["T" if is_loop else "Tin"].list.type.append(tf.int32.as_datatype_enum)
        dtypes = [output.dtype for output in op.outputs]
        if is_loop:
            dtypes.append(tf.int32)
            if attributes["output_shapes"].list.shape:
                attributes["output_shapes"].list.shape.append(tf.TensorShape([2]).as_proto())
        return op.graph.create_op(op.type, [*op.inputs, seed], dtypes, attrs=attributes)

    def _seeded_function(self, graph: tf.Graph, name: str, *, returns_seed: bool) -> str:
        """Adds a copy of a function that also takes a seed. A loop's body returns the next one."""
        function = tf_private.open_function(graph, name)
        with function.as_default():
            ops, seed = function.get_operations(), v1.placeholder(tf.int32, [2])
            # So that its results are redirected like any other use of them.
            function.outputs = [tf.identity(output) for output in function.outputs]
            function.control_outputs = [tf.group(function.control_outputs)]
            replaced = self._rewrite(ops, functools.partial(_fold_in, seed))
            function.inputs.append(seed)
            if returns_seed:
                function.outputs.append(_fold_in(seed, 2**30))
        return tf_private.add_function(function, without=replaced)


def _fold_in(seed: tf.Tensor, number: int) -> tf.Tensor:
    """Another seed, unrelated to that for any other number. It is int32, as XLA requires."""
    key = tf.bitwise.bitwise_xor(seed, tf.constant([number, 0], seed.dtype))
    return tf.raw_ops.StatelessRandomUniformInt(shape=[2], seed=key, minval=0, maxval=2**31 - 1)


def _is_unordered(op: tf.Operation) -> bool:
    """Whether it is a sum whose rounding depends on an order that may vary."""
    return op.type == "AddN" and len(op.inputs) > 2 and op.outputs[0].dtype.is_floating
