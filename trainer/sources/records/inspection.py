"""Looks inside records one at a time: to infer features, and to explain a failure to parse."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from trainer.errors import DataError, suggestion
from trainer.schema import Feature
from trainer.sources.records import examples
from trainer.sources.records.framing import RecordBlock

_SAMPLE_RECORDS = 1000
# A message keeps the memory of every value that was overwritten, so a short one parses faster.
_JOINED_RECORDS = 64
_DTYPES = {"float_list": "float32", "int64_list": "int64", "bytes_list": "string"}


@dataclasses.dataclass(frozen=True)
class Entry:
    """What a record holds under one key. `counts` has the sizes of its list, or of its steps."""

    dtype: str | None
    counts: frozenset[int]
    steps: int | None = None
    value_bytes: frozenset[int] = frozenset()

    def __str__(self) -> str:
        sizes = "/".join(map(str, sorted(self.counts)))
        text = f"{self.dtype or 'empty'}[{sizes}]"
        if len(self.value_bytes) == 1:
            text += f" of {min(self.value_bytes)} bytes"
        return text if self.steps is None else f"{self.steps} steps of {text}"


def decode(block: RecordBlock, index: int) -> tf.train.SequenceExample:
    try:
        return tf.train.SequenceExample.FromString(block.records[index])
    except DecodeError:
        raise DataError(
            f"{block.place(index)} is neither an Example nor a SequenceExample. Read other "
            "kinds of record through DatasetSource."
        ) from None


def values(stored: tf.train.Feature) -> Sequence[float | int | bytes]:
    """Returns the list inside a tf.train.Feature."""
    kind = stored.WhichOneof("kind")
    return getattr(stored, kind).value if kind else []


def cell(record: tf.train.SequenceExample, name: str, *, is_list: bool) -> object:
    """Returns what a record has under a key: None, a value or a list."""
    lists = record.feature_lists.feature_list
    stored = lists[name].feature if name in lists else [record.context.feature[name]]
    found = [np.float32(v) if isinstance(v, float) else v for each in stored for v in values(each)]
    if is_list or len(found) > 1:
        return found
    return found[0] if found else None


def entries(block: RecordBlock, index: int) -> dict[str, Entry]:
    """Returns what one record holds, by key."""
    record = decode(block, index)
    found = {name: _entry([stored], None) for name, stored in record.context.feature.items()}
    for name, steps in record.feature_lists.feature_list.items():
        found[name] = _entry(steps.feature, len(steps.feature))
    return dict(sorted(found.items()))


def _entry(lists: Sequence[tf.train.Feature], steps: int | None) -> Entry:
    dtypes = {_DTYPES.get(stored.WhichOneof("kind")) for stored in lists} - {None}
    dtype = "/".join(sorted(map(str, dtypes))) or None
    sizes = {len(value) for stored in lists for value in stored.bytes_list.value}
    return Entry(dtype, frozenset(len(values(stored)) for stored in lists), steps, frozenset(sizes))


def keys(block: RecordBlock) -> set[str]:
    """Returns the keys of all the block's records. Messages joined end to end parse as one."""
    found: set[str] = set()
    for start in range(0, len(block.records), _JOINED_RECORDS):
        joined = b"".join(block.records[start : start + _JOINED_RECORDS])
        try:
            merged = tf.train.SequenceExample.FromString(joined)
        except DecodeError:
            return {name for index in range(len(block.records)) for name in entries(block, index)}
        found.update(merged.context.feature, merged.feature_lists.feature_list)
    return found


def infer(block: RecordBlock, names: Collection[str]) -> dict[str, Feature]:
    """Infers, from a sample of the block, each of the named features that it has values for."""
    seen: dict[str, list[Entry]] = {}
    # At random, because a fixed stride could miss a key that comes in a pattern.
    shuffled = np.random.default_rng(0).permutation(len(block.records)).tolist()

    def add(indices: Iterable[int], wanted: Collection[str]) -> None:
        for index in sorted(itertools.islice(indices, _SAMPLE_RECORDS)):
            for name, entry in entries(block, index).items():
                if entry.dtype and name in wanted:
                    seen.setdefault(name, []).append(entry)

    if names:
        add(shuffled, names)
    for rare in set(names) - seen.keys():
        add((index for index in shuffled if rare.encode() in block.records[index]), [rare])
    return {name: _feature(block.path, name, found) for name, found in seen.items()}


def missing_key_error(first: RecordBlock, name: str) -> DataError:
    found = entries(first, 0)
    return DataError(
        f"{first.place(0)} lacks {name!r}, as do the records after it. Found {_listed(found)}. "
        "Name keys that the records have." + suggestion(name, found)
    )


def _feature(path: str, name: str, seen: list[Entry]) -> Feature:
    counts = sorted(set().union(*(entry.counts for entry in seen)))
    dtype = str(seen[0].dtype)
    step = () if counts == [1] else (counts[-1],)
    if seen[0].steps is None:
        is_fixed = len(counts) == 1 and counts[0] > 0
        return Feature(dtype=dtype, shape=step if is_fixed else (None,))
    if len(counts) > 1 or "/" in dtype:
        raise DataError(
            f"The steps of {name!r} in {path} differ: they hold {counts} values of {dtype}. Give "
            "every step one type and size, or leave that key out of the source's `features`."
        )
    return Feature(dtype=dtype, shape=(None, *step))


def parse_error(
    block: RecordBlock, features: Mapping[str, Feature], optional: Collection[str], cause: str
) -> DataError:
    """Returns the error for a block that did not parse, naming the first record at fault."""
    for index in range(len(block.records)):
        found = entries(block, index)
        for name, feature in features.items():
            is_absent = name not in found or not found[name].dtype
            if not (is_absent and name in optional) and not _fits(found.get(name), feature):
                return mismatch_error(block, index, name, features)
    return DataError(f"{block.place(0)} or one soon after, cannot be used: {cause}")


def mismatch_error(
    block: RecordBlock, index: int, name: str, features: Mapping[str, Feature]
) -> DataError:
    found = entries(block, index)
    problem = f"has {name!r} as {found[name]}" if name in found else f"lacks {name!r}"
    return DataError(
        f"{block.place(index)} {problem}.\n"
        f"  Expected: {_listed({key: _describe(f) for key, f in features.items()})}\n"
        f"  Found: {_listed(found)}\n"
        "Give files that hold the expected keys, or declare the source's `features`: a list "
        "whose length varies has the shape (None,)."
    )


def _describe(feature: Feature) -> str:
    count = math.prod(feature.step_shape)
    text = f"{examples.stored_type(feature).name}[{count}]"
    if examples.is_packed(feature):
        text = f"string[1] of {count} bytes"
    return f"any number of steps of {text}" if feature.is_sequence else text


def _fits(entry: Entry | None, feature: Feature) -> bool:
    if entry is None or entry.dtype is None:
        return feature.is_sequence
    if entry.dtype != examples.stored_type(feature).name:
        return False
    if feature.is_sequence and entry.steps is None:
        return not feature.step_shape
    if not feature.is_sequence and entry.steps is not None:
        return False
    count = math.prod(feature.step_shape)
    if examples.is_packed(feature):
        return entry.counts == {1} and entry.value_bytes == {count}
    return entry.counts == {count}


def _listed(items: Mapping[str, object]) -> str:
    return ", ".join(f"{name}: {item}" for name, item in items.items()) or "no keys"
