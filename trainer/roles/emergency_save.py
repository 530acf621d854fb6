"""Saves the weights that the ps tasks hold, when the master must leave or a ps is about to.

It needs no worker, no data and no open generation.
"""

import dataclasses
import logging
import secrets
import time

from trainer.base.calls import open_session
from trainer.base.threads import CancellableThread
from trainer.checkpoints import bundle
from trainer.checkpoints.catalog import Catalog
from trainer.coordination.generation import Generation
from trainer.coordination.presence import TaskPresence
from trainer.errors import TrainerError
from trainer.roles.runtime import Runtime
from trainer.run.layout import Layout

_log = logging.getLogger(__name__)
_HEARING_SECS = 5.0
_LONGEST_SECS = 600.0


def emergency_save(
    presence: TaskPresence, runtime: Runtime, catalog: Catalog, layout: Layout | None
) -> None:
    """Does nothing unless every ps of the last generation is still there."""
    servers, peers, run_dir = runtime.mode.servers, presence.peers, presence.run_dir
    previous = Generation.read(run_dir) if servers else None
    if not previous:
        return
    # A task that has only just started has not yet heard from anyone.
    deadline = time.monotonic() + _HEARING_SECS
    while not all(map(peers.was_heard, servers)) and time.monotonic() < deadline:
        presence.watch_peers()
    if peers.missing(previous.members, servers):
        return

    def save(work: CancellableThread[None]) -> None:
        settings, schema = presence.settings, run_dir.require_record().schema
        own = layout or Layout(presence.topology, settings, schema)
        parts = [part.identity for part in run_dir.parts()]
        if own.name != previous.layout or previous.part.identity not in parts:
            return
        with runtime.graph(settings.seed):
            claimant = dataclasses.replace(previous, id=secrets.randbits(62) + 1)
            placement = runtime.place(own, claimant, reservable=0)
            if not placement.outlives_workers:
                return
            session = open_session(runtime.target, runtime.config, work.use)
        with session:
            placement.claim()
            presence.ownership.check()
            position = placement.take_over(previous, exact=runtime.mode.is_exact)
            if not position or position.step <= max(catalog.steps(), default=0):
                return
            placement.snapshot.take()
            with bundle.draft(catalog.folder) as draft:
                placement.snapshot.write(draft, position.step)
                placement.snapshot.release()
                work.check()
                # One more is kept, which an evaluator may be reading.
                catalog.publish(
                    draft, position, settings.keep_checkpoints + 1, runtime.kept_steps()
                )
        _log.info("Saved step %s from the ps tasks.", f"{position.step:,}")

    work: CancellableThread[None] = CancellableThread("emergency save", save)
    deadline = time.monotonic() + _LONGEST_SECS
    try:
        while not work.done.is_set() and time.monotonic() < deadline:
            if peers.missing(previous.members, servers):
                break
            presence.watch_peers()
    finally:
        work.cancel()
    if isinstance(work.error, TrainerError):
        _log.warning("%s", work.error)
