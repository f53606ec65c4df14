"""Large products, which are one operation until they are lowered, in the programs around them."""

import copy

import numpy as np
import pytest
from numpy.linalg import multi_dot
from support.diagnostics import Refusal
from support.optimizer import Optimized, count, loops, numbers
from support.tracing import Programs, assert_matches_python, traced

import unspool
from unspool import parallel, passes
from unspool.backends.cpu import Cpu
from unspool.errors import CheckError, CompileError
from unspool.ir import nodes

N = 5  # Too long to be compiled in.
program = Programs()


@program
def views(a, b):
    return np.sum((a.T[::-1] @ b[:, 1::2] @ a[1:3]) ** 2)


@program
def one_array_twice(a, b):
    return np.sum(np.sin(a @ a.T)) + np.sum((b[0] @ a) ** 2)


@program
def operands_overwritten(a, b):
    c = a @ b
    a[0] = b[1] * c[2]
    b[2, 2] = 0.0
    return np.sum(c * (a @ b))


@program
def result_overwritten(a, b):
    c = a @ b
    first = c[0, 0] * c[1, 1]
    c[0, 0] = 1.0
    return first * np.sum(c * c)


@program
def elements_around_it(a, b):
    a[0, 0] = b[1, 1]
    c = a @ b
    a[0, 0] = 2.0 * c[0, 0]
    return (a @ b)[0, 1] * c[0, 0]


@program
def element_updated_in_a_loop(a, b):
    total = 0.0
    for _ in range(len(a) - 2):
        a[0, 0] *= 0.5
        total += (a @ b[0])[0] ** 2
    return total


@program
def recurrence_in_one_array(a, b):
    for t in range(len(b) - 1):
        b[t + 1] = np.tanh(0.1 * (a @ b[t]))
    return np.sum(b)


@program
def recurrence_in_new_arrays(a, b):
    h = b
    for _ in range(len(a) - 2):
        h = h @ a
    return np.sum(h)


@program
def chosen_operand(a, b):
    c = a if a[0, 0] > b[0, 0] else b.T
    return np.sum(np.einsum("ij,kj->ki", c, b) ** 2)


@program
def overlapping_rows(a, b):
    return np.sum((np.broadcast_to(a[0], a.shape) @ b) ** 2 * a)


@program
def in_a_parallel_loop(a, b):
    total = 0.0
    for i in parallel(len(a)):
        total += np.sum(np.tanh(0.1 * (a @ b[i])))
    return total


@program
def layers_in_a_parallel_loop(a, b):
    total, most, out = 0.0, 0.0, np.zeros_like(b)
    for i in parallel(1, len(a)):
        scale, kept = b[i, 0] ** 2, np.zeros(len(a))
        kept[i] = scale
        hidden = np.tanh(0.1 * (b[i - 1] @ a[None][len(b) - len(a)])) + kept
        total += hidden[0]
        out[i] = scale * (a.T @ hidden) + kept + np.cumsum(hidden)
        most = max(most, (np.outer(out[i], hidden) @ a[::-1] @ out[i])[0])
    return total + 0.01 * most + np.sum(out**2)


@program
def ragged_products_in_a_parallel_loop(a, b):
    total = 0.0
    for i in parallel(len(a)):
        y = a[:i] @ b[i]
        z = a @ b[:, i]
        total += np.sum(y) * z[i]
    return total


def differences(function, arguments, direction, step=1e-6):
    ahead, behind = (
        function(*(x + sign * step * v for x, v in zip(arguments, direction, strict=True)))
        for sign in (1, -1)
    )
    return (np.array(ahead) - np.array(behind)) / (2 * step)


@pytest.mark.parametrize("function", program.all)
def test_values_and_gradients_survive_the_optimiser(function):
    arguments = numbers(N, N), numbers(N, N, seed=1)
    assert_matches_python(function, *arguments)
    Optimized(function, *arguments)


@pytest.mark.parametrize("function", program.all)
@pytest.mark.parametrize("memory", [None, 1], ids=["taped", "checkpointed"])
def test_gradients_match_differences(function, memory):
    arguments, direction = numbers(2, N, N), numbers(2, N, N, seed=1)
    gradient = unspool.grad(function, wrt=("a", "b"), device="interpreter", memory=memory)
    found = np.vdot(gradient(*copy.deepcopy(arguments)), direction)
    assert found == pytest.approx(differences(function, arguments, direction), rel=1e-6)


@pytest.mark.parametrize("function", [recurrence_in_one_array, recurrence_in_new_arrays])
def test_second_derivatives_pass_through_checkpoints(function):
    (a, b), v = numbers(2, N, N), numbers(N, N, seed=1)
    gradient = unspool.grad(function, device="interpreter")
    found = unspool.hvp(function, device="interpreter", memory=1)(a, b.copy(), tangents=v)
    np.testing.assert_allclose(found, differences(gradient, (a, b), (v, 0)), rtol=1e-5, atol=1e-8)


def product(a, b):
    return a @ b


def weighted(a, b, w):
    return np.sum(w * (a @ b))


def test_a_gradient_is_two_more_products_and_copies_nothing():
    def transposed(a, b, w):
        return np.sum(w * (a.T @ b[1:]))

    trace, _ = traced(transposed, numbers(N, N), numbers(N + 1, N), numbers(N, N))
    assert count(nodes.Alloc, trace.function) == 1
    gradient = unspool.ad.gradient(passes.optimize(trace.function), [0, 1], 0, False)
    assert count(nodes.ArrayOp, gradient) == 3
    assert sum(not op.result.array.gradient for op in loops(gradient, nodes.Alloc)) == 1
    assert count(nodes.ArrayOp, passes.finish(gradient)) == 0


def test_only_the_row_that_a_trip_reads_is_saved():
    trace, _ = traced(recurrence_in_one_array, *numbers(2, N, N))
    gradient = unspool.ad.gradient(passes.optimize(trace.function), [0], 0, False)
    assert {op.result.array.rank for op in loops(gradient, nodes.Alloc) if op.history} == {1}


@pytest.mark.parametrize(
    ("function", "size", "whole"),
    [
        (product, 3, 0),
        (in_a_parallel_loop, N, 1),
        (layers_in_a_parallel_loop, N, 4),
        (ragged_products_in_a_parallel_loop, N, 0),
    ],
)
def test_products_stay_whole_unless_small_or_bound_to_an_iteration(function, size, whole):
    trace, _ = traced(function, *numbers(2, size, size))
    assert count(nodes.ArrayOp, passes.optimize(trace.function)) == whole


def test_the_iterations_of_a_long_loop_are_batched_in_strips():
    def looped(w, x):
        return np.sum(unspool.vmap(lambda row: np.sin(w @ row))(x))

    gradient = unspool.grad(looped, wrt=("w", "x"))
    for rows in (0, 1, 7001):
        w, x = numbers(400, N), numbers(rows, N, seed=1)
        slopes = np.cos(x @ w.T)
        for found, wanted in zip(gradient(w, x), (slopes.T @ x, slopes @ w), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 1, 2, N), (3, N, N), (2, 3, 2, N)],
        [(2, N, N), (N,), (2, N)],
        [(N,), (2, N, N), (2, N)],
        [(0, 2, N), (N, N), (0, 2, N)],
    ],
    ids=str,
)
def test_batches_broadcast_without_copies(shapes):
    arguments = [numbers(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    trace, _ = traced(product, *arguments[:2])
    assert count(nodes.Alloc, trace.function) == count(nodes.ArrayOp, trace.function) == 1
    assert_matches_python(product, *arguments[:2])
    gradients = unspool.grad(weighted, wrt=("a", "b"), device="interpreter")(*arguments)
    direction = [numbers(*shape, seed=7) for shape in shapes[:2]]
    wanted = differences(weighted, arguments, [*direction, 0])
    assert sum(map(np.vdot, gradients, direction)) == pytest.approx(wanted, rel=1e-6)


SPELLINGS = [
    lambda a, b: np.dot(a, b),
    lambda a, b: np.inner(a[0], b),
    lambda a, b: np.tensordot(a, b, ([0, 2], [1, 0])),
    lambda a, b: np.einsum("bij,bkj->kbi", a, b),
    lambda a, b: np.einsum("bij,bij->ib", a, b),
    lambda a, b: np.einsum("bii,bij->bj", a, b),
    lambda a, b: a.reshape(-1, len(b)) @ b[1, ::-1],
    lambda a, b: a.reshape(len(a), -1)[:, 2:] @ b.ravel()[2 : len(b) ** 2],
    lambda a, b: a.astype(np.float32) @ (b + 1.0),
    lambda a, b: np.matmul(a[0], a[1], out=a[0]),
    lambda a, b: np.einsum("ij,jk,kl,l", a[0], b[1], a[2].astype(np.float32), b[0, 0] > 0),
    lambda a, b: np.einsum("bi,ij,bj->b", a[0], b[0], a[1]),
    lambda a, b: np.einsum("iij,klm,mj->k", a, b, a[0]),
    lambda a, b: np.einsum("ij,kl,->", a[0], b[0], a[0, 0, 0]),
    lambda a, b: np.linalg.multi_dot([a[0, 0], b[0, :, 1:], a[1, 1:], b[2]]),
    lambda a, b: np.linalg.multi_dot([*(a[0], b[0]) * 5, a[0, 0]]),
    lambda a, b: np.linalg.matrix_power(a[0], 2 * len(a) + 1),
]


@pytest.mark.parametrize("function", SPELLINGS)
def test_every_spelling_has_the_value_of_numpy(function):
    a, b = numbers(2, N, N, N)
    found = unspool.jit(function, device="interpreter")(a.copy(), np.asfortranarray(b))
    np.testing.assert_allclose(found, function(a, b), rtol=1e-12, strict=True)


def test_a_chain_is_contracted_from_its_narrow_end():
    for chain in (lambda a, v: np.einsum("ij,jk,k", a, a, v), lambda *x: multi_dot([x[0], *x])):
        trace, _ = traced(chain, numbers(9, 9), numbers(9))
        products = loops(trace.function, nodes.ArrayOp)
        assert [op.outputs[0].array.rank for op in products] == [1, 1]


def test_float32_gradients_of_many_products_keep_their_digits():
    def repeated(a, b, steps):
        total = 0.0
        for _ in range(steps):
            total += (a @ b).sum()
        return total

    a, b = np.ones((2, N, N), np.float32)
    np.testing.assert_allclose(unspool.grad(repeated)(a, b / 7, 200_000), 1e6 / 7, rtol=1e-5)


def test_tiles_panels_and_split_sums_cover_every_size(monkeypatch):
    monkeypatch.setattr(Cpu, "has_libraries", False)
    monkeypatch.setattr(Cpu, "identity", lambda cpu: f"{cpu} without libraries")
    both = unspool.value_and_grad(weighted, wrt=("a", "b"))
    sizes = [
        (1, 5, 5),
        (7, 9, 65),
        (13, 130, 200),
        (1100, 6, 7),
        (6, 7, 1100),
        (0, 5, 5),
        (5, 0, 5),
    ]
    for m, k, n in sizes:
        a, b, w = numbers(m, k), numbers(k, n, seed=1), numbers(m, n, seed=2)
        value, (da, db) = both(a, b, w)
        np.testing.assert_allclose(value, weighted(a, b, w), rtol=1e-12)
        np.testing.assert_allclose(da, w @ b.T, rtol=1e-12)
        np.testing.assert_allclose(db, a.T @ w, rtol=1e-12)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_discarded_row_does_not_poison_the_gradient(bad):
    def later_rows(b, a):
        return np.sum((a @ b)[1:])

    a, b = numbers(2, N, N)
    a[0, 2] = bad
    wanted = np.outer(a[1:].sum(0), np.ones(N))
    np.testing.assert_allclose(unspool.grad(later_rows, device="interpreter")(b, a), wanted)
    _, tangent = unspool.jvp(product, wrt="b", device="interpreter")(
        a, b, tangents=np.zeros((N, N))
    )
    np.testing.assert_array_equal(tangent, 0)


def test_the_race_checks_see_what_a_product_reads():
    def certain(a, x):
        for i in parallel(len(x)):
            x[i] = (a @ x)[i]

    def possible(a, x, rows):
        for i in parallel(len(x)):
            x[i, 0] = (a @ x[rows[i]])[0]

    with Refusal((CompileError, CheckError), at=["x[i] = (a @ x)[i]"] * 2, hint="`range`"):
        unspool.check_races(certain, device="interpreter")(numbers(N, N), numbers(N))
    with Refusal(CheckError, 1, 3, "`x[1, 0]`", at=["a @ x[rows[i]]"] * 2):
        checked = unspool.check_races(possible, device="interpreter")
        checked(numbers(N, N), numbers(N, N), np.arange(N)[::-1].copy())


def energy(x, m):
    return np.sum(np.tanh(0.1 * (x @ m @ x.T)))


def forces(x, m):
    return np.sum(unspool.grad(energy)(x, m) ** 2)


def forces_in_a_loop(x, m):
    for _ in range(len(x) - 3):
        x = x - 0.1 * unspool.grad(energy)(x, m)
    return np.sum(x * x)


def batched(x, m):
    return np.sum(unspool.vmap(lambda row: np.sin(row @ m))(x) ** 2)


def power(x, m, n):
    if n == 0:
        return x
    return power(m, x, n - 1) @ m


def recursive(x, m):
    return np.sum(power(x, m, len(x) - 2))


def layer(x, m):
    return np.tanh(0.2 * (x @ m))


def many_calls(x, m):
    for _ in (0,) * 4:
        x = layer(layer(layer(x, m), m.T), m[::-1])
    return np.sum(x)


@pytest.mark.parametrize("function", [forces, forces_in_a_loop, batched, recursive, many_calls])
def test_products_under_derivatives_and_calls(function):
    arguments, direction = numbers(2, N, N), numbers(2, N, N, seed=1)
    compiled = unspool.jit(function, device="interpreter")
    gradient = unspool.grad(function, wrt=("x", "m"), device="interpreter")(*arguments)
    wanted = differences(compiled, arguments, direction)
    assert np.vdot(gradient, direction) == pytest.approx(wanted, rel=1e-5)
    if function in (batched, recursive, many_calls):
        assert compiled(*arguments) == pytest.approx(function(*arguments), rel=1e-12)
