"""The request by which `scale` tells a running `launch` how many workers to have."""

from trainer import storage
from trainer.coordination.heartbeat import period_secs, read_beat
from trainer.errors import ConfigError
from trainer.run.directory import RunDir
from trainer.storage import JsonFile

# A launcher does not look while it waits for some task to save and leave.
_PATIENCE_SECS = 15.0


def request_file(run_dir: RunDir) -> JsonFile:
    return JsonFile(run_dir.task_path("scale.request"))


def scale(run_dir: RunDir, workers: int) -> None:
    """Returns once the launcher has taken the request."""
    master, file = read_beat(run_dir, "worker-0"), request_file(run_dir)
    absent = ConfigError(
        f"No `launch` is running in {run_dir.path}. Give the --train_dir of one that is. On "
        "Kubernetes, resize the workers' Job instead."
    )
    if not master or master.ended_for_good or not storage.exists(run_dir.join("tasks.json")):
        raise absent
    if workers < master.terms.min_workers:
        raise ConfigError(
            f"Trainer.min_workers is {master.terms.min_workers}. Ask for at least that many."
        )
    has_servers = any(name.startswith("ps-") for name in master.terms.listed)
    if not has_servers and 1 in (workers, len(master.terms.listed)):
        raise ConfigError(
            "A job in one process cannot become a cluster while it runs, nor the reverse. Stop it, "
            f"and launch it again with --workers={workers}."
        )
    with storage.writing(run_dir.path):
        file.write(workers)
        looks = storage.pauses(_PATIENCE_SECS + period_secs(run_dir))
        if all(storage.exists(file.path) for _ in looks):
            file.remove()
            raise absent
