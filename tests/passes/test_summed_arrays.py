"""`total = total + term`, of float32 arrays, is a sum in place, and keeps CPython's meaning."""

import numpy as np
import pytest

from unspool import jit


def from_an_argument(x, n):
    total = x
    for _ in range(n):
        total = 2 * x + total
    return total


def two_with_an_exit(x, n):
    gains, losses, k = 0 * x, np.zeros_like(x), 0
    while k < n:
        gains, losses, k = gains + x, losses - x, k + 1
        if k == n - 1:
            break
    return gains - losses


def from_an_array_that_changes(x, n):
    start = x.copy()
    total = start
    for _ in range(min(n, 3)):
        start[0] += 1
        total = total + x
    return total


@pytest.mark.parametrize(
    "function", [from_an_argument, two_with_an_exit, from_an_array_that_changes]
)
def test_an_array_that_each_trip_rebinds_to_its_sum(function):
    compiled, x = jit(function), np.full((20, 30), 0.1, np.float32)
    for n in (0, 1, 3000):
        np.testing.assert_allclose(compiled(x, n), function(x.astype(np.float64), n), rtol=1e-5)
    assert np.all(x == np.float32(0.1))
