"""Reads rows from all over a source, in bounded memory."""

from collections.abc import Iterator

import numpy as np

from trainer.sources.bound import BoundSource, Examples

_READ_BYTES = 8 << 20


def sample(source: BoundSource, most: int) -> Iterator[Examples]:
    rows = np.random.default_rng(0).choice(source.rows, min(most, source.rows), replace=False)
    reads = min(-(-len(rows) * source.row_bytes // _READ_BYTES), len(rows))
    return map(source.read, np.array_split(np.sort(rows), reads))
