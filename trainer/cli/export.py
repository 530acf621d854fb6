"""Writes a checkpoint as a SavedModel, and prints its folder."""

from absl import flags as absl_flags

from trainer.cli import flags, startup

SHARED = (flags.TRAIN_DIR, flags.CHECKPOINT, *flags.GIN)
FORCE = absl_flags.DEFINE_bool("force", False, "Publishes it even if it fails the export gate.")


def run() -> None:
    print(startup.trainer_from_run().export(flags.CHECKPOINT.value, force=FORCE.value))
