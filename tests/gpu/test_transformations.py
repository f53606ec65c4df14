"""Derivatives and batches that are made in compiled code run on a GPU as on the interpreter."""

import math

import numpy as np
import pytest

import unspool
from unspool import grad, hessian, vmap


def iterated(a, count):
    for _ in range(count):
        a = 1.3 * math.sin(a)
    return a


def smoothed(u, count):
    for _ in range(count):
        u = np.sin(u) + 0.1 * u[::-1]
    return u @ u


def slopes_in_a_kernel(x, count):
    return np.sum(vmap(grad(iterated))(x, count) ** 2)


def forces_in_a_time_loop(x, count):
    for _ in range(count):
        x = x - 0.1 * grad(smoothed)(x, count)
    return x @ x


def curvatures_of_rows(x, count):
    return np.sum(vmap(hessian(smoothed))(x.reshape(-1, 2), count) ** 2)


@pytest.mark.parametrize(
    "function",
    [
        slopes_in_a_kernel,
        forces_in_a_time_loop,
        pytest.param(curvatures_of_rows, marks=pytest.mark.exhaustive),
    ],
)
def test_the_gradient_is_that_of_the_interpreter(function, device):
    x = np.linspace(-1, 1.2, 14)
    got, wanted = (
        unspool.value_and_grad(function, device=d)(x, 2) for d in (device, "interpreter")
    )
    np.testing.assert_allclose(np.append(*got), np.append(*wanted), rtol=1e-9)
