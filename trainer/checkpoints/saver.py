"""Takes the master's checkpoints: a snapshot at once, and the files while training goes on."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol

import numpy as np

from trainer.base.threads import CancellableThread
from trainer.checkpoints import bundle
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.checkpoints.saving import Snapshot
from trainer.checkpoints.schedule import Backlog, Cadence, Periods, Save, SaveSchedule
from trainer.pipeline.plan import Position

_log = logging.getLogger(__name__)
_POLL_SECS = 0.2
# How long other workers go on, once a checkpoint is due, after the master was last heard from.
_GRACE_SECS = 1.0


class Training(Protocol):
    """What a Saver needs of the training that it saves."""

    def cut(self, snapshot: Snapshot, *, last: bool) -> Position:
        """Takes the snapshot between two updates, and returns the position that matches it."""

    def allow(self, secs: float) -> int | None:
        """Lets the other workers train for this much longer without the master, from any thread.

        Returns the step, or None in a mode where they cannot. Where they can, any thread may `cut`.
        """

    def holding(self) -> contextlib.AbstractContextManager[None]:
        """After a `cut` in this block, nobody trains until the block has ended."""


class UpdateWriter(Protocol):
    """Writes updates for servers, from the snapshots that a Saver takes."""

    def is_update_due(self, step: int) -> bool: ...

    def write(self, snapshot: Snapshot, position: Position, *, for_export: bool) -> None:
        """Writes an update's files. It is called before the same snapshot is saved."""

    def publish(self, saved: Chain) -> None:
        """Publishes that update, whose step is now saved."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavePolicy:
    """How often a run is saved, and how much of that is kept."""

    cadence: Cadence
    every_steps: int | None
    keep: int
    # None where there can be no deltas.
    layout_hash: int | None
    # Keyed tables become large as they grow, so this is asked of each checkpoint.
    has_large_tables: Callable[[Chain], bool]
    # The steps of the checkpoints that are being read, which are not pruned.
    in_use: Callable[[], Collection[int]]


class Saver:
    """Keeps unsaved training within a bound, and writes one checkpoint at a time.

    `chain` is what was saved last. `check` raises once this task must publish nothing more.
    `on_saved` gets each step that is published, and samples of the variables.
    """

    def __init__(
        self,
        *,
        training: Training,
        snapshot: Snapshot,
        catalog: Catalog,
        policy: SavePolicy,
        chain: Chain,
        backlog: Backlog,
        check: Callable[[], None],
        on_saved: Callable[[int, Mapping[str, np.ndarray]], None],
        updates: UpdateWriter | None = None,
    ) -> None:
        self._updates = updates
        self._training = training
        self._snapshot = snapshot
        self._catalog = catalog
        self._policy = policy
        self.chain = chain
        self._check = check
        self._on_saved = on_saved
        self._schedule = SaveSchedule(self._periods(), policy.every_steps, backlog)
        self._lock = threading.RLock()
        self._has_ended = threading.Event()
        self._writer: CancellableThread[None] | None = None
        self._background: CancellableThread[None] | None = None
        self._has_warned = False

    @property
    def next_step(self) -> int | None:
        """The step at which a checkpoint is due, whatever the time."""
        return self._schedule.next_step

    def unsaved_secs(self, step: int) -> float:
        """How old the newest saved state is, if training has gone on from it to this step."""
        return self._schedule.secs_since_saved if step > self.chain.step else 0.0

    def start(self, count: Callable[[int], None]) -> None:
        """From now on, saves what other workers train while this task is busy with something else.

        `count` is told the step that they have reached.
        """
        if not self._schedule.secs_left:
            self.save(Save.DELTA)
            self.wait()
        self._background = CancellableThread("background saver", lambda _: self._follow(count))

    def stop(self) -> None:
        """Begins no more saves by itself."""
        self._has_ended.set()

    def poll(self, step: int) -> None:
        """Begins a save if one is due."""
        with self._lock:
            schedule = self._schedule
            is_writing = bool(self._writer and not self._writer.done.is_set())
            is_late = is_writing and schedule.secs_since_cut >= schedule.periods.bound
            if is_late and not self._has_warned:
                self._has_warned = True
                _log.warning("A checkpoint takes longer than checkpoint_secs, so training waits.")
            self.note_step(step)
            due = schedule.take_due(step, is_writing=is_writing)
            if not (due or is_writing) and self._updates and self._updates.is_update_due(step):
                due = Save.DELTA
            if due and not self._has_ended.is_set():
                self.save(due)

    def note_step(self, step: int) -> None:
        """Learns where training stands. Time counts towards a delta only from an unsaved step."""
        if step == self.chain.step:
            self._schedule.note_idle()

    def save(
        self, save: Save = Save.ORDINARY, *, last: bool = False, for_export: bool = False
    ) -> Position:
        """Takes a snapshot, and begins to write it. After the `last`, no more steps are taken.

        One `for_export` also gives the update that leads to that export, and leaves it unpublished.
        """
        with self._lock:
            self.wait()
            if last:
                self.stop()
            if save is Save.DELTA and not self._may_extend_chain():
                save = Save.ORDINARY
            position = self._training.cut(self._snapshot, last=last)
            self._schedule.note_cut(position.step, save)
            self._writer = CancellableThread(
                "checkpoint", lambda _: self._write(position, save, for_export)
            )
        return position

    def wait(self) -> None:
        """Waits until the last snapshot has been published."""
        writer = self._writer
        if writer:
            while not writer.done.wait(0.1):
                self._check()
            writer.result()

    def raise_errors(self) -> None:
        """Raises what has gone wrong in the background."""
        for thread in (self._writer, self._background):
            if thread and thread.done.is_set():
                thread.result()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Makes training wait, from a save in this block until its end."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._training.holding())
            yield
            # Not in the middle of another thread's snapshot.
            with self._lock:
                stack.close()

    def _periods(self) -> Periods:
        policy = self._policy
        is_large = policy.layout_hash is not None and policy.has_large_tables(self.chain)
        return policy.cadence.periods(has_large_tables=is_large)

    def _may_extend_chain(self) -> bool:
        if self._schedule.periods.delta == math.inf:
            return False
        # An earlier generation's last write may have been published late, and pruned the base.
        is_newest = self._catalog.steps()[-1:] == [self.chain.base.position.step]
        return is_newest and self.chain.may_grow(self._policy.layout_hash)

    def _follow(self, count: Callable[[int], None]) -> None:
        while not self._has_ended.is_set():
            step = self._training.allow(self._schedule.secs_left + _GRACE_SECS)
            if step is None:
                return
            count(step)
            self.poll(step)
            self._has_ended.wait(_POLL_SECS)

    def _write(self, position: Position, save: Save, for_export: bool) -> None:
        updates = self._updates
        is_update_due = bool(updates and not for_export and updates.is_update_due(position.step))
        if updates and (for_export or is_update_due):
            updates.write(self._snapshot, position, for_export=for_export)
        samples = {}
        if position.step == self.chain.step and (save is Save.DELTA or not self.chain.deltas):
            self._snapshot.release()
        else:
            samples = self._write_checkpoint(position, save)
        self._schedule.note_saved()
        if updates and is_update_due:
            self._check()
            updates.publish(self.chain)
        self._on_saved(position.step, samples)

    def _write_checkpoint(self, position: Position, save: Save) -> dict[str, np.ndarray]:
        catalog, earlier = self._catalog, self.chain
        parent = earlier.parent_of_next() if save is Save.DELTA else None
        with bundle.draft(catalog.folder) as draft:
            since = parent.step if parent else None
            samples = self._snapshot.write(draft, position.step, since)
            self._snapshot.release()
            self._check()
            if parent:
                self.chain = catalog.publish_delta(draft, position, parent)
            else:
                self.chain = catalog.publish(
                    draft, position, self._policy.keep, self._policy.in_use()
                )
        if parent and parent is not earlier:
            # The deltas that this one replaces stay until the next time, as a fallback.
            catalog.prune_deltas(earlier)
        self._schedule.periods = self._periods()
        return samples
