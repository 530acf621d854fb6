"""Reads rows from all over a source, in bounded memory."""

from collections.abc import Iterator

import numpy as np

from trainer.sources.bound import BoundSource, Examples

_READ_BYTES = 8 << 20
_SHARDS = 4


def sample(source: BoundSource, most: int, *, thrifty: bool = False) -> Iterator[Examples]:
    """A `thrifty` one decodes only a few of the smallest shards."""
    among: int | np.ndarray = source.rows
    if thrifty and source.shards:
        edges = source.shards.index.edges
        smallest = np.argsort(np.diff(edges), kind="stable")[: max(len(edges) // 64, 2)]
        among = np.concatenate([np.arange(*edges[n : n + 2]) for n in smallest[:_SHARDS]])
    count = min(most, among if isinstance(among, int) else len(among))
    rows = np.random.default_rng(0).choice(among, count, replace=False)
    reads = min(-(-len(rows) * source.row_bytes // _READ_BYTES), len(rows))
    return map(source.read, np.array_split(np.sort(rows), reads))
