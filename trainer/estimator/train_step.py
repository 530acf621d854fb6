"""Divides a captured `train_op` between the workers and the tasks that hold the variables.

A write belongs to the *update* unless it takes something of the batch that did not pass through an
optimizer. Such a write, as to a moving mean, is made on the worker's copy of its variable.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from trainer.base.graph_search import downstream, upstream, uses_of
from trainer.base.graphs import ConfigProto, Node, without_gpus
from trainer.base.replay import Replay, needed_by
from trainer.base.variable_access import handles_of, written_by
from trainer.checkpoints.bundle import Slice, TensorInfo
from trainer.estimator import private
from trainer.estimator.capture import Captured
from trainer.estimator.checks import check_step_ops
from trainer.estimator.refusal import here, place_of, refusal
from trainer.tracing.inventory import written_kind
from trainer.tracing.specs import Kind, VariableSpec
from trainer.tracing.update_graph import STEP, Gradient, GraphVariable, UpdateGraph

v1 = tf.compat.v1
_KEYS = v1.GraphKeys
# Only a worker can give what these do.
_FED = ("Placeholder", "PlaceholderWithDefault", "PyFunc", "PyFuncStateless", "EagerPyFunc")
_TAKERS = ("IteratorGetNext", "QueueDequeue")
# These are of no use to a step, and neither is what follows from them.
_OUTSIDE = ("VarIsInitializedOp", "SaveV2", "RestoreV2", "MakeIterator", *_TAKERS)


class TrainStep:
    """What one step of a program does. Make it once the hooks have added their ops.

    The workers replay `work`, with the `batch`, the `variables` and the `local_variables` as its
    inputs. They run its `effects`, and send the `update` its gradients. `specs` are the trainer's
    view of the variables: one for all the parts of each, and none for a slot that has a rule.
    """

    def __init__(self, captured: Captured, *, is_distributed: bool) -> None:
        self.captured = captured
        graph, spec, step = captured.graph, captured.spec, captured.step
        self._step = step.handle
        self.originals = {v.op.name: v for v in graph.get_collection(_KEYS.GLOBAL_VARIABLES)}
        del self.originals[step.op.name]
        self.variables = {name: _described(each) for name, each in self.originals.items()}
        local = graph.get_collection(_KEYS.LOCAL_VARIABLES)
        self.local_variables = {each.op.name: each for each in local if hasattr(each, "handle")}
        self._by_handle = {each.handle.name: each for each in self.variables.values()}
        self.batch = _batch_of(captured)
        self.gradients = self._named_gradients()
        self._markers = [tensor for each in self.gradients for tensor in each.tensors]
        self.ops = run_by([captured.train_op, spec.loss], self.batch)
        self.writes = [op for op in self.ops if self._is_global_write(op)]
        self._step_writes = [
            op for op in self.writes if any(h is self._step for h in written_by(op))
        ]
        self._divide()
        self._check(is_distributed)
        self._make_specs()
        self._make_work()

    def parts(self, name: str) -> list[GraphVariable]:
        return self._parts[name]

    def variable_of(self, handle: tf.Tensor) -> GraphVariable | None:
        return self._by_handle.get(handle.name)

    def _named_gradients(self) -> list[Gradient]:
        gradients = []
        for number, (original, tensors) in enumerate(self.captured.recorder.marked):
            if variable := self.variable_of(original.handle):
                gradients.append(Gradient(f"gradient {number}", variable, *tensors))
        # A program may build optimizers that its train_op does not run.
        ops = upstream([self.captured.train_op])
        return [each for each in gradients if not ops.isdisjoint(each.values.consumers())]

    def _is_global_write(self, op: tf.Operation) -> bool:
        return any(h is self._step or self.variable_of(h) for h in written_by(op))

    def _written(self, ops: Iterable[tf.Operation]) -> set[GraphVariable]:
        return set(filter(None, (self.variable_of(h) for op in ops for h in written_by(op))))

    def _divide(self) -> None:
        """Finds the variables that the workers write, and so the writes that are left."""
        self._updating = _taking(self._markers, ())
        from_outside = (op for op in self.ops if op.type in _FED and op not in self._updating)
        fed = [output for op in from_outside for output in op.outputs]
        sources = [*self.batch, *fed, *(each.handle for each in self.local_variables.values())]
        optimized = self._written(op for op in self.writes if op in self._updating)
        # A counter that the model reads after it has changed it is the workers' too.
        results = [self.captured.spec.loss, *self._markers]
        read_late = self._read_after_write(needed_by([t.op for t in results], self.batch))
        self._statistics = {self.variable_of(h) for op in read_late for h in handles_of(op)}
        self._statistics -= {None, *optimized}
        while True:
            handles = [each.handle for each in self._statistics if each]
            self._varying = _taking([*sources, *handles], self._markers)
            self._varying |= {tensor.op for tensor in (*self.batch, *fed)}
            own = [op for op in self.writes if op in self._varying and op not in self._updating]
            if self._written(own) <= self._statistics:
                break
            self._statistics |= self._written(own)
        own = [op for op in self.writes if self._written([op]) & self._statistics]
        self._update_writes = [op for op in self.writes if op not in own]
        others = [op for op in self.ops if op.op_def.is_stateful and op not in self.writes]
        others = [op for op in others if written_by(op) or not (handles_of(op) or _is_handle(op))]
        self.effects = [*own, *(op for op in others if op not in self._updating)]
        self._needed = needed_by([*(t.op for t in results), *self.effects], self.batch)
        self._needed -= {*self._update_writes}
        self._contested = [op for op in own if op in self._updating]

    def _read_after_write(self, ops: Collection[tf.Operation]) -> list[tf.Operation]:
        """Those of some ops that wait for a write to a variable that they take."""
        writers = collections.defaultdict(list)
        for op in self.writes:
            for handle in written_by(op):
                writers[handle.name].append(op)
        late = _waiting_for(self.writes)
        return [
            op
            for op in late.intersection(ops)
            if any(not upstream([op]).isdisjoint({*writers[h.name]} - {op}) for h in handles_of(op))
        ]

    def _check(self, is_distributed: bool) -> None:
        for op in self._contested:
            raise refusal(
                place_of(op),
                f"a write of something from the batch to {self._name_in(op)!r}, which an optimizer "
                "also trains",
                "Write it to another variable, or make it part of the gradient.",
            )
        for op in self._read_after_write(self._needed):
            others = [handle for handle in handles_of(op) if handle is not self._step]
            if any(self.variable_of(handle) not in self._statistics for handle in others):
                raise refusal(
                    place_of(op),
                    f"a step that updates {self._name_in(op)!r} and then computes with the result",
                    "Compute every loss and gradient from the values that the step began with.",
                )
        for op in self.writes if is_distributed else ():
            for variable in self._written([op]) & self._statistics:
                if self.originals[variable.name].trainable:
                    raise refusal(
                        place_of(op),
                        f"an update of {variable.name!r} on a cluster, as the workers' gradients "
                        "for it cannot be told apart from it",
                        "Make the update in an optimizer's apply_gradients, and call that outside "
                        "any tf.cond or tf.function. Or run the program in one process.",
                    )
        known = {each.handle.op for each in (*self.originals.values(), self.captured.step)}
        check_step_ops(
            self.ops, known, self.local_variables.values(), needed_by(self.writes, self.batch)
        )
        self._check_counts_steps()

    def _name_in(self, op: tf.Operation) -> str:
        return str(handles_of(op)[0].op.name)

    def _check_counts_steps(self) -> None:
        writes = self._step_writes
        ops = needed_by(writes, [self._step])
        added = None if any(op in self._varying or _is_handle(op) for op in ops) else 0
        if writes and added is not None:
            with tf.Graph().as_default(), v1.Session(config=without_gpus(ConfigProto())) as session:
                step = v1.Variable(41, dtype=self.captured.step.dtype, use_resource=True)
                copies = Replay(ops, {STEP: self._step}).add({STEP: step.handle}, "step")
                for each in (step.initializer, [copies[op] for op in writes]):
                    session.run(each)
                added = int(session.run(step)) - 41
        if added != 1:
            train_op = self.captured.spec.train_op
            raise refusal(
                place_of(max(writes, key=str, default=getattr(train_op, "op", train_op))),
                f"a train_op that adds {'a varying amount' if added is None else added} to the "
                "global step",
                "Give the global_step to exactly one optimizer, or add 1 to it once.",
            )

    def _make_specs(self) -> None:
        self._parts: dict[str, list[GraphVariable]] = collections.defaultdict(list)
        for variable in self.variables.values():
            self._parts[variable.saved_as.tensor.name].append(variable)
        handles = [self._step, *(each.handle for each in self.variables.values())]
        in_update = needed_by(self._update_writes, self._given_to_update())
        taken = {handle.name for op in in_update for handle in handles_of(op)}
        initializers = {*self.captured.recorder.initializers}
        self._loose = {
            op
            for handle in handles
            for op in handle.consumers()
            if written_by(op) and op not in self.ops
        }
        by_hooks = self._written(op for op in self._loose - initializers if not _restores(op))
        specs = [self._spec(parts, taken, by_hooks) for parts in self._parts.values()]
        trained = [spec for spec in specs if spec.kind is Kind.TRAINED]
        held = [part for spec in trained for part in self._parts[spec.name]]
        self.update = UpdateGraph(
            writes=self._update_writes,
            gradients=self.gradients,
            variables=held,
            step=self._step,
            specs=[
                s for s in trained if s.is_embedding or by_hooks.isdisjoint(self._parts[s.name])
            ],
            given=self._given,
            unordered=self._varying - self._updating,
        )
        left = {variable.saved_as.tensor.name for variable in self.update.variables}
        self.specs = [
            spec
            for spec in specs
            if spec.kind is not Kind.TRAINED or spec.name in left or spec.name in self.update.rules
        ]

    def _given_to_update(self) -> list[tf.Tensor]:
        """Finds what the update takes from the workers besides gradients. Returns all it takes."""
        markers = {tensor.name for tensor in self._markers}
        given = {
            tensor.name: tensor
            for op in needed_by(self._update_writes, self._markers)
            if op in self._updating
            for tensor in op.inputs
            if tensor.op in self._varying - self._updating and tensor.name not in markers
        }
        self._given = [given[name] for name in sorted(given)]
        for tensor in self._given:
            if tensor.shape.rank != 0 or not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
                raise refusal(
                    place_of(tensor.op),
                    f"an optimizer that takes {tensor.name!r} from the batch",
                    "Give it only gradients, and single numbers such as a learning rate.",
                )
        return [*self._markers, *self._given]

    def _spec(
        self, parts: Sequence[GraphVariable], taken: Collection[str], by_hooks: set[GraphVariable]
    ) -> VariableSpec:
        whole, handles = parts[0].saved_as.tensor, [part.handle for part in parts]
        spec = VariableSpec(whole.name, whole.shape, whole.dtype, Kind.TRAINED, False)
        if not self._statistics.isdisjoint(parts):
            writes = [op for op in self.writes if parts[0] in self._written([op])]
            if len(parts) > 1 or not whole.dtype.is_numeric:
                raise refusal(
                    place_of(handles[0].op),
                    f"writes from the batch to {whole.name!r}",
                    "Make it a variable of numbers, with no partitioner.",
                )
            data = {tensor.op for tensor in self.batch}
            return dataclasses.replace(spec, kind=written_kind(handles[0], writes, data))
        uses = [uses_of(handle) for handle in handles]
        is_looked_up = any(op in self._needed for each in uses for op in each.lookups)
        is_read_whole = any(op in self._needed for each in uses for op in each.others)
        are_sparse = all(g.indices is not None for g in self.gradients if g.variable in parts)
        is_table = is_looked_up and not is_read_whole and are_sparse and whole.dtype.is_floating
        is_constant = is_table or (is_read_whole and by_hooks.isdisjoint(parts))
        if is_constant and whole.dtype.is_floating and not any(h.name in taken for h in handles):
            spec = dataclasses.replace(spec, kind=Kind.FROZEN)
        return dataclasses.replace(spec, is_embedding=is_table)

    def _make_work(self) -> None:
        """Keeps all that a hook could ask of a step, besides what the step needs."""
        graph, names = self.captured.graph, {spec.name for spec in self.specs}
        held = [v for v in self.variables.values() if v.saved_as.tensor.name in names]
        inputs = {STEP: self._step, **{each.name: each.handle for each in held}}
        inputs |= {name: each.handle for name, each in self.local_variables.items()}
        inputs |= {tensor.name: tensor for tensor in self.batch}
        given = {tensor.op for tensor in inputs.values()}
        outside = {op for op in graph.get_operations() if op.type.startswith(_OUTSIDE)}
        outside |= {each.handle.op for each in self.variables.values()} - given
        outside |= {*self._update_writes, *self._loose, *_waiting_for(self._loose)}
        outside |= {*self.captured.recorder.initializers}
        outside |= _taking([out for op in outside for out in op.outputs], self.batch)
        outside |= self._updating
        wanted = _taking(inputs.values(), ()) - outside
        wanted |= {each.op for each in graph.get_collection(_KEYS.SUMMARIES)} - outside
        ops = needed_by([*wanted, *self._needed], inputs.values()) - outside
        ops |= needed_by([t.op for t in (*self._markers, *self._given)], inputs.values()) - given
        if any(
            h is self._step for op in self._read_after_write(self._needed) for h in handles_of(op)
        ):
            # The worker then counts the step too, on a copy.
            ops |= needed_by(self._step_writes, inputs.values())
        resources = {handle.op for op in ops for handle in handles_of(op)} - given
        setups = [
            graph.get_collection(k) for k in (_KEYS.TABLE_INITIALIZERS, private.SUMMARY_WRITERS)
        ]
        self.initializers = [
            op
            for op in upstream([each for found in setups for each in found])
            if any(handle.op in resources for handle in handles_of(op)) and op not in ops
        ]
        ops |= needed_by(self.initializers, inputs.values())
        by_value = {STEP, *(each.name for each in held if each not in self._statistics)}
        self.work = Replay(ops - given, inputs, by_value)


def _described(variable: tf.Variable) -> GraphVariable:
    name, shape, offsets = private.partition_of(variable)
    if not hasattr(variable, "handle") or not variable.shape.is_fully_defined():
        raise refusal(
            place_of(variable.op),
            f"the variable {name!r}",
            "Make it in the model_fn, and give it a fixed shape.",
        )
    if variable.shape.as_list()[1:] != list(shape[1:]):
        raise refusal(
            place_of(variable.op),
            f"the partitions of {name!r}",
            "Partition it along axis 0, or not at all: the trainer shards it either way.",
        )
    whole = TensorInfo(name, tuple(shape), variable.dtype.base_dtype)
    rows = range(offsets[0], offsets[0] + variable.shape[0]) if shape else range(0)
    return GraphVariable(variable.op.name, variable.handle, Slice(whole, rows))


def _batch_of(captured: Captured) -> list[tf.Tensor]:
    """What the input gives the model: the features, the labels, and whatever else it takes."""
    graph, spec = captured.graph, captured.spec
    stateful = [op for op in graph.get_operations() if op.op_def.is_stateful]
    varying = {*stateful, *downstream(stateful)}
    batch = [tensor for tensor in captured.batch if tensor.op in varying]
    used = run_by([spec.train_op, spec.loss], batch)
    known = {tensor.name for tensor in batch}
    for op in (op for op in graph.get_operations() if op in used and op.type.startswith(_TAKERS)):
        batch += [output for output in op.outputs if output.name not in known]
    for tensor in batch:
        if tensor.dtype in (tf.variant, tf.resource):
            raise refusal(
                here(), f"the feature {tensor.name!r}", "Give tensors of numbers or text."
            )
    return batch


def run_by(nodes: Iterable[Node], batch: Sequence[tf.Tensor]) -> set[tf.Operation]:
    """Every op that these need or wait for, apart from those that make the batch."""
    given = {tensor.name for tensor in batch}
    stack = [getattr(node, "op", node) for node in nodes]
    found: set[tf.Operation] = set()
    while stack:
        op = stack.pop()
        if op not in found:
            found.add(op)
            stack += [tensor.op for tensor in op.inputs if tensor.name not in given]
            stack += op.control_inputs
    return found


def _taking(tensors: Iterable[tf.Tensor], stops: Sequence[tf.Tensor]) -> set[tf.Operation]:
    """The ops whose inputs follow from some tensors, other than by way of the `stops`."""
    stopped = {tensor.name for tensor in stops}
    stack = [op for tensor in tensors if tensor.name not in stopped for op in tensor.consumers()]
    found: set[tf.Operation] = set()
    while stack:
        op = stack.pop()
        if op not in found:
            found.add(op)
            stack += [
                user for out in op.outputs if out.name not in stopped for user in out.consumers()
            ]
    return found


def _waiting_for(ops: Collection[tf.Operation]) -> set[tf.Operation]:
    """Every op that cannot run until one of these has."""
    found = set(downstream(ops))
    if ops:
        for op in next(iter(ops)).graph.get_operations():
            before = [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
            if any(each in found or each in ops for each in before):
                found.add(op)
    return found


def _is_handle(op: tf.Operation) -> bool:
    return any(output.dtype == tf.resource for output in op.outputs)


def _restores(write: tf.Operation) -> bool:
    return any(op.type == "RestoreV2" for op in needed_by([write], ()))
