"""Writes a checkpoint as a SavedModel, and prints its folder."""

from trainer.cli import assembly, flags

SHARED = (flags.TRAIN_DIR, flags.CHECKPOINT, *flags.GIN)


def run() -> None:
    print(assembly.from_run().export(flags.CHECKPOINT.value))
