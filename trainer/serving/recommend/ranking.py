"""Exact top-K search by dot product, a block of items at a time."""

from typing import NamedTuple

import numpy as np

from trainer.errors import DataError

USUAL_TOP, MOST_TOP = 20, 10_000
_BLOCK_SCORES = 1 << 22


class Pairs(NamedTuple):
    """Queries and items, each by its number."""

    queries: np.ndarray
    items: np.ndarray


class Ranking(NamedTuple):
    """For each query, its best items first. One that has too few ends in items of -1."""

    items: np.ndarray
    scores: np.ndarray


def top_items(queries: np.ndarray, vectors: np.ndarray, top: int, excluded: Pairs) -> Ranking:
    """Ranks the items that have these `vectors`. Of two with equal scores, the earlier wins."""
    if not np.isfinite(queries).all():
        raise DataError("The model gives a query a vector that is not finite. Check its values.")
    count, top = len(queries), min(top, len(vectors))
    best = Ranking(np.full((count, top), -1), np.full((count, top), -np.inf, np.float32))
    order, size = np.argsort(excluded.items), max(_BLOCK_SCORES // count, 1)
    barred = Pairs(excluded.queries[order], excluded.items[order])
    for start in range(0, len(vectors), size):
        scores = queries @ vectors[start : start + size].T
        inside = slice(*np.searchsorted(barred.items, [start, start + size]))
        scores[barred.queries[inside], barred.items[inside] - start] = -np.inf
        is_better = scores > best.scores[:, -1:]
        if np.count_nonzero(is_better) > 4 * best.items.size:
            is_better &= scores >= np.partition(scores, -top, 1)[:, -top, None]
        rows, items = np.nonzero(is_better)
        best = _merged(best, Pairs(rows, items + start), scores[rows, items])
    return best


def _merged(best: Ranking, more: Pairs, scores: np.ndarray) -> Ranking:
    count, top = best.items.shape
    rows = np.concatenate([np.arange(count).repeat(top), more.queries])
    items = np.concatenate([best.items.ravel(), more.items])
    scores = np.concatenate([best.scores.ravel(), scores])
    order = np.lexsort((-scores, rows))
    kept = order[np.searchsorted(rows[order], np.arange(count))[:, None] + np.arange(top)]
    return Ranking(items[kept], scores[kept])
