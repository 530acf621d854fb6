"""What a job leaves once it has trained all that it found: its export and its result."""

import dataclasses
import logging
import threading
from collections.abc import Sequence

from trainer import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints.checkpoint import Chain
from trainer.errors import ConfigError
from trainer.loop.progress_tracker import ProgressTracker
from trainer.pipeline.plan import Position
from trainer.result import PartResult, Result, describe_metrics
from trainer.roles.evaluations import Outcome
from trainer.roles.part_schedule import PartSchedule
from trainer.run.directory import RunDir
from trainer.serving.export import export_model
from trainer.sources.files import some

_log = logging.getLogger(__name__)


class Reporter:
    """Writes the export and result.json, and tells the user."""

    def __init__(
        self, schedule: PartSchedule, run_dir: RunDir, tracker: ProgressTracker, config: ConfigProto
    ) -> None:
        self._schedule = schedule
        self._run_dir = run_dir
        self._tracker = tracker
        self._config = config
        self._exported: int | None = None
        # A thread that was given up on may still be exporting.
        self._lock = threading.Lock()

    def export(self, chain: Chain) -> None:
        job, run_dir = self._schedule.job, self._run_dir
        with self._lock:
            if not job.settings.export or self._exported == chain.step:
                return
            try:
                folder = export_model(
                    model=job.settings.model,
                    schema=job.schema,
                    chain=chain,
                    config=self._config,
                    root=run_dir.export_root,
                    seed=job.settings.seed,
                )
            except ConfigError as error:
                raise ConfigError(f"{error} The training itself is done and saved.") from None
            self._exported = chain.step
            with storage.writing(run_dir.path):
                run_dir.prune_exports(job.settings.keep_exports)
        _log.info("Exported %s.", folder)

    def result(self, outcome: Outcome, position: Position) -> Result:
        chosen = outcome.chain.step if outcome.is_chosen else None
        parts = [
            PartResult(name=part.name, rows=part.rows, metrics=part.metrics)
            for part in self._schedule.parts[: position.part + 1]
        ]
        # The first part was scored before there was a model.
        metrics = outcome.metrics
        if not metrics and position.part and self._schedule.job.settings.eval_data is not None:
            metrics = parts[-1]["metrics"]
        result = self._tracker.result(metrics, chosen)
        return dataclasses.replace(result, parts=parts, parts_left=self._schedule.left(position))

    def has_reported(self, step: int) -> bool:
        result = self._run_dir.result()
        return result is not None and result.step == step

    def report(self, result: Result, warnings: Sequence[str], *, is_final: bool) -> None:
        """Writes and logs a result. A job that follows its data has many that are not final."""
        run_dir = self._run_dir
        run_dir.require_record()
        with storage.writing(run_dir.path):
            run_dir.result_file.write(result.to_json())
        _log.info("%s", _describe(result, "Finished" if is_final else "Trained all the data"))
        for warning in warnings:
            _log.warning("%s", warning)
        tell_parts_left(result.parts_left if is_final else ())


def tell_parts_left(names: Sequence[str]) -> None:
    if names:
        _log.warning("Not yet trained in full: %s. Keep those files.", some(names, 10))


def _describe(result: Result, what: str) -> str:
    lines = [f"{what} at step {result.step:,}, after {result.examples:,} examples."]
    if result.limited_by:
        speed = f"{result.examples_per_second:,.0f} examples a second"
        lines.append(f"Speed: {speed}, limited by {result.limited_by}.")
    if result.restarts or result.steps_redone:
        lines.append(
            f"Faults: {result.restarts} restarts, {result.steps_redone:,} steps redone, "
            f"goodput {result.goodput:.0%}."
        )
    if result.metrics:
        lines.append(f"Result: {describe_metrics(result.metrics)}.")
    if result.metrics and result.parts and result.metrics is result.parts[-1]["metrics"]:
        lines.append(f"That is for {result.parts[-1]['name']}, just before it was trained.")
    if result.chosen_step is not None:
        lines.append(
            f"That is for the best weights, of step {result.chosen_step:,}. The same rows chose "
            "them, so new rows may score a little worse."
        )
    return "\n".join(lines)
