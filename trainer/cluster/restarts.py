"""What a platform tells a task about its launch and its restarts."""

from collections.abc import Mapping

from trainer.errors import TrainerError

# New for each submission, and the same across restarts.
LAUNCH_ID_VARIABLE = "TRAINER_LAUNCH_ID"
# How often the platform has restarted this task, and how often it may.
RESTARTS_VARIABLE = "TRAINER_RESTARTS"
MAX_RESTARTS_VARIABLE = "TRAINER_MAX_RESTARTS"
# From `launch`: how many workers were given this one's GPUs.
GPU_SHARERS_VARIABLE = "TRAINER_GPU_SHARERS"


def check_restarts(environ: Mapping[str, str], task: object) -> None:
    """Fails a task that has used up its restarts.

    A task that was killed cannot tell the others that it will not return. So a platform starts it
    once more, and this error ends the whole job.
    """
    restarts, limit = environ.get(RESTARTS_VARIABLE, ""), environ.get(MAX_RESTARTS_VARIABLE, "")
    if restarts.isdecimal() and limit.isdecimal() and int(restarts) > int(limit):
        raise TrainerError(
            f"Task {task} was killed or lost a peer {restarts} times, and may restart only "
            f"{limit} times. Its earlier logs hold the cause, which is often too little memory. "
            "Submit the job again to resume it."
        )
