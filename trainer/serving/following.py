"""Keeps a loaded model at the newest step that a run has published. It writes nothing."""

import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Callable

from trainer import storage
from trainer.base import memory
from trainer.base.graphs import ConfigProto
from trainer.errors import ConfigError, TrainerError
from trainer.run.directory import RunDir
from trainer.run.exports import ExportNote
from trainer.run.update_log import Update, UpdateLog
from trainer.serving.loaded import LoadedExport
from trainer.serving.weights import Changes

_log = logging.getLogger(__name__)
_EXPORT_RETRY_SECS, _UPDATE_RETRY_SECS = 10.0, 1.0
_LISTING_SECS = 2.0
# Updates are applied together until their rows take this much.
_GROUP_BYTES = 64 << 20


class Follower:
    """Follows a run's exports and updates, each time that one thread calls `poll`.

    Other threads may run the `model`, except while the follower is in an `exclusively` block.
    `on_load` gets each model that has been loaded, before it replaces the old.

    `problem` says why the model is not at the newest step, if it is not.
    """

    def __init__(
        self,
        run_dir: RunDir,
        config: ConfigProto,
        *,
        exclusively: Callable[
            [], contextlib.AbstractContextManager[object]
        ] = contextlib.nullcontext,
        on_load: Callable[[LoadedExport], None] = lambda model: None,
    ) -> None:
        self._run_dir = run_dir
        self._config = config
        self._exclusively = exclusively
        self._on_load = on_load
        self._place: _Place | None = None
        # For each export or update that could not be read: when to try again, and why.
        self._failed: dict[str, tuple[float, str]] = {}
        self.model: LoadedExport | None = None
        self.problem = ""
        self.loads = self.updates = self.failures = 0

    def require_newest(self) -> LoadedExport:
        """Loads the newest export, and applies its updates. All must be sound."""
        export = self._run_dir.newest_export()
        if not export:
            raise ConfigError(
                f"{self._run_dir.path} has no export. Give a run's folder, and let its job finish "
                "or run `python -m trainer export` on it."
            )
        self._load(export)
        if self._failed:
            ((_, why),) = self._failed.values()
            raise ConfigError(f"{why} Run `export`, to get past that update.")
        assert self.model
        return self.model

    def poll(self) -> None:
        """Moves to the newest step that can be read, which after a rollback is an earlier one."""
        problem = self._attempt(self._run_dir.export_root, self._follow, 0)
        problem = problem or next((why for _, why in self._failed.values()), "")
        if problem and problem != self.problem:
            _log.warning("%s%s", problem, " Staying on the last good step." if self.model else "")
        self.problem = problem

    def _follow(self) -> None:
        seen = {self._run_dir.export_root}
        for export in self._run_dir.newest_exports():
            seen.add(export)
            place = self._place
            if place and place.is_at(export) and not self._is_withdrawn(place):
                self._catch_up(place)
                break
            if not self._attempt(
                export, functools.partial(self._move_to, export), _EXPORT_RETRY_SECS
            ):
                break
        else:
            if self.model and len(seen) == 1:
                raise ConfigError(f"{self._run_dir.path} has no export any more.")
        if self._place:
            seen.add(self._place.next_manifest)
        self._failed = {path: self._failed[path] for path in self._failed.keys() & seen}

    def _attempt(self, path: str, action: Callable[[], None], retry_secs: float) -> str:
        """Reads something, unless that has failed lately. Returns why it could not, or ""."""
        retry_at, earlier = self._failed.get(path, (-math.inf, ""))
        if time.monotonic() < retry_at:
            return earlier
        try:
            action()
        except Exception as error:  # Damage may raise anything, and must not end a server.
            why = str(error) if isinstance(error, TrainerError) else f"{path}: {error!r}."
            self._failed[path] = time.monotonic() + retry_secs, why
            self.failures += why != earlier
            return why
        self._failed.pop(path, None)
        return ""

    def _is_withdrawn(self, place: "_Place") -> bool:
        """Whether a rollback has undone the last update that was applied."""
        if not place.last:
            return False
        try:
            is_gone = place.log.read(place.last.number) != place.last
        except ConfigError:
            return False
        # Otherwise it has only been pruned.
        return is_gone and self._run_dir.newest_export() == place.model.folder

    def _move_to(self, export: str) -> None:
        """Reaches another export by updates if it can, since loading it doubles the memory."""
        place, note = self._place, ExportNote.read(export)
        if place and place.model.note and note and note.follows:
            version, number = note.follows
            if (version, note.graph) == (place.model.version, place.model.note.graph):
                self._catch_up(place)
                if place.last and place.number == number and place.log.has(place.last):
                    place.model.take_name(export, note)
                    self._place = _Place(self._run_dir, place.model)
                    self._catch_up(self._place)
                    return
        self._load(export)

    def _load(self, export: str) -> None:
        place = _Place(self._run_dir, LoadedExport(export, self._config))
        self._catch_up(place)
        self._on_load(place.model)
        self._place, self.model = place, place.model
        self.loads += 1

    def _catch_up(self, place: "_Place") -> None:
        """Applies each update that can be read, in order."""
        model = place.model
        while model.weights:
            changes, before = Changes(), place.number
            while changes.row_bytes < _GROUP_BYTES:
                number = place.number
                read = functools.partial(place.read_next, changes)
                self._attempt(place.next_manifest, read, _UPDATE_RETRY_SECS)
                if place.number == number:
                    break
            if not place.last or place.number == before:
                return
            try:
                patch = model.weights.prepare(changes)
                with self._exclusively():
                    model.apply(patch, place.last.step)
            except Exception:
                # No later update may be applied, so the export is loaded again.
                if place is self._place:
                    self._place = None
                raise
            self.updates += place.number - before
            del changes, patch, read
            memory.trim()


class _Place:
    """How far a model has got through the updates of its export."""

    def __init__(self, run_dir: RunDir, model: LoadedExport) -> None:
        self.model = model
        self.log = UpdateLog(run_dir, model.version)
        self.last: Update | None = None
        self._stamp = _stamp(model.folder)
        self._listed_at = -math.inf

    def is_at(self, export: str) -> bool:
        """After a rollback, a new export may have the number of one that was withdrawn."""
        return export == self.model.folder and _stamp(export) == self._stamp

    @property
    def number(self) -> int:
        return self.last.number if self.last else 0

    @property
    def next_manifest(self) -> str:
        return self.log.manifest(self.number + 1)

    def read_next(self, changes: Changes) -> None:
        """Adds the next update to some changes, and counts it, if there is one."""
        model, log, number = self.model, self.log, self.number + 1
        assert model.note and model.weights
        update = log.read(number)
        if not update:
            self._check_no_gap()
            return
        if update.parent != (self.last.digest if self.last else model.note.weights):
            raise ConfigError(f"{self.next_manifest} does not follow the update before it.")
        changes.add(log, update, model.weights.arrays)
        self.last = update

    def _check_no_gap(self) -> None:
        if time.monotonic() > self._listed_at + _LISTING_SECS:
            # In this order, since both may appear meanwhile.
            if max(self.log.numbers(), default=0) > self.number and not self.log.read(
                self.number + 1
            ):
                raise ConfigError(f"{self.next_manifest} is missing.")
            self._listed_at = time.monotonic()


def _stamp(export: str) -> int | str | None:
    found = storage.status(os.path.join(export, "saved_model.pb"))
    return found.version if found else None
