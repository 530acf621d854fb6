"""Runs a peer's cluster as `trainer launch` does: forked after the imports, listed in tasks.json.

Forking changes what a process counts as resident, so memory compares only if both sides fork.
"""

import json
import multiprocessing
import multiprocessing.connection
import os
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.order import Order

WORKERS = 2
FIRST_PORT = 23000  # Every measurement has a network namespace to itself.

Cluster = dict[str, list[str]]
Task = Callable[[Order, Cluster, str, int], None]


def run_cluster(task: Task, order: Order, chief_trains: bool = True, **sizes: int) -> None:
    """Calls `task(order, cluster, job, index)` in a process each, until one of them ends.

    A chief that only coordinates is not listed, so its memory does not count as a worker's.
    """
    ports = iter(range(FIRST_PORT, FIRST_PORT + sum(sizes.values())))
    cluster = {job: [f"127.0.0.1:{next(ports)}" for _ in range(n)] for job, n in sizes.items()}

    def enter(job: str, index: int) -> None:
        place = {"cluster": cluster, "task": {"type": job, "index": index}}
        os.environ["TF_CONFIG"] = json.dumps(place)
        task(order, cluster, job, index)
        # An orderly exit would wait for the other tasks, which never stop by themselves.
        os._exit(0)

    processes, listed = [], []
    for job, size in sizes.items():
        for index in range(size):
            process = multiprocessing.get_context("fork").Process(target=enter, args=(job, index))
            process.start()
            processes.append(process)
            if chief_trains or job != "chief":
                listed.append({"job": job, "task": index, "pid": process.pid})
    Path(order.folder, "tasks.json").write_text(json.dumps(listed))
    multiprocessing.connection.wait([process.sentinel for process in processes])
    for process in processes:
        process.kill()
        process.join()
    sys.exit(0 if Path(order.folder, "result.json").exists() else 1)
