"""The last things that a job writes: its export, its result, and the notice that ends it."""

import logging
from collections.abc import Sequence

from trainer.base import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints.catalog import Checkpoint
from trainer.coordination.presence import TaskPresence
from trainer.errors import ConfigError
from trainer.result import Result, describe_metrics
from trainer.run.job import Job
from trainer.serving.export import export_model

_log = logging.getLogger(__name__)


def export(presence: TaskPresence, job: Job, checkpoint: Checkpoint, config: ConfigProto) -> None:
    if not job.settings.export:
        return
    try:
        folder = export_model(
            model=job.settings.model,
            schema=job.schema,
            checkpoint=checkpoint,
            config=config,
            root=presence.run_dir.export_root,
            seed=job.settings.seed,
        )
    except ConfigError as error:
        raise ConfigError(f"{error} The training itself is done and saved.") from None
    _log.info("Exported %s.", folder)


def announce(presence: TaskPresence, result: Result, doubts: Sequence[str]) -> None:
    presence.run_dir.require_record()
    with storage.writing(presence.run_dir.path):
        presence.run_dir.result_file.write(result.to_json())
        presence.verdicts.finish(result.step)
    lines = [f"Finished at step {result.step:,}, after {result.examples:,} examples."]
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
    if result.chosen_step is not None:
        lines.append(
            f"That is for the best weights, of step {result.chosen_step:,}. The same rows chose "
            "them, so new rows may score a little worse."
        )
    _log.info("%s", "\n".join(lines))
    for doubt in doubts:
        _log.warning("%s", doubt)
