"""What the step loop and the roles ask of a training graph, whatever the mode."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf

from trainer.base import tf_private
from trainer.base.graphs import Node, RunMetadata, Session
from trainer.checkpoints.saving import Snapshot
from trainer.coordination.generation import Generation
from trainer.pipeline.batches import Batch, Stamp
from trainer.pipeline.feeder import Feeder, Replica
from trainer.pipeline.order import Order
from trainer.pipeline.plan import Plan, Position
from trainer.run.job import Job
from trainer.tracing.readonly import ReadOnlyVariable
from trainer.updates.gradients import Contribution, compute
from trainer.updates.placement import Placement
from trainer.variables.group import Pull

v1 = tf.compat.v1
# The placeholder without which no batch can be taken, in a graph that hooks can reach.
STEP_GATE = "trainer/only_in_a_step"
_LOSS = "loss"


@dataclasses.dataclass(frozen=True)
class Watch:
    """What observers want of one step. The call fills `metadata`."""

    fetches: Sequence[object]
    feed: Mapping[object, object]
    options: tf.compat.v1.RunOptions
    metadata: RunMetadata


@dataclasses.dataclass(frozen=True)
class Advance:
    """The outcome of one call into TensorFlow."""

    step: int  # of the whole cluster
    batches: int = 0  # that this task took from its queue
    loss: float = 0.0  # the mean over those batches
    communication_secs: float = 0.0
    fetched: Sequence[object] = ()  # for each of the Watch's fetches


class Updates:
    """One worker's training step in one generation. It adds to the graph of its `placement`.

    Every step pulls the weights, computes a contribution, and pushes it. `replica` is this task's
    place among the workers that share each batch. The master's Saver sees this as its `Training`.
    """

    queue_batches = 128
    plan: Plan
    step: int

    def __init__(
        self, job: Job, generation: Generation, placement: Placement, replica: Replica
    ) -> None:
        self.job = job
        self.generation_id = generation.id
        self.replica = replica
        self.store = placement.store
        settings = job.settings
        self.feeder = Feeder(
            source=job.data.open(generation.part).source,
            towers=job.towers,
            batch_size=settings.batch_size,
            replica=replica,
            most_batches=self.queue_batches,
            synthetic=settings.synthetic_input,
            overlaps=settings.steps_in_flight > 1,
        )
        self._calls: dict[int, Callable[..., Sequence[object]]] = {}
        self.summaries: list[tf.Tensor] = []
        self._gate = v1.placeholder(tf.bool, [], STEP_GATE) if settings.session_hooks else None
        # Kept for `expose`, whatever the model calls its own ops.
        v1.get_default_graph().unique_name(_LOSS)

    def prepare(self, session: Session) -> None:
        """Has TensorFlow optimize the steps now, which it would otherwise do at their first use."""
        raise NotImplementedError

    def open(self, generation: Generation) -> None:
        """Lets the published generation train. Only the master calls it."""

    def join(self, generation: Generation) -> None:
        """Begins the generation's first plan."""
        self.take_up(generation)

    def take_up(self, generation: Generation) -> None:
        """Turns to the generation's plan. Every batch of any earlier one has been trained."""
        plan, rows = generation.plan, self.job.data.open(generation.part)
        self.plan, self.step = plan, plan.origin.step
        self.feeder.assign(plan, rows, self._ticket_supply(rows.order))

    def advance(self, session: Session, steps: int, watch: Watch | None = None) -> Advance:
        """Takes up to `steps` steps, for which the queue holds batches. It may be asked for 0.

        A step that is watched comes alone.
        """
        raise NotImplementedError

    def cut(self, snapshot: Snapshot, *, last: bool) -> Position:
        snapshot.take()
        return self.plan.position_at(self.step)

    def allow(self, secs: float) -> int | None:
        return None

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        yield

    def expose(self) -> None:
        """Lets hooks find the watched step's loss, variables and collections."""
        own, stamp = self._watched
        assert own.built
        graph = v1.get_default_graph()
        scale = tf.cast(stamp.all_rows / tf.maximum(stamp.own_rows, 1), tf.float32)
        tf.identity(own.loss * scale, f"{_LOSS}/")
        # No worker holds an embedding.
        absent = {spec.name for spec in self.job.inventory.specs if spec.is_embedding}
        hidden = {id(own.built.variables.get(name)) for name in absent}
        for key, values in own.built.collected.items():
            if key not in (v1.GraphKeys.GLOBAL_STEP, v1.GraphKeys.QUEUE_RUNNERS):
                graph.get_collection_ref(key).extend(v for v in values if id(v) not in hidden)
        with tf.control_dependencies([own.loss]):
            for name in own.built.variables.keys() - absent:
                if not isinstance(own.built.variables[name], ReadOnlyVariable):
                    tf.identity(own.built.variables[name], name)
        for variable in v1.trainable_variables():
            tf.identity(variable, variable.name.removesuffix(":0"))

    def peek_batch(self) -> Batch:
        return Batch.of(self.feeder.input.queue.peek(), self.job.schema)

    def examples(self, step: int) -> int:
        """The rows trained by `step`, if batches were taken in their order."""
        return self.plan.position_at(step).examples

    def _ticket_supply(self, order: Order) -> Callable[[int], Sequence[int]]:
        tickets = iter(self.plan.tickets)
        return lambda count: list(itertools.islice(tickets, count))

    def _gated(self, *after: Node) -> contextlib.AbstractContextManager[object]:
        return tf.control_dependencies([*after, *([] if self._gate is None else [self._gate])])

    def _compute(
        self, pull: Pull, stamp: Stamp, batches: Sequence[Batch], *, watched: bool
    ) -> Contribution:
        """Adds the model. Build the `watched` step first, so that its ops have their own names."""
        summarize = watched and self.job.topology.is_master
        own = compute(self.job, pull, batches, leads=self.replica.leads, summarize=summarize)
        if watched and own.built:
            self._watched, self.summaries = (own, stamp), own.built.summaries
        return own

    def _call(
        self,
        session: Session,
        fetches: Sequence[object],
        watch: Watch | None,
        feed: Mapping[tf.Tensor, int] | None = None,
    ) -> tuple[Any, Sequence[object]]:
        """The values of `fetches`, and of the watch's."""
        if watch:
            fed = {
                **(feed or {}),
                **watch.feed,
                **({} if self._gate is None else {self._gate: True}),
            }
            values, fetched = session.run(
                [fetches, watch.fetches], fed, watch.options, watch.metadata
            )
            return values, fetched
        # This skips Session.run's parsing.
        feed = feed or {}
        return self._prepared(session, fetches, list(feed))(*feed.values()), ()

    def _prepared(
        self, session: Session, fetches: Sequence[object], feeds: Sequence[tf.Tensor] = ()
    ) -> Callable[..., Sequence[object]]:
        if id(fetches) not in self._calls:
            self._calls[id(fetches)] = _callable(session, fetches, feeds)
        return self._calls[id(fetches)]


def _callable(
    session: Session, fetches: Sequence[object], feeds: Sequence[tf.Tensor]
) -> Callable[..., Sequence[object]]:
    """Takes a number for each feed. It gives the fetches' structure, with None for an op."""
    flat = tf.nest.flatten(fetches)
    run = tf_private.make_callable(session, flat, feeds)
    dtypes = [feed.dtype.as_numpy_dtype for feed in feeds]

    def call(*numbers: int) -> Sequence[object]:
        found = iter(run(*map(np.asarray, numbers, dtypes)))
        values = [next(found)[()] if isinstance(each, tf.Tensor) else None for each in flat]
        return cast(Sequence[object], tf.nest.pack_sequence_as(fetches, values))

    return call
