"""How a task gets memory, and gives it back: it builds a graph and a session after each fault."""

import ctypes
import gc
import os
import platform

from trainer.base.cpus import available_cpus

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8
# Otherwise oneDNN brings an allocator that keeps what is freed, and pays for untouched space.
_SYSTEM_ALLOCATOR = "TF_ONEDNN_USE_SYSTEM_ALLOCATOR"
_MODEST_BYTES = 256 << 20


def limit_arenas() -> None:
    """For a process of our own. glibc would spread short-lived threads over 8 heaps a CPU."""
    if _GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _GLIBC.mallopt(_M_ARENA_MAX, available_cpus())


def use_system_allocator() -> None:
    """Before TensorFlow's first tensor. It suits a ps, and slows convolutions by a seventh."""
    os.environ.setdefault(_SYSTEM_ALLOCATOR, "1")


def reservable() -> int:
    """The address space that a table may hold in reserve, in bytes."""
    if os.environ.get(_SYSTEM_ALLOCATOR, "").lower() not in ("1", "true"):
        return _MODEST_BYTES
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def release() -> None:
    """A graph is full of cycles, and glibc keeps what has been freed."""
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
