"""How a checkpoint holds a keyed table, whose name is that of its vectors.

Rows are in the order of their mixed keys. So each ps's rows are a slice however many there are,
equal tables have equal tensors, and an export finds a key by bisection.
"""

from collections.abc import Container

import tensorflow as tf

from trainer.checkpoints.bundle import TensorInfo

KEYS, LAST_STEPS = "/keys", "/last_steps"
# Those not yet admitted: a key, its last step and its count in each row.
CANDIDATES = "/candidates"
SUFFIXES = (KEYS, LAST_STEPS, CANDIDATES)
# Only in an export: the mixed keys.
INDEX = "/index"
# Followed by a table's name: how many rows it has ever been given.
ADDED = "trainer/added/"


def is_keyed(name: str, tensors: Container[str]) -> bool:
    return ADDED + name in tensors


def describe_keyed(vectors: TensorInfo) -> str:
    return f"a keyed table of width {vectors.shape[1]}"


def column(name: str, suffix: str, rows: int) -> TensorInfo:
    return TensorInfo(name + suffix, (rows, 3) if suffix == CANDIDATES else (rows,), tf.int64)
