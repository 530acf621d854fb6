"""A job to launch, and the command line that every launcher gives its tasks."""

import dataclasses
from collections.abc import Callable, Sequence

from trainer.cluster.topology import TaskSpec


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
    # An Estimator program and its own arguments, in place of a gin config's model.
    program: Sequence[str] = ()

    def roles(self) -> dict[str, int]:
        """The number of tasks in each job that has any."""
        counts = {"worker": self.workers, "ps": self.ps, "evaluator": int(self.evaluator)}
        return {job: count for job, count in counts.items() if count}

    def tasks(self) -> list[TaskSpec]:
        """Every task, the master first."""
        tasks = []
        for job, count in self.roles().items():
            tasks += [TaskSpec(job, index) for index in range(count)]
        return tasks

    def task_arguments(
        self, job: str, index: int | str, address_of: Callable[[TaskSpec], str]
    ) -> list[str]:
        """One task's arguments. `address_of` gives each task's host:port."""
        return self.shared_arguments([f"--job={job}", f"--task={index}", *self.hosts(address_of)])

    def hosts(self, address_of: Callable[[TaskSpec], str]) -> list[str]:
        """The flags that list the cluster."""
        counts = {"worker": self.workers, "ps": self.ps}
        return [
            f"--{role}_hosts=" + ",".join(address_of(TaskSpec(role, n)) for n in range(count))
            for role, count in counts.items()
            if count
        ]

    def shared_arguments(self, own: Sequence[str] = ()) -> list[str]:
        """Every task's arguments, which suffice where the platform tells it its role and peers."""
        arguments = [*own, f"--train_dir={self.train_dir}"] if self.train_dir else [*own]
        arguments += [f"--gin_file={path}" for path in self.gin_files]
        arguments += [f"--gin_bindings={binding}" for binding in self.gin_bindings]
        if self.allow_hosts:
            arguments.append(f"--allow_hosts={self.allow_hosts}")
        if self.start_new_model:
            arguments.append("--start_new_model")
        if self.program:
            arguments += ["--evaluator"] if self.evaluator else []
            return ["estimator", *arguments, *self.program]
        return arguments
