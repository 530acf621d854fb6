"""Moves a store's values from a checkpoint, and to one."""

import itertools
import os
from collections.abc import Iterator, Sequence

import tensorflow as tf

from trainer.base.graphs import ConfigProto, Node, Session
from trainer.checkpoints import bundle
from trainer.checkpoints.checkpoint import SLOTS_BEGAN, Damaged, bookkeeping
from trainer.checkpoints.deltas import Chain
from trainer.pipeline.plan import Position
from trainer.storage import links
from trainer.variables.saving import Copy, Origin, Permit, Saved, Writing, not_finite
from trainer.variables.store import Store

v1 = tf.compat.v1


def _anyone(shard: int) -> Node:
    return tf.no_op()


class Restorer:
    """Fills a store from chains that are `like` one, or else from any ordinary checkpoint.

    Optimizer slots that it lacks start afresh. Each shard of a keyed table may set aside
    `reservable` bytes to grow into.
    """

    def __init__(
        self, store: Store, like: Chain | None = None, permit: Permit = _anyone, reservable: int = 0
    ) -> None:
        base = tip = Origin(v1.placeholder(tf.string, []), like.base.tensors if like else {})
        if like and like.deltas:
            tip = Origin(v1.placeholder(tf.string, []), like.tip.tensors)
        step, zero = (v1.placeholder(tf.int64, []) for _ in range(2))
        self._saved = Saved(base, tip, step, zero, permit, reservable, [])
        self._last = [permit(shard) for shard in range(len(store.home.devices))]
        for group in store.groups:
            done = group.restore(self._saved, self._last)
            self._last[: len(done)] = done

    def restore(self, session: Session, chain: Chain) -> None:
        saved, prefix = self._saved, chain.tip.prefix
        feed = {
            saved.base.prefix: links.plain_prefix(chain.base.prefix),
            saved.tip.prefix: links.plain_prefix(prefix),
            saved.step: chain.position.step,
            saved.zero: 0,
        }

        def fill() -> None:
            session.run(self._last, feed)
            for load in saved.loaders:
                load(session, chain)

        try:
            bundle.on_files(os.path.dirname(prefix), fill)
        except OSError as error:
            raise Damaged(
                f"{prefix} cannot be restored: {error.strerror}. Check that every task can read it."
            ) from None


class Snapshot:
    """The store as it was at one moment, to be written out while training goes on.

    Each checkpoint also gets the `notes`. `samples` has some of each variable's first values.
    """

    def __init__(
        self, store: Store, notes: Sequence[bundle.Entry], permit: Permit = _anyone
    ) -> None:
        copy = Copy([permit(shard) for shard in range(len(store.home.devices))])
        for group in store.groups:
            group.snapshot(copy)
        self.take, self.release, self.samples = copy.take, copy.release, copy.samples
        self._finite, self._writers = copy.finite, copy.writers
        self._notes = [*notes, *_beginnings(store)]
        own = [part for part, _ in (*self._notes, *bookkeeping(Position(), ()))]
        self._own = [v1.placeholder(part.tensor.dtype) for part in own]
        copy.entries.setdefault(None, []).extend(zip(own, self._own, strict=True))
        self._parts: dict[tf.Tensor, list[bundle.Slice]] = {}
        self._save = []
        for device, entries in copy.entries.items():
            prefix = v1.placeholder(tf.string, [])
            self._parts[prefix] = [part for part, _ in entries]
            with tf.device(device or ""):
                self._save.append(bundle.save(prefix, entries))

    def write(
        self,
        writing: Writing,
        position: Position,
        config: ConfigProto,
        notes: Sequence[bundle.Entry] = (),
    ) -> None:
        session, draft = writing.session, writing.draft
        finite = zip(self._finite, session.run(list(self._finite.values())), strict=True)
        if broken := [part.tensor.name for part, is_finite in finite if not is_finite]:
            raise not_finite(broken[0], position.step)
        draft.write(itertools.chain(notes, *(writer(writing) for writer in self._writers)), config)
        feed = {prefix: draft.new_part(parts) for prefix, parts in self._parts.items()}
        values = [value for _, value in (*self._notes, *bookkeeping(position, draft.names))]
        feed |= dict(zip(self._own, values, strict=True))
        bundle.on_files(draft.parent, lambda: session.run(self._save, feed))


def _beginnings(store: Store) -> Iterator[bundle.Entry]:
    for group in store.groups:
        if group.optimization and (step := group.optimization.first_step) is not None:
            for member in group.members:
                yield bundle.number(SLOTS_BEGAN + member.name, step)
