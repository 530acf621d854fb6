"""Checks the data and the model against a run's directory, and begins a run in a new one."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from trainer import storage
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.initial import write_initial
from trainer.cluster import Topology
from trainer.coordination.member import Member
from trainer.coordination.work import Work
from trainer.errors import ConfigError, DataError
from trainer.hooks import EarlyStopping
from trainer.job import Job
from trainer.run_dir import Record, RunDir
from trainer.settings import Settings
from trainer.sources import base as sources

_log = logging.getLogger(__name__)
_REMEDY = (
    "Restore it, or use another --train_dir or --start_new_model. Trainer.warm_start can carry "
    "the weights into a new run."
)


def open_job(
    topology: Topology, settings: Settings, towers: Sequence[str], record: Record | None
) -> Job:
    """The job that the settings describe, which must be able to continue `record`'s run."""
    schema = record.schema if record else sources.describe(settings.train_data)
    job = Job(topology, settings, towers, schema)
    if record and record.seed != settings.seed:
        raise ConfigError(
            f"Trainer.seed is {settings.seed}, but the run began with {record.seed}, which fixes "
            f"its order of rows. {_REMEDY}"
        )
    if record and record_of(job) != record:
        change = f"{job.rows:,} rows" if job.rows != record.rows else "another layout"
        raise DataError(
            f"The training data now has {change}, but the run began with {record.rows:,} rows, "
            f"so its place in them is lost. {_REMEDY}"
        )
    return job


def check_evaluation(job: Job) -> None:
    """Finds now what would otherwise fail after hours of training."""
    settings = job.settings
    if settings.eval_data is not None:
        sources.bind(settings.eval_data, job.schema)
    stoppers = [hook._criterion for hook in settings.hooks if isinstance(hook, EarlyStopping)]
    for criterion in filter(None, [settings.keep_best, *stoppers]):
        criterion.check(job.inventory.metric_names)


def record_of(job: Job) -> Record:
    locality = job.locality and dataclasses.asdict(job.locality)
    return Record(
        schema=job.schema, rows=job.rows, seed=job.settings.seed, locality=locality or None
    )


def prepare(member: Member, towers: Sequence[str], catalog: Catalog, work: Work[Any]) -> Job:
    """On the master. Nothing of an existing run changes until every check has passed."""
    run_dir, settings = member.run_dir, member.settings
    starts_over = member.verdicts.starts_over
    record = None if starts_over else run_dir.record()
    job = open_job(member.topology, settings, towers, record)
    check_evaluation(job)
    config = member.invocation.operative_config()
    work.check()
    with storage.writing(run_dir.path):
        if record:
            catalog.require_newest().check_fits(job.inventory.specs)
        else:
            _begin(member, job, catalog)
        if member.invocation.start_new_model and record:
            _log.info("Resuming, because this command has already started the run over once.")
        if config is not None:
            storage.write_text(run_dir.join("config.gin"), config)
            run_dir.write("folders", list(member.invocation.folders))
    return job


def _begin(member: Member, job: Job, catalog: Catalog) -> None:
    run_dir, warm_start = member.run_dir, job.settings.warm_start
    loaded = warm_start._match(job.inventory.specs, catalog.config) if warm_start else None
    if member.verdicts.starts_over:
        if loaded and loaded[0].prefix.startswith(run_dir.join("")):
            raise ConfigError(
                "Trainer.warm_start reads the run that --start_new_model would set aside. Give "
                "the new run a --train_dir of its own."
            )
        if folder := run_dir.set_aside():
            _log.info("Moved the earlier run to %s.", folder)
        _forget_other_tasks(run_dir, member.topology)
        member.verdicts.record_start_over()
    run_dir.write("beginning", {})
    write_initial(catalog, job.inventory, job.settings.seed, loaded)
    run_dir.begin(record_of(job))
    run_dir.remove("beginning")


def _forget_other_tasks(run_dir: RunDir, topology: Topology) -> None:
    """Their restarts belong to the earlier run. A live task writes its heartbeat again."""
    for name in storage.listdir(run_dir.join("state", "tasks")):
        if name.endswith(".json") and name != f"{topology.task}.json":
            storage.remove(run_dir.join("state", "tasks", name))
