"""What the two rules that keep variables on parameter servers have in common."""

import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer.cluster import Topology, device_of
from trainer.coordination.generation import Generation
from trainer.job import Job
from trainer.pipeline.batches import Batch
from trainer.pipeline.plan import Position
from trainer.updates.base import Updates, clock_after
from trainer.updates.gradients import Contribution, contribute
from trainer.updates.ledger import Ledger, empty_ring, outstanding
from trainer.updates.parcel import Parcel
from trainer.variables.binding import Weights
from trainer.variables.store import Changes, Sparse, Store

# Starting and ending a call costs two messages to each ps, which steps that share a call share.
_STEPS_A_CALL = 4
# A larger step gains little from that, and would take long to build again after a fault.
_SMALL_STEP_OPS = 1000


class Shipment:
    """One ps task's part of a contribution, and a few numbers, as a single tensor."""

    def __init__(
        self, store: Store, changes: Changes, notes: Sequence[tf.Tensor], keys: bool
    ) -> None:
        """Without `keys`, the ps reuses the row numbers that this step's lookup sent it."""
        self._changes = changes
        self._keys = keys
        # Dense changes go first, where the ps can use them without a copy.
        self._groups = sorted(changes, key=lambda group: isinstance(changes[group], Sparse))
        tensors = []
        for group in self._groups:
            change = changes[group]
            if not isinstance(change, Sparse):
                tensors.append(store.narrow(group, change))
                continue
            values = tf.ensure_shape(change.values, [None, *group.row_shape])  # type: ignore[attr-defined]
            tensors.append(store.narrow(group, values))
            if keys:
                tensors.append(tf.ensure_shape(change.keys, [None]))
        self._parcel = Parcel([*tensors, *(tf.ensure_shape(note, []) for note in notes)])
        self.data = self._parcel.data

    def open(self, data: tf.Tensor) -> tuple[Changes, list[tf.Tensor]]:
        tensors = iter(self._parcel.open(data))
        changes: Changes = {}
        for group in self._groups:
            changes[group] = value = tf.cast(next(tensors), group.dtype)
            if isinstance(sent := self._changes[group], Sparse):
                changes[group] = Sparse(next(tensors) if self._keys else sent.keys, value)
        return changes, list(tensors)


class Served(Updates):
    holds_weights = False

    def __init__(self, job: Job, generation_id: int) -> None:
        devices = [f"{device_of(task)}/device:CPU:0" for task in job.topology.ps]
        super().__init__(job, generation_id, devices)
        self.ledger = Ledger(devices, generation_id)
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        fetches, done = self._step([], [])
        self._single = [fetches]
        self._several = [fetches]
        if len(graph.get_operations()) - before <= _SMALL_STEP_OPS:
            for _ in range(_STEPS_A_CALL - 1):
                fetches, done = self._step(fetches[-1:], done)
                self._several.append(fetches)

    @classmethod
    def configure(cls, config: Any, topology: Topology) -> None:
        # Without filters, one absent worker blocks every other's session.
        config.device_filters.extend(["/job:ps", device_of(topology.task)])

    def live_position(self, session: Any, previous: Generation) -> Position | None:
        if not self.ledger.exists(session):
            return None
        self.ledger.pause(session)
        pages = self.ledger.pages(session)
        if any(page.generation not in (previous.id, *previous.ancestors) for page in pages):
            return None
        if self.lock_step and len({n for page in pages for n in (page.step, page.begun)}) > 1:
            return None
        # A ps that the previous generation never opened has applied none of its tickets.
        rings = [page.ring if page.generation == previous.id else empty_ring() for page in pages]
        reached, skipped = outstanding(rings)
        return previous.plan.position(reached, skipped.tolist())

    def restore(self, session: Any) -> Position:
        self.ledger.disown(session)
        return super().restore(session)

    def open(self, session: Any, generation: Generation) -> None:
        self.ledger.open(session, generation)

    def _compute(self, batch: Batch, after: Sequence[Any] = ()) -> tuple[Contribution, tf.Tensor]:
        """This worker's contribution, and the seconds from its last read of a ps to having it."""
        arrivals = self.store.arrivals = []
        weights = Weights(self.store, after)
        own = contribute(self.job, weights, batch, leads=not self.lock_step or self.rank == 0)
        self.store.arrivals = None
        return own, clock_after(own.tensors()) - tf.reduce_max(arrivals)

    def _commit(self, ticket: tf.Tensor, parts: Sequence[Changes]) -> list[tf.Tensor]:
        """The ticket if the first ps admitted it, then each ps task's step."""
        optimizer = self.job.settings.optimizer
        results: list[tf.Tensor] = []
        for shard, part in enumerate(parts):
            inputs = [
                tensor
                for change in part.values()
                for tensor in (
                    (change.keys, change.values) if isinstance(change, Sparse) else (change,)
                )
            ]
            with self.store.on(shard):
                # A control edge from another task says only that the tensor exists there.
                arrived = [tf.identity(tensor) for tensor in (*(results[:1] or [ticket]), *inputs)]
            passed, step = self.ledger.commit(
                shard,
                arrived[0],
                arrived[1:],
                lambda step, shard=shard, part=part: self.store.apply(shard, part, optimizer, step),  # type: ignore[misc]
            )
            results += [step] if results else [passed, step]
        return results

    def _step(self, previous: Sequence[Any], after: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """One step's fetches, from its loss to its compute time, and its last op on each ps.

        It follows the `previous` tensors here, and each ps task's entry of `after` there.
        """
        raise NotImplementedError

    def _batch_after(self, previous: Sequence[Any]) -> Batch:
        with tf.control_dependencies(previous):
            return self.next_batch()

    def _take(self, session: Any, steps: int, trace: Any) -> tuple[list[list[Any]], float, float]:
        """Up to `steps` steps: the inner fetches of each, their mean loss, and the time waited."""
        fetches = self._several if steps >= len(self._several) and trace is None else self._single
        started = time.perf_counter()
        taken = self._call(session, fetches, trace)
        waited = time.perf_counter() - started - sum(values[-1] for values in taken)
        loss = sum(float(values[0]) for values in taken) / len(taken)
        return [values[1:-1] for values in taken], loss, max(waited, 0.0)
