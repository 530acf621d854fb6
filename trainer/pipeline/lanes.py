"""An order in which each worker needs only its own share of the rows, a few shards at a time.

The rows are cut into lanes of equal length, and positions are dealt to the lanes in turn. A lane
goes through its shards one by one, shuffling each. Workers that share a batch take whole lanes, so
the batch is the same however many they are. Those that train whole batches each have a group of
lanes, and the groups take turns of one batch.

Sorted data must stay mixed, in a batch and in each worker's share of it. So a lane of several
shards is one stretch of the files, and a worker's lanes lie far apart. Shorter lanes would then
share most of their shards with other workers', so they lie side by side, and it is the shards that
are spread.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainer.base.hashing import scramble, stable_seed
from trainer.pipeline.order import Order, RowOrder
from trainer.pipeline.plan import Span
from trainer.sources.cache import directory
from trainer.sources.cache.index import Index
from trainer.sources.cache.rows import block_locality

MOST_GROUPS = 256
# More lanes mix sorted data better, and fewer have less to decode before the first step.
_LANES, _LEAST_LANES = 64, 16
_LEAST_SHARDS_A_GROUP = 4


class Lanes(NamedTuple):
    """How rows are dealt out: each of the `groups` has `width` lanes, and turns of `turn` rows."""

    width: int
    groups: int
    turn: int

    @classmethod
    def choose(cls, index: Index, readers: int, neighbours: int, batch_size: int) -> "Lanes":
        """Chooses lanes for `readers` of whole batches, of which `neighbours` share this host."""
        groups = max(min(readers, len(index.shards) // _LEAST_SHARDS_A_GROUP, MOST_GROUPS), 1)
        count = _LEAST_LANES if index.is_sampled else max(_LANES // groups, _LEAST_LANES)
        if not (index.is_sampled or cls(count, groups, 1).are_long_in(index)):
            # Most lanes then have one shard, and all of them are mixed all the time.
            count *= 4
        # Each lane has a shard that it reads, and one that is being decoded.
        need = 2 * np.diff(index.edges).max() * index.row_bytes * min(neighbours, groups)
        limit = directory.size_limit() or np.inf
        while count > 1 and min(count * need, index.edges[-1] * index.row_bytes * 1.1) > limit:
            count //= 2
        return cls(count, groups, batch_size if groups > 1 else 1)

    def are_long_in(self, index: Index) -> bool:
        """Returns whether each lane would go through several shards of this index."""
        return bool(index.edges[-1] >= 2 * np.diff(index.edges).max() * self.width * self.groups)

    @property
    def is_cramped(self) -> bool:
        """Whether the cache's limit has left too few lanes to mix sorted data."""
        return self.width < _LEAST_LANES


class _Route(NamedTuple):
    """A lane's way through one epoch: each visit's shard, first row, and first place."""

    shards: list[int]
    rows: list[int]
    places: np.ndarray


class LaneOrder(Order):
    """The order of a sharded source, which deals positions to lanes."""

    def __init__(self, index: Index, lanes: Lanes, seed: int) -> None:
        self.groups = lanes.groups
        self._edges, self._lanes, self._seed = index.edges, lanes, seed
        self._rows = int(index.edges[-1])
        self._blocks = block_locality(index.row_bytes, 1 / lanes.width)
        rounds, rest = divmod(self._rows, lanes.turn * lanes.groups)
        sizes = rounds * lanes.turn + np.clip(
            rest - np.arange(lanes.groups) * lanes.turn, 0, lanes.turn
        )
        # So that even a small batch has rows for every worker.
        self._dealt = _apart(lanes.width)
        lengths = (sizes[:, None] - np.argsort(self._dealt) + lanes.width - 1) // lanes.width
        self._lengths = lengths = lengths.ravel()
        places = np.arange(len(lengths)) if index.is_spread else _apart(len(lengths))
        self._starts = np.cumsum([0, *lengths[np.argsort(places)]])[places]
        self._begins_small = index.is_sampled
        self._route = functools.lru_cache(4 * lanes.width)(self._compute_route)
        self._shuffle = functools.lru_cache(3 * lanes.width)(self._compute_shuffle)

    def rows_of(self, positions: np.ndarray) -> np.ndarray:
        rows = np.empty_like(positions)
        for epoch, lane, chosen, places in self._by_lane(positions):
            route = self._route(epoch, lane)
            visits = np.searchsorted(route.places, places, side="right") - 1
            for visit in range(visits.min(), visits.max() + 1):
                here = visits == visit
                if here.any():
                    within = places[here] - route.places[visit]
                    shuffle = self._shuffle(epoch, lane, visit)
                    rows[chosen[here]] = route.rows[visit] + shuffle.rows_of(within)
        return rows

    def group_of(self, position: int) -> int:
        return position % self._rows // self._lanes.turn % self.groups

    def share(self, span: Span, rank: int, workers: int) -> tuple[int, np.ndarray]:
        """Gives each worker whole lanes. Where they do not go evenly, neighbours share one."""
        positions, count = np.arange(*span), self._lanes.width
        if workers == 1:
            return 0, positions
        laps, lanes = np.divmod(self._in_group(positions % self._rows)[1], count)
        ranks = (self._dealt[lanes] * workers + laps % workers) // count
        return int((ranks < rank).sum()), positions[ranks == rank]

    def shards_after(self, positions: np.ndarray, stop: int) -> list[int]:
        shards = []
        for epoch, lane, _, places in self._by_lane(positions):
            route = self._route(epoch, lane)
            later = route.shards[np.searchsorted(route.places, places.max(), side="right") :]
            if not later and (epoch + 1) * self._rows < stop:
                later = self._route(epoch + 1, lane).shards
            shards += later[:1]
        return shards

    def _in_group(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the group of each place in an epoch, and its place in that group."""
        turns, within = np.divmod(places, self._lanes.turn)
        rounds, groups = np.divmod(turns, self.groups)
        return groups, rounds * self._lanes.turn + within

    def _by_lane(self, positions: np.ndarray) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Yields each epoch and lane, which of the positions it has, and their places in it."""
        epochs, places = np.divmod(positions, self._rows)
        groups, places = self._in_group(places)
        places, lanes = np.divmod(places, self._lanes.width)
        total = len(self._starts)
        keys = epochs * total + groups * self._lanes.width + self._dealt[lanes]
        order = np.argsort(keys, kind="stable")
        turns = np.flatnonzero(np.diff(keys[order])) + 1
        for start, stop in itertools.pairwise([0, *turns.tolist(), len(order)]):
            chosen = order[start:stop]
            yield *divmod(int(keys[chosen[0]]), total), chosen, places[chosen]

    def _compute_route(self, epoch: int, lane: int) -> _Route:
        first, stop = self._starts[lane], self._starts[lane] + self._lengths[lane]
        edges = self._edges
        shards = np.arange(np.searchsorted(edges, first, "right") - 1, np.searchsorted(edges, stop))
        key = stable_seed(self._seed, f"epoch {epoch} lane {lane}")
        shards = shards[np.argsort(scramble(shards.astype(np.uint64), key))]
        if self._begins_small and not epoch:
            # Training begins once each lane has one shard decoded.
            shards = np.roll(shards, -int(np.diff(edges)[shards].argmin()))
        rows = np.maximum(edges[shards], first)
        sizes = np.minimum(edges[shards + 1], stop) - rows
        return _Route(shards.tolist(), rows.tolist(), np.cumsum([0, *sizes]))

    def _compute_shuffle(self, epoch: int, lane: int, visit: int) -> RowOrder:
        size = int(np.diff(self._route(epoch, lane).places)[visit])
        seed = stable_seed(self._seed, f"epoch {epoch} lane {lane} visit {visit}")
        return RowOrder(size, seed, self._blocks if self._blocks.block_rows > 1 else None)


def _apart(count: int) -> np.ndarray:
    """Returns range(count) with neighbours far apart: in the order of their bits reversed."""
    return np.argsort(np.argsort([f"{number:016b}"[::-1] for number in range(count)]))
