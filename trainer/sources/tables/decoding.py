"""Turns a table's files into the features that a schema describes."""

import collections
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.features import encoding
from trainer.features.columns import ids_name
from trainer.schema import Column, Feature, Schema
from trainer.sources.cache.rows import Chunk, Ragged
from trainer.sources.files import File
from trainer.sources.tables import cells, labels, values
from trainer.sources.tables.inference import Selector, blocks
from trainer.sources.tables.reading import CellBlock, omissions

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


def decode(
    files: Sequence[File],
    schema: Schema,
    needs_weight: bool,
    is_used: Selector,
    notes: dict[str, Any],
) -> Iterator[Chunk]:
    """The rows in file order. Blocks are encoded in other threads while the next is parsed.

    Unless it `needs_weight`, a file may lack the weight's column, and its rows then weigh 1.
    """
    table = schema.table
    assert table
    encoder = _Encoder(schema)
    pending: collections.deque[Future[tuple[Chunk, int]]] = collections.deque()
    remarks: dict[str, list[str]] = {}
    notes.update(unlabelled=0)

    def finished() -> Chunk:
        chunk, unlabelled = pending.popleft().result()
        notes["unlabelled"] += unlabelled
        return chunk

    with ThreadPoolExecutor(_DECODERS, "decoder") as pool:
        position = 0
        needed = [*table.inputs, *table.labels, *filter(None, [table.weight] * needs_weight)]
        for block, places in blocks(files, table, needed):
            pending.append(
                pool.submit(encoder.encode, block, places, is_used(position, len(block)))
            )
            position += len(block)
            remarks[block.file.path] = block.file.notes
            if len(pending) > _DECODERS:
                yield finished()
        while pending:
            yield finished()
    notes["files"] = {path: said for path, each in remarks.items() if (said := omissions(each))}


class _Encoder:
    def __init__(self, schema: Schema) -> None:
        assert schema.table
        self._table, self._schema = schema.table, schema
        words = [column for column in self._table.inputs if ids_name(column)]
        self._vocabularies = {column.name: encoding.Vocabulary(column) for column in words}

    def encode(
        self, block: CellBlock, places: dict[str, int], used: np.ndarray
    ) -> tuple[Chunk, int]:
        """The `used` rows that have every label, and how many had not."""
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
        chunk: dict[str, Any] = {stored: found[kept] for stored, found in targets.items()}
        for column in table.inputs:
            chunk.update(self._features(block, places[column.name], column, kept))
        return chunk, int(used.sum() - kept.sum())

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
