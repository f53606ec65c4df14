"""Threads share a long search, and find the very trip that one thread would."""

import numpy as np
import pytest
import stand_in
from numpy.testing import assert_allclose, assert_equal

import unspool
from unspool import parallel

exhaustive = pytest.mark.exhaustive
TRIPS = 3000


def first_and_last(x, start):
    """Two searches and a sum in one loop."""
    found = np.zeros((len(x), 5))
    for i in parallel(len(x)):
        low, high, first, last, count = start, -start, -1, -1, 0
        for j in range(x.shape[1]):
            if x[i, j] < low:
                low, first = x[i, j], j
            if j % 3 and x[i, j] >= high:
                high, last = x[i, j], j
            count += x[i, j] > 0
        found[i] = low, high, first, last, count
    return found


def labelled(x, start):
    """Integer terms, uneven trips, and a winner that looks something up."""
    found, keys = np.zeros((len(x), 2)), np.where(np.abs(x) < 9, x, 99).astype(np.int64)
    for i in parallel(len(x)):
        best, label = int(min(start, 99)), 0.5
        for j in range(i, x.shape[1]):
            if j != 77 and keys[i, j] <= best:
                best, label = keys[i, j], x[0, x.shape[1] - 1 - j]
        found[i] = best, label
    return found


def outside_a_kernel(x, start):
    best, place = start, -1
    for j in range(x.shape[1]):
        if not (best <= x[1, j] or np.isnan(best)):
            best, place = x[1, j], j
    return np.array([best, place])


def generated(x, start):
    """The first item stays if it is a NaN. The second search is over two axes."""
    found = np.zeros((len(x), 3))
    for i in parallel(len(x)):
        found[i, 0] = min((x[i, j] for j in range(x.shape[1]) if j >= 700), default=start)
        best, seen = start, False
        for j in range(3):
            for k in range(x.shape[1] // 3):
                best = min(best, x[i, k * 3 + j])
        for j in range(x.shape[1]):
            if x[i, j] > 3.999:
                seen = True
        found[i, 1:] = best, seen
    return found


def runner_up(x, start):
    """This and the next two are no searches: trips that do not win leave their mark."""
    found = np.zeros(len(x))
    for i in parallel(len(x)):
        best, second = start, start
        for j in range(x.shape[1]):
            if x[i, j] < best:
                best, second = x[i, j], best
        found[i] = second
    return found


def favoured_in_a_tie(x, start):
    found = np.zeros(len(x))
    for i in parallel(len(x)):
        best, place = start, -1
        for j in range(x.shape[1]):
            if x[i, j] < best or (x[i, j] == best and j % 7 == 0):
                best, place = x[i, j], j
        found[i] = place
    return found


def restarted_by_a_nan(x, start):
    found = np.zeros(len(x))
    for i in parallel(len(x)):
        best, place = start, -1
        for j in range(x.shape[1]):
            if not x[i, j] >= best:
                best, place = x[i, j], j
        found[i] = place
    return found


def rows():
    """With ties, a NaN, nothing finite, and no ties."""
    x = np.random.default_rng(0).uniform(-4, 4, (5, TRIPS))
    x[:3] = np.round(x[:3])
    x[2, [700, 2001]], x[3] = np.nan, np.inf
    return x


def deepest(compiled, *arguments):
    with (
        stand_in.installed(multiprocessors=132, resident_threads=2048),
        stand_in.recording() as grids,
    ):
        compiled(*arguments)
    return max(grid.depth for grid in grids)


SEARCHES = [
    first_and_last,
    *(pytest.param(f, marks=exhaustive) for f in (labelled, outside_a_kernel, generated)),
]
OTHERS = [runner_up, favoured_in_a_tie, restarted_by_a_nan]


@pytest.mark.parametrize("function", SEARCHES + [pytest.param(f, marks=exhaustive) for f in OTHERS])
def test_the_same_trips_win(function, device):
    compiled = unspool.jit(function, device=device)
    for start in np.inf, -4.0, -9.0:
        for x in rows(), rows()[1:], rows()[2:], rows()[:, :9], rows()[:, :0]:
            assert_equal(compiled(x.copy(), start), function(x, start))


@pytest.mark.parametrize("function", SEARCHES)
def test_no_thread_is_left_with_a_whole_search(function, driver):
    assert deepest(unspool.jit(function, device="cuda"), np.tile(rows(), 10), np.inf) < 10_000


def test_a_tie_with_the_start_gives_the_sign_of_a_zero(cuda):
    def least(x, best):
        for j in range(len(x)):
            if x[j] <= best:
                best = x[j]
        return best

    compiled, x = unspool.jit(least, device=cuda), np.ones(5000)
    x[100] = -0.0
    for start in 0.0, 0.5, -1.0, np.inf, np.nan:
        assert_equal(compiled(x, start), least(x, start))


def test_a_flag_may_gather_those_of_an_inner_loop(cuda):
    def has_positive_row(x):
        found = np.zeros(len(x), bool)
        for i in parallel(len(x)):
            some = False
            for j in range(x.shape[1]):
                every = True
                for k in range(x.shape[2]):
                    every &= x[i, j, k] > 0
                some |= every
            found[i] = some
        return found

    x = np.ones((3, 2000, 4))
    x[:, :, 2], x[1, 1234] = -1, 1
    assert_equal(unspool.jit(has_positive_row, device=cuda)(x), [False, True, False])


def chamfer(x, y):
    """Python's `min` splits the gradient in a tie."""
    total = 0.0
    for i in parallel(len(x)):
        best = 9.0
        for j in range(len(y)):
            if j != i:
                best = min(best, np.sum((x[i] - y[j]) ** 2))
        total += best
    return total


def costly_peaks(x, y):
    return np.sum(np.max(np.sin(x[:, :1] * y[:, 0]) * y[:, 1], axis=1) ** 2)


def normalised(x, y):
    top, total = -np.inf, 0.0
    for j in range(len(y)):
        top = max(top, y[j, 0] * x[0, 0])
        total += y[j, 1] ** 2
    return total / top


@pytest.mark.parametrize(
    "function", [costly_peaks, *(pytest.param(f, marks=exhaustive) for f in (chamfer, normalised))]
)
def test_the_gradient_of_a_search_is_shared(function, driver):
    ours, cpu = (
        unspool.value_and_grad(function, wrt=("x", "y"), device=d) for d in ("cuda", "cpu")
    )
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-1, 1, (3, 5)), rng.uniform(-1, 1, (20_000, 5))
    for points in y, np.tile(y[:500], (3, 1)), np.where(y == y[77, 1], np.nan, y):
        (value, slopes), (wanted, true_slopes) = ours(x, points), cpu(x, points)
        for a, b in zip([value, *slopes], [wanted, *true_slopes], strict=True):
            assert_allclose(a, b, rtol=1e-9)
    assert deepest(ours, x, y) < 10_000
