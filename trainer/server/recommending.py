"""Answers `:recommend`: exactly, or for a large catalogue from the candidates that faiss finds.

Either way, a reply's scores are those of one step. The items' vectors are computed again after an
update: all of them in the first case, and just the candidates' in the second.
"""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from trainer.errors import DataError, suggestion
from trainer.server import limits
from trainer.server.batching import Job
from trainer.server.endpoint import Arrays, Endpoint
from trainer.server.item_index import ItemIndex, RecentQueries
from trainer.serving.recommend.ranking import MOST_TOP, USUAL_TOP, Pairs, Ranking, top_items
from trainer.serving.recommend.towers import Catalogue, Tower, as_ids
from trainer.sources.chunks import Ragged, concatenate_padded
from trainer.sources.files import File

_log = logging.getLogger(__name__)
MOST_EXACT_ITEMS = 100_000
_ITEMS_AT_ONCE = 4096
_KEYS = ["instances", "top", "exclude"]
# For each query: its "items" and their "scores".
Recommendations: TypeAlias = list[dict[str, object]]


class Question(NamedTuple):
    inputs: Arrays
    top: int
    excluded: Pairs


class Recommender:
    """Ranks the items in some `files` with one model.

    `recall` is the share of the exact top 20 that recent queries have got.
    """

    def __init__(self, query: Endpoint, item: Tower, files: Sequence[File]) -> None:
        self.files = files
        self._query, self._item = query, item
        self._catalogue = Catalogue(files, item)
        self._rows = concatenate_padded(
            [
                {name: v.padded("") if isinstance(v, Ragged) else v for name, v in rows.items()}
                for rows in self._catalogue.rows()
            ]
        )
        self._vectors: tuple[int | None, np.ndarray] | None = None
        self._recent = RecentQueries()
        self._measured: tuple[int | None, int] | None = None
        self.index: ItemIndex | None = None
        self.recall = 1.0

    @property
    def step(self) -> int | None:
        return self._query.step

    @property
    def count(self) -> int:
        return len(self._catalogue)

    def job(self, body: Mapping[str, object]) -> Job[Question, Recommendations]:
        if unknown := body.keys() - _KEYS:
            key = min(unknown)[:200]
            raise DataError(f"The request has {key!r}. It takes {_KEYS}.{suggestion(key, _KEYS)}")
        inputs = self._query.from_instances(body.get("instances"))
        own, top = self._query.job(inputs), body.get("top", USUAL_TOP)
        if type(top) is not int or not 1 <= top <= MOST_TOP:
            raise DataError(f'"top" must be a whole number from 1 to {MOST_TOP:,}.')
        limits.check_count("items to recommend", own.rows * top, limits.MOST_RECOMMENDED)
        excluded = self._excluded(body.get("exclude"), own.rows)
        return Job(
            self,
            (own.shape, top),
            max(own.rows * top // USUAL_TOP, own.rows),
            Question(inputs, top, excluded),
        )

    def answer(self, questions: list[Question]) -> list[Recommendations]:
        outputs = self._query.answer([question.inputs for question in questions])
        queries = [next(iter(each.values())).astype(np.float32) for each in outputs]
        index = self.index
        if self.count > MOST_EXACT_ITEMS:
            self._recent.add(np.concatenate(queries))
        if index:
            self._vectors = None
            rankings = [
                self._approximate(index, *pair) for pair in zip(queries, questions, strict=True)
            ]
        else:
            rankings = list(self._exact(queries, questions))
        return [[*map(self._named, *ranking)] for ranking in rankings]

    def update_index(self, reading: threading.Lock) -> None:
        """Builds the index again if the model has moved on, and tunes it on recent queries.

        It first measures the index that has answered those. No update is applied while it holds
        the lock.
        """
        served, step, seen = self.index, self.step, self._recent.seen
        is_current = bool(served and served.step == step)
        if self.count <= MOST_EXACT_ITEMS or (is_current and self._measured == (step, seen)):
            return
        index = served if served and is_current else ItemIndex(self._all_vectors(reading), step)
        if seen:
            queries = self._recent.all()
            exact = index.exact(queries)
            recall = served.recall(queries, exact) if served else 1.0
            index.tune(queries, exact)
            if served and not self._measured:
                _log.info(
                    "The %s items are searched with faiss. Its recall of the exact answer is %.3f.",
                    *(f"{self.count:,}", index.recall(queries, exact)),
                )
            self.recall = index.recall(queries, exact) if is_current else recall
            self._measured = (served.step, seen) if served else None
        self.index = index

    def _exact(self, queries: list[np.ndarray], questions: list[Question]) -> Iterator[Ranking]:
        if not self._vectors or self._vectors[0] != self.step:
            self._vectors = None
            self._vectors = self.step, self._all_vectors(contextlib.nullcontext())
        starts = np.cumsum([0, *map(len, queries)])
        excluded = Pairs(
            np.concatenate(
                [q.excluded.queries + at for q, at in zip(questions, starts, strict=False)]
            ),
            np.concatenate([q.excluded.items for q in questions]),
        )
        found = top_items(np.concatenate(queries), self._vectors[1], questions[0].top, excluded)
        return map(Ranking, *(np.split(each, starts[1:-1]) for each in found))

    def _approximate(self, index: ItemIndex, queries: np.ndarray, question: Question) -> Ranking:
        top, excluded = question.top, question.excluded
        wanted = top + np.bincount(excluded.queries, minlength=len(queries))
        items = np.unique(np.concatenate(index.candidates(queries, wanted)))
        places = np.minimum(np.searchsorted(items, excluded.items), len(items) - 1)
        is_there = items[places] == excluded.items
        vectors = self._item.vectors({name: rows[items] for name, rows in self._rows.items()})
        found = top_items(
            queries, vectors, top, Pairs(excluded.queries[is_there], places[is_there])
        )
        return Ranking(np.where(found.items < 0, -1, items[found.items]), found.scores)

    def _all_vectors(self, reading: contextlib.AbstractContextManager[object]) -> np.ndarray:
        vectors = np.empty(0)
        for start in range(0, self.count, _ITEMS_AT_ONCE):
            some = slice(start, start + _ITEMS_AT_ONCE)
            with reading:
                found = self._item.vectors({name: rows[some] for name, rows in self._rows.items()})
            if not start:
                vectors = np.empty((self.count, found.shape[1]), np.float32)
            vectors[some] = found
        return vectors

    def _excluded(self, lists: object, rows: int) -> Pairs:
        if lists is None:
            return Pairs(np.empty(0, np.int64), np.empty(0, np.int64))
        is_sound = isinstance(lists, list) and len(lists) == rows
        if not (is_sound and isinstance(lists, list) and all(type(each) is list for each in lists)):
            raise DataError('"exclude" must have a list of items for each of the instances.')
        ids = [item for each in lists for item in each]
        limits.check_count("items to exclude", len(ids), limits.MOST_RECOMMENDED)
        if not {str, int, float}.issuperset(map(type, ids)):
            raise DataError('Each item in "exclude" must be an id, as text or as a number.')
        items = self._catalogue.numbers(as_ids(ids))
        queries = np.arange(rows).repeat([len(each) for each in lists])
        return Pairs(queries[items >= 0], items[items >= 0])

    def _named(self, items: np.ndarray, scores: np.ndarray) -> dict[str, object]:
        names = self._catalogue.names.take(items[items >= 0]).to_pylist()
        trimmed = [name.strip() if isinstance(name, str) else name for name in names]
        return {"items": trimmed, "scores": scores[items >= 0]}
