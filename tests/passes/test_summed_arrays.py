"""`total = total + term`, of float32 arrays, is a sum in place, and keeps CPython's meaning."""

import numpy as np
import pytest

from unspool import jit, parallel, value_and_grad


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


def through_a_view(x, rows, n):
    total = np.zeros_like(x)
    for _ in range(n):
        view = total.reshape(rows, 4)
        for i in parallel(rows):
            view[i, 1] += x[i]
    return total


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_view_that_does_not_fit_fails_only_on_a_trip(device):
    compiled, x = jit(through_a_view, device=device), np.ones(8, np.float32)
    assert compiled(x, 2, 300).tolist() == [0, 300, 0, 0] * 2
    for rows in (-3, 10**13):
        assert not compiled(x, rows, 0).any()
        with pytest.raises(ValueError, match="cannot reshape"):
            compiled(x, rows, 1)


@pytest.mark.parametrize("memory", [None, 1])
def test_the_gradient_of_the_array_that_starts_a_sum(memory):
    def loss(x, n):
        total = x
        for _ in range(n):
            total = total + 0.1 * x
        return np.sum(total)

    compiled, x = value_and_grad(loss, memory=memory), np.ones(30, np.float32)
    for n in (0, 1, 100_000):
        value, slopes = compiled(x, n)
        np.testing.assert_allclose([value / 30, *slopes], 1 + 0.1 * n, rtol=1e-5)


def repeated_means(x, rounds, n):
    y = x.copy()
    for _ in range(rounds):
        total = np.zeros_like(x)
        for _ in range(n):
            total = total + x
        y = y * total / n
    return np.sum(y)


def test_a_sum_that_a_derivative_keeps_in_its_history():
    value, slopes = value_and_grad(repeated_means)(np.full(30, 0.1, np.float32), 2, 10_000)
    np.testing.assert_allclose(value, 30 * 0.1**3, rtol=1e-5)
    np.testing.assert_allclose(slopes, 3 * 0.1**2, rtol=1e-5)
