"""Raw table values to features, in NumPy, for training.

tensors.py does the same for serving. The two must agree exactly, and for as long as stored runs
exist. This one is without TensorFlow, because running an op would create devices before the task
has configured them.
"""

import re
from collections.abc import Iterable

import numpy as np

from trainer.schema import BUCKET_SUFFIX, REVISION, Column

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
_BASES = (742938285, 1343714438)
_PERIOD = 1024
# The weight of a byte is a base's power, by each 10 bits of its place: [bits, base, those bits].
POWERS = np.array(
    [
        [[pow(base, digit * step + first, PRIME) for digit in range(_PERIOD)] for base in _BASES]
        for step, first in ((1, 1), (_PERIOD, 0), (_PERIOD**2, 0))
    ]
)

# A value of a list and its weight.
WEIGHTED = r"(?s)^(.*)[:=]\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)$"
# A list as Python, JSON, NumPy, R, Spark or a database prints it.
_PRINTED_LISTS = (
    r"""[\[{]\s*(?:[ub]?['"].*|np\..*|.*,.*|[-+.0-9eE\s]*)[\]}]""",
    r"""\((?:\s*['"0-9-].*,.*)?\)""",
    r"(?:c|set|frozenset|Counter|array|List|Map|Vector|WrappedArray|ArrayBuffer|ArraySeq)\(.*\)",
)
ANY_BRACKETS = r"[\[{].*[\]}]"


def printed_list(*, is_bracketed: bool) -> str:
    """Returns the pattern of a cell that is a whole list. "[a]" is one only if `is_bracketed`."""
    forms = (*_PRINTED_LISTS, ANY_BRACKETS) if is_bracketed else _PRINTED_LISTS
    return f"(?s)^(?:{'|'.join(forms)})$"


def powers_at(revision: int) -> np.ndarray:
    """Returns a revision's weights for fingerprints. Those of the first repeat each 1,024 bytes."""
    return POWERS if revision > 1 else POWERS[:1]


def fingerprints(data: np.ndarray, lengths: np.ndarray, revision: int = REVISION) -> np.ndarray:
    """Hashes each string whose bytes are in `data` to 62 bits, with two polynomials."""
    ends = np.cumsum(lengths, dtype=np.int64)
    starts = ends - lengths
    places = np.arange(len(data)) - np.repeat(starts, lengths)
    digits, by_place = np.arange(lengths.max(initial=0)), np.ones((len(_BASES), 1), np.int64)
    for powers in powers_at(revision):
        by_place, digits = by_place * powers[:, digits % _PERIOD] % PRIME, digits // _PERIOD
    codes = data.astype(np.int64) + 1
    keys = np.zeros(len(lengths), np.int64)
    sums = np.zeros(len(data) + 1, np.int64)
    for weights in by_place:
        np.cumsum(codes * weights.take(places), out=sums[1:])
        keys = keys * PRIME + (sums[ends] - sums[starts]) % PRIME
    return keys


def fingerprints_of(values: Iterable[str], revision: int) -> np.ndarray:
    encoded = [value.encode() for value in values]
    lengths = np.fromiter(map(len, encoded), np.int64)
    return fingerprints(np.frombuffer(b"".join(encoded), np.uint8), lengths, revision)


@np.errstate(over="ignore")
def keys_of(words: Iterable[str], column: Column) -> np.ndarray:
    """Returns the fingerprint of each of a column's values, and 0 for ""."""
    if column.type == "number" and not column.is_text:
        return number_keys(np.array([float(word or "nan") for word in words], np.float32))
    return fingerprints_of(words, column.revision)


def number_keys(values: np.ndarray) -> np.ndarray:
    """Returns a key for each float32, from its bits, and 0 for a missing one."""
    bits = (values + np.float32(0)).view(np.int32).astype(np.int64)
    return np.where(np.isfinite(values), bits + NUMBER_KEY_OFFSET, 0)


def missing_numbers(missing: Iterable[str]) -> list[float]:
    """Returns the marks for a missing value that are numbers, such as -999."""
    return [float(mark) for mark in missing if re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", mark)]


def stored_spellings(column: Column) -> dict[str, str]:
    """Maps whole numbers to the printed floats that a vocabulary of revision 1 has for them."""
    printed = [word for word in column.vocabulary if "+" in word and re.match(PRINTED_FLOAT, word)]
    found = {str(int(float(word))): word for word in printed if float(word).is_integer()}
    return {word: found[word] for word in found.keys() - set(column.vocabulary)} if found else {}


class Vocabulary:
    """Maps keys to ids. Searching sorted keys spares an export any table to initialise."""

    def __init__(self, column: Column) -> None:
        ids = {word: index for index, word in enumerate(["", *column.vocabulary])}
        self.size = 1 + len(column.vocabulary)
        ids |= {word: ids[stored] for word, stored in stored_spellings(column).items()}
        keys = keys_of(ids, column)
        order = np.argsort(keys)
        self.keys, self.key_ids = keys[order], np.array([*ids.values()], np.int32)[order]
        self.buckets = column.hash_buckets

    def ids(self, keys: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.keys, keys, side="right") - 1
        unknown = self.size + keys % self.buckets if self.buckets else 0
        return np.where(self.keys[places] == keys, self.key_ids[places], unknown).astype(np.int32)


def encode_numbers(column: Column, values: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the features of a number, a date or a vector: scaled, and any buckets."""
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


def encode_weights(column: Column, weights: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = weights.astype(np.float32)
    return np.where(np.isfinite(narrow), narrow * np.float32(1 / column.scale), np.float32(0))


def encode_ids(column: Column, values: np.ndarray) -> np.ndarray:
    return np.where((values >= 0) & (values < column.limit), values, column.limit).astype(np.int32)
