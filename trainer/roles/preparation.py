"""Checks the data and the model against a run's directory, and begins a run in a new one."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

from trainer.base import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.matching import Match
from trainer.cluster.topology import TaskSpec, Topology
from trainer.coordination.cancellable import CancellableThread
from trainer.coordination.presence import TaskPresence
from trainer.doubts import data as data_doubts
from trainer.errors import ConfigError, DataError
from trainer.evaluation.data import evaluation_source
from trainer.hooks import EarlyStopping
from trainer.roles.runtime import Runtime
from trainer.run.directory import RunDir, RunRecord, StateFile, StateFolder
from trainer.run.job import Job
from trainer.run.settings import Settings
from trainer.serving.export import check_signatures
from trainer.sources.bound import BoundSource, describe, files_of, over
from trainer.sources.identity import REMEDY, KnownFile, same_files
from trainer.updates.modes import Mode
from trainer.variables.inheritance import inherit
from trainer.variables.initial import write_initial
from trainer.variables.inventory import Inventory

_log = logging.getLogger(__name__)


def resume_job(
    topology: Topology, settings: Settings, towers: Sequence[str], record: RunRecord
) -> Job:
    """The job that the settings describe, which must be able to continue `record`'s run."""
    if record.seed != settings.seed:
        raise ConfigError(
            f"Trainer.seed is {settings.seed}, but the run began with {record.seed}, which fixes "
            f"its order of rows. {REMEDY}"
        )
    files, known = same_files(files_of(settings.train_data), record.files)
    source = BoundSource(over(settings.train_data, files, record.schema), record.schema)
    now = _record(source, settings.seed, known or record.files)
    if (now.rows, now.locality) != (record.rows, record.locality):
        change = f"{now.rows:,} rows" if now.rows != record.rows else "another layout"
        raise DataError(
            f"The training data now has {change}, but the run began with {record.rows:,} rows, "
            f"so its place in them is lost. {REMEDY}"
        )
    return Job(topology, settings, towers, now, source)


def new_job(
    topology: Topology, settings: Settings, towers: Sequence[str], config: ConfigProto
) -> tuple[Job, Match | None]:
    """The job that begins a run, and what any warm start gives it."""
    files, known = same_files(files_of(settings.train_data), None)
    data = over(settings.train_data, files, None)
    schema, warm = describe(data), None
    if settings.warm_start:
        inventory = Inventory(settings.model, schema, settings.seed)
        warm = Match(settings.warm_start, [spec.name for spec in inventory.specs], config)
        schema = inherit(schema, inventory, warm)
    source = BoundSource(data, schema)
    job = Job(topology, settings, towers, _record(source, settings.seed, known), source)
    if warm:
        warm.confirm(job.inventory.specs)
    for doubt in data_doubts.doubts(source):
        _log.warning("%s", doubt)
    return job, warm


def check_ahead(job: Job, mode: Mode) -> None:
    """Finds now what would otherwise fail after hours of training."""
    settings = job.settings
    mode.check_fits(job.inventory.specs, settings.transfer_dtype)
    if settings.eval_data is not None:
        evaluation_source(settings, job.record)
    stoppers = [hook.criterion for hook in settings.hooks if isinstance(hook, EarlyStopping)]
    for criterion in filter(None, [settings.keep_best, *stoppers]):
        criterion.check(job.inventory.metric_names)
    if settings.export:
        check_signatures(settings.model, job.schema, settings.seed)
    for warning in (*job.inventory.warnings, *job.assignment.warnings):
        _log.warning("%s", warning)


def _record(source: BoundSource, seed: int, files: Sequence[KnownFile] | None) -> RunRecord:
    locality = dataclasses.asdict(source.locality) if source.locality else None
    return RunRecord(
        schema=source.schema, rows=source.rows, seed=seed, locality=locality, files=files
    )


def prepare(
    presence: TaskPresence, runtime: Runtime, catalog: Catalog, work: CancellableThread[Job]
) -> Job:
    """On the master. Nothing of an existing run changes until every check has passed."""
    run_dir, settings = presence.run_dir, presence.settings
    starts_over = presence.verdicts.starts_over
    record = None if starts_over else run_dir.record()
    if record:
        job, warm = resume_job(presence.topology, settings, runtime.towers, record), None
    else:
        job, warm = new_job(presence.topology, settings, runtime.towers, catalog.config)
    check_ahead(job, runtime.mode)
    config = presence.invocation.operative_config()
    work.check()
    with storage.writing(run_dir.path):
        if record:
            catalog.require_newest().check_fits(job.inventory.specs)
            if job.record.files != record.files:
                run_dir.note_files(job.record)
        else:
            _begin(presence, job, catalog, warm)
        if presence.invocation.start_new_model and record:
            _log.info("Resuming, because this command has already started the run over once.")
        if config is not None:
            storage.write_text(run_dir.config_path, config)
            run_dir.state(StateFile.FOLDERS).write(list(presence.invocation.folders))
    return job


def agreed_record(presence: TaskPresence) -> RunRecord:
    """Off the master: waits until this task reads the record that the master is using."""
    master = presence.topology.master

    def unprepared() -> dict[TaskSpec, str]:
        beat = presence.peers.beat(master)
        return {master: "is preparing"} if beat and not beat.record else presence.absent([master])

    presence.wait_for(unprepared)
    for _ in storage.pauses(storage.OUTAGE_SECS):
        presence.wait_for(unprepared)
        beat = presence.peers.beat(master)
        with contextlib.suppress(ConfigError):
            if beat and (record := presence.run_dir.require_record()).digest == beat.record:
                return record
    raise ConfigError(
        f"{presence.topology.task} reads another record in {presence.run_dir.path} than the master "
        "does. Give every task the same release, and storage that shows changes within seconds."
    )


def _begin(presence: TaskPresence, job: Job, catalog: Catalog, loaded: Match | None) -> None:
    run_dir = presence.run_dir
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
    write_initial(catalog, job.inventory, job.settings.seed, loaded, job.layout.notes)
    run_dir.begin(job.record)
    run_dir.state(StateFile.BEGINNING).remove()


def _forget_other_tasks(run_dir: RunDir, topology: Topology) -> None:
    """Their restarts belong to the earlier run. A live task writes its heartbeat again."""
    for task in run_dir.keys(StateFolder.TASKS):
        if task != str(topology.task):
            run_dir.entry(StateFolder.TASKS, task).remove()
