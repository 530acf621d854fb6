"""The signatures `query` and `item` of an export, and the catalogue of items to rank with them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.errors import ConfigError, DataError
from trainer.schema import Schema
from trainer.serving.loaded import LoadedExport
from trainer.serving.predict import inputs
from trainer.serving.predict.shares import Share
from trainer.serving.predict.signature import Request, Signature
from trainer.sources.chunks import Chunk, Ragged
from trainer.sources.files import File, NoRows
from trainer.sources.tables import cells
from trainer.sources.tables.json_lines import as_cells
from trainer.sources.tables.values import fingerprints

# Adjusts a schema to how the files are written.
ReadAs: TypeAlias = Callable[[Schema], Schema]
_ROLES = ("query", "item")


class Tower(Signature):
    """The signature "query" or "item", which gives one vector for each row."""

    def __init__(self, model: LoadedExport, role: str, read_as: ReadAs) -> None:
        signatures = model.signatures
        if not all(name in signatures and len(signatures[name].outputs) == 1 for name in _ROLES):
            raise ConfigError(
                "To recommend, a model needs the signatures 'query' and 'item', each of which "
                "gives one vector. Train TwoTower, or add those to your model's `signatures`."
            )
        super().__init__(model, role)
        self.read_as, self.schema = read_as, read_as(self.schema)
        features = self.schema.raw_features()
        ids = [n for n, f in features.items() if not f.shape and not f.dtype.startswith("float")]
        self.id = (model.note and model.note.ids.get(role)) or (ids or [*features])[0]

    def vectors(self, rows: Chunk) -> np.ndarray:
        found = list(self.predict(rows).values())
        if not found or found[0].ndim != 2 or found[0].dtype.kind != "f":
            raise ConfigError("The signatures 'query' and 'item' must each give a vector a row.")
        return found[0].astype(np.float32, copy=False)


def read(files: Sequence[File], tower: Signature, keys: Sequence[str] = ()) -> Iterator[Request]:
    for file in files:
        with contextlib.suppress(NoRows):
            yield from inputs.requests(Share.whole(file), tower, keys)


def as_ids(values: Sequence[object] | np.ndarray) -> pa.Array:
    """Spells ids in the one way that a model knows them by. Text is trimmed, and 17.0 is 17."""
    return cells.text(as_cells(values.tolist() if isinstance(values, np.ndarray) else values), ())


class Catalogue:
    """The distinct items of some files, in their order. `names` has their ids as the files do."""

    def __init__(self, files: Sequence[File], tower: Tower) -> None:
        self._files, self._tower = files, tower
        ids, names = [], []
        for request in read(files, tower, [tower.id]):
            ids.append(as_ids(request.inputs[tower.id]))
            names.append(_as_array(request.keys[tower.id]))
        if len({each.type for each in names}) > 1:
            names = [each.cast(pa.string()) for each in names]
        encoded = pc.dictionary_encode(pa.chunked_array(ids, pa.string()).combine_chunks())
        first_rows = np.unique(encoded.indices.to_numpy(), return_index=True)[1]
        is_given = pc.not_equal(encoded.dictionary, "")
        first_rows = first_rows[is_given.to_numpy(zero_copy_only=False)]
        if not len(first_rows):
            raise DataError(f"{files[0].path} has no {tower.id!r}. Give --items a table of items.")
        self._is_first = np.zeros(len(encoded), bool)
        self._is_first[first_rows] = True
        self.names = pa.concat_arrays(names).take(first_rows)
        keys = id_keys(encoded.dictionary.filter(is_given))
        self._numbers = np.argsort(keys)
        self._keys = keys[self._numbers]

    def __len__(self) -> int:
        return len(self.names)

    def rows(self) -> Iterator[Chunk]:
        """Reads the files again, for the inputs of each item."""
        start = 0
        for request in read(self._files, self._tower):
            is_kept = self._is_first[start : start + len(request.inputs[self._tower.id])]
            start += len(is_kept)
            if is_kept.any():
                yield {
                    name: values.where(is_kept) if isinstance(values, Ragged) else values[is_kept]
                    for name, values in request.inputs.items()
                }

    def numbers(self, ids: pa.Array) -> np.ndarray:
        """The number of each of these items, or -1 for one that is not in the catalogue."""
        keys = id_keys(ids)
        places = np.minimum(np.searchsorted(self._keys, keys), len(self) - 1)
        return np.where(self._keys[places] == keys, self._numbers[places], -1)


def id_keys(ids: pa.Array) -> np.ndarray:
    """A number for each id, as a keyed table would give it. It is 0 for a missing one."""
    return fingerprints(ids) if len(ids) else np.empty(0, np.int64)


def _as_array(cells: Iterable[object] | pa.Array) -> pa.Array:
    if isinstance(cells, pa.Array):
        return cells
    values = list(cells)
    is_whole = all(type(value) is int and abs(value) < 2**63 for value in values)
    return pa.array(values, pa.int64()) if is_whole else as_cells(values)
