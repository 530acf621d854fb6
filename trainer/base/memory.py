"""Keeps a task from growing, though it builds a graph and a session after each fault."""

import ctypes
import gc
import os
import platform

from trainer.base.cpus import available_cpus

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8


def limit_arenas() -> None:
    """For a process of our own. glibc would spread short-lived threads over 8 heaps a CPU."""
    if _GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _GLIBC.mallopt(_M_ARENA_MAX, available_cpus())


def of_host() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def release() -> None:
    """A graph is full of cycles, and glibc keeps what has been freed."""
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
