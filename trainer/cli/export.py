"""Writes a checkpoint as a SavedModel, and prints its folder."""

from trainer.cli import assembly, flags
from trainer.cluster.topology import TaskSpec

SHARED = (flags.TRAIN_DIR, flags.CHECKPOINT, *flags.GIN)


def run() -> None:
    print(assembly.from_run(TaskSpec("worker")).export(flags.CHECKPOINT.value))
