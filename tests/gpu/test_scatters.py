"""A block gathers its scatters in shared memory where their addresses are close."""

import numpy as np
import pytest
import stand_in
from numpy.testing import assert_allclose, assert_array_equal

import unspool
from unspool import parallel
from unspool.backends.gpu.lower import shards

RNG = np.random.default_rng(0)


def atomics_of(compiled, *arguments):
    with stand_in.recording() as grids:
        compiled(*arguments)
    return sum(grid.atomics for grid in grids)


def histogram(counts, weights, keys, x):
    for i in parallel(len(keys)):
        counts[keys[i]] += 1
        weights[keys[i] // 2, i % 2] += x[i]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_histogram_is_gathered_if_it_is_small_or_its_keys_are_sorted(dtype, driver):
    compiled, x = unspool.jit(histogram, device="cuda"), RNG.random(40_001).astype(dtype)
    for bins, keys, share in [
        (2, RNG.integers(0, 2, len(x)), 0.03),
        (130, RNG.integers(0, 130, len(x)), 0.1),
        (1022, RNG.integers(0, 1022, len(x)), 0.45),
        (50_000, np.sort(RNG.integers(0, 2500, len(x))) * 20, 0.12),
        (50_000, RNG.integers(0, 50_000, len(x)), 1.03),
    ]:
        got = np.ones(bins, np.int64), np.ones((bins // 2, 2), dtype)
        assert atomics_of(compiled, *got, keys, x) < share * 2 * len(x)
        places = keys // 2 * 2 + np.arange(len(x)) % 2
        assert_array_equal(got[0], 1 + np.bincount(keys, minlength=bins))
        tolerance = 1e-5 if dtype is np.float32 else 1e-12
        assert_allclose(got[1].ravel(), 1 + np.bincount(places, x, bins), rtol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gathered_terms_that_come_to_nothing_leave_a_positive_zero(dtype, cuda):
    keys, x = np.repeat([0, 4], 256), np.zeros(512, dtype)
    x[:256] = np.tile([1, 1, -1, -1], 64)
    got, wanted = ((np.zeros(4000, np.int64), np.full((2000, 2), -0.0, dtype)) for _ in range(2))
    unspool.jit(histogram, device=cuda)(*got, keys, x), histogram(*wanted, keys, x)
    assert_array_equal(np.signbit(got[1]), np.signbit(wanted[1]))


def to_grid(flow, mass, x, v):
    for p in parallel(len(x)):
        i, j, k = int(x[p, 0]), int(x[p, 1]), int(x[p, 2])
        for a in range(3):
            for b in range(3):
                for c in range(3):
                    share = (x[p, 0] - i + a) * (x[p, 1] - j + b) * (x[p, 2] - k + c)
                    flow[i + a, j + b, k + c] += share * v[p]
                    mass[i + a, j + b, k + c] += share


@pytest.mark.exhaustive
def test_particles_that_are_sorted_by_cell_meet_in_shared_memory(driver):
    x, v = RNG.uniform(20, 30, (8000, 3)).astype(np.float32), RNG.random((8000, 3), np.float32)
    for cell, share in [(1, 0.15), (4, 0.2)]:  # In rows, and in tiles.
        x = x[np.lexsort((x // cell).T[::-1])]
        got, wanted = ([np.zeros((64,) * 3 + n, np.float32) for n in ((3,), ())] for _ in range(2))
        terms = len(x) * 27 * 4
        assert atomics_of(unspool.jit(to_grid, device="cuda"), *got, x, v) < share * terms
        unspool.jit(to_grid)(*wanted, x, v)
        for a, b in zip(got, wanted, strict=True):
            assert_allclose(a, b, rtol=1e-5)


def splats(image, corners, sizes):
    """It has a sum too, and its threads part ways."""
    area = 0
    for s in parallel(len(sizes)):
        if sizes[s] % 5:
            for dy in range(sizes[s]):
                for dx in range(sizes[s]):
                    image[corners[s, 0] + dy, corners[s, 1] + dx] += s
                    area += 1
    return area


def test_lanes_may_race_overflow_the_cache_or_fail(erratic_cuda):
    compiled = unspool.jit(splats, device=erratic_cuda)
    for count, spread, largest in [(0, 1, 1), (2300, 9, 4), (200, 20, 9), (40, 2, 50)]:
        corners, sizes = RNG.integers(-spread, spread, (count, 2)), RNG.integers(0, largest, count)
        got, wanted = np.ones((2, 64, 128), np.int64)
        assert compiled(got[::-1], corners, sizes) == splats(wanted[::-1], corners, sizes)
        assert_array_equal(got, wanted)
    for culprit in (5, 2200):
        corners = np.zeros((4300, 2), np.int64)
        corners[culprit] = 999
        with pytest.raises(IndexError, match="999"):
            compiled(got[::-1], corners, np.ones(4300, np.int64))


def test_gathered_float32_terms_keep_their_digits(driver):
    def lookup(w, index):
        total = 0.0
        for i in parallel(len(index)):
            for j in range(index.shape[1]):
                total += 0.1 * w[index[i, j]]
        return total

    slopes, terms = unspool.grad(lookup, device="cuda"), 400_000
    for size, each in [(3, 1), (3, 10), (100_000, 1), (100_000, 10), (2_000_000, 10)]:
        index = np.arange(terms).reshape(-1, each) % 2 * (size - 1)
        with stand_in.recording() as grids:
            got = slopes(np.ones(size, np.float32), index)
        assert_allclose(got[[0, -1]], terms / 2 * float(np.float32(0.1)), rtol=1e-5)
        assert sum(grid.atomics for grid in grids) < terms / 20


@pytest.mark.exhaustive
def test_blocks_that_all_drain_at_once_keep_their_digits(driver, monkeypatch):
    """The simulator runs blocks in turn, so this leaves out the samples between their drains."""

    def add(table, index, terms):
        for i in parallel(len(index)):
            table[index[i]] += terms[index[i] // 999]

    monkeypatch.setattr(shards, "sample", lambda *_: None)
    table, terms = np.zeros(100_000, np.float32), RNG.random(16, np.float32)
    unspool.jit(add, device="cuda")(table, np.arange(2112 * 128) % 16 * 999, terms)
    assert_allclose(table[: 16 * 999 : 999], 2112 * 8 * terms.astype(float), rtol=1e-5)
