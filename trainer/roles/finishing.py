"""The last things that a job writes: its export, its result, and the notice that ends it."""

import logging

from trainer import storage
from trainer.checkpoints.catalog import Checkpoint
from trainer.coordination.member import Member
from trainer.errors import ConfigError
from trainer.export import export_model
from trainer.job import Job
from trainer.result import Result, describe_metrics

_log = logging.getLogger(__name__)


def export(member: Member, job: Job, checkpoint: Checkpoint) -> None:
    if not job.settings.export:
        return
    try:
        folder = export_model(
            model=job.settings.model,
            schema=job.schema,
            checkpoint=checkpoint.prefix,
            train_dir=member.run_dir.path,
            seed=job.settings.seed,
        )
    except ConfigError as error:
        # The training is done and saved, and `export` can be run again.
        _log.warning("%s", error)
    else:
        _log.info("Exported %s.", folder)


def announce(member: Member, result: Result) -> None:
    with storage.writing(member.run_dir.path):
        storage.write_json(member.run_dir.join("result.json"), result._to_json())
        member.verdicts.finish(result.step)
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
    _log.info("%s", "\n".join(lines))
