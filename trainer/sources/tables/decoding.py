"""Turns a table's files into the features that a schema describes."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.features import encoding
from trainer.schema import WEIGHT_SUFFIX, Column, Feature, Schema
from trainer.sources.base import ColumnCodes
from trainer.sources.chunks import Chunk, LocatedChunk, Notes, Ragged, map_in_threads
from trainer.sources.files import File
from trainer.sources.findings import HELD_OUT, USED
from trainer.sources.tables import cells, labels, lists, values
from trainer.sources.tables.audit import Audit, ReadValues
from trainer.sources.tables.scanning import ParquetPiece, Scanner, Split
from trainer.sources.tables.settings import plain_name
from trainer.sources.tables.table_file import CellBlock
from trainer.sources.tables.values import ColumnValues

_DECODERS = 2


class Decoder:
    """Decodes the rows of one split, as a schema describes them.

    Unless it `needs_weight`, a file may lack the weight's column, and its rows then weigh 1.
    `columns` describes its chunks. They have each label and any weight under its column's name
    after a space, which no feature's name starts with.
    """

    def __init__(self, schema: Schema, needs_weight: bool, split: Split) -> None:
        assert schema.table
        self._table = table = schema.table
        self._schema, self._split = schema, split
        self._targets = [c.name for c in table.columns if c.type in ("label", "weight")]
        self.label_columns = {schema.label_key(c): f" {c.name}" for c in table.labels}
        self.weight_column = f" {table.weight.name}" if table.weight else ""
        stored = {self.label_columns[key]: each.feature for key, each in schema.all_labels.items()}
        if table.weight:
            stored[self.weight_column] = Feature(dtype="float32")
        self.columns = {**schema.features, **stored}
        self._scanner = Scanner(table, needs_weight=needs_weight)

    def decode(self, files: Sequence[File], notes: Notes) -> Iterator[LocatedChunk]:
        """Yields the rows in file order."""
        # A piece was audited with its whole file, before that was cut.
        audit = Audit(self._schema, self._split) if files[0].span.position is None else None
        yield from self._chunks(files, audit)
        if audit:
            audit.save_to(notes)

    def count(self, files: Sequence[File], notes: Notes) -> Iterator[LocatedChunk]:
        """Counts the rows of Parquet files. It decodes only one piece for each set of types."""
        decoded_kinds, audit = [], Audit(self._schema, self._split)
        for piece in self._scanner.parquet_pieces(files):
            kind = (piece.opened.indices, piece.opened.types)
            if kind in decoded_kinds and self._cannot_fail(piece):
                rows = self._count_labelled(piece, audit)
                yield LocatedChunk({}, piece.file.path, piece.file.span.start, piece.position, rows)
            else:
                decoded_kinds.append(kind)
                yield from self._chunks([piece.file], audit)
        # They would stand for only some of a file's rows.
        audit.findings.row_digests.clear()
        audit.save_to(notes)

    def column(self, files: Sequence[File], name: str) -> ColumnCodes:
        """Reads one column as text, whatever the run makes of it. A file may lack it."""
        table = self._table
        alike = [c for c in table.columns if plain_name(c.name) == plain_name(name)]
        column = next((c for c in alike if c.name == name), alike[0] if alike else None)
        if column is None:
            column = Column(name=name, type="ignore")
            table = table.with_columns([column])
        texts = []
        for block in Scanner(table).blocks(files):
            kept = self._split.used(block.position, len(block)) & self._read_targets(block)[1]
            text = pa.repeat("", len(block))
            if column.name in block.file.indices:
                given = ColumnValues(block, column)
                text = cells.text(given.scalars(), given.missing)
            texts.append(text.filter(kept))
        joined = pa.chunked_array(texts)
        words = [word for word in pc.unique(joined).to_pylist() if word]
        codes = pc.fill_null(pc.index_in(joined, pa.array(words, joined.type)), -1)
        return ColumnCodes(codes.to_numpy(), words)

    def _chunks(self, files: Sequence[File], audit: Audit | None) -> Iterator[LocatedChunk]:
        blocks = self._scanner.blocks(files, audit.findings if audit else None)
        for block, chunk, read, labelled in map_in_threads(self._encode, blocks, _DECODERS):
            if audit:
                audit.add(block, read, labelled)
            yield LocatedChunk(chunk, block.file.path, block.start, block.position)

    def _cannot_fail(self, piece: ParquetPiece) -> bool:
        """Returns whether a piece's types rule out any cell that decoding would refuse.

        Such a cell must be found now: once some of a part is trained, it cannot be mended.
        """
        types = [*piece.opened.types, *(pa.null() for _ in piece.opened.constants)]
        parsed = [c for c in self._table.inputs if c.type == "number" or not c.is_key]
        kinds = [types[piece.opened.indices[column.name]] for column in parsed]
        return all(pa.types.is_primitive(kind) or pa.types.is_decimal(kind) for kind in kinds)

    def _count_labelled(self, piece: ParquetPiece, audit: Audit) -> int:
        """Counts a piece's labelled rows of this split, reading only its labels and weights."""
        summary = piece.opened.footer_values(piece.file.span, self._targets)
        if summary and self._read_targets(summary)[1].all():
            rows = self._split.count(piece.position, piece.rows)
            audit.findings.count(USED, rows)
            audit.findings.count(HELD_OUT, piece.rows - rows)
            return rows
        blocks = piece.opened.read_columns(piece.file.span, self._targets)
        return sum(audit.add_targets(block, *self._read_targets(block)) for block in blocks)

    @functools.cached_property
    def _vocabularies(self) -> dict[str, encoding.Vocabulary]:
        columns = [column for column in self._table.inputs if column.ids_name]
        return {column.name: encoding.Vocabulary(column) for column in columns}

    def _encode(
        self, block: CellBlock
    ) -> tuple[CellBlock, Chunk, dict[str, ReadValues], np.ndarray]:
        """Returns the block, its used rows, what was read of all rows, and which are labelled."""
        read, labelled = self._read_targets(block)
        kept = self._split.used(block.position, len(labelled)) & labelled
        chunk: dict[str, np.ndarray | Ragged] = {}
        with np.errstate(over="ignore"):
            for name in self._targets:
                chunk[f" {name}"] = read[name].numbers[kept].astype(np.float32)
        for column in self._table.inputs:
            features, read[column.name] = self._features(ColumnValues(block, column), kept)
            chunk.update(features)
        return block, chunk, read, labelled

    def _read_targets(self, block: CellBlock) -> tuple[dict[str, ReadValues], np.ndarray]:
        """Returns the labels and any weight, and which rows have every label."""
        found, labelled = {}, np.ones(len(block), bool)
        for column in self._table.labels:
            classes = self._schema.classes_of(column)
            found[column.name] = labels.encode(ColumnValues(block, column), classes)
            labelled &= np.isfinite(found[column.name])
        weight = self._table.weight
        if weight and weight.name in block.file.indices:
            found[weight.name] = labels.weights(ColumnValues(block, weight), labelled)
        elif weight:
            found[weight.name] = np.ones(len(labelled))
        return {name: ReadValues(numbers) for name, numbers in found.items()}, labelled

    def _features(self, given: ColumnValues, kept: np.ndarray) -> tuple[Chunk, ReadValues]:
        """Returns a column's features for the `kept` rows, and what was read of all rows."""
        column, name = given.column, given.column.name

        def ids(keys: np.ndarray) -> np.ndarray:
            return keys if column.is_key else self._vocabularies[name].ids(keys)

        if column.type == "category":
            words, codes = cells.distinct_text(given.scalars(), given.missing)
            keys = values.fingerprints(words, column.revision)
            return {name: ids(keys)[codes[kept]]}, ReadValues(words=words, keys=keys[codes])
        if column.type == "list":
            entries, features = given.entries(), {}
            if column.has_weights:
                entries, weights = lists.split_weights(entries, given.missing)
                scaled = encoding.encode_weights(column, weights[kept[entries.rows]])
                features[name + WEIGHT_SUFFIX] = Ragged(scaled, entries.lengths(len(kept))[kept])
            keys = values.fingerprints(entries.values, column.revision)
            lengths = entries.lengths(len(kept))
            features[name] = Ragged(ids(keys[kept[entries.rows]]), lengths[kept])
            return features, ReadValues(words=entries.values, keys=Ragged(keys, lengths))
        exact = given.numbers()
        numbers = values.narrowed(exact[kept], column)
        if column.type == "id":
            return {name: encoding.encode_ids(column, numbers)}, ReadValues(exact)
        encoded, value_name = encoding.encode_numbers(column, numbers), column.value_name
        if value_name and column.is_text:
            words, codes = given.number_names(exact)
            keys = values.fingerprints(words, column.revision)[codes]
            encoded[value_name] = ids(np.where(np.isfinite(numbers), keys[kept], 0))
            return encoded, ReadValues(keys=keys)
        if value_name:
            encoded[value_name] = ids(encoding.number_keys(numbers))
        return encoded, ReadValues(exact)
