"""Checks the data and the model against a run's directory, and begins a run in a new one."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Sequence

from trainer import storage
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.warm_start import Match
from trainer.cluster.topology import TaskSpec, Topology
from trainer.coordination.job_status import JobStatus
from trainer.coordination.presence import TaskPresence
from trainer.diagnostics.data import label_warnings
from trainer.errors import ConfigError
from trainer.hooks import EarlyStopping
from trainer.pipeline.plan import Plan, Position
from trainer.roles.part_discovery import PartDiscovery
from trainer.roles.part_schedule import PartSchedule
from trainer.roles.reporting import tell_parts_left
from trainer.run import migrations
from trainer.run.data import holds_out
from trainer.run.directory import RunDir, RunRecord, StateFile, StateFolder
from trainer.run.job import Job
from trainer.run.parts import PartRecord
from trainer.run.settings import Invocation, Settings
from trainer.run.warm_start import open_warm_start
from trainer.schema import REVISION, Schema
from trainer.serving.export import check_signatures
from trainer.sources.bound import describe
from trainer.sources.files import NoRows
from trainer.sources.from_files import arranged, continued
from trainer.sources.growing import Decoded, Part, SinglePart, calling
from trainer.sources.identity import REMEDY, Gone
from trainer.tracing.inventory import Inventory
from trainer.updates.modes import Mode
from trainer.variables.inheritance import inherit
from trainer.variables.initial import write_initial

_log = logging.getLogger(__name__)


class Preparation:
    """Makes a job ready to train. `resume` or `begin` sets its schedule, and changes no file."""

    schedule: PartSchedule

    def __init__(
        self, topology: Topology, settings: Settings, towers: Sequence[str], run_dir: RunDir
    ) -> None:
        self.position = Position()
        self._topology = topology
        self._settings = settings
        self._towers = towers
        self._run_dir = run_dir
        self._warm_start: Match | None = None

    def run(
        self,
        *,
        mode: Mode,
        catalog: Catalog,
        job_status: JobStatus,
        invocation: Invocation,
        on_wait: Callable[[str], None],
        check: Callable[[], None],
    ) -> PartSchedule | None:
        """Prepares on the master. Nothing of an existing run changes until every check has passed.

        Returns None for a job that is finished, and has no new data.
        """
        run_dir, settings = self._run_dir, self._settings
        record = None if job_status.starts_over else run_dir.record()
        if record:
            self.resume(record, catalog)
        else:
            self.begin(lambda discovery: discovery.wait(check, on_wait))
        schedule, step = self.schedule, self.position.step
        self.check_model(mode)
        was_finished = bool(record and job_status.finished_step() == step and run_dir.result())
        has_news = self._has_new_data() and not job_status.is_late
        # A stop was about the data that the run had then.
        overrules_stop = has_news and bool(was_finished or settings.plateau or settings.stops_early)
        if overrules_stop and job_status.stop_step() is not None:
            schedule.amend(self.position.part, was_stopped=True)
        is_finished = was_finished and not has_news
        if not is_finished:
            self.check_data()
        config = invocation.operative_config()
        check()
        with storage.writing(run_dir.path):
            if record:
                self._update_run(record)
                if schedule.has_many_parts and not is_finished:
                    self._return_to_chosen(catalog)
            else:
                self._create_run(catalog, job_status)
            if invocation.start_new_model and record:
                _log.info("Resuming, because this command has already started the run over once.")
            if config is not None:
                storage.write_text(run_dir.config_path, config)
                run_dir.state(StateFile.FOLDERS).write(list(invocation.folders))
            if schedule.unfinished and not settings.follow_secs:
                _log.warning(
                    "%s is still being written, so it is left for later.", schedule.unfinished
                )
            if is_finished:
                self._note_parts_left()
                # For the tasks that could not tell whether there is new data.
                job_status.finish(step, schedule.listing)
                return None
            if overrules_stop:
                run_dir.state(StateFile.STOPPING).remove()
        return schedule

    def resume(self, record: RunRecord, catalog: Catalog) -> None:
        """Goes on from a run's newest good checkpoint."""
        job = resume_job(self._topology, self._settings, self._towers, record)
        chain = catalog.require_newest()
        self.position = chain.position
        self.schedule = PartSchedule.resume(job, self._run_dir, chain.position)
        chain.check_fits(job.inventory.specs)

    def begin(self, wait: Callable[[PartDiscovery], None]) -> None:
        """Takes a new run's first part, and infers its schema. It may have to `wait` for data."""
        settings, source = self._settings, self._settings.growing_source()
        discovery, jobs = PartDiscovery(source, settings.follow_secs), []

        def decode(part: Part) -> tuple[PartRecord, Decoded]:
            # A part that turns out to hold copies comes again, and may then have another schema.
            with calling(source, "open_part"):
                rows = source.open_part(copy.deepcopy(part))
            rows = arranged(rows, holds_out=holds_out(settings, source, 0))
            record = self._new_record(describe(rows))
            jobs.append(Job(self._topology, settings, self._towers, record, source))
            return jobs[-1].data.decode(0, part)

        first = discovery.first(decode)
        while not first:
            if not settings.follow_secs:
                raise discovery.nothing_ready()
            wait(discovery)
            first = discovery.first(decode)
        discovery.take(first)
        job = jobs[-1]
        if self._warm_start:
            specs = job.inventory.specs
            self._warm_start.confirm(specs, {spec.name for spec in specs if spec.keying})
        for warning in label_warnings(job.data.open(first).source):
            _log.warning("%s", warning)
        self.schedule = PartSchedule(job, self._run_dir, [first], discovery)

    def check_model(self, mode: Mode) -> None:
        """Finds now what would otherwise fail after hours of training."""
        job, settings = self.schedule.job, self._settings
        mode.check_fits(job.inventory.specs, settings.transfer_dtype)
        stoppers = [hook.criterion for hook in settings.hooks if isinstance(hook, EarlyStopping)]
        for criterion in filter(None, [settings.keep_best, *stoppers]):
            criterion.check(job.inventory.metric_names, settings.slices)
        if settings.export:
            check_signatures(settings.model, job.schema, settings.seed)
        for warning in (*job.inventory.warnings, *job.assignment.warnings):
            _log.warning("%s", warning)

    def check_data(self) -> Plan | None:
        """Opens what will be trained and evaluated first, and returns the plan for it."""
        schedule, data = self.schedule, self.schedule.job.data
        plan = schedule.next_plan(self.position)
        parts = schedule.parts[: (plan.origin if plan else self.position).part + 1]
        has_rows = schedule.has_evaluation_rows
        if has_rows and (plan or isinstance(data.source, SinglePart)):
            try:
                data.evaluation(parts)
            except (NoRows, Gone):
                # The files that rows were held out of may be deleted once a later part has begun.
                if len(parts) == 1 or not data.is_split(parts):
                    raise
                has_rows = False
        if self._settings.evaluation_settings and not has_rows:
            raise ConfigError(
                f"{self._settings.evaluation_settings[0]} needs rows to evaluate on. Rows are held "
                "out only of a run's first files, and not in a job that has parts or follows its "
                "data. Give evaluation files, as EVAL_DATA in tabular.gin, or remove the setting."
            )
        return plan

    def _has_new_data(self) -> bool:
        schedule, settings = self.schedule, self._settings
        if settings.ending.is_out_of_steps(self.position.step):
            return False
        is_coming = bool(settings.follow_secs and schedule.unfinished)
        return is_coming or schedule.has_successor(self.position.part)

    def _new_record(self, schema: Schema) -> RunRecord:
        settings, start = self._settings, self._settings.warm_start
        schema = dataclasses.replace(schema, revision=REVISION)
        if start:
            inventory = Inventory(settings.model, schema, settings.seed)
            names = [spec.name for spec in inventory.specs]
            self._warm_start = Match(start, names, open_warm_start(start.checkpoint))
            schema = inherit(schema, inventory, self._warm_start)
        schema = continued(schema, settings.train_data, settings.eval_data)
        began = start.descriptions() if start else []
        return RunRecord(schema=schema, seed=settings.seed, warm_start=began)

    def _update_run(self, stored: RunRecord) -> None:
        record = self.schedule.job.record
        is_upgraded = migrations.write_upgrades(self._run_dir)
        self.schedule.write()
        if is_upgraded or record.digest != stored.digest:
            self._run_dir.write_record(record)

    def _create_run(self, catalog: Catalog, job_status: JobStatus) -> None:
        run_dir, job, loaded = self._run_dir, self.schedule.job, self._warm_start
        if job_status.starts_over:
            self._set_earlier_run_aside()
            job_status.record_start_over()
        run_dir.state(StateFile.BEGINNING).write({})
        notes = job.layout.notes(dict.fromkeys(loaded.sources if loaded else (), 0))
        write_initial(catalog, job.inventory, job.settings.seed, loaded, notes)
        self.schedule.write()
        run_dir.write_record(job.record)
        run_dir.state(StateFile.BEGINNING).remove()

    def _set_earlier_run_aside(self) -> None:
        run_dir = self._run_dir
        if self._warm_start and self._warm_start.reader.prefix.startswith(run_dir.join("")):
            raise ConfigError(
                "Trainer.warm_start reads the run that --start_new_model would set aside. Give "
                "the new run a --train_dir of its own."
            )
        folder = run_dir.set_aside()
        if folder:
            _log.info("Moved the earlier run to %s.", folder)
        # Their restarts belong to the earlier run. A live task writes its heartbeat again.
        for task in run_dir.keys(StateFolder.TASKS):
            if task != str(self._topology.task):
                run_dir.entry(StateFolder.TASKS, task).remove()

    def _return_to_chosen(self, catalog: Catalog) -> None:
        """Has later parts go on from the weights that were exported, not from overfitted ones."""
        result, position = self._run_dir.result(), self.position
        if not (result and result.chosen_step) or position.part:
            return
        if result.chosen_step < position.step <= result.step:
            catalog.return_to_best(position)
            self._run_dir.entry(StateFolder.EVALUATIONS, position.step).remove()
            _log.info("Going on from the best weights, of step %s.", f"{result.chosen_step:,}")

    def _note_parts_left(self) -> None:
        result, left = self._run_dir.result(), self.schedule.left(self.position)
        if result and list(result.parts_left) != left:
            self._run_dir.result_file.write(dataclasses.replace(result, parts_left=left).to_json())
        tell_parts_left(left)


def resume_job(
    topology: Topology, settings: Settings, towers: Sequence[str], record: RunRecord
) -> Job:
    """Makes the job that the settings describe, which must be able to continue `record`'s run."""
    if record.seed != settings.seed:
        raise ConfigError(
            f"Trainer.seed is {settings.seed}, but the run began with {record.seed}, which fixes "
            f"its order of rows. {REMEDY}"
        )
    given = settings.warm_start.descriptions() if settings.warm_start else []
    if given and record.warm_start is not None and {*given}.isdisjoint(record.warm_start):
        began = f"from {record.warm_start[0]}" if record.warm_start else "without one"
        raise ConfigError(
            f"Trainer.warm_start is {given[0]}, but this run has begun already, {began}. Remove "
            "the setting to go on, or use another --train_dir or --start_new_model."
        )
    schema = continued(record.schema, settings.train_data, settings.eval_data)
    record = dataclasses.replace(record, schema=schema)
    return Job(topology, settings, towers, record, settings.growing_source())


def agreed_record(presence: TaskPresence) -> RunRecord:
    """Waits until this task reads the same record of the run as the master does."""
    master = presence.topology.master

    def unprepared() -> dict[TaskSpec, str]:
        beat = presence.peers.beat(master)
        return {master: "is preparing"} if beat and not beat.record else presence.absent([master])

    presence.wait_for(unprepared)
    for _ in storage.pauses(storage.OUTAGE_SECS):
        presence.wait_for(unprepared)
        beat = presence.peers.beat(master)
        with contextlib.suppress(ConfigError):
            record = presence.run_dir.require_record()
            if beat and record.digest == beat.record:
                return record
    raise ConfigError(
        f"{presence.topology.task} reads another record in {presence.run_dir.path} than the master "
        "does. Give every task the same release, and storage that shows changes within seconds."
    )
