"""Moves a store's values from a checkpoint, and to one."""

import itertools
import os
from collections.abc import Container, Iterator, Sequence

import tensorflow as tf

from trainer.base import links
from trainer.base.graphs import ConfigProto, Node, Session
from trainer.checkpoints import bundle
from trainer.checkpoints.catalog import SLOTS_BEGAN, Checkpoint, Damaged, bookkeeping
from trainer.pipeline.plan import Position
from trainer.variables.group import Copy, Permit, Saved, not_finite
from trainer.variables.store import Store

v1 = tf.compat.v1
_HISTOGRAM_VALUES = 1 << 16


def _anyone(shard: int) -> Node:
    return tf.no_op()


class Restorer:
    """Fills a store from checkpoints. Optimizer slots that are not among `names` start afresh.

    Each shard of a keyed table may set aside `reservable` bytes to grow into.
    """

    def __init__(
        self,
        store: Store,
        names: Container[str] = (),
        permit: Permit = _anyone,
        reservable: int = 0,
    ) -> None:
        prefix, zero = v1.placeholder(tf.string, []), v1.placeholder(tf.int64, [])
        self._saved = Saved(prefix, names, zero, permit, reservable, [])
        self._last = [permit(shard) for shard in range(len(store.home.devices))]
        for group in store.groups:
            done = group.restore(self._saved, self._last)
            self._last[: len(done)] = done

    def restore(self, session: Session, checkpoint: Checkpoint) -> None:
        prefix, plain = checkpoint.prefix, links.plain_prefix(checkpoint.prefix)

        def fill() -> None:
            session.run(self._last, {self._saved.prefix: plain, self._saved.zero: 0})
            for load in self._saved.loaders:
                load(session, checkpoint, plain)

        try:
            bundle.on_files(os.path.dirname(prefix), fill)
        except OSError as error:
            raise Damaged(
                f"{prefix} cannot be restored: {error.strerror}. Check that every task can read it."
            ) from None


class Snapshot:
    """A second copy of the store, taken in memory and written out while training goes on.

    Each checkpoint also gets the `notes`. `samples` has some of each variable's first values.
    """

    def __init__(
        self, store: Store, notes: Sequence[bundle.Entry], permit: Permit = _anyone
    ) -> None:
        copy = Copy([permit(shard) for shard in range(len(store.home.devices))])
        for group in store.groups:
            group.snapshot(copy)
        self.take, self.release, self._finite = copy.take, copy.release, copy.finite
        self.samples = _samples(store, copy)
        self._notes = [*notes, *_beginnings(store)]
        entries = [*self._notes, *itertools.chain(*copy.entries.values())]
        self._count = len({part.tensor.name for part, _ in entries}) + len(copy.names)
        self._writers = copy.writers
        own = [part for part, _ in (*self._notes, *bookkeeping(Position(), self._count))]
        self._own = [v1.placeholder(part.tensor.dtype) for part in own]
        copy.entries.setdefault(None, []).extend(zip(own, self._own, strict=True))
        self._prefixes = [v1.placeholder(tf.string, []) for _ in copy.entries]
        self._save = []
        for prefix, (device, entries) in zip(self._prefixes, copy.entries.items(), strict=True):
            with tf.device(device or ""):
                self._save.append(bundle.save(prefix, entries))

    def write(
        self, session: Session, draft: bundle.Draft, position: Position, config: ConfigProto
    ) -> None:
        finite = zip(self._finite, session.run(list(self._finite.values())), strict=True)
        if broken := [part.tensor.name for part, is_finite in finite if not is_finite]:
            raise not_finite(broken[0], position.step)
        own = (writer(session, draft, position.step) for writer in self._writers)
        draft.write(itertools.chain.from_iterable(own), config)
        values = [value for _, value in (*self._notes, *bookkeeping(position, self._count))]
        feed = dict(zip(self._own, values, strict=True))
        feed |= {prefix: draft.new_part() for prefix in self._prefixes}
        bundle.on_files(os.path.dirname(draft.folder), lambda: session.run(self._save, feed))


def _beginnings(store: Store) -> Iterator[bundle.Entry]:
    for group in store.groups:
        if group.optimization and (step := group.optimization.first_step) is not None:
            for member in group.members:
                yield bundle.number(SLOTS_BEGAN + member.name, step)


def _samples(store: Store, copy: Copy) -> dict[str, tf.Tensor]:
    names = {member.name for group in store.groups for member in group.members}
    samples = {}
    for part, value in (entry for entries in copy.entries.values() for entry in entries):
        if part.tensor.name in names and not part.rows.start:
            with tf.device(value.device):
                samples[part.tensor.name] = tf.reshape(value, [-1])[:_HISTOGRAM_VALUES]
    return samples
