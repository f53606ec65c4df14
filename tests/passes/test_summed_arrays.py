"""`total = total + term`, of float32 arrays, is a sum in place, and keeps CPython's meaning."""

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.shaders import vulkan

from unspool import grad, jit, parallel, value_and_grad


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


def in_branches_and_inner_loops(x, n):
    total = x
    for k in range(n):
        if k % 5 == 0:
            continue
        total = total + x + 2 * x if k % 2 else total - x / 4
        for _ in range(k % 3):
            total = np.where(x > 0, x + total, total)
    return total


def of_a_generator(x, n):
    return sum(x * 3 for k in range(n + 1) for j in range(2) if (j + k) % 3)


def from_a_number(x, n):
    total = 0.0
    for k in range(n + 2):
        if k % 3:
            total = total + x
            total += x
    return total


def from_none(x, n):
    total = None
    for _ in range(n):
        term = 3 * x
        total = term if total is None else total + term
    return x if total is None else total


def of_points(x, n):
    total = np.zeros((len(x) - 1, 3), x.dtype)
    for _ in range(n):
        total = total + x[1:, None]
    return total


def by_assignment(x, n):
    total = np.zeros((2, len(x)), x.dtype)
    for k in range(n):
        total[k % 2] = total[k % 2] + x
        total[0, k % 3] = x[0] + total[0, k % 3]
    return total


def of_slices_from_a_number(x, n):
    total = 0
    for _ in range(n + 1):
        total = total + x[1:]
    return total


def of_small_vectors(x, n):
    return sum(np.array([x[0], 3 * x[1]]) for k in range(n + 2) if k % 3)


def in_a_kernel(x, n):
    out = np.zeros((2, len(x)), x.dtype)
    for i in parallel(2):
        out[i] = sum(x * (i + 1) for _ in range(n + 1))
    return out


def from_a_row(x, n):
    rows = np.zeros((3, len(x)), x.dtype) + x
    total = rows[0]
    for k in range(n):
        total = total + rows[k % 3]
    return total


def from_the_first_trip(x, n):
    total = x
    for k in range(n):
        total = 3 * x if k == 0 else total + x
    return total


SUMS = [
    *(from_an_argument, two_with_an_exit, in_branches_and_inner_loops, of_a_generator),
    *(from_a_number, from_none, of_points, by_assignment),
    *(of_slices_from_a_number, of_small_vectors, in_a_kernel, from_a_row, from_the_first_trip),
]


def check_sum(function, device, many):
    """Each function is linear, and treats the elements of `x` alike."""

    def loss(x, n):
        return np.sum(function(x, n)) / 10

    x = np.full(40, 0.1, np.float32)
    value, slopes = jit(function, device=device), grad(loss, device=device)
    for n in (0, 1, many):
        expected = function(x.astype(np.float64), n)
        np.testing.assert_allclose(value(x, n), expected, rtol=1e-5)
        np.testing.assert_allclose(slopes(x, n).sum(dtype=float), expected.sum(), rtol=1e-5)
    assert np.all(x == np.float32(0.1))


@pytest.mark.parametrize("function", SUMS)
def test_an_array_that_each_trip_rebinds_to_its_sum(function):
    check_sum(function, "cpu", 5000)


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", [in_branches_and_inner_loops, from_a_number, in_a_kernel])
def test_a_sum_of_arrays_on_a_gpu(function):
    vulkan()
    check_sum(function, "vulkan", 3000)


def from_an_array_that_changes(x, n):
    start = x.copy()
    total = start
    for _ in range(n):
        start[0] += 1
        total = total + x
    return total, start


def changed_after_the_loop(x, n):
    start = x.copy()
    total = start
    for k in range(n):
        if k > 1:
            total = total + x
    total[0] = 7
    return total, start


def added_to_while_it_is_the_start(x, n):
    start = x.copy()
    total = start
    for k in range(n):
        if k > 1:
            total = total + x
        total += 1
    return total, start


def with_a_name_for_an_earlier_total(x, n):
    total = earlier = np.zeros_like(x)
    for k in range(n):
        if k == 2:
            earlier = total
        total = total + x
    return total, earlier


def from_one_start_each_time(x, n):
    start, out = x.copy(), np.zeros_like(x)
    for _ in range(n):
        total = start
        for _ in range(n):
            total = total + x
        out += total
    return out, x


def that_starts_again(x, n):
    total = None
    for k in range(n):
        total = 2 * x if total is None or k == 2 else total + x
    return x if total is None else total, x


def from_a_term_that_is_read_later(x, n):
    total, seen = None, np.zeros_like(x)
    for _ in range(n):
        term = 2 * x
        total = term if total is None else total + term
        total += 1
        seen += term
    return x if total is None else total, seen


def with_an_update_that_is_lost(x, n):
    total = np.zeros_like(x)
    for k in range(n):
        old = total[k % 2]
        total[k % 3] += 1
        total[k % 2] = old + x[k]
    return total, x


def with_a_vector_that_starts_again(x, n):
    total = None
    for k in range(n):
        term = np.array([x[k], x[1]])
        total = term if total is None or k == 2 else total + term
    return x[:2].copy() if total is None else total, x


def that_grows_by_broadcasting(x, n):
    total = x[: min(n, 1)].copy()
    for _ in range(n):
        total = total + x
    return total, x


@pytest.mark.parametrize(
    "function",
    [
        *(from_an_array_that_changes, changed_after_the_loop, added_to_while_it_is_the_start),
        *(with_a_name_for_an_earlier_total, from_one_start_each_time, that_starts_again),
        *(from_a_term_that_is_read_later, with_an_update_that_is_lost, that_grows_by_broadcasting),
        with_a_vector_that_starts_again,
    ],
)
def test_no_other_name_can_tell(function):
    compiled, x = jit(function), np.arange(40, dtype=np.float32)
    for n in range(6):
        np.testing.assert_equal(compiled(x, n), function(x, n))


def test_a_long_sum_of_negative_zeros():
    assert np.signbit(jit(from_an_argument)(np.full(40, -0.0, np.float32), 1000)).all()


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
        with Refusal(ValueError, (8,), (rows, 4), at="total.reshape(rows, 4)"):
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


def test_a_variable_from_which_an_array_of_another_rank_is_filled():
    def spread(x, n):
        total, s = x.copy(), 0.0
        for k in range(n):
            table = np.empty((len(x), 20), x.dtype)
            for i in parallel(len(x)):
                table[i, k % 20] = total[i] + 1
            s += table[k % len(x), k % 20]
            total = total + x
        return s

    x = np.arange(30, dtype=np.float32)
    assert jit(spread)(x, 25) == spread(x, 25)
