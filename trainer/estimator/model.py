"""A program's train step, as a model, an optimizer and a source for the trainer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graph_search import uses_of
from trainer.base.graphs import on_host, scratch_variable
from trainer.base.replay import Replayed
from trainer.estimator.batches import from_wire
from trainer.estimator.train_step import TrainStep
from trainer.model import Context, Gradients, Labels, Model
from trainer.schema import Feature, Schema
from trainer.sources.base import Locality, Rows, Source
from trainer.tracing.inventory import DeclaredInventory
from trainer.tracing.specs import Kind, VariableSpec
from trainer.tracing.update_graph import STEP, GraphVariable, TracedOptimizer, UpdateGraph

v1 = tf.compat.v1
SCHEMA = Schema(features={"batch": Feature(dtype="int64")})


class BatchNumbers(Source):
    """A row for each batch that any worker trains. The model reads the batch itself."""

    def __len__(self) -> int:
        return 2**60

    def read(self, indices: np.ndarray) -> Rows:
        return {"batch": indices}, None

    def infer_schema(self) -> Schema:
        return SCHEMA

    def read_locality(self) -> Locality:
        return Locality(shuffle=False)


@dataclasses.dataclass(frozen=True)
class Sharing:
    """How the workers share a step. Each trains `turns` batches of its own input for it.

    If it `is_exact`, every step has those. Otherwise only the counter knows which are trained.
    """

    rank: int
    workers: int
    turns: int
    is_exact: bool

    @property
    def is_together(self) -> bool:
        return self.is_exact and self.workers > 1

    @property
    def batches(self) -> int:
        return self.turns * (self.workers if self.is_together else 1)


class ProgramOptimizer(TracedOptimizer):
    def __init__(self, update: UpdateGraph) -> None:
        super().__init__()
        self._update = update

    def trace(self, specs: Sequence[VariableSpec]) -> UpdateGraph:
        return self._update


class ProgramModel(Model):
    """Replays the workers' side of a step. `batch_at` gives this worker's batch by its number.

    That comes with a weight, which is 0 once the input has ended. In the newest graph, `copies`
    has the ops of the step's first turn, and `local_variables` this task's own. If it `is_watched`,
    a hook comes between every two steps.
    """

    copies: Replayed

    def __init__(
        self,
        step: TrainStep,
        counter: str,
        sharing: Sharing,
        batch_at: Callable[[np.ndarray], Sequence[np.ndarray]],
        *,
        is_watched: bool,
    ) -> None:
        self._step, self._counter, self._sharing, self._batch_at = step, counter, sharing, batch_at
        self.inventory = DeclaredInventory(
            step.specs, steps_alone=is_watched or bool(step.initializers)
        )
        self.local_variables: dict[str, tf.Variable] = {}
        self._graph: tf.Graph | None = None

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        step, graph = self._step, v1.get_default_graph()
        is_first = graph is not self._graph and not graph.building_function
        if is_first:
            self._graph = graph
            self.local_variables = {
                name: scratch_variable(each.shape, each.dtype.base_dtype, "local")
                for name, each in step.local_variables.items()
                if step.work.uses(name)
            }
        wholes = {s.name: v1.get_variable(s.name, s.shape, s.dtype) for s in step.specs}
        values = {name: each.handle for name, each in self.local_variables.items()}
        for spec in step.specs:
            values |= {
                p.name: _input_for(p, spec, wholes[spec.name]) for p in step.parts(spec.name)
            }
        batch, weight = self._take_batch(wholes[self._counter].value(), context)
        values |= {**batch, STEP: tf.cast(context.step, step.captured.step.dtype)}
        self._before = {s.name: wholes[s.name].read_value() for s in self._per_batch()}
        with tf.control_dependencies(list(self._before.values())):
            self._copies = copies = step.work.add(values, "program")
        if is_first:
            self.copies = copies
        for spec in (spec for spec in step.specs if spec.is_embedding):
            for part in (part for part in step.parts(spec.name) if not part.saved_as.is_whole):
                _look_up_in_whole(values[part.name], wholes[spec.name].value(), part.saved_as.rows)
        for op in step.initializers:
            v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, copies[op])
        effects = [copies.done(step.effects)]
        with tf.control_dependencies(effects):
            for name, before in self._before.items():
                kept = tf.where(weight > 0, wholes[name].read_value(), before)
                effects.append(wholes[name].assign(kept, read_value=False))
        v1.get_collection_ref(v1.GraphKeys.UPDATE_OPS).extend(effects)
        self._weight = weight if self._may_idle else None
        return {"loss": self._weighted(tf.cast(copies[step.captured.spec.loss], tf.float32))}

    def loss(self, outputs: dict[str, tf.Tensor], labels: Labels) -> tf.Tensor:
        return tf.reshape(outputs["loss"], [1])

    def gradients(self) -> Gradients:
        step, copies = self._step, self._copies
        found = {name: copies[tensor] for name, tensor in step.update.given.items()}
        by_part: dict[GraphVariable, tf.Tensor | tf.IndexedSlices] = {}
        for each in step.gradients:
            if each.variable.name == self._counter:
                sharing = self._sharing
                # The step takes the mean over its batches.
                gradient = tf.one_hot(sharing.rank, sharing.workers, float(sharing.batches))
            else:
                gradient = self._weighted(copies[each.values])
            if each.indices is not None:
                gradient = tf.IndexedSlices(gradient, copies[each.indices])
            by_part[each.variable] = gradient
            if each in step.update.gradients:
                found[each.name] = gradient
        return found | {name: _joined(step.parts(name), by_part) for name in step.update.rules}

    @property
    def _may_idle(self) -> bool:
        """Whether this worker may have to take part in steps after its input has ended."""
        return self._sharing.batches > 1

    def _per_batch(self) -> list[VariableSpec]:
        """The variables whose writes must then be taken back."""
        kinds = (Kind.SUMMED, Kind.AVERAGED) if self._may_idle else ()
        return [spec for spec in self._step.specs if spec.kind in kinds]

    def _weighted(self, value: tf.Tensor) -> tf.Tensor:
        return value if self._weight is None else value * tf.cast(self._weight, value.dtype)

    def _take_batch(
        self, counts: tf.Tensor, context: Context
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        wanted, sharing = self._step.batch, self._sharing
        with on_host():
            # The step's own number lets the batch come while the step before is still running.
            first = context.step * sharing.turns if sharing.is_exact else counts[sharing.rank]
            number = first + context.position % sharing.turns
            dtypes = [*(tensor.dtype for tensor in wanted), tf.float32]
            *given, weight = tf.numpy_function(self._batch_at, [number], dtypes)
            weight.set_shape([])
            return {
                t.name: from_wire(each, t) for t, each in zip(wanted, given, strict=True)
            }, weight


def _input_for(part: GraphVariable, spec: VariableSpec, whole: tf.Variable) -> tf.Tensor:
    if spec.kind not in (Kind.TRAINED, Kind.FROZEN):
        return whole.handle
    if part.saved_as.is_whole:
        return whole.value()
    rows = whole.value()[part.saved_as.rows.start : part.saved_as.rows.stop]
    # The whole table can only take the place of a tensor that may have as many rows.
    return v1.placeholder_with_default(rows, [None, *spec.shape[1:]]) if spec.is_embedding else rows


def _look_up_in_whole(part: tf.Tensor, whole: tf.Tensor, rows: range) -> None:
    """Has the lookups in a part of a table read the same rows of all of it."""
    for op in uses_of(part).lookups:
        ids = op.inputs[1]
        # An id that is outside its part stays an error.
        shifted = tf.where((ids >= 0) & (ids < len(rows)), ids + rows.start, -1)
        tf_private.set_input(op, 1, shifted)
        tf_private.set_input(op, 0, whole)


def _joined(
    parts: Sequence[GraphVariable], gradients: Mapping[GraphVariable, tf.Tensor | tf.IndexedSlices]
) -> tf.Tensor | tf.IndexedSlices:
    own = [gradients[part] for part in parts]
    if len(own) == 1:
        return own[0]
    if isinstance(own[0], tf.Tensor):
        return tf.concat(own, 0)
    rows = [each.indices + part.saved_as.rows.start for each, part in zip(own, parts, strict=True)]
    return tf.IndexedSlices(tf.concat([each.values for each in own], 0), tf.concat(rows, 0))
