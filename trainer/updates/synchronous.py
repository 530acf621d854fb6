"""Workers step together. The ps tasks sum their changes in worker order, and apply them once.

A worker reads weights only on the master's signal, which follows the previous update. So no
gradient is stale, and the master waits for every worker, so none is dropped.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from trainer.base.graphs import Node, Session
from trainer.base.threads import Interrupted
from trainer.pipeline.batches import Stamp
from trainer.updates.base import Advance, Watch
from trainer.updates.gradients import Contribution, add, clip
from trainer.updates.packing import PackedChanges
from trainer.updates.served import Pushed, Served
from trainer.variables import store


class Synchronous(Served):
    """What the master and the other workers have in common."""

    def advance(self, session: Session, steps: int, watch: Watch | None = None) -> Advance:
        if not steps:
            return Advance(self.step)
        taken, advance = self._take(session, steps, watch)
        self.step += len(taken)
        if self.replica.leads and set(taken[-1].pushed.reached) != {self.step}:
            raise Interrupted("A ps holds other weights than this task expected.")
        return dataclasses.replace(advance, step=self.step)

    def _signals(self, rank: int) -> tf.queue.FIFOQueue:
        # A dead worker's dequeue may still be waiting on the ps, so each generation has its own.
        return tf.queue.FIFOQueue(1, [tf.bool], shared_name=f"signal_{self.generation_id}_{rank}")

    def _inbox(self, rank: int) -> tf.queue.FIFOQueue:
        return tf.queue.FIFOQueue(1, [tf.uint8], shared_name=f"inbox_{self.generation_id}_{rank}")

    def _packed(self, own: Contribution, stamp: Stamp) -> list[PackedChanges]:
        notes = [stamp.ticket, own.loss]
        shards = store.split(own.changes, len(self.servers.devices))
        return [PackedChanges(changes, notes, values_only=False) for changes in shards]


class SyncFollower(Synchronous):
    """A worker that reads on the master's signal, and leaves its changes on the ps tasks."""

    def _ready(self, after: Sequence[Node]) -> Sequence[Node]:
        signals = []
        for shard in range(len(self.servers.devices)):
            with self.servers.on(shard, after), self._gated():
                signals.append(self._signals(self.replica.rank).dequeue())
        return signals

    def _push(self, own: Contribution, stamp: Stamp, after: Sequence[Node]) -> Pushed:
        sent = []
        for shard, packed in enumerate(self._packed(own, stamp)):
            with self.servers.on(shard, after):
                sent.append(self._inbox(self.replica.rank).enqueue(packed.data))
        whole = tf.cast(stamp.all_rows / tf.maximum(stamp.own_rows, 1), tf.float32)
        return Pushed(own.loss * whole, stamp.ticket, sent)


class SyncLeader(Synchronous):
    """The master, which signals the others, sums all the changes and commits them."""

    def _push(self, own: Contribution, stamp: Stamp, after: Sequence[Node]) -> Pushed:
        totals, ticket = self._sum(own, stamp, after)
        shards = clip([total.changes for total in totals], self.servers.on)
        return self._commit_sums(totals, ticket, shards)

    def _sum(
        self, own: Contribution, stamp: Stamp, after: Sequence[Node]
    ) -> tuple[list[Contribution], tf.Tensor]:
        """The workers' total on each ps, and the batch's ticket on the first."""
        totals, tickets = [], []
        for shard, packed in enumerate(self._packed(own, stamp)):
            with self.servers.on(shard, after):
                sent = [packed.data, *map(self._collect, range(1, self.replica.workers))]
                received = [packed.unpack(data) for data in sent]
                totals.append(add([Contribution(loss, each) for each, (_, loss) in received]))
            _, (ticket, _) = received[0]
            tickets.append(ticket)
        return totals, tickets[0]

    def _commit_sums(
        self, totals: Sequence[Contribution], ticket: tf.Tensor, shards: Sequence[store.Changes]
    ) -> Pushed:
        # Even a ps that holds no variable must signal the workers, and take what they leave.
        return self._commit(totals[0].loss, ticket, shards, [each.loss for each in totals])

    def _collect(self, rank: int) -> tf.Tensor:
        with tf.control_dependencies([self._signals(rank).enqueue(True)]):
            return self._inbox(rank).dequeue()
