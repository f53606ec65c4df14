"""A norm at zero has the gradient 0, and smooth functions of norms and ties have their Hessians."""

import math

import numpy as np
import pytest
from support.oneliners import compiled

import unspool
from unspool import grad, hessian, jacobian, jvp

ON = {"device": "interpreter"}
POINTS = np.array([[0.0, 0.0], [3.0, 4.0], [1.0, -2.0]])
GAPS = POINTS[:, None] - POINTS[None]
SPREAD = 2 * (GAPS / (np.linalg.norm(GAPS, axis=-1) + np.eye(3))[..., None]).sum(axis=1)


@pytest.mark.parametrize(
    "distances",
    [
        "np.linalg.norm(d, axis=-1)",
        "np.sum(d**2, -1) ** 0.5",
        "np.sqrt(np.einsum('ijk,ijk->ij', d, d))",
        "np.hypot(d[..., 0], d[..., 1])",
        "np.sqrt(np.maximum(np.mean(2 * d * d, -1), 0))",
        "np.sqrt(np.sum(d * (d @ np.eye(2)), -1))",
        "np.sum(np.abs(d) ** (len(x) - 1.0), -1) ** (1 / (len(x) - 1.0))",
    ],
)
def test_all_pairs_may_include_the_diagonal(distances):
    function = compiled(f"d = x[:, None] - x[None]; np.sum({distances})", "x")
    np.testing.assert_allclose(grad(function, **ON)(POINTS), SPREAD)


@pytest.mark.parametrize("root", ["np.sqrt(np.maximum(s, 0))", "s.clip(min=0) ** 0.5"])
def test_distances_from_a_gram_matrix_may_include_the_diagonal(root):
    squares = "g = x @ x.T; s = np.diag(g)[:, None] + np.diag(g) - 2 * g"
    function = compiled(f"{squares}; np.sum({root})", "x")
    np.testing.assert_allclose(grad(function, **ON)(POINTS), SPREAD)


def spread(x):
    total = 0.0
    for i in unspool.parallel(len(x)):
        for j in range(len(x)):
            total += math.dist(x[i], x[j])
    return total


def test_a_kernel_may_include_the_diagonal():
    np.testing.assert_allclose(grad(spread)(POINTS), SPREAD)
    direction, slope = np.arange(6.0).reshape(3, 2) ** 2, grad(spread, **ON)
    change = (slope(POINTS + 1e-6 * direction) - slope(POINTS - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(unspool.hvp(spread)(POINTS, tangents=direction), change, 1e-6)


def test_a_root_that_is_steep_keeps_its_infinite_slope():
    gradient = grad(lambda x: np.sqrt(x[0] ** 2 + x[1] + x[2] * x[3] ** 2), **ON)
    assert gradient(np.array([0.0, 0, 0, 2])).tolist() == [0, np.inf, np.inf, 0]
    assert not np.isfinite(hessian(lambda x: np.linalg.norm(x), **ON)(np.zeros(2))).all()


SMOOTH = {
    "np.exp(-((np.linalg.norm(x) / 0.5) ** 2))": -8,
    "np.cos(np.linalg.norm(x) / 2)": -0.25,
    "r = math.hypot(x[0], x[1]); 3 * r * r": 6,
    "r = np.sqrt(x @ x); (1 + r) * np.exp(-r)": -1,
    "r = np.linalg.norm(x * np.ones((20, 1)), axis=1); np.mean((1 - r) ** 4 * (1 + 4 * r))": -20,
    "np.sum(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))": 0.25,
    "np.sum(np.exp(np.minimum(x, 0))) + math.exp(max(x[0], 0)) + math.exp(max(0, x[1]))": 1,
}


@pytest.mark.parametrize("text", SMOOTH)
def test_a_smooth_function_is_curved_at_its_kinks(text):
    function, zero, wanted = compiled(text, "x"), np.zeros(2), SMOOTH[text] * np.eye(2)
    np.testing.assert_allclose(hessian(function, **ON)(zero), wanted, atol=1e-12)
    direction = np.array([3.0, -4.0])
    product = unspool.hvp(function, **ON)(zero, tangents=direction)
    np.testing.assert_allclose(product, wanted @ direction)


def test_every_order_of_the_modes_finds_the_curvature():
    def bump(x):
        return np.cos(np.linalg.norm(x) / 2)

    zero, direction = np.zeros(2), np.array([3.0, -4.0])
    over_reverse = grad(lambda x: grad(bump)(x) @ direction, **ON)
    over_forward = grad(lambda x: jvp(bump)(x, tangents=direction)[1], **ON)
    np.testing.assert_allclose(over_reverse(zero), -direction / 4)
    np.testing.assert_allclose(over_forward(zero), -direction / 4)
    np.testing.assert_allclose(jacobian(jacobian(bump), **ON)(zero), -np.eye(2) / 4)
    softplus = grad(grad(lambda s: max(s, 0) + math.log1p(math.exp(-abs(s)))), **ON)
    assert softplus(0.0) == 0.25


def test_compiled_code_finds_the_curvature_at_a_tie():
    inside = unspool.jit(lambda s: 2 * hessian(softplus)(s), **ON)
    np.testing.assert_allclose(inside(np.zeros(2)), np.eye(2) / 2)


def softplus(s):
    return np.sum(np.maximum(s, 0) + np.log1p(np.exp(-np.abs(s))))


def softplus_in_place(s):
    s *= 1.0
    return softplus(s)


INNER = {
    "grad": lambda w: np.sum(grad(softplus)(w) ** 2),
    "jvp": lambda w: sum(jvp(softplus)(w, tangents=row)[1] ** 2 for row in np.eye(2)),
    "jacobian": lambda w: np.sum(jacobian(softplus)(w) ** 2),
    "written": lambda w: jvp(softplus_in_place)(w + 0.0, tangents=np.ones(2))[1] ** 2 / 2,
    "kernel": lambda w: np.sum(unspool.vmap(grad(lambda s: softplus(s)))(w) ** 2),
}


@pytest.mark.parametrize("inner", INNER)
def test_arithmetic_on_an_inner_derivative_keeps_its_curvature_at_a_tie(inner):
    zero = np.zeros(2)
    np.testing.assert_allclose(grad(INNER[inner], **ON)(zero), [0.25, 0.25])
    value, slope = jvp(INNER[inner], **ON)(zero, tangents=np.array([3.0, -4.0]))
    np.testing.assert_allclose([value, slope], [0.5, -0.25])


def test_code_that_uses_a_gradient_gets_the_same_one_under_a_derivative():
    def step(x):
        return x - grad(lambda v: abs(v) + max(v, 0.0))(x)

    assert jvp(step, **ON)(0.0, tangents=1.0) == (-0.5, 1)
