"""How a task gets memory, and gives it back: it builds a graph and a session after each fault."""

import contextlib
import ctypes
import gc
import mmap
import os
import platform
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from trainer.base.cpus import available_cpus

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8
# Otherwise oneDNN brings an allocator that keeps what is freed, and pays for untouched space.
_SYSTEM_ALLOCATOR = "TF_ONEDNN_USE_SYSTEM_ALLOCATOR"
_MODEST_BYTES = 256 << 20
_HUGE_BYTES, _MADV_COLLAPSE = 64 << 20, 25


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


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """For imports in a process of our own. Python would search their objects again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def release() -> None:
    """A graph is full of cycles."""
    gc.collect()
    trim()


def trim() -> None:
    """glibc keeps what has been freed, such as a snapshot's copies."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def use_huge_pages() -> None:
    """For the large tables that this process holds, whose rows are otherwise slow to reach.

    TensorFlow does not say where a tensor is, so this takes every private region of that size.
    """
    if _GLIBC:
        threading.Thread(target=_advise_huge, args=[_GLIBC], name="pages", daemon=True).start()


def _advise_huge(glibc: ctypes.CDLL) -> None:
    regions = re.findall(
        r"^(\w+)-(\w+) rw-p 0+ 00:00 0 *$", Path("/proc/self/maps").read_text(), re.M
    )
    for start, stop in ((int(start, 16), int(stop, 16)) for start, stop in regions):
        for advice in (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE) if stop - start > _HUGE_BYTES else ():
            glibc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)
