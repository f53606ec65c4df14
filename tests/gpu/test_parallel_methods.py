"""No operation on a large array is left to a few threads, and each is right at its edges."""

import numpy as np
import pytest
import scipy.linalg
import stand_in
from numpy.testing import assert_allclose, assert_array_equal
from support import shaders
from support.diagnostics import Refusal

import unspool
from unspool import parallel
from unspool.ir.array_ops import butterflies

exhaustive = pytest.mark.exhaustive


def uniform(*shape, dtype=np.float64):
    return np.random.default_rng(len(shape) + sum(shape)).uniform(-1, 1, shape).astype(dtype)


def product(a, b):
    return np.sum(np.sin(a @ b))


def solved(a, b):
    return np.sum(np.linalg.solve(a + 9 * np.eye(a.shape[-1]), b) ** 2)


def scanned(x):
    return np.sum(np.cumprod(1 + x / 99, axis=-1) * np.cumsum(x, axis=-1))


def sifted(x):
    return np.sum(np.sort(x[x > -0.5])[::3] ** 3)


def counted(x):
    counts, total = np.zeros(3000, np.int32), 0.0
    for i in parallel(len(x)):
        cell = int(abs(x[i]) * 2999)
        total += x[i] * counts[cell]
        counts[cell] += 1
    return total


def summed(x):
    return np.sum(np.sum(x, axis=0) ** 2) + np.sum(np.mean(x.T, axis=1) ** 3)


def multiplied(x):
    return np.prod(1 + x / 99) + np.sum(np.prod(1 - x / 99, axis=-1))


def turned(x):
    z = (1 + x / 99) * np.exp(1j * x)
    return np.sum(np.cumprod(z, axis=-1).real * x) + np.prod(z).imag


def peaks(x):
    return np.sum(np.max(x, axis=(1, 2)) ** 2)


def overflowing(x):
    return np.sum(np.cumprod(1.5 * np.exp(1j * x))[:9].real)


def placed(x):
    places, y = (np.abs(x[:, 0]) * 5000).astype(np.int64), np.zeros_like(x)
    y[places] = x * x
    np.maximum.at(y[:, 1], places, x[:, 2])
    return np.sum(y * x)


def spectrum(z):
    return np.fft.fft(z)


def transformed(x):
    return np.sum(np.abs(np.fft.rfft(x)))


# The most instructions that one warp of one launch may issue. One thread would take millions.
@pytest.mark.parametrize(
    ("function", "shapes", "longest"),
    [
        (product, [(40, 2048), (2048, 40)], 8_000),
        pytest.param(scanned, [(60_000,)], 2_000, marks=exhaustive),
        (sifted, [(30_000,)], 2_000),
        pytest.param(multiplied, [(3, 20_000)], 2_000, marks=exhaustive),
        pytest.param(turned, [(3, 5, 3000)], 4_000, marks=exhaustive),
        pytest.param(overflowing, [(30_000,)], 4_000, marks=exhaustive),
        pytest.param(placed, [(30_000, 3)], 4_000, marks=exhaustive),
        (peaks, [(5, 100, 200)], 2_000),
        (summed, [(30_000, 3)], 2_000),
        pytest.param(counted, [(30_000,)], 2_000, marks=exhaustive),
        pytest.param(solved, [(3, 48, 48), (3, 48, 1)], 40_000, marks=exhaustive),
        pytest.param(transformed, [(2**15,)], 1_000, marks=exhaustive),
    ],
)
def test_no_thread_has_much_to_do(function, shapes, longest, driver):
    given = [uniform(*shape) for shape in shapes]
    with (
        stand_in.installed(multiprocessors=132, resident_threads=2048),
        stand_in.recording() as grids,
    ):
        value, slopes = unspool.value_and_grad(function, device="cuda")(*given)
    assert max(grid.depth for grid in grids) < longest
    with np.errstate(all="ignore"):
        assert_allclose(value, function(*given), rtol=1e-9)
    assert_allclose(slopes, unspool.grad(function)(*given), rtol=1e-7, atol=1e-9)


@exhaustive
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (product, [(17, 131), (131, 65)]),
        (solved, [(2, 9, 9), (2, 9, 2)]),
        (scanned, [(2, 1100)]),
        (turned, [(1100,)]),
        (peaks, [(5, 30, 70)]),
    ],
)
def test_second_derivatives_match_the_cpu(function, shapes, device):
    given = [uniform(*shape) for shape in shapes]
    got, wanted = (
        unspool.hvp(function, device=d)(*given, tangents=np.cos(given[0]))[-1]
        for d in (device, "cpu")
    )
    assert_allclose(got, wanted, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=exhaustive)])
def test_a_complex_product_in_chunks_is_that_of_one_thread(dtype, cuda):
    def weighted(x, y):
        return np.sum(np.cumprod(x + 1j * y).real * np.cos(np.arange(len(x)).astype(x.dtype)))

    on_gpu, on_cpu = (unspool.value_and_grad(weighted, device=d) for d in (cuda, "cpu"))
    huge, tolerance = np.finfo(dtype).max ** 0.6, np.finfo(dtype).eps ** 0.5
    changes = [{}, {700: 0}, {31: 1 / huge, 32: huge, 33: huge, 34: 1 / huge}, {1000: np.nan}]
    for count, size, factors in [(0, 1, {}), (9, 1, {}), (1025, 0.4, {})] + [
        (1100, 1, each) for each in changes
    ]:
        z = size * np.exp(1j * uniform(count))
        for place, factor in factors.items():
            z[place] *= factor
        given = z.real.astype(dtype), z.imag.astype(dtype)
        (got, slopes), (wanted, wanted_slopes) = on_gpu(*given), on_cpu(*given)
        assert_allclose(got, wanted, tolerance, tolerance)
        assert_allclose(slopes, wanted_slopes, tolerance, 10 * tolerance)


@exhaustive
def test_a_complex_product_in_chunks_leaves_the_finite_numbers_as_numpy_does(cuda):
    compiled = unspool.jit(lambda z: np.cumprod(z, axis=1), device=cuda)
    for place in 1, 29, 31, 32, 1023, 1098:
        z = np.exp(1j * uniform(5, 1100))
        z[:3, place], z[3, place : place + 2] = (np.inf, complex(1, np.nan), 0), 1e200
        with np.errstate(all="ignore"):
            assert_allclose(compiled(z).view(float), np.cumprod(z, axis=1).view(float), atol=1e-9)


def test_the_last_store_to_an_element_wins(device):
    def assign(y, rows, columns, values):
        y[1:, columns] = values
        y[rows, columns] = -values[0]

    compiled, rng = unspool.jit(assign, device=device), np.random.default_rng(0)
    for count in 0, 9, 600, 3000:
        given = rng.integers(-3, 3, count), rng.integers(-900, 900, count), uniform(2, count)
        got, wanted = np.ones((2, 3, 900))
        compiled(got, *given), assign(wanted, *given)
        assert_array_equal(got, wanted)
    given[1][[40, 2000, 2999]] = 901, -999, 5000
    with Refusal(IndexError, 901, "`y`", 900):
        compiled(got, *given)


def test_an_extreme_with_an_outdated_element_is_a_plain_store(cuda):
    def assign(places, values):
        y = np.zeros(64)
        for k in range(len(places)):
            old = y[place := places[k] & 63]
            for j in range(values.shape[1]):
                y[place] = np.maximum(old, values[k, j])
        return y

    given = np.arange(2000), uniform(2000, 3)
    assert_array_equal(unspool.jit(assign, device=cuda)(*given), assign(*given))


@exhaustive
def test_an_infinity_that_no_extreme_reaches_keeps_its_gradient(cuda):
    def raised(start, places, values):
        y = start.copy()
        np.maximum.at(y, places, values)
        return np.sum(y)

    given = np.full(4, -np.inf), np.arange(2000) % 2, uniform(2000)
    assert_array_equal(unspool.grad(raised, wrt="start", device=cuda)(*given), [0, 0, 1, 1])


@pytest.mark.parametrize("length", [1, 5, pytest.param(1100, marks=exhaustive)])
def test_a_complex_running_product_starts_from_its_first_factor(length, cuda):
    z = np.exp(1j * uniform(4, length))
    z[:3, 0] = np.inf, complex(1, np.nan), complex(np.inf, -np.inf)
    for device in "cpu", cuda:
        got = unspool.jit(lambda z: np.cumprod(z, axis=1), device=device)(z)
        with np.errstate(all="ignore"):
            assert_allclose(got.view(float), np.cumprod(z, axis=1).view(float), atol=1e-9)


def test_the_first_of_equal_extremes_over_several_axes_wins(cuda):
    def least(x):
        return np.sum(np.min(x, axis=(0, 2, 3)))

    gradient = unspool.grad(least, device=cuda)
    for shape in (6, 5, 7, 9), (6, 5, 30, 70):
        x = np.round(4 * uniform(*shape))
        x[2:4, 2, 3, 5:7] = np.nan
        rows, got = (np.moveaxis(each, 1, 0).reshape(5, -1) for each in (x, gradient(x)))
        np.testing.assert_array_equal(got, np.arange(rows.shape[1]) == rows.argmin(1)[:, None])


def test_products_of_every_size_and_layout(device):
    compiled = unspool.jit(lambda a, b: a[:, ::-1] @ np.swapaxes(b, 1, 2)[:, :, 1:], device=device)
    for count, rows, terms, columns in [
        (2, 16, 8, 17),
        (1, 65, 517, 64),
        (3, 5, 40, 9),
        (1, 20, 0, 20),
    ]:
        a = uniform(count, rows, terms, dtype=np.float32)
        b = uniform(count, columns + 1, terms, dtype=np.float32)
        assert_allclose(compiled(a, b), a[:, ::-1] @ b.mT[:, :, 1:], atol=1e-4)


@exhaustive
@pytest.mark.parametrize("platform", ["spirv", "hlsl", "metal"])
def test_every_shading_language_has_barriers_and_shared_arrays(platform, monkeypatch):
    def solution(a):
        return np.linalg.solve(a @ a.T + np.eye(len(a), dtype=np.float32), a[:, :2])

    shaders.vulkan_means(monkeypatch, platform)
    a = uniform(17, 20, dtype=np.float32)
    assert_allclose(unspool.jit(solution, device="vulkan")(a), solution(a), atol=1e-4)


@exhaustive
def test_a_product_of_several_letters_on_each_side(cuda):
    def contracted(a, b):
        return np.einsum("aikl,lkjc->ciaj", a, b)

    a, b = uniform(5, 7, 30, 9), uniform(9, 30, 6, 11)
    assert_allclose(unspool.jit(contracted, device=cuda)(a, b), contracted(a, b), atol=1e-12)


@exhaustive
def test_a_zero_gradient_wins_over_an_infinity_in_a_tile(cuda):
    def corner(a, b):
        return np.sum((a @ b)[:, 1:])

    a, b = uniform(20, 20), uniform(20, 130)
    b[3, 0] = np.inf
    assert_allclose(unspool.grad(corner, device=cuda)(a, b), np.tile(b[:, 1:].sum(1), (20, 1)))


@exhaustive
def test_a_long_float32_product_stays_accurate(cuda):
    a = np.full((16, 30_000), 0.1, np.float32)
    assert_allclose(unspool.jit(lambda a: a @ a.T, device=cuda)(a), 300, rtol=1e-5)


def test_sorts_are_stable_at_every_length(device):
    compiled = unspool.jit(lambda keys: np.argsort(keys, kind="stable"), device=device)
    for shape in [(2, 0), (0, 200), (3, 129), (2, 256), (1, 257), (2, 1025), (1, 5000)]:
        keys = np.round(uniform(*shape, dtype=np.float32) * 40)
        keys[:, 7::50] = np.nan
        assert_array_equal(compiled(keys), np.argsort(keys, kind="stable"))


@exhaustive
def test_many_keys_are_merged_in_pairs_of_runs(cuda):
    keys = (uniform(3, 2**17 - 5) * 9999).astype(np.int64)
    compiled = unspool.jit(lambda keys: np.argsort(keys, kind="stable"), device=cuda)
    assert_array_equal(compiled(keys), np.argsort(keys, kind="stable"))


def test_scans_and_compaction_at_each_level_of_the_tree(device):
    def running(x):
        return np.cumsum(x), np.maximum.accumulate(x), np.flatnonzero(x > 0.5)

    compiled = unspool.jit(running, device=device)
    for length in (0, 1, 129, 1024, 1025, 65_537):
        x = np.abs(uniform(length, dtype=np.float32)) ** 9
        sums, *others = compiled(x)
        assert np.all(np.diff(sums) >= 0)
        assert_allclose(sums, np.cumsum(x, dtype=np.float64), rtol=1e-5)
        np.testing.assert_equal(others, running(x)[1:])


@exhaustive
def test_a_long_product_keeps_its_zeros_and_its_overflows(device):
    ours, cpu = (unspool.value_and_grad(lambda x: np.prod(x), device=d) for d in (device, "cpu"))
    for length in (0, 1024, 1025):
        for changes in ([], [0.0], [0.0, 0.0], [1e-200, 1e200, 1e200, 1e-200]):
            x = 1 + uniform(length) / 99
            x[15:19][: len(changes)] = changes[:length]
            for got, wanted in zip(ours(x), cpu(x), strict=True):
                assert_allclose(got, wanted, rtol=1e-11)


def test_an_fft_has_a_thread_for_each_butterfly(driver):
    z, compiled = uniform(2**16, 2).view(complex)[:, 0], unspool.jit(spectrum, device="cuda")
    with (
        stand_in.installed(multiprocessors=132, resident_threads=2048),
        stand_in.recording() as grids,
    ):
        assert_allclose(compiled(z), np.fft.fft(z), atol=1e-10)
    assert min(grid.most_threads for grid in grids if grid.depth > 30) >= 2**14
    assert max(grid.depth for grid in grids) < 300


@exhaustive
def test_ffts_of_every_radix(device, monkeypatch):
    monkeypatch.setattr(butterflies, "_ENOUGH_THREADS", 100)
    compiled = unspool.jit(lambda z: np.fft.ifftn(z, axes=(0, 2)), device=device)
    for shape in [
        (1, 2, 2),
        (7, 3, 4),
        (31, 1, 30),
        (77, 2, 9),
        (37, 1, 5),
        (8, 2, 128),
        (3, 0, 2),
    ]:
        z = uniform(*shape, 2).view(complex)[..., 0]
        assert_allclose(compiled(z), np.fft.ifftn(z, axes=(0, 2)), atol=1e-14)


def tallied(x, counts, peaks):
    """Counters of one element and of many, some updates left out, and a maximum that is fetched."""
    total, taken = 0.0, 0
    for i in parallel(len(x)):
        cell = int(abs(x[i]) * 700)
        if x[i] > -0.5:
            total += x[i] * (counts[cell % 9, cell // 9] + taken)
            counts[cell % 9, cell // 9] += 2
            taken += 1
        total += x[i] * peaks[cell]
        peaks[cell] = max(peaks[cell], x[i] ** 3)
    return total


@exhaustive
def test_counters_keep_their_order(device):
    ours, cpu = (unspool.value_and_grad(tallied, device=d) for d in (device, "cpu"))
    for length in (0, 100, 129, 3000):
        x = uniform(length)
        got, wanted = ([x, np.ones((9, 80), np.int16), np.zeros(700)] for _ in range(2))
        for a, b in zip([*ours(*got), *got], [*cpu(*wanted), *wanted], strict=True):
            assert_allclose(a, b, rtol=1e-10)


@exhaustive
def test_one_large_matrix_takes_a_launch_for_each_step(cuda):
    def solutions(a, tall, b):
        return np.linalg.solve(a, b), np.linalg.qr(tall)[1]

    given = uniform(390, 390), uniform(20_000, 3), uniform(390)
    for got, wanted in zip(
        unspool.jit(solutions, device=cuda)(*given), solutions(*given), strict=True
    ):
        assert_allclose(got, wanted, rtol=1e-7, atol=1e-9)


@exhaustive
def test_factorisations_by_a_group_of_threads(cuda):
    def factors(a):
        square = a.mT @ a + np.eye(a.shape[-1])
        lower = np.linalg.cholesky(square)
        halved = scipy.linalg.solve_triangular(lower[0], square[0, :, :2], lower=True)
        values = np.linalg.eigvalsh(square), np.linalg.svd(a, compute_uv=False)
        return lower, halved, np.linalg.inv(square), np.linalg.qr(a)[1], *values

    compiled = unspool.jit(factors, device=cuda)
    for shape in [(2, 9, 8), (1, 140, 13)]:
        for got, wanted in zip(compiled(a := uniform(*shape)), factors(a), strict=True):
            assert_allclose(got, wanted, atol=1e-9)
