"""The environment variables in which a launcher tells a task about its launch and its restarts."""

import pathlib
from collections.abc import Mapping

from trainer.errors import ConfigError, TrainerError

# New for each submission, and the same across restarts.
LAUNCH_ID_VARIABLE = "TRAINER_LAUNCH_ID"
# Restarts in a row that the task could not count for itself, and how many in a row may bring no
# progress.
RESTARTS_VARIABLE = "TRAINER_RESTARTS"
MAX_RESTARTS_VARIABLE = "TRAINER_MAX_RESTARTS"
# From the keeper: a file that the task removes once it has counted its own start.
UNCOUNTED_VARIABLE = "TRAINER_UNCOUNTED"
# From a manifest: how long the platform may take to replace a task that it has lost.
REPLACEMENT_SECS_VARIABLE = "TRAINER_REPLACEMENT_SECS"
# From `launch`: how many workers were given this one's GPUs.
GPU_SHARERS_VARIABLE = "TRAINER_GPU_SHARERS"
# From `estimator --workers`: a folder in which each task names the model_dir that it has come to.
ARRIVALS_VARIABLE = "TRAINER_ARRIVALS"


def replacement_secs(environ: Mapping[str, str]) -> int:
    """How long the platform may keep a lost peer from even starting."""
    text = environ.get(REPLACEMENT_SECS_VARIABLE, "0")
    if not text.isdecimal():
        raise ConfigError(f"{REPLACEMENT_SECS_VARIABLE} is {text!r}. Give whole seconds.")
    return int(text)


def check_restarts(environ: Mapping[str, str], task: object, counted: int = 0) -> None:
    """Fails a task that has used up its restarts.

    A task that was killed cannot tell the others that it will not return. So a platform starts it
    once more, and this error ends the whole job.
    """
    if environ.get(UNCOUNTED_VARIABLE):
        pathlib.Path(environ[UNCOUNTED_VARIABLE]).unlink(missing_ok=True)
    told, limit = environ.get(RESTARTS_VARIABLE, ""), environ.get(MAX_RESTARTS_VARIABLE, "")
    restarts = max(counted, int(told) if told.isdecimal() else 0)
    if limit.isdecimal() and restarts > int(limit):
        raise TrainerError(
            f"Task {task} was killed or lost a peer {restarts} times with no progress between, and "
            f"may restart only {limit} times. Its earlier logs hold the cause, which is often too "
            "little memory. Submit the job again to resume it."
        )
