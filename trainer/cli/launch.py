"""Runs a cluster on this machine, and restarts tasks that die."""

from trainer.cli import flags
from trainer.launchers.local import LocalCluster

SHARED = flags.WHOLE_JOB


def run() -> int:
    return LocalCluster(flags.job_spec(), flags.MAX_RESTARTS.value).run()
