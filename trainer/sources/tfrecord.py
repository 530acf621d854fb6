"""Rows from TFRecord files of Examples or SequenceExamples."""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError
from trainer.schema import Feature
from trainer.sources.cache.rows import Chunk, Ragged
from trainer.sources.cache.shards import Marked
from trainer.sources.cached import CachedSource
from trainer.sources.files import File, NoRows, Paths, no_rows
from trainer.sources.findings import CORRUPT, UNLABELLED, Findings
from trainer.sources.records import examples, framing, inspection
from trainer.sources.records.parsing import parse_blocks


class TFRecordSource(CachedSource):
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
        self._declared = None if features is None else _declarations(features)
        self._max_corrupt = checks.whole(
            f"{self._name}.max_corrupt_records", max_corrupt_records, minimum=0
        )

    def _settings(self) -> object:
        return self._max_corrupt

    def _chosen_features(self) -> dict[str, Feature | None] | None:
        return self._declared

    def _infer(self, files: list[File], *, targets_only: bool = False) -> dict[str, Feature]:
        wanted = {} if targets_only else dict(self._declared or {})
        wanted |= {name: (self._declared or {}).get(name) for name in self._targets}
        unknown = {name for name, feature in wanted.items() if feature is None}
        takes_all, found = self._declared is None and not targets_only, dict[str, Feature]()
        # A key may first appear in any record.
        for block in _blocks(files, self._damage()):
            keys = inspection.keys(block)
            found |= inspection.infer(block, (keys if takes_all else keys & unknown) - found.keys())
            if not takes_all and unknown <= found.keys():
                break
        for name in sorted(unknown - found.keys()):
            raise inspection.lacking(self._first_block(files), name)
        if takes_all:
            return dict(sorted(found.items()))
        return {name: feature or found[name] for name, feature in wanted.items()}

    def _decode(
        self, files: Sequence[File], columns: Mapping[str, Feature], findings: Findings
    ) -> Iterator[Marked]:
        # The whole has been judged, before it was cut into pieces.
        is_piece = files[0].span.position is not None
        damage = framing.Damage(sys.maxsize, "") if is_piece else self._damage()
        # A key that no record has is taken for a mistake, and not for missing values.
        unseen = {name for name, column in columns.items() if not column.is_optional}
        absent: collections.Counter[str] = collections.Counter()
        block = None
        for parsed in parse_blocks(_blocks(files, damage), columns, [str(self._weight)]):
            block, chunk = parsed.block, parsed.chunk
            for name, values in chunk.items():
                if not isinstance(values, Ragged):
                    if not np.all(parsed.absent.get(name, False)):
                        unseen.discard(name)
                elif len(values.values):
                    unseen.discard(name)
                elif examples.step_shape(columns[name]) and not is_piece:
                    _require(block, [name], columns)
            absent.update({name: int(rows.sum()) for name, rows in parsed.absent.items()})
            unlabelled = [rows for n, rows in parsed.absent.items() if n in self._labels.values()]
            if unlabelled:
                chunk = _without(chunk, np.any(unlabelled, 0))
                findings.count({UNLABELLED: int(np.any(unlabelled, 0).sum())})
            if not (is_piece or self.names_its_features):
                findings.add_unused(sorted(inspection.keys(block) - columns.keys()))
            yield Marked(chunk, block.path, block.start)
        if block is not None and not is_piece:
            _require(block, sorted(unseen), columns)
        findings.absent = absent
        findings.count({CORRUPT: len(damage.places)})
        if places := damage.places:
            doubt = f"Skipped {len(places)} corrupt records: {'; '.join(places[:10])}."
            findings.doubts["corrupt"] = doubt

    def _can_cut(self, file: File) -> bool:
        return framing.is_plain(file)

    def _first_block(self, files: list[File]) -> framing.RecordBlock:
        for block in _blocks(files, self._damage()):
            return block
        raise no_rows(files[0].path)

    def _damage(self) -> framing.Damage:
        remedy = f"Write the file again, or raise {self._name}.max_corrupt_records to skip some."
        return framing.Damage(self._max_corrupt, remedy)


def _blocks(files: Sequence[File], damage: framing.Damage) -> Iterator[framing.RecordBlock]:
    for file in files:
        with contextlib.suppress(NoRows):
            yield from framing.blocks(file, damage)


def _without(chunk: Chunk, rows: np.ndarray) -> Chunk:
    return {
        name: Ragged(found.values[~rows.repeat(found.lengths)], found.lengths[~rows])
        if isinstance(found, Ragged)
        else found[~rows]
        for name, found in chunk.items()
    }


def _require(
    block: framing.RecordBlock, names: Sequence[str], columns: Mapping[str, Feature]
) -> None:
    for name in names:
        if name not in inspection.entries(block, 0):
            raise inspection.mismatch(block, 0, name, columns)


def _declarations(features: Any) -> dict[str, Feature | None]:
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


def _is_valid(feature: Any) -> bool:
    try:
        sizes = list(feature.shape)
        dtype = tf.as_dtype(feature.dtype)
    except (AttributeError, TypeError):
        return False
    return (
        isinstance(feature.dtype, str)
        and (dtype.is_floating or dtype.is_integer or dtype in (tf.bool, tf.string))
        and all(isinstance(n, int) and n > 0 for n in sizes[sizes[:1] == [None] :])
    )
