"""Kernels use narrow integers, wide loads and the hardware's functions, and keep their values."""

import math
import re

import numpy as np
import pytest
import stand_in
from numpy.testing import assert_allclose, assert_array_equal

import unspool
from unspool import parallel


def last_ptx():
    return stand_in.loader.modules[-1].ptx


def integers(out, starts, shift, step):
    """Each result is near the edge of 32 bits for some of the arguments."""
    for i, j in parallel(out.shape[:2]):
        near, start = i * step + j + shift, int(starts[i])
        total = 0
        for k in range(start, min(int(starts[j]), start + 3)):
            total += k
        for k in range(shift - 2, shift + j):
            total += (k + shift + shift) // 3
        out[i, j, 0] = total
        out[i, j, 1] = near // (j - 2 if j != 2 else -1) + (start - shift) % (j + 1)
        out[i, j, 2] = max(near, start + shift) + (near < start) + (near >> j) + (start << j)
        out[i, j, 3] = int(float(shift + shift + shift)) + int(starts[near % -len(starts)])


def test_integers_stay_whole_on_either_side_of_32_bits(device):
    compiled = unspool.jit(integers, device=device)
    starts = np.int32([-(2**31), -1, 0, 2**31 - 4, 2**31 - 1])
    for shift, step in [(0, 1), (2**30 - 9, 2**30 - 1), (9 - 2**30, -3), (2**31, 2**33)]:
        got, wanted = np.zeros((2, 5, 5, 4), np.int64)
        compiled(got, starts, shift, step)
        integers(wanted, starts.astype(np.int64), shift, step)
        assert_array_equal(got, wanted)


def strided_sum(x, first, step, count):
    total = 0.0
    for i in parallel(count):
        total += x[first + i * step]
    return total


@pytest.mark.parametrize("first", [2**32, -(2**32) + 1])
def test_an_index_is_checked_whole(first, device):
    with pytest.raises(IndexError, match=str(first)):
        unspool.jit(strided_sum, device=device)(np.ones(4), first, 1, 1)


def smooth(u):
    return np.sum((u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:] * u[1:-1, :-2]) ** 2)


def test_a_stencil_needs_64_bits_only_for_its_addresses(driver):
    u = np.random.default_rng(0).random((40, 50), np.float32)
    assert_allclose(unspool.jit(smooth, device="cuda")(u), smooth(u), rtol=1e-5)
    assert not re.search(r"\b(mul\.lo|mad\.lo|div|rem)\.[su]64", last_ptx())
    assert "ld.global.nc" in last_ptx()


def test_a_grid_too_large_for_32_bits_takes_the_wide_kernel(driver):
    """Each thread fails in its first iteration."""

    def corner(x, rows, columns):
        for i, j in parallel((rows, columns)):
            assert x[0] > i + j, "stopped"

    compiled = unspool.jit(corner, device="cuda")
    for side, is_wide in [(2**14, False), (2**15, True)]:
        with pytest.raises(AssertionError, match="stopped"):
            compiled(np.zeros(2), side, side)
        assert ("div.u64" in last_ptx()) == is_wide


def test_short_rows_are_loaded_as_vectors(driver):
    def dots(rows, pairs):
        out = np.empty(len(rows), np.float32)
        for i in parallel(len(rows)):
            out[i] = np.dot(rows[i], rows[i] + 1) * np.dot(pairs[i], pairs[i])
        return out

    rng = np.random.default_rng(0)
    given = rng.random((70, 4), np.float32), rng.random((70, 2))
    assert_allclose(unspool.jit(dots, device="cuda")(*given), dots(*given), rtol=1e-6)
    assert len(re.findall(r"ld\.global\.nc\.(v4\.[bf]32|v2\.[bf]64)", last_ptx())) == 2


def test_a_zero_gradient_wins_over_an_infinite_slope_in_a_loop(device):
    def roots(x, weights):
        total = 0.0
        for i in parallel(len(x)):
            for j in range(len(weights)):
                total += weights[j] * math.sqrt(x[i] + j)
        return total

    slopes = unspool.grad(roots, device=device)(np.array([0.0, 3.0]), np.array([0.0, 4.0]))
    assert_allclose(slopes, [2.0, 1.0])


def test_the_hardware_functions_are_within_4_ulp(cuda):
    def table(x):
        return np.stack([np.exp(x), np.log(x), 1 / np.sqrt(x)])

    rng = np.random.default_rng(0)
    edges = [
        0.0,
        -0.0,
        1.0,
        math.inf,
        -math.inf,
        math.nan,
        88.72283,
        88.72284,
        -103.9,
        1e-45,
        -3e38,
    ]
    anything = rng.integers(0, 2**32, 5000).astype(np.uint32).view(np.float32)
    x = np.float32([*edges, *anything, *rng.uniform(-105, 90, 5000), *rng.uniform(0.3, 3, 5000)])
    with np.errstate(all="ignore"):
        got, wanted = unspool.jit(table, device=cuda)(x), table(x.astype(np.float64))
        rounded = wanted.astype(np.float32)
    plain = np.isfinite(rounded) & (wanted != 0)
    assert_array_equal(got[~plain], rounded[~plain])
    assert np.max(np.abs(got[plain] - wanted[plain]) / np.spacing(np.abs(rounded[plain]))) <= 4
