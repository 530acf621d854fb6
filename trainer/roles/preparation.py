"""Checks the data and the model against a run's directory, and begins a run in a new one."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

from trainer import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.matching import Match
from trainer.checkpoints.rewinding import rewind
from trainer.cluster.topology import TaskSpec, Topology
from trainer.coordination.cancellable import CancellableThread
from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import TaskPresence
from trainer.diagnostics import data as data_doubts
from trainer.errors import ConfigError
from trainer.features.columns import REVISION
from trainer.hooks import EarlyStopping
from trainer.pipeline.plan import Plan, Position
from trainer.roles.course import Course
from trainer.roles.finishing import tell_parts_left
from trainer.roles.intake import Intake
from trainer.roles.runtime import Runtime
from trainer.run.directory import FORMAT, RunDir, RunRecord, StateFile, StateFolder
from trainer.run.job import Job
from trainer.run.settings import Settings
from trainer.run.warm_start import open_warm_start
from trainer.schema import Schema
from trainer.serving.export import check_signatures
from trainer.sources.arrivals import Arrival
from trainer.sources.bound import describe
from trainer.sources.files import NoRows
from trainer.sources.from_files import continued, over
from trainer.sources.identity import REMEDY, Gone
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
    given = settings.warm_start.descriptions() if settings.warm_start else []
    if given and record.warm_start is not None and {*given}.isdisjoint(record.warm_start):
        began = f"from {record.warm_start[0]}" if record.warm_start else "without one"
        raise ConfigError(
            f"Trainer.warm_start is {given[0]}, but this run has begun already, {began}. Remove "
            "the setting to go on, or use another --train_dir or --start_new_model."
        )
    schema = continued(record.schema, settings.train_data, settings.eval_data)
    return Job(topology, settings, towers, dataclasses.replace(record, schema=schema))


def new_course(
    topology: Topology,
    settings: Settings,
    towers: Sequence[str],
    config: ConfigProto,
    wait: Callable[[Intake], None],
) -> tuple[Course, Match | None]:
    """What begins a run, and what any warm start gives it. It may have to `wait` for files."""
    data, selection = settings.train_data, settings.selection
    intake = Intake(selection, settings.follow_secs) if selection else None
    while True:
        arrival, schema = _first_files(intake, settings, wait) if intake else (None, describe(data))
        record, warm = _new_record(settings, schema, config)
        job = Job(topology, settings, towers, record)
        part = job.data.new_part(0, *arrival or (type(data).__name__, None, None))
        source = job.data.open(part).source
        if not (intake and arrival):
            break
        # Only decoded files show their rows. Without any copies, the schema may be another.
        arrival = arrival._replace(known=list(part.files or ()))
        if not intake.arrivals.skip_copies(arrival, job.data.evaluated_rows):
            intake.check(arrival, source.findings)
            intake.take(arrival, part)
            break
    if warm:
        specs = job.inventory.specs
        warm.confirm(specs, {spec.name for spec in specs if spec.keying})
    for doubt in data_doubts.doubts(source):
        _log.warning("%s", doubt)
    return Course(job, [part], intake), warm


def _first_files(
    intake: Intake, settings: Settings, wait: Callable[[Intake], None]
) -> tuple[Arrival, Schema]:
    def schema_of(arrival: Arrival) -> Schema:
        return describe(over(settings.train_data, arrival.files, holds_out=settings.holds_out(0)))

    while not (found := intake.first(schema_of)):
        if not settings.follow_secs:
            raise intake.nothing_ready()
        wait(intake)
    return found


def _new_record(
    settings: Settings, schema: Schema, config: ConfigProto
) -> tuple[RunRecord, Match | None]:
    schema, start, warm = dataclasses.replace(schema, revision=REVISION), settings.warm_start, None
    if start:
        inventory = Inventory(settings.model, schema, settings.seed)
        reader = open_warm_start(start.checkpoint, config)
        warm = Match(start, [spec.name for spec in inventory.specs], reader)
        schema = inherit(schema, inventory, warm)
    schema = continued(schema, settings.train_data, settings.eval_data)
    began = start.descriptions() if start else []
    return RunRecord(schema=schema, seed=settings.seed, warm_start=began), warm


def check_model(job: Job, mode: Mode) -> None:
    """Finds now what would otherwise fail after hours of training."""
    settings = job.settings
    mode.check_fits(job.inventory.specs, settings.transfer_dtype)
    stoppers = [hook.criterion for hook in settings.hooks if isinstance(hook, EarlyStopping)]
    for criterion in filter(None, [settings.keep_best, *stoppers]):
        criterion.check(job.inventory.metric_names)
    if settings.export:
        check_signatures(settings.model, job.schema, settings.seed)
    for warning in (*job.inventory.warnings, *job.assignment.warnings):
        _log.warning("%s", warning)


def check_data(course: Course, position: Position) -> Plan | None:
    """Opens what will be trained and evaluated first, and returns the plan for it."""
    job, plan = course.job, course.next_plan(position)
    parts = course.parts[: (plan.origin if plan else position).part + 1]
    has_rows = course.has_evaluation_rows
    if has_rows and (plan or not parts[-1].files):
        try:
            job.data.evaluation(parts)
        except (NoRows, Gone):
            # The files that rows were held out of may be deleted once a later part has begun.
            if len(parts) == 1 or not job.data.is_split(parts):
                raise
            has_rows = False
    if job.settings.evaluation_settings and not has_rows:
        raise ConfigError(
            f"{job.settings.evaluation_settings[0]} needs rows to evaluate on. Rows are held out "
            "only of a run's first files, and not in a job that has parts or follows its data. "
            "Give evaluation files, as EVAL_DATA in tabular.gin, or remove the setting."
        )
    return plan


def prepare(
    presence: TaskPresence,
    runtime: Runtime,
    catalog: Catalog,
    work: CancellableThread[Course | None],
) -> Course | None:
    """On the master. Nothing of an existing run changes until every check has passed.

    Gives None for a job that is finished, and has no new data.
    """
    run_dir, settings, verdicts = presence.run_dir, presence.settings, presence.verdicts
    record = None if verdicts.starts_over else run_dir.record()
    warm, position = None, Position()
    if record:
        job = resume_job(presence.topology, settings, runtime.towers, record)
        chain = catalog.require_newest()
        position = chain.position
        course = Course.resume(job, run_dir, position)
        chain.base.check_fits(job.inventory.specs)
    else:
        wait = functools.partial(Intake.wait, check=work.check, tell=presence.await_data)
        course, warm = new_course(presence.topology, settings, runtime.towers, catalog.config, wait)
        presence.heartbeat.announce(state=TaskState.PREPARING)
    check_model(course.job, runtime.mode)
    was_finished = bool(record and verdicts.finished_step() == position.step and run_dir.result())
    has_news = not (verdicts.is_late or settings.ending.is_out_of_steps(position.step)) and bool(
        course.has_successor(position.part) or (settings.follow_secs and course.unsettled)
    )
    overrules_stop = has_news and bool(was_finished or settings.plateau or settings.stops_early)
    if overrules_stop and verdicts.stop_step() is not None:
        course.settle_for_one_pass(position.part)
    is_finished = was_finished and not has_news
    if not is_finished:
        check_data(course, position)
    config = presence.invocation.operative_config()
    work.check()
    with storage.writing(run_dir.path):
        if record:
            course.write(run_dir)
            if run_dir.check_format() != FORMAT or course.job.record.digest != record.digest:
                run_dir.write_record(course.job.record)
            if course.has_many_parts and not is_finished:
                _return_to_chosen(run_dir, catalog, position)
        else:
            _begin(presence, course, catalog, warm)
        if presence.invocation.start_new_model and record:
            _log.info("Resuming, because this command has already started the run over once.")
        if config is not None:
            storage.write_text(run_dir.config_path, config)
            run_dir.state(StateFile.FOLDERS).write(list(presence.invocation.folders))
        if course.unsettled and not settings.follow_secs:
            _log.warning("%s is still being written, so it is left for later.", course.unsettled)
        if is_finished:
            _note_parts_left(run_dir, course.left(position))
            # For the tasks that could not tell whether there is new data.
            verdicts.finish(position.step, course.listing)
            return None
        if overrules_stop:
            run_dir.state(StateFile.STOPPING).remove()
    return course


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


def _return_to_chosen(run_dir: RunDir, catalog: Catalog, position: Position) -> None:
    """Later parts go on from the weights that were exported, and not from overfitted ones."""
    result = run_dir.result()
    if not (result and result.chosen_step) or position.part:
        return
    if result.chosen_step < position.step <= result.step:
        rewind(catalog, position, catalog.choose("best"))
        run_dir.entry(StateFolder.EVALUATIONS, position.step).remove()
        _log.info("Going on from the best weights, of step %s.", f"{result.chosen_step:,}")


def _note_parts_left(run_dir: RunDir, left: list[str]) -> None:
    result = run_dir.result()
    if result and list(result.parts_left) != left:
        run_dir.result_file.write(dataclasses.replace(result, parts_left=left).to_json())
    tell_parts_left(left)


def _begin(presence: TaskPresence, course: Course, catalog: Catalog, loaded: Match | None) -> None:
    run_dir, job = presence.run_dir, course.job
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
    course.write(run_dir)
    run_dir.write_record(job.record)
    run_dir.state(StateFile.BEGINNING).remove()


def _forget_other_tasks(run_dir: RunDir, topology: Topology) -> None:
    """Their restarts belong to the earlier run. A live task writes its heartbeat again."""
    for task in run_dir.keys(StateFolder.TASKS):
        if task != str(topology.task):
            run_dir.entry(StateFolder.TASKS, task).remove()
