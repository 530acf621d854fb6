"""Counts a task's starts that are killed before its first heartbeat, as for lack of memory."""

import contextlib
from collections.abc import Iterator, Mapping

from trainer.cluster.restarts import LAUNCH_ID_VARIABLE, MAX_RESTARTS_VARIABLE, check_restarts
from trainer.run.directory import RunDir
from trainer.storage import JsonFile


@contextlib.contextmanager
def counted(run_dir: RunDir, task: object, environ: Mapping[str, str]) -> Iterator[None]:
    """Counts a start while TensorFlow and the config load. Only a kill leaves the count behind."""
    limit, launch = environ.get(MAX_RESTARTS_VARIABLE), environ.get(LAUNCH_ID_VARIABLE, "")
    if not limit:
        yield
        return
    note = JsonFile(run_dir.task_path(f"{task}.starts"))
    try:
        count = 0
        # Storage that cannot be used is reported once the task joins its job.
        with contextlib.suppress(OSError):
            count = (note.read(patient=False) or {}).get(launch, 0)
            note.write({launch: count + 1}, durable=False)
        # One start more, in which a launcher may have the task tell the others that it gives up.
        check_restarts({MAX_RESTARTS_VARIABLE: limit}, task, count - 1)
        yield
    finally:
        with contextlib.suppress(OSError):
            note.remove()
