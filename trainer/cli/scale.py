"""Changes the number of workers of a running `launch`."""

from trainer.cli import flags
from trainer.errors import ConfigError
from trainer.launchers import scaling
from trainer.run.directory import RunDir

SHARED = (flags.TRAIN_DIR, flags.WORKERS)


def run() -> None:
    if not flags.WORKERS.present:
        raise ConfigError("Give --workers: how many the job should have, the master included.")
    scaling.scale(RunDir(flags.train_dir()), flags.WORKERS.value)
    print(f"The job is going over to {flags.WORKERS.value} workers.")
