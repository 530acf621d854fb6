"""Which row comes at each position of the endless stream of epochs.

The order is arithmetic on the seed, so it needs no saved state and little memory. A run's saved
position depends on it: changing any result here changes the run directory's format.
"""

import abc
import functools
import itertools
import math

import numpy as np

from trainer.base.hashing import scramble, stable_seed
from trainer.pipeline.plan import Span, share
from trainer.sources.base import Locality

_PAGE = 1 << 16
# Steps of these fractions around a circle stay evenly spread, however few are taken.
_STRIDES = ((math.sqrt(5) - 1) / 2, math.sqrt(2) - 1, math.sqrt(3) - 1, (math.sqrt(13) - 3) / 2)


class Order(abc.ABC):
    """Maps positions to rows. Position `p` is in epoch `p // rows`, which holds each row once.

    Each of its `groups` has rows of its own, so workers that keep to one read only those.
    """

    groups = 1

    @abc.abstractmethod
    def rows_of(self, positions: np.ndarray) -> np.ndarray:
        """Returns the row at each position."""

    def group_of(self, position: int) -> int:
        return 0

    def share(self, span: Span, rank: int, workers: int) -> tuple[int, np.ndarray]:
        """Returns how many of a batch's positions earlier workers have, and this worker's."""
        first, last = share(span[1] - span[0], rank, workers)
        return first, np.arange(span[0] + first, span[0] + last)

    def shards_after(self, positions: np.ndarray, stop: int) -> list[int]:
        """Returns the shards that a reader of these positions needs next, on its way to `stop`."""
        return []


class RowOrder(Order):
    """Shuffles each epoch anew: fully, or by blocks if the source has a `locality`."""

    def __init__(self, rows: int, seed: int, locality: Locality | None = None) -> None:
        self._rows = rows
        self._seed = seed
        self._locality = locality
        self._page = functools.lru_cache(maxsize=4)(self._compute_page)

    def rows_of(self, positions: np.ndarray) -> np.ndarray:
        epochs, places = np.divmod(positions, self._rows)
        pages, offsets = np.divmod(places, _PAGE)
        turns = np.flatnonzero(np.diff(epochs) | np.diff(pages)) + 1
        runs = itertools.pairwise([0, *turns.tolist(), len(positions)])
        return np.concatenate(
            [self._page(int(epochs[a]), int(pages[a]))[offsets[a:b]] for a, b in runs]
        )

    def _compute_page(self, epoch: int, page: int) -> np.ndarray:
        places = np.arange(page * _PAGE, min((page + 1) * _PAGE, self._rows), dtype=np.int64)
        if self._locality is None:
            return _permute(places, self._rows, stable_seed(self._seed, f"epoch {epoch}"))
        if not self._locality.shuffle:
            return places
        return self._by_blocks(places, epoch, self._locality)

    def _by_blocks(self, places: np.ndarray, epoch: int, locality: Locality) -> np.ndarray:
        size = locality.block_rows
        blocks = -(-self._rows // size)
        windows = -(-blocks // locality.window_blocks)
        edges = np.minimum(np.arange(windows + 1) * blocks // windows * size, self._rows)
        window_of = np.searchsorted(edges, places, side="right") - 1
        shuffled = np.empty_like(places)
        for window in np.unique(window_of):
            start, stop = int(edges[window]), int(edges[window + 1])
            inside = window_of == window
            key = stable_seed(self._seed, f"epoch {epoch} window {window}")
            shuffled[inside] = start + _permute(places[inside] - start, stop - start, key)
        # Only whole blocks move; a short last block stays in the last window.
        whole = max(self._rows // size, 1)
        key = stable_seed(self._seed, f"epoch {epoch} blocks")
        stride = max(round(whole * _STRIDES[key % len(_STRIDES)]), 1)
        while math.gcd(stride, whole) > 1:
            stride += 1
        slot, offset = np.divmod(shuffled, size)
        return np.where(slot < whole, (slot * stride + key) % whole, slot) * size + offset


def _permute(places: np.ndarray, size: int, key: int) -> np.ndarray:
    """Returns where a keyed permutation of range(size) sends `places`."""
    if size <= _PAGE:
        return np.argsort(scramble(np.arange(size, dtype=np.uint64), key))[places]
    # A Feistel network permutes a power of four; results past `size` go through it again.
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    result = places.astype(np.uint64)
    pending = np.arange(len(places))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        for turn in range(4):
            left, right = right, left ^ (scramble(right, 4 * key + turn) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= size]
    return result.astype(np.int64)
