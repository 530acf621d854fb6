"""Prints an sbatch script with one step, whose tasks take their roles from Slurm's variables."""

import math
import re
import shlex

from trainer.cluster.discovery import SLURM_EVALUATOR_VARIABLE, SLURM_PS_VARIABLE
from trainer.cluster.restarts import LAUNCH_ID_VARIABLE, MAX_RESTARTS_VARIABLE
from trainer.errors import ConfigError
from trainer.launchers.deployment import KEEPER, Deployment, Resources


def render(deployment: Deployment) -> str:
    _check(deployment)
    job = deployment.job
    options = [
        f"--job-name={deployment.name}",
        f"--output={deployment.name}-%j.log",
        "--open-mode=append",
        "--requeue",
        f"--ntasks={len(job.tasks())}",
        *_resource_options(deployment),
    ]
    start = "srun --label --export=ALL --kill-on-bad-exit=1 --wait=0"
    # Some versions of srun do not inherit --cpus-per-task from sbatch.
    start += ' --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}"'
    program = " ".join(['"${PYTHON:-python}"', *KEEPER[1:]])
    lines = [
        "#!/bin/bash",
        "# Submit with `sbatch FILE`, from a folder that every node shares, with the trainer's",
        "# environment active or PYTHON set to its interpreter. Submit it again to resume.",
        *(f"#SBATCH {option}" for option in options),
        "",
        "# The first tasks are workers, the next are ps tasks, and the evaluator is last.",
        f"export {SLURM_PS_VARIABLE}={job.ps}",
        f"export {SLURM_EVALUATOR_VARIABLE}={int(job.evaluator)}",
        "unset TF_CONFIG",
        "# A requeued job keeps its id.",
        f'export {LAUNCH_ID_VARIABLE}="slurm-$SLURM_JOB_ID"',
        "# Slurm never restarts a single task, so the keeper does, on exit codes from 128.",
        f"export {MAX_RESTARTS_VARIABLE}={deployment.max_restarts}",
        *(f"export {name}={_quote(value)}" for name, value in deployment.options.env.items()),
        "",
        " \\\n    ".join([start, program, *map(_quote, job.shared_arguments())]),
    ]
    return "\n".join(lines) + "\n"


def _check(deployment: Deployment) -> None:
    deployment.options.refuse_kubernetes_only("Slurm")
    if deployment.metrics_port:
        raise ConfigError(
            "A Slurm step's tasks all get the same flags, and would clash on --metrics_port. Drop "
            "it, and use `status --json`."
        )
    if deployment.servers:
        raise ConfigError(
            "A Slurm job ends with its training, so it runs no server. Drop --serve, and run "
            "`python -m trainer serve` on a host that can read the --train_dir."
        )
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,199}", deployment.name):
        raise ConfigError(
            f"The name is {deployment.name!r}. It goes on #SBATCH lines and names the log, so "
            "give at most 200 letters, digits and . _ + -, starting with a letter or a digit."
        )
    if deployment.volumes or deployment.tensorboard:
        raise ConfigError(
            "A Slurm job uses the cluster's shared file system, and takes neither --volume nor "
            "--tensorboard. Drop the flag; `tensorboard --logdir` on a login node shows the run."
        )


def _resource_options(deployment: Deployment) -> list[str]:
    """Options that give each task the most that any role asks for: a step's tasks are all alike."""
    asked = [deployment.resources.get(role, Resources()) for role in deployment.job.roles()]
    cpus = math.ceil(max(resources.cpu for resources in asked))
    amounts = {
        "--cpus-per-task={}": cpus,
        "--mem-per-cpu={}M": math.ceil(max(r.memory_mib for r in asked) / (cpus or 1)),
        "--gpus-per-task={}": max(resources.gpu for resources in asked),
        "--tmp={}M": max(resources.disk_mib for resources in asked),
    }
    return [option.format(amount) for option, amount in amounts.items() if amount]


def _quote(argument: str) -> str:
    if argument.isprintable():
        return shlex.quote(argument)
    # sbatch refuses a script with a DOS line end, even inside quotes.
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in argument.encode()) + "'"
