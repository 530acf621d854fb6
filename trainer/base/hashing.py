"""Hashes that are the same in every process and release. Stored runs depend on each of them."""

import hashlib
import math

import numpy as np


def stable_seed(seed: int, name: str) -> int:
    """A 31-bit seed for `name`."""
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


def scramble(values: np.ndarray, key: int) -> np.ndarray:
    """The SplitMix64 finaliser: a one-to-one scramble of 64-bit integers."""
    values = values + np.uint64(key * 0x9E3779B97F4A7C15 % 2**64)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def spread(count: int) -> np.ndarray:
    """range(count), in an order of which any stretch is evenly spread over it."""
    stride = max(round(count * (math.sqrt(5) - 1) / 2), 1)
    while math.gcd(stride, count) > 1:
        stride += 1
    return np.arange(count) * stride % max(count, 1)
