"""`scipy.sparse` in compiled code gives what SciPy gives, and has the right derivatives."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import factorized, splu, spsolve
from support.diagnostics import Refusal, as_in_python

import unspool
from unspool import CompileError, parallel

CLASSES = [sp.csr_array, sp.csc_matrix, sp.coo_array]
RNG = np.random.default_rng(0)


def untidy(cls, dtype=np.float64):
    """5 x 6, with unsorted indices, a duplicate, an explicit zero and an empty row and column."""
    data = np.array([2, -1, 3, 0, 5, 4, 7, -2], dtype)
    indices, indptr = np.array([4, 0, 4, 1, 3, 2, 2, 0]), np.array([0, 3, 3, 6, 7, 8])
    matrix = sp.csr_array((data, indices, indptr), shape=(5, 6))
    if cls.__name__.startswith("csc"):
        return cls((data, np.array([4, 0, 4, 1, 3, 2, 2, 0]), np.append(indptr, 8)), shape=(5, 6))
    return cls(matrix.tocoo() if cls.__name__.startswith("coo") else matrix)


def assert_same(found, wanted):
    if isinstance(wanted, tuple | list):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif sp.issparse(wanted):
        assert (type(found), found.dtype, found.nnz) == (type(wanted), wanted.dtype, wanted.nnz)
        np.testing.assert_allclose(found.toarray(), wanted.toarray(), atol=1e-12)
    else:
        assert isinstance(found, np.matrix) == isinstance(wanted, np.matrix)
        np.testing.assert_allclose(found, wanted, atol=1e-12, strict=True)


def assert_as_scipy(f, *args, device="interpreter"):
    """SciPy goes last, as it tidies its operands in place."""
    assert_same(unspool.jit(f, device=device)(*args), f(*args))


def products(A, x, y, X, Y):
    return A @ x, y @ A, A @ X, Y @ A, A.T @ y, A.dot(x), A.shape, A.nnz, A.data


def conversions(A):
    return A.tocsr(), A.tocsc(), A.tocoo(), A.T, A.toarray(), A.todense(), sp.csc_array(A)


def sums(A):
    return A.sum(), A.sum(axis=0), A.sum(1), A.mean(0), A.diagonal(), A.diagonal(-2), A.trace()


def arithmetic(A, B, D):
    return -A, 2 * A, A / 4, A + B, A - A, D - A, A.multiply(B), A.multiply(D[0]), A @ B.T, abs(A)


@pytest.mark.parametrize("cls", CLASSES)
def test_products_conversions_and_sums_are_scipys(cls):
    dense = [RNG.random(shape) for shape in (6, 5, (6, 7), (8, 5))]
    assert_as_scipy(products, untidy(cls), *dense)
    assert_as_scipy(conversions, untidy(cls))
    assert_as_scipy(sums, untidy(cls))


def test_arithmetic_is_scipys():
    cls = sp.csc_matrix
    other = cls(sp.random_array((5, 6), density=0.5, rng=1))
    assert_as_scipy(arithmetic, untidy(cls), other, RNG.random((5, 6)))


def test_a_star_is_a_product_only_for_the_matrix_classes():
    x, y = RNG.random(6), RNG.random(5)
    assert_as_scipy(lambda A, x, y: (A * x, y * A), untidy(sp.csr_matrix), x, y)
    assert_as_scipy(lambda A, x: A * x, untidy(sp.csr_array), x)
    assert_as_scipy(lambda A: np.asarray(A.sum(axis=1)).ravel(), untidy(sp.csr_matrix))


@pytest.mark.exhaustive
def test_indexing_is_scipys():
    def parts(A, free):
        return A[0, 4], A[-1, 1], A[free][:, 1:5].toarray()

    assert_as_scipy(parts, untidy(sp.csr_array), np.array([3, 0]))


@pytest.mark.exhaustive
def test_matrices_are_built_as_scipy_builds_them():
    def built(values, row, col, n):
        return (
            sp.csr_array((values, (row, col)), shape=(n, n)),
            sp.coo_matrix((values, (row, col))),
            sp.csc_array((values, row, [0, 2, 5]), shape=(n, 2)),
            sp.csr_array(np.diag(values)),
            sp.diags([values[1:], -2.0, values], [1, 0, -1], (n, n + 1), format="csr"),
            sp.diags_array(values).tocsr(),
            sp.kron(sp.eye_array(2, 3, k=1), sp.identity(n), format="csr").toarray(),
        )

    values = np.array([1.0, 2.0, 0.0, 4.0, 5.0])
    assert_as_scipy(built, values, np.array([3, 0, 1, 3, 0]), np.array([1, 2, 2, 1, 0]), 4)


def test_matrices_are_joined_as_scipy_joins_them():
    def joined(A, D):
        return sp.bmat([[A, None], [D, D]]), sp.block_diag([A.T, D]), sp.triu(A, 1)

    assert_as_scipy(joined, untidy(sp.coo_array), RNG.random((2, 6)))
    with Refusal(ValueError, at="sp.hstack([A, A.T])"):
        unspool.jit(lambda A: sp.hstack([A, A.T]), device="interpreter")(untidy(sp.coo_array))


@pytest.mark.exhaustive
def test_the_rarer_names_are_scipys():
    def rarer(A, rows, D):
        made = sp.spdiags(D, [2, -1], 5, 5, "csr")
        square = sp.vstack([made[:1], made[1:]]), sp.kronsum(made, D[:, :2]).toarray()
        return *square, A.nonzero()[1], A[rows, rows + 1], A.sorted_indices().indices, A.max()

    assert_as_scipy(rarer, untidy(sp.csr_array), np.array([3, 2, -2]), RNG.random((2, 6)))


@pytest.mark.parametrize("cls", CLASSES)
def test_a_gradient_has_the_pattern_of_its_matrix(cls):
    def loss(A, x):
        return np.sum((A @ x) ** 2)

    A, x = untidy(cls), RNG.random(6)
    dA, dx = unspool.grad(loss, wrt=("A", "x"), device="interpreter")(A, x)
    entries = A.tocoo()
    assert type(dA) is cls
    np.testing.assert_array_equal(dA.tocoo().coords, entries.coords)
    np.testing.assert_allclose(dA.data, 2 * (A @ x)[entries.row] * x[entries.col])
    np.testing.assert_allclose(dx, 2 * A.T @ (A @ x))
    dA.sum_duplicates()
    assert_same(A, untidy(cls))


def test_every_transformation_takes_and_gives_sparse_matrices():
    def squared(A):
        return sp.coo_array((A.data**2, A.coords), shape=A.shape)

    def loss(A):
        return np.sum(A.data**3)

    A, options = untidy(sp.coo_array), {"device": "interpreter"}
    value, tangent = unspool.jvp(squared, **options)(A, tangents=A)
    assert_same(tangent, 2 * value)
    assert_same(unspool.vjp(loss, **options)(A)[1](1.0).data, 3 * A.data**2)
    assert_same(unspool.hvp(loss, **options)(A, tangents=A).data, 6 * A.data**2)
    assert_same(unspool.hessian(loss, **options)(A), np.diag(6 * A.data))
    inner = unspool.jit(lambda A: unspool.grad(loss)(A).T, **options)(A)
    assert_same(inner, sp.coo_array((3 * A.data**2, A.coords), shape=A.shape).T)
    other = sp.coo_array((A.data, (A.row[::-1], A.col)), shape=A.shape)
    for call in (
        lambda A, B: unspool.jvp(squared, device="interpreter")(A, tangents=B),
        lambda A, B: unspool.vjp(lambda M: 2 * M, device="interpreter")(A)[1](B),
    ):
        for run, at, hint in (call, (), "`.data`"), (unspool.jit(call, **options), "A, B", None):
            run(A, A)
            with Refusal(ValueError, at=at, hint=hint):
                run(A, other)


def test_only_what_scipy_shares_is_shared():
    def written(A):
        scaled, entries, transpose = 2 * A, A.tocoo(copy=True), A.T
        scaled.indices[0], entries.data[1], transpose.data[2] = 5, 8, 9
        return A.toarray()

    found = unspool.jit(written, device="interpreter")(untidy(sp.csr_array))
    assert_same(found, written(untidy(sp.csr_array)))


def test_an_entry_that_arithmetic_makes_zero_keeps_its_derivative():
    def loss(t, A, x):
        return np.sum((A + sp.diags_array(t * x, shape=A.shape) - A) @ x)

    A, x = untidy(sp.csr_array), RNG.random(6)
    slope = unspool.grad(loss, device="interpreter")(0.0, A, x)
    assert slope == pytest.approx(np.sum(x[:5] ** 2))


MATRIX = untidy(sp.csr_array)


def test_a_global_matrix_is_read_at_every_call(monkeypatch):
    f = unspool.jit(lambda x: MATRIX @ x, device="interpreter")
    x = RNG.random(6)
    for matrix in (MATRIX, 2 * MATRIX[:3], untidy(sp.coo_matrix, np.int32)):
        monkeypatch.setitem(globals(), "MATRIX", matrix)
        assert_same(f(x), matrix @ x)


def in_a_kernel(rows, A, B):
    total = 0.0
    for k in parallel(len(rows)):
        local = sp.coo_array((rows[k], (np.arange(6) % 3, np.arange(6))), shape=(3, 6))
        total += np.sum((local @ (B.T @ (A @ rows[k]))) ** 2)
    return total


def test_products_and_their_gradients_work_inside_parallel():
    args = RNG.random((9, 6)), untidy(sp.csr_array), untidy(sp.csr_matrix)
    assert unspool.jit(in_a_kernel)(*args) == pytest.approx(in_a_kernel(*args))
    assert unspool.check_grad(in_a_kernel, wrt=("rows", "A"))(*args).elements == 54 + 8


def multiply(A, x):
    return A @ x


def assemble(row):
    return sp.csr_array((np.ones(len(row)), (row, row)), shape=(3, 3))


@pytest.mark.parametrize("index", [-1, 6])
def test_bad_indices_and_shapes_raise_at_the_users_line(index):
    A = untidy(sp.csr_array)
    product = unspool.jit(multiply, device="interpreter")
    with Refusal(ValueError, 6, 5, at="return A @ x"):
        product(A, np.ones(5))
    A.indices[2] = index
    with Refusal(ValueError, index, 6, at="return A @ x"):
        product(A, np.ones(6))
    with Refusal(ValueError, index, 3, at="return sp.csr_array"):
        unspool.jit(assemble, device="interpreter")(np.array([0, index]))


@pytest.mark.parametrize("cls", [sp.csr_array, sp.csc_array])
@pytest.mark.parametrize(("place", "offset"), [(0, -1), (-1, 9)])
def test_a_bad_index_pointer_raises_at_the_users_line(cls, place, offset):
    A = untidy(cls)
    A.indptr[place] = offset
    with pytest.raises(ValueError, match=r"(?s)indptr.*return A @ x"):
        unspool.jit(multiply, device="interpreter")(A, np.ones(6))


@pytest.mark.parametrize("cls", [sp.lil_array, sp.dok_matrix, sp.dia_array, sp.bsr_matrix])
def test_other_formats_are_told_to_convert(cls):
    A = cls(np.eye(2))
    with pytest.raises(TypeError, match=r"\.tocsr\(\)"):
        unspool.jit(multiply)(A, np.ones(2))
    with pytest.raises(CompileError, match=r"\.tocsr\(\)"):
        unspool.jit(lambda x: A @ x)(np.ones(2))


def diffused(A, u, steps):
    solve = factorized(A)
    for _ in range(steps):
        u = solve(np.sin(u))
    return np.sum(splu(A).solve(u, "T") ** 2)


def test_one_factorisation_serves_every_step_and_its_reverse(monkeypatch):
    A, u = sp.csc_array(RNG.random((5, 5)) + 2 * np.eye(5)), RNG.random(5)
    direction, step, calls = sp.csc_array(RNG.random((5, 5))), 1e-6, []
    monkeypatch.setattr(sp.linalg, "splu", lambda A, real=splu: calls.append(A) or real(A))
    monkeypatch.setitem(globals(), "splu", sp.linalg.splu)
    gradient = unspool.grad(diffused, device="interpreter")
    slope = gradient(A, u, 4).data @ direction.data
    assert len(calls) == 1
    rise = diffused(A + step * direction, u, 4) - diffused(A - step * direction, u, 4)
    assert slope == pytest.approx(rise / (2 * step), rel=1e-6)
    with as_in_python(diffused, 0 * A, u, 4, at="factorized(A)"):
        gradient(0 * A, u, 4)


def compliance(A, b):
    return np.sum(spsolve(A, b) ** 3)


@pytest.mark.parametrize(
    ("cls", "columns"),
    [(sp.csr_array, ()), pytest.param(sp.csc_matrix, (5,), marks=pytest.mark.exhaustive)],
)
def test_spsolve_has_implicit_derivatives_in_both_modes(cls, columns):
    A = cls(untidy(sp.csr_array)[:, :5] + 9 * sp.eye_array(5))
    b = RNG.random((5, *columns))
    assert_as_scipy(lambda A, b: (spsolve(A, b), spsolve(A, b.reshape(5, -1)[:, :1])), A, b)
    report = unspool.check_grad(compliance, wrt=("A", "b"), order=2, device="interpreter")(A, b)
    assert report.elements >= A.nnz + b.size
    with Refusal(ValueError, (4, 5), at="spsolve(A, b)"):
        unspool.jit(compliance, device="interpreter")(A[:4], b)


def test_an_unsigned_operand_is_subtracted_without_wrapping():
    def differences(a, b, dense):
        return a - dense, (a - b).toarray(), dense * 3.0 - b

    arguments = sp.csr_array([[5.0, 0]]), sp.csr_array(np.uint8([[1, 2]])), np.uint8([[1, 3]])
    found = unspool.jit(differences, device="interpreter")(*arguments)
    np.testing.assert_array_equal(found, differences(*arguments))
