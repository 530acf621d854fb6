"""`recommend`: the best items for each row of a file, in bounded memory.

The items' vectors and the pairs to exclude wait in temporary files. Memory holds the items' ids.
"""

import contextlib
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa

from trainer.errors import DataError
from trainer.schema import without_lengths
from trainer.serving.loaded import LoadedExport
from trainer.serving.predict import outputs
from trainer.serving.predict.shares import Share
from trainer.serving.predict.signature import Signature
from trainer.serving.predict.streaming import with_progress
from trainer.serving.recommend.ranking import Pairs, top_items
from trainer.serving.recommend.towers import Catalogue, ReadAs, Tower, as_ids, id_keys, read
from trainer.sources.files import File

_log = logging.getLogger(__name__)
_MOST_QUERIES, _MOST_RESULTS = 1024, 1 << 18
_RUN_PAIRS = 1 << 21


def recommend(
    model: LoadedExport,
    *,
    read_as: ReadAs,
    queries: Sequence[File],
    items: Sequence[File],
    excluded: Sequence[File],
    top: int,
    keys: Sequence[str],
    output: str | None,
) -> None:
    query, item = (Tower(model, role, read_as) for role in ("query", "item"))
    catalogue = Catalogue(items, item)
    features = (
        query.schema.raw_features()
        if query.schema.table
        else without_lengths(query.schema.features)
    )
    copied = [*dict.fromkeys([*keys, query.id, *features])]
    with contextlib.ExitStack() as stack:
        spool = _Spool(stack.enter_context(tempfile.TemporaryFile()))
        vectors = spool.add(map(item.vectors, catalogue.rows()))
        try:
            exclusions = _Exclusions(spool, _pairs(excluded, query, item, catalogue))
        except DataError as error:
            raise DataError(f"--exclude needs {query.id!r} and {item.id!r}: {error}") from None
        all_files = [*queries, *items, *excluded]
        writer = stack.enter_context(outputs.writer_for(output, all_files, query.schema))
        size, count = min(_MOST_QUERIES, _MOST_RESULTS // top), 0
        shares = [Share.whole(file) for file in queries]
        for request in with_progress(shares, query, copied, is_on_screen=output is None):
            own, ids = query.vectors(request.inputs), id_keys(as_ids(request.inputs[query.id]))
            for start in range(0, len(own), size):
                some = slice(start, start + size)
                ranking = top_items(own[some], vectors, top, exclusions.of(ids[some]))
                rows, ranks = np.nonzero(ranking.items >= 0)
                columns = {
                    name: _taken(cells, rows + start) for name, cells in request.keys.items()
                }
                name = f"item_{item.id}" if item.id in columns else item.id
                found = {"rank": ranks + 1, name: catalogue.names.take(ranking.items[rows, ranks])}
                writer.write(found | {"score": ranking.scores[rows, ranks]}, columns)
            count += len(own)
        if not count:
            raise DataError(f"{queries[0].path} has no rows. Give --input a file that has some.")
    _log.info("Ranked %s items for each of %s rows.", f"{len(catalogue):,}", f"{count:,}")


class _Spool:
    """Arrays in a temporary file, which the kernel brings into memory as they are used."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, parts: Iterable[np.ndarray]) -> np.ndarray:
        """Stores one or more arrays end to end."""
        start, rows = self._file.seek(0, 2), 0
        for part in parts:
            self._file.write(part.tobytes())
            rows += len(part)
        self._file.flush()
        return np.asarray(np.memmap(self._file, part.dtype, "r", start, (rows, *part.shape[1:])))


class _Exclusions:
    """Pairs of a query's key and an item's number, in runs that are each sorted by the key."""

    def __init__(self, spool: _Spool, pairs: Iterable[Pairs]) -> None:
        self._runs: list[Pairs] = []
        waiting: list[Pairs] = []
        for each in pairs:
            waiting.append(each)
            if sum(len(some.items) for some in waiting) > _RUN_PAIRS:
                self._add_run(spool, waiting)
                waiting = []
        if waiting:
            self._add_run(spool, waiting)

    def of(self, keys: np.ndarray) -> Pairs:
        """The pairs of the queries that have these keys, with each query by its place."""
        found = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64))]
        for run in self._runs:
            starts = np.searchsorted(run.queries, keys)
            counts = np.searchsorted(run.queries, keys, "right") - starts
            places = np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
            found.append(Pairs(np.arange(len(keys)).repeat(counts), run.items[places]))
        return Pairs(*map(np.concatenate, zip(*found, strict=True)))

    def _add_run(self, spool: _Spool, parts: Sequence[Pairs]) -> None:
        keys, items = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(keys)
        self._runs.append(Pairs(spool.add([keys[order]]), spool.add([items[order]])))


def _pairs(
    files: Sequence[File], query: Tower, item: Tower, catalogue: Catalogue
) -> Iterator[Pairs]:
    """Reads tables that have the two ids. A row that lacks either excludes nothing."""
    both = Signature(query.model, None)
    both.schema = query.read_as(both.schema.taking([query.id, item.id]))
    for request in read(files, both):
        keys = id_keys(as_ids(request.inputs[query.id]))
        items = catalogue.numbers(as_ids(request.inputs[item.id]))
        is_pair = (keys != 0) & (items >= 0)
        if is_pair.any():
            yield Pairs(keys[is_pair], items[is_pair])


def _taken(cells: Sequence[object] | pa.Array, rows: np.ndarray) -> Sequence[object] | pa.Array:
    return cells.take(rows) if isinstance(cells, pa.Array) else [cells[row] for row in rows]
