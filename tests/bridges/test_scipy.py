"""Derivatives fit SciPy's optimisers as they are."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unspool
from unspool import parallel

optimize = pytest.importorskip("scipy.optimize")


def rosenbrock(x):
    total = 0.0
    for i in parallel(len(x) - 1):
        total += 100.0 * (x[i + 1] - x[i] ** 2) ** 2 + (1.0 - x[i]) ** 2
    return total


def test_minimize_with_hessian_products():
    found = optimize.minimize(
        unspool.value_and_grad(rosenbrock),
        np.full(6, 0.5),
        jac=True,
        hessp=unspool.hvp(rosenbrock),
        method="trust-ncg",
    )
    assert_allclose(found.x, 1.0, atol=1e-4)


def test_least_squares_with_a_jacobian():
    def residuals(p, t, y):
        out = np.empty(len(t))
        for i in parallel(len(t)):
            out[i] = p[0] * math.exp(-p[1] * t[i]) - y[i]
        return out

    t = np.linspace(0, 3, 50)
    found = optimize.least_squares(
        unspool.jit(residuals), [1, 1], unspool.jacobian(residuals), args=(t, 2 * np.exp(-0.7 * t))
    )
    assert_allclose(found.x, [2, 0.7])
