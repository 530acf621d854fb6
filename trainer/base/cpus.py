"""How many CPUs this process may use."""

import math
import os
import pathlib
from collections.abc import Iterator


def available_cpus(root: str = "/") -> int:
    """The CPUs this process may use: its affinity, capped by any cgroup's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cpus, *(max(math.ceil(quota), 1) for quota in _quotas(pathlib.Path(root)))])


def _quotas(root: pathlib.Path) -> Iterator[float]:
    def words(path: pathlib.Path) -> list[str]:
        try:
            return path.read_text().split()
        except OSError:
            return []

    # A limit may be set on any ancestor, and a container sees its own group as the root.
    own = [pathlib.Path(line.split(":")[-1]) for line in words(root / "proc/self/cgroup")]
    for group in {pathlib.Path("/"), *own, *(parent for path in own for parent in path.parents)}:
        relative = str(group).lstrip("/")
        v1, v2 = root / "sys/fs/cgroup/cpu" / relative, root / "sys/fs/cgroup" / relative
        limit = words(v2 / "cpu.max") or (
            words(v1 / "cpu.cfs_quota_us") + words(v1 / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and limit[0].isdecimal():
            yield int(limit[0]) / int(limit[1])
