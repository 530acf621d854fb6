"""What the step loop and the roles ask of a training graph, whatever the mode."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.base.graphs import RunMetadata, Session
from trainer.checkpoints.catalog import Checkpoint
from trainer.coordination.generation import Generation
from trainer.pipeline.batches import Batch
from trainer.pipeline.feeder import Feeder, Replica
from trainer.pipeline.plan import Plan, Position
from trainer.run.job import Job
from trainer.variables.group import Home
from trainer.variables.store import Store
from trainer.variables.transfer import Restorer, Snapshot


@dataclasses.dataclass(frozen=True)
class Advance:
    """The outcome of one call into TensorFlow."""

    step: int  # of the whole cluster
    batches: int = 0  # that this task took from its queue
    loss: float = 0.0  # the mean over those batches
    communication_secs: float = 0.0


class Updates:
    """One task's training graph for one generation. Build it with that graph as the default.

    Every step pulls weights from the store, computes a contribution, and pushes it. `devices` hold
    the store, and `replica` is this task's place among the workers that share each batch.
    """

    queue_batches = 128

    def __init__(
        self, job: Job, generation_id: int, devices: Sequence[str], replica: Replica
    ) -> None:
        self.job = job
        self.generation_id = generation_id
        self.replica = replica
        topology, settings = job.topology, job.settings
        wire_dtype = settings.transfer_dtype if topology.is_distributed else None
        home = Home(f"store_{job.fingerprint}", devices, wire_dtype)
        self.store = Store(job.inventory.specs, home, settings.optimizer)
        self.feeder = Feeder(
            source=settings.train_data,
            schema=job.schema,
            order=job.order,
            batch_size=settings.batch_size,
            replica=replica,
            most_batches=self.queue_batches,
            synthetic=settings.synthetic_input,
        )
        self.snapshot = Snapshot(self.store) if topology.is_master else None
        self._calls: dict[int, Callable[[], Any]] = {}

    def prepare_restore(self, open_checkpoint: Callable[[], Checkpoint]) -> None:
        """Builds the ops for `restore`, if this task is one that restores."""
        self._checkpoint = open_checkpoint()
        self._restorer = Restorer(self.store, self._checkpoint.tensors)

    def restore(self, session: Session) -> None:
        self._restorer.restore(session, self._checkpoint.prefix)

    def live_position(self, session: Session, previous: Generation) -> Position | None:
        """On the master: ends the previous generation, and says where it left usable weights."""
        return None

    def open(self, session: Session, generation: Generation) -> None:
        """On the master: lets the published generation train."""

    def join(self, session: Session, generation: Generation) -> None:
        self.plan: Plan = generation.plan
        self.step = self.plan.origin.step
        tickets = iter(range(self.plan.tickets))
        self.feeder.assign(self.plan, lambda count: list(itertools.islice(tickets, count)))

    def advance(self, session: Session, steps: int, trace: RunMetadata | None = None) -> Advance:
        """Takes up to `steps` steps, for which the queue holds batches. It may be asked for 0."""
        raise NotImplementedError

    def cut(self, session: Session, *, last: bool) -> Position:
        """On the master: takes the snapshot, and returns the position that matches it."""
        assert self.snapshot
        session.run(self.snapshot.take)
        return self.plan.position(self.step - self.plan.origin.step)

    def next_batch(self) -> Batch:
        return Batch.of(self.feeder.input.queue.dequeue())

    def peek_batch(self) -> Batch:
        return Batch.of(self.feeder.input.queue.peek())

    def examples(self, step: int) -> int:
        """The rows trained by `step`, if batches were taken in their order."""
        return self.plan.position(step - self.plan.origin.step).examples

    def _call(
        self,
        session: Session,
        fetches: Sequence[object],
        trace: RunMetadata | None,
        feed: Mapping[tf.Tensor, int] | None = None,
    ) -> Any:
        """Runs the step's fetches, skipping Session.run's parsing when nothing is fed or traced."""
        if trace is not None:
            options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE)
            return session.run(fetches, feed, options=options, run_metadata=trace)
        if feed:
            return session.run(fetches, feed)
        if id(fetches) not in self._calls:
            self._calls[id(fetches)] = session.make_callable(fetches)
        return self._calls[id(fetches)]()
