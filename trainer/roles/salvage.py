"""A master that must leave, or lose a ps, first saves what the ps tasks hold."""

import contextlib
import logging
import time

import tensorflow as tf

from trainer.checkpoints.catalog import Catalog
from trainer.coordination.cancellable import CancellableThread
from trainer.coordination.generation import Generation
from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import TaskPresence
from trainer.errors import TrainerError
from trainer.loop.writer import CheckpointWriter
from trainer.roles.runtime import Runtime
from trainer.run.layout import Layout

_log = logging.getLogger(__name__)
_HEARING_SECS = 5.0
_LONGEST_SECS = 600.0


def salvage(
    presence: TaskPresence, runtime: Runtime, catalog: Catalog, layout: Layout | None
) -> None:
    ps, state = presence.topology.ps, presence.heartbeat.beat.state
    previous = Generation.read(presence.run_dir) if ps else None
    # A task that has only just started has not yet heard from anyone.
    deadline = time.monotonic() + _HEARING_SECS
    while previous and not all(map(presence.peers.was_heard, ps)) and time.monotonic() < deadline:
        presence.watch_peers()
    if previous and not presence.peers.missing(previous.members, ps):
        presence.heartbeat.announce(state=TaskState.SAVING, generation=0, unsaved=True)
        work: CancellableThread[None] = CancellableThread(
            "salvage", lambda work: _save(presence, runtime, catalog, layout, previous, work)
        )
        deadline = time.monotonic() + _LONGEST_SECS
        with contextlib.ExitStack() as stack:
            stack.callback(work.cancel)
            while not (work.done.is_set() or presence.peers.missing(previous.members, ps)):
                if time.monotonic() > deadline:
                    break
                presence.watch_peers()
        if isinstance(work.error, TrainerError):
            _log.warning("%s", work.error)
    presence.heartbeat.announce(state=state, unsaved=False)


def _save(
    presence: TaskPresence,
    runtime: Runtime,
    catalog: Catalog,
    layout: Layout | None,
    previous: Generation,
    work: CancellableThread[None],
) -> None:
    settings, record = presence.settings, presence.run_dir.require_record()
    layout = layout or Layout(presence.topology, settings, record.schema)
    parts = [part.identity for part in presence.run_dir.parts()]
    if layout.name != previous.layout or previous.part.identity not in parts:
        return
    with runtime.graph(settings.seed):
        left = runtime.mode.salvage(layout, previous)
        with tf.compat.v1.Session(runtime.target, config=runtime.config) as session:
            work.use(session)
            left.ledger.claim(session)
            presence.ownership.check()
            position = left.position(session)
            if position and position.step > max(catalog.steps(), default=0):
                session.run(left.snapshot.take)
                # One more is kept, which an evaluator may be reading.
                keep = settings.keep_checkpoints + 1
                writer = CheckpointWriter(catalog, keep, work.check, list)
                writer.write(session, left.snapshot, position, None, lambda _: None)
                _log.info("Saved step %s from the ps tasks.", f"{position.step:,}")
