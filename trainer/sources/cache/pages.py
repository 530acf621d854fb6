"""Reads items of a local file by position, through a cache of fixed size.

A memory map would be simpler, but its pages count towards a task's resident memory.
"""

import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

_READERS = 4
_PARALLEL_BYTES = 1 << 20
_BUFFERS_A_CALL = 512

Request = tuple[int, list[np.ndarray]]


class PagedFile:
    """A file of equal items, of which the `cached_pages` pages used last stay in memory."""

    def __init__(self, path: Path, item: np.dtype, page_items: int, cached_pages: int) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._item = item
        self._size = os.fstat(self._descriptor).st_size
        self._page_items = page_items
        self._page_bytes = page_items * item.itemsize
        pages = -(-self._size // self._page_bytes)
        slots = min(pages, cached_pages)
        self._memory = np.empty((slots * page_items, item.itemsize), np.uint8)
        self._slot_of_page = np.full(pages, -1, np.int32)
        self._page_in_slot = np.full(slots, -1, np.int64)
        self._last_use = np.zeros(slots, np.int64)
        self._clock = 0

    def take(self, items: np.ndarray) -> np.ndarray:
        """The items at these positions, in this order."""
        return np.frombuffer(self._take_bytes(items), self._item)

    def read_into(self, starts: np.ndarray, targets: Sequence[np.ndarray]) -> None:
        """Fills each target with the items from its start on, bypassing the cache."""
        self._read_all(
            [
                (int(start) * self._item.itemsize, [target.reshape(-1).view(np.uint8)])
                for start, target in zip(starts, targets, strict=True)
                if target.size
            ]
        )

    def _take_bytes(self, items: np.ndarray) -> np.ndarray:
        pages, within = np.divmod(items, self._page_items)
        slots = self._slot_of_page[pages]
        self._clock += 1
        self._last_use[slots[slots >= 0]] = self._clock
        if (slots < 0).any():
            needed = np.unique(pages)
            if len(needed) > len(self._page_in_slot):
                taken = np.empty((len(items), self._item.itemsize), np.uint8)
                low = pages < needed[len(needed) // 2]
                taken[low] = self._take_bytes(items[low])
                taken[~low] = self._take_bytes(items[~low])
                return taken
            self._load(needed[self._slot_of_page[needed] < 0])
            slots = self._slot_of_page[pages]
        return self._memory.take(slots.astype(np.int64) * self._page_items + within, axis=0)

    def _load(self, pages: np.ndarray) -> None:
        slots = np.argsort(self._last_use, kind="stable")[: len(pages)]
        evicted = self._page_in_slot[slots]
        self._slot_of_page[evicted[evicted >= 0]] = -1
        self._page_in_slot[slots] = -1
        memory = self._memory.reshape(-1, self._page_bytes)
        requests: list[Request] = []
        previous = -2
        for page, slot in zip(pages.tolist(), slots.tolist(), strict=True):
            offset = page * self._page_bytes
            if page != previous + 1 or len(requests[-1][1]) == _BUFFERS_A_CALL:
                requests.append((offset, []))
            requests[-1][1].append(memory[slot, : self._size - offset])
            previous = page
        self._read_all(requests)
        self._slot_of_page[pages] = slots
        self._page_in_slot[slots] = pages
        self._last_use[slots] = self._clock

    def _read_all(self, requests: list[Request]) -> None:
        if sum(len(b) for _, buffers in requests for b in buffers) < _PARALLEL_BYTES:
            self._read(requests)
            return
        with ThreadPoolExecutor(_READERS, "page-reader") as pool:
            list(pool.map(self._read, [requests[i::_READERS] for i in range(_READERS)]))

    def _read(self, requests: list[Request]) -> None:
        for offset, buffers in requests:
            if os.preadv(self._descriptor, buffers, offset) != sum(map(len, buffers)):  # type: ignore[arg-type]
                raise OSError(f"the cache file {self._path} was cut short")
