"""What a job leaves once it has trained all that it found: its export and its result."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence

from trainer import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints.checkpoint import Chain
from trainer.errors import ConfigError
from trainer.loop.progress_tracker import ProgressTracker
from trainer.pipeline.plan import Position
from trainer.result import Result, describe_metrics
from trainer.roles.evaluations import Outcome
from trainer.roles.exporting import held_message, publish
from trainer.roles.part_schedule import PartSchedule
from trainer.roles.publisher import Publisher
from trainer.run.directory import RunDir
from trainer.run.exports import ExportNote, version_of
from trainer.run.update_log import UpdateLog
from trainer.sources.files import some

_log = logging.getLogger(__name__)


class Reporter:
    """Writes the export and result.json, and tells the user. `alert` records a held export."""

    def __init__(
        self,
        schedule: PartSchedule,
        run_dir: RunDir,
        tracker: ProgressTracker,
        config: ConfigProto,
        alert: Callable[[str], None],
        publisher: Publisher | None,
    ) -> None:
        self._publisher = publisher
        self._schedule = schedule
        self._run_dir = run_dir
        self._tracker = tracker
        self._config = config
        self._alert = alert
        # A thread that was given up on may still be exporting.
        self._lock = threading.Lock()

    def export(self, outcome: Outcome) -> None:
        """Publishes some weights, unless the gate objects or the newest export has them."""
        job, note, publisher = self._schedule.job, outcome.note, self._publisher
        self._tracker.progress.export_held = bool(outcome.objection)
        if outcome.objection:
            if publisher:
                publisher.hold(note.step)
            message = held_message(self._run_dir, note, outcome.objection)
            _log.warning("%s", message)
            self._alert(message)
            return
        if not job.settings.export:
            return
        with self._lock:
            folder = self._run_dir.newest_export()
            if not (folder and self._is_same(folder, note)):
                if publisher:
                    publisher.publish(outcome.chain)
                    note = dataclasses.replace(note, follows=publisher.way_to(note.step))
                folder = self._write(outcome.chain, note)
                _log.info("Exported %s.", folder)
            if publisher:
                publisher.note_export(folder, note.step)

    def _is_same(self, export: str, note: ExportNote) -> bool:
        """Whether servers have these weights from an export, with no update on top of it."""
        found = ExportNote.read(export)
        if not (found and found.is_of_same_model(note)):
            return False
        log = UpdateLog(self._run_dir, version_of(export))
        is_followable = not self._publisher or (self._publisher.suits(found) and not log.has_ended)
        return is_followable and not log.numbers()

    def _write(self, chain: Chain, note: ExportNote) -> str:
        job = self._schedule.job
        try:
            return publish(job.settings, job.layout, self._run_dir, self._config, chain, note)
        except ConfigError as error:
            raise ConfigError(f"{error} The training so far is saved.") from None

    def result(self, outcome: Outcome, position: Position) -> Result:
        schedule, metrics = self._schedule, outcome.note.metrics
        # The first part was scored before there was a model.
        if not metrics and position.part and schedule.job.settings.eval_data is not None:
            metrics = schedule.parts[position.part].metrics
        return dataclasses.replace(
            self._tracker.result(metrics, outcome.chain.step if outcome.is_chosen else None),
            parts=schedule.taken.results(position.part),
            parts_left=schedule.left(position),
            export_held=bool(outcome.objection),
        )

    def has_reported(self, position: Position) -> bool:
        result = self._run_dir.result()
        if not result or result.step != position.step:
            return False
        return len(result.parts) == len(self._schedule.taken.results(position.part))

    def report(self, result: Result, warnings: Sequence[str], heading: str) -> None:
        """Writes and logs a result. A job that follows its data has many that are not final."""
        run_dir = self._run_dir
        run_dir.require_record()
        with storage.writing(run_dir.path):
            run_dir.result_file.write(result.to_json())
        _log.info("%s", _describe(result, heading, self._tracker.progress.unit))
        for warning in warnings:
            _log.warning("%s", warning)


def tell_parts_left(names: Sequence[str]) -> None:
    if names:
        _log.warning("Not yet trained in full: %s. Keep those files.", some(names, 10))


def _describe(result: Result, what: str, unit: str) -> str:
    lines = [f"{what} at step {result.step:,}, after {result.examples:,} {unit}."]
    if result.limited_by:
        speed = f"{result.examples_per_second:,.0f} {unit} a second"
        lines.append(f"Speed: {speed}, limited by {result.limited_by}.")
    if result.restarts or result.steps_redone:
        lines.append(
            f"Faults: {result.restarts} restarts, {result.steps_redone:,} steps redone, "
            f"goodput {result.goodput:.0%}."
        )
    if result.metrics:
        lines.append(f"Result: {describe_metrics(result.metrics)}.")
    for part in result.parts:
        if result.metrics and result.metrics is part["metrics"]:
            lines.append(f"That is for {part['name']}, just before it was trained.")
    if result.chosen_step is not None:
        lines.append(
            f"That is for the best weights, of step {result.chosen_step:,}. The same rows chose "
            "them, so new rows may score a little worse."
        )
    return "\n".join(lines)
