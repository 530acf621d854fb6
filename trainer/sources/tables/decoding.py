"""Turns a table's files into the features that a schema describes."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainer.features import encoding
from trainer.features.columns import WEIGHT_SUFFIX, Column, Feature, ids_name, words_name
from trainer.schema import Schema
from trainer.sources.cache.indexing import Counted
from trainer.sources.cache.rows import Chunk, Ragged
from trainer.sources.cache.shards import Marked
from trainer.sources.files import File
from trainer.sources.findings import HELD_OUT, USED
from trainer.sources.tables import cells, labels, lists, values
from trainer.sources.tables.auditing import Audit, Values
from trainer.sources.tables.reading import CellBlock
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


class _Decoded(NamedTuple):
    """A block's rows of this split that have every label, and what was read of all its rows."""

    scanned: Scanned
    chunk: Chunk
    read: dict[str, Values]
    labelled: np.ndarray


class Decoder:
    """Unless it `needs_weight`, a file may lack the weight's column, and its rows then weigh 1."""

    def __init__(self, schema: Schema, needs_weight: bool, split: Split) -> None:
        assert schema.table
        self._table = table = schema.table
        self._schema, self._split = schema, split
        self._targets = [*table.labels, *filter(None, [table.weight])]
        needed = [*table.inputs, *(self._targets if needs_weight else table.labels)]
        self._scanner = Scanner(table, needed)

    def decode(self, files: Sequence[File], notes: dict[str, object]) -> Iterator[Marked]:
        """The rows in file order."""
        # A piece was audited with its whole file, before that was cut.
        audit = Audit(self._schema, self._split) if files[0].span.position is None else None
        yield from self._marked(files, audit)
        if audit:
            audit.keep(notes)

    def count(self, files: Sequence[File], notes: dict[str, object]) -> Iterator[Marked | Counted]:
        """For Parquet. It decodes a piece for each set of types, and only the others' labels."""
        tried, audit = [], Audit(self._schema, self._split)
        for piece in self._scanner.parquet_pieces(files):
            if (kind := (piece.places, piece.opened.types)) in tried and self._is_typed(piece):
                rows = self._count_labelled(piece, audit)
                yield Counted(rows, piece.file.path, piece.file.span.start, piece.position)
            else:
                tried.append(kind)
                yield from self._marked([piece.file], audit)
        # They would stand for only some of a file's rows.
        audit.findings.row_digests.clear()
        audit.keep(notes)

    def _marked(self, files: Sequence[File], audit: Audit | None) -> Iterator[Marked]:
        """Blocks are encoded in other threads while the next is parsed."""
        pending: collections.deque[Future[_Decoded]] = collections.deque()

        def finished() -> Marked:
            scanned, chunk, read, labelled = pending.popleft().result()
            if audit:
                audit.add(scanned, read, labelled)
            return Marked(chunk, scanned.block.file.path, scanned.block.start, scanned.position)

        with ThreadPoolExecutor(_DECODERS, "decoder") as pool:
            for scanned in self._scanner.blocks(files, audit.tally if audit else None):
                pending.append(pool.submit(self._encode, scanned))
                if len(pending) > _DECODERS:
                    yield finished()
            while pending:
                yield finished()

    def _is_typed(self, piece: ParquetPiece) -> bool:
        """Whether no cell can be refused. Once some of a part is trained, it cannot be mended."""
        types = [*piece.opened.types, *(pa.null() for _ in piece.opened.constants)]
        checked = (c for c in self._table.inputs if not (c.is_key and c.type != "number"))
        kinds = (types[piece.places[column.name]] for column in checked)
        return all(pa.types.is_primitive(kind) or pa.types.is_decimal(kind) for kind in kinds)

    def _count_labelled(self, piece: ParquetPiece, audit: Audit) -> int:
        """The piece's rows of this split."""
        places, position, rows = piece.places, piece.position, 0
        wanted = [places[column.name] for column in self._targets if column.name in places]
        blocks, is_every_row = piece.opened.values_of(piece.file.span, wanted)
        if not is_every_row:
            if all(self._read_targets(block, places)[1].all() for block in blocks):
                rows = self._split.count(piece.position, piece.rows)
                audit.findings.count({USED: rows, HELD_OUT: piece.rows - rows})
                return rows
            # A whole number stands for a missing label.
            blocks = piece.opened.columns_of(piece.file.span, wanted)
        for block in blocks:
            read, labelled = self._read_targets(block, places)
            rows += audit.add_targets(Scanned(block, places, position), read, labelled)
            position += len(block)
        return rows

    @functools.cached_property
    def _vocabularies(self) -> dict[str, encoding.Vocabulary]:
        words = [column for column in self._table.inputs if ids_name(column)]
        return {column.name: encoding.Vocabulary(column) for column in words}

    def _encode(self, scanned: Scanned) -> _Decoded:
        block, places, position = scanned
        read, labelled = self._read_targets(block, places)
        kept = self._split.used(position, len(block)) & labelled
        stored = dict(zip((c.name for c in self._targets), self._target_keys, strict=True))
        with np.errstate(over="ignore"):
            chunk: dict[str, np.ndarray | Ragged] = {
                key: read[name].numbers[kept].astype(np.float32) for name, key in stored.items()
            }
        for column in self._table.inputs:
            features, read[column.name] = self._features(block, places[column.name], column, kept)
            chunk.update(features)
        return _Decoded(scanned, chunk, read, labelled)

    @functools.cached_property
    def _target_keys(self) -> list[str]:
        """Each target's name among the stored columns."""
        keys, is_named = label_keys(self._schema), bool(self._schema.labels)
        return [
            WEIGHT if column.type == "weight" else keys[column.name if is_named else None]
            for column in self._targets
        ]

    def _read_targets(
        self, block: CellBlock, places: Mapping[str, int]
    ) -> tuple[dict[str, Values], np.ndarray]:
        """The labels and any weight, and which rows have every label."""
        table, found, labelled = self._table, {}, np.ones(len(block), bool)
        for column in table.labels:
            classes = self._schema.all_labels[column.name if self._schema.labels else None].classes
            found[column.name] = labels.encode(block, places[column.name], column, table, classes)
            labelled &= np.isfinite(found[column.name])
        if weight := table.weight:
            place = places.get(weight.name)
            found[weight.name] = labels.weights(block, place, weight, table, labelled)
        return {name: Values(numbers=each) for name, each in found.items()}, labelled

    def _features(
        self, block: CellBlock, place: int, column: Column, kept: np.ndarray
    ) -> tuple[Chunk, Values]:
        table, name, missing = self._table, column.name, self._table.marks(column)

        def ids(keys: np.ndarray) -> np.ndarray:
            return keys if column.is_key else self._vocabularies[name].ids(keys)

        if column.type == "category":
            words, places = cells.distinct_text(values.single(block, place, column), missing)
            keys = values.fingerprints(words, column.revision)
            return {name: ids(keys)[places[kept]]}, Values(words=words, keys=keys[places])
        if column.type == "list":
            entries, features = values.listed(block, place, column, table), {}
            if column.has_weights:
                entries, weights = lists.weighted(entries, missing)
                scaled = encoding.encode_weights(column, weights[kept[entries.rows]])
                features[name + WEIGHT_SUFFIX] = Ragged(scaled, entries.lengths(len(block))[kept])
            keys = values.fingerprints(entries.values, column.revision)
            lengths = entries.lengths(len(block))
            features[name] = Ragged(ids(keys[kept[entries.rows]]), lengths[kept])
            return features, Values(words=entries.values, keys=Ragged(keys, lengths))
        found = values.numbers(block, place, column, table)
        numbers = values.narrowed(found[kept], column)
        if column.type == "id":
            return {name: encoding.encode_ids(column, numbers)}, Values(numbers=found)
        encoded = encoding.encode_numbers(column, numbers)
        if (named := words_name(column)) and column.is_text:
            words, places = values.number_names(block, place, found, missing)
            keys = values.fingerprints(words, column.revision)[places]
            encoded[named] = ids(keys[kept] * np.isfinite(numbers))
            return encoded, Values(keys=keys)
        if named:
            encoded[named] = ids(encoding.number_keys(numbers))
        return encoded, Values(numbers=found)
