"""Validates the cluster, config, devices, data, model and storage, and trains nothing."""

from trainer.cli import flags, startup

SHARED = flags.ONE_TASK


def run() -> None:
    trainer, config = startup.trainer_from_flags(flags.config_text())
    from trainer.cli.preflight import inspect

    for subject, finding in inspect(trainer.runner, config.operative, flags.START_NEW_MODEL.value):
        print(f"{subject:<9}{finding}", flush=True)
    print("Everything is in order.")
