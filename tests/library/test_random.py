"""`unspool.random` draws well, and draws the same whether or not it is compiled."""

import numpy as np
import pytest
from scipy import stats

import unspool
from unspool import parallel, random


def draws(out, seeds, counters):
    for i in parallel(len(out)):
        out[i, 0] = random.uniform(seeds[i], counters[i])
        out[i, 1] = random.normal(seeds[i], counters[i])
        out[i, 2] = random.integers(seeds[i], counters[i], -3, 7)
    return out


def test_the_generator_gives_the_published_answers_of_threefry():
    assert random._threefry(0, 0, 0) == (0x6B200159, 0x99BA4EFE)
    assert random._threefry(-1, -1, 0) == (0x1CB996FC, 0xBB002BE7)
    assert random._threefry(0x0370734413198A2E, 0x85A308D3243F6A88, 0) == (0xC4923A9C, 0x483DF7A0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-14), (np.float32, 3e-6)])
def test_compiled_draws_are_those_of_cpython(dtype, tolerance):
    seeds, counters = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 5000))
    got = unspool.jit(draws)(np.empty((5000, 3), dtype), seeds, counters)
    np.testing.assert_allclose(got, draws(np.empty((5000, 3)), seeds, counters), 0, tolerance)


@pytest.mark.parametrize("varied", ["seed", "counter"])
def test_consecutive_draws_are_independent_and_rightly_distributed(varied):
    count = 400_000
    keys = [np.arange(count), np.zeros(count, int)][:: 1 if varied == "seed" else -1]
    table = unspool.jit(draws)(np.empty((count, 3)), *keys)
    assert stats.kstest(table[:, 0], "uniform").pvalue > 1e-3
    assert stats.kstest(table[:, 1], "norm").pvalue > 1e-3
    assert stats.chisquare(np.bincount(table[:, 2].astype(int) + 3, minlength=10)).pvalue > 1e-3
    neighbours = np.hstack([table[1:], table[:-1], table[1:, 1:2] ** 2])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(7)).max() < 0.01


def test_arrays_of_counters_broadcast():
    def noise(seed, rows):
        return random.normal(seed + np.arange(rows)[:, None], np.arange(20))

    np.testing.assert_allclose(unspool.jit(noise, device="interpreter")(7, 3), noise(7, 3), 1e-13)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: unspool.jit(f, device="interpreter")])
def test_an_empty_range_and_a_float_counter_are_refused(wrap):
    with pytest.raises(ValueError, match="low < high"):
        wrap(lambda n: random.integers(0, 0, n, n))(3)
    with pytest.raises((TypeError, unspool.CompileError), match=r"'float'|`int\(\.\.\.\)`"):
        wrap(lambda x: random.uniform(0, x))(0.5)
