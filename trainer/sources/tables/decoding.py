"""Turns a table's files into the features that a schema describes."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.features import encoding
from trainer.features.columns import ids_name
from trainer.schema import Column, Feature, Schema
from trainer.sources.cache.indexing import Counted
from trainer.sources.cache.rows import Chunk, Ragged
from trainer.sources.cache.shards import Marked
from trainer.sources.files import File
from trainer.sources.tables import cells, labels, values
from trainer.sources.tables.reading import CellBlock, omissions
from trainer.sources.tables.scanning import ParquetPiece, Scanned, Scanner, Split

# No feature's name starts with a space, since a column's name is trimmed.
WEIGHT = " weight"
_DECODERS = 2


def label_keys(schema: Schema) -> dict[str | None, str]:
    """Each label's name among the stored columns."""
    return {name: f" label {name}" for name in schema.all_labels}


def stored_columns(schema: Schema) -> dict[str, Feature]:
    labels = {key: schema.all_labels[name].feature for name, key in label_keys(schema).items()}
    weight = {WEIGHT: Feature(dtype="float32")} if schema.table and schema.table.weight else {}
    return {**schema.features, **labels, **weight}


class Decoder:
    """Unless it `needs_weight`, a file may lack the weight's column, and its rows then weigh 1."""

    def __init__(self, schema: Schema, needs_weight: bool, split: Split) -> None:
        assert schema.table
        self._table = table = schema.table
        self._schema, self._split = schema, split
        self._targets = [*table.labels, *filter(None, [table.weight])]
        needed = [*table.inputs, *table.labels, *filter(None, [table.weight] * needs_weight)]
        self._scanner = Scanner(table, needed)

    def decode(self, files: Sequence[File], notes: dict[str, Any]) -> Iterator[Marked]:
        """The rows in file order. Blocks are encoded in other threads while the next is parsed."""
        pending: collections.deque[Future[tuple[Marked, int]]] = collections.deque()
        remarks: dict[str, list[str]] = {}
        notes.setdefault("unlabelled", 0)

        def finished() -> Marked:
            marked, unlabelled = pending.popleft().result()
            notes["unlabelled"] += unlabelled
            return marked

        with ThreadPoolExecutor(_DECODERS, "decoder") as pool:
            for scanned in self._scanner.blocks(files):
                pending.append(pool.submit(self._encode, scanned))
                remarks[scanned.block.file.path] = scanned.block.file.notes
                if len(pending) > _DECODERS:
                    yield finished()
            while pending:
                yield finished()
        notes["files"] = {path: said for path, each in remarks.items() if (said := omissions(each))}

    def count(self, files: Sequence[File], notes: dict[str, Any]) -> Iterator[Marked | Counted]:
        """For Parquet. It decodes a piece for each set of types, and only the others' labels."""
        tried = []
        for piece in self._scanner.parquet_pieces(files):
            if (kind := (piece.places, piece.opened.types)) in tried and self._is_typed(piece):
                rows = self._labelled(piece)
                notes["unlabelled"] += self._split.count(piece.position, piece.rows) - rows
                yield Counted(rows, piece.file.path, piece.file.span.start, piece.position)
            else:
                tried.append(kind)
                yield from self.decode([piece.file], notes)

    def _is_typed(self, piece: ParquetPiece) -> bool:
        """Whether no cell can be refused. Once some of a part is trained, it cannot be mended."""
        types = [*piece.opened.types, *(pa.null() for _ in piece.opened.constants)]
        kinds = (types[piece.places[c.name]] for c in self._table.inputs if not c.is_key)
        return all(pa.types.is_primitive(kind) or pa.types.is_decimal(kind) for kind in kinds)

    def _labelled(self, piece: ParquetPiece) -> int:
        places, position, rows = piece.places, piece.position, 0
        wanted = [places[column.name] for column in self._targets if column.name in places]
        blocks, is_every_row = piece.opened.values_of(piece.file.span, wanted)
        for block in blocks:
            used = self._split.used(position, len(block)) | (not is_every_row)
            rows += int(self._encode_targets(block, places, used)[1].sum())
            position += len(block)
        if is_every_row:
            return rows
        if rows == position - piece.position:
            return self._split.count(piece.position, piece.rows)
        # A whole number stands for a missing label.
        scanned = self._scanner.blocks([piece.file])
        return sum(len(next(iter(self._encode(each)[0].chunk.values()))) for each in scanned)

    @functools.cached_property
    def _vocabularies(self) -> dict[str, encoding.Vocabulary]:
        words = [column for column in self._table.inputs if ids_name(column)]
        return {column.name: encoding.Vocabulary(column) for column in words}

    def _encode(self, scanned: Scanned) -> tuple[Marked, int]:
        """The rows of this split that have every label, and how many had not."""
        block, places, position = scanned
        used = self._split.used(position, len(block))
        targets, kept = self._encode_targets(block, places, used)
        chunk: dict[str, Any] = {stored: found[kept] for stored, found in targets.items()}
        for column in self._table.inputs:
            chunk.update(self._features(block, places[column.name], column, kept))
        return Marked(chunk, block.file.path, block.start, position), int(used.sum() - kept.sum())

    def _encode_targets(
        self, block: CellBlock, places: Mapping[str, int], used: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        table = self._table
        targets, kept = {}, used
        columns = {column.name: column for column in table.labels}
        for key, stored in label_keys(self._schema).items():
            column = table.label if key is None else columns[key]
            classes = self._schema.all_labels[key].classes
            targets[stored] = labels.encode(block, places[column.name], column, table, classes)
            kept = kept & np.isfinite(targets[stored])
        if weight := table.weight:
            targets[WEIGHT] = labels.weights(block, places.get(weight.name), weight, table, kept)
        return targets, kept

    def _features(self, block: CellBlock, place: int, column: Column, kept: np.ndarray) -> Chunk:
        table, name = self._table, column.name

        def ids(words: pa.Array) -> np.ndarray:
            found = values.fingerprints(words)
            return found if column.is_key else self._vocabularies[name].ids(found)

        if column.type == "category":
            words, places = cells.distinct_text(block.columns[place], table.missing)
            return {name: ids(words)[places[kept]]}
        if column.type == "list":
            words, lengths = values.listed(block, place, column, table, kept)
            return {name: Ragged(ids(words), lengths)}
        found = values.numbers(block, place, column, table)
        numbers = values.narrowed(found[kept], column)
        if column.type == "id":
            return {name: encoding.encode_ids(column, numbers)}
        features = encoding.encode_numbers(column, numbers)
        if (named := ids_name(column)) and column.is_text:
            words, places = values.number_names(block, place, found, table)
            features[named] = ids(words)[places[kept]] * np.isfinite(numbers)
        elif named:
            features[named] = self._vocabularies[name].ids(encoding.number_keys(numbers))
        return features
