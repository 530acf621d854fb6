"""The index of a large data set: where it can be cut, so that a host decodes only what it reads."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainer import storage
from trainer.base.hashing import spread
from trainer.schema import Feature
from trainer.sources.cache import directory
from trainer.sources.cache.rows import measure
from trainer.sources.chunks import Decode, Notes
from trainer.sources.files import File, Span

# Below this, every host may as well decode it whole.
_LEAST_FILE_BYTES = 32 << 20
_PIECES, _LEAST_PIECE_BYTES = 2048, 512 << 10
_SHARDS, _LEAST_SHARD_BYTES, _MOST_SHARD_BYTES = 512, 1 << 20, 64 << 20
_USUAL_COLUMNS = 64
# Fewer can be neither shared out nor taken in turn.
LEAST_PIECES = 8


class Piece(NamedTuple):
    """Rows that can be decoded alone, from `start` in a unit of files up to the next piece.

    `position` counts the rows of all files before it, used or not.
    """

    unit: int
    start: int
    position: int
    rows: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Index:
    """The pieces of a data set. It is stored with a run, and numbers the rows shard after shard.

    A shard is neighbouring pieces, which are decoded and cached together. Shards are in the files'
    order or, if the index `is_spread`, in an order that takes them from all over. `longest` and
    `notes` are as a RowCache's. An index that `is_sampled` was made without decoding every row.
    `dialects` has, by unit, what the reader of a piece could not tell without the whole file.
    """

    listed: str  # the four numbers of each piece, as text
    row_bytes: float
    shard_rows: int
    longest: Mapping[str, int]
    notes: Mapping[str, object]
    is_sampled: bool
    is_spread: bool = False
    dialects: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        numbers = np.array(self.listed.split(), np.int64).reshape(-1, len(Piece._fields))
        return [Piece(*each) for each in numbers.tolist()]

    @functools.cached_property
    def shards(self) -> list[list[int]]:
        """The numbers of each shard's pieces."""
        shards: list[list[int]] = []
        left = 0
        for number, piece in enumerate(self.pieces):
            if not piece.rows:
                continue
            if piece.rows > left:
                shards.append([])
                left = self.shard_rows
            shards[-1].append(number)
            left -= piece.rows
        return [shards[n] for n in spread(len(shards))] if self.is_spread else shards

    @functools.cached_property
    def edges(self) -> np.ndarray:
        """Each shard's first row, and then the number of rows."""
        return np.cumsum([0, *(sum(self.pieces[n].rows for n in each) for each in self.shards)])

    def stop(self, number: int) -> int | None:
        """Returns where a piece ends, or None at its file's end."""
        piece, *later = self.pieces[number : number + 2]
        return later[0].start if later and later[0].unit == piece.unit else None

    def to_json(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def make_index(
    name: str,
    units: Sequence[Sequence[File]],
    columns: Mapping[str, Feature],
    decode: Decode,
    count: Decode | None,
) -> Index | None:
    """Returns the index of some files, or None if they are small or cannot be cut.

    That takes a pass over the data, so each host remembers the answer.
    """
    limit = directory.size_limit() or math.inf
    total = sum(file.size for unit in units for file in unit)
    numbers = {unit[0].path: number for number, unit in enumerate(units)}
    # Each column costs the same to decode however short a piece is.
    width = max(len(columns) / _USUAL_COLUMNS, 1)
    # One file may stand for two that were equal, and have been moved.
    if total <= min(_LEAST_FILE_BYTES * width, limit / 16) or len(numbers) < len(units):
        return None
    key = [name, repr(columns), directory.size_limit(), bool(count)]
    note = directory.note_path(directory.entry_name(key))
    saved = storage.read_json(note, patient=False)
    if not saved:
        size = max(total / _PIECES, min(_LEAST_PIECE_BYTES * width, limit / 128))
        span = Span(piece_bytes=int(size))
        files = [dataclasses.replace(file, span=span) for unit in units for file in unit]
        saved = _scan(files, numbers, columns, count or decode, limit).to_json()
        with contextlib.suppress(OSError):
            storage.write_json(note, saved, durable=False)
    index = Index(**saved)
    return index if sum(bool(piece.rows) for piece in index.pieces) >= LEAST_PIECES else None


def _scan(
    files: Sequence[File],
    units: Mapping[str, int],
    columns: Mapping[str, Feature],
    read: Decode,
    limit: float,
) -> Index:
    notes: Notes = {}
    longest: dict[str, int] = {}
    pieces: dict[tuple[int, int], Piece] = {}
    decoded = size = 0
    for found in read(files, notes):
        rows, more = measure(columns, found.chunk, longest) if found.chunk else (0, 0)
        decoded, size = decoded + rows, size + more
        key = units[found.path], found.start
        piece = pieces.get(key) or Piece(*key, found.position, 0)
        pieces[key] = piece._replace(rows=piece.rows + rows + found.counted)
    total, row_bytes = sum(piece.rows for piece in pieces.values()), max(size, 1) / max(decoded, 1)
    shard_bytes = max(total * row_bytes / _SHARDS, _LEAST_SHARD_BYTES)
    dialects = notes.pop("dialects", {})
    return Index(
        dialects={str(units[path]): dialect for path, dialect in dialects.items()},
        listed=" ".join(str(number) for piece in pieces.values() for number in piece),
        row_bytes=row_bytes,
        shard_rows=math.ceil(min(shard_bytes, _MOST_SHARD_BYTES, limit / 64) / row_bytes),
        longest=longest,
        notes=notes,
        is_sampled=decoded < total,
    )
