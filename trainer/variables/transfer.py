"""Moves a store's values from a checkpoint, and to one."""

import os
from collections.abc import Container, Iterator

import tensorflow as tf

from trainer.base.graphs import Node, Session
from trainer.checkpoints import bundle
from trainer.checkpoints.catalog import BOOKKEEPING, SLOTS_BEGAN, bookkeeping
from trainer.errors import TrainerError
from trainer.pipeline.plan import Position
from trainer.variables.group import Copy, Saved
from trainer.variables.store import Store

v1 = tf.compat.v1
_HISTOGRAM_ROWS = 1024


class Restorer:
    """Fills a store from checkpoints. Optimizer slots that are not among `names` start afresh."""

    def __init__(self, store: Store, names: Container[str] = ()) -> None:
        self._saved = Saved(v1.placeholder(tf.string, []), names, v1.placeholder(tf.int64, []))
        self._last: list[Node] = [tf.no_op() for _ in store.home.devices]
        for group in store.groups:
            done = group.restore(self._saved, self._last)
            self._last[: len(done)] = done

    def restore(self, session: Session, prefix: str) -> None:
        session.run(self._last, {self._saved.prefix: prefix, self._saved.zero: 0})


class Snapshot:
    """A second copy of the store, taken in memory and written out while training goes on.

    `samples` has each variable's values, or those of an embedding's first rows.
    """

    def __init__(self, store: Store) -> None:
        copy = Copy()
        for group in store.groups:
            group.snapshot(copy)
        copy.entries.setdefault(None, []).extend(_beginnings(store))
        self.take, self.release, self._finite = copy.take, copy.release, copy.finite
        entries = [entry for entries in copy.entries.values() for entry in entries]
        self._count = len({part.tensor.name for part, _ in entries})
        self.samples = _samples(store, copy)
        self._folder = v1.placeholder(tf.string, [])
        self._bookkeeping = [v1.placeholder(tf.int64) for _ in BOOKKEEPING]
        parts = [part for part, _ in bookkeeping(Position(), self._count)]
        own = [*copy.entries.pop(None), *zip(parts, self._bookkeeping, strict=True)]
        self._save = [bundle.save(self._folder + "dense", own)]
        for index, (device, entries) in enumerate(copy.entries.items()):
            with tf.device(device):
                self._save.append(bundle.save(self._folder + f"rows-{index}", entries))

    def write(self, session: Session, folder: str, position: Position) -> None:
        finite = zip(self._finite, session.run(list(self._finite.values())), strict=True)
        if broken := [part.tensor.name for part, is_finite in finite if not is_finite]:
            raise TrainerError(
                f"The variable {broken[0]!r} is not finite at step {position.step}, so nothing was "
                "saved. Lower the learning rate or set the optimizer's clip_norm, then run again "
                "to resume from the last checkpoint."
            )
        values = [value for _, value in bookkeeping(position, self._count)]
        feed = dict(zip(self._bookkeeping, values, strict=True))
        session.run(self._save, {**feed, self._folder: os.path.join(folder, "")})


def _beginnings(store: Store) -> Iterator[bundle.Entry]:
    for group in store.groups:
        if group.optimization and (step := group.optimization.first_step) is not None:
            for member in group.members:
                saved = bundle.TensorInfo(SLOTS_BEGAN + member.name, (), tf.int64)
                yield saved.whole(), tf.constant(step, tf.int64)


def _samples(store: Store, copy: Copy) -> dict[str, tf.Tensor]:
    specs = {member.name: member for group in store.groups for member in group.members}
    samples = {}
    for part, value in (entry for entries in copy.entries.values() for entry in entries):
        if (spec := specs.get(part.tensor.name)) and not part.rows.start:
            with tf.device(value.device):
                samples[spec.name] = value[:_HISTOGRAM_ROWS] if spec.is_embedding else value
    return samples
