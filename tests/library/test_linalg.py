"""Linear algebra: its names, its errors, and its derivatives at singular and repeated values."""

import functools

import numpy as np
import pytest
import scipy.linalg
from support.oneliners import assert_same, compiled, interpreted

import unspool

WEIGHTS = np.random.default_rng(5).normal(size=(3, 3))


def rotation(rng, size):
    return np.linalg.qr(rng.normal(size=(size, size)))[0]


def with_values(values):
    rng = np.random.default_rng(2)
    return rotation(rng, len(values)) @ np.diag(values) @ rotation(rng, len(values))


def assert_two_derivatives(function, at, dtype=np.float64, parted=False):
    """Against central differences of the uncompiled function in float64.

    Where equal singular values are `parted`, that changes the value and limits the second order.
    """
    direction = np.random.default_rng(3).normal(size=at.shape)
    basis = np.eye(at.size).reshape(-1, *at.shape)

    def gradient(at, step=1e-4):
        rises = [function(at + step * e) - function(at - step * e) for e in basis]
        return np.reshape(rises, at.shape) / (2 * step)

    def close(got, wanted, tolerance):
        tolerance = tolerance if dtype is np.float64 else 2e-3
        np.testing.assert_allclose(got, wanted, atol=tolerance * max(1, np.abs(wanted).max()))

    x, tangent = at.astype(dtype), direction.astype(dtype)
    value, reverse = transformed(unspool.value_and_grad, function)(x)
    close(value, function(at), 1e-8 if parted else 1e-12)
    close(reverse, gradient(at), 1e-6)
    close(
        transformed(unspool.jvp, function)(x, tangents=tangent)[1],
        np.sum(gradient(at) * direction),
        1e-6,
    )
    if not parted:
        curvature = (gradient(at + 1e-4 * direction) - gradient(at - 1e-4 * direction)) / 2e-4
        close(transformed(unspool.hvp, function)(x, tangents=tangent), curvature, 1e-5)


@functools.cache
def transformed(transform, function):
    return transform(function, device="interpreter")


def elastic(f):
    """A function of the rotation, plus an energy of the singular values."""
    u, s, vt = np.linalg.svd(f)
    return np.sum(np.sin(u @ vt + WEIGHTS)) + np.sum(np.log(s) ** 2 + s**3 / 9) + np.prod(s)


def plastic(f):
    """A stress that is a function of the singular values, in the bases of the matrix."""
    u, s, vt = np.linalg.svd(f)
    if np.linalg.det(u) < 0:
        u[:, -1] *= -1
        vt[-1] *= -1
    strain = np.log(np.clip(s, 0.6, 1.6))
    stress = u @ np.diag(2 * strain + strain.sum()) @ u.T + (u / s) @ vt
    return np.sum(np.sin(stress + WEIGHTS[: len(f), : len(f)]))


def through_a_loop(f):
    u, s, vt = np.linalg.svd(f)
    for _ in range(int(abs(f).sum() > 0) + 1):
        s = np.sqrt(s + 1)
    return np.sum(np.sin(u * s @ vt + WEIGHTS[: len(f), : len(f)]))


def through_memory(f):
    u, s, vt = np.linalg.svd(f * np.ones((5, 1, 1)))
    return np.mean(np.sin(u * np.log(s)[:, None] @ vt + WEIGHTS[: len(f), : len(f)]))


def out_of_a_branch(f):
    u, s, vt = f, f[0], f
    if abs(f).sum() > 0:
        u, s, vt = np.linalg.svd(f)
    return np.sum(np.sin(u * np.log(s) @ vt + WEIGHTS[: len(f), : len(f)]))


def matrix_exponential(f):
    w, v = np.linalg.eigh(f + f.T)
    return np.sum((v * np.exp(w)) @ v.T * WEIGHTS[: len(f), : len(f)]) + np.sum(np.sin(w))


def through_stored_projectors(f):
    w, v = np.linalg.eigh(f + f.T)
    projectors = np.zeros((40, 2, 2))
    first = int(w[0] > 9)
    for k in range(2):
        projectors[first + k] = np.outer(v[:, k], v[:, k])
    return np.sum((projectors[0] * np.exp(w[0]) + projectors[1] * np.exp(w[1])) * WEIGHTS[:2, :2])


def scaled_before_and_after_memory(f):
    w, v = np.linalg.eigh(f + f.T)
    terms = np.zeros((40, 2, 2))
    first = int(w[0] > 9)
    for k in range(2):
        terms[first + k] = np.outer(v[:, k], v[:, k]) * w[k]
    return np.sum((terms[0] * np.exp(w[0]) + terms[1] * np.exp(w[1])) * WEIGHTS[:2, :2])


def product_of_entries(f):
    w, v = np.linalg.eigh(f + f.T)
    exponential = (v * np.exp(w / 4)) @ v.T
    return exponential[0, 0] * exponential[0, 1] + exponential[1, 0] / exponential[1, 1]


def repeated(size):
    """The identity, and matrices with gaps on both sides of each threshold."""
    gaps = (0, 1e-12, 2e-8, 4e-6, 8e-6, 2e-4, 4e-4, 6e-3, 0.3)
    spectra = [[1 + gap, 1.0, 1 - gap] for gap in gaps] + [[0.7, 0.7, -2.0]]
    return [np.eye(size), *(with_values(values[:size]) for values in spectra)]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("function", "size", "dtype"),
    [
        (elastic, 3, np.float32),
        (plastic, 2, np.float64),
        (matrix_exponential, 2, np.float64),
        slow(elastic, 3, np.float64),
        slow(plastic, 3, np.float64),
        slow(plastic, 3, np.float32),
        slow(matrix_exponential, 3, np.float32),
    ],
)
def test_derivatives_are_right_at_and_near_repeated_values(function, size, dtype):
    for matrix in repeated(size):
        assert_two_derivatives(function, matrix, dtype)


@pytest.mark.parametrize(
    "function",
    [
        through_a_loop,
        through_memory,
        through_stored_projectors,
        scaled_before_and_after_memory,
        out_of_a_branch,
    ],
)
def test_factors_that_cannot_be_followed_still_give_the_gradient(function):
    for matrix in repeated(2):
        assert_two_derivatives(function, matrix, parted=True)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (3, 2), (2, 4)])
def test_the_factors_are_orthogonal_and_rebuild_any_matrix(shape):
    rng = np.random.default_rng(0)
    stack = np.concatenate([rng.normal(size=(6, *shape)), rng.integers(-1, 2, (20, *shape))])
    stack *= 10.0 ** rng.choice([0, 200, -200], (len(stack), 1, 1))
    u, s, vt = unspool.jit(lambda a: np.linalg.svd(a), device="interpreter")(stack)
    scale, rank = np.abs(stack).max(axis=(1, 2))[:, None] + 1e-300, min(shape)
    np.testing.assert_allclose(s / scale, np.linalg.svdvals(stack) / scale, atol=1e-14)
    rebuilt = u[..., :rank] * s[:, None] @ vt[:, :rank]
    np.testing.assert_allclose((rebuilt - stack) / scale[..., None], 0, atol=1e-14)
    for basis in (u, vt):
        np.testing.assert_allclose(basis @ basis.mT - np.eye(basis.shape[-1]), 0, atol=1e-14)


def determinant(a):
    return np.linalg.det(a)


@pytest.mark.parametrize("values", [[2, 0], [2, 1, 0], [2, 2, 1, 1, 0], [2, 2, 1, 0, 0], [0] * 5])
def test_a_determinant_has_two_derivatives_at_a_singular_matrix(values):
    assert_two_derivatives(determinant, with_values(values))
    assert_two_derivatives(determinant, np.diag(np.array(values[::-1], float)))


def solved(a):
    return np.sum(np.sin(np.linalg.solve(a, a[0] ** 2))) + np.linalg.inv(a)[0, 1]


@pytest.mark.parametrize("size", [3, 5])
def test_a_system_with_zeros_on_its_diagonal_is_solved_by_pivoting(size):
    assert_two_derivatives(solved, np.roll(np.eye(size), 1, axis=0) + np.triu(np.ones(size), 2) / 9)


def test_a_product_of_two_functions_of_a_matrix_has_two_derivatives_at_the_identity():
    assert_two_derivatives(product_of_entries, np.eye(2))


@pytest.mark.exhaustive
def test_beside_a_third_value_the_second_derivative_errs_by_the_ratio_of_the_gaps():
    product = transformed(unspool.hvp, elastic)
    near, at = (with_values([1.0001, 1 + gap, 1.0]) for gap in (5e-6, 0))
    wanted = product(at, tangents=WEIGHTS)
    error = np.abs(product(near, tangents=WEIGHTS) - wanted).max()
    assert error <= 5e-6 / 1e-4 * np.abs(wanted).max()


def even_energy(a):
    s = np.linalg.svdvals(a)
    return np.sum(s**2) + np.sum(np.cos(s)) * np.sum(np.exp(-s * s))


def filtered(a):
    u, s, vt = np.linalg.svd(a, full_matrices=False)
    odd, even = u * np.tanh(s) @ vt, u * (np.cos(s) - 1) @ u.T
    weights = WEIGHTS[: len(a)]
    return np.sum(odd * (odd + weights[:, : a.shape[1]])) + np.sum(even * weights[:, : len(a)])


def of_low_rank(rows, columns):
    rng = np.random.default_rng(4)
    outer = np.outer(rng.normal(size=rows), rng.normal(size=columns)) / 2
    return np.zeros_like(outer), outer, -1.0 * (outer == outer.max())


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (even_energy, (3, 3), np.float64),
        (filtered, (2, 2), np.float64),
        slow(even_energy, (2, 4), np.float32),
        slow(filtered, (3, 3), np.float32),
        slow(filtered, (3, 2), np.float64),
    ],
)
def test_derivatives_are_right_where_several_singular_values_are_zero(function, shape, dtype):
    for matrix in of_low_rank(*shape):
        assert_two_derivatives(function, matrix, dtype)


def truncated_in_memory(a, least):
    u, s, vt = np.linalg.svd(a * np.ones((5, 1, 1)))
    return np.mean(np.sin(u * np.where(s > least, s, 0)[:, None] @ vt + WEIGHTS[:2, :2]))


def test_stored_vectors_of_zeros_give_no_number_unless_they_are_unused():
    slope, zeros = transformed(unspool.grad, truncated_in_memory), np.zeros((2, 2))
    np.testing.assert_array_equal(slope(zeros, 1e-20), 0)
    assert not np.isfinite(slope(zeros, -1.0)).all()


def large_exponential(f):
    w, v = np.linalg.eigh(f + f.T)
    return np.sum(np.sin((v * np.exp(w)) @ v.T + np.arange(len(f))))


def test_repeated_values_of_a_larger_matrix_give_the_gradient_or_no_number():
    slope, step = transformed(unspool.grad, large_exponential), 1e-5
    direction = np.random.default_rng(3).normal(size=(5, 5))
    for a in (np.eye(5) / 2, np.zeros((5, 5)), np.diag([0.3, 0.3, -1, -1, 0])):
        rise = large_exponential(a + step * direction) - large_exponential(a - step * direction)
        assert np.vdot(slope(a), direction) == pytest.approx(rise / (2 * step), rel=1e-5)
    assert not np.isfinite(slope(np.diag([0.0, 0, 1, 2, 3]))).all()


@pytest.mark.parametrize(
    "text",
    [
        "np.linalg.lstsq(a[:, 1:], b), np.linalg.matrix_rank(a * (b > 0)), np.linalg.cond(a, 1)",
        "np.linalg.norm(a, 'nuc'), np.linalg.norm(a, -1), np.linalg.qr(a[1:], 'raw')",
        "scipy.linalg.lu(a), scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b, 1)",
        "c = scipy.linalg.cho_factor(a @ a.T); c, scipy.linalg.cho_solve(c, b)",
        "scipy.linalg.solve_banded((2, 1), a[:4], b), scipy.linalg.expm(a / 9)",
        "scipy.linalg.block_diag(a, b, 2), scipy.linalg.toeplitz(b, -b), scipy.linalg.circulant(b)",
        "scipy.linalg.solveh_banded(a[:3] + 20 * np.eye(3)[2:].T, b), np.linalg.svd(a, 1, 0, True)",
        "np.linalg.solve(a, np.stack((a, a.T + 1))), scipy.linalg.solve(a, b, assume_a='sym')",
    ],
)
def test_the_other_names_give_what_numpy_and_scipy_do(text):
    rng, function = np.random.default_rng(4), compiled(text, "a, b")
    a, b = rng.normal(size=(5, 5)) + 3 * np.eye(5)[::-1], rng.normal(size=5)
    assert_same(interpreted(function)(a, b), function(a, b))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("np.linalg.cholesky(-a)", np.linalg.LinAlgError),
        ("np.linalg.inv(a[1:])", np.linalg.LinAlgError),
        ("np.linalg.solve(a, a[0, 1:])", ValueError),
        ("scipy.linalg.solve_triangular(a * 0, a)", np.linalg.LinAlgError),
        ("scipy.linalg.solve_banded((1, 1), a[:3] * 0, a[0])", np.linalg.LinAlgError),
        ("scipy.linalg.solveh_banded(a[:2] + 1, a[0])", np.linalg.LinAlgError),
        ("scipy.linalg.lu_factor(a + np.nan)", ValueError),
        ("np.linalg.eigh(np.full((3, 3), a[0, 0] + np.nan))[0]", np.linalg.LinAlgError),
        ("np.linalg.svd(np.full((2, 3), a[0, 0] + np.nan))[1]", np.linalg.LinAlgError),
        ("np.linalg.lstsq(np.full((3, 2), np.nan), a[0, :3])[0]", np.linalg.LinAlgError),
    ],
)
def test_bad_input_raises_the_librarys_exception_at_the_users_line(text, error):
    function = compiled(text, "a")
    with pytest.raises(error):
        function(np.eye(6))
    with pytest.raises(error, match=function.__code__.co_filename):
        interpreted(function)(np.eye(6))


def banded(a):
    return np.sum(np.sin(scipy.linalg.solve_banded((1, 1), a, a[0] ** 2)))


def test_a_banded_solve_has_two_derivatives():
    assert_two_derivatives(banded, np.array([[0.5, 2, 1, 1, 2], [1, 1, 4, 3, 4], [3, 1, 1, 1, 0]]))


def in_a_kernel(a):
    total = 0.0
    for i in unspool.parallel(len(a)):
        total += np.sum(np.linalg.solve(a[i], a[0, 0]) ** 2)
    return total


def test_a_solve_in_a_parallel_loop_keeps_its_rule():
    a = np.random.default_rng(0).normal(size=(3, 5, 5)) + 4 * np.eye(5)
    x = np.linalg.solve(a, a[0, 0])
    adjoint = np.linalg.solve(a.mT, 2 * x[..., None])
    wanted = -adjoint * x[:, None]
    wanted[0, 0] += adjoint.sum(axis=0)[:, 0]
    np.testing.assert_allclose(unspool.grad(in_a_kernel, device="interpreter")(a), wanted)


def test_an_exponential_is_exact_for_large_and_lopsided_matrices():
    stack = np.array([[[0, 40.0], [-40, 0]], [[1, 1e6], [0, -1]]])
    cosine, sine = np.cos(40), np.sin(40)
    wanted = [[[cosine, sine], [-sine, cosine]], [[np.e, 1e6 * np.sinh(1)], [0, 1 / np.e]]]
    found = interpreted(compiled("scipy.linalg.expm(a)", "a"))(stack)
    np.testing.assert_allclose(found, wanted, rtol=1e-13)


def cubes_in_a_kernel(a):
    total = 0.0
    for i in unspool.parallel(len(a)):
        u, s, vt = np.linalg.svd(a[i])
        total += np.sum(u * s**3 @ vt)
    return total


@pytest.mark.exhaustive
def test_a_kernel_with_dozens_of_arrays_of_run_time_size_compiles():
    a, direction = np.random.default_rng(0).normal(size=(2, 3, 7, 7))
    rise = cubes_in_a_kernel(a + 1e-6 * direction) - cubes_in_a_kernel(a - 1e-6 * direction)
    assert np.vdot(unspool.grad(cubes_in_a_kernel)(a), direction) == pytest.approx(rise / 2e-6)


def test_a_small_eigh_gives_nan_where_numpy_does_not_raise():
    def values(a):
        return np.linalg.eigh(np.reshape(a, (3, 3)))[0]

    compiled = unspool.jit(values, device="interpreter")
    for place in (0, 3, 4, 7, 8):
        a = np.eye(3).ravel()
        a[place] = np.nan
        assert np.isnan(values(a)).any()
        assert np.isnan(compiled(a)).any()
