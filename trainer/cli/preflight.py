"""Everything that can be checked about a task without training, or touching its run."""

import math
import os
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from trainer.base import mounts, storage
from trainer.base.quiet import quiet_tensorflow
from trainer.checkpoints.catalog import Catalog
from trainer.cluster import server
from trainer.cluster.topology import TaskSpec, Topology
from trainer.coordination.generation import Generation
from trainer.evaluation.data import evaluation_source
from trainer.loop.session_hooks import SessionHooks
from trainer.pipeline.plan import Plan, Position
from trainer.roles.preparation import check_ahead, new_job, resume_job
from trainer.roles.task import TaskRunner
from trainer.run.job import Job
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
    record = None if starts_over else run_dir.record()
    with quiet_tensorflow():
        alone = Topology(None, TaskSpec("worker"))
        if record:
            job = resume_job(alone, settings, towers, record)
        else:
            job, _ = new_job(alone, settings, towers, config)
        check_ahead(job, runner.mode)
        job.source.read(np.arange(min(job.rows, settings.batch_size)))
        held_out = "no"
        if settings.eval_data is not None:
            held_out = f"{evaluation_source(settings, job.record).rows:,}"
        yield "data", f"{job.rows:,} training rows, {held_out} evaluation rows"
        yield "model", _check_model(job)
        yield "batch", _describe_batch(runner, len(towers))
        check_bindings()
        yield "config", "every binding is used"
        position = Position()
        if record:
            checkpoint = Catalog(run_dir.path, config).require_newest()
            checkpoint.check_fits(job.inventory.specs)
            position = checkpoint.position
    plan = Plan(position, job.rows, settings.batch_size, settings.goal)
    yield "storage", f"{run_dir.path} is writable; steps {position.step:,} to {plan.last_step:,}"


def _check_model(job: Job) -> str:
    plan = Plan(Position(), job.rows, job.settings.batch_size, job.settings.goal)
    generation = Generation(
        id=0, ancestors=(), plan=plan, members={}, checkpoint_step=0, fingerprint=""
    )
    with tf.Graph().as_default():
        SessionHooks(OneProcess(job.topology).build(job, generation))
    specs = job.inventory.specs
    embeddings = sum(spec.is_embedding for spec in specs)
    values = sum(math.prod(spec.shape) for spec in specs)
    return f"{len(specs)} variables, {embeddings} of them tables, with {values:,} values"


def _describe_batch(runner: TaskRunner, towers: int) -> str:
    """Batch statistics, and losses that couple a batch's rows, see one part at a time."""
    size, turns = runner.settings.batch_size, runner.settings.accumulation_steps
    parts = runner.mode.workers_a_batch() * towers * turns
    return f"{size:,} rows an update; the model sees {-(-size // parts):,} at a time"


def _check_writable(path: str) -> None:
    folder = path
    while storage.is_local(folder) and not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    with storage.writing(path):
        mounts.check(folder)
