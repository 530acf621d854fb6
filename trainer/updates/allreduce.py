"""Every worker holds every variable, and TensorFlow's collectives sum their changes."""

from typing import Any

import tensorflow as tf

from trainer.cluster import Topology, device_of
from trainer.coordination.generation import Generation
from trainer.job import Job
from trainer.updates.base import clock_after
from trainer.updates.gradients import Contribution, merged
from trainer.updates.local import Local
from trainer.variables.store import Changes, Sparse

# A gather has an instance key for each power of two of rows, because a key's shape is fixed.
_KEYS_A_COLLECTIVE = 64


class AllReduce(Local):
    # A collective that has failed leaves its server unusable.
    recovers_in_place = False

    def __init__(self, job: Job, generation_id: int) -> None:
        self._collectives = 0
        self._previous: list[tf.Tensor] = []
        super().__init__(job, generation_id)

    @classmethod
    def configure(cls, config: Any, topology: Topology) -> None:
        master = topology.master
        leader = f"/job:{master.type}/replica:0/task:{master.index}"
        config.experimental.collective_group_leader = leader
        # By default, a collective's data is copied into messages of 4 kB.
        config.experimental.recv_buf_max_chunk = config.experimental.recv_buf_max_chunk or -1
        config.device_filters.append(device_of(topology.task))

    def join(self, session: Any, generation: Generation) -> None:
        if self.rank:
            self.restore(session)
        super().join(session, generation)

    def _agree(self, steps: tf.Tensor) -> tf.Tensor:
        """The master's count, so that it alone decides where calls end."""
        agreed = self._collective(tf.reshape(tf.cast(steps, tf.int64), [1]) * int(self.rank == 0))
        self._previous = []
        return tf.cast(agreed[0], tf.int32)

    def _combine(self, own: Contribution) -> tuple[Contribution, Any]:
        started = clock_after(own.tensors())
        self._previous = [started]
        sparse = {g: c for g, c in own.changes.items() if isinstance(c, Sparse)}
        dense = {g: self.store.narrow(g, c) for g, c in own.changes.items() if g not in sparse}
        # One collective for each type. The loss rides with the float32 changes.
        flat: dict[Any, tf.Tensor] = {**dense, "loss": tf.reshape(own.loss, [1])}
        if sparse:
            sizes = tf.stack([tf.size(change.keys, tf.int64) for change in sparse.values()])
            flat["sizes"] = tf.reshape(
                tf.one_hot([self.rank], self.workers, dtype=tf.int64) * sizes[:, None], [-1]
            )
        for dtype in dict.fromkeys(value.dtype for value in flat.values()):
            alike = {key: value for key, value in flat.items() if value.dtype == dtype}
            summed, start = self._collective(tf.concat(list(alike.values()), 0)), 0
            for key, value in alike.items():
                flat[key] = tf.slice(summed, [start], value.shape)
                start += value.shape[0]
        changes: Changes = {group: tf.cast(flat[group], group.dtype) for group in dense}
        for index, (group, change) in enumerate(sparse.items()):
            counts = flat["sizes"][index * self.workers : (index + 1) * self.workers]
            changes[group] = self._gather(group, change, counts)
        return Contribution(flat["loss"][0], changes), clock_after(self._previous) - started

    def _gather(self, group: Any, change: Sparse, counts: tf.Tensor) -> Sparse:
        powers = tf.constant([2**power for power in range(31)], tf.int64)
        power = tf.reduce_sum(tf.cast(powers < tf.reduce_max(counts), tf.int32))
        padding = tf.cast(powers[power], tf.int32) - tf.size(change.keys)

        def gather(value: tf.Tensor, filler: int) -> tf.Tensor:
            paddings = [[0, padding]] + [[0, 0]] * (value.shape.rank - 1)
            gathered = self._collective(tf.pad(value, paddings, constant_values=filler), power)
            return tf.ensure_shape(gathered, [None, *value.shape[1:]])

        keys = gather(tf.cast(change.keys, tf.int64), -1)
        values = self.store.narrow(group, change.values)
        # The gather takes no bfloat16, and does not look at the bits that it carries.
        carrier = tf.float16 if values.dtype == tf.bfloat16 else values.dtype
        values = tf.bitcast(gather(tf.bitcast(values, carrier), 0), values.dtype)
        real = tf.where(keys >= 0)[:, 0]
        keys, values = tf.gather(keys, real), tf.gather(values, real)
        return merged(tf.cast(keys, group.key_dtype), tf.cast(values, group.dtype))

    def _collective(self, value: tf.Tensor, size_class: Any = None) -> tf.Tensor:
        """Sums `value` over the workers, or with a `size_class` joins their values end to end."""
        self._collectives += 1
        key = self._collectives * _KEYS_A_COLLECTIVE
        shared = {"input": value, "group_size": self.workers, "group_key": 1, "ordering_token": []}
        with tf.device("/device:CPU:0"), tf.control_dependencies(self._previous):
            if size_class is None:
                result = tf.raw_ops.CollectiveReduceV2(
                    instance_key=key, merge_op="Add", final_op="Id", **shared
                )
            else:
                result = tf.raw_ops.CollectiveGatherV2(instance_key=key + size_class, **shared)
        self._previous = [result]
        return result
