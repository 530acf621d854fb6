"""Runs a cluster on this machine, and restarts tasks that die."""

import importlib

from trainer import cli
from trainer.base.quiet import import_tensorflow
from trainer.cli import flags
from trainer.launchers.children import Main
from trainer.run.directory import RunDir

SHARED = (*flags.WHOLE_JOB, flags.METRICS_PORT)


def run() -> int:
    from trainer.launchers.local import LocalCluster

    spec = flags.job_spec(flags.train_dir())
    flags.serve_metrics(spec.train_dir)
    return LocalCluster(spec, flags.MAX_RESTARTS.value, _load_main, RunDir(spec.train_dir)).run()


def _load_main() -> Main:
    """Imports what every task needs, so that those forked from this process need not."""
    import_tensorflow()
    importlib.import_module("trainer.training")
    importlib.import_module("trainer.config.loading")
    return cli.main
