"""A short parallel loop shares its inner loops among threads, with the same results."""

import math

import numpy as np
import pytest
import stand_in
from numpy.testing import assert_allclose
from support.diagnostics import Refusal

import unspool
from unspool import parallel


def pairs(x, y):
    """One sum, with a gradient for both indices."""
    total = 0.0
    for i in parallel(len(x)):
        for j in range(len(y)):
            total += math.sin(x[i] * y[j])
    return total


def spreads(x, y):
    """Each loop needs the one before, and the reversal reads a tape."""
    total = 0.0
    for i in parallel(len(x)):
        mean, top = 0.0, -1
        for j in range(len(y)):
            mean += math.tanh(x[i] + y[j])
            top = max(top, (i * 7 + j * 13) % 1001)
        squares = 1.0
        for j in range(len(y)):
            squares += (math.exp(y[j] * x[i]) - mean / (1 + top)) ** 2
        total += math.log(squares)
    return total


def mixture(x, y):
    """A recurrence over k, whose inner loops are independent."""
    total = 0.0
    for i in parallel(len(x)):
        state = x[i]
        for k in range(len(y) // 40):
            term = 0.0
            for a in range(40):
                term += math.sin(y[k * 40 + a] * x[i]) ** 2
            state = math.cos(state) * term / 40
        total += state
    return total


def buffered(x, y):
    """A local array passes from one shared loop to the next, on a grid of two axes."""
    total = 0.0
    for i, s in parallel((len(x), 2)):
        row = np.empty(len(y))
        for j in range(len(y)):
            row[j] = math.exp(x[i] * y[j] - s)
        for j in range(len(y)):
            total += row[j] * row[len(y) - 1 - j]
    return total


def branching(x, y):
    """Loops in both arms, one of them in a further branch, with a tape and a local array."""
    total = 0.0
    for i in parallel(len(x)):
        if i % 3:
            scale, mean = x[i - 1], 0.0
            for j in range(len(y)):
                mean += math.tanh(scale + y[j])
            total += math.sin(mean / 99)
        elif i + 1 < len(x) and x[i + 1] < 0.9:
            row = np.empty(len(y))
            for j in range(len(y)):
                row[j] = math.exp(x[i + 1] * y[j])
            for j in range(len(y)):
                total += row[j] * row[len(y) - 1 - j]
    return total


def triangle(x, y):
    """The trips follow from the index, and some counts are negative."""
    total = 0.0
    for i in parallel(len(x)):
        for j in range(i * 900, len(y) - 5):
            total += math.sin(x[i] * y[j])
    return total


def mixture_in_a_branch(x, y):
    total = 0.0
    for i in parallel(len(x)):
        state = x[i]
        if state > -0.5:
            for k in range(len(y) // 40):
                term = 0.0
                for a in range(40):
                    term += math.sin(y[k * 40 + a] * x[i]) ** 2
                state = math.cos(state) * term / 40
        total += state
    return total


SLOWER = spreads, buffered, branching, triangle, mixture_in_a_branch
PROGRAMS = [pairs, mixture, *(pytest.param(f, marks=pytest.mark.exhaustive) for f in SLOWER)]


def inputs(outer, inner):
    rng = np.random.default_rng(0)
    return rng.uniform(-1, 1, outer), rng.uniform(-1, 1, inner)


def assert_alike(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        assert_allclose(a, b, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("function", PROGRAMS)
def test_values_and_gradients_are_kept_at_every_size(function, device):
    ours, cpu = (
        unspool.value_and_grad(function, wrt=("x", "y"), device=d) for d in (device, "cpu")
    )
    for sizes in [(0, 900), (3, 0), (5, 7), (1, 4001), (33, 641)]:
        (value, slopes), (wanted, true_slopes) = ours(*inputs(*sizes)), cpu(*inputs(*sizes))
        assert_alike([value, *slopes], [wanted, *true_slopes])


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", [mixture, buffered])
def test_second_derivatives_are_kept(function, device):
    x, y = inputs(5, 641)
    assert_alike(
        *(unspool.hvp(function, device=d)(x, y, tangents=x[::-1])[-1:] for d in (device, "cpu"))
    )


@pytest.mark.parametrize("function", PROGRAMS)
def test_no_thread_is_left_with_a_whole_inner_loop(function, driver):
    compiled, trips = unspool.grad(function, wrt=("x", "y"), device="cuda"), 8000
    with stand_in.recording() as grids:
        compiled(*inputs(4, trips))
    # The recurrence alone is serial: 200 trips each way.
    recurs = function in (mixture, mixture_in_a_branch)
    assert max(grid.depth for grid in grids) < (4 * trips if recurs else trips // 2)


def sparse_rows(values, x, starts, columns):
    """One loop sums a row, and another only stores."""
    y, scaled = np.zeros(len(starts) - 1), np.zeros_like(values)
    for i in parallel(len(y)):
        if starts[i + 1] - starts[i] != 1:
            for e in range(starts[i], starts[i + 1]):
                y[i] += values[e] * x[columns[e]]
    for i in parallel(len(y)):
        for e in range(starts[i], starts[i + 1]):
            scaled[e] = values[e] * y[i]
    return np.sum(y * y) + np.sum(scaled * values)


def sparse_inputs(lengths):
    rng, count = np.random.default_rng(0), sum(lengths)
    return *inputs(count, 50), np.cumsum([0, *lengths]), rng.integers(0, 50, count)


@pytest.mark.exhaustive
def test_sparse_rows_keep_their_values(device):
    ours, cpu = (
        unspool.value_and_grad(sparse_rows, wrt=("values", "x"), device=d) for d in (device, "cpu")
    )
    for lengths in [[], [0, 0], [3, 1, 2], [0, 9001, 1, 65, 700]]:
        (value, slopes), (wanted, true_slopes) = (f(*sparse_inputs(lengths)) for f in (ours, cpu))
        assert_alike([value, *slopes], [wanted, *true_slopes])


def test_a_row_that_wraps_round_is_stored_in_order(device):
    def fill(out, starts, counts):
        for i in parallel(len(out)):
            for e in range(starts[i], starts[i] + counts[i]):
                out[i, e] = e

    starts, counts = np.array([-4000, 7, -1]), np.array([7000, 3000, 0])
    got, wanted = np.zeros((2, 3, 4000), np.int64)
    compiled = unspool.jit(fill, device=device)
    compiled(got, starts, counts), fill(wanted, starts, counts)
    assert_alike(got, wanted)
    with Refusal(IndexError, 4000, "`out`", 4000, at="out[i, e] = e"):
        compiled(got, starts, np.array([0, 3994, 0]))


def test_a_few_long_sparse_rows_are_shared(driver):
    values, x, starts, columns = given = sparse_inputs([20_000, 0, 9000, 30])
    with (
        stand_in.installed(multiprocessors=132, resident_threads=2048),
        stand_in.recording() as grids,
    ):
        slopes = unspool.grad(sparse_rows, wrt="x", device="cuda")(*given)
    assert max(grid.depth for grid in grids) < 5000  # A thread for each row takes a million.
    rows = np.repeat(np.arange(4), np.diff(starts))
    weights = 2 * np.bincount(rows, values * x[columns]) + np.bincount(rows, values**2)
    assert_allclose(slopes, np.bincount(columns, weights[rows] * values))


def test_the_trips_of_a_reversal_do_not_each_repeat_an_earlier_loop(driver):
    def centred(x, counts):
        total = 0.0
        for i in parallel(len(counts)):
            count = counts[i]
            if x[i] > -1:
                mean = 0.0
                for j in range(len(x)):
                    mean += x[j] * x[i] / len(x)
                for j in range(count):
                    total += math.tanh(math.exp(x[j] - mean))
        return total

    compiled, work = unspool.grad(centred, device="cuda"), []
    for count in 1000, 4000:
        with stand_in.recording() as grids:
            compiled(inputs(count, 0)[0], np.array([count, 1, count // 2]))
        work.append(sum(grid.instructions for grid in grids))
    assert work[1] < 5 * work[0]


def test_the_gradient_of_a_row_whose_bounds_are_read_in_a_branch_is_shared(driver):
    def chosen_rows(values, x, starts, rows):
        total = 0.0
        for i in parallel(len(starts) - 1):
            if x[i] > -1:
                row, part = rows[i] % 3, 0.0
                for e in range(starts[row], starts[row + 1]):
                    part += math.tanh(values[e] * x[i])
                total += math.sin(part / 99)
        return total

    given = sparse_inputs([20_000, 0, 9000])
    ours, cpu = (unspool.grad(chosen_rows, wrt=("values", "x"), device=d) for d in ("cuda", "cpu"))
    with (
        stand_in.installed(multiprocessors=132, resident_threads=2048),
        stand_in.recording() as grids,
    ):
        assert_alike(ours(*given), cpu(*given))
    assert max(grid.depth for grid in grids) < 5000


def test_an_index_error_in_a_shared_loop_is_raised(device):
    def picked(x, picks):
        total = 0.0
        for i in parallel(3):
            for j in range(len(picks)):
                total += x[picks[j] + i]
        return total

    picks = np.zeros(5000, np.int64)
    picks[4000] = 8
    with Refusal(IndexError, 10, "`x`", 10, at="x[picks[j] + i]"):
        unspool.jit(picked, device=device)(np.ones(10), picks)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_reduction_over_several_axes_shares_the_longer_one(dtype, driver):
    def norms(x):
        largest = np.max((x * 2**20).astype(np.int64), axis=(1, 2))
        return np.sum(np.sqrt(np.sum(x * x, axis=(1, 2))) * (1 + largest % 7))

    ours, cpu = (unspool.value_and_grad(norms, device=d) for d in ("cuda", "cpu"))
    for shape in [(3, 700, 11), (2, 1, 5001), (2, 3, 20_001)]:
        x = np.random.default_rng(0).random(shape, dtype)
        with (
            stand_in.installed(multiprocessors=132, resident_threads=2048),
            stand_in.recording() as grids,
        ):
            for got, wanted in zip(ours(x), cpu(x), strict=True):
                assert_allclose(got, wanted, rtol=1e-5 if dtype is np.float32 else 1e-12)
        assert max(grid.depth for grid in grids) < 3000


def test_a_long_float32_row_sum_stays_accurate(device):
    sums = unspool.jit(lambda x: np.sum(x, axis=1), device=device)
    assert_allclose(sums(np.full((2, 500_000), 0.1, np.float32)), 50_000, rtol=1e-5)
