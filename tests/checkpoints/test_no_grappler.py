"""Saving and restoring wait for no Grappler pass, by Grappler's own log."""

import os
import subprocess
import sys
import tempfile

import pytest

import trainer
from tests.support import harness, jobs, keyed_job
from trainer.base.calls import finish_graph, open_session
from trainer.checkpoints import bundle
from trainer.checkpoints.catalog import Catalog
from trainer.cluster.topology import Topology
from trainer.coordination.generation import Generation
from trainer.pipeline.plan import Position
from trainer.roles.preparation import Preparation
from trainer.roles.runtime import Runtime
from trainer.variables.initial import write_initial

A_PASS, SAVED = "Optimize GrapplerItem", "saved and restored"
CPU = "/device:CPU:0"


def save_restore_and_run(folder, **settings):
    """Does what a master does, with the model in the graph, and runs another op only afterwards."""
    task = trainer.TaskSpec("worker")
    runner = trainer.Trainer(None, task, folder, delta_secs=1, **settings).runner
    runtime = Runtime(runner.mode, runner.config, "", CPU, [CPU])
    preparation = Preparation(Topology(None, task), runner.settings, [CPU], runner.run_dir)
    preparation.begin(wait=None)
    job, plan = preparation.schedule.job, preparation.check_data()
    catalog = Catalog(runner.run_dir.manifests())
    print("begun", file=sys.stderr)
    write_initial(catalog, job.inventory, 0, None, {}, job.layout.notes({}))
    part = preparation.schedule.parts[0]
    generation = Generation(
        id=1, plan=plan, part=part, members={"worker-0": ""}, checkpoint_step=0, fingerprint=""
    )
    with runtime.graph(0):
        placement = runtime.place(job.layout, generation, 0)
        session = open_session("", runner.config)
        updates = runner.mode.build(job, generation, placement)
        queue_size = updates.feeder.input.queue.size()
        finish_graph(session)
    chain = catalog.require_newest()
    for step, since in ((1, None), (2, 1)):
        placement.restore(session, chain)
        placement.snapshot.take()
        with bundle.draft(folder) as draft:
            placement.snapshot.write(draft, step, since)
            if since:
                chain = catalog.publish_delta(draft, Position(step), chain)
            else:
                chain = catalog.publish(draft, Position(step), keep=1)
    placement.restore(session, chain)
    print(SAVED, file=sys.stderr)
    session.run(queue_size)


@pytest.mark.slow
def test_grappler_runs_only_for_what_is_not_a_checkpoint():
    environment = os.environ | {"TF_CPP_VMODULE": "meta_optimizer=3", "TF_CPP_MIN_LOG_LEVEL": "0"}
    log = subprocess.run(
        [sys.executable, "-m", __name__],
        cwd=harness.ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=True,
    ).stderr
    models = [each.partition(SAVED) for each in log.split("begun")[1:]]
    assert len(models) == 2
    for saving, _, afterwards in models:
        assert A_PASS not in saving and A_PASS in afterwards


if __name__ == "__main__":
    for model, data in ((jobs.Laden(), jobs.Rows()), (keyed_job.Learner(), keyed_job.Drift())):
        with tempfile.TemporaryDirectory() as run:
            save_restore_and_run(run, model=model, train_data=data)
