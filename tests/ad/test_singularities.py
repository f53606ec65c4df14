"""Infinities that a program discards, and kinks that it smooths, reach no derivative."""

import math

import numpy as np
import pytest

import unspool


def masked_softmax(x):
    weights = np.exp(np.where(x > 0, x, -np.inf) / x[0])
    return weights @ x / weights.sum()


def overflowing_sigmoid(x):
    return np.sum(x / (1 + np.exp(-900 * x)))


def weightless_root(x):
    return np.maximum(x[1], 0) * np.sqrt(x[1] + 1) + x[0] ** 3


@pytest.mark.parametrize("function", [masked_softmax, overflowing_sigmoid, weightless_root])
def test_forward_mode_agrees_with_the_gradient(function):
    x, direction = np.array([0.5, -1.0, 2.0]), np.array([1.0, 2.0, -3.0])
    with np.errstate(all="ignore"):
        slope = (function(x + 1e-7 * direction) - function(x)) / 1e-7
    assert unspool.grad(function)(x) @ direction == pytest.approx(slope, rel=1e-5)
    assert unspool.jvp(function)(x, tangents=direction)[1] == pytest.approx(slope, rel=1e-5)
    assert np.isfinite(unspool.hvp(function)(x, tangents=direction)).all()


def test_the_square_of_a_magnitude_is_curved_at_zero():
    def energy(x):
        return np.sum(np.abs(x) ** 2)

    assert unspool.hvp(energy)(np.zeros(5), tangents=np.ones(5)).tolist() == [2] * 5


def test_a_squared_length_has_its_second_derivative_at_zero():
    def squares(x):
        return np.linalg.norm(x) ** 2 + 3 * math.hypot(x[0], x[1]) ** 2

    product = unspool.hvp(squares)(np.zeros(3), tangents=np.ones(3))
    assert product.tolist() == [8, 8, 2]


def test_the_squared_root_of_a_negative_number_is_still_nan():
    squared = unspool.jit(lambda x: np.sqrt(x) ** 2)(np.array([-1.0, 4.0]))
    np.testing.assert_array_equal(squared, [np.nan, 4.0])
