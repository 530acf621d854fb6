"""The one command line that every launcher gives a task."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobSpec:
    """What to train, where, and on how many tasks. Worker 0 is the master."""

    workers: int
    ps: int
    evaluator: bool
    train_dir: str
    gin_files: Sequence[str] = ()
    gin_bindings: Sequence[str] = ()
    start_new_model: bool = False
    allow_hosts: str = ""

    def roles(self) -> dict[str, int]:
        """The number of tasks in each job that has any."""
        counts = {"worker": self.workers, "ps": self.ps, "evaluator": int(self.evaluator)}
        return {job: count for job, count in counts.items() if count}


def task_arguments(
    spec: JobSpec, job: str, index: str, worker_hosts: Sequence[str], ps_hosts: Sequence[str]
) -> list[str]:
    """The arguments that follow `python -m trainer` for one task."""
    arguments = [f"--job={job}", f"--task={index}", f"--worker_hosts={','.join(worker_hosts)}"]
    if ps_hosts:
        arguments.append(f"--ps_hosts={','.join(ps_hosts)}")
    return arguments + job_arguments(spec)


def job_arguments(spec: JobSpec) -> list[str]:
    """A task's arguments where the platform tells it its role and its peers."""
    arguments = [f"--train_dir={spec.train_dir}"]
    arguments += [f"--gin_file={path}" for path in spec.gin_files]
    arguments += [f"--gin_bindings={binding}" for binding in spec.gin_bindings]
    if spec.allow_hosts:
        arguments.append(f"--allow_hosts={spec.allow_hosts}")
    if spec.start_new_model:
        arguments.append("--start_new_model")
    return arguments
