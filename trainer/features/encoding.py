"""Raw table values to features, in NumPy, for training.

tensors.py does the same for serving. The two must agree exactly, and for as long as stored runs
exist. This one is without TensorFlow, because running an op would create devices before the task
has configured them.
"""

from collections.abc import Iterable

import numpy as np

from trainer.features.columns import BUCKET_SUFFIX, Column

# Trimmed from both ends of a cell.
PADDING = " \t\r\n\0\u00a0\u200b\u3000\ufeff"
# Spreadsheets and data frames respell booleans and whole numbers. These patterns are for RE2.
RESPELLINGS = (
    (r"^(True|TRUE)$", "true"),
    (r"^(False|FALSE)$", "false"),
    (r"^(-?[0-9]+)\.0+$", r"\1"),
)

PRIME = 2**31 - 1
POWERS = np.array(
    [[pow(base, i + 1, PRIME) for i in range(1024)] for base in (742938285, 1343714438)]
)


def fingerprints(data: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Two polynomial hashes, as one 62-bit key, of each string whose bytes are in `data`."""
    ends = np.cumsum(lengths, dtype=np.int64)
    starts = ends - lengths
    places = (np.arange(len(data)) - np.repeat(starts, lengths)) & (POWERS.shape[1] - 1)
    codes = data.astype(np.int64) + 1
    keys = np.zeros(len(lengths), np.int64)
    sums = np.zeros(len(data) + 1, np.int64)
    for weights in POWERS:
        np.cumsum(codes * weights.take(places), out=sums[1:])
        keys = keys * PRIME + (sums[ends] - sums[starts]) % PRIME
    return keys


def fingerprints_of(values: Iterable[str]) -> np.ndarray:
    encoded = [value.encode() for value in values]
    lengths = np.fromiter(map(len, encoded), np.int64)
    return fingerprints(np.frombuffer(b"".join(encoded), np.uint8), lengths)


class Vocabulary:
    """Maps fingerprints to ids. Searching sorted keys spares an export any table to initialise."""

    def __init__(self, column: Column) -> None:
        keys = fingerprints_of(["", *column.vocabulary])
        self.key_ids = np.argsort(keys).astype(np.int32)
        self.keys = keys[self.key_ids]
        self.buckets = column.hash_buckets

    def ids(self, keys: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.keys, keys, side="right") - 1
        unknown = len(self.keys) + keys % self.buckets if self.buckets else 0
        return np.where(self.keys[places] == keys, self.key_ids[places], unknown).astype(np.int32)


def encode_numbers(column: Column, values: np.ndarray) -> dict[str, np.ndarray]:
    present = np.isfinite(values)
    if column.type == "raw":
        return {column.name: np.where(present, values, np.float32(0))}
    with np.errstate(over="ignore"):
        scaled = (values - np.float32(column.mean)) * np.float32(1 / column.scale)
    buckets = np.searchsorted(np.array(column.boundaries, np.float32), values, side="right") + 1
    return {
        column.name: np.where(present, scaled, np.float32(0)),
        column.name + BUCKET_SUFFIX: np.where(present, buckets, 0).astype(np.int32),
    }


def encode_ids(column: Column, values: np.ndarray) -> np.ndarray:
    return np.where((values >= 0) & (values < column.limit), values, column.limit).astype(np.int32)
