"""Begins a run: infers its schema from its first part, and writes its first checkpoint."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Sequence

from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.warm_start import Match
from trainer.cluster.topology import Topology
from trainer.coordination.job_status import JobStatus
from trainer.diagnostics.data import label_warnings
from trainer.errors import ConfigError
from trainer.roles.part_discovery import PartDiscovery
from trainer.roles.part_resumption import prepare_queue
from trainer.roles.part_schedule import PartSchedule
from trainer.run.data import holds_out
from trainer.run.directory import RunDir, RunRecord, StateFile, StateFolder
from trainer.run.job import Job
from trainer.run.parts import PartList, PartRecord
from trainer.run.settings import Settings
from trainer.run.vectors import GivenVectors, read_vectors
from trainer.run.warm_start import open_warm_start
from trainer.schema import REVISION, Schema
from trainer.sources.bound import describe
from trainer.sources.from_files import arranged, continued
from trainer.sources.growing import Decoded, Part, calling
from trainer.sources.identity import REMEDY
from trainer.tracing.inventory import Inventory
from trainer.variables.inheritance import inherit
from trainer.variables.initial import write_initial

_log = logging.getLogger(__name__)


class NewRun:
    """`begin` changes nothing of any earlier run. `create` then writes the run."""

    def __init__(
        self, topology: Topology, settings: Settings, towers: Sequence[str], run_dir: RunDir
    ) -> None:
        self._topology = topology
        self._settings = settings
        self._towers = towers
        self._run_dir = run_dir
        self._warm_start: Match | None = None
        self._vectors: dict[str, GivenVectors] = {}

    def begin(
        self, wait: Callable[[PartDiscovery], None], earlier: RunRecord | None
    ) -> PartSchedule:
        """Takes the first part, for which it may have to `wait`, and infers the schema.

        If a rollback has undone all of an `earlier` run, its list of parts goes on.
        """
        settings, source = self._settings, self._settings.growing_source()
        written = self._run_dir.stored_parts() if earlier else []
        parts = PartList(written)
        if earlier:
            self._check_can_replay(earlier)
            parts.cut(0)
            prepare_queue(parts, source, settings.accept_parts)
        start = self._run_dir.state(StateFile.DATA_START)
        if place := source.begin_at(start.read()):
            start.write(place)
        discovery, jobs = PartDiscovery(source, settings.follow_secs, parts), []

        def decode(part: Part) -> tuple[PartRecord, Decoded]:
            # A part that turns out to hold copies comes again, and may then have another schema.
            with calling(source, "open_part"):
                rows = source.open_part(copy.deepcopy(part))
            rows = arranged(rows, holds_out=holds_out(source, 0))
            record = self._new_record(describe(rows))
            jobs.append(Job(self._topology, settings, self._towers, record, source))
            self._check_warm_start(jobs[-1].inventory)
            return jobs[-1].data.decode(0, part)

        first = discovery.first(decode)
        while not first:
            if not settings.follow_secs:
                raise discovery.nothing_ready()
            wait(discovery)
            first = discovery.first(decode)
        first, job = discovery.take(first), jobs[-1]
        if settings.warm_start:
            self._vectors = read_vectors(settings.warm_start.vectors, job.inventory, job.blocks)
        for warning in label_warnings(job.data.open(first).source):
            _log.warning("%s", warning)
        return PartSchedule(job, self._run_dir, discovery, written)

    def create(self, schedule: PartSchedule, catalog: Catalog, job_status: JobStatus) -> None:
        run_dir, job, loaded = self._run_dir, schedule.job, self._warm_start
        if job_status.starts_over:
            self._set_earlier_run_aside()
            job_status.record_start_over()
        if not run_dir.must_begin_again():
            run_dir.state(StateFile.BEGINNING).write({})
        trained = [*(loaded.sources if loaded else ()), *self._vectors]
        notes = job.layout.notes(dict.fromkeys(trained, 0))
        write_initial(catalog, job.inventory, job.settings.seed, loaded, self._vectors, notes)
        schedule.write()
        run_dir.write_record(job.full_record())
        run_dir.state(StateFile.BEGINNING).remove()
        run_dir.state(StateFile.DATA_START).remove()

    def _check_can_replay(self, earlier: RunRecord) -> None:
        check_same_beginning(self._settings, earlier)
        if earlier.warm_start and not self._settings.warm_start:
            raise ConfigError(
                f"The run is rolled back to its beginning, which was from {earlier.warm_start[0]}. "
                "Set Trainer.warm_start to that again, or use --start_new_model."
            )

    def _check_warm_start(self, inventory: Inventory) -> None:
        if self._warm_start:
            specs = inventory.specs
            self._warm_start.confirm(specs, {spec.name for spec in specs if spec.keying})

    def _new_record(self, schema: Schema) -> RunRecord:
        settings, start = self._settings, self._settings.warm_start
        schema = dataclasses.replace(schema, revision=REVISION)
        if start and start.checkpoint:
            inventory = Inventory(settings.model, schema, settings.seed)
            names = [spec.name for spec in inventory.specs]
            self._warm_start = Match(start, names, open_warm_start(start.checkpoint))
            schema = inherit(schema, inventory, self._warm_start)
        schema = continued(schema, settings.train_data, settings.eval_data)
        began = start.descriptions() if start else []
        return RunRecord(schema=schema, seed=settings.seed, warm_start=began)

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


def check_same_beginning(settings: Settings, record: RunRecord) -> None:
    """Refuses another seed or warm start than a run began with."""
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
