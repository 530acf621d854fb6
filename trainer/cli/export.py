"""Writes a checkpoint as a SavedModel, and prints its folder."""

from trainer.cli import flags, startup

SHARED = (flags.TRAIN_DIR, flags.CHECKPOINT, *flags.GIN)


def run() -> None:
    print(startup.trainer_from_run().export(flags.CHECKPOINT.value))
