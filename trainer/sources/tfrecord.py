"""Rows from TFRecord files of Examples or SequenceExamples."""

import collections
import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError
from trainer.schema import Feature
from trainer.sources.chunks import Chunk, LocatedChunk, Ragged, converted, map_in_threads
from trainer.sources.files import File, NoRows, Paths, no_rows
from trainer.sources.findings import CORRUPT, UNLABELLED, Findings
from trainer.sources.records import examples, framing, inspection
from trainer.sources.records.framing import RecordBlock
from trainer.sources.tensor_files import TensorFileSource

v1 = tf.compat.v1


class TFRecordSource(TensorFileSource):
    """Reads plain or compressed records. `label` is a key or a list of them, and `weight` a key.

    `features` is a list of keys, or a dict of key to Feature; what it leaves open is inferred.
    Up to `max_corrupt_records` damaged records are skipped, with a warning.
    """

    suffixes = framing.SUFFIXES

    def __init__(
        self,
        files: Paths,
        *,
        label: str | Sequence[str] | None = "label",
        weight: str | None = None,
        features: Sequence[str] | Mapping[str, Feature | None] | None = None,
        max_corrupt_records: int = 0,
        parts: str | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        super().__init__(files, parts, exclude, label, weight)
        self._chosen_features = None if features is None else _declarations(features)
        self._cache_settings = self._max_corrupt = checks.whole(
            f"{self._name}.max_corrupt_records", max_corrupt_records, minimum=0
        )

    def _infer(self, files: list[File], *, targets_only: bool = False) -> dict[str, Feature]:
        chosen = self._chosen_features or {}
        wanted = {} if targets_only else dict(chosen)
        wanted |= {name: chosen.get(name) for name in self._targets}
        unknown = {name for name, feature in wanted.items() if feature is None}
        takes_all, found = self._chosen_features is None and not targets_only, dict[str, Feature]()
        # A key may first appear in any record.
        for block in _blocks(files, self._corrupt_records()):
            keys = inspection.keys(block)
            found |= inspection.infer(block, (keys if takes_all else keys & unknown) - found.keys())
            if not takes_all and unknown <= found.keys():
                break
        lacking = unknown - found.keys()
        if lacking:
            raise inspection.missing_key_error(self._first_block(files), min(lacking))
        if takes_all:
            return dict(sorted(found.items()))
        return {name: feature or found[name] for name, feature in wanted.items()}

    def _decode(
        self, files: Sequence[File], columns: Mapping[str, Feature], findings: Findings
    ) -> Iterator[LocatedChunk]:
        # A piece was checked with its whole file, before that was cut.
        is_piece = files[0].span.position is not None
        corrupt = framing.CorruptRecords(sys.maxsize, "") if is_piece else self._corrupt_records()
        parser = _shared_parser(tuple(columns.items()), self._weight)
        # A key that no record has is taken for a mistake, and not for missing values.
        unseen = {name for name, column in columns.items() if not column.is_optional}
        absences: collections.Counter[str] = collections.Counter()
        block, threads = None, min(8, os.cpu_count() or 1)
        for block, chunk, absent in map_in_threads(parser.parse, _blocks(files, corrupt), threads):
            for name, values in chunk.items():
                if isinstance(values, Ragged) and not len(values.values):
                    if columns[name].step_shape and not is_piece:
                        _require(block, [name], columns)
                elif name not in absent or not absent[name].all():
                    unseen.discard(name)
            absences.update({name: int(rows.sum()) for name, rows in absent.items()})
            unlabelled = [rows for name, rows in absent.items() if name in self._labels.values()]
            if unlabelled:
                kept = ~np.any(unlabelled, 0)
                chunk = {
                    n: v.where(kept) if isinstance(v, Ragged) else v[kept] for n, v in chunk.items()
                }
                findings.count(UNLABELLED, (~kept).sum())
            if not (is_piece or self.names_its_features):
                findings.add_unused(sorted(inspection.keys(block) - columns.keys()))
            yield LocatedChunk(chunk, block.path, block.start)
        if block is not None and not is_piece:
            _require(block, sorted(unseen), columns)
        findings.absent = absences
        findings.count(CORRUPT, len(corrupt.places))
        if corrupt.places:
            count, shown = len(corrupt.places), "; ".join(corrupt.places[:10])
            findings.warnings["corrupt"] = f"Skipped {count} corrupt records: {shown}."

    def _can_cut(self, file: File) -> bool:
        return framing.is_plain(file)

    def _first_block(self, files: list[File]) -> RecordBlock:
        for block in _blocks(files, self._corrupt_records()):
            return block
        raise no_rows(files[0].path)

    def _corrupt_records(self) -> framing.CorruptRecords:
        remedy = f"Write the file again, or raise {self._name}.max_corrupt_records to skip some."
        return framing.CorruptRecords(self._max_corrupt, remedy)


def _blocks(files: Sequence[File], corrupt: framing.CorruptRecords) -> Iterator[RecordBlock]:
    for file in files:
        with contextlib.suppress(NoRows):
            yield from framing.blocks(file, corrupt)


def _require(block: RecordBlock, names: Sequence[str], columns: Mapping[str, Feature]) -> None:
    """Refuses a block whose first record lacks one of these keys."""
    for name in names:
        if name not in inspection.entries(block, 0):
            raise inspection.mismatch_error(block, 0, name, columns)


def _declarations(features: object) -> dict[str, Feature | None]:
    """Validates TFRecordSource.features, and returns it as a dict."""
    declared = dict.fromkeys(features) if isinstance(features, list | tuple) else features
    if not isinstance(declared, Mapping) or not all(
        isinstance(name, str) and (feature is None or _is_valid(feature))
        for name, feature in declared.items()
    ):
        raise ConfigError(
            f"TFRecordSource.features is {features!r}. Give a list of keys, or a dict such as "
            "{'tokens': Feature(dtype='int64', shape=(None,))}; only a first size may be None."
        )
    return {
        name: feature and dataclasses.replace(feature, shape=tuple(feature.shape))
        for name, feature in declared.items()
    }


def _is_valid(feature: object) -> bool:
    if not (isinstance(feature, Feature) and isinstance(feature.dtype, str)):
        return False
    try:
        sizes, dtype = list(feature.shape), tf.as_dtype(feature.dtype)
    except TypeError:
        return False
    if sizes[:1] == [None]:
        del sizes[0]
    is_storable = dtype.is_floating or dtype.is_integer or dtype in (tf.bool, tf.string)
    return is_storable and all(isinstance(size, int) and size > 0 for size in sizes)


class _Parser:
    """Parses blocks of records with TensorFlow's ops. Records may lack any key but `required`.

    It parses strictly, which is quicker, until a record lacks a key.
    """

    def __init__(self, columns: Sequence[tuple[str, Feature]], required: str | None) -> None:
        self._features = features = dict(columns)
        # As a list of any length, a key may be absent or empty.
        self._optional = {
            name: Feature(dtype=examples.stored_type(feature).name, shape=(None,))
            for name, feature in features.items()
            if not (name == required or feature.is_sequence or examples.is_packed(feature))
        }
        with tf.Graph().as_default() as graph:
            self._serialized = v1.placeholder(tf.string, [None])
            self._fetches = self._parse_ops(features)
            self._lenient = self._parse_ops({**features, **self._optional})
        # With -1, each call runs on the thread that made it.
        config = v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = v1.Session(graph=graph, config=config)

    def parse(self, block: RecordBlock) -> tuple[RecordBlock, Chunk, dict[str, np.ndarray]]:
        """Returns the block, its rows and, for each key that some records lack, which those are."""
        fetches, chunk, absent = self._fetches, {}, {}
        try:
            parsed = self._session.run(fetches, {self._serialized: np.array(block.records, object)})
        except (tf.errors.OpError, UnicodeDecodeError) as error:
            if fetches is self._lenient:
                cause = str(error).split("\n\n")[0]
                raise inspection.parse_error(block, self._features, self._optional, cause) from None
            self._fetches = self._lenient
            return self.parse(block)
        for name, feature in self._features.items():
            values = parsed[name]
            if isinstance(values, Ragged) and not feature.is_sequence:
                if not values.lengths.all():
                    absent[name] = values.lengths == 0
                values = self._filled(block, name, values)
            chunk[name] = converted(values, feature, f"{name!r} in {block.path}")
        return block, chunk, absent

    def _parse_ops(self, features: Mapping[str, Feature]) -> dict[str, tf.Tensor | Ragged]:
        ops = examples.parse(self._serialized, features)
        for name, value in ops.items():
            if isinstance(value, tf.RaggedTensor):
                ops[name] = Ragged(value.values, value.row_lengths())
        return ops

    def _filled(self, block: RecordBlock, name: str, lists: Ragged) -> np.ndarray:
        """Returns a feature that was parsed as lists in its own shape, filling the empty ones."""
        filler = examples.absent(self._features[name])
        if not np.isin(lists.lengths, (0, filler.size)).all():
            cause = f"{name!r} has another length"
            raise inspection.parse_error(block, self._features, self._optional, cause)
        filled = np.repeat(filler[None], len(lists.lengths), 0).astype(lists.values.dtype)
        filled[lists.lengths > 0] = lists.values.reshape(-1, *filler.shape)
        return filled


# Making a parser takes longer than parsing a small shard.
_shared_parser = functools.lru_cache(maxsize=4)(_Parser)
