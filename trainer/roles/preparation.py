"""Checks the data and the model against a run's directory, and begins a run in a new one."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence

from trainer import storage
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.cluster.topology import TaskSpec, Topology
from trainer.coordination.job_status import JobStatus
from trainer.coordination.presence import TaskPresence
from trainer.errors import ConfigError
from trainer.evaluation.export_gate import ExportGate
from trainer.pipeline.plan import Plan, Position
from trainer.roles.change import Change
from trainer.roles.column_changes import (
    can_build,
    changing_job,
    with_due_columns,
    with_source_features,
)
from trainer.roles.new_run import NewRun, check_same_beginning
from trainer.roles.part_discovery import PartDiscovery
from trainer.roles.part_schedule import PartSchedule
from trainer.roles.publisher import Publisher
from trainer.roles.reporting import tell_parts_left
from trainer.run import migrations, restore_points, switch
from trainer.run.directory import RunDir, RunRecord, StateFile, StateFolder
from trainer.run.job import Job
from trainer.run.settings import Invocation, Settings
from trainer.serving.export import check_signatures
from trainer.sources.files import NoRows
from trainer.sources.from_files import continued
from trainer.sources.growing import GrowingSource, SinglePart
from trainer.sources.identity import Gone
from trainer.updates.modes import Mode

_log = logging.getLogger(__name__)


class Preparation:
    """Makes a job ready to train. `resume` or `begin` sets its schedule, and changes no file.

    A job that prepares again, for a change, gives its `source`, which knows what data has settled.
    """

    schedule: PartSchedule
    # Of a run that is resumed.
    _chain: Chain
    change: Change

    def __init__(
        self,
        topology: Topology,
        settings: Settings,
        towers: Sequence[str],
        run_dir: RunDir,
        source: GrowingSource | None = None,
    ) -> None:
        self._source = source
        self.position = Position()
        self.publisher: Publisher | None = None
        self._topology = topology
        self._settings = settings
        self._towers = towers
        self._run_dir = run_dir
        self._new_run = NewRun(topology, settings, towers, run_dir)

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
        with storage.writing(run_dir.path):
            switch.complete(run_dir)
        record = None if job_status.starts_over else run_dir.record()
        is_resumed = bool(record) and not run_dir.must_begin_again()
        if record and is_resumed:
            self.resume(record, catalog)
        else:
            self.begin(lambda discovery: discovery.wait(check, on_wait), record)
        schedule, step, result = self.schedule, self.position.step, run_dir.result()
        has_result = is_resumed and result is not None and result.step == step
        has_news = self._has_new_data() and not job_status.is_late
        is_finished = has_result and job_status.finished_step() == step and not has_news
        # A stop was about the data that the run had then.
        overrules_stop = has_news and bool(has_result or settings.plateau or settings.stops_early)
        if overrules_stop and job_status.stop_step() is not None:
            schedule.amend(self.position.part, was_stopped=True)
        if is_finished and self.has_accepted_change():
            _log.info("The change waits for the next part, since there is nothing left to train.")
            job_status.finish(step, schedule.listing)
            return None
        if is_resumed:
            self.find_change(lambda: schedule.wait(check, on_wait))
        self.check_model(mode)
        if not is_finished:
            self.check_data()
        config = invocation.operative_config()
        check()
        with storage.writing(run_dir.path):
            if record and is_resumed:
                self._update_run(record, catalog, config, is_finished=is_finished)
                if invocation.start_new_model:
                    _log.info("Resuming, because this command has already started the run over.")
            else:
                self._new_run.create(schedule, catalog, job_status)
            if config is not None:
                storage.write_text(run_dir.config_path, config)
                run_dir.state(StateFile.FOLDERS).write(list(invocation.folders))
            if not step:
                restore_points.keep(run_dir, catalog.open(0), settings.keep_restore_points)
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
            if settings.update_secs:
                self.publisher = Publisher(schedule.job, run_dir, step)
        return schedule

    def resume(self, record: RunRecord, catalog: Catalog) -> None:
        """Goes on from a run's newest good checkpoint."""
        job = resume_job(self._topology, self._settings, self._towers, record, self._source)
        self._chain = chain = catalog.require_newest()
        self.position = chain.position
        if not self._settings.accept_changes:
            Change(job, job, chain).check_accepted()
        self.schedule = PartSchedule.resume(job, self._run_dir, chain.position)

    def begin(
        self, wait: Callable[[PartDiscovery], None], earlier: RunRecord | None = None
    ) -> None:
        """Takes a new run's first part. A rollback may have undone all of an `earlier` one."""
        self.schedule = self._new_run.begin(wait, earlier)

    def has_accepted_change(self) -> bool:
        """Whether the settings differ from the run in a way that the user has accepted."""
        job = self.schedule.job
        if not self._settings.accept_changes:
            return False
        is_other = bool(job.changed_columns) or not can_build(job)
        return is_other or bool(Change(job, job, self._chain).lines)

    def find_change(self, wait: Callable[[], None]) -> None:
        """Gives the schedule the job that goes on from here, and sets the `change` to it.

        A model that needs a new column may have to `wait` for a part to infer it from.
        """
        schedule, position, old = self.schedule, self.position, self.schedule.job
        new = with_due_columns(schedule, position)
        while not new and old.changed_columns and self._settings.follow_secs and not can_build(old):
            wait()
            new = with_due_columns(schedule, position)
        if new:
            old = changing_job(schedule)
        elif self._settings.accept_changes:
            new = with_source_features(schedule, position)
        schedule.job = new or old
        self.change = Change(old, schedule.job, self._chain)
        if old.changed_columns and new:
            names = [*schedule.parts[position.part].changed_after, *self.change.columns]
            schedule.amend(position.part, changed_after=tuple(dict.fromkeys(names)))
            schedule.taken.define(self.change.columns, None)
            plan = schedule.next_plan(position)
            if plan and plan.origin.part > position.part:
                schedule.taken.define(self.change.columns, schedule.parts[plan.origin.part])

    def check_model(self, mode: Mode) -> None:
        """Finds now what would otherwise fail after hours of training."""
        job, settings = self.schedule.job, self._settings
        mode.check_fits(job.inventory.specs, settings.transfer_dtype)
        for criterion in settings.criteria:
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
        scored = []
        if schedule.has_evaluation_rows and (plan or isinstance(data.source, SinglePart)):
            try:
                scored.append(data.evaluation(parts))
            except (NoRows, Gone):
                # The files that rows were held out of may be deleted once a later part has begun.
                is_needed = len(parts) == 1 or self._settings.evaluation_settings
                if is_needed or not data.is_split(parts):
                    raise
        if self._settings.evaluation_settings and not schedule.has_evaluation_rows:
            raise ConfigError(
                f"{self._settings.evaluation_settings[0]} needs rows to evaluate on. Rows are held "
                "out only of a run's first files, and not in a job that has parts or follows its "
                "data. Give evaluation files, as EVAL_DATA in tabular.gin, or remove the setting."
            )
        if plan and schedule.scores_parts:
            scored.append(data.open(parts[-1]).source)
        if self._settings.slices and not (schedule.has_evaluation_rows or schedule.scores_parts):
            raise ConfigError(
                "Trainer.slices needs rows to score. Set Trainer.eval_data or "
                "Trainer.evaluate_parts, or remove it."
            )
        for source in scored:
            source.check_columns([*self._settings.slices, *schedule.job.inventory.metric_columns])
        return plan

    def _has_new_data(self) -> bool:
        schedule, settings = self.schedule, self._settings
        if settings.ending.is_out_of_steps(self.position.step):
            return False
        is_coming = bool(settings.follow_secs and schedule.unfinished)
        return is_coming or schedule.has_successor(self.position.part)

    def _update_run(
        self, stored: RunRecord, catalog: Catalog, config: str | None, *, is_finished: bool
    ) -> None:
        run_dir, schedule, settings = self._run_dir, self.schedule, self._settings
        change = self.change
        if migrations.write_upgrades(run_dir):
            if not change.lines:
                schedule.write()
            run_dir.write_record(stored)
        finished = run_dir.final_result()
        if finished and finished.step == self.position.step:
            # The job that finished here may have been killed before it could keep one.
            restore_points.keep(run_dir, self._chain, settings.keep_restore_points)
        ExportGate(settings.export_gate, run_dir).keep_released()
        if schedule.has_many_parts and not is_finished:
            self._return_to_chosen(catalog)
        if change.lines:
            change.make(run_dir, catalog.require_newest(), schedule.taken, config)
            catalog.distrust()
        schedule.write()
        record = schedule.job.full_record()
        if record != stored:
            run_dir.write_record(record)

    def _return_to_chosen(self, catalog: Catalog) -> None:
        """Has later parts go on from the weights that were exported, not from overfitted ones."""
        result, position = self._run_dir.result(), self.position
        if not (result and result.chosen_step) or position.part:
            return
        if result.chosen_step < position.step <= result.step:
            # Or the weights that any ps still holds would be taken over.
            self._run_dir.state(StateFile.GENERATION).remove()
            catalog.return_to_best(position)
            self._run_dir.entry(StateFolder.EVALUATIONS, position.step).remove()
            _log.info("Going on from the best weights, of step %s.", f"{result.chosen_step:,}")

    def _note_parts_left(self) -> None:
        result, left = self._run_dir.result(), self.schedule.left(self.position)
        if result and list(result.parts_left) != left:
            self._run_dir.result_file.write(dataclasses.replace(result, parts_left=left).to_json())
        tell_parts_left(left)
        if result and result.export_held:
            _log.warning(
                "The export of step %s is still held. `export` judges it again, by the gate as it "
                "is now set, and `export --force` publishes it.",
                f"{result.step:,}",
            )


def resume_job(
    topology: Topology,
    settings: Settings,
    towers: Sequence[str],
    record: RunRecord,
    source: GrowingSource | None = None,
) -> Job:
    """Makes the job that the settings describe, which must be able to continue `record`'s run."""
    check_same_beginning(settings, record)
    sources = (settings.train_data, settings.eval_data)
    schema = continued(record.schema, *sources, accepts_changes=settings.accept_changes)
    record = dataclasses.replace(record, schema=schema)
    return Job(topology, settings, towers, record, source or settings.growing_source())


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
