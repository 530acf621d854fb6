"""What the step loop asks of an update rule."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer.checkpoints.catalog import Checkpoint
from trainer.checkpoints.transfer import Restorer, Snapshot
from trainer.cluster import TaskSpec, Topology
from trainer.coordination.generation import Generation
from trainer.job import Job
from trainer.pipeline.batches import Batch
from trainer.pipeline.feeder import Feeder
from trainer.pipeline.plan import Plan, Position
from trainer.variables.store import Store


@dataclasses.dataclass(frozen=True)
class Advance:
    """The outcome of one call into TensorFlow."""

    step: int  # of the whole cluster
    batches: int = 0  # that this task took from its queue
    loss: float = 0.0  # the mean over those batches
    communication_secs: float = 0.0


class Updates:
    """One task's training graph for one generation. Build it with that graph as the default."""

    # Every worker takes part in every step.
    lock_step = True
    # A task can join a new generation without restarting its process.
    recovers_in_place = True
    # Each worker has its own copy of the weights, which it restores for itself.
    holds_weights = True
    queue_batches = 128

    def __init__(self, job: Job, generation_id: int, devices: Sequence[str]) -> None:
        self.job = job
        self.generation_id = generation_id
        topology, settings = job.topology, job.settings
        self.rank = topology.workers.index(topology.task)
        self.workers = len(topology.workers)
        self.store = Store(
            job.inventory.specs,
            devices,
            settings.optimizer._slots(),
            f"store_{job.fingerprint}",
            settings.transfer_dtype if topology.is_distributed else None,
        )
        self.feeder = Feeder(
            source=settings.train_data,
            schema=job.schema,
            order=job.order,
            batch_size=settings.batch_size,
            replica=(self.rank, self.workers) if self.lock_step else (0, 1),
            most_batches=self.queue_batches,
            synthetic=settings.synthetic_input,
        )
        self.snapshot = Snapshot(self.store) if topology.is_master else None
        self._calls: dict[int, Any] = {}

    @classmethod
    def needs(cls, topology: Topology) -> list[TaskSpec]:
        """The other tasks without which this one cannot take a step."""
        workers = topology.workers if topology.is_master else [topology.master]
        peers = [*topology.ps, *(workers if cls.lock_step else [])]
        return [task for task in peers if task != topology.task]

    @classmethod
    def configure(cls, config: Any, topology: Topology) -> None:
        """Adds what this rule needs to the ConfigProto of the server and its sessions."""

    def prepare_restore(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._restorer = Restorer(self.store, checkpoint.tensors)

    def restore(self, session: Any) -> Position:
        self._restorer.restore(session, self._checkpoint.prefix)
        return self._checkpoint.position

    def live_position(self, session: Any, previous: Generation) -> Position | None:
        """On the master: ends the previous generation, and says where it left usable weights."""
        return None

    def open(self, session: Any, generation: Generation) -> None:
        """On the master: lets the published generation train."""

    def join(self, session: Any, generation: Generation) -> None:
        self.plan: Plan = generation.plan
        self.step = self.plan.origin.step
        tickets = iter(range(self.plan.tickets))
        self.feeder.assign(self.plan, lambda count: list(itertools.islice(tickets, count)))

    def advance(self, session: Any, steps: int, trace: Any = None) -> Advance:
        """Takes up to `steps` steps, for which the queue holds batches. It may be asked for 0."""
        raise NotImplementedError

    def cut(self, session: Any, *, last: bool) -> Position:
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

    def _call(self, session: Any, fetches: list[Any], trace: Any, feed: Any = None) -> Any:
        """Runs the step's fetches, skipping Session.run's parsing when nothing is fed or traced."""
        if trace is not None:
            options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE)
            return session.run(fetches, feed, options=options, run_metadata=trace)
        if feed:
            return session.run(fetches, feed)
        if id(fetches) not in self._calls:
            self._calls[id(fetches)] = session.make_callable(fetches)
        return self._calls[id(fetches)]()


def clock_after(tensors: Sequence[Any]) -> tf.Tensor:
    with tf.control_dependencies(list(tensors)):
        return tf.timestamp()
