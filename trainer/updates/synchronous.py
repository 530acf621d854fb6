"""Workers step together. The ps tasks sum their changes in worker order, and apply them once."""

from typing import Any

import tensorflow as tf

from trainer.coordination.work import Interrupted
from trainer.job import Job
from trainer.updates.base import Advance
from trainer.updates.gradients import Contribution, add, clip
from trainer.updates.served import Served, Shipment


class Synchronous(Served):
    """A worker reads weights only on the master's signal, which follows the previous update.

    So no gradient is stale, and the master waits for every worker, so none is dropped.
    """

    queue_batches = 32

    def __init__(self, job: Job, generation_id: int) -> None:
        super().__init__(job, generation_id)
        self._fetches = self._follow() if self.rank else self._lead()

    def advance(self, session: Any, steps: int, trace: Any = None) -> Advance:
        if not steps:
            return Advance(self.step)
        (loss, *commit), waited = self._timed(session, self._fetches, trace)
        self.step += 1
        if not self.rank and set(commit[1:]) != {self.step}:
            raise Interrupted("A ps holds other weights than this task expected.")
        return Advance(self.step, 1, float(loss), waited)

    def _queue(self, kind: str, rank: int, dtype: tf.DType) -> tf.queue.FIFOQueue:
        # A dead worker's dequeue may still be waiting on the ps, so each generation has its own.
        return tf.queue.FIFOQueue(1, [dtype], shared_name=f"{kind}_{self.generation_id}_{rank}")

    def _ship(self, own: Contribution, ticket: tf.Tensor) -> list[Shipment]:
        parts = self.store.split(own.changes)
        return [Shipment(self.store, part, [ticket, own.loss], keys=True) for part in parts]

    def _follow(self) -> list[Any]:
        signals = []
        for shard in range(len(self.store.devices)):
            with self.store.on(shard):
                signals.append(self._queue("signal", self.rank, tf.bool).dequeue())
        batch = self.next_batch()
        own, computing = self._compute(batch, signals)
        sent = []
        for shard, shipment in enumerate(self._ship(own, batch.stamp.ticket)):
            with self.store.on(shard, signals):
                sent.append(self._queue("inbox", self.rank, tf.uint8).enqueue(shipment.data))
        stamp = batch.stamp
        whole = tf.cast(stamp.all_rows / tf.maximum(stamp.own_rows, 1), tf.float32)
        return [own.loss * whole, *sent, computing]

    def _lead(self) -> list[Any]:
        batch = self.next_batch()
        own, computing = self._compute(batch)
        totals = []
        for shard, shipment in enumerate(self._ship(own, batch.stamp.ticket)):
            with self.store.on(shard):
                parcels = [shipment.data]
                for rank in range(1, self.workers):
                    with tf.control_dependencies(
                        [self._queue("signal", rank, tf.bool).enqueue(True)]
                    ):
                        parcels.append(self._queue("inbox", rank, tf.uint8).dequeue())
                opened = [shipment.open(parcel) for parcel in parcels]
                totals.append(add([Contribution(loss, part) for part, (_, loss) in opened]))
                if not shard:
                    ticket = opened[0][1][0]
        parts = clip(self.job.settings.optimizer, [t.changes for t in totals], self.store)
        return [totals[0].loss, *self._commit(ticket, parts), computing]
