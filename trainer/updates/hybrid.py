"""Workers step together. They all-reduce the groups that each holds, and the ps tasks get the rest.

The ps tasks' side is that of `sync`, and it goes on while the workers all-reduce.
"""

import contextlib
import functools
from collections.abc import Sequence

import tensorflow as tf

from trainer.base.graphs import Node, Session
from trainer.optimizers import Optimizer
from trainer.pipeline.batches import Stamp
from trainer.updates.base import Advance, Watch
from trainer.updates.gradients import Contribution, clip
from trainer.updates.relay import RelayedAllReduce
from trainer.updates.served import Pushed, StepResult
from trainer.updates.synchronous import SyncFollower, Synchronous, SyncLeader
from trainer.variables import store
from trainer.variables.changes import Change
from trainer.variables.store import Changes
from trainer.variables.traced import TracedGroup


class _Hybrid(Synchronous):
    steps_a_call = 1

    @functools.cached_property
    def _all_reduce(self) -> RelayedAllReduce:
        return RelayedAllReduce(self.replica)

    def _take(
        self, session: Session, steps: int, watch: Watch | None
    ) -> tuple[list[StepResult], Advance]:
        with self._all_reduce.relaying(session):
            return super()._take(session, steps, watch)

    def _update_own(
        self, own: Contribution, stamp: Stamp, shards: Sequence[Changes] = ()
    ) -> tuple[list[tf.Operation], list[Changes]]:
        """Applies the summed changes to this worker's groups.

        The master gives the ps tasks' sums as `shards`, and gets them back clipped.
        """
        all_reduce, tower = self._all_reduce, self.job.towers[0]
        held = {group: change for group, change in own.changes.items() if not group.home.is_shared}
        # The rules that update the workers' groups need these too.
        scalars = {
            group: Change(group.scalars_in(change))
            for group, change in _served(own).changes.items()
            if isinstance(group, TracedGroup) and group.update.scalars
        }
        summed = Contribution(own.loss, dict([*held.items(), *scalars.items()]))
        if self.replica.workers > 1:
            summed, _ = all_reduce.sum(summed)
        for group in scalars:
            group.deliver(summed.changes[group].values)
        on_both = {g.optimizer for g in held} & {g.optimizer for g in _served(own).changes}

        def on(place: int) -> contextlib.AbstractContextManager[object]:
            return self.servers.on(place - 1) if place else tf.device(tower)

        def agree(optimizer: Optimizer, scale: tf.Tensor) -> tf.Tensor:
            """Only the master has the norm of a gradient that is partly on the ps tasks."""
            is_shared = optimizer in on_both and self.replica.workers > 1
            return all_reduce.of_master(scale) if is_shared else scale

        changes, *shards = clip([{g: summed.changes[g] for g in held}, *shards], on, agree)
        # While anything still reads the weights, updating them would copy them first.
        with tf.control_dependencies([*own.tensors(), summed.loss]):
            return [tf.no_op(), *store.apply(0, changes, stamp.step)], list(shards)


class HybridFollower(_Hybrid, SyncFollower):
    def _push(self, own: Contribution, stamp: Stamp, after: Sequence[Node]) -> Pushed:
        applied, _ = self._update_own(own, stamp)
        return super()._push(_served(own), stamp, after)._replace(applied=applied)


class HybridLeader(_Hybrid, SyncLeader):
    def _push(self, own: Contribution, stamp: Stamp, after: Sequence[Node]) -> Pushed:
        totals, ticket = self._sum(_served(own), stamp, after)
        applied, shards = self._update_own(own, stamp, [total.changes for total in totals])
        return self._commit_sums(totals, ticket, shards)._replace(applied=applied)


def _served(own: Contribution) -> Contribution:
    return Contribution(own.loss, {g: c for g, c in own.changes.items() if g.home.is_shared})
