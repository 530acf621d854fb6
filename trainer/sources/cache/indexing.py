"""Goes through a large data set once, keeping only its Index."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from trainer import storage
from trainer.schema import Feature
from trainer.sources.cache import entries, room
from trainer.sources.cache.index import Index, Piece
from trainer.sources.cache.rows import measure
from trainer.sources.cache.shards import Decode, Marked
from trainer.sources.files import File, Span

# Below this, every host may as well decode it whole.
_LEAST_FILE_BYTES = 32 << 20
_PIECES, _LEAST_PIECE_BYTES = 2048, 512 << 10
_SHARDS, _LEAST_SHARD_BYTES, _MOST_SHARD_BYTES = 512, 1 << 20, 64 << 20
_USUAL_COLUMNS = 64
# Fewer can be neither shared out nor taken in turn.
LEAST_PIECES = 8


class Counted(NamedTuple):
    """Rows that were not decoded. Its `start` and `position` are as for Marked."""

    rows: int
    path: str
    start: int
    position: int


# Like a Decode, but it need only decode some of the rows.
Count: TypeAlias = Callable[[Sequence[File], dict[str, Any]], Iterator[Marked | Counted]]


def make_index(
    name: str,
    units: Sequence[Sequence[File]],
    columns: Mapping[str, Feature],
    decode: Decode,
    count: Count | None,
) -> Index | None:
    """None for data that is small, or will not be cut. Each host remembers its answer."""
    limit, total = room.limit() or math.inf, sum(file.size for unit in units for file in unit)
    numbers = {unit[0].path: number for number, unit in enumerate(units)}
    # Each column costs the same to decode however short a piece is.
    width = max(len(columns) / _USUAL_COLUMNS, 1)
    # One file may stand for two that were equal, and have been moved.
    if total <= min(_LEAST_FILE_BYTES * width, limit / 16) or len(numbers) < len(units):
        return None
    note = entries.note(entries.named([name, repr(columns), room.limit(), bool(count)]))
    if not (saved := storage.read_json(note, patient=False)):
        size = max(total / _PIECES, min(_LEAST_PIECE_BYTES * width, limit / 128))
        span = Span(piece_bytes=int(size))
        files = [dataclasses.replace(file, span=span) for unit in units for file in unit]
        saved = _survey(files, numbers, columns, count or decode, limit).to_json()
        with contextlib.suppress(OSError):
            storage.write_json(note, saved, durable=False)
    index = Index(**saved)
    return index if sum(bool(piece.rows) for piece in index.pieces) >= LEAST_PIECES else None


def _survey(
    files: Sequence[File],
    units: Mapping[str, int],
    columns: Mapping[str, Feature],
    read: Count | Decode,
    limit: float,
) -> Index:
    notes: dict[str, Any] = {}
    longest: dict[str, int] = {}
    pieces: dict[tuple[int, int], Piece] = {}
    decoded = size = 0
    for found in read(files, notes):
        if isinstance(found, Marked):
            rows, more = measure(columns, found.chunk, longest)
            decoded, size = decoded + rows, size + more
        else:
            rows = found.rows
        key = units[found.path], found.start
        piece = pieces.get(key) or Piece(*key, found.position, 0)
        pieces[key] = piece._replace(rows=piece.rows + rows)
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
