"""Runs one task of the trainer's job for one call of `train`."""

import dataclasses
import os
from collections.abc import Callable, Mapping

from trainer.base.graphs import ConfigProto
from trainer.cluster.topology import Topology
from trainer.estimator.journal import Call
from trainer.estimator.model import BatchNumbers, ProgramOptimizer
from trainer.estimator.refusal import here, refusal
from trainer.estimator.training import STOPPER, Request, Training
from trainer.model import Model
from trainer.run.directory import RunDir
from trainer.run.settings import Invocation
from trainer.training import Trainer

# The fields of a RunConfig's session_config that still mean something.
_SESSION_FIELDS = (
    *("intra_op_parallelism_threads", "inter_op_parallelism_threads"),
    *("gpu_options", "device_count", "log_device_placement"),
)


def run_job(
    topology: Topology,
    settings: Mapping[str, object],
    request: Request,
    call: Call,
    run_dir: RunDir,
    training: Training | None,
    is_over: Callable[[], bool],
) -> None:
    """A ps has no `training`."""
    keywords = {"max_steps": call.goal, "hooks": [STOPPER], "towers": 1, "export": False}
    keywords |= {"keep_checkpoints": 2, "keep_restore_points": 0, **settings}
    if training and training.replicas:
        if settings.get("mode") == "async":
            raise refusal(here(), "SyncReplicasOptimizer in 'async'", "Leave Trainer.mode unset.")
        keywords["mode"] = settings.get("mode") or ("sync" if topology.ps else "allreduce")
    cluster = topology.jobs(with_evaluator=True) or None
    runner = Trainer(
        cluster,
        topology.task,
        run_dir.path,
        model=Model(),
        train_data=BatchNumbers(),
        optimizer=ProgramOptimizer(training.step.update) if training else None,
        **keywords,  # type: ignore[arg-type]
    ).runner
    _merge(request.estimator.config.session_config, runner.config)
    own = dataclasses.replace(runner.settings, serial=call.serial, seed=0)
    if training:
        runner.claim_devices(os.environ)
        model = training.open(runner.config, is_exact=runner.mode.is_exact)
        sharing = training.sharing
        own = dataclasses.replace(
            own, model=model, batch_size=sharing.batches, accumulation_steps=sharing.turns
        )
    runner = dataclasses.replace(runner, settings=own, extension=training)
    runner.run(Invocation(environ=os.environ, is_over=is_over))


def _merge(given: ConfigProto, config: ConfigProto) -> None:
    own = ConfigProto()
    own.CopyFrom(given)
    for field, _ in given.ListFields():
        if field.name not in _SESSION_FIELDS:
            own.ClearField(field.name)
    config.MergeFrom(own)
