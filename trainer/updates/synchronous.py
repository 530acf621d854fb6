"""Workers step together. The ps tasks sum their changes in worker order, and apply them once."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer.coordination.work import Interrupted
from trainer.pipeline.batches import Batch
from trainer.updates.base import Advance
from trainer.updates.gradients import Contribution, add, clip
from trainer.updates.served import Served, Shipment


class Synchronous(Served):
    """A worker reads weights only on the master's signal, which follows the previous update.

    So no gradient is stale, and the master waits for every worker, so none is dropped.
    """

    queue_batches = 32

    def advance(self, session: Any, steps: int, trace: Any = None) -> Advance:
        if not steps:
            return Advance(self.step)
        taken, loss, waited = self._take(session, steps, trace)
        self.step += len(taken)
        if not self.rank and set(taken[-1]) != {self.step}:
            raise Interrupted("A ps holds other weights than this task expected.")
        return Advance(self.step, len(taken), loss, waited)

    def _step(self, previous: Sequence[Any], after: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return (self._follow if self.rank else self._lead)(self._batch_after(previous), after)

    def _queue(self, kind: str, rank: int, dtype: tf.DType) -> tf.queue.FIFOQueue:
        # A dead worker's dequeue may still be waiting on the ps, so each generation has its own.
        return tf.queue.FIFOQueue(1, [dtype], shared_name=f"{kind}_{self.generation_id}_{rank}")

    def _ship(self, own: Contribution, ticket: tf.Tensor) -> list[Shipment]:
        parts = self.store.split(own.changes)
        return [Shipment(self.store, part, [ticket, own.loss], keys=True) for part in parts]

    def _follow(self, batch: Batch, after: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        signals = []
        for shard in range(len(self.store.devices)):
            with self.store.on(shard, after):
                signals.append(self._queue("signal", self.rank, tf.bool).dequeue())
        own, computing = self._compute(batch, signals)
        sent = []
        for shard, shipment in enumerate(self._ship(own, batch.stamp.ticket)):
            with self.store.on(shard, signals):
                sent.append(self._queue("inbox", self.rank, tf.uint8).enqueue(shipment.data))
        stamp = batch.stamp
        whole = tf.cast(stamp.all_rows / tf.maximum(stamp.own_rows, 1), tf.float32)
        return [own.loss * whole, *sent, computing], sent

    def _lead(self, batch: Batch, after: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        own, computing = self._compute(batch, after)
        totals = []
        for shard, shipment in enumerate(self._ship(own, batch.stamp.ticket)):
            with self.store.on(shard, after):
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
        _, *reached = self._commit(ticket, parts)
        return [totals[0].loss, *reached, computing], reached
