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
    """Clusters the `vectors` of a `step` into lists, and searches the lists nearest to a query.

    `recall` is the share of the exact top 20 that it found for recent queries, once there are any.
    """

    def __init__(self, vectors: np.ndarray, step: int | None) -> None:
        count, width = vectors.shape
        self.step = step
        self.recall: float | None = None
        self._tuned_on = 0
        self._probes = self._lists = math.isqrt(count) // 2
        self._index = faiss.index_factory(
            width, f"IVF{self._lists},Flat", faiss.METRIC_INNER_PRODUCT
        )
        self._index.train(vectors[:: max(count // (self._lists * _TRAINING_ITEMS_A_LIST), 1)])
        self._index.add(vectors)

    def candidates(self, queries: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        """The numbers of so many items for each query, or of all if there are fewer."""
        found = []
        for query, count in zip(queries, np.minimum(counts, self._index.ntotal), strict=True):
            items = self._search(query[None], count, self._probes)[1][0]
            if items[-1] < 0:
                items = self._search(query[None], count, self._lists)[1][0]
            found.append(np.maximum(items, 0))
        return found

    def tune(self, recent: RecentQueries) -> None:
        """Chooses the fewest lists to search that reach the target, and measures the recall."""
        if recent.seen == self._tuned_on:
            return
        self._tuned_on, queries = recent.seen, recent.all()
        least_scores = self._search(queries, USUAL_TOP, self._lists)[0][:, -1:]
        probes = 1 if len(queries) >= _LEAST_QUERIES else self._lists
        while True:
            recall = float(np.mean(self._search(queries, USUAL_TOP, probes)[0] >= least_scores))
            if recall >= _TARGET_RECALL or probes == self._lists:
                break
            probes = min(2 * probes, self._lists)
        self._probes, self.recall = probes, recall

    def _search(
        self, queries: np.ndarray, count: int, probes: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores and numbers of the best items. Where there are too few, it pads with -1."""
        options = faiss.SearchParametersIVF(nprobe=probes)
        scores, items = self._index.search(queries, int(count), params=options)
        return scores, items
