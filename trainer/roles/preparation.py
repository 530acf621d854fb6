"""Checks the data and the model against a run's directory, and begins a run in a new one."""

import dataclasses
import logging
from collections.abc import Sequence

from trainer.base import storage
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.matching import match
from trainer.cluster.topology import Topology
from trainer.coordination.cancellable import CancellableThread
from trainer.coordination.presence import TaskPresence
from trainer.errors import ConfigError, DataError
from trainer.hooks import EarlyStopping
from trainer.run.directory import RunDir, RunRecord, StateFile, StateFolder
from trainer.run.job import Job
from trainer.run.settings import Settings
from trainer.serving.export import check_signatures
from trainer.sources.bound import BoundSource, describe
from trainer.variables.initial import write_initial

_log = logging.getLogger(__name__)
_REMEDY = (
    "Restore it, or use another --train_dir or --start_new_model. Trainer.warm_start can carry "
    "the weights into a new run."
)


def open_job(
    topology: Topology, settings: Settings, towers: Sequence[str], record: RunRecord | None
) -> Job:
    """The job that the settings describe, which must be able to continue `record`'s run."""
    schema = record.schema if record else describe(settings.train_data)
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


def check_ahead(job: Job) -> None:
    """Finds now what would otherwise fail after hours of training."""
    settings = job.settings
    if settings.eval_data is not None:
        BoundSource(settings.eval_data, job.schema)
    stoppers = [hook.criterion for hook in settings.hooks if isinstance(hook, EarlyStopping)]
    for criterion in filter(None, [settings.keep_best, *stoppers]):
        criterion.check(job.inventory.metric_names)
    if settings.export:
        check_signatures(settings.model, job.schema, settings.seed)
    for warning in (*job.inventory.warnings, *job.assignment.warnings):
        _log.warning("%s", warning)


def record_of(job: Job) -> RunRecord:
    locality = job.locality and dataclasses.asdict(job.locality)
    return RunRecord(
        schema=job.schema, rows=job.rows, seed=job.settings.seed, locality=locality or None
    )


def prepare(
    presence: TaskPresence, towers: Sequence[str], catalog: Catalog, work: CancellableThread[Job]
) -> Job:
    """On the master. Nothing of an existing run changes until every check has passed."""
    run_dir, settings = presence.run_dir, presence.settings
    starts_over = presence.verdicts.starts_over
    record = None if starts_over else run_dir.record()
    job = open_job(presence.topology, settings, towers, record)
    check_ahead(job)
    config = presence.invocation.operative_config()
    work.check()
    with storage.writing(run_dir.path):
        if record:
            catalog.require_newest().check_fits(job.inventory.specs)
        else:
            _begin(presence, job, catalog)
        if presence.invocation.start_new_model and record:
            _log.info("Resuming, because this command has already started the run over once.")
        if config is not None:
            storage.write_text(run_dir.config_path, config)
            run_dir.state(StateFile.FOLDERS).write(list(presence.invocation.folders))
    return job


def _begin(presence: TaskPresence, job: Job, catalog: Catalog) -> None:
    run_dir, warm_start = presence.run_dir, job.settings.warm_start
    loaded = match(warm_start, job.inventory.specs, catalog.config) if warm_start else None
    if presence.verdicts.starts_over:
        if loaded and loaded.reader.prefix.startswith(run_dir.join("")):
            raise ConfigError(
                "Trainer.warm_start reads the run that --start_new_model would set aside. Give "
                "the new run a --train_dir of its own."
            )
        if folder := run_dir.set_aside():
            _log.info("Moved the earlier run to %s.", folder)
        _forget_other_tasks(run_dir, presence.topology)
        presence.verdicts.record_start_over()
    run_dir.state(StateFile.BEGINNING).write({})
    write_initial(catalog, job.inventory, job.settings.seed, loaded)
    run_dir.begin(record_of(job))
    run_dir.state(StateFile.BEGINNING).remove()


def _forget_other_tasks(run_dir: RunDir, topology: Topology) -> None:
    """Their restarts belong to the earlier run. A live task writes its heartbeat again."""
    for task in run_dir.keys(StateFolder.TASKS):
        if task != str(topology.task):
            run_dir.entry(StateFolder.TASKS, task).remove()
