"""Raw table values to features, in NumPy, for training.

tensors.py does the same for serving. The two must agree exactly, and for as long as stored runs
exist. This one is without TensorFlow, because running an op would create devices before the task
has configured them.
"""

import re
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
    (r"^-0$", "0"),
)
# How Arrow and spreadsheets print a large whole number that they hold as a float.
PRINTED_FLOAT = r"^-?[1-9](\.[0-9]+)?[eE]\+1[0-7]$"

# A text's key is its fingerprint plus this, so it is also the key of "", and of no row.
MISSING_KEY = -(2**63)
NUMBER_KEY_OFFSET = 2**31 + 1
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


def number_keys(values: np.ndarray) -> np.ndarray:
    """A key for each float32, from its bits, and 0 for a missing one."""
    bits = (values + np.float32(0)).view(np.int32).astype(np.int64)
    return np.where(np.isfinite(values), bits + NUMBER_KEY_OFFSET, 0)


def missing_numbers(missing: Iterable[str]) -> list[float]:
    return [float(mark) for mark in missing if re.fullmatch(r"-?\d+(\.\d*)?", mark)]


def stored_spellings(column: Column) -> dict[str, str]:
    """For the whole numbers that a vocabulary of the first revision has as printed floats."""
    printed = [word for word in column.vocabulary if "+" in word and re.match(PRINTED_FLOAT, word)]
    found = {str(int(float(word))): word for word in printed if float(word).is_integer()}
    return {word: found[word] for word in found.keys() - set(column.vocabulary)} if found else {}


class Vocabulary:
    """Maps keys to ids. Searching sorted keys spares an export any table to initialise."""

    def __init__(self, column: Column) -> None:
        self._of_numbers = column.type == "number" and not column.is_text
        ids = {word: index for index, word in enumerate(["", *column.vocabulary])}
        self.size = 1 + len(column.vocabulary)
        ids |= {word: ids[stored] for word, stored in stored_spellings(column).items()}
        keys = self.keys_of(ids)
        order = np.argsort(keys)
        self.keys, self.key_ids = keys[order], np.array([*ids.values()], np.int32)[order]
        self.buckets = column.hash_buckets

    def keys_of(self, words: Iterable[str]) -> np.ndarray:
        if self._of_numbers:
            return number_keys(np.array([float(word or "nan") for word in words], np.float32))
        return fingerprints_of(words)

    def ids(self, keys: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.keys, keys, side="right") - 1
        unknown = self.size + keys % self.buckets if self.buckets else 0
        return np.where(self.keys[places] == keys, self.key_ids[places], unknown).astype(np.int32)


def encode_numbers(column: Column, values: np.ndarray) -> dict[str, np.ndarray]:
    present = np.isfinite(values)
    if column.type == "raw":
        return {column.name: np.where(present, values, np.float32(0))}
    with np.errstate(over="ignore"):
        scaled = (values - np.float32(column.mean)) * np.float32(1 / column.scale)
    features = {column.name: np.where(present, scaled, np.float32(0))}
    if column.type == "vector":
        return features
    buckets = np.searchsorted(np.array(column.boundaries, np.float32), values, side="right") + 1
    return {**features, column.name + BUCKET_SUFFIX: np.where(present, buckets, 0).astype(np.int32)}


def encode_ids(column: Column, values: np.ndarray) -> np.ndarray:
    return np.where((values >= 0) & (values < column.limit), values, column.limit).astype(np.int32)
