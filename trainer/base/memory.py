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
    """Holds glibc to one heap a CPU. It would spread short-lived threads over 8 for each."""
    if _GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _GLIBC.mallopt(_M_ARENA_MAX, available_cpus())


def use_system_allocator() -> None:
    """Has oneDNN use malloc, if called before TensorFlow makes its first tensor.

    That suits a ps and a server, but slows convolutions by a seventh.
    """
    os.environ.setdefault(_SYSTEM_ALLOCATOR, "1")


def reservable() -> int:
    """The address space that a table may hold in reserve, in bytes."""
    if os.environ.get(_SYSTEM_ALLOCATOR, "").lower() not in ("1", "true"):
        return _MODEST_BYTES
    return physical()


def physical() -> int:
    """The bytes of memory that the machine has."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """Exempts the objects that exist by the end of the block from garbage collection for good.

    It is for large imports, whose objects Python would otherwise search again and again.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def release() -> None:
    """Frees discarded graphs, which are full of cycles, and returns their memory to the system."""
    gc.collect()
    trim()


def trim() -> None:
    """Returns to the system what glibc keeps after it has been freed."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def use_huge_pages() -> None:
    """Moves this process's large tables to huge pages, where their rows are quicker to reach.

    TensorFlow does not say where a tensor is, so this takes every private region of that size.
    """
    if _GLIBC:
        threading.Thread(target=_advise_huge, args=[_GLIBC], name="pages", daemon=True).start()


def _advise_huge(glibc: ctypes.CDLL) -> None:
    regions = re.findall(
        r"^(\w+)-(\w+) rw-p 0+ 00:00 0 *$", Path("/proc/self/maps").read_text(), re.M
    )
    for first, end in regions:
        start, size = int(first, 16), int(end, 16) - int(first, 16)
        if size > _HUGE_BYTES:
            for advice in (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE):
                glibc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
