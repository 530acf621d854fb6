"""How a task gets memory, and gives it back: it builds a graph and a session after each fault."""

import contextlib
import ctypes
import functools
import gc
import mmap
import os
import platform
import re
import resource
import threading
from collections.abc import Iterator
from pathlib import Path

from trainer.base.cpus import available_cpus

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
# A thread's heap has 64 MB, and is given up whenever it is empty, unless that much is to be kept.
_LARGEST_KEPT_BYTES, _HEAP_BYTES, _KEPT_BYTES = 32 << 20, 64 << 20, 256 << 20
# Otherwise oneDNN brings an allocator that keeps what is freed, and pays for untouched space.
_SYSTEM_ALLOCATOR = "TF_ONEDNN_USE_SYSTEM_ALLOCATOR"
_MODEST_BYTES = 256 << 20
_HUGE_BYTES, _MADV_COLLAPSE = 64 << 20, 25


def limit_arenas() -> None:
    """Holds glibc to one heap a CPU. It would spread short-lived threads over 8 for each."""
    if _GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _GLIBC.mallopt(_M_ARENA_MAX, available_cpus())


def use_system_allocator() -> None:
    """Has TensorFlow use malloc, if it has yet to make its first tensor."""
    os.environ.setdefault(_SYSTEM_ALLOCATOR, "1")


def keep_freed_tensors() -> None:
    """Has malloc keep what one step frees for the next. New pages would cost a CNN a seventh."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        _GLIBC.mallopt(_M_TOP_PAD, _HEAP_BYTES)


def reservable() -> int:
    """The address space that a table may hold in reserve, in bytes."""
    is_free = _GLIBC and not _is_address_space_limited() and _tensors_use_malloc(_GLIBC)
    return physical() if is_free else _MODEST_BYTES


def _is_address_space_limited() -> bool:
    is_strict = Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    return is_strict or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


@functools.cache
def _tensors_use_malloc(glibc: ctypes.CDLL) -> bool:
    """Whether a large tensor's pages are unmapped once it is freed. It opens no device."""
    import tensorflow as tf

    library = ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"))
    library.TF_AllocateTensor.restype = library.TF_TensorData.restype = ctypes.c_void_p
    size = 2 * _KEPT_BYTES
    shape, length = ctypes.byref(ctypes.c_int64(size)), ctypes.c_size_t(size)
    tensor = ctypes.c_void_p(library.TF_AllocateTensor(tf.uint8.as_datatype_enum, shape, 1, length))
    page = library.TF_TensorData(tensor) // mmap.PAGESIZE * mmap.PAGESIZE
    library.TF_DeleteTensor(tensor)
    return bool(glibc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(size), mmap.MADV_NORMAL))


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
