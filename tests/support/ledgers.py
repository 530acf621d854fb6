"""A real Ledger on virtual CPUs, whose only update is to count each ticket on each shard."""

import functools

import numpy as np
import tensorflow as tf

from trainer.base.calls import open_session
from trainer.updates.ledger import Ledger

v1 = tf.compat.v1
SHARDS = 2


class Counting:
    def __init__(self, tickets):
        devices = [f"/device:CPU:{index}" for index in range(SHARDS)]
        with tf.Graph().as_default():
            self._ticket = v1.placeholder(tf.int64, [])
            self._counts = [v1.Variable(np.zeros(tickets, np.int64)) for _ in devices]
            self._reset = v1.global_variables_initializer()
            self.ledger = Ledger(devices, 1)
            self._commits = [
                self.ledger.commit(shard, self._ticket, [], functools.partial(self._count, shard))
                for shard in range(SHARDS)
            ]
            self.session = open_session("", v1.ConfigProto(device_count={"CPU": SHARDS}))

    def open(self, step=0):
        self.session.run(self._reset)
        self.ledger.claim()
        self.ledger.open(step)

    def commit(self, ticket, shards=SHARDS):
        """Whether the first shard admitted it. With fewer `shards`, the worker dies on its way."""
        for commit in self._commits[:shards]:
            ticket, _ = self.session.run(commit, {self._ticket: ticket})
        return ticket >= 0

    def counts(self):
        return np.array(self.session.run(self._counts))

    def rings(self):
        return [state.ring for state in self.ledger.states()]

    def _count(self, shard, step):
        with tf.control_dependencies([step]):
            one = tf.identity(tf.constant(1, tf.int64))
            handle = self._counts[shard].handle
            return [
                tf.raw_ops.ResourceScatterAdd(resource=handle, indices=self._ticket, updates=one)
            ]
