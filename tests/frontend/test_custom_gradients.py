"""A helper's rule replaces the derivative of its code, and `stop_gradient` removes one."""

from typing import NamedTuple

import numpy as np
import pytest
from support.counting import counted
from support.diagnostics import Refusal

import unspool
from unspool import CompileError, custom_gradient, parallel, stop_gradient

X = np.array([[0.5, 1.5, 2.0], [3.0, 0.25, 1.0]])


def gradient(function, *args):
    return unspool.grad(function, device="interpreter")(*args)


@custom_gradient(lambda a, trips, root, slope: (slope * 0.5 / root, None))
def newton_root(a, trips=30):
    root = 1.0
    for _ in range(trips):
        root = 0.5 * (root + a / root)
    return root


def test_an_iterative_solver_gets_its_implicit_derivative():
    def loss(x):
        total = 0.0
        for i, j in parallel(x.shape):
            total += newton_root(x[i, j])
        return total + newton_root(trips=0, a=x[0, 0])

    wanted = 0.5 / np.sqrt(X)
    wanted[0, 0] += 0.5
    np.testing.assert_allclose(gradient(loss, X), wanted)


class Law(NamedTuple):
    gain: float
    power: int


def tenfold(row, law, result, cotangent):
    scaled, total = cotangent
    return 10.0 * scaled + total, Law(100.0 * total, None)


@custom_gradient(tenfold)
def spread(row, law):
    return row * law.gain, np.sum(row) ** law.power


@pytest.mark.parametrize("loop", [range, parallel])
@pytest.mark.parametrize("width", [3, 9])
def test_a_rule_takes_views_structs_and_several_results(loop, width):
    def loss(x):
        value = 0.0
        for i in loop(len(x)):
            scaled, total = spread(x[i, 1:], Law(x[i, 0], 2))
            value += np.sum(scaled) + 2.0 * total
        return value

    wanted = np.tile([200.0, *[12.0] * (width - 1)], (2, 1))
    np.testing.assert_allclose(gradient(loss, np.ones((2, width))), wanted)


def solve_rule(a, b, x, slope):
    adjoint = solve(a.T, slope)
    return -np.outer(adjoint, x), adjoint


@custom_gradient(solve_rule)
def solve(a, b):
    return stop_gradient(np.linalg.solve(a, b))


def squares(a, b, solver):
    return np.sum(solver(a, b) ** 2)


def squares_of_an_overwritten_result(a, b, solver):
    x = solver(a, b)
    x *= 2.0
    return np.sum(x**2)


@pytest.mark.parametrize("loss", [squares, squares_of_an_overwritten_result])
def test_a_rule_can_call_its_own_helper_to_second_order(loss):
    a, b = np.eye(5) + np.arange(25).reshape(5, 5) / 50, np.arange(5.0)
    product = unspool.hvp(loss, device="interpreter")
    ours, plain = (product(a, b, f, tangents=a.T) for f in (solve, np.linalg.solve))
    np.testing.assert_allclose(ours, plain)


def test_a_rule_survives_checkpoints_to_second_order():
    def loss(x, exp):
        u = x.copy()
        for _ in range(len(x)):
            u = 0.4 * exp(0.5 * u)
        return u @ u

    ruled = custom_gradient(lambda v, result, slope: slope * result)(lambda v: np.exp(v))
    product = unspool.hvp(loss, device="interpreter", memory=1)
    ours, plain = (product(X.ravel() / 2, f, tangents=np.ones(6)) for f in (ruled, np.exp))
    np.testing.assert_allclose(ours, plain)


def test_a_shared_argument_may_be_overwritten_later_to_second_order():
    def loss(x, square):
        total = 0.0
        for i in parallel(len(x)):
            total += np.sin(square(x) + i)
        x *= x
        return total * np.sum(x)

    def square(v):
        return v @ v

    ruled = custom_gradient(lambda v, result, slope: 2.0 * slope * v)(square)
    product = unspool.hvp(loss, device="interpreter")
    ours, plain = (product(X.flatten(), f, tangents=np.ones(6)) for f in (ruled, square))
    np.testing.assert_allclose(ours, plain)


def test_compiled_code_can_attach_a_rule():
    def loss(x):
        @custom_gradient(lambda v, result, slope: slope)
        def rounded(v):
            return np.round(v)

        return np.sum(rounded(x) ** 2)

    np.testing.assert_allclose(gradient(loss, X), 2 * np.round(X))


def test_stop_gradient_takes_numbers_arrays_and_structs():
    def loss(x):
        law, whole = stop_gradient((Law(x[0, 0], 2), x))
        total = law.gain * x[0, 0] + np.sum(whole * x) + np.sum(stop_gradient(x * x))
        for i in parallel(len(x)):
            total += stop_gradient(x)[i, 0]
        return total

    np.testing.assert_allclose(gradient(loss, X), X + np.array([[0.5, 0, 0], [0, 0, 0]]))


def writes_its_argument(x):
    @custom_gradient(lambda v, result, slope: None)
    def helper(v):
        v[0] = 1.0
        return v[1]

    return helper(x[0])


def takes_a_float_by_closure(x):
    gain = x[0, 0] * 2.0
    return custom_gradient(lambda v, result, slope: slope)(lambda v: v * gain)(x[0, 1])


def rule_gives_too_few(x):
    return custom_gradient(lambda a, b, result, slope: slope)(lambda a, b: a * b)(x[0, 0], x[0, 1])


@pytest.mark.parametrize(
    ("function", "refusal"),
    [
        (writes_its_argument, Refusal(CompileError, "`helper`", at="return helper(x[0])")),
        (takes_a_float_by_closure, Refusal(CompileError, "`gain`", at="v * gain")),
        (rule_gives_too_few, Refusal(CompileError, "float64", "tuple", 2, at="a * b")),
    ],
)
def test_a_rule_that_could_not_be_right_is_refused(function, refusal):
    with refusal:
        gradient(function, X)


def conjugate_gradients(diagonal, b):
    x, r = np.zeros_like(b), b.copy()
    p, size = r.copy(), r @ r
    while size > 1e-24:
        q = diagonal * p
        q[1:] -= p[:-1]
        q[:-1] -= p[1:]
        step = size / (p @ q)
        x += step * p
        r -= step * q
        size, old = r @ r, size
        p = r + size / old * p
    return x


def adjoint_solve(diagonal, b, x, cotangent):
    adjoint = conjugate_gradients(diagonal, cotangent)
    return -adjoint * x, adjoint


def tangent_solve(diagonal, b, x, tangents):
    return conjugate_gradients(diagonal, tangents[1] - tangents[0] * x)


DIAGONAL, SOURCE = np.linspace(3, 4, 7), np.linspace(1, 2, 7)
SOLUTION = conjugate_gradients(DIAGONAL, SOURCE)
SLOPES = -np.linalg.inv(np.diag(DIAGONAL) - np.eye(7, k=1) - np.eye(7, k=-1)) * SOLUTION


@pytest.mark.parametrize("forward", [None, tangent_solve])
def test_the_hessian_at_a_perfect_fit_goes_through_a_rule_that_iterates(forward):
    solve = custom_gradient(adjoint_solve, forward=forward)(conjugate_gradients)

    def misfit(diagonal, b, data):
        return np.sum((solve(diagonal, b) - data) ** 2)

    wanted, point = 2 * SLOPES.T @ SLOPES @ SOURCE, (DIAGONAL, SOURCE, SOLUTION)
    product = unspool.hvp(misfit, device="interpreter")(*point, tangents=SOURCE)
    np.testing.assert_allclose(product, wanted, rtol=1e-7)
    _, pullback = unspool.vjp(unspool.grad(misfit), device="interpreter")(*point)
    np.testing.assert_allclose(pullback(SOURCE), wanted, rtol=1e-7)


@pytest.mark.parametrize(
    "is_zero",
    [
        lambda c, _: np.max(np.abs(c)) == 0,
        lambda c, _: not np.linalg.norm(c) > 0,
        lambda c, a: np.sum(np.abs(c)) < 1e-14 * a[0],
    ],
)
def test_the_hessian_at_a_perfect_fit_goes_through_a_rule_that_returns_early(is_zero):
    def rule(a, root, cotangent):
        if is_zero(cotangent, a):
            return np.zeros_like(cotangent)
        return cotangent / (2 * root)

    root = custom_gradient(rule)(lambda a: np.sqrt(a))

    def misfit(a, data):
        return np.sum((root(a) - data) ** 2)

    product = unspool.hvp(misfit, device="interpreter")(SOURCE, np.sqrt(SOURCE), tangents=SOURCE)
    np.testing.assert_allclose(product, 0.5)


def test_forward_mode_takes_the_forward_rule():
    def tangent(a, count, result, tangents):
        return 7.0 * tangents[0] * count

    @custom_gradient(lambda a, count, result, cotangent: (cotangent, None), forward=tangent)
    def same(a, count):
        return a

    assert unspool.jvp(same, device="interpreter")(1.0, 3, tangents=2.0) == (1.0, 42.0)


def test_forward_mode_runs_a_rule_a_few_times_whatever_the_size():
    def rule(a, result, cotangent):
        return np.cumsum(cotangent[::-1])[::-1] * np.cos(a)

    def steps(n):
        a = np.linspace(0, 1, n)
        slope = unspool.jvp(custom_gradient(rule)(lambda a: np.cumsum(np.sin(a))))
        (_, tangent), steps = counted(slope, a, seeds=[a])
        np.testing.assert_allclose(tangent, np.cumsum(np.cos(a) * a))
        return steps

    assert steps(200) < 11 * steps(20)


def test_a_rule_that_is_not_linear_goes_by_rows():
    clipped = custom_gradient(lambda a, result, cotangent: np.clip(cotangent, -0.5, 0.5))
    slope = unspool.jvp(clipped(lambda a: a * 1.0), device="interpreter")
    np.testing.assert_allclose(slope(SOURCE, tangents=SOURCE)[1], 0.5 * SOURCE)
