"""Rows that are decoded a shard at a time, when they are read or shortly before."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from trainer.errors import DataError
from trainer.schema import Feature
from trainer.sources.cache.index import Index
from trainer.sources.cache.rows import RowCache, open_row_cache
from trainer.sources.chunks import Chunk, Decode, Notes, concatenate_padded
from trainer.sources.files import File, Span


class ShardedRows:
    """Reads like a RowCache, but caches each shard of an index apart.

    `name` stands for all that the rows depend on.
    """

    def __init__(
        self,
        name: str,
        index: Index,
        units: Sequence[Sequence[File]],
        columns: Mapping[str, Feature],
        decode: Decode,
    ) -> None:
        self.index = index
        self.notes: Notes = dict(index.notes)
        self.longest = index.longest
        self._name, self._units, self._columns, self._decode = name, units, columns, decode
        self._open: dict[int, RowCache] = {}
        self._lanes = self._groups = 1
        self._queue: collections.deque[int] = collections.deque()
        self._asked: set[int] = set()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return int(self.index.edges[-1])

    def arrange(self, index: Index, lanes: int, groups: int) -> None:
        """Sets the order before any read: rows will come from `lanes` places of one group."""
        self.index, self._lanes, self._groups = index, lanes, groups

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        edges, indices = self.index.edges, np.asarray(indices, np.int64)
        order = np.argsort(indices)
        ordered = indices[order]
        cuts = np.searchsorted(ordered, edges)
        if cuts[-1] - cuts[0] < len(indices):
            raise IndexError(f"there are only {len(self)} rows")
        needed = np.flatnonzero(np.diff(cuts)).tolist()
        chunks = []
        if len({*self._open, *needed}) > self._lanes:
            self._open = {shard: self._open[shard] for shard in needed if shard in self._open}
        for shard in needed:
            if shard not in self._open:
                # One that is open cannot be removed to make room.
                if len(self._open) >= 2 * self._lanes:
                    del self._open[min(self._open)]
                self._open[shard] = self._open_shard(shard)
                self._asked.discard(shard)
            chunks.append(
                self._open[shard].read(ordered[cuts[shard] : cuts[shard + 1]] - edges[shard])
            )
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return {name: values[back] for name, values in concatenate_padded(chunks).items()}

    def prepare(self, shards: Iterable[int]) -> None:
        """Decodes these shards in the background, if there is room."""
        with self._lock:
            is_idle = not self._queue
            fresh = [
                s for s in dict.fromkeys(shards) if s not in self._asked and s not in self._open
            ]
            self._queue += fresh
            self._asked.update(fresh)
            if is_idle and fresh:
                threading.Thread(target=self._work_ahead, name="decoder").start()

    def _work_ahead(self) -> None:
        while threading.main_thread().is_alive():
            # Whatever is wrong, the read that needs the shard will say.
            with contextlib.suppress(Exception):
                if self._queue[0] in self._asked:
                    self._open_shard(self._queue[0])
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    return

    def spans(self, shard: int) -> list[File]:
        """The stretches of files that hold a shard's rows, in their order."""
        index, files = self.index, []
        for number in index.shards[shard]:
            piece = index.pieces[number]
            span = Span(piece.start, index.stop(number), piece.position)
            dialect = tuple(index.dialects.get(str(piece.unit), {}).items())
            unit = self._units[piece.unit]
            files += [dataclasses.replace(file, span=span, dialect=dialect) for file in unit]
        return files

    def _open_shard(self, shard: int) -> RowCache:
        """Returns a shard's rows, decoding them unless this host has them."""
        pieces = [self.index.pieces[number] for number in self.index.shards[shard]]
        rows, files = sum(piece.rows for piece in pieces), self.spans(shard)

        def decode(notes: Notes) -> Iterator[Chunk]:
            return (located.chunk for located in self._decode(files, notes))

        share = min(1 / self._lanes + rows * self._groups / len(self), 1)
        opened = open_row_cache([self._name, pieces], self._columns, decode, share)
        if len(opened) != rows:
            raise DataError(
                f"{files[0].path} or a file beside it gives other rows than when the run took it. "
                "Restore the files and the source's settings, or use another --train_dir."
            )
        return opened
