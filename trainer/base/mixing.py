"""A one-to-one mix of 64-bit keys, in TensorFlow and in NumPy. Stored runs depend on it.

Ids often share their low bits, by which TensorFlow's hash table would place them.
"""

from typing import TypeVar

import numpy as np
import tensorflow as tf

from trainer.base.hashing import scramble, stable_seed

Keys = TypeVar("Keys", tf.Tensor, np.ndarray)
_FACTORS = (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53)
# The top bits choose a key's shard, so a table's salt leaves them alone.
_SALT_BITS = 48
# Of the sum of four uniform 16-bit numbers.
_DEVIATION = 2**16 / 3**0.5
_QUARTERS = 0x0000FFFF0000FFFF


def mix(keys: Keys) -> Keys:
    for factor in _FACTORS:
        keys = _folded(keys * _signed(factor))
    return keys


def unmix(mixed: Keys) -> Keys:
    for factor in reversed(_FACTORS):
        mixed = _folded(mixed) * _signed(pow(factor, -1, 2**64))
    return mixed


def salt(name: str) -> int:
    """A table's salt. Tables share one index, in which a key's code is its mix XOR that salt."""
    return (stable_seed(0, name) << 31 | stable_seed(1, name)) % 2**_SALT_BITS


def owners(codes: Keys, shards: int) -> Keys:
    """The shard that holds each code or mixed key. Each shard has one range of them."""
    count = 2 ** (64 - _SALT_BITS)
    return (_shifted(codes, _SALT_BITS) + count // 2) * shards // count


def first_values(codes: tf.Tensor, deviations: tf.Tensor, width: int, seed: int) -> tf.Tensor:
    """Each key's first vector, drawn from a nearly normal distribution.

    It takes no logarithm, whose last bit depends on its place in a tensor.
    """
    randoms = scramble(np.arange(width + 1, dtype=np.uint64), stable_seed(seed, "keyed"))
    mask, factors = randoms.view(np.int64)[0], randoms.view(np.int64)[1:] | 1
    bits = tf.expand_dims(mix(codes ^ tf.constant(mask)), 1) * factors
    # Adds each number's four signed quarters. Strided slices would take three times as long.
    unsigned = bits ^ _signed(0x8000800080008000)
    pairs = (unsigned & _QUARTERS) + (_shifted(unsigned, 16) & _QUARTERS)
    sums = tf.cast(tf.cast(pairs + _shifted(pairs, 32), tf.int32) + (2 - 4 * 2**15), tf.float32)
    return sums * tf.expand_dims(deviations * (1 / _DEVIATION), 1)


def _folded(values: Keys) -> Keys:
    """XORs the high half of each value into the low half, which is its own inverse."""
    return values ^ (_shifted(values, 32) & np.int64(2**32 - 1))


def _shifted(values: Keys, bits: int) -> Keys:
    if isinstance(values, np.ndarray):
        return values >> bits
    return tf.bitwise.right_shift(values, bits)


def _signed(factor: int) -> np.int64:
    return np.uint64(factor).view(np.int64)
