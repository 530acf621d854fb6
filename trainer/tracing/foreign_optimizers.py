"""Keras's and TensorFlow's own optimizers, as the trainer's."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.replay import needed_by
from trainer.base.threads import eagerly
from trainer.base.variable_access import handles_of, written_by
from trainer.checkpoints import contents
from trainer.checkpoints.bundle import TensorInfo
from trainer.errors import ConfigError
from trainer.optimizers import Optimizer
from trainer.tracing.specs import VariableSpec
from trainer.tracing.update_graph import Gradient, GraphVariable, TracedOptimizer, UpdateGraph

v1 = tf.compat.v1
# A rule holds for any number of rows, so a table is first traced with this many.
_FEW_ROWS = 3


def as_optimizer(given: object, number: int = 0) -> object:
    """The trainer's equal of one that has `apply_gradients`. Anything else stays as it is.

    The `number` tells it from the job's other optimizers.
    """
    if isinstance(given, Optimizer | type) or not hasattr(given, "apply_gradients"):
        return given
    # Keras loads only for those who use it.
    from trainer.models.keras.optimizer import check_usable, equal_of

    check_usable(given)
    return equal_of(given) or _Foreign(given, number)


class _Foreign(TracedOptimizer):
    """Has a copy of an optimizer update stand-ins for the variables, and keeps its ops."""

    def __init__(self, given: object, number: int) -> None:
        from trainer.models.keras.optimizer import rate_of

        super().__init__()
        # Only summaries show it. The update computes its own.
        self.learning_rate = rate_of(given) or math.nan
        self._given, self._kind = given, type(given).__name__
        self._counters = f"{contents.OPTIMIZER}{number}/{self._kind}"

    def trace(self, specs: Sequence[VariableSpec]) -> UpdateGraph:
        tables = {spec.name for spec in specs if spec.is_embedding}
        update = self._trace(specs, tables)
        whole = {s.name for s in specs if s.name not in update.rules and not s.keying}
        return self._trace(specs, tables - whole) if tables & whole else update

    def _trace(self, specs: Sequence[VariableSpec], shrunk: set[str]) -> UpdateGraph:
        made: list[tf.Variable] = []

        def note(create: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
            made.append(create(**arguments))
            return made[-1]

        def run() -> UpdateGraph:
            with tf.variable_creator_scope(note):
                return self._apply(specs, shrunk, made)

        return eagerly(run)

    def _apply(
        self, specs: Sequence[VariableSpec], shrunk: set[str], made: Sequence[tf.Variable]
    ) -> UpdateGraph:
        """`made` gets each variable as it is made."""
        from trainer.models.keras.optimizer import StandIn

        stand_in, weights, arguments = StandIn(self._given), [], []
        for spec in specs:
            shape = (_FEW_ROWS, *spec.shape[1:]) if spec.name in shrunk else spec.shape
            # Random, so that it shows if a slot begins as a copy of them.
            values = tf.random.normal(shape, dtype=spec.dtype)
            weights.append(stand_in.variable(spec.name, values, spec.constraint))
            is_sparse = spec.is_embedding and stand_in.takes_rows and not spec.l2
            arguments.append(_gradient_specs(shape, spec.dtype, is_sparse))
        step = tf.Variable(0, dtype=tf.int64, trainable=False, name="global_step")

        def apply(tensors: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
            v1.get_collection_ref(v1.GraphKeys.GLOBAL_STEP)[:] = [step]
            gradients = [tf.IndexedSlices(*each) if each[1:] else each[0] for each in tensors]
            stand_in.optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))
            return step.read_value()

        try:
            graph = tf.function(apply, autograph=False).get_concrete_function(arguments).graph
        except (TypeError, ValueError, RuntimeError, NotImplementedError) as error:
            raise ConfigError(
                f"The optimizer {self._kind} cannot be applied: {error} Give it only numbers, "
                "schedules, and functions of tf.compat.v1.train.get_global_step()."
            ) from error
        handles = {id(outside): inside for outside, inside in graph.captures}
        inputs = iter(graph.inputs)
        gradients = []
        for spec, each, own in zip(specs, weights, arguments, strict=True):
            variable = _described(spec.name, handles.pop(id(each.handle)), each)
            gradients.append(Gradient(spec.name, variable, *(next(inputs) for _ in own)))
        trained = [gradient.variable for gradient in gradients]
        writes = [op for op in graph.get_operations() if written_by(op)]
        step_handle = handles.pop(id(step.handle))
        state = [(handles[id(v.handle)], v) for v in made if id(v.handle) in handles]
        return UpdateGraph(
            writes=writes,
            gradients=gradients,
            variables=[*trained, *self._named(state, trained, writes)],
            step=step_handle,
            specs=specs,
        )

    def _named(
        self,
        state: Sequence[tuple[tf.Tensor, tf.Variable]],
        trained: Sequence[GraphVariable],
        writes: Sequence[tf.Operation],
    ) -> Iterator[GraphVariable]:
        """Names each of the optimizer's variables after the one whose slot it is, if it is one.

        Any other has its first value in its name, so a rate that the user changes is a new one.
        """
        names = {variable.handle.name: variable.name for variable in trained}
        owners: dict[str, set[str]] = collections.defaultdict(set)
        for write in writes:
            written = {names[h.name] for h in written_by(write) if h.name in names}
            for op in needed_by([write], ()) if written else ():
                for handle in handles_of(op):
                    owners[handle.name] |= written
        counts: collections.Counter[str] = collections.Counter()
        for handle, variable in state:
            values, users = variable.numpy(), owners[handle.name]
            if np.ptp(values):
                raise ConfigError(
                    f"The optimizer {self._kind} has a variable, {variable.name}, whose entries do "
                    "not all begin alike. Use another optimizer."
                )
            first = np.ravel(values)[0].item()
            is_slot = len(users) == 1 and (variable.shape.rank or len(trained) > 1)
            stem = f"{min(users)}/{self._kind}" if is_slot else f"{self._counters}/{first:g}"
            yield _described(f"{stem}_v{counts[stem]}", handle, variable, first)
            counts[stem] += 1


def _gradient_specs(shape: Sequence[int], dtype: tf.DType, is_sparse: bool) -> list[tf.TensorSpec]:
    if not is_sparse:
        return [tf.TensorSpec(shape, dtype)]
    counts = [tf.TensorSpec([size], tf.int64) for size in (None, len(shape))]
    return [tf.TensorSpec([None, *shape[1:]], dtype), *counts]


def _described(
    name: str, handle: tf.Tensor, variable: tf.Variable, first: float = 0.0
) -> GraphVariable:
    saved_as = TensorInfo(name, tuple(variable.shape), tf.as_dtype(variable.dtype)).whole()
    return GraphVariable(name, handle, saved_as, first)
