"""Arithmetic on gradients, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from trainer.variables.changes import sum_rows


@pytest.mark.parametrize("row", [(), (1,), (4,), (16,), (37,), (50,), (128,), (3, 5)])
@pytest.mark.parametrize(("rows", "count"), [(300, 40), (0, 3), (0, 0)])
def test_rows_are_summed_in_their_order_bit_for_bit(row, rows, count):
    random = np.random.default_rng(0)
    values = random.lognormal(0, 4, (rows, *row)).astype(np.float32)
    values.reshape(-1)[:1] = np.inf
    places = random.integers(max(count - 1, 1), size=rows)
    expected = np.zeros((count, *row), np.float32)
    np.add.at(expected, places, values)
    found = sum_rows(tf.constant(values), tf.constant(places), tf.constant(count))
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)
