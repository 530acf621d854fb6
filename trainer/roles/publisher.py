"""Decides when a job publishes an update or a whole export, and writes the updates."""

import functools
import logging
import math
import os
import threading
import time
from typing import NamedTuple

from trainer import storage
from trainer.checkpoints import bundle, checkpoint, contents
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain, Checkpoint
from trainer.checkpoints.saving import Snapshot
from trainer.errors import ConfigError
from trainer.pipeline.plan import Position
from trainer.run.directory import RunDir
from trainer.run.exports import ExportNote, version_of
from trainer.run.job import Job
from trainer.run.update_log import Update, UpdateLog
from trainer.serving.export_graph import ExportGraph

_log = logging.getLogger(__name__)
_LOOK_SECS = 1.0


class _Head(NamedTuple):
    """What a server has once it is up to date: an export, and so many of its updates."""

    log: UpdateLog
    export_step: int
    number: int
    step: int
    digest: int


class Publisher:
    """The master's side of Trainer.update_secs. Any thread may call it.

    An update is written from the snapshot of a checkpoint or a delta, and is published only after
    that, so no fault undoes its step. Where updates cannot follow the newest export, a whole export
    is due at once.
    """

    def __init__(self, job: Job, run_dir: RunDir, saved_step: int) -> None:
        settings = job.settings
        assert settings.update_secs
        self._job = job
        self._run_dir = run_dir
        self._update_secs, self._export_secs = settings.update_secs, settings.export_secs
        self._has_gate = bool(settings.export_gate)
        self._lock = threading.RLock()
        self._head: _Head | None = None
        self._export: str | None = None
        self._own_graph: str | None = None
        self._written: tuple[_Head, Checkpoint] | None = None
        # The step of the last export that was made or held.
        self._tried_step: int | None = None
        self._updated_at = -math.inf
        self._exported_at = self._busy_since = time.monotonic()
        self._find_head()
        if self._head and self._head.step > saved_step:
            # A damaged checkpoint has been passed over.
            self._head = None

    def note_busy(self) -> None:
        """Training goes on. Any part that takes less than update_secs is published whole."""
        self._busy_since = time.monotonic()

    def note_caught_up(self) -> None:
        """All the data is trained."""
        self._busy_since = -math.inf

    def secs_until_due(self, step: int) -> float:
        """How long a job that has caught up at a step may go without publishing anything."""
        with self._lock:
            self._find_head()
            return max(min(self._update_time(step), self._export_time(step)) - time.monotonic(), 0)

    def is_export_due(self, step: int) -> bool:
        with self._lock:
            if time.monotonic() > self._looked_at + _LOOK_SECS:
                self._find_head()
            return self._export_time(step) <= time.monotonic()

    def is_update_due(self, step: int) -> bool:
        with self._lock:
            if self._update_time(step) > time.monotonic():
                return False
            self._find_head()
            # What the gate is about to judge must not get past it as an update.
            is_gated = self._has_gate and self.is_export_due(step)
            return self._update_time(step) <= time.monotonic() and not is_gated

    def is_behind(self, step: int) -> bool:
        """Whether a server that is up to date would lack this step, though no gate has held it."""
        with self._lock:
            return self._head is not None and self._head.step < step

    def write(self, snapshot: Snapshot, position: Position) -> None:
        """Writes the files of the next update, unless there is nothing for it to follow or say."""
        with self._lock:
            head, self._written = self._head, None
            if not head or head.step >= position.step:
                return
            self._updated_at = time.monotonic()
        prefix = head.log.prefix(head.number + 1)
        with bundle.draft(head.log.folder) as draft:
            snapshot.write_weights(draft, position.step, head.step)
            draft.add(contents.bookkeeping(position, draft.tensor_names))
            files = draft.merge(os.path.basename(prefix))
        self._written = head, checkpoint.read(prefix, position.step, files, verify=False)

    def publish(self, saved: Chain) -> None:
        """Publishes any update that was written for a step that is now saved."""
        with self._lock, storage.writing(self._run_dir.path):
            written, self._written = self._written, None
            if not written:
                return
            head, tensors = written
            if head is not self._head or tensors.position.step != saved.step:
                return
            update = Update(
                number=head.number + 1,
                step=saved.step,
                digest=tensors.digest,
                parent=head.digest,
                checkpoint=saved.tip.digest,
                files=tensors.files,
            )
            head.log.add(update)
            self._head = head._replace(number=update.number, step=update.step, digest=update.digest)

    def hold(self, step: int) -> None:
        """A gate has held an export, so no update follows until there is a newer one."""
        with self._lock, storage.writing(self._run_dir.path):
            self._find_head()
            if self._export:
                UpdateLog(self._run_dir, version_of(self._export)).hold(step)
            self._head, self._tried_step, self._exported_at = None, step, time.monotonic()

    def note_export(self, export: str, step: int) -> None:
        """This job has made an export, or found that it would have been the same as the newest."""
        with self._lock:
            note = ExportNote.read(export)
            # A model that draws a constant each time it is built differs even from itself.
            self._own_graph, self._tried_step = note.graph if note else None, step
            self._find_head()

    def suits(self, note: ExportNote) -> bool:
        """Whether this job's updates fit an export's graph."""
        if not note.graph or note.record != self._job.record.digest:
            return False
        return note.graph == self._own_graph or note.graph == self._graph

    @functools.cached_property
    def _graph(self) -> str:
        job, specs = self._job, {spec.name: spec for spec in self._job.inventory.specs}
        graph = ExportGraph(job.settings.model, job.schema, job.settings.seed, specs)
        return graph.digest(job.layout.layout_hash)

    def _update_time(self, step: int) -> float:
        if not self.is_behind(step):
            return math.inf
        return max(self._updated_at, self._busy_since) + self._update_secs

    def _export_time(self, step: int) -> float:
        if step in (0, self._tried_step, self._head and self._head.export_step):
            return math.inf
        soonest = self._busy_since + self._update_secs
        # A gate is not asked about a model in the middle of its training more often than it must.
        is_urgent = not self._head and (self._busy_since == -math.inf or not self._has_gate)
        return soonest if is_urgent else max(soonest, self._exported_at + self._export_secs)

    def _find_head(self) -> None:
        """Takes in a newer export, which the `export` command may have made."""
        export, self._looked_at = next(self._run_dir.newest_exports(), None), time.monotonic()
        if export == self._export:
            return
        self._export, self._head = export, None
        note = ExportNote.read(export) if export else None
        if not (export and note and note.weights and self.suits(note)):
            return
        log = UpdateLog(self._run_dir, version_of(export))
        try:
            newest = log.newest()
        except ConfigError as error:
            _log.warning("%s A whole export will take its place.", error)
            return
        head, saved = _Head(log, note.step, 0, note.step, note.weights), note.weights
        if newest:
            head = head._replace(number=newest.number, step=newest.step, digest=newest.digest)
            saved = newest.checkpoint
        # The rows that have changed since a step are known only if the weights came by way of it.
        if not log.is_held and Catalog(self._run_dir.manifests()).find(head.step, saved):
            age = storage.age(os.path.join(export, "saved_model.pb"), beside=export)
            self._head, self._exported_at = head, time.monotonic() - age
