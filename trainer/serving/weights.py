"""An export's weights in NumPy arrays, which updates change in place.

A variable that is assigned an aligned array shares its memory. So assigning the arrays again after
each update copies nothing on a CPU, and is still right wherever TensorFlow does copy them.
"""

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from trainer.base import memory, mixing
from trainer.checkpoints import bundle, checkpoint, contents
from trainer.checkpoints.checkpoint import Chain, Damaged
from trainer.checkpoints.reading import ChainReader
from trainer.run.update_log import Update, UpdateLog

_ALIGNMENT = 64
# Runs of entries that are this long are quicker to copy one by one than through a mask.
_LONG_RUN = 200
# A keyed table has address space for this many times its rows, and so many more. Rows that are
# never written take no memory.
_GROWTH, _SPARE_ROWS = 4, 1 << 16


@dataclasses.dataclass
class Changes:
    """What one or more consecutive updates say.

    `whole` has the newest value of each dense variable, and of the trainer's own numbers. `rows`
    has each table's ids and vectors, the oldest first.
    """

    whole: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    rows: dict[str, list[tuple[np.ndarray, np.ndarray]]] = dataclasses.field(default_factory=dict)
    row_bytes: int = 0

    def add(self, log: UpdateLog, update: Update, tables: Mapping[str, object]) -> None:
        """Reads all of an update. One that is damaged raises Damaged, and adds nothing."""
        prefix = log.prefix(update)
        saved = checkpoint.read(prefix, update.step, update.files, verify=True, patient=False)
        if saved.digest != update.digest:
            raise Damaged(f"{saved.prefix} is not the update that its manifest describes.")
        chain = ChainReader(Chain(saved))
        reader, rows = chain.of(saved), []
        whole = {n: reader.get(n) for n in saved.tensors if not n.startswith(contents.PIECES)}
        for piece in chain.changed_pieces(saved, tables):
            vectors = reader.read(piece.weights)
            rows += [(table, ids, vectors[places]) for table, (places, ids) in piece.tables.items()]
        self.whole = whole
        for table, ids, vectors in rows:
            self.rows.setdefault(table, []).append((ids, vectors))
            self.row_bytes += vectors.nbytes

    def latest(self, table: str) -> tuple[np.ndarray, np.ndarray]:
        """The newest id and vector of each of a table's rows, in the order of a checkpoint."""
        ids, vectors = map(np.concatenate, zip(*self.rows[table], strict=True))
        order = ids if ids.ndim == 1 else mixing.mix(ids[:, 0])
        newest = len(ids) - 1 - np.unique(order[::-1], return_index=True)[1]
        return ids[newest], vectors[newest]


class Weights:
    """Holds the variables with these `names`, from an export's own checkpoint."""

    def __init__(self, export: str, names: Sequence[str]) -> None:
        reader = bundle.Reader(os.path.join(export, "variables", "variables"))
        tables = [name for name in names if contents.is_keyed(name, reader.tensors)]
        self._keyed = {table: _KeyedRows(reader, table) for table in tables}
        self.arrays: dict[str, np.ndarray] = {}
        for keyed in self._keyed.values():
            self.arrays |= keyed.arrays()
        self.arrays |= {name: _read(reader, name) for name in names if name not in self.arrays}

    def prepare(self, changes: Changes) -> "Patch":
        """Does the slow part of applying some changes, which leaves the `arrays` as they are."""
        whole = {name: changes.whole[name] for name in self.arrays.keys() & changes.whole.keys()}
        rows = {table: changes.latest(table) for table in changes.rows}
        for table, keyed in self._keyed.items():
            if table in rows:
                ids, vectors = rows[table]
                rows[table] = keyed.enter(mixing.mix(ids[:, 0]), ids[:, 1]), vectors
            if contents.OLDEST + table in changes.whole:
                keyed.forget(int(changes.whole[contents.OLDEST + table]))
            whole |= keyed.arrays()
        return Patch(whole, rows)

    def apply(self, patch: "Patch") -> None:
        """Changes the arrays. Nothing may read them meanwhile."""
        self.arrays |= patch.whole
        for table, (rows, vectors) in patch.rows.items():
            self.arrays[table][rows] = vectors


@dataclasses.dataclass(frozen=True)
class Patch:
    """Arrays to replace, and then rows to write in some."""

    whole: dict[str, np.ndarray]
    rows: dict[str, tuple[np.ndarray, np.ndarray]]


class _KeyedRows:
    """One keyed table, as `export_graph.py` describes it. Its vectors never move to other rows."""

    def __init__(self, reader: bundle.Reader, name: str) -> None:
        self._name = name
        self._used, width = reader.tensors[name].shape
        self._vectors = _read(reader, name, _capacity(self._used, width))
        self._index = _read(reader, name + contents.INDEX)
        self._rows = np.empty(0, np.int32)
        self._free = np.empty(0, np.int32)
        self._inserters = [_Inserter() for _ in range(3)]
        # In the order of the index. Only a table that forgets keys has them.
        self._last_steps = None
        if name + contents.LAST_STEPS in reader.tensors:
            self._last_steps = _read(reader, name + contents.LAST_STEPS)

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            self._name: self._vectors[: self._used],
            self._name + contents.INDEX: self._index,
            self._name + contents.INDEX_ROWS: self._rows,
        }

    def enter(self, mixed: np.ndarray, last_steps: np.ndarray) -> np.ndarray:
        """Returns the row of each of these sorted keys. One that is new is given a row."""
        places = np.searchsorted(self._index, mixed)
        is_new = np.searchsorted(self._index, mixed, "right") == places
        known, rows = places[~is_new], np.empty(len(mixed), np.int32)
        rows[~is_new] = self._rows[known] if len(self._rows) else known
        if self._last_steps is not None:
            self._last_steps[known] = last_steps[~is_new]
        if is_new.any():
            rows[is_new], gaps = self._take_rows(int(is_new.sum())), places[is_new]
            in_rows, in_index, in_steps = self._inserters
            self._rows = in_rows.insert(self._all_rows(), gaps, rows[is_new])
            self._index = in_index.insert(self._index, gaps, mixed[is_new])
            if self._last_steps is not None:
                self._last_steps = in_steps.insert(self._last_steps, gaps, last_steps[is_new])
        return rows

    def forget(self, oldest: int) -> None:
        """Drops the keys whose last step is before `oldest`, and frees their rows."""
        assert self._last_steps is not None
        is_alive = self._last_steps >= oldest
        if not is_alive.all():
            rows = self._all_rows()
            self._free = np.concatenate([self._free, rows[~is_alive]])
            self._rows, self._index, self._last_steps = (
                _kept(each, is_alive) for each in (rows, self._index, self._last_steps)
            )

    def _all_rows(self) -> np.ndarray:
        return self._rows if len(self._rows) else np.arange(len(self._index), dtype=np.int32)

    def _take_rows(self, count: int) -> np.ndarray:
        reused, self._free = self._free[:count], self._free[count:]
        used, width = self._used + count - len(reused), self._vectors.shape[1]
        if used > len(self._vectors):
            longer = _empty((_capacity(used, width), width), self._vectors.dtype)
            longer[: self._used] = self._vectors[: self._used]
            self._vectors = longer
        fresh, self._used = np.arange(self._used, used, dtype=np.int32), used
        return np.concatenate([reused, fresh])


def _capacity(rows: int, width: int) -> int:
    # The kernel refuses to reserve more than the machine has.
    return max(min(rows * _GROWTH + _SPARE_ROWS, memory.physical() // 2 // (4 * width)), rows)


def _empty(shape: Sequence[int], dtype: npt.DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    space = np.empty(size + _ALIGNMENT, np.uint8)
    start = -space.ctypes.data % _ALIGNMENT
    return space[start : start + size].view(dtype).reshape(shape)


def _read(reader: bundle.Reader, name: str, rows: int | None = None) -> np.ndarray:
    """Reads a tensor a slice at a time, into the start of an array of so many `rows`."""
    tensor = reader.tensors[name]
    if not (tensor.shape and tensor.dtype.is_numeric):
        return reader.get(name)
    values = _empty(tensor.with_rows(rows or tensor.shape[0]).shape, tensor.dtype.as_numpy_dtype)
    for piece in tensor.slices():
        values[piece.rows.start : piece.rows.stop] = reader.read(piece)
    return values


class _Inserter:
    """Inserts into an array that is in use, by copying it into each of two buffers in turn.

    Touching fresh memory would take several times as long as the copy.
    """

    def __init__(self) -> None:
        self._buffers = [np.empty(0), np.empty(0)]

    def insert(self, old: np.ndarray, gaps: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Like `np.insert` for sorted `gaps`. It overwrites the result before the last."""
        size = len(old) + len(new)
        self._buffers.reverse()
        if len(self._buffers[0]) < size:
            self._buffers[0] = _empty([size + size // 8], old.dtype)
        return _fill(self._buffers[0][:size], old, gaps, new)


def _fill(result: np.ndarray, old: np.ndarray, gaps: np.ndarray, new: np.ndarray) -> np.ndarray:
    places = gaps + np.arange(len(gaps))
    if len(gaps) * _LONG_RUN < len(old):
        for shift, (start, stop) in enumerate(itertools.pairwise([0, *gaps.tolist(), len(old)])):
            result[start + shift : stop + shift] = old[start:stop]
    else:
        is_old = np.ones(len(result), bool)
        is_old[places] = False
        result[is_old] = old
    result[places] = new
    return result


def _kept(old: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    result = _empty([int(np.count_nonzero(is_kept))], old.dtype)
    result[:] = old[is_kept]
    return result
