"""Replays a Keras model's traced steps on the trainer's variables."""

import functools
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NoReturn

import numpy as np
import tensorflow as tf

from trainer.base import tf_private, threads
from trainer.base.graphs import Node
from trainer.base.replay import Replay, Replayed, needed_by
from trainer.base.variable_access import handles_of, is_added_to, written_by
from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import L2, Context, Gradients, Labels
from trainer.models.keras import private, steps
from trainer.models.keras.build import BuiltKerasModel
from trainer.models.keras.call import SEED_STATE, get_variable, seed_for
from trainer.models.keras.objective import Objective
from trainer.models.keras.private import CompileArguments
from trainer.models.keras.steps import Data, Trace

v1 = tf.compat.v1
_log = logging.getLogger(__name__)


class TracedObjective(Objective):
    """The loss, the gradients and the metrics that a model's own steps compute."""

    def __init__(self, built: BuiltKerasModel, given: CompileArguments) -> None:
        assert built.steps
        super().__init__(built, given)
        self.computes_loss = True
        # Its test_step computes the compiled metrics.
        self._compiled = self._compiled._replace(
            metrics=None, weighted_metrics=given.weighted_metrics
        )
        self._steps, training = built.steps, built.steps.of("train_step")
        self._trained = {
            weight.name: L2(training.l2.get(id(weight.variable.handle), 0.0))
            for weight in built.weights
            if id(weight.variable.handle) in training.gradients
        }
        self._unreported: set[str] = set()

    def outputs(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        built, latest = self._built, self._latest
        latest.context = context
        latest.inputs = tf.nest.map_structure(features.__getitem__, built.inputs)
        latest.variables = {
            weight.name: get_variable(
                weight, weight.name in self._trained, self._trained.get(weight.name)
            )
            for weight in built.weights
        }
        if context.training:
            return {}
        trace = self._steps.of("call")
        copies = self._replay(trace, Data(latest.inputs), tf.nest.flatten(trace.returned))
        return self.named(
            tf.nest.map_structure(lambda t: tf.ensure_shape(copies[t], t.shape), trace.returned)
        )

    def loss(
        self, outputs: dict[str, tf.Tensor], labels: Labels, weights: tf.Tensor | None
    ) -> tf.Tensor:
        latest = self._latest
        method = "train_step" if latest.context.training else "test_step"
        latest.trace = trace = self._steps.of(method, is_weighted=weights is not None)
        if latest.context.training:
            wanted = tf.nest.flatten(list(trace.gradients.values()), expand_composites=True)
        else:
            latest.reported = dict(self._reported(trace))
            wanted = tf.nest.flatten(latest.reported)
        loss = trace.returned["loss"]
        latest.copies = self._replay(trace, Data(latest.inputs, labels, weights), [loss, *wanted])
        return self._for_each_row(latest.copies[loss])

    def gradients(self) -> Gradients:
        trace, copy = self._latest.trace, self._latest.copies.__getitem__
        found = {w.name: trace.gradients.get(id(w.variable.handle)) for w in self._built.weights}
        trained = {name: found[name] for name in self._trained}
        return dict(tf.nest.map_structure(copy, trained, expand_composites=True))

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: Labels
    ) -> dict[str, tf.Tensor | Metric]:
        if self._given.weighted_metrics is not None:
            return self._scores.metrics(outputs, labels)
        latest, found = self._latest, dict[str, tf.Tensor | Metric]()
        state = self._metric_variables(latest.trace)
        for name, tensors in latest.reported.items():
            values = [latest.copies[tensor] for tensor in tensors]
            if name in latest.trace.results:
                variables = [state[tensor.op.inputs[0].name] for tensor in tensors]
                result = functools.partial(self._result, name, variables)
                found[name] = Metric.of_batches(result, *values)
            else:
                found[name] = Metric(np.mean, self._for_each_row(*values))
        return found

    def _for_each_row(self, value: tf.Tensor) -> tf.Tensor:
        rows = tf.shape(tf.nest.flatten(self._latest.inputs)[0])[:1]
        return tf.fill(rows, tf.reduce_mean(tf.cast(value, tf.float32)))

    def _reported(self, trace: Trace) -> Iterator[tuple[str, list[tf.Tensor]]]:
        """What each metric needs of a batch: what that adds to its variables, or else its value."""
        if self._given.weighted_metrics is not None:
            return
        state, captured = self._metric_variables(trace), trace.captured()
        unusable = {*captured.values()} - self._makers(trace).keys()
        for name in (name for name in trace.returned if name != "loss"):
            result = trace.results.get(name)
            ops = needed_by([result], ()) if result is not None else ()
            reads = {op.inputs[0].name: op for op in ops if op.type == "ReadVariableOp"}
            tensors = [reads[key].outputs[0] for key in state if key in reads]
            tensors = [trace.returned[name]] if result is None else tensors
            is_summed = all(is_added_to(op.inputs[0]) for op in reads.values())
            if is_summed and not _takes(_with_writes(trace, tensors, state), unusable):
                yield name, tensors
            elif name not in self._unreported:
                self._unreported.add(name)
                _log.warning(
                    "The Keras metric %r is not reported. It reads a dataset of its own, or does "
                    "not simply add each batch to its variables.",
                    name,
                )

    def _metric_variables(self, trace: Trace) -> dict[str, tf.Variable]:
        """By their names in a trace."""
        captured = trace.captured()
        variables = (each for metric in self._built.model.metrics for each in metric.variables)
        return {captured[id(v.handle)]: v for v in variables if id(v.handle) in captured}

    def _result(self, name: str, variables: Sequence[tf.Variable], *added: np.ndarray) -> float:
        def compute() -> float:
            for variable, values in zip(variables, added, strict=True):
                variable.assign(values.sum(0, np.float64).astype(values.dtype))
            return float(np.mean(private.flat(self._built.model.get_metrics_result())[name]))

        with steps.LOCK:
            return threads.eagerly(compute)

    def _makers(self, trace: Trace) -> dict[str, Callable[[], tf.Tensor | tf.Variable]]:
        """What gives each thing that a trace has captured, by its name there, if anything can."""
        built, latest = self._built, self._latest
        makers: dict[int, Callable[[], tf.Tensor | tf.Variable]] = {}
        for index, seed in enumerate(v for v in trace.graph.variables if SEED_STATE in v.name):
            makers[id(seed.handle)] = functools.partial(seed_for, latest.context, index, seed.dtype)
        for each in self._metric_variables(trace).values():
            makers[id(each.handle)] = functools.partial(tf.zeros, each.shape, each.dtype)
        for each in built.weights:
            makers[id(each.variable.handle)] = functools.partial(latest.variables.get, each.name)
        for holder, attribute, make in built.captured:
            if hasattr(table := vars(holder)[attribute], "resource_handle"):
                makers[id(table.resource_handle)] = make
        for value, _ in trace.graph.captures:
            if value.dtype not in (tf.resource, tf.variant):
                array = np.asarray(value.numpy(), value.dtype.as_numpy_dtype)
                makers[id(value)] = functools.partial(tf.constant, array)
        return {name: makers[key] for key, name in trace.captured().items() if key in makers}

    def _weights_in(self, trace: Trace) -> dict[str, str]:
        """The name of each weight that a trace uses, by its name there."""
        captured, weights = trace.captured(), self._built.weights
        keys = [id(weight.variable.handle) for weight in weights]
        return {captured[k]: w.name for k, w in zip(keys, weights, strict=True) if k in captured}

    def _read_for(self, trace: Trace, nodes: Sequence[Node]) -> set[str]:
        """The weights that some nodes need."""
        weights, ops = self._weights_in(trace), needed_by(nodes, ())
        return {weights[h.name] for op in ops for h in handles_of(op) if h.name in weights}

    def _weight_writes(self, trace: Trace, wanted: Sequence[tf.Tensor]) -> list[tf.Operation]:
        """The ops that assign to weights, such as to moving means, other than a metric's own."""
        weights, call, writes = self._weights_in(trace), self._steps.of("call"), []
        unusable = {*trace.captured().values()} - self._makers(trace).keys()
        read = self._read_for(trace, wanted) | self._read_for(call, tf.nest.flatten(call.returned))
        for op in trace.graph.get_operations():
            written = {weights[handle.name] for handle in written_by(op) if handle.name in weights}
            for name in written & self._trained.keys():
                raise ConfigError(
                    f"The Keras model assigns to {name!r}, which the optimizer trains. Give that "
                    "weight a constraint instead, or leave it to self.optimizer alone."
                )
            if written & read or (written and not _takes(needed_by([op], ()), unusable)):
                writes.append(op)
        self._check_step(trace, writes)
        return writes

    def _check_step(self, trace: Trace, writes: Sequence[tf.Operation]) -> None:
        """Refuses a step that depends on what only `fit` would have."""
        weights, metrics = self._weights_in(trace), self._metric_variables(trace)
        gradients = tf.nest.flatten(list(trace.gradients.values()), expand_composites=True)
        for op in needed_by([*gradients, *writes], ()):
            is_late = tf_private.creation_order(op) > trace.applied_at
            for handle in handles_of(op):
                if handle.name in metrics:
                    _refuse("trains on a metric's running result", "Keep that in a weight.")
                if is_late and weights.get(handle.name) in self._trained:
                    _refuse(
                        f"reads {weights[handle.name]!r} after it has applied the gradients",
                        "Read it before.",
                    )
        handles = {id(variable.handle) for variable in trace.graph.variables}
        loose = {name for key, name in trace.captured().items() if key in handles}
        loose -= self._makers(trace).keys()
        if any(h.name in loose for op in trace.graph.get_operations() for h in written_by(op)):
            _refuse(
                "assigns to a variable that the trainer does not hold, such as a learning rate",
                "Give the optimizer a schedule, and keep other state in the model's weights.",
            )

    def _replay(self, trace: Trace, data: Data, wanted: Sequence[tf.Tensor]) -> Replayed:
        """Adds the ops that give some tensors and, in training, those that assign to weights."""
        makers = self._makers(trace)
        writes = self._weight_writes(trace, wanted) if self._latest.context.training else []
        handles = {id(variable.handle) for variable in trace.graph.variables}
        variables = {name for key, name in trace.captured().items() if key in handles}
        ops = _with_writes(trace, [*wanted, *writes], variables - self._weights_in(trace).keys())
        inputs = {op.outputs[0].name: op.outputs[0] for op in ops if op.type == "Placeholder"}
        values = {
            own.name: value
            for traced, given in zip(trace.data, data, strict=True)
            if given is not None
            for own, value in zip(*map(tf.nest.flatten, (traced, given)), strict=True)
        }
        for name in inputs.keys() - values.keys() - makers.keys():
            raise ConfigError(
                f"The Keras model needs {name!r}, which the trainer does not hold: a variable that "
                "is none of its weights, a second optimizer's, a dataset, or in `call` a label. "
                "Make each variable in a layer of the model, and train them with self.optimizer."
            )
        values |= {name: _as_input(make()) for name, make in makers.items() if name in inputs}
        values = {name: values[name] for name in inputs}
        by_value = {name for name in inputs if values[name].dtype != inputs[name].dtype}
        own = ops - {tensor.op for tensor in inputs.values()}
        copies = Replay(own, inputs, by_value).add(values, "keras")
        v1.get_collection_ref(v1.GraphKeys.UPDATE_OPS).extend(copies[op] for op in writes)
        return copies


def _refuse(deed: str, remedy: str) -> NoReturn:
    raise ConfigError(f"The Keras model's train_step {deed}. {remedy}")


def _as_input(made: tf.Tensor | tf.Variable) -> tf.Tensor:
    """The handle of a table or of a variable that may be written, or else a value."""
    for name in ("handle", "resource_handle"):
        if hasattr(made, name):
            return getattr(made, name)
    return tf.convert_to_tensor(made)


def _takes(ops: Iterable[tf.Operation], names: Container[str]) -> bool:
    return any(given.name in names for op in ops for given in op.inputs)


def _with_writes(trace: Trace, nodes: Sequence[Node], names: Container[str]) -> set[tf.Operation]:
    """The ops that some nodes need, and the writes to any variables of these `names` they read."""
    writes = [op for op in trace.graph.get_operations() if written_by(op)]
    ops = needed_by(nodes, ())
    while True:
        read = {handle.name for op in ops for handle in handles_of(op) if handle.name in names}
        more = {op for op in writes if any(h.name in read for h in written_by(op))} - ops
        if not more:
            return ops
        ops |= needed_by(more, ())
