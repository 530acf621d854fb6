"""Sums the changes to groups that every worker holds, with TensorFlow's collectives."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from trainer.base.graphs import clock_after, on_host
from trainer.pipeline.feeder import Replica
from trainer.updates.gradients import Contribution
from trainer.variables.store import Changes

# A gather has an instance key for each power of two of rows, because a key's shape is fixed.
_KEYS_A_COLLECTIVE = 64


class AllReduce:
    """Builds one graph's collectives. Every worker must build the same ones, in the same order."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self._collectives = 0
        self._previous: list[tf.Tensor] = []

    def agree(self, steps: tf.Tensor) -> tf.Tensor:
        """Gives every worker the master's count, so that it alone decides where calls end."""
        agreed = self.of_master(tf.cast(steps, tf.int64))
        self._previous = []
        return tf.cast(agreed, tf.int32)

    def of_master(self, number: tf.Tensor) -> tf.Tensor:
        """Gives every worker the master's value."""
        return self._collective(tf.reshape(number, [1]) * int(self.replica.leads))[0]

    def sum(self, own: Contribution) -> tuple[Contribution, tf.Tensor]:
        """Gives the whole update, and the seconds spent getting it from the other workers."""
        started = clock_after(own.tensors())
        # The watched step has the same keys as the loop's, since other workers may be in either.
        self._previous, self._collectives = [started], 1
        sent = {
            g: change.with_values(g.narrowed(change.values)) for g, change in own.changes.items()
        }
        place = tf.one_hot(self.replica.rank, self.replica.workers, dtype=tf.int64)
        terms = [tf.reshape(own.loss, [1])]
        for change in sent.values():
            # Summing these tells every worker how long the others' columns are.
            terms += [place * tf.shape(column, tf.int64)[0] for column in change.columns()[:1]]
            terms += change.summands()
        sums = iter(self._sums(terms))
        loss = next(sums)[0]
        changes: Changes = {}
        for group, change in sent.items():
            columns = self._joined(change.columns(), next(sums)) if change.columns() else []
            summands = [next(sums) for _ in change.summands()]
            whole = own.changes[group]
            changes[group] = whole.combined(
                _cast_like(summands, whole.summands()), _cast_like(columns, whole.columns())
            )
        return Contribution(loss, changes), clock_after(self._previous) - started

    def _sums(self, terms: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Each vector's sum over the workers, in one collective for each type."""
        sums = list(terms)
        for dtype in dict.fromkeys(term.dtype for term in terms):
            alike = [index for index, term in enumerate(terms) if term.dtype == dtype]
            # Longest first, since a slice is free only while its start stays aligned.
            alike.sort(key=lambda index: -terms[index].shape[0])
            summed, start = self._collective(tf.concat([terms[i] for i in alike], 0)), 0
            for index in alike:
                sums[index] = tf.slice(summed, [start], terms[index].shape)
                start += terms[index].shape[0]
        return sums

    def _joined(self, columns: Sequence[tf.Tensor], lengths: tf.Tensor) -> list[tf.Tensor]:
        """Each column of all the workers, end to end."""
        powers = tf.constant([2**power for power in range(31)], tf.int64)
        power = tf.reduce_sum(tf.cast(powers < tf.reduce_max(lengths), tf.int32))
        padding = powers[power] - lengths[self.replica.rank]
        real = tf.where(tf.reshape(tf.sequence_mask(lengths, powers[power]), [-1]))[:, 0]
        joined = []
        for column in columns:
            # The gather takes no bfloat16, and does not look at the bits that it carries.
            carried = tf.bitcast(column, tf.float16) if column.dtype == tf.bfloat16 else column
            padded = tf.pad(carried, [[0, padding]] + [[0, 0]] * (column.shape.rank - 1))
            gathered = tf.ensure_shape(self._collective(padded, power), [None, *column.shape[1:]])
            joined.append(tf.bitcast(tf.gather(gathered, real), column.dtype))
        return joined

    def _collective(self, value: tf.Tensor, size_class: tf.Tensor | None = None) -> tf.Tensor:
        """Sums `value` over the workers, or with a `size_class` joins their values end to end."""
        self._collectives += 1
        shared = {"group_size": self.replica.workers, "group_key": 1, "ordering_token": []}

        def collective(value: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
            if size_class is not None:
                return tf.raw_ops.CollectiveGatherV2(input=value, instance_key=key, **shared)
            return tf.raw_ops.CollectiveReduceV2(
                input=value, instance_key=key, merge_op="Add", final_op="Id", **shared
            )

        with on_host(), tf.control_dependencies(self._previous):
            key = tf.constant(self._collectives * _KEYS_A_COLLECTIVE)
            result = self._run(collective, value, key if size_class is None else key + size_class)
        self._previous = [result]
        return tf.ensure_shape(result, value.shape) if size_class is None else result

    def _run(self, collective: Callable[..., tf.Tensor], *operands: tf.Tensor) -> tf.Tensor:
        return collective(*operands)


def _cast_like(tensors: Sequence[tf.Tensor], models: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.cast(tensor, model.dtype) for tensor, model in zip(tensors, models, strict=True)]
