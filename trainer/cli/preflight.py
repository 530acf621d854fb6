"""Everything that can be checked about a task without training, or touching its run."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.base.quiet import quiet_tensorflow
from trainer.checkpoints.catalog import Catalog
from trainer.cluster import server
from trainer.cluster.topology import TaskSpec, Topology
from trainer.coordination.exclusion import settle
from trainer.coordination.generation import Generation
from trainer.errors import DataError
from trainer.loop.session_hooks import SessionHooks
from trainer.pipeline.plan import Plan
from trainer.roles.part_discovery import PartDiscovery
from trainer.roles.part_schedule import PartSchedule
from trainer.roles.preparation import Preparation
from trainer.roles.task import TaskRunner
from trainer.run.data import NothingHeldOut
from trainer.run.job import Job
from trainer.run.parts import PartRecord
from trainer.sources.identity import Gone
from trainer.storage import mounts
from trainer.updates.modes import OneProcess


def inspect(
    runner: TaskRunner, check_bindings: Callable[[], object], starts_over: bool
) -> Iterator[tuple[str, str]]:
    """Yields a subject and a finding for each check that passes. The first to fail raises."""
    topology, settings, config = runner.topology, runner.settings, runner.config
    if topology.is_distributed and topology.task.type != "evaluator":
        server.check_port(topology)
    shape = f"{len(topology.workers)} training, {len(topology.ps)} ps, {settings.mode}"
    yield "cluster", f"{topology.name(topology.task)}; {shape}; the master is {topology.master}"
    towers = runner.claim_devices()
    threads = f"{config.intra_op_parallelism_threads} intra-op threads"
    yield "devices", f"{', '.join(tower.removeprefix('/device:') for tower in towers)}; {threads}"

    run_dir = runner.run_dir
    _check_writable(run_dir.path)
    settle(run_dir)
    record = None if starts_over else run_dir.record()
    with quiet_tensorflow():
        alone = Topology(None, TaskSpec("worker"))
        preparation = Preparation(alone, settings, towers, run_dir)
        if record and not run_dir.must_begin_again():
            preparation.resume(record, Catalog(run_dir.manifests()))
            preparation.find_change(_nothing_to_infer_from)
            yield from (("change", line) for line in _changes(preparation))
        else:
            preparation.begin(_wait_briefly, record)
        preparation.check_model(runner.mode)
        schedule, position = preparation.schedule, preparation.position
        plan = preparation.check_data()
        if plan:
            yield "data", _check_rows(schedule, schedule.parts[plan.origin.part])
            _check_graph(schedule, plan)
        else:
            yield "data", "nothing is left to train"
        yield "model", _describe_model(schedule.job)
        yield "batch", _describe_batch(runner, len(towers))
        check_bindings()
        yield "config", "every binding is used"
    steps = f"steps {position.step:,} to {plan.last_step if plan else position.step:,}"
    yield "storage", f"{run_dir.path} is writable; {steps}"


def _wait_briefly(discovery: PartDiscovery) -> None:
    if not discovery.source.unfinished():
        raise DataError("There is no training file yet. Check again once the first has come.")
    discovery.wait(lambda: None, lambda _: None)


def _nothing_to_infer_from() -> None:
    raise DataError("The model needs a column of the next file. Check again once that has come.")


def _changes(preparation: Preparation) -> list[str]:
    """What would change at once, and then the columns that would change later."""
    later = preparation.schedule.job.changed_columns.values()
    return [*preparation.change.lines, *(f"{line}; that waits for a later part" for line in later)]


def _check_rows(schedule: PartSchedule, part: PartRecord) -> str:
    data, settings, held_out = schedule.job.data, schedule.job.settings, "no"
    data.open(part).source.read(np.arange(min(part.rows, settings.batch_size)))
    if settings.eval_data is not None:
        with contextlib.suppress(NothingHeldOut, Gone):
            held_out = f"{data.evaluation(schedule.parts[: part.number + 1]).rows:,}"
    rows = f"{part.rows:,} training rows, {held_out} evaluation rows"
    which = schedule.describe(part.number)
    return f"{which}: {rows}" if which else rows


def _check_graph(schedule: PartSchedule, plan: Plan) -> None:
    part = schedule.parts[plan.origin.part]
    job, mode = schedule.job, OneProcess(schedule.job.topology)
    members = {str(job.topology.task): ""}
    generation = Generation(
        id=0, plan=plan, part=part, members=members, checkpoint_step=0, fingerprint=""
    )
    with tf.Graph().as_default():
        placement = mode.place(job.layout, generation, job.towers[0], reservable=0)
        SessionHooks(mode.build(job, generation, placement))


def _describe_model(job: Job) -> str:
    specs = job.inventory.specs
    embeddings = sum(spec.is_embedding for spec in specs)
    values = sum(math.prod(spec.shape) for spec in specs)
    return f"{len(specs)} variables, {embeddings} of them tables, with {values:,} values"


def _describe_batch(runner: TaskRunner, towers: int) -> str:
    """Batch statistics, and losses that couple a batch's rows, see one micro-batch at a time."""
    size, turns = runner.settings.batch_size, runner.settings.accumulation_steps
    micro_batches = runner.mode.workers_a_batch() * towers * turns
    return f"{size:,} rows an update; the model sees {-(-size // micro_batches):,} at a time"


def _check_writable(path: str) -> None:
    folder = path
    while storage.is_local(folder) and not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    with storage.writing(path):
        mounts.check(folder)
