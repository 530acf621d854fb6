"""Decides when a job publishes an update or a whole export, and writes the updates."""

import dataclasses
import functools
import logging
import math
import os
import threading
import time

from trainer import storage
from trainer.checkpoints import bundle, checkpoint, contents
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain, Checkpoint
from trainer.checkpoints.saving import Snapshot
from trainer.coordination.heartbeat import period_secs
from trainer.errors import ConfigError
from trainer.pipeline.plan import Position
from trainer.run.directory import RunDir
from trainer.run.exports import ExportNote, version_of
from trainer.run.job import Job
from trainer.run.update_log import Update, UpdateLog
from trainer.serving.export_graph import ExportGraph

_log = logging.getLogger(__name__)
_LOOK_PERIODS = 4
# A server that starts late reads all of an export's updates. A new export ends them once they are
# this many times its own size, and at least so large.
_MOST_LOG_GROWTH, _LEAST_LOG_ROOM = 4, 4 << 30


@dataclasses.dataclass(frozen=True, eq=False)
class _Head:
    """What a server has once it is up to date: an export, and its updates up to the `last`."""

    log: UpdateLog
    note: ExportNote
    room: int  # for the updates, in bytes
    last: Update | None

    @property
    def step(self) -> int:
        return self.last.step if self.last else self.note.step


class Publisher:
    """The master's side of Trainer.update_secs. Any thread may call it.

    An update is written from the snapshot of a checkpoint or a delta, and is published only after
    that, so no kill undoes its step. Where updates cannot follow the newest export, a whole export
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
        # The step of the last export that was made or held. The first values are never exported.
        self._tried_step = 0
        self._is_exporting = False
        self._busy_since: float | None = None
        self._updated_at, self._exported_at = -math.inf, time.monotonic()
        self._find_head()
        self.go_on_from(saved_step)

    def go_on_from(self, saved_step: int) -> None:
        """Begins anew after a fault. A damaged checkpoint may have undone what was published."""
        with self._lock, storage.writing(self._run_dir.path):
            self._is_exporting, head = False, self._head
            if head and head.step > saved_step:
                head.log.end(saved_step)
                head = None
            # An update that an earlier generation is still writing then has another head.
            self._head = head and dataclasses.replace(head)

    def note_busy(self) -> None:
        """Training goes on. New data that takes less than update_secs is published as one."""
        self._busy_since = self._busy_since or time.monotonic()

    def note_caught_up(self) -> None:
        self._busy_since = None

    def secs_until_due(self, step: int) -> float:
        """How long a job that has caught up at a step may go without publishing anything."""
        with self._lock:
            self._find_head()
            return max(min(self._update_time(step), self._export_time(step)) - time.monotonic(), 0)

    def is_export_due(self, step: int) -> bool:
        with self._lock:
            if time.monotonic() > self._looked_at + _LOOK_PERIODS * period_secs(self._run_dir):
                self._find_head()
            return self._export_time(step) <= time.monotonic()

    def is_update_due(self, step: int) -> bool:
        with self._lock:
            if self._is_exporting or self._update_time(step) > time.monotonic():
                return False
            self._find_head()
            # What the gate is about to judge must not get past it as an update.
            is_gated = self._has_gate and self.is_export_due(step)
            return self._update_time(step) <= time.monotonic() and not is_gated

    def is_behind(self, step: int) -> bool:
        """Whether a server that is up to date would lack this step, though no gate has held it."""
        head = self._head
        return head is not None and head.step < step

    def write(self, snapshot: Snapshot, position: Position, *, for_export: bool) -> None:
        """Writes the files of the next update, unless there is nothing for it to follow or say.

        After one `for_export`, no other is due until that export has been made or held.
        """
        with self._lock:
            self._is_exporting |= for_export
            head = self._head
            if not head or head.step >= position.step:
                return
            self._updated_at = time.monotonic()
        prefix = head.log.new_prefix(position.step)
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
            (head, tensors), last = written, written[0].last
            if head is not self._head or tensors.position.step != saved.step:
                return
            if last and not head.log.has(last):
                self._export = None
                self._find_head()
                return
            update = Update(
                number=last.number + 1 if last else 1,
                step=saved.step,
                digest=tensors.digest,
                parent=last.digest if last else head.note.weights,
                checkpoint=saved.tip.digest,
                files=tensors.files,
                bytes_so_far=tensors.bytes + (last.bytes_so_far if last else 0),
            )
            head.log.add(update)
            self._head = dataclasses.replace(head, last=update)

    def way_to(self, step: int) -> tuple[int, int] | None:
        """The newest export's version, and how many of its updates lead to a step, if any do.

        It knows that even once the delta of that step has been pruned.
        """
        head = self._head
        return (
            (head.log.version, head.last.number)
            if head and head.last and head.step == step
            else None
        )

    def hold(self, step: int) -> None:
        """A gate has held an export, so no update follows until there is a newer one."""
        with self._lock, storage.writing(self._run_dir.path):
            self._find_head()
            if self._export:
                UpdateLog(self._run_dir, version_of(self._export)).end(step)
            self._head, self._exported_at = None, time.monotonic()
            self._tried_step, self._is_exporting = step, False

    def note_export(self, export: str, step: int) -> None:
        """This job has made an export, or found that it would have been the same as the newest."""
        with self._lock:
            note = ExportNote.read(export)
            # A model that draws a constant each time it is built differs even from itself.
            self._own_graph = note.graph if note else None
            self._tried_step, self._is_exporting = step, False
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

    @property
    def _soonest(self) -> float:
        """While the job trains, nothing is published before this."""
        return self._busy_since + self._update_secs if self._busy_since else -math.inf

    def _update_time(self, step: int) -> float:
        if not self.is_behind(step):
            return math.inf
        return max(self._updated_at + self._update_secs, self._soonest)

    def _export_time(self, step: int) -> float:
        head = self._head
        if step == self._tried_step or (head and step == head.note.step):
            return math.inf
        if head:
            is_urgent = bool(head.last and head.last.bytes_so_far > head.room)
        else:
            # A gate is not asked about a half-trained model more often than it must be.
            is_urgent = not (self._has_gate and self._busy_since)
        return max(self._soonest, -math.inf if is_urgent else self._exported_at + self._export_secs)

    def _find_head(self) -> None:
        """Takes in a newer export, which the `export` command may have made."""
        export, self._looked_at = self._run_dir.newest_export(), time.monotonic()
        if export != self._export:
            self._export, self._head = export, None
            try:
                self._head = self._head_of(export) if export else None
            except ConfigError as error:
                _log.warning("%s A whole export will take its place.", error)

    def _head_of(self, export: str) -> _Head | None:
        note, log = ExportNote.read(export), UpdateLog(self._run_dir, version_of(export))
        if not (note and self.suits(note)) or log.has_ended:
            return None
        last = log.newest()
        step, saved = (last.step, last.checkpoint) if last else (note.step, note.weights)
        # The rows that have changed since a step are known only if the weights came by way of it.
        if not Catalog(self._run_dir.manifests()).find(step, saved):
            return None
        files = [each for found in storage.find(export).values() for each in found.values() if each]
        room = max(_MOST_LOG_GROWTH * sum(each.size for each in files), _LEAST_LOG_ROOM)
        age = storage.age(os.path.join(export, "saved_model.pb"), beside=export)
        self._exported_at = time.monotonic() - age
        return _Head(log, note, room, last)
