"""What a job leaves once it has trained all that it found: its export and its result."""

import dataclasses
import logging
import threading
from collections.abc import Sequence

from trainer import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import TaskPresence
from trainer.errors import ConfigError
from trainer.loop.accounts import Accounts
from trainer.pipeline.plan import Position
from trainer.result import PartResult, Result, describe_metrics
from trainer.roles.course import Course
from trainer.roles.evaluations import Outcome
from trainer.serving.export import export_model
from trainer.sources.files import some

_log = logging.getLogger(__name__)


class Finisher:
    def __init__(
        self, presence: TaskPresence, course: Course, accounts: Accounts, config: ConfigProto
    ) -> None:
        self._presence = presence
        self._course = course
        self._accounts = accounts
        self._config = config
        self._exported: int | None = None
        # A thread that was given up on may still be exporting.
        self._lock = threading.Lock()

    def export(self, checkpoint: Checkpoint) -> None:
        job, run_dir = self._course.job, self._presence.run_dir
        with self._lock:
            if not job.settings.export or self._exported == checkpoint.position.step:
                return
            self._presence.heartbeat.announce(state=TaskState.FINISHING)
            try:
                folder = export_model(
                    model=job.settings.model,
                    schema=job.schema,
                    checkpoint=checkpoint,
                    config=self._config,
                    root=run_dir.export_root,
                    seed=job.settings.seed,
                )
            except ConfigError as error:
                raise ConfigError(f"{error} The training itself is done and saved.") from None
            self._exported = checkpoint.position.step
            with storage.writing(run_dir.path):
                run_dir.prune_exports(job.settings.keep_exports)
        _log.info("Exported %s.", folder)

    def result(self, outcome: Outcome, position: Position) -> Result:
        chosen = outcome.checkpoint.position.step if outcome.is_chosen else None
        parts = [
            PartResult(name=part.name, rows=part.rows, metrics=part.metrics)
            for part in self._course.parts[: position.part + 1]
        ]
        # The first part was scored before there was a model.
        metrics = outcome.metrics
        if not metrics and position.part and self._course.job.settings.eval_data is not None:
            metrics = parts[-1]["metrics"]
        result = self._accounts.result(metrics, chosen)
        return dataclasses.replace(result, parts=parts, parts_left=self._course.left(position))

    def has_reported(self, step: int) -> bool:
        return (result := self._presence.run_dir.result()) is not None and result.step == step

    def report(self, result: Result, doubts: Sequence[str], *, is_final: bool) -> None:
        """With `is_final`, this ends the job for every task."""
        run_dir = self._presence.run_dir
        run_dir.require_record()
        with storage.writing(run_dir.path):
            run_dir.result_file.write(result.to_json())
            if is_final:
                self._presence.verdicts.finish(result.step, self._course.listing)
        _log.info("%s", _describe(result, "Finished" if is_final else "Trained all the data"))
        for doubt in doubts:
            _log.warning("%s", doubt)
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
