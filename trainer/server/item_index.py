"""An approximate search of many items' vectors, which is tuned on the queries that really come."""

import math
import threading

import faiss
import numpy as np

from trainer.serving.recommend.ranking import USUAL_TOP

_TARGET_RECALL = 0.98
# With fewer queries to go by, every list is searched.
_LEAST_QUERIES, _MOST_QUERIES = 32, 256
_TRAINING_ITEMS_A_LIST = 40
# An index may be of an earlier step, so it gives this many times the items that are wanted.
_MARGIN = 2


class RecentQueries:
    """The vectors of the latest distinct queries. `seen` counts those that were new."""

    def __init__(self) -> None:
        self.seen = 0
        self._vectors: dict[bytes, np.ndarray] = {}
        self._lock = threading.Lock()

    def add(self, queries: np.ndarray) -> None:
        with self._lock:
            for query in queries[np.isfinite(queries).all(1)][-_MOST_QUERIES:]:
                if query.tobytes() not in self._vectors:
                    self._vectors[query.tobytes()] = query.copy()
                    self.seen += 1
            while len(self._vectors) > _MOST_QUERIES:
                del self._vectors[next(iter(self._vectors))]

    def all(self) -> np.ndarray:
        with self._lock:
            return np.array(list(self._vectors.values()))


class ItemIndex:
    """Clusters the `vectors` of a `step` into lists, and searches the lists nearest to a query."""

    def __init__(self, vectors: np.ndarray, step: int | None) -> None:
        count, width = vectors.shape
        self.step = step
        self._probes = self._lists = math.isqrt(count) // 2
        self._index = faiss.index_factory(
            width, f"IVF{self._lists},Flat", faiss.METRIC_INNER_PRODUCT
        )
        self._index.train(vectors[:: max(count // (self._lists * _TRAINING_ITEMS_A_LIST), 1)])
        self._index.add(vectors)

    def candidates(self, queries: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        """For each query, the numbers of the items that may be among its best so many."""
        found = []
        counts = np.minimum(_MARGIN * counts, self._index.ntotal)
        for query, count in zip(queries, counts, strict=True):
            items = self._search(query[None], count, self._probes)[1][0]
            if items[-1] < 0:
                items = self._search(query[None], count, self._lists)[1][0]
            found.append(np.maximum(items, 0))
        return found

    def exact(self, queries: np.ndarray) -> np.ndarray:
        """The best 20 items for each query."""
        return self._search(queries, USUAL_TOP, self._lists)[1]

    def recall(self, queries: np.ndarray, exact: np.ndarray, probes: int | None = None) -> float:
        """The share of some `exact` answers that is among its candidates."""
        found = self._search(queries, _MARGIN * USUAL_TOP, probes or self._probes)[1]
        return float((exact[:, :, None] == found[:, None]).any(2).mean())

    def tune(self, queries: np.ndarray, exact: np.ndarray) -> None:
        """Chooses the fewest lists to search that reach the target."""
        probes = 1 if len(queries) >= _LEAST_QUERIES else self._lists
        while probes < self._lists and self.recall(queries, exact, probes) < _TARGET_RECALL:
            probes *= 2
        self._probes = min(probes, self._lists)

    def _search(
        self, queries: np.ndarray, count: int, probes: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores and numbers of the best items. Where there are too few, it pads with -1."""
        options = faiss.SearchParametersIVF(nprobe=probes)
        scores, items = self._index.search(queries, int(count), params=options)
        return scores, items
