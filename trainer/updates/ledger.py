"""Each ps task's record of the batches that it has applied.

A ps applies a batch and records it under one lock, and ignores a batch that it has recorded. So
anyone may repeat any batch at any time, and no worker's death needs noticing for the weights to
be right. The first ps admits a batch before any other sees it, so closing its gate brings them all
to rest at the same set of batches. The gate also closes by itself unless the master keeps
allowing more time, and only the master that claimed a ps last may change anything else on it.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.calls import Call
from trainer.base.graphs import Node, exclusively, locked, scratch_variable
from trainer.pipeline.lanes import MOST_GROUPS

v1 = tf.compat.v1
# Slot `t % RING` holds the last ticket applied in it. A ticket waits for the one RING before it.
RING = 1 << 14
_SETTLE_SECS = 1.0
DEPOSED = "Another master has claimed this ps."


@dataclasses.dataclass(frozen=True)
class LedgerState:
    """What one ps has recorded."""

    generation: int
    step: int
    begun: int  # ahead of `step` when an update was cut short
    ring: np.ndarray


def outstanding(rings: Sequence[np.ndarray]) -> tuple[int, np.ndarray]:
    """Returns one past the highest ticket applied everywhere, and the lower ones that are not."""
    common = np.min(rings, axis=0)
    reached = int(common.max()) + 1
    laps = (np.arange(last + RING, reached, RING) for last in common[common + RING < reached])
    return reached, np.sort(np.concatenate([common[:0], *laps]))


def empty_ring() -> np.ndarray:
    return np.arange(RING, dtype=np.int64) - RING


def _arrived(*tensors: tf.Tensor) -> contextlib.AbstractContextManager[object]:
    """A lock taken before its inputs are on the ps is held for ever if their sender is cut off."""
    return tf.control_dependencies([tf.identity(tensor) for tensor in tensors])


class _Shard:
    """The ledger of one ps."""

    def __init__(self, index: int, generation_id: int) -> None:
        def variable(name: str, shape: list[int], dtype: tf.DType = tf.int64) -> tf.Variable:
            with tf.name_scope(f"ledger/{index}/"):
                return scratch_variable(shape, dtype, name)

        self.mutex = tf.raw_ops.MutexV2(shared_name="ledger_lock")
        self.generation = variable("generation", [])
        self.step = variable("step", [])
        self.begun = variable("begun", [])
        self.ring = variable("ring", [RING])
        self.reserved = variable("reserved", [MOST_GROUPS])  # the next ticket of each
        self.is_open = variable("is_open", [], tf.bool)
        self.open_until = variable("open_until", [], tf.float64)  # by this ps's own clock
        self.claimant = variable("claimant", [])
        self._id = generation_id

    def permit(self) -> tf.Operation:
        return tf.raw_ops.Assert(condition=tf.equal(self.claimant, self._id), data=[DEPOSED])

    def admits(self) -> tf.Tensor:
        return self.is_open & (tf.timestamp() < self.open_until)

    def write(self, **values: tf.Tensor | int) -> tf.Operation:
        def assign() -> list[tf.Operation]:
            with tf.control_dependencies([] if "claimant" in values else [self.permit()]):
                return [getattr(self, n).assign(v, read_value=False) for n, v in values.items()]

        with _arrived(*filter(tf.is_tensor, values.values())):
            return exclusively(self.mutex, assign)

    def open(self, step: tf.Tensor, secs: tf.Tensor) -> tf.Operation:
        return self.write(
            generation=self._id,
            step=step,
            begun=step,
            ring=tf.range(RING, dtype=tf.int64) - RING,
            reserved=tf.zeros([MOST_GROUPS], tf.int64),
            is_open=True,
            open_until=tf.timestamp() + secs,
        )

    def read(self) -> list[tf.Tensor]:
        fields = dataclasses.fields(LedgerState)
        return locked(self.mutex, lambda: [getattr(self, f.name).read_value() for f in fields])


class Ledger:
    """One generation's handle on the ledgers of all the ps tasks."""

    def __init__(self, devices: Sequence[str], generation_id: int) -> None:
        self._devices = devices
        self._id = generation_id
        step, secs = v1.placeholder(tf.int64, []), v1.placeholder(tf.float64, [])
        self._shards = []
        states, steps, exists, claims, disowns, opens = [], [], [], [], [], []
        for index, device in enumerate(devices):
            with tf.device(device):
                shard = _Shard(index, generation_id)
                self._shards.append(shard)
                states += shard.read()
                steps.append(shard.step.read_value())
                exists.append(shard.ring.is_initialized())
                claims.append(shard.write(claimant=generation_id))
                disowns.append(shard.write(generation=0))
                opens.append(shard.open(step, secs))
        self._states, self._steps, self._exists = Call(states), Call(steps), Call(exists)
        self._claim, self._disown = Call(claims), Call(disowns)
        # The first ps admits batches, so it opens last.
        self._open = [Call(ops, [step, secs]) for ops in (opens[1:], opens[:1]) if ops]
        first, request = self._shards[0], v1.placeholder(tf.int64, [4])
        with tf.device(devices[0]):
            self._close_gate = Call([first.write(is_open=False)])
            self._open_gate = Call([first.write(is_open=True)])
            self._allow = Call([*steps, first.write(open_until=tf.timestamp() + secs)], [secs])
            self._is_open = Call([first.admits() & tf.equal(first.generation, generation_id)])
            with _arrived(request):
                reserved = locked(first.mutex, lambda: self._take_tickets(request))
            self._reserve = Call(reserved, [request])

    def _take_tickets(self, request: tf.Tensor) -> list[tf.Tensor]:
        first = self._shards[0]
        group, count, start, stop = tf.unstack(request)
        # A worker of an older generation must not use up this one's tickets.
        is_current = tf.cast(tf.equal(first.generation, self._id), tf.int64)
        before = tf.maximum(first.reserved, start * is_current)
        count = tf.maximum(tf.minimum(count * is_current, stop - before[group]), 0)
        after = before + tf.one_hot(group, MOST_GROUPS, count, tf.constant(0, tf.int64))
        with tf.control_dependencies([first.reserved.assign(after, read_value=False)]):
            return [tf.identity(after), count]

    def commit(
        self,
        index: int,
        ticket: tf.Tensor,
        inputs: Sequence[tf.Tensor],
        apply: Callable[[tf.Tensor], Sequence[Node]],
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Applies a batch on a ps that lacks it. Gives the ticket (-1 if refused) and the step.

        The lock is taken only once all `inputs` are on the ps, so it never waits on a worker.
        """
        shard = self._shards[index]

        def guarded() -> list[tf.Tensor]:
            slot = ticket % RING
            last, step = shard.ring.sparse_read(slot), shard.step.read_value()
            admitted = tf.equal(shard.generation, self._id) & (ticket >= 0)
            admitted &= last >= ticket - RING
            if index == 0:
                admitted &= shard.admits()
            unchanged, current = tf.raw_ops.Switch(data=step, pred=admitted & (last < ticket))
            following = current + 1
            with tf.control_dependencies([shard.begun.assign(following, read_value=False)]):
                applied = apply(current)
            with tf.control_dependencies([following, *applied]):
                recorded = [
                    tf.raw_ops.ResourceScatterUpdate(
                        resource=shard.ring.handle, indices=slot, updates=ticket
                    ),
                    shard.step.assign(following, read_value=False),
                ]
            with tf.control_dependencies(recorded):
                step, _ = tf.raw_ops.Merge(inputs=[unchanged, tf.identity(following)])
            return [tf.where(admitted, ticket, tf.constant(-1, tf.int64)), step]

        with tf.device(self._devices[index]), tf.control_dependencies([ticket, *inputs]):
            passed, step = locked(shard.mutex, guarded)
        return passed, step

    def permit(self, index: int) -> tf.Operation:
        """Builds an op that fails if another master has claimed a ps."""
        with tf.device(self._devices[index]):
            return self._shards[index].permit()

    def claim(self) -> None:
        self._claim()

    def allow(self, secs: float) -> int:
        """Admits batches for this much longer. Returns the step."""
        return int(np.min(self._allow(secs)))

    def states(self) -> list[LedgerState]:
        values, size = self._states(), len(dataclasses.fields(LedgerState))
        by_shard = (values[start : start + size] for start in range(0, len(values), size))
        return [
            LedgerState(int(g), int(step), int(begun), ring) for g, step, begun, ring in by_shard
        ]

    def step(self) -> int:
        """The step that every ps has reached."""
        return int(np.min(self._steps()))

    def exists(self) -> bool:
        """Whether every ps has been in a generation since it started."""
        return all(self._exists())

    def is_open(self) -> bool:
        return all(self._is_open())

    def reserve(self, group: int, count: int, tickets: range) -> tuple[range, np.ndarray]:
        """Takes up to `count` tickets that nobody has had for a group. Also gives each's next."""
        following, given = self._reserve([group, count, tickets.start, tickets.stop])
        return range(following[group] - given, following[group]), following

    def pause(self) -> None:
        """Closes the gate, and waits briefly for batches that have reached only some ps tasks."""
        self._close_gate()
        deadline = time.monotonic() + _SETTLE_SECS
        while len(self._shards) > 1 and np.ptp(self._steps()) and time.monotonic() < deadline:
            time.sleep(0.001)

    def resume(self) -> None:
        self._open_gate()

    def disown(self) -> None:
        """Refuses every batch from now on, and marks the weights as nobody's."""
        self._disown()

    def open(self, step: int, secs: float = math.inf) -> None:
        """Begins this generation at `step`, with no ticket applied, and allows it `secs`."""
        for open_shards in self._open:
            open_shards(step, secs)
