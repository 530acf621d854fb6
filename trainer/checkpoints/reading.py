"""Reads a chain: piece by piece to restore it, or as if it were one ordinary checkpoint."""

import functools
import os
from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

import numpy as np

from trainer.base import mixing
from trainer.checkpoints import bundle, contents
from trainer.checkpoints.bundle import Reader, Slice, TensorInfo
from trainer.checkpoints.checkpoint import Chain, Checkpoint


class SavedRows(NamedTuple):
    """Some of one table's rows in a piece: their places in it, and their ids.

    A fixed table's ids are its row numbers, in rising order. A keyed table's are pairs of a key and
    its last step.
    """

    places: np.ndarray
    ids: np.ndarray


class Piece(NamedTuple):
    """A slice of a checkpoint that holds rows of these tables. Their slots have slices alike."""

    checkpoint: Checkpoint
    weights: Slice
    tables: dict[str, SavedRows]


class ChainReader(Reader):
    """Gives each variable and slot as it was at a chain's last step.

    Of a keyed table that is spread over deltas, `read` gives only the keys, vectors and slots.
    """

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self._readers: dict[str, Reader] = {}
        self._keys: dict[str, np.ndarray] = {}  # each keyed table's, mixed and in order
        self._overlays: dict[str, list[tuple[Piece, np.ndarray]]] = {}
        self.prefix = chain.tip.prefix

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        tensors = {}
        for name, tensor in self.chain.tip.tensors.items():
            table = self._scattered_table(name)
            if table:
                tensors[name] = tensor.with_rows(self._count_rows(table))
            elif not name.startswith(contents.PIECES):
                tensors[name] = tensor
        for table in self._keys:
            del tensors[table + contents.LAST_STEPS], tensors[table + contents.CANDIDATES]
        return tensors

    def get(self, name: str) -> np.ndarray:
        return self.read(self.tensors[name].whole())

    def read(self, wanted: Slice, default: float = 0) -> np.ndarray:
        """Reads a slice. Rows that were never saved, as a new slot's are, get the `default`."""
        name, start, stop = wanted.tensor.name, wanted.rows.start, wanted.rows.stop
        table = self._scattered_table(name)
        first = self.chain.base if table else self.chain.tip
        is_keyed = table is not None and contents.is_keyed(table, first.tensors)
        if name in first.tensors and not is_keyed:
            values = self.of(first).read(wanted)
        else:
            values = np.full(wanted.shape, default, wanted.tensor.dtype.as_numpy_dtype)
        if table is None:
            return values
        overlay = self._overlay(table)
        if is_keyed and name == table + contents.KEYS:
            return mixing.unmix(self._keys[table][start:stop])
        for piece, rows in overlay:
            stored = piece.checkpoint.tensors.get(piece.weights.tensor.name + name[len(table) :])
            inside = (rows >= start) & (rows < stop)
            if stored and inside.any():
                saved = self.of(piece.checkpoint).read(Slice(stored, piece.weights.rows))
                values[rows[inside] - start] = saved[piece.tables[table].places[inside]]
        return values

    def last_steps(self, table: str, rows: range) -> np.ndarray:
        """Reads the step at which each of some of a keyed table's rows was last used."""
        if not self.chain.is_scattered(table):
            return self.read(Slice(self.tensors[table + contents.LAST_STEPS], rows))
        steps = np.zeros(len(rows), np.int64)
        for piece, own in self._overlay(table):
            inside = (own >= rows.start) & (own < rows.stop)
            steps[own[inside] - rows.start] = piece.tables[table].ids[inside, 1]
        return steps

    def candidates(self, table: str) -> np.ndarray:
        """Reads the keys that are on their way to being admitted to a keyed table."""
        layers = reversed((self.chain.base, *self.chain.deltas))
        saved = np.concatenate([self.of(each).get(table + contents.CANDIDATES) for each in layers])
        mixed, latest = np.unique(mixing.mix(saved[:, 0]), return_index=True)
        if self.chain.is_scattered(table):
            self._overlay(table)
            latest = latest[~np.isin(mixed, self._keys[table])]
        return self.remembered(table, saved[latest]).ids

    def of(self, checkpoint: Checkpoint) -> Reader:
        """The reader of one of the chain's checkpoints."""
        prefix = checkpoint.prefix
        if prefix not in self._readers:
            self._readers[prefix] = bundle.on_files(os.path.dirname(prefix), lambda: Reader(prefix))
        return self._readers[prefix]

    def pieces(
        self, checkpoint: Checkpoint, tables: Collection[str], share: int = 0, shares: int = 1
    ) -> Iterator[Piece]:
        """Yields the rows that one checkpoint of the chain adds to these tables.

        Each of several `shares` gets other rows, which mostly belong to one shard of that many.
        """
        for table in tables:
            if checkpoint is self.chain.tip or self.chain.is_scattered(table):
                count = checkpoint.tensors[table].shape[0]
                size = -(-count // shares)
                own = range(count)[share * size : (share + 1) * size]
                for weights in checkpoint.tensors[table].slices(own):
                    ids = self._ids(checkpoint, weights)
                    yield Piece(checkpoint, weights, {table: self.remembered(table, ids)})
        yield from self.changed_pieces(checkpoint, tables, share, shares)

    def changed_pieces(
        self, checkpoint: Checkpoint, tables: Container[str], share: int = 0, shares: int = 1
    ) -> Iterator[Piece]:
        """Yields the numbered pieces of a delta or an update that have rows of these tables."""
        for number, held in list(_pieces_of_delta(checkpoint).items())[share::shares]:
            found, start = {}, 0
            for table, stored_ids in held.items():
                if table in tables:
                    ids = self.of(checkpoint).read(stored_ids.whole())
                    found[table] = self.remembered(table, ids, start)
                start += stored_ids.shape[0]
            if found:
                weights = checkpoint.tensors[contents.piece_values(number)].whole()
                yield Piece(checkpoint, weights, found)

    def remembered(self, table: str, ids: np.ndarray, start: int = 0) -> SavedRows:
        """Numbers some ids from `start`, and leaves out keys that the chain has since forgotten."""
        places = np.arange(start, start + len(ids), dtype=np.int32)
        oldest = self.chain.tip.numbers.get(contents.OLDEST + table)
        if oldest is None:
            return SavedRows(places, ids)
        is_alive = ids[:, 1] >= oldest
        return SavedRows(places[is_alive], ids[is_alive])

    def _ids(self, checkpoint: Checkpoint, weights: Slice) -> np.ndarray:
        table, rows = weights.tensor.name, weights.rows
        if not contents.is_keyed(table, checkpoint.tensors):
            return np.arange(rows.start, rows.stop)
        names = (table + contents.KEYS, table + contents.LAST_STEPS)
        columns = [self.of(checkpoint).read(Slice(checkpoint.tensors[n], rows)) for n in names]
        return np.stack(columns, 1)

    def _scattered_table(self, name: str) -> str | None:
        """The table that a tensor is, or belongs to, if its rows are spread over the chain."""
        if not self.chain.is_scattered(name):
            return None
        parent = name.rpartition("/")[0]
        # Only what a piece holds tells a slot from a table whose name begins like another's.
        is_table = contents.is_keyed(name, self.chain.tip.tensors) or name in self._changed_tables
        return parent if self.chain.is_scattered(parent) and not is_table else name

    @functools.cached_property
    def _changed_tables(self) -> set[str]:
        pieces = (held for delta in self.chain.deltas for held in _pieces_of_delta(delta).values())
        return set().union(*pieces)

    def _count_rows(self, table: str) -> int:
        if not contents.is_keyed(table, self.chain.base.tensors):
            return self.chain.base.tensors[table].shape[0]
        self._overlay(table)
        return len(self._keys[table])

    def _overlay(self, table: str) -> list[tuple[Piece, np.ndarray]]:
        """The pieces to lay over one another, each with the rows of the result that it fills."""
        if table not in self._overlays:
            is_keyed = contents.is_keyed(table, self.chain.base.tensors)
            layers = (self.chain.base, *self.chain.deltas) if is_keyed else self.chain.deltas
            pieces = [piece for layer in layers for piece in self.pieces(layer, [table])]
            rows = [piece.tables[table].ids for piece in pieces]
            if is_keyed:
                mixed = [mixing.mix(ids[:, 0]) for ids in rows]
                self._keys[table] = np.unique(np.concatenate([np.empty(0, np.int64), *mixed]))
                rows = [np.searchsorted(self._keys[table], keys) for keys in mixed]
            self._overlays[table] = list(zip(pieces, rows, strict=True))
        return self._overlays[table]


def _pieces_of_delta(checkpoint: Checkpoint) -> dict[int, dict[str, TensorInfo]]:
    """For each piece's number: the ids of each of its tables, in the order of their rows."""
    pieces: dict[int, dict[str, TensorInfo]] = {}
    for match in filter(None, map(contents.PIECE_IDS.fullmatch, sorted(checkpoint.tensors))):
        pieces.setdefault(int(match["piece"]), {})[match["table"]] = checkpoint.tensors[match[0]]
    return pieces
